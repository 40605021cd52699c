"""Best-subset search on a least-squares problem, by add, drop and swap moves."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from hybridsde.arrays import Array
from hybridsde.inference.least_squares import DEPENDENT, independent, outside, span, unit_columns

_LARGEST_BACKWARD_START = 24
_EXPLORED = 200
_NEGLIGIBLE = 20  # above the best score

Subset = frozenset[int]


class Candidates(NamedTuple):
    """Columns to choose from, with the cost and degree of each, and columns that are always in."""

    columns: Array
    penalties: Array
    degrees: Array
    given: Array


def search(candidates: Candidates, target: Array, deviance: Callable[[Array], Array]) -> dict[Subset, float]:
    """Subsets of the columns, in the order visited, with `deviance(residual sum of squares)` plus their penalties.

    The descent to the lowest restarts at each degree cap: from nothing, from the best so far, and from the
    columns that matter in the fit to them all.
    """
    landscape = _Landscape(candidates, target, deviance)
    best: Subset = frozenset()
    for cap in np.unique(candidates.degrees):
        permitted = candidates.degrees <= cap
        starts = dict.fromkeys([best, frozenset(), landscape.pruned(permitted)])
        best = min((landscape.descend(start, permitted) for start in starts), key=landscape.scores.__getitem__)
    return landscape.scores or {best: 0.0}


def inclusion(candidates: Candidates, target: Array) -> Array:
    """For each column, its share of exp(−(residual sum of squares + penalties)/2), summed over subsets.

    The sum runs over the subsets that matter: from those that `search` meets, outwards by moves, the best first.
    """
    landscape, permitted = _Landscape(candidates, target, lambda misfit: misfit), np.ones(len(candidates.degrees), bool)
    scores, explored = search(candidates, target, landscape.deviance), set[Subset]()
    while len(explored) < _EXPLORED:
        bar = min(scores.values()) + _NEGLIGIBLE
        if not (waiting := [subset for subset, score in scores.items() if score < bar and subset not in explored]):
            break
        explored.add(subset := min(waiting, key=scores.__getitem__))
        moves = landscape.moves(subset, permitted)
        scores |= {
            _moved(subset, drop, add, len(permitted)): moves[drop, add] for drop, add in np.argwhere(moves < bar)
        }
    weights = np.exp((min(scores.values()) - np.array(list(scores.values()))) / 2)
    return weights @ [np.isin(range(len(permitted)), list(subset)) for subset in scores] / weights.sum()


def _moved(subset: Subset, drop: int, add: int, columns: int) -> Subset:
    return subset - set(sorted(subset)[drop : drop + 1]) | ({int(add)} - {columns})


class _Landscape:
    def __init__(self, candidates: Candidates, target: Array, deviance: Callable[[Array], Array]) -> None:
        given = span(candidates.given)
        unit = unit_columns(candidates.columns)[0]
        self.columns = unit - given @ (given.T @ unit)
        self.target = target - given @ (given.T @ target)
        self.usable = independent(candidates.columns, candidates.given)
        self.penalties = candidates.penalties
        self.deviance = deviance
        self.scores: dict[Subset, float] = {}

    def pruned(self, permitted: Array) -> Subset:
        """All permitted columns, less the weakest until few enough are left to descend from."""
        members = np.flatnonzero(permitted & self.usable)
        while len(members) > _LARGEST_BACKWARD_START:
            _, own = self._factorise(members)
            strongest = np.argsort(-np.abs(own.T @ self.target))
            members = members[strongest[: max(_LARGEST_BACKWARD_START, len(members) * 2 // 3)]]
        return frozenset(members.tolist())

    def descend(self, subset: Subset, permitted: Array) -> Subset:
        best = None
        # A move's predicted gain can be rounding error, so each is confirmed by the next evaluation.
        while True:
            self.scores[subset], proposal = self._best_move(subset, permitted)
            if best is not None and self.scores[subset] >= self.scores[best] - 1e-6:
                return best
            if proposal == subset:
                return subset
            best, subset = subset, proposal

    def _factorise(self, members: Array) -> tuple[Array, Array]:
        """A basis of the members, and for each the unit direction that it alone contributes."""
        basis, triangle = np.linalg.qr(self.columns[:, members])
        own = solve_triangular(triangle, basis.T, check_finite=False).T
        return basis, own / np.linalg.norm(own, axis=0)

    def _best_move(self, subset: Subset, permitted: Array) -> tuple[float, Subset]:
        scores = self.moves(subset, permitted)
        drop, add = divmod(int(np.argmin(scores)), scores.shape[1])
        return float(scores[-1, -1]), _moved(subset, drop, add, len(permitted))

    def moves(self, subset: Subset, permitted: Array) -> Array:
        """Score every pair of a column dropped and a column added. The last of each is "none"."""
        members = np.array(sorted(subset), dtype=int)
        basis, own = self._factorise(members)
        rest = outside(basis, self.columns)
        residual = outside(basis, self.target)
        own = np.column_stack([own, np.zeros(len(residual))])
        lost, regained = own.T @ self.target, own.T @ self.columns
        lengths = np.sum(rest**2, axis=0) + regained**2
        addable = permitted & (lengths > DEPENDENT**2)
        addable[:, members] = False
        gains = (rest.T @ residual + regained * lost[:, None]) ** 2 / np.where(addable, lengths, np.inf)
        squares = residual @ residual + lost[:, None] ** 2 - np.column_stack([gains, np.zeros(len(lost))])
        added = np.column_stack([np.where(addable, self.penalties, np.inf), np.zeros(len(lost))])
        remaining = self.penalties[members].sum() - np.append(self.penalties[members], 0)
        return self.deviance(np.maximum(squares, 0)) + remaining[:, None] + added
