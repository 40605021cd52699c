"""The Gram matrix of many rows in few columns, after a triangular solve.

BLAS is tuned for square matrices, and takes several times as long on these.
"""

import numpy as np

from hybridsde.arrays import Array
from hybridsde.solvers.compiled.kernel import in_place
from hybridsde.solvers.compiled.simd import STRIP, WIDTH, aligned_zeros, block_at, folded, strip_at


def whitened_gram(triangle: Array, rows: Array) -> Array:
    """Return the upper triangle of ZᵀZ, where Z = `rows` R⁻¹ for the upper `triangle` R.

    `rows` are best in Fortran order.
    """
    size, lower = len(triangle), np.ascontiguousarray(triangle.T)
    sums = aligned_zeros(size, size, WIDTH)
    _add_products(lower, np.ascontiguousarray(rows.T), aligned_zeros(size, STRIP), sums)
    return sums.sum(axis=-1).T


@in_place
def _add_products(lower: Array, columns: Array, whitened: Array, sums: Array) -> None:
    (size, count), strip, block = columns.shape, strip_at(0), block_at(0)
    for first in range(0, count, STRIP):
        is_whole = first + STRIP <= count
        for i in range(0 if is_whole else size):
            for lane in range(STRIP):
                whitened[i, lane] = columns[i, first + lane] if first + lane < count else 0
        for i in range(size):
            own = columns[i, strip_at(first)] if is_whole else whitened[i, strip]
            for k in range(i):
                own -= lower[i, k] * whitened[k, strip]
            own = whitened[i, strip] = own * (1 / lower[i, i])
            for k in range(i + 1):
                sums[i, k, block] = folded(sums[i, k, block], own * whitened[k, strip])
