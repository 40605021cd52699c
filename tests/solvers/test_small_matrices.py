"""The compiled linear algebra, against LAPACK's."""

import numpy as np
import pytest

from hybridsde.inference.least_squares import qr_update
from hybridsde.solvers.compiled.gram import whitened_gram
from hybridsde.solvers.compiled.simd import STRIP
from hybridsde.solvers.compiled.subsets import moved_misfits


@pytest.mark.parametrize(("count", "size"), [(1, 1), (STRIP - 1, 3), (STRIP, 7), (3 * STRIP + 5, 23)])
def test_the_whitened_gram_matrix(count, size):
    rng = np.random.default_rng(0)
    triangle, rows = np.linalg.qr(rng.normal(size=(2 * size, size)), "r"), rng.normal(size=(count, size))
    whitened = np.linalg.solve(triangle.T, rows.T)
    np.testing.assert_allclose(whitened_gram(triangle, rows), np.triu(whitened @ whitened.T), atol=1e-10)


@pytest.mark.parametrize("size", [6, 130])
@pytest.mark.parametrize("start", ["like the rest", "flat", "tiny"])
def test_a_triangle_takes_in_rows_whatever_its_first_ones(size, start):
    rng = np.random.default_rng(0)
    rows = np.vander(rng.uniform(1, 2, 6000), 6) if size == 6 else rng.normal(size=(6000, size))
    rows[:1000] *= {"like the rest": 1, "flat": np.arange(size) > 0, "tiny": 1e-9}[start]
    found = qr_update(np.zeros((size, size), order="F"), np.array(rows, order="F"))
    np.testing.assert_allclose(np.abs(found), np.abs(np.linalg.qr(rows, "r")), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("members", [[], [2], [4, 0, 3]])
def test_the_misfit_of_every_subset_one_move_away(members):
    rng = np.random.default_rng(0)
    table, penalties = rng.normal(size=(7, 12)), rng.uniform(1, 2, 6)
    table[5] = table[0] - table[3]
    misfits, costs = moved_misfits(table, np.array(members, dtype=int), penalties, 1e-8)
    for drop, add in np.ndindex(len(members) + 1, 7):
        subset = members[:drop] + members[drop + 1 :] + [add] * (add < 6)
        if add in members or (subset and np.linalg.matrix_rank(table[subset]) < len(subset)):
            assert costs[drop, add] == np.inf
            continue
        left = table[-1] - table[subset].T @ np.linalg.lstsq(table[subset].T, table[-1])[0]
        assert (misfits[drop, add], costs[drop, add]) == pytest.approx((left @ left, penalties[subset].sum()))
