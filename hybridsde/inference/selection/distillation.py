"""Shortlist terms from a wide library, and let them compete with the usual candidates at a fair price."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.inference.least_squares import outside, span, unit_columns
from hybridsde.inference.library import Library
from hybridsde.inference.selection.search import Candidates, search
from hybridsde.symbolic.tape import Tape

_PICKS, _RIVALS = 3, 3
_DISTINCT = 1e-3  # of a candidate's length must lie outside the span of the terms picked
_LEAST_SHARE = 0.1
_CANCELLING = 1.5  # the most by which a new term may exceed the sum of the new terms


@dataclass(frozen=True)
class Widened(Library):
    """A library whose last `added` terms were picked among `offered`, and pay for being named among so many."""

    added: int
    offered: int

    @classmethod
    def of(cls, library: Library, terms: list[Expr], allowed: Array) -> "Widened":
        """With those of `terms` that `allowed` (states, terms) gives to some state."""
        chosen, top = np.flatnonzero(allowed.any(axis=0)), library.degrees.max(initial=0) + 1
        return cls(
            library.variables,
            library.terms + [terms[j] for j in chosen],
            np.pad(library.degrees, (0, len(chosen)), constant_values=top).astype(int),
            np.hstack([library.allowed, allowed[:, chosen]]),
            np.pad(library.kept, [(0, 0), (0, len(chosen))]),
            added=len(chosen),
            offered=len(terms),
        )

    def penalties(self, count: int) -> Array:
        usual = len(self.terms) - self.added
        return np.append(
            super().penalties(count)[:usual], [_price(count, self.offered, self.degrees[:usual])] * self.added
        )


class Sample(NamedTuple):
    """Points (variables, n); and for each state the weights, the learned drift and the data's rate beyond physics."""

    points: Array
    weights: Array
    learned: Array
    rates: Array


def widened(library: Library, terms: list[Expr], sample: Sample, count: int) -> Widened:
    """`library` with the few of `terms` that look best for each state."""
    tapes = Tape(terms, library.variables.symbols), library.tape
    table, usual = (np.nan_to_num(tape(sample.points), posinf=0, neginf=0) for tape in tapes)
    price, scale = _price(count, len(terms), library.degrees), np.sqrt(count / sample.points.shape[1])
    allowed = np.zeros((len(sample.weights), len(terms)), dtype=bool)
    for state in np.flatnonzero(library.variables.learned):
        weights, own = sample.weights[state], library.allowed[state]
        new, old = (unit_columns((rows * weights).T)[0] for rows in (table, usual[own]))
        learned, rates = (np.nan_to_num(part[state]) * weights for part in (sample.learned, sample.rates))
        listed = np.array(_shortlist(new, old, library.degrees[own], [learned, rates]), dtype=int)
        rivals = Candidates(old, library.penalties(count)[own], library.degrees[own], old[:, :0])
        allowed[state, listed[_finalists(new[:, listed], price, rivals, scale * rates)]] = True
    return Widened.of(library, terms, allowed)


def _price(count: int, offered: int, degrees: Array) -> float:
    return float(np.log(count) + 2 * np.log(max(offered + int(np.sum(degrees <= 1)), 1)))


def _finalists(new: Array, price: float, usual: Candidates, target: Array) -> list[int]:
    """The columns of `new` in the best set that has any, in a plain regression beside the `usual` ones.

    Precise data with any flaw at all can be fitted by a stack of such terms. So they may not cancel each other, and
    each must bring a fair share of what they gain together.
    """
    columns, first, added = np.hstack([usual.columns, new]), len(usual.degrees), np.ones(new.shape[1])
    basis, degrees = span(columns), np.append(usual.degrees, added + usual.degrees.max(initial=0))
    columns, target = basis.T @ columns, target @ basis
    candidates = Candidates(columns, np.append(usual.penalties, price * added), degrees, columns[:, :0])
    scores, sets = search(candidates, target, lambda misfit: misfit), {}
    for subset in sorted(scores, key=scores.__getitem__, reverse=True):
        members = np.array(sorted(subset), dtype=int)
        own, sizes = members[members >= first], np.linalg.lstsq(columns[:, members], target)[0][members >= first]
        if np.abs(sizes).max(initial=0) <= _CANCELLING * np.linalg.norm(columns[:, own] @ sizes):
            sets[tuple((own - first).tolist())] = scores[subset]
    surcharge = max(_LEAST_SHARE * (sets.pop((), 0) - min(sets.values(), default=0)) - price, 0)
    return list(min(sets, key=lambda own: sets[own] + surcharge * len(own), default=()))


def _shortlist(new: Array, old: Array, degrees: Array, targets: list[Array]) -> list[int]:
    """Picked greedily for each target, with their nearest rivals: beside nothing, the linear terms, and all."""
    picked: set[int] = set()
    for cap in (-1, 1, np.inf):
        basis = span(old[:, degrees <= cap])
        rest = outside(basis, new)
        picked.update(j for target in targets for j in _picked(rest, target))
    return sorted(picked)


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
