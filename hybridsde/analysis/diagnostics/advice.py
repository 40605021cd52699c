"""The options that a finding says to try. Every such advice is worded here, so none names what the fit would refuse."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Changes = Mapping[str, Any]


class Advisor(NamedTuple):
    """What a fit could be asked to do differently.

    Attributes:
        options: those that the fit was given, as plain data.
        accepts: whether a fit of the same data would take those options with some changes.
        has_laws: whether the wide library found terms, which it would not look for once a degree or terms are named.
    """

    options: Mapping[str, Any]
    accepts: Callable[[Changes], bool]
    has_laws: bool = False

    def advise(self, *alternatives: Changes, otherwise: str) -> str:
        """Word those `alternatives` that are new and would be accepted; return `otherwise` if there is none."""
        allowed = [changes for each in alternatives if (changes := self._completed(each))]
        texts = [" with ".join(f"{name}={value}" for name, value in changes.items()) for changes in allowed]
        return f"Try {', or '.join(texts)}" if texts else otherwise

    def _completed(self, changes: Changes) -> Changes | None:
        """Add to `changes` what must be given with them. Return None if they are of no use even so."""
        changes = {name: _extended(self.options.get(name), value) for name, value in changes.items()}
        if all(self.options.get(name) == value for name, value in changes.items()):
            return None
        if self.has_laws and changes.keys() & {"degree", "terms"}:
            changes["library"] = "wide"
        return next(filter(self.accepts, [changes, changes | {"likelihood": "auto"}]), None)


def _extended(given: Any, more: Any) -> Any:
    """Return an option's new value, which keeps the entries of a list or a mapping that it was `given`."""
    if isinstance(more, list) and isinstance(given, list):
        return list(dict.fromkeys([*given, *more]))
    if isinstance(more, Mapping) and isinstance(given, Mapping):
        return {**given, **{key: _extended(given.get(key), value) for key, value in more.items()}}
    return more
