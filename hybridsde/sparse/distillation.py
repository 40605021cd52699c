"""Shortlist terms from a wide library, and let them compete with the usual candidates at a fair price."""

from dataclasses import dataclass

import numpy as np
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.model.tape import Tape
from hybridsde.sparse.library import Library
from hybridsde.sparse.search import span, unit_columns

_PICKS, _RIVALS = 3, 3
_DISTINCT = 1e-3  # of a candidate's length must lie outside the span of the terms picked


@dataclass(frozen=True)
class Widened(Library):
    """A library whose last `added` terms were picked among `offered`, and pay for being named among so many."""

    added: int
    offered: int

    @classmethod
    def of(cls, library: Library, terms: list[Expr], allowed: Array, offered: int) -> "Widened":
        degrees = np.append(library.degrees, [library.degrees.max(initial=0) + 1] * len(terms)).astype(int)
        kept = np.pad(library.kept, [(0, 0), (0, len(terms))])
        return cls(
            library.variables,
            library.terms + terms,
            degrees,
            np.hstack([library.allowed, allowed]),
            kept,
            len(terms),
            offered,
        )

    def penalties(self, count: int) -> Array:
        penalties, usual = super().penalties(count), len(self.terms) - self.added
        penalties[usual:] = np.log(count) + 2 * np.log(self.offered + np.sum(self.degrees[:usual] <= 1))
        return penalties


def shortlist(library: Library, terms: list[Expr], points: Array, weights: Array, targets: list[Array]) -> Array:
    """Marks for each state (states, terms) those that best describe any of the `targets`, each (states, n).

    Terms are picked greedily, each with its nearest rivals: beside nothing, the linear terms, and the whole library.
    """
    table = Tape(terms, library.variables.symbols)(points)
    table[~np.isfinite(table.sum(axis=1))] = 0
    usual, marks = np.nan_to_num(library.tape(points)), np.zeros((len(weights), len(terms)), dtype=bool)
    for state in np.flatnonzero(library.variables.learned):
        columns = unit_columns((table * weights[state]).T)[0]
        for cap in (-1, 1, np.inf):
            basis = span((usual[library.allowed[state] & (library.degrees <= cap)] * weights[state]).T)
            rest = columns - basis @ (basis.T @ columns)
            for target in targets:
                marks[state, _picked(rest, np.nan_to_num(target[state]) * weights[state])] = True
    return marks


def _picked(columns: Array, target: Array) -> list[int]:
    picked: list[int] = []
    for _ in range(_PICKS):
        lengths = np.linalg.norm(columns, axis=0)
        gains = np.abs(target @ columns) / np.where(lengths > _DISTINCT, lengths, np.inf)
        if not gains.any():
            break
        picked += [j for j in np.argsort(-gains)[:_RIVALS].tolist() if gains[j]]
        direction = columns[:, gains.argmax()] / lengths[gains.argmax()]
        columns = columns - np.outer(direction, direction @ columns)
    return picked
