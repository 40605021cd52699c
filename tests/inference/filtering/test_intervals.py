"""Readings that are rounded, past a limit, repeated, or summed over an interval."""

from dataclasses import replace

import numpy as np
import pytest
import sympy
from scipy import stats

import hybridsde as hs
from hybridsde.data.run import Run
from hybridsde.datasets.system import System
from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.model.initial import InitialState
from hybridsde.model.sensors import Sensor, Sensors
from hybridsde.solvers.smoother import filtered
from tests.cases import assert_parameters, assert_recovers
from tests.observed_cases import assay, coarse, cooling, saturated, triplicates, unknown

X = sympy.Symbol("x")


def one_reading(value, side, spread, error, **keys):
    """A state of 3 ± `spread`, and the run that reads it once."""
    model = System({"x": "-x"}, noise=0).model
    sensors = Sensors(model.variables, [Sensor("x", X, error, **keys)])
    start = InitialState(model.variables, {"x": (sympy.Float(3), sympy.Float(spread))})
    model = model.with_parts(observation=sensors, initial=start).with_values(sensors, [4.0] * len(sensors.free))
    values, sides = np.array([[value], [np.nan]]), np.array([[side], [0]])
    return replace(model, step=1), Run(np.arange(2.0), values, np.empty((2, 0)), censored=sides)


@pytest.mark.parametrize("error", ["normal", "student"])
@pytest.mark.parametrize(
    ("value", "side", "keys", "lower", "upper"),
    [
        (0, 0, {"limits": [2.5, None]}, -np.inf, 2.5),
        (5, 1, {}, 5, np.inf),
        (4, 0, {"resolution": 1}, 3.5, 4.5),
        (4, 0, {"resolution": 1e-4}, 4 - 5e-5, 4 + 5e-5),
        (4, 0, {"resolution": 1, "limits": [None, 4]}, 3.5, np.inf),
    ],
)
def test_an_interval_gives_the_posterior_found_by_quadrature(error, value, side, keys, lower, upper):
    model, run = one_reading(value, side, 0.6, error, sd=0.3, **keys)
    x, errors = np.linspace(-3, 9, 20_001), stats.t(4, scale=0.3) if error == "student" else stats.norm(scale=0.3)
    joint = stats.norm.pdf(x, 3, 0.6) * (errors.cdf(upper - x) - errors.cdf(lower - x)) * (x[1] - x[0])
    mean, moments = joint @ x / joint.sum(), filtered(model, [run]).moments
    assert moments.mean[0, 0] == pytest.approx(mean, abs=1e-3)
    assert moments.covariance[0, 0, 0] == pytest.approx(joint @ (x - mean) ** 2 / joint.sum(), rel=5e-3)
    density = joint.sum() / (upper - lower if np.isfinite(upper - lower) else 1)
    assert FilterLikelihood(model, [run]).log_densities(model)[0] == pytest.approx(np.log(density), abs=2e-3)


@pytest.mark.parametrize(
    ("value", "side", "keys", "expected"),
    [
        (2, -1, {}, stats.poisson.cdf(1, 3)),
        (5, 1, {}, stats.poisson.sf(5, 3)),
        (1, 0, {"limits": [2, None]}, stats.poisson.cdf(2, 3)),
        (5, 0, {"limits": [None, 5]}, stats.poisson.sf(4, 3)),
    ],
)
def test_a_cell_excludes_its_count_and_a_limit_includes_it(value, side, keys, expected):
    model, run = one_reading(value, side, 0, "poisson", **keys)
    assert FilterLikelihood(model, [run]).log_densities(model)[0] == pytest.approx(np.log(expected), abs=1e-3)


def test_a_reading_far_past_the_prediction_stays_finite():
    model, run = one_reading(100, 1, 0.6, "normal", sd=0.8)
    assert filtered(model, [run]).moments.mean[0, 0] == pytest.approx(3 + 0.36 * 97, rel=1e-3)
    assert FilterLikelihood(model, [run]).log_densities(model)[0] == pytest.approx(stats.norm.logsf(97))


