import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

import hybridsde as hs
from hybridsde.data import blocks
from hybridsde.data.increments import Increments
from hybridsde.data.run import Run
from hybridsde.inference.regression import qr_update
from tests.cases import assert_recovers


def peak_and_fit(path, rows, dtype):
    np.save(path, lfilter([0.1], [1, -0.99], np.random.default_rng(0).normal(size=rows)).astype(dtype))
    tracemalloc.start()
    try:
        fit = hs.fit(hs.Series(np.load(path, mmap_mode="r"), dt=0.01), likelihood="euler")
        return tracemalloc.get_traced_memory()[1], fit
    finally:
        tracemalloc.stop()


def test_memory_does_not_grow_with_a_mapped_array(tmp_path):
    short, _ = peak_and_fit(tmp_path / "short.npy", 200_000, float)
    long, fit = peak_and_fit(tmp_path / "long.npy", 4_000_000, np.float32)
    assert long < short + 2e6  # under one byte for each further row
    assert_recovers(fit, {("x", "x"): -1})


@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=30), min_size=1, max_size=4))
def test_steps_join_complete_rows_of_one_run_whatever_the_blocks(present):
    runs = [
        Run(np.arange(len(p), dtype=float), np.where(p, 1, np.nan)[:, None], np.empty((len(p), 0))) for p in present
    ]
    joins = [k + 1 < len(p) and p[k] and p[k + 1] for p in present for k in range(len(p))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "ROWS", 7)
        assert Increments.along(runs).first().tolist() == np.flatnonzero(joins).tolist()


@pytest.mark.parametrize("dependent", [False, True])
def test_folding_keeps_the_precision_of_a_qr_factorisation(dependent):
    """Powers of a state far from zero, whose Gram matrix has a condition number past 1e20, and a late outlier."""
    x = 1000 + np.random.default_rng(0).normal(size=5000)
    x[4500] = 3000
    rows = np.column_stack([np.vander(x, 4, increasing=True), 2 * x if dependent else np.sin(x)])
    triangle = np.zeros((5, 5), order="F")
    for part in np.split(rows, 10):
        triangle = qr_update(triangle, np.asfortranarray(part))
    expected = np.abs(np.linalg.qr(rows, mode="r"))
    assert np.all(np.abs(np.abs(triangle) - expected) <= 1e-6 * expected + 1e-13 * np.linalg.norm(rows, axis=0))
