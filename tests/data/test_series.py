import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hybridsde as hs

VALUES = np.random.default_rng(0).normal(size=(50, 2))
T = np.arange(50) * 0.1


@pytest.mark.parametrize("convert", [np.array, torch.tensor, pd.DataFrame, np.ndarray.tolist, np.ma.array])
def test_one_run_in_any_container(convert):
    series = hs.Series(convert(VALUES), dt=0.1)
    assert series.names == ["x", "y"]
    np.testing.assert_array_equal(series.values, [VALUES])
    np.testing.assert_allclose(series.t, [T])


def test_default_names_past_three():
    assert hs.Series(np.zeros((5, 4)), dt=1).names == ["x1", "x2", "x3", "x4"]


def test_runs_of_unequal_length_with_inputs():
    series = hs.Series([VALUES, VALUES[:7]], t=[T, T[:7]], inputs={"u": [2 * T, T[:7]]})
    assert [len(run) for run in series.values] == [50, 7]
    np.testing.assert_array_equal(series.inputs["u"][0], 2 * T)


def test_frames_are_aligned_by_column_name():
    frame = pd.DataFrame(VALUES, columns=["a", "b"])
    series = hs.Series([frame, frame[["b", "a"]]], t=T)
    assert series.names == ["a", "b"]
    np.testing.assert_array_equal(series.values[1], VALUES)


def test_masked_values_are_missing():
    series = hs.Series(np.ma.masked_less(VALUES, 0), dt=1)
    np.testing.assert_array_equal(np.isnan(series.values[0]), VALUES < 0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "exactly one of dt"),
        ({"dt": 0}, "dt must be"),
        ({"t": T[:-1]}, "50 rows"),
        ({"t": np.r_[T[:25], T[:25]]}, "jumps back from 2.4 to 0 at row 26.*group="),
        ({"t": np.r_[T[:25], T[24], T[26:]]}, "repeats: 2.4"),
        ({"t": np.r_[np.nan, T[1:]]}, "missing or infinite at row 1"),
        ({"t": pd.date_range("2020", periods=50)}, "dates"),
        ({"dt": 1, "names": ["a"]}, "1 names for 2 columns"),
        ({"dt": 1, "names": ["a", "a"]}, "'a' is used twice"),
        ({"dt": 1, "names": ["a", "t"]}, "means time"),
        ({"dt": 1, "inputs": {"u": np.r_[T[:-1], np.inf]}}, "'u' is infinite at row 50"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises((hs.DataError, hs.ConfigError), match=message):
        hs.Series(VALUES, **keys)


@pytest.mark.filterwarnings("ignore:The uneven time stamps")
@given(st.floats(31, 190), st.sampled_from(["%.2f", "%.3f", "%.5g", "%.7g"]), st.sampled_from([0, 12.5]))
def test_rounded_stamps_become_their_grid(rate, form, origin):
    true = origin + np.arange(3000) / rate
    stamps = np.array([float(form % t) for t in true])
    slips = np.count_nonzero(np.abs(np.diff(stamps) - np.median(np.diff(stamps))) > 1e-9)
    if not 0 < slips < (750 if 75 < rate < 100 else 5):  # so few could as well be dropped or doubled rows
        np.testing.assert_allclose(np.diff(hs.Series(true, t=stamps).t[0]), 1 / rate, rtol=1e-3)


def test_single_precision_stamps_become_their_grid():
    t = (np.arange(100_000) * 0.01).astype(np.float32)
    np.testing.assert_allclose(np.diff(hs.Series(t, t=t).t[0]), 0.01, rtol=1e-6)


def test_a_rounded_grid_keeps_its_holes():
    true = np.delete(np.arange(500) / 150, [7, 100, 101])
    np.testing.assert_allclose(hs.Series(true, t=true.round(3)).t[0], true, atol=1e-5)


@pytest.mark.parametrize(
    "t",
    [
        np.delete(T, 25),
        np.array([k for k in range(200) if k % 7 != 6]),
        np.array([0.0, 1, 3, 4, 6]),
        np.cumsum(np.random.default_rng(0).uniform(0.5, 1.5, 200)).round(2),
        np.arange(200) + np.random.default_rng(0).uniform(-0.01, 0.01, 200),
    ],
)
def test_uneven_times_are_kept(t):
    np.testing.assert_allclose(hs.Series(t, t=t).t[0], t, atol=1e-12)


def test_a_frames_time_column_is_not_a_state():
    frame = pd.DataFrame({"time": T, "a": VALUES[:, 0]})
    for t in ("time", frame.time):
        series = hs.Series(frame, t=t)
        assert (series.names, series.t[0].tolist()) == (["a"], T.tolist())


def test_one_input_level_a_run():
    series = hs.Series([VALUES, VALUES[:3]], dt=1, inputs={"T": [300, 310]})
    assert series.inputs["T"][1].tolist() == [310] * 3


def test_an_ambiguous_grid_is_announced():
    with pytest.warns(hs.FitWarning, match="regular step of 2.33"):
        hs.Series(VALUES, t=[k for k in range(200) if k % 7 in (0, 2, 4)][:50])
