"""Names for the sets of terms that came closest to the chosen one."""

from collections.abc import Callable

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.library import Library
from hybridsde.inference.problem import Path
from hybridsde.symbolic.notation import to_text

_NAMED = 5


def name_rivals(path: Path, library: Library, chosen: Array, support_of: Callable[[int], Array]) -> Path:
    """Name the rivals in `path`: the best visits whose support is not the `chosen`.

    Each gets a `rival`, such as `dx: with y, without 1`.
    """
    named, order = 0, np.argsort([visit["criterion"] for visit in path], kind="stable")
    for visit in order[: _NAMED + len(chosen)]:
        support, parts = support_of(visit), []
        for state in np.flatnonzero((support != chosen).any(axis=1)):
            changes = {"with": support[state] & ~chosen[state], "without": chosen[state] & ~support[state]}
            words = [
                f"{word} {' and '.join(to_text(library.terms[j]) for j in np.flatnonzero(marks))}"
                for word, marks in changes.items()
                if marks.any()
            ]
            parts.append(f"d{library.variables.states[state]}: {', '.join(words)}")
        if parts and named < _NAMED:
            path[visit]["rival"], named = "; ".join(parts), named + 1
    return path
