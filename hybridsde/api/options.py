"""The options of a fit: one vocabulary and one set of defaults for Python and the command line."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from hybridsde.errors import ConfigError, require_choice, require_integer, require_positive, unknown


def _option(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"meaning": meaning})


def _choice(*choices: str, meaning: str) -> Any:
    return field(default=choices[0], metadata={"meaning": f"{meaning}: {', '.join(choices)}", "choices": choices})


@dataclass
class Options:
    model: str = _choice("sparse", "physics", meaning="the parts of the drift")
    physics: Any = _option(None, "known physics: an hs.Physics; in a command, a YAML file or a built-in name")
    degree: int = _option(3, "the highest degree of the candidate monomials")
    terms: Any = _option((), "more candidate terms, such as [sin(x),cos(x)]")
    keep: Any = _option(None, "terms forced in, by state, such as keep.y=[x]")
    forbid: Any = _option(None, "terms forced out, by state")
    likelihood: str = _choice("auto", "euler", "trapezoid", meaning="how steps are scored")
    select: str = _choice("search", "threshold", "none", meaning="how terms are chosen")
    threshold: float | None = _option(None, "the cut of select=threshold; tuned unless given")
    noise: str = _choice("diagonal", "scalar", "full", meaning="the form of G")
    seed: int = _option(0, "for every random draw")
    out: Any = _option(None, "the run folder; a command defaults to runs/<name>-<hash>")
    overwrite: bool = _option(False, "replace another run's results in the run folder")

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        require_known("option", given, [option.name for option in fields(cls)])
        return cls(**given)

    def __post_init__(self) -> None:
        for option in fields(self):
            if "choices" in option.metadata:
                require_choice(option.name, getattr(self, option.name), option.metadata["choices"])
        self.degree = require_integer("degree", self.degree, 0)
        self.seed = require_integer("seed", self.seed, 0)
        self.terms = _texts(self.terms, "terms")
        self.keep, self.forbid = _texts_by_state(self.keep, "keep"), _texts_by_state(self.forbid, "forbid")
        if self.threshold is not None:
            self.threshold = require_positive("threshold", self.threshold, or_zero=True)
        if self.out is not None and not isinstance(self.out, str | os.PathLike):
            raise ConfigError(f"out must be the path of a folder, not {self.out!r}.")
        if not isinstance(self.overwrite, bool):
            raise ConfigError(f"overwrite must be true or false, not {self.overwrite!r}.")
        self._check_physics()
        self._check_combination()

    def _check_physics(self) -> None:
        from hybridsde.model.physics import Physics  # not at the top, which keeps --help quick

        if isinstance(self.physics, Mapping) and "equations" in self.physics:
            require_known("key of the physics", self.physics, ["equations", "parameters", "gamma", "bounds"])
            self.physics = Physics(**self.physics)
        if self.physics is not None and not isinstance(self.physics, Physics):
            raise ConfigError(
                "physics needs equations: hs.Physics({'x': '-k*x'}, {'k': None}) in Python, or a YAML file "
                f"with the keys equations and parameters. Got {self.physics!r}."
            )

    def _check_combination(self) -> None:
        if self.threshold is not None and self.select != "threshold":
            raise ConfigError("threshold has no effect without select=threshold. Add that, or remove it.")
        if self.model == "physics" and self.physics is None:
            raise ConfigError("model=physics needs physics=: the equations whose parameters to fit.")
        if not self.has_terms and (self.terms or self.keep or self.forbid):
            raise ConfigError(f"model={self.model} has no sparse terms for terms, keep or forbid. Use model=sparse.")

    @property
    def has_terms(self) -> bool:
        return self.model == "sparse"

    def settings(self) -> dict[str, Any]:
        """Everything that shapes the result, as plain data."""
        plain = {option.name: getattr(self, option.name) for option in fields(self)}
        del plain["out"], plain["overwrite"]
        return plain | {"physics": self.physics and self.physics._arguments()}


def require_known(kind: str, given: Iterable[str], known: list[str]) -> None:
    for name in given:
        if name not in known:
            raise ConfigError(unknown(kind, name, known))


def _texts(given: Any, option: str) -> list[str]:
    if isinstance(given, Mapping):
        raise ConfigError(f"{option} must be a list of terms, such as ['sin(x)'], not {given!r}.")
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return [] if given is None else [str(term) for term in (given if several else [given])]


def _texts_by_state(given: Any, option: str) -> dict[str, list[str]]:
    if given is not None and not isinstance(given, Mapping):
        raise ConfigError(f"{option} must list terms by state, such as {{'y': ['x']}} or {option}.y=[x].")
    return {str(state): _texts(terms, option) for state, terms in (given or {}).items()}
