"""The least-squares problem in which terms are chosen: its best subsets, and the rivals of the chosen one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from hybridsde.arrays import Array
from hybridsde.inference.least_squares import DEPENDENT, independent, outside, span, unit_columns
from hybridsde.inference.library import Library
from hybridsde.inference.search import costs
from hybridsde.inference.subsets import Candidates, Subset, descend, neighbours, search
from hybridsde.model.parameters import Parameter

_MOST_CLOSED = 150  # terms in a library whose sets are also searched regardless of the origin


class Refit(NamedTuple):
    """The fit of a subset.

    Attributes:
        values: a multiple of each given column, and then of each of the others.
        spread: rows like `values`, whose squares sum to the covariance that its new columns add.
    """

    squares: float
    values: Array
    spread: Array


@dataclass(frozen=True, eq=False)
class TermRegression:
    """`target` regressed on the `given` columns, and on a subset of the `columns`.

    Attributes:
        optional: (states, terms): marks the library's terms that the `columns` stand for, in their order.
        parameters: those that the `given` columns stand for.
        count: the rows of data behind it, for the costs.
    """

    library: Library
    optional: Array
    columns: Array
    given: Array
    parameters: Sequence[Parameter]
    target: Array
    count: int

    @cached_property
    def places(self) -> Array:
        """The state and the library's term of each column, (2, columns)."""
        return np.array(np.nonzero(self.optional))

    @cached_property
    def candidates(self) -> Candidates:
        """The columns, each with its own cost."""
        terms, library = self.places[1], self.library
        return Candidates(self.columns, library.penalties(self.count)[terms], library.degrees[terms], self.given)

    def support(self, subset: Subset) -> Array:
        """Mark the terms of `subset`, (states, terms)."""
        support = np.zeros_like(self.optional)
        support[*self.places[:, sorted(subset)]] = True
        return support

    def subset(self, support: Array) -> Subset:
        """Find the columns of `support`."""
        return frozenset(np.flatnonzero(support[self.optional]).tolist())

    def cost(self, subset: Subset) -> float:
        """Return what the terms of `subset` cost together."""
        return self.library.cost(self.support(subset), self.count)

    def search(self, deviance: Callable[[Array], Array]) -> dict[Subset, float]:
        """Return subsets in the order visited, with `deviance(residual sum of squares)` plus their costs.

        Far from the origin a term helps only together with its divisors, so no single move leads to it. A second
        descent therefore takes from each column what its divisors explain, and its terms then bring those along.
        """
        scores = search(self.candidates, self.target, deviance)
        best = min(scores, key=scores.__getitem__)
        if not self._is_searched_closed:
            return scores
        scores[best] += self.cost(best) - self.candidates.penalties[list(best)].sum()
        closed = self._closed(descend(self._without_origin, self.target, deviance, self._closed(best)))
        for state in np.unique(self.places[0, list(closed)]):
            if (other := self._with_state(best, closed, state)) != best and (refit := self.refit(other)):
                scores[other] = float(deviance(np.array(refit.squares))) + self.cost(other)
                best = min(best, other, key=scores.__getitem__)
        return scores

    def rivals(self, chosen: Subset, share: float, most: int) -> Iterator[Subset]:
        """Yield up to `most` of the subsets one move from `chosen`, the best at a `share` of the costs; then as many
        whose terms bring their divisors. The residuals must have unit variance.

        Some terms help only together, as those that hold an orbit at its radius do. So last come each state's best
        sets if a term pays only for its naming, which just keeps false ones out (Foster and George, 1994).
        """
        penalties = share * self.candidates.penalties
        yield from neighbours(self.candidates._replace(penalties=penalties), self.target, chosen, most)
        if not self._is_searched_closed:
            return
        free = self._without_origin._replace(penalties=penalties)
        yield from map(self._closed, neighbours(free, self.target, self._closed(chosen), most))
        naming = np.full(len(penalties), costs.of_naming(len(self.library.terms)))
        scores = search(self.candidates._replace(penalties=naming), self.target, lambda misfit: misfit)
        for state in np.unique(self.places[0]):
            yield self._with_state(chosen, min(scores, key=scores.__getitem__), state)

    def _with_state(self, subset: Subset, source: Subset, state: int) -> Subset:
        """Give one `state` of `subset` the terms that it has in `source`."""
        return frozenset(j for j in subset | source if j in (source if self.places[0, j] == state else subset))

    def refit(self, subset: Subset, before: Subset = frozenset()) -> Refit | None:
        """Fit `subset`, whose columns are new unless they are in `before`. Returns None if they are dependent."""
        given, new = np.flatnonzero(self._given_in_use), sorted(subset - before)
        own = np.array([*given, *(len(self.parameters) + j for j in (*sorted(subset & before), *new))], dtype=int)
        unit, lengths = self._unit_columns
        triangle = np.asarray(np.linalg.qr(np.column_stack([unit[:, own], self.target]), "r"))
        size, rows = len(own), np.zeros((1 + len(new), len(lengths)))
        if len(triangle) < size or np.any(np.abs(triangle.diagonal()[:size]) < DEPENDENT):
            return None
        if size:
            sides = np.column_stack([triangle[:size, -1], np.eye(size)[:, size - len(new) :]])
            rows[:, own] = solve_triangular(triangle[:size, :size], sides, check_finite=False).T / lengths[own]
        return Refit(float(np.sum(triangle[size:, -1] ** 2)), rows[0], rows[1:])

    @cached_property
    def _unit_columns(self) -> tuple[Array, Array]:
        return unit_columns(np.hstack([self.given, self.columns]))

    @cached_property
    def _given_in_use(self) -> Array:
        return independent(self.given, self.given[:, :0])

    @cached_property
    def _is_searched_closed(self) -> bool:
        return len(self.library.terms) <= _MOST_CLOSED and self.candidates.degrees.max(initial=0) > 1

    @cached_property
    def _divisors(self) -> list[list[int]]:
        """For each column, the columns of its divisors in the same state."""
        columns = {place: j for j, place in enumerate(map(tuple, self.places.T.tolist()))}
        return [
            [columns[state, k] for k in self.library.divisors[term] if (state, k) in columns] for state, term in columns
        ]

    def _closed(self, subset: Subset) -> Subset:
        return subset.union(*(self._divisors[j] for j in subset))

    @cached_property
    def _without_origin(self) -> Candidates:
        """The columns less what their divisors explain, which are the same wherever the variables' zeros lie."""
        columns = outside(span(self.given), unit_columns(self.columns)[0])
        for j, divisors in enumerate(self._divisors):  # which come first, and have lost their own divisors
            columns[:, j] = outside(np.linalg.qr(columns[:, divisors]).Q, columns[:, j]) if divisors else columns[:, j]
        columns[:, np.linalg.norm(columns, axis=0) < DEPENDENT] = 0
        return self.candidates._replace(columns=columns)
