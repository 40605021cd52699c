import numpy as np
import pytest
from scipy.interpolate import CubicSpline

from hybridsde.data.inputs import InputCurve

T = np.cumsum(np.random.default_rng(0).uniform(0.5, 1.5, 30))
INPUTS = np.column_stack([np.sin(T), T**2])


def test_the_smooth_curve_is_the_cubic_spline():
    times = np.linspace(T[0], T[-1], 200)
    np.testing.assert_allclose(InputCurve(False, True).at(times, T, INPUTS), CubicSpline(T, INPUTS)(times), atol=1e-8)


@pytest.mark.parametrize(("delay", "expected"), [(0, [2, 6, 6, 6]), (1, [2, 2, 6, 6]), (1.25, [2, 2, 5, 6])])
def test_a_late_step_keeps_its_area(delay, expected):
    acting = InputCurve(True, delays=(delay,)).acting(np.arange(4.0), np.array([[2.0], [6], [6], [6]]))
    np.testing.assert_allclose(acting[:, 0], expected)


def test_each_input_has_its_own_delay_and_keeps_its_first_value_before():
    acting = InputCurve(False, True, (0, 2.5)).acting(T, INPUTS)
    np.testing.assert_allclose(acting, np.column_stack([np.sin(T), np.maximum(T - 2.5, T[0]) ** 2]), atol=1e-8)
