"""Shortlist terms from a wide library, and let them compete with the usual candidates at a fair price."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.model.tape import Tape
from hybridsde.sparse.library import Library
from hybridsde.sparse.search import Candidates, search, span, unit_columns

_PICKS, _RIVALS = 3, 3
_DISTINCT = 1e-3  # of a candidate's length must lie outside the span of the terms picked
_LEAST_SHARE = 0.1
_BEST_SETS = 5


@dataclass(frozen=True)
class Widened(Library):
    """A library whose last terms have `prices` of their own, in place of the usual penalties."""

    prices: Array

    @classmethod
    def of(cls, library: Library, terms: list[Expr], allowed: Array, prices: Array) -> "Widened":
        degrees = np.append(library.degrees, [library.degrees.max(initial=0) + 1] * len(terms)).astype(int)
        allowed, kept = np.hstack([library.allowed, allowed]), np.pad(library.kept, [(0, 0), (0, len(terms))])
        return cls(library.variables, library.terms + terms, degrees, allowed, kept, prices)

    def penalties(self, count: int) -> Array:
        return np.append(super().penalties(count)[: len(self.terms) - len(self.prices)], self.prices)


class Sample(NamedTuple):
    """Points (variables, n); and for each state the weights, the learned drift and the data's rate beyond physics."""

    points: Array
    weights: Array
    learned: Array
    rates: Array


def widened(library: Library, terms: list[Expr], sample: Sample, count: int) -> Widened:
    """`library` with the few of `terms` that look best for each state.

    A new term pays for being named among so many. It must also explain a tenth of all that the new terms can: else
    precise data with any flaw at all would be fitted by a stack of them that nearly cancel.
    """
    tapes = Tape(terms, library.variables.symbols), library.tape
    table, usual = (np.nan_to_num(tape(sample.points), posinf=0, neginf=0) for tape in tapes)
    price = np.log(count) + 2 * np.log(max(len(terms) + np.sum(library.degrees <= 1), 1))
    prices, scale = np.zeros((len(sample.weights), len(terms))), np.sqrt(count / sample.points.shape[1])
    for state in np.flatnonzero(library.variables.learned):
        weights, own = sample.weights[state], library.allowed[state]
        new, old = (unit_columns((rows * weights).T)[0] for rows in (table, usual[own]))
        learned, rates = (np.nan_to_num(part[state]) * weights for part in (sample.learned, sample.rates))
        listed = np.array(_shortlist(new, old, library.degrees[own], [learned, rates]), dtype=int)
        beyond = np.sum((rates @ span(np.hstack([old, new[:, listed]]))) ** 2) - np.sum((rates @ span(old)) ** 2)
        own_price = max(price, _LEAST_SHARE * (beyond - len(listed)) * scale**2)
        rivals = Candidates(old, library.penalties(count)[own], library.degrees[own], old[:, :0])
        prices[state, listed[_finalists(new[:, listed], own_price, rivals, scale * rates)]] = own_price
    chosen = np.flatnonzero(prices.any(axis=0))
    return Widened.of(library, [terms[j] for j in chosen], prices[:, chosen] > 0, prices[:, chosen].max(axis=0))


def _finalists(new: Array, price: float, usual: Candidates, target: Array) -> list[int]:
    """The columns of `new` that are in the best few sets with any, in a plain regression beside the `usual` ones."""
    columns, first, added = np.hstack([usual.columns, new]), len(usual.degrees), np.ones(new.shape[1])
    basis, degrees = span(columns), np.append(usual.degrees, added + usual.degrees.max(initial=0))
    candidates = Candidates(basis.T @ columns, np.append(usual.penalties, price * added), degrees, basis.T[:, :0])
    scores = search(candidates, target @ basis, lambda misfit: misfit)
    sets = [[j - first for j in subset if j >= first] for subset in sorted(scores, key=scores.__getitem__)]
    return [j for own in list(filter(None, sets))[:_BEST_SETS] for j in own]


def _shortlist(new: Array, old: Array, degrees: Array, targets: list[Array]) -> list[int]:
    """Picked greedily for each target, with their nearest rivals: beside nothing, the linear terms, and all."""
    picked: set[int] = set()
    for cap in (-1, 1, np.inf):
        basis = span(old[:, degrees <= cap])
        rest = new - basis @ (basis.T @ new)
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
