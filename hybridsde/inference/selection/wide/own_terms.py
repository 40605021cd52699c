"""A user's terms that have constants, as shapes. Nothing is known of such a constant, so many sizes are tried."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import sympy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.inference.selection.wide.shapes import Extent, Grid, Shape

_DRAWS = (150, 1500)  # the fewest and the most points of a grid
_ENTRIES = 3_000_000  # of one term's table


def shape_of(term: Expr, symbols: Sequence[sympy.Symbol]) -> tuple[Shape, tuple[int, ...]]:
    """Convert a user's term to a shape, whose constants are its names outside `symbols`.

    Also returns the places of its variables among `symbols`.
    """
    places = tuple(j for j, symbol in enumerate(symbols) if term.has_free(symbol))
    constants = tuple(sorted(symbol.name for symbol in term.free_symbols - set(symbols)))
    arguments = tuple(symbols[j].name for j in places)
    return Shape(term, constants, lambda *extents: _grid(len(constants), extents), arguments=arguments), places


def _grid(constants: int, extents: Sequence[Extent]) -> Grid:
    """List starts for the constants: all combinations of the pool's values if few, and else a fixed random choice."""
    pool, most = _pool(extents), int(np.clip(_ENTRIES // len(extents[0].values), *_DRAWS))
    if len(pool) ** constants <= most:
        points = list(product(pool.tolist(), repeat=constants))
    else:
        rng = np.random.default_rng(0)
        columns = [rng.permutation(np.resize(pool, most)).tolist() for _ in range(constants)]
        points = list(zip(*columns, strict=True))
    return [(point, ((-np.inf, np.inf),) * constants) for point in points]


def _pool(extents: Sequence[Extent]) -> Array:
    """Collect values that a constant may have: pure numbers, places, sizes, their squares, rates and frequencies."""
    values = [np.array([-1, 0.5, 1, 2, 3, 5])]
    for z in extents:
        lines = np.array([frequency for frequency, _ in z.frequencies])
        sizes, rates = z.size * np.array([0.1, 0.3, 1, 3]), np.array([0.3, 1, 2, 4, 8]) / z.sd
        values += [z.places(2), sizes, sizes[1:3] ** 2, rates, -rates[:2], rates[1:4] / z.sd]
        values += [lines, lines, lines / (2 * np.pi), 2 * np.pi / lines]
    return np.concatenate(values)