def test_cells_and_the_option_give_one_fit(tmp_path):
    case = assay(seed=0)
    fit = case.fit()
    assert_parameters(fit, case.truth)
    runs = enumerate(case.series.values)
    cells = (f"{i},{t},{c or '<0.5'}\n" for i, run in runs for t, c in zip(case.series.t[0], run[:, 0], strict=True))
    (tmp_path / "assay.csv").write_text("id,t,c\n" + "".join(cells))
    from_cells = case._replace(series=hs.read(tmp_path / "assay.csv", group="id")).fit(limits={})
    assert from_cells.log_likelihood == pytest.approx(fit.log_likelihood, abs=1e-3)
    from_cells.save(tmp_path / "model")
    assert hs.load(tmp_path / "model").forecast(case.series, [30.0]).paths.min() == 0.5


@pytest.mark.parametrize(
    ("make", "said"), [(saturated, "a ceiling at 4.5"), (cooling, "steps of 1"), (coarse, "steps of 1")]
)
def test_the_default_notices_what_the_instrument_does(make, said):
    case = make(seed=0)
    fit = case.fit()
    assert_parameters(fit, case.truth)
    assert said in str(fit)


def test_a_hybrid_notices_a_ceiling_and_puts_no_network_in_its_place():
    case = saturated(seed=0)
    fit = case.fit(model="hybrid")
    assert_parameters(fit, case.truth)
    assert "a ceiling at 4.5" in str(fit)
    assert "network_x" not in str(fit)


def test_a_staircase_has_the_plain_law_and_jumps_do_not_beat_it():
    series = cooling(seed=1).series
    fit = hs.fit(series)
    assert_recovers(fit, {("T", "1"): 20 / cooling(1).truth["time"], ("T", "T"): -1 / cooling(1).truth["time"]})
    assert hs.fit(series, jumps=True, degree=1).log_likelihood < fit.log_likelihood + 2
    assert not (fit.forecast(series, [2500.0]).paths % 1).any()


def test_replicates_tell_the_sensor_from_the_process():
    case = triplicates(seed=0)
    assert_parameters(case.fit(), case.truth)
    assert_recovers(hs.fit(case.series), {("x", "1"): 4, ("x", "x"): -1})


def test_a_combined_error_has_both_sizes():
    rng, t = np.random.default_rng(0), np.linspace(0, 12, 300)
    true = 50 * np.exp(-0.5 * t)
    series = hs.Series(true + np.hypot(0.3, 0.1 * true) * rng.normal(size=len(t)), t=t)
    fit = hs.fit(series, model="physics", physics=unknown({"x": "-k*x"}, "k"), noise="none", error="combined")
    assert_parameters(fit, {"k": 0.5, "measurement_sd[x]": 0.3, "proportional_sd[x]": 0.1})


def test_counts_follow_uneven_intervals():
    t = np.cumsum([1, 1, 2, 1, 3, 1, 1, 0.5, 1, 2, 1, 1])
    counts = np.random.default_rng(0).poisson(-np.diff(5000 * np.exp(-0.2 * np.append(0, t))))
    options = {"observe": {"cases": "k*n"}, "initial": {"t": 0, "n": "n0"}, "error": "poisson", "exposure": 1}
    series, physics = hs.Series(counts, t=t, names="cases"), unknown({"n": "-k*n"}, "k", "n0")
    fit = hs.fit(series, model="physics", physics=physics, noise="none", **options)
    k, n0 = fit.parameters.value[["k", "n0"]]
    expected = stats.poisson.logpmf(counts, -np.diff(n0 * np.exp(-k * np.append(0, t)))).sum()
    assert fit.log_likelihood == pytest.approx(expected, abs=0.05)
    ahead = t[-1] + np.array([0, 1, 4])
    forecast = fit.forecast(series, ahead[1:], paths=1000)
    np.testing.assert_allclose(forecast.mean[:, 0], -np.diff(n0 * np.exp(-k * ahead)), rtol=0.03)
