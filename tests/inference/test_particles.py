from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import softmax

import hybridsde as hs
from hybridsde.analysis.states import smooth
from hybridsde.data.run import runs_of
from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.inference.likelihoods.particle import ParticleLikelihood
from hybridsde.inference.moves import particles as moves
from hybridsde.inference.response_surface import minimised
from hybridsde.model.drift import Drift
from hybridsde.model.jumps import Jumps
from hybridsde.model.module_physics import known_drift
from tests.cases import FINDINGS
from tests.particle_cases import (
    OUTBREAK,
    VOLATILITY,
    blurred_well,
    exact_changes,
    grid_filter,
    kalman_fit,
    measured,
    model_of,
    near_zero,
    outbreak,
    small_counts,
    volatile,
)

LINEAR = {"x": "-0.5*x + y", "y": "-x - 0.3*y"}


def linear(rows=40, noise=None, **given):
    model = model_of(
        LINEAR, noise or {"x": "0.3", "y": "0.5"}, columns=["x"], hidden=["y"], **{"measurement_sd": 0.2} | given
    )
    return model, runs_of(measured(model, [1, 0], np.arange(rows) * 0.3, 0)[0], ["x"], ())


def estimated(model, runs, particles, seed=0):
    """Return ln L and its error."""
    samples = ParticleLikelihood(model, runs, particles, seed).replicated(model, model.repeated(1)).samples
    return samples.mean(), samples.std()


def assert_as_kalman(model, runs, particles=200, exact=None):
    found, error = estimated(model, runs, particles)
    expected = FilterLikelihood(exact or model, runs).deviances(exact or model, (exact or model).repeated(1))[0]
    assert error < 0.2
    assert found == pytest.approx(-expected / 2, abs=4 * error + 0.01)


def test_the_stated_error_is_the_scatter_about_the_kalman_filter():
    model, runs = linear(25)
    expected = FilterLikelihood(model, runs).deviances(model, model.repeated(1))[0]
    found, errors = np.transpose([estimated(model, runs, 24, seed) for seed in range(30)])
    scores = (found + expected / 2) / errors
    assert abs(scores.mean()) < 3 / np.sqrt(30)
    assert 0.7 < scores.std() < 1.45


@pytest.mark.parametrize(
    "given",
    [
        {"measurement_sd": 0},
        {"measurement_sd": 0, "noise": {"x": "0", "y": "0.5"}},
        {"noise": {"x": "0.3*dW_a", "y": "0.4*dW_a + 0.3*dW_b"}},
        {"exposure": 0.2},
        {"resolution": {"x": 0.05}},
        {"initial": {"t": -1, "x": [1, 0.3], "y": 0}},
        {"events": [{"when": "t == 4", "set": {"y": "y/2 + 1"}}], "exposure": 0.3},
        {"stiff": True},
    ],
    ids=str,
)
def test_a_linear_model_has_the_kalman_filters_likelihood(given):
    assert_as_kalman(*linear(**given))


def test_physics_that_is_a_module_has_the_likelihood_of_its_equations():
    class Rotation(torch.nn.Module):
        def forward(self, t, h):
            return h @ h.new_tensor([[-0.5, -1], [1, -0.3]])

    model, runs = linear(10)
    assert_as_kalman(
        model.with_parts(drift=Drift(known_drift(hs.Physics(Rotation()), model.variables))), runs, 48, model
    )


def assert_likelihood(model, readings, expected, dt=0.25, most_error=0.1):
    found, error = estimated(model, runs_of(hs.Series(readings, dt=dt, names=["x"]), ["x"], ()), 200)
    assert error < most_error
    assert found == pytest.approx(expected, abs=4 * error + 0.02)


def relaxing(rows, **given):
    """Return a linear model with a stated start, a path of it in steps of 0.25, and that path's distribution."""
    model = model_of({"x": "3 - x"}, {"x": "0.6"}, step=0.125, initial={"t": -0.25, "x": 3}, **given)
    t = 0.25 * np.arange(1, rows + 1)
    covariance = 0.18 * (np.exp(-np.abs(t - t[:, None])) - np.exp(-t - t[:, None]))
    paths = stats.multivariate_normal(np.full(rows, 3), covariance, seed=1)
    return model, paths.rvs(), paths


