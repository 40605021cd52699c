import numpy as np
import pytest

import hybridsde as hs
from hybridsde.data.conserved import linear_relations

A, B = np.random.default_rng(0).normal(size=(2, 500)).cumsum(axis=1)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ([A[:5]], "Too few rows: 5"),
        ([A, np.full(500, 2.0)], "'y' is constant"),
        ([A, np.full(500, np.nan)], "'y' has no values"),
        ([A, B, A], "'x', 'z' are duplicates"),
        ([A, 1e3 * A], "'x', 'y' are duplicates"),
    ],
)
def test_unlearnable_data_is_refused(columns, message):
    with pytest.raises(hs.DataError, match=message):
        hs.fit(hs.Series(np.column_stack(columns), dt=1))


def test_a_transposed_array_is_suspected():
    with pytest.raises(hs.DataError, match="transpose"):
        hs.fit(hs.Series(np.stack([A, B]), dt=1))


@pytest.mark.filterwarnings("ignore:.*correlated_noise")  # the noises of a conserved sum must correlate
@pytest.mark.parametrize(
    ("columns", "relations"),
    [
        ([A, B], []),
        ([A, B, 1 - A - B], ["x + y + z = 1"]),
        ([A, 1 - 1e3 * A], ["x + 0.001*y = 0.001"]),
        ([A, B, 2 * A + B], ["x + 0.5*y - 0.5*z = 0"]),
    ],
)
def test_conserved_sums_are_found(columns, relations):
    assert list(map(str, linear_relations(hs.Series(np.column_stack(columns), dt=1)))) == relations


def test_a_conserved_sum_is_doubted():
    with pytest.warns(hs.FitWarning) as caught:
        hs.fit(hs.Series(np.column_stack([A, B, 1 - A - B]), dt=1))
    assert "'x', 'y', 'z' are linearly dependent: x + y + z = 1 is conserved" in str(caught[0].message)


def test_a_step_test_warns_only_if_nothing_says_how_its_input_acts():
    heated = hs.example({"x": "2 - x"}, noise=0.02, dt=0.02, n=600)
    series = hs.Series(heated.values, t=heated.t, inputs={"u": 4.0})
    physics = hs.Physics({"x": "gain*u - x"}, {"gain": None})
    for model in ("physics", "sparse"):
        gain = hs.fit(series, model=model, physics=physics).parameters.loc["gain"]
        assert abs(gain.value - 0.5) < 3 * gain.stderr
    with pytest.warns(hs.FitWarning, match="'u' never changes.*before the step"):
        hs.fit(series, degree=1)
