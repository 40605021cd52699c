"""Expressions with those of their derivatives by the states that are not always zero."""

from collections.abc import Sequence

import numpy as np
import sympy
from sympy import Expr, Symbol

from hybridsde.arrays import Array
from hybridsde.symbolic.functions import derivative
from hybridsde.symbolic.tape import Tape


def polynomial_part(expression: Expr, states: Sequence[Symbol]) -> Expr:
    """Return the summands that are polynomials in the states. A filter takes the curvature of those alone."""
    return sympy.Add(*[term for term in sympy.Add.make_args(expression) if term.is_polynomial(*states)])


def sparse_slopes(rows: Sequence[Expr], by: Sequence[Symbol]) -> tuple[Array, list[Expr]]:
    """Return the row and the symbol, (2, entries), of each derivative that is not always zero; and those."""
    places = {symbol: j for j, symbol in enumerate(by)}
    pairs = [(i, j) for i, row in enumerate(rows) for j in sorted(places[s] for s in row.free_symbols if s in places)]
    found = {(i, j): slope for i, j in pairs if (slope := derivative(rows[i], by[j])) != 0}
    return np.array(list(found), dtype=np.int64).reshape(-1, 2).T.copy(), list(found.values())


class Expansion:
    """What a Gaussian filter reads of some `rows`: their values and slopes, and the curvature of their `smooth` parts.

    Attributes:
        slopes: (2, ·), the row and the state of each first derivative.
        hessian_entries: (3, ·), the row and two states j ≥ k of each factor of Pⱼₖ in ½ ∇²f : P.
        outputs: the rows, then the slopes, then the Hessian entries.
    """

    def __init__(self, rows: Sequence[Expr], smooth: Sequence[Expr], states: Sequence[Symbol]) -> None:
        self.size = len(rows)
        self.slopes, first = sparse_slopes(rows, states)
        (row, j), of_smooth = sparse_slopes(smooth, states)
        (slope, k), second = sparse_slopes(of_smooth, states)
        lower = np.flatnonzero(j[slope] >= k)
        self.hessian_entries = np.array([row[slope], j[slope], k])[:, lower].copy()
        self.outputs = [*rows, *first, *(second[n] / (2 if j[slope[n]] == k[n] else 1) for n in lower)]

    def tape(self, arguments: Sequence[Symbol]) -> Tape:
        """Return a tape that computes the `outputs`."""
        return Tape(self.outputs, arguments)

    def split(self, outputs: Array) -> list[Array]:
        """Split an array, whose first axis is that of the `outputs`, into values, slopes and Hessian entries."""
        return np.split(outputs, [self.size, self.size + self.slopes.shape[1]])
