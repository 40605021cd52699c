import numpy as np
import pytest

import hybridsde as hs
from tests.cases import assert_parameters, assert_recovers, exact_ou
from tests.finding_cases import DECAY, remembering


@pytest.mark.parametrize("time", [0.3, 3])
def test_a_curved_drift_tells_the_memory_time(time):
    fit = hs.fit(hs.Series(remembering(0, time, "x - x**3", noise=2), dt=0.05), memory=1)
    assert_recovers(fit, {("x", "x"): 1, ("x", "x**3"): -1}, errors=3)
    assert_parameters(fit, {"memory_time[x]": time, "G[x]": 2}, errors=3)
    assert fit.diagnose() == []


def test_a_linear_drift_takes_the_shorter_time_and_names_the_other(tmp_path):
    series = hs.Series(remembering(1, 0.3) + 0.05 * np.random.default_rng(0).normal(size=5000), dt=0.05)
    with pytest.warns(hs.FitWarning, match="cannot tell the memory time"):
        fit = hs.fit(series, **DECAY, memory=1)
    assert_parameters(fit, {"k": 1, "memory_time[x]": 0.3, "G[x]": 1, "measurement_sd[x]": 0.05}, errors=3)
    k, time, noise, _ = fit.parameters.value
    assert fit.drift([[2]])[0, 0] == pytest.approx(-2 * k)
    assert fit.simulate([0], [0, 10], paths=5000)[:, 1, 0].var() == pytest.approx(
        noise**2 / (2 * k * (1 + k * time)), rel=0.08
    )
    assert fit.spectrum([1], dt=0).x.iloc[0] == pytest.approx(
        2 * noise**2 / (k**2 + 4 * np.pi**2) / (1 + (2 * np.pi * time) ** 2)
    )
    assert fit.backtest(series, 5).coverage_90.mean() == pytest.approx(0.9, abs=0.06)
    fit.save(tmp_path)
    assert str(hs.load(tmp_path)) == str(fit)
    assert hs.load(tmp_path).diagnose(series) == []


def test_bounds_on_the_rate_choose_the_long_memory():
    physics = hs.Physics({"x": "-k*x"}, {"k": None}, bounds={"k": (0.7, None)})
    fit = hs.fit(hs.Series(remembering(2, 3), dt=0.05), model="physics", physics=physics, memory=1)
    assert_parameters(fit, {"k": 1, "memory_time[x]": 3, "G[x]": 1}, errors=3)


def test_white_noise_is_found_to_have_none():
    fit = hs.fit(exact_ou(n=2000), **DECAY, memory=1)
    assert "memory_time[x]" not in fit.parameters.index
    assert "No memory was found" in str(fit)
