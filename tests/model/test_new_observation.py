"""A new kind of observation is this one file: the package is not changed for it."""

import numpy as np
import pytest

import hybridsde as hs
from hybridsde.model.observation import Observation
from hybridsde.model.parameters import Parameter
from hybridsde.model.variables import Variables
from tests.cases import assert_parameters
from tests.observed_cases import relaxing, unknown


class Photodiode(Observation, saved_as="photodiode"):
    """Reads the only state, with shot noise: the variance is `gain` times the signal."""

    parameters = (Parameter("gain", low=0, generated=True),)

    def __init__(self, variables):
        self.variables, self.columns, self.signals = variables, variables.states, variables.symbols[:1]

    def variance_function(self, values):
        return np.array([0 * values.T, values.T, 0 * values.T])

    def mean(self, points, values):
        return points[..., :1]

    def sample(self, means, values, rng):
        return rng.normal(means, np.sqrt(values[:, None] * np.abs(means)))

    def saved(self):
        return {}

    @classmethod
    def restored(cls, saved, surroundings):
        return cls(surroundings.variables)


def test_it_is_fitted_forecast_saved_and_opened(tmp_path):
    rng = np.random.default_rng(0)
    light = 40 + relaxing(rng, 2000, 0.1, 1, 8)
    series = hs.Series(rng.normal(light, np.sqrt(0.5 * light)), dt=0.1, names=["x"])
    sensor = Photodiode(Variables.of(["x"], [], 1, []))
    fit = hs.fit(series, model="physics", physics=unknown({"x": "k*(m - x)"}, "k", "m"), observe=sensor)
    assert_parameters(fit, {"k": 1, "m": 40, "G[x]": 8, "gain": 0.5})

    paths = fit.forecast(series, [210.0], paths=4000).paths
    assert paths.var() == pytest.approx(8**2 / 2 + 0.5 * 40, rel=0.25)  # the state's own variance is 38% less

    fit.save(tmp_path)
    opened = hs.load(tmp_path)
    assert str(opened) == str(fit)
    np.testing.assert_array_equal(opened.forecast(series, [210.0], paths=4000).paths, paths)