def test_an_exact_sensor_with_a_limit_has_the_probability_of_a_normal_orthant():
    model, x, paths = relaxing(20, measurement_sd=0, limits={"x": [None, 2.9]})
    past, seen = np.flatnonzero(x >= 2.9), np.flatnonzero(x < 2.9)
    gain = np.linalg.solve(paths.cov[np.ix_(seen, seen)], paths.cov[np.ix_(seen, past)]).T
    given = 3 + gain @ (x[seen] - 3), paths.cov[np.ix_(past, past)] - gain @ paths.cov[np.ix_(seen, past)]
    expected = stats.multivariate_normal(paths.mean[seen], paths.cov[np.ix_(seen, seen)]).logpdf(x[seen])
    assert 4 < len(past) < 16
    assert_likelihood(
        model, x, expected + stats.multivariate_normal(-given[0], given[1], seed=0).logcdf(-2.9 + 0 * past)
    )


def test_an_exact_sensor_that_rounds_coarsely_has_the_probability_of_a_box():
    model, x, paths = relaxing(8, measurement_sd=0, resolution={"x": 1})
    assert_likelihood(model, x.round(), np.log(paths.cdf(x.round() + 0.5, lower_limit=x.round() - 0.5)))


@pytest.mark.parametrize(
    ("given", "read", "log_slope"),
    [
        ({"observe": {"x": "exp(x)"}, "measurement_sd": 0}, np.exp, lambda x: x),
        ({"error": "lognormal", "measurement_sd": 1e-4}, lambda x: x, lambda x: 0 * x),
        ({"error": "proportional", "measurement_sd": 1e-4}, lambda x: x, lambda x: 0 * x),
    ],
)
def test_a_sharp_sensor_has_the_density_of_the_path(given, read, log_slope):
    model, x, paths = relaxing(20, **given)
    assert_likelihood(model, read(x), paths.logpdf(x) - log_slope(x).sum())


def test_a_sharp_student_error_with_an_outlier_has_the_grid_filters_likelihood():
    model, x, _ = relaxing(20, error="student", measurement_sd=0.03)
    x[9], grid = x[9] + 2, np.linspace(1, 5, 301)
    densities = np.vstack([np.ones(len(grid)), stats.t.pdf(x[:, None], 3, grid, 0.03)])
    expected = grid_filter(grid, 3 - grid, 0.6 + 0 * grid, 0.25, densities, np.eye(len(grid))[150])[0]
    assert_likelihood(model.at(np.array([3.0])), x, expected)


def test_jumps_of_an_exact_state_have_their_mixture():
    model, jumps = model_of({"x": "0"}, {"x": "0.1"}, step=1, measurement_sd=0), Jumps({"x": 0}, [0.0])
    model = model.with_parts(jumps=jumps).with_values(jumps, np.array([0.05, 0.5, 1]))
    series, counts = measured(model, [0], np.arange(80.0), 1)[0], np.arange(6)[:, None]
    densities = stats.norm.pdf(np.diff(series.values[0][:, 0]), 0.5 * counts, np.sqrt(0.01 + counts))
    found, error = estimated(model, runs_of(series, ["x"], ()), 400)
    expected = np.log(np.sum(stats.poisson.pmf(counts, 0.05) * densities, axis=0)).sum()
    assert found == pytest.approx(expected, abs=4 * error + 0.01)


@pytest.mark.parametrize("limit", [-np.inf, -0.8])
def test_a_double_well_has_the_grid_filters_likelihood_and_states(limit):
    given = {"measurement_sd": 0.6, "initial": {"x": [0, 1]}, "limits": {"x": [limit, None]} if limit > -9 else {}}
    model, grid = model_of({"x": "x - x**3"}, {"x": "0.8"}, **given), np.linspace(-4, 4, 301)
    series = measured(model, [1], np.arange(40.0), 0)[0]
    y, runs = series.values[0], runs_of(series, ["x"], ())
    densities = np.where(y <= limit, stats.norm.cdf(limit, grid, 0.6), stats.norm.pdf(y, grid, 0.6))
    drift = np.clip(grid - grid**3, -20, 20)
    expected, means = grid_filter(grid, drift, 0.8 + 0 * grid, 1, densities, stats.norm.pdf(grid))
    found, error = estimated(model, runs, 400)
    assert found == pytest.approx(expected, abs=4 * error + 0.02)
    assert abs(FilterLikelihood(model, runs).deviances(model, model.repeated(1))[0] / 2 + expected) > 0.5
    np.testing.assert_allclose(smooth(replace(model, particles=400), runs).mean[0][:, 0], means, atol=0.1)


