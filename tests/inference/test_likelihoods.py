import numpy as np
import pytest
from scipy import stats
from scipy.integrate import solve_ivp

import hybridsde as hs
from hybridsde.inference.closed_form import PILOT_STEPS
from tests.cases import (
    LORENZ_TERMS,
    assert_parameters,
    assert_recovers,
    coefficients,
    exact_ou,
    lorenz,
    sampled,
)


def test_euler_is_weighted_least_squares():
    t = np.cumsum(np.random.default_rng(0).uniform(0.01, 0.05, 9000))
    series = exact_ou(t=t)
    x, dt = series.values[0][:, 0], np.diff(t)
    design, target = np.vander(x[:-1], 3, increasing=True) * np.sqrt(dt)[:, None], np.diff(x) / np.sqrt(dt)
    expected, (squares,), *_ = np.linalg.lstsq(design, target)
    fit = hs.fit(series, degree=2, likelihood="euler", select="none")
    np.testing.assert_allclose(fit.terms.coefficient, expected, rtol=1e-9)
    covariance = squares / (len(dt) - 3) * np.linalg.inv(design.T @ design)
    np.testing.assert_allclose(fit.terms.stderr, np.sqrt(covariance.diagonal()), rtol=1e-9)
    density = stats.norm.logpdf(np.diff(x), design @ expected * np.sqrt(dt), np.sqrt(squares / len(dt) * dt))
    assert fit.result.info.log_likelihood == pytest.approx(density.sum())


def test_trapezoid_is_two_stage_least_squares():
    series = exact_ou(dt=0.01, n=20_000)
    x = series.values[0][:, 0]
    library = np.vander(x, 3, increasing=True)
    instruments, regressors = library[:-1], (library[:-1] + library[1:]) / 2
    inverse = np.linalg.inv(instruments.T @ regressors)
    errors = np.sqrt((inverse @ instruments.T @ instruments @ inverse.T).diagonal() / 0.01)
    fit = hs.fit(series, degree=2, likelihood="trapezoid", select="none")
    np.testing.assert_allclose(fit.terms.coefficient, inverse @ instruments.T @ np.diff(x) / 0.01, atol=1e-3)
    np.testing.assert_allclose(fit.terms.stderr, errors, rtol=0.02)


def test_trapezoid_is_unbiased_where_euler_is_not():
    series = exact_ou(dt=0.25, n=PILOT_STEPS * 2)
    assert_recovers(hs.fit(series), {("x", "x"): -1})
    assert_recovers(hs.fit(series, likelihood="euler"), {("x", "x"): (np.exp(-0.25) - 1) / 0.25})


@pytest.mark.parametrize(("likelihood", "keys"), [("euler", {"scheme": "euler", "substeps": 1}), ("trapezoid", {})])
def test_auto_tells_how_the_data_was_made(likelihood, keys):
    fit = hs.fit(lorenz(**keys))
    assert f"Likelihood: {likelihood}" in str(fit)
    assert_recovers(fit, LORENZ_TERMS)
    assert_parameters(fit, {"G[x]": 1, "G[y]": 1, "G[z]": 1})


def test_a_long_series_does_not_fit_the_quadrature_error():
    assert_recovers(hs.fit(lorenz(n=200_000, noise=0.3, substeps=8)), LORENZ_TERMS)


@pytest.mark.parametrize("keys", [{"scheme": "euler", "substeps": 1}, {}])
def test_data_without_noise(keys):
    fit = hs.fit(lorenz(noise=0, n=3000, **keys))
    assert_recovers(fit, LORENZ_TERMS)
    assert fit.terms.stderr.max() < 1e-3


def test_standard_errors_match_the_scatter_of_repeats():
    fits = [hs.fit(exact_ou(n=4000, dt=0.1, seed=seed), degree=0, keep={"x": ["x"]}) for seed in range(60)]
    rates = [(coefficients(fit)["x", "x"] + 1) / fit.terms.stderr.iloc[-1] for fit in fits]
    noises = [(fit.parameters.value.iloc[0] - 1) / fit.parameters.stderr.iloc[0] for fit in fits]
    for scores in (rates, noises):
        assert np.std(scores) == pytest.approx(1, abs=3 / np.sqrt(2 * 60))
        assert abs(np.mean(scores)) < 3.5 / np.sqrt(60)


def test_no_increment_spans_two_runs_or_a_missing_value():
    runs = [
        run[: 20 + i % 30].copy() for i, run in enumerate(lorenz(n=60_000, substeps=4).values[0].reshape(300, 200, 3))
    ]
    for run in runs:
        run[10, 1] = np.nan
    fit = hs.fit(hs.Series(runs, dt=0.01), likelihood="trapezoid")
    assert fit.result.info.count == sum(len(run) - 3 for run in runs)
    assert_recovers(fit, LORENZ_TERMS)


