"""Exact starts beside process noise, and fits that are left with no value to fit."""

import numpy as np
import pytest
from scipy import stats

import hybridsde as hs
from tests.cases import FINDINGS, assert_parameters

pytestmark = pytest.mark.filterwarnings(FINDINGS)
DT, RATE, NOISE, SD = 0.2, 0.5, 0.3, 0.1
TRUTH = {"k": RATE, "G[x]": NOISE, "measurement_sd[x]": SD}


def decays(runs, rows):
    """Readings (runs, rows) of an Ornstein–Uhlenbeck process that starts at 5."""
    rng, keep = np.random.default_rng(0), np.exp(-RATE * DT)
    x = np.full((runs, rows), 5.0)
    for k in range(1, rows):
        x[:, k] = keep * x[:, k - 1] + NOISE * np.sqrt((1 - keep**2) / (2 * RATE)) * rng.normal(size=runs)
    return x + SD * rng.normal(size=x.shape)


def fitted(readings, start, **more):
    physics = hs.Physics({"x": "-k*x"}, dict.fromkeys(["k", *["x0"] * (start == "x0")]))
    return hs.fit(hs.Series(list(readings), dt=DT), model="physics", physics=physics, initial={"x": start}, **more)


@pytest.mark.parametrize(("runs", "start"), [(1, 5), (1, "x0"), (4, 5), (4, "x0")])
def test_a_start_that_matches_its_reading_leaves_the_sensors_error(runs, start):
    readings = decays(runs, 120 // runs)
    readings[:, 0] = 5
    assert_parameters(fitted(readings, start), TRUTH | ({"x0": 5} if start == "x0" else {}))


def test_a_fitted_start_uses_first_readings_that_it_cannot_match():
    fit = fitted(decays(40, 4), "x0")
    assert_parameters(fit, TRUTH | {"x0": 5})
    assert fit.parameters.stderr["x0"] < fit.parameters.value["measurement_sd[x]"] / np.sqrt(40)


@pytest.mark.parametrize(("known_sd", "first"), [(None, 1), (SD, 0)])
def test_the_first_reading_counts_if_its_error_is_known(known_sd, first):
    (readings,) = decays(1, 60)
    fit = fitted([readings], 5, measurement_sd=known_sd)
    (k, noise, sd), t = fit.parameters.value[list(TRUTH)], DT * np.arange(first, 60)
    covariance = noise**2 / (2 * k) * (np.exp(-k * np.abs(t - t[:, None])) - np.exp(-k * (t + t[:, None])))
    exact = stats.multivariate_normal(5 * np.exp(-k * t), covariance + sd**2 * np.eye(len(t)))
    assert fit.log_likelihood == pytest.approx(exact.logpdf(readings[first:]), abs=0.02)


def test_a_proportional_error_allows_a_start_at_zero():
    t = np.arange(40) / 4
    readings = 3 * (1 - np.exp(-RATE * t)) * (1 + 0.05 * np.random.default_rng(0).normal(size=40))
    physics = hs.Physics({"x": "k*(top - x)"}, {"k": None, "top": None})
    options = {"initial": {"x": 0}, "error": "proportional", "noise": "none"}
    fit = hs.fit(hs.Series(readings, t=t), model="physics", physics=physics, **options)
    assert_parameters(fit, {"k": RATE, "top": 3, "measurement_sd[x]": 0.05})


def test_counts_without_a_trend_have_no_drift():
    counts = np.random.default_rng(0).poisson(20, 100).astype(float)
    series = hs.Series(counts, dt=1.0)
    fit = hs.fit(series, error="poisson", noise="none")
    assert fit.terms.empty
    assert fit.forecast(series, [105.0], paths=2000).mean.item() == pytest.approx(20, abs=4 * np.sqrt(20 / 100))