def test_counts_of_a_small_population_have_the_grid_filters_likelihood():
    model = model_of({"N": "N*(1 - N/5)"}, {"N": "0.6*N"}, step=0.125, error="poisson", initial={"N": 4})
    series, logs = measured(model, [4], np.arange(40.0), 0)[0], np.log(4) + 0.03 * np.arange(-200, 80)
    densities, runs = stats.poisson.pmf(series.values[0], np.exp(logs)), runs_of(series, ["N"], ())
    expected = grid_filter(logs, 1 - np.exp(logs) / 5 - 0.18, 0.6 + 0 * logs, 1, densities, np.eye(280)[200])[0]
    likelihood = ParticleLikelihood(model, runs, 400, 0)
    found, error = estimated(model, runs, 400)
    assert found == pytest.approx(expected, abs=4 * error + 0.02)
    assert stats.kstest(likelihood.steps(model).standardized[0], "norm").pvalue > 0.01


def three_values():
    physics = hs.Physics({"x": "a + b*x + c*x**2"}, dict.fromkeys("abc"), bounds={"c": (0, 100)})
    model = model_of({"x": "0"}, {"x": "1"}, physics=physics, measurement_sd=1)
    return replace(model, values=np.array([1.0, 4, 2]), covariance=np.eye(3) / 100)


def test_the_optimiser_finds_a_noisy_minimum_on_a_ridge_and_on_a_bound():
    rng = np.random.default_rng(0)

    def deviances(rows):
        a, b, c = np.log(rows[:, 0] / 2), np.log(rows[:, 1] / 3), rows[:, 2]
        return ((a + b) / 0.02) ** 2 + (a / 0.2) ** 2 + (c + 1) ** 2 + rng.normal(size=len(rows))

    found, is_settled = minimised(deviances, minimised(deviances, three_values(), 0, True)[0], 0, False)
    assert is_settled
    np.testing.assert_allclose(found.values, [2, 3, 0], atol=0.3)
    np.testing.assert_allclose(found.errors[:2], [0.4, 0.6], rtol=0.35)


def test_iterations_that_go_astray_leave_the_start_as_it_was():
    start = three_values()

    def with_a_hole(rows):  # the slope leads away from the best place
        return np.sum((rows - 3) ** 2, axis=1) - 100 * np.all(rows == start.values, axis=1)

    assert minimised(with_a_hole, start, 0, False) == (start, False)


@pytest.mark.filterwarnings(FINDINGS)
def test_runs_that_differ_in_a_level_have_the_kalman_filters_fit_which_is_exact():
    rng = np.random.default_rng(0)
    series = hs.Series([level + rng.normal(size=8) for level in (-1, 0.5, 1, 3, 4)], dt=1, names=["x"])
    given = {"physics": hs.Physics({"x": "m - x"}, {"m": None}), "noise": hs.Physics({"x": "1"}), "measurement_sd": 0.5}
    kalman = hs.fit(series, model="physics", **given, vary=["m"], likelihood="filter")
    fit = hs.fit(series, model="physics", **given, vary=["m"], likelihood="particle", training={"particles": 128})
    assert fit.log_likelihood == pytest.approx(kalman.log_likelihood, abs=4 * fit.log_likelihood_error + 0.15)
    own, exact = (each.parameters.loc[["m", "sd[m]"]] for each in (fit, kalman))
    assert np.all(np.abs(own.value - exact.value) < 0.6 * exact.stderr)
    np.testing.assert_allclose(fit.run_parameters, kalman.run_parameters, atol=0.2)
    ahead = fit.forecast(hs.Series(series.values[-1], dt=1, names=["x"]), [20.0], paths=300).paths
    assert ahead.mean() == pytest.approx(kalman.run_parameters.m.iloc[-1], abs=0.25)