def test_uneven_times_and_a_pause():
    fine = lorenz(n=60_000, dt=0.002, substeps=4)
    rows = np.cumsum(np.random.default_rng(0).integers(1, 8, 12_000))
    rows[6000:] += 5000
    assert_recovers(hs.fit(hs.Series(fine.values[0][rows], t=fine.t[0][rows])), LORENZ_TERMS)


def test_a_held_input():
    rng = np.random.default_rng(0)
    u, x, decay = rng.choice([-1.0, 1.0], 5000), [0.0], np.exp(-0.05)
    for push in u[:-1]:
        x.append(decay * x[-1] + 2 * push * (1 - decay) + 0.1 * np.sqrt((1 - decay**2) / 2) * rng.normal())
    assert_recovers(hs.fit(hs.Series(np.array(x), dt=0.05, inputs={"u": u})), {("x", "x"): -1, ("x", "u"): 2})


def test_a_smooth_input():
    forced = sampled({"x": "-x + 2*(sin(t) + sin(2.3*t))"}, noise=0.01, dt=0.02)
    t = forced.t[0]
    fit = hs.fit(hs.Series(forced.values[0], t=t, inputs={"u": np.sin(t) + np.sin(2.3 * t)}))
    assert_recovers(fit, {("x", "x"): -1, ("x", "u"): 2})


def test_full_and_scalar_noise():
    mixing = np.array([[1.0, 0], [0.8, 0.5]])
    series = hs.Series(np.hstack([exact_ou(seed=seed).values[0] for seed in (1, 2)]) @ mixing.T, dt=0.05)
    full = hs.fit(series, noise="full")
    assert_recovers(full, {("x", "x"): -1, ("y", "y"): -1})
    assert_parameters(full, {"G[x,x]": 1, "G[y,x]": 0.8, "G[y,y]": 0.5})
    with pytest.warns(hs.FitWarning, match="noise=full"):
        scalar = hs.fit(series, noise="scalar")
    assert_parameters(scalar, {"G": np.sqrt(np.sum(mixing**2) / 2)})


def test_measurement_error_is_doubted(lorenz_series):
    noisy = lorenz_series.values[0] + 0.3 * np.random.default_rng(0).normal(size=(5000, 3))
    with pytest.warns(hs.FitWarning) as caught:
        hs.fit(hs.Series(noisy, dt=0.01), likelihood="trapezoid")
    assert any("measurement error" in str(each.message) for each in caught)


def test_coarse_steps_are_doubted():
    with pytest.warns(hs.FitWarning) as caught:
        fit = hs.fit(lorenz(dt=0.1, n=2000), likelihood="trapezoid")
    assert "Library: polynomial" in str(fit)  # no law is sought in the rule's own error
    assert any("far within one step" in str(warning.message) for warning in caught)


def test_a_slower_rate_of_sampling_is_not_a_pause():
    t = np.append(np.arange(0, 2, 0.001), np.arange(2, 100, 0.1))
    assert hs.fit(exact_ou(t=t)).result.info.count == len(t) - 1


def test_an_outlier_is_located():
    x = exact_ou(dt=0.01).values[0]
    x[2500] = 5
    with pytest.warns(hs.FitWarning) as caught:
        hs.fit(hs.Series(x, dt=0.01), likelihood="trapezoid")
    assert "standard deviations, at t = 25" in str(caught[0].message)


@pytest.mark.parametrize("tolerance", [1e-4, 1e-8])
def test_the_error_of_an_ode_solver_is_not_fitted(tolerance):
    t = np.arange(0, 30, 0.01)
    solved = solve_ivp(
        lambda _, h: [h[0] - 0.5 * h[0] * h[1], h[0] * h[1] - 2 * h[1]], (0, 30), [4, 1], t_eval=t, rtol=tolerance
    )
    truth = {("x", "x"): 1, ("x", "x*y"): -0.5, ("y", "y"): -2, ("y", "x*y"): 1}
    assert coefficients(hs.fit(hs.Series(solved.y.T, t=t))) == pytest.approx(truth, rel=2e-3)


@pytest.mark.parametrize(("noise", "substeps"), [(0, 40), (0.001, 40), (0.1, 10)])
def test_the_substeps_of_an_euler_simulator_are_not_reported_as_terms(noise, substeps):
    fit = hs.fit(lorenz(noise=noise, scheme="euler", substeps=substeps))
    assert_recovers(fit, LORENZ_TERMS)
    assert "Euler steps a sample" in str(fit)


def test_small_true_terms_are_not_taken_for_euler_substeps():
    rows = {"x": "10*(y - x) + 0.002*x*z", "y": "x*(28 - z) - y + 0.001*x**2*y", "z": "x*y - 8/3*z + 0.003*y**2"}
    small = {("x", "x*z"): 0.002, ("y", "x**2*y"): 0.001, ("z", "y**2"): 0.003}
    assert_recovers(hs.fit(sampled(rows, noise=0.01, start=[1, 1, 28])), LORENZ_TERMS | small)
