"""Error bars on the drift, and the forecasts that carry them."""

from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure

import hybridsde as hs
from hybridsde.analysis.uncertainty import drift_sd
from tests.cases import exact_ou, sampled

BRIEFLY = {"max_steps": 2}


@pytest.fixture(scope="module")
def hybrid():
    series = sampled({"x": "-2*x + 4*exp(-8*(x - 0.5)**2)"}, noise=1.0, dt=0.05, n=1500)
    return hs.fit(series, model="hybrid", degree=1, keep={"x": ["x"]}, trainer=BRIEFLY)


def test_a_linear_drifts_sd_is_its_coefficients_error_times_the_state():
    fit = hs.fit(exact_ou(n=1000), degree=0, keep={"x": ["x"]}, forbid={"x": ["1"]})  # so that it has no rivals
    assert fit.drift_sd([0, -2, 3])[:, 0] == pytest.approx(fit.terms.stderr[0] * np.array([0, 2, 3]))


def test_a_physics_parameters_error_passes_through_its_formula():
    fit = hs.fit(exact_ou(n=1000), model="physics", physics=hs.Physics({"x": "-exp(a)*x"}, {"a": None}))
    value, error = fit.parameters.loc["a"]
    assert fit.drift_sd(2).item() == pytest.approx(2 * np.exp(value) * error)


@pytest.mark.parametrize("solver", ["builtin", "torchsde"])
def test_forecasts_draw_the_drift_with_that_sd(hybrid, solver):
    """Over a short time from far away, the paths spread by the noise and by the drift's error alone."""
    start, dt, paths = 40.0, 0.002, 1000
    found = hybrid.forecast(hs.Series([[start]], t=[0.0], names=["x"]), [dt], paths, solver=solver).paths
    expected = (hybrid.drift_sd(start).item() * dt) ** 2 + hybrid.diffusion(start).item() ** 2 * dt
    assert expected > 2 * dt
    assert found.var() == pytest.approx(expected, rel=4 * np.sqrt(2 / paths))


def test_the_bands_beside_a_network_allow_for_a_further_force(hybrid):
    model, x = hybrid.result.model, np.linspace(-1, 1.2, 45)
    network_alone = replace(model, drift=model.drift.with_residuals(*model.drift.residuals))
    assert np.all(hybrid.drift_sd(x)[:, 0] > drift_sd(network_alone, np.stack([x, 0 * x]))[0])
    errors = hybrid.drift(x)[:, 0] - (-2 * x + 4 * np.exp(-8 * (x - 0.5) ** 2))
    assert np.mean(np.abs(errors) < 1.645 * hybrid.drift_sd(x)[:, 0]) > 0.8


def test_the_network_is_described_drawn_and_saved(hybrid, tmp_path):
    assert "network_x depends on x" in str(hybrid)
    axes = hybrid.plot("network", Figure().subplots())
    x, shape = axes.lines[0].get_data()
    assert abs(x[np.argmax(shape - np.polyval(np.polyfit(x, shape, 1), x))] - 0.5) < 0.2
    hybrid.save(tmp_path)
    np.testing.assert_array_equal(hs.load(tmp_path).drift_sd(x), hybrid.drift_sd(x))


def test_a_residual_that_is_switched_off_is_absent_but_for_the_bands(tmp_path):
    series = exact_ou(n=3000, dt=0.05)
    fit, sparse = hs.fit(series, model="hybrid", trainer=BRIEFLY), hs.fit(series)
    assert "network" not in str(fit) and fit.terms.equals(sparse.terms)
    assert fit.drift_sd(0).item() > 0
    fit.posterior(draws=200, chains=2)
    fit.save(tmp_path)
    assert hs.load(tmp_path).drift_sd(0) == fit.drift_sd(0)
    with pytest.raises(hs.ConfigError, match="no built-in residual"):
        fit.plot("network", Figure().subplots())


def test_a_residual_under_heavy_tails_is_trained_and_its_band_holds():
    series = sampled({"x": "-2*x + 4*exp(-8*(x - 0.5)**2)"}, noise=1.0, dt=0.05, n=600)
    noisy = hs.Series(series.values[0] + 0.05 * np.random.default_rng(0).standard_t(3, (600, 1)), dt=0.05, names=["x"])
    fit = hs.fit(noisy, model="neural", degree=1, error="student", trainer={"max_steps": 10})
    assert "Trained by pac_bayes" in str(fit)
    assert abs(fit.drift(0.5).item() - 3) < 3 * fit.drift_sd(0.5).item() < 3
