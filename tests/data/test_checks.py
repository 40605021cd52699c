import numpy as np
import pytest

import hybridsde as hs

A, B = np.random.default_rng(0).normal(size=(2, 500)).cumsum(axis=1)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ([A[:5]], "Too few rows: 5"),
        ([A, np.full(500, 2.0)], "'y' is constant"),
        ([A, np.full(500, np.nan)], "'y' has no values"),
        ([A, B, A], "'x', 'z' are duplicates"),
        ([A, 1 - 1e3 * A], "'x', 'y' are duplicates"),
    ],
)
def test_unlearnable_data_is_refused(columns, message):
    with pytest.raises(hs.DataError, match=message):
        hs.fit(hs.Series(np.column_stack(columns), dt=1))


def test_a_transposed_array_is_suspected():
    with pytest.raises(hs.DataError, match="transpose"):
        hs.fit(hs.Series(np.stack([A, B]), dt=1))


@pytest.mark.filterwarnings("ignore:.*correlated_noise")  # the noises of a conserved sum must correlate
def test_a_conserved_sum_is_doubted():
    with pytest.warns(hs.FitWarning, match="'x', 'y', 'z' are linearly dependent"):
        hs.fit(hs.Series(np.column_stack([A, B, 1 - A - B]), dt=1))
