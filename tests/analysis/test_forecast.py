import numpy as np
import pytest
from scipy import stats

import hybridsde as hs
from hybridsde.analysis.forecast import Forecast
from hybridsde.analysis.metrics import forecast_metrics
from tests.cases import exact_ou, lorenz, sampled


@pytest.mark.parametrize("solver", ["builtin", "torchsde", {"method": "srk"}])
def test_a_forecast_has_the_moments_of_the_transition_density(solver):
    fit = hs.fit(exact_ou(), model="physics", physics=hs.Physics({"x": "-x"}))
    forecast = fit.forecast(hs.Series([0.0, 2.0], t=[9, 10]), [10, 10.3, 11], 20_000, solver=solver)
    decay = np.exp(-np.array([0, 0.3, 1]))
    sd = fit.diffusion(0).item() * np.sqrt((1 - decay**2) / 2)
    np.testing.assert_allclose(forecast.mean[:, 0], 2 * decay, atol=4 * sd.max() / np.sqrt(20_000))
    np.testing.assert_allclose(forecast.paths.std(0)[:, 0], sd, rtol=4 / np.sqrt(40_000))


def test_a_forecast_carries_the_uncertainty_of_parameters():
    series = sampled({"x": "1"}, n=1001)
    fit = hs.fit(series, model="physics", physics=hs.Physics({"x": "v"}, {"v": None}))
    ends = fit.forecast(series, [20], 4000).paths
    assert ends.var() == pytest.approx(fit.diffusion(0).item() ** 2 * (10 + 10**2 / 10), rel=4 * np.sqrt(2 / 4000))


def test_bands_cover_over_many_forecasts(lorenz_fit):
    fresh = lorenz(n=8000, seed=5)
    x, t = fresh.values[0], fresh.t[0]
    trials = [
        (lorenz_fit.forecast(hs.Series(x[k : k + 1], t=t[k : k + 1]), t[k + 1 : k + 21], seed=k), x[k + 1 : k + 21])
        for k in range(0, 7900, 20)
    ]
    assert forecast_metrics(trials)["coverage_90"] == pytest.approx(0.9, abs=3 * np.sqrt(0.09 / len(trials)))


def test_scores_match_the_closed_forms_of_a_normal():
    paths = stats.norm.ppf((np.arange(4000) + 0.5) / 4000)[:, None, None] * np.ones((1, 3, 1))
    y = np.array([0.5, 2.0])
    crps = y * (2 * stats.norm.cdf(y) - 1) + 2 * stats.norm.pdf(y) - 1 / np.sqrt(np.pi)
    expected = {
        "mse": 2.125,
        "path_mse": 3.125,
        "nll": -stats.norm.logpdf(y).mean(),
        "crps": crps.mean(),
        "coverage_90": 0.5,
        "diverged": 0,
    }
    found = forecast_metrics([(Forecast(np.arange(3), ("x",), paths), np.array([[0.5], [np.nan], [2]]))])
    assert found == pytest.approx(expected, rel=1e-3)


def test_diverged_paths_are_counted_and_left_out():
    fit = hs.fit(sampled({"x": "x**2 - x"}, noise=0.2), model="physics", physics=hs.Physics({"x": "x**2 - x"}))
    with pytest.warns(hs.FitWarning, match="paths diverged"):
        forecast = fit.forecast(hs.Series([1.0], dt=1), [5, 10])
    assert 50 < forecast.diverged < 150
    assert np.isfinite([forecast.mean, forecast.quantile(0.9)]).all()
    with pytest.raises(hs.FitError, match="Every path"):
        fit.forecast(hs.Series([9.0], dt=1), [5])


def test_the_history_is_matched_by_name_and_time(lorenz_fit):
    plain, shuffled = hs.Series([[1.0, 2, 20]], t=[5]), hs.Series([[20.0, 1, 2]], t=[5], names=["z", "x", "y"])
    np.testing.assert_array_equal(*(lorenz_fit.forecast(history, [5.1]).paths for history in (plain, shuffled)))
    with pytest.raises(hs.DataError, match="absolute times"):
        lorenz_fit.forecast(plain, [0.1])
    with pytest.raises(hs.DataError, match="needs the states"):
        lorenz_fit.forecast(hs.Series([1.0], dt=1), [1])