@pytest.mark.filterwarnings(FINDINGS)
def test_the_posterior_and_the_profile_by_noisy_filters_are_the_exact_ones():
    series = hs.Series(relaxing(12)[1] + np.random.default_rng(0).normal(0, 0.3, 12), dt=0.25, names=["x"])
    law = hs.Physics({"x": "s"}, {"s": (0, 1)})  # whose sign means nothing
    given = {"physics": hs.Physics({"x": "3 - x"}), "noise": law, "measurement_sd": 0.3}
    fit = hs.fit(series, model="physics", **given, likelihood="particle", training={"particles": 8})
    model, sizes = fit.result.model, np.linspace(0, 4, 200)[:, None]
    deviances = FilterLikelihood(model, fit.result.runs_of(series)).deviances(model, sizes)
    exact = stats.rv_discrete(values=(np.arange(200), softmax(-(deviances + model.space.prior_deviance(sizes)) / 2)))
    found = fit.posterior().summary().loc["s"]
    assert found["mean"] == pytest.approx(exact.mean() * sizes[1, 0], abs=4 * found.sd / np.sqrt(found.ess))
    assert found.sd == pytest.approx(exact.std() * sizes[1, 0], rel=4 / np.sqrt(found.ess))
    own, usual = fit.profile("s**2"), hs.fit(series, model="physics", **given).profile("s**2")
    assert (own.low, own.high) == pytest.approx((usual.low, usual.high), abs=0.15 * (usual.high - usual.value))


def test_a_hidden_volatility_is_found_smoothed_forecast_compared_and_saved(tmp_path):
    series, h = volatile(0, 200)
    fit = hs.fit(series, **VOLATILITY, training={"particles": 32})
    table = fit.parameters.loc[["kappa", "beta", "sigma"]]
    assert np.all(np.abs(table.value - [0.1, 0.7, 0.5]) < 3 * table.stderr)
    assert np.all(table.stderr < [0.15, 0.25, 0.3])
    assert "because a hidden state sets the size of the noise" in str(fit)
    assert 0 < fit.log_likelihood_error < 0.3
    states = fit.smooth(series)
    assert np.corrcoef(states.mean[0][:, 1], h)[0, 1] > 0.7
    assert 0.7 < np.std((states.mean[0][:, 1] - h) / states.sd[0][:, 1]) < 1.3
    with pytest.warns(hs.FitWarning, match="changes with 't'"):
        constant = hs.fit(series, model="physics", physics=hs.Physics({"x": "0"}))
    assert hs.compare({"volatile": fit, "constant": constant}).delta_bic["constant"] > 10
    fit.save(tmp_path / "model")
    loaded, x = hs.load(tmp_path / "model"), series.values[0]
    assert (loaded.log_likelihood, loaded.log_likelihood_error) == (fit.log_likelihood, fit.log_likelihood_error)
    calm, wild = (
        loaded.forecast(hs.Series(x[: row + 1], dt=1, names=["x"]), [row + 1.0], paths=300).paths[:, 0, 0].std()
        for row in (20 + h[20:].argmin(), 20 + h[20:].argmax())
    )
    assert wild > 2 * calm


def test_the_kalman_filter_refuses_a_state_that_only_sets_the_noise():
    with pytest.raises(hs.ConfigError, match="needs likelihood=particle or auto"):
        hs.fit(volatile(0, 50)[0], **VOLATILITY, likelihood="filter")


def test_a_volatility_cannot_differ_between_runs():
    with pytest.raises(hs.ConfigError, match="Fit each run alone"):
        hs.fit(hs.Series([volatile(seed, 20)[0].values[0] for seed in (0, 1)], dt=1), **VOLATILITY, vary=["beta"])


