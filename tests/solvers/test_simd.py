import numpy as np
import pytest
from numba import njit

from hybridsde.solvers.compiled.simd import (
    STRIP,
    WIDTH,
    aligned_empty,
    aligned_zeros,
    block_at,
    folded,
    maximum,
    minimum,
    on_stack,
    padded,
    strip_at,
    zeros,
)


@njit
def arithmetic(given, found):
    for first in range(0, given.shape[1], WIDTH):
        block = block_at(first)
        a, b = given[0, block], given[1, block]
        found[0, 0, block], found[0, 1, block] = (2 - a) * b + 1, zeros() - a / b
        found[1, 0, block], found[1, 1, block] = maximum(a, b), minimum(a, 0.5)


def test_blocks_compute_what_numpy_does():
    a, b = given = np.random.default_rng(0).normal(size=(2, 3 * WIDTH))
    a[3] = np.nan
    arithmetic(given, found := aligned_zeros(2, 2, 3 * WIDTH))
    np.testing.assert_allclose(found, [[(2 - a) * b + 1, -a / b], [np.maximum(a, b), np.minimum(a, 0.5)]], rtol=1e-12)


@njit
def folded_products(given, found):
    sums, block = on_stack((2, 2, WIDTH)), block_at(0)
    for i in range(2):
        for j in range(2):
            sums[i, j, block] = folded(zeros() + i, given[i, strip_at(1)] * given[j, strip_at(1)])
    for i in range(2):
        found[i, block] = sums[i, 0, block] - 2 * sums[i, 1, block]


def test_strips_fold_into_blocks_on_the_stack():
    given = np.random.default_rng(0).normal(size=(2, STRIP + 1))
    folded_products(given, found := aligned_empty(2, WIDTH))
    products = given[:, 1:] * (given[0, 1:] - 2 * given[1, 1:])
    np.testing.assert_allclose(found, products.reshape(2, -1, WIDTH).sum(axis=1) - [[0], [1]], rtol=1e-12)
    assert found.ctypes.data % (8 * WIDTH) == 0


@pytest.mark.parametrize("lanes", [1, WIDTH, WIDTH + 1])
def test_padding_repeats_the_last_lane_up_to_a_whole_block(lanes):
    found = padded(np.arange(lanes))
    assert len(found) % WIDTH == 0
    assert len(found) < lanes + WIDTH
    np.testing.assert_array_equal(found, np.arange(len(found)).clip(max=lanes - 1))