def test_an_outbreak_from_one_case_is_fitted_by_particles_and_may_die_out():
    fit = hs.fit(series := outbreak(0, rows=18), **OUTBREAK, training={"particles": 200})
    assert "particle, on 18 steps, because some counts are small" in str(fit)
    table = fit.parameters.loc[["beta", "rho"]]
    assert np.all(np.abs(table.value - [1.6, 0.3]) < 3 * table.stderr)
    assert fit.smooth(series).mean[0].min() >= 0
    paths = fit.forecast(hs.Series(series.values[0][:2], t=[1, 2], names=["cases"]), np.arange(3, 30), paths=200).paths
    assert paths.min() == 0
    assert 0.02 < np.mean(paths[:, :, 0].sum(axis=1) < 20) < 0.9


@pytest.mark.filterwarnings(FINDINGS)
def test_a_record_that_is_too_long_for_particles_is_checked_on_its_beginning(monkeypatch):
    monkeypatch.setattr(moves, "_CHECKED", 3000)
    monkeypatch.setattr(moves, "_AFFORDABLE", 3000)
    given = {"observe": {"n": "3*x**2"}, "error": "poisson"}  # the Kalman filter cannot keep both signs of x
    series = measured(model_of({"x": "-x"}, {"x": "1.2"}, columns=["n"], **given), [1], np.arange(100.0) / 2, 0)[0]
    with pytest.warns(hs.FitWarning, match="some counts are small.*likelihood=particle"):
        fit = hs.fit(series, model="physics", physics=hs.Physics({"x": "-x"}), **given, training={"particles": 64})
    assert fit.result.info.likelihood == "filter"


@pytest.mark.parametrize("values", [2, 15])
def test_monte_carlo_error_alone_moves_to_particles_no_more_often_among_many_values(values):
    """Each change is the mean of as many filters as a check runs, and its error is far above what matters."""
    filters = 100 * np.random.default_rng(0).normal(size=(1000, 2 * values + 1, 8))
    errors = filters.std(axis=-1, ddof=1) / np.sqrt(8)
    differs = [moves._Check(*each, False).differs for each in zip(np.abs(filters.mean(axis=-1)), errors, strict=True)]
    assert np.mean(differs) == pytest.approx(1 - np.exp(-0.4), abs=0.06)


@pytest.mark.parametrize(
    ("make", "seed", "setting", "is_biased"),
    [
        (small_counts, 23, 4, False),
        (small_counts, 2, 4, True),
        (blurred_well, 13, 0.5, False),
        (blurred_well, 2, 0.25, True),
        (near_zero, 12, 0.6, False),
        (near_zero, 20, 0.6, True),
    ],
)
def test_auto_moves_over_where_a_grid_filter_has_another_optimum(make, seed, setting, is_biased, monkeypatch):
    kalman = kalman_fit(*(case := make(seed, setting))[:2])
    shift = np.abs(exact_changes(case, kalman)[0]).max()
    assert shift > 0.6 if is_biased else shift < 0.3
    monkeypatch.setattr(moves, "fit_by_particles", lambda start, *_: replace(start, likelihood="particle"))
    assert moves.checked_by_particles(kalman, None).likelihood == ("particle" if is_biased else "filter")


@pytest.mark.filterwarnings(FINDINGS)
def test_learned_states_have_the_kalman_filters_fit_which_is_exact():
    series = measured(linear(measurement_sd=0.1)[0], [1, 0], np.arange(60) * 0.4, 0)[0]
    kalman = hs.fit(series, hidden=1, horizon=1)
    fit = hs.fit(series, hidden=1, likelihood="particle", training={"particles": 32})
    assert fit.result.info.likelihood == "particle"
    assert fit.log_likelihood == pytest.approx(kalman.log_likelihood, abs=1.5)


def test_a_collapse_names_its_row():
    rng = np.random.default_rng(0)
    counts = rng.poisson(500, 30).astype(float)
    counts[17] = 1200
    given = {"physics": hs.Physics({"N": "0"}), "noise": hs.Physics({"N": "3"}), "error": "poisson"}
    with pytest.warns(hs.FitWarning) as caught:
        hs.fit(
            hs.Series(counts, dt=2, names=["N"]),
            model="physics",
            **given,
            likelihood="particle",
            training={"particles": 16},
        )
    assert "collapse at row 18 (t = 34)" in " ".join(str(each.message) for each in caught)
