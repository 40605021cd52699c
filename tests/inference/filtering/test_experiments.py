"""Known starts, runs that differ, stiff equations, and what the data cannot decide."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats
from scipy.integrate import solve_ivp
from scipy.linalg import expm, solve_continuous_lyapunov

import hybridsde as hs
from hybridsde.cli.main import main
from tests.cases import FINDINGS, assert_parameters, blurred, sampled
from tests.observed_cases import correlated, doses, relaxing, unknown


@pytest.fixture(scope="module")
def study():
    case, rates = doses(seed=0)
    return case, rates, case.fit()


def test_runs_that_differ_have_the_likelihood_found_by_quadrature(study):
    case, _, fit = study
    assert_parameters(fit, case.truth)
    values, effects = fit.parameters.value, np.linspace(-6, 6, 2001)
    decay = np.exp(-np.outer(values["k"] * np.exp(values["sd[k]"] * effects), case.series.t[0]))
    expected = 0.0
    for run, dose in zip(case.series.values, case.series.inputs["dose"], strict=True):
        given = stats.norm.pdf(run[:, 0], dose[0] / values["V"] * decay, values["measurement_sd[conc]"]).prod(axis=1)
        expected += np.log(np.trapezoid(given * stats.norm.pdf(effects), effects))
    assert fit.log_likelihood == pytest.approx(expected, abs=0.3)  # Laplace's error, over 24 runs


def test_each_run_gets_its_own_value(study, tmp_path):
    _, rates, fit = study
    fit.save(tmp_path)
    own = hs.load(tmp_path).run_parameters
    assert np.all(np.abs(own["k"] - rates) < 4 * own["stderr[k]"])


@pytest.mark.parametrize("rate", [0.18, 0.5])
def test_a_forecast_places_a_new_run_from_its_history(study, rate):
    t = np.array([0.5, 1, 2, 3, 4])
    history = hs.Series(10 * np.exp(-rate * t), t=t, names=["conc"], inputs={"dose": np.full(5, 100)})
    forecast = study[2].forecast(history, [6.0], paths=2000, inputs={"dose": [100]})
    assert forecast.mean[0, 0] == pytest.approx(10 * np.exp(-6 * rate), abs=0.2)  # the median subject is 1 or more away


def test_the_noise_may_differ_among_the_runs():
    rng = np.random.default_rng(0)
    sizes = np.exp(0.4 * rng.normal(size=12))
    series = hs.Series([relaxing(rng, 150, 0.1, 1, size) for size in sizes], dt=0.1, names=["x"])
    fit = hs.fit(series, degree=1, measurement_sd=0, vary=["G[x]"])
    assert_parameters(fit, {"G[x]": 1, "sd[G[x]]": 0.4})
    assert np.all(np.abs(fit.run_parameters["G[x]"] - sizes) < 4 * fit.run_parameters["stderr[G[x]]"])


def test_a_command_takes_the_same_options(study, tmp_path, monkeypatch):
    case, _, fit = study
    monkeypatch.chdir(tmp_path)
    runs = enumerate(zip(case.series.values, case.series.inputs["dose"], strict=True))
    tables = [pd.DataFrame({"id": i, "t": case.series.t[0], "conc": y[:, 0], "dose": u}) for i, (y, u) in runs]
    pd.concat(tables).to_csv("study.csv", index=False)
    physics = "equations: {A: -k*A}\nparameters: {k: null, V: null}\nbounds: {k: [0, null], V: [0, null]}"
    (tmp_path / "physics.yaml").write_text(physics)
    keys = "data.group=id data.inputs=dose model=physics physics=physics.yaml noise=none vary=k observe.conc=A/V"
    assert main(["fit", "study.csv", *keys.split(), "initial.t=0", "initial.A=dose", "out=run"]) == 0
    pd.testing.assert_frame_equal(hs.load("run").parameters, fit.parameters, rtol=1e-2)


def test_robertsons_stiff_reactions_are_fitted_and_simulated():
    def rates(_, y):
        first, second, third = 0.04 * y[0], 3e7 * y[1] ** 2, 1e4 * y[1] * y[2]
        return [third - first, first - second - third, second]

    t = np.linspace(0, 200, 26)
    true = solve_ivp(rates, (0, 200), [1, 0, 0], "Radau", t, rtol=1e-9, atol=1e-13).y.T
    measured = true[1:, [0, 2]] + 0.003 * np.random.default_rng(0).normal(size=(25, 2))
    equations = {"A": "k3*B*C - k1*A", "B": "k1*A - 3e7*B**2 - k3*B*C", "C": "3e7*B**2"}
    fit = hs.fit(
        hs.Series(measured, t=t[1:], names=["A", "C"]),
        model="physics",
        physics=unknown(equations, "k1", "k3"),
        hidden=["B"],
        initial={"t": 0, "A": 1, "B": 0, "C": 0},
        noise="none",
    )
    assert_parameters(fit, {"k1": 0.04, "k3": 1e4})
    np.testing.assert_allclose(fit.simulate([1, 0, 0], t)[0, :, :2], true[:, [0, 2]], atol=0.005)


@pytest.mark.filterwarnings("ignore:.*too_short")  # the rows are far apart for the fast state
def test_a_stiff_sde_is_fitted_and_has_its_stationary_covariance():
    drift, rng = np.array([[-1, 1], [0, -3000.0]]), np.random.default_rng(0)
    stationary, flow = solve_continuous_lyapunov(drift, -np.diag([1, 100.0**2])), expm(0.1 * drift)
    states = [np.zeros(2)]
    for kick in rng.multivariate_normal([0, 0], stationary - flow @ stationary @ flow.T, 400):
        states.append(flow @ states[-1] + kick)
    series, physics = hs.Series(np.array(states), dt=0.1), unknown({"x": "y - k*x", "y": "-3000*y"}, "k")
    fit = hs.fit(series, model="physics", physics=physics, measurement_sd=0, likelihood="filter")
    assert_parameters(fit, {"k": 1, "G[x]": 1, "G[y]": 100})
    values = fit.parameters.value
    drift[0, 0] = -values["k"]
    expected = solve_continuous_lyapunov(drift, -np.diag(values[["G[x]", "G[y]"]] ** 2))
    ends = fit.simulate([0, 0], [0, 6], paths=2000)[:, -1]
    np.testing.assert_allclose(ends.var(axis=0), expected.diagonal(), rtol=4 * np.sqrt(2 / 2000))


def test_rates_that_could_be_swapped_are_named():
    rng, t = np.random.default_rng(0), np.array([0, 0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 18, 24])
    series = hs.Series(10 * (np.exp(-0.15 * t) - np.exp(-1.5 * t)) + 0.1 * rng.normal(size=len(t)), t=t, names=["C"])
    physics = unknown({"gut": "-ka*gut", "C": "ka*gut - ke*C"}, "ka", "ke", "dose")
    options = {"hidden": ["gut"], "initial": {"gut": "dose", "C": 0}, "noise": "none"}
    with pytest.warns(hs.FitWarning, match=r"(?=.*ka = 1\.[45])(?=.*ka = 0\.1[45]).*several_optima"):
        hs.fit(series, model="physics", physics=physics, **options)


@pytest.mark.filterwarnings(FINDINGS)
def test_noise_that_a_hidden_state_leaves_open_is_named():
    series = blurred(sampled({"x": "v", "v": "-x - v"}, noise=[0.3, 1], dt=0.1, n=1500), 0.02, states=1)
    physics = unknown({"x": "v", "v": "-k*x - c*v"}, "k", "c")
    with pytest.warns(hs.FitWarning, match=r"only a combination of .*G\[v,x\].*hidden states"):
        hs.fit(series, model="physics", physics=physics, hidden=["v"], noise="full")


@pytest.mark.filterwarnings(FINDINGS)
@pytest.mark.parametrize("seed", range(3))
def test_a_noise_level_is_never_better_known_than_its_rows_allow(seed):
    """Exact positions put the measurement error on its floor."""
    series = blurred(sampled({"x": "v", "v": "-x - v"}, noise=[0, 1], dt=0.1, n=288, seed=seed), 0, states=1)
    value, stderr = hs.fit(series, order=2, degree=1).parameters.loc["G[x_dot]"]
    assert 0.95 < stderr / value * np.sqrt(2 * 288) < 2


@pytest.mark.filterwarnings(FINDINGS)
def test_physics_prints_its_definitions_and_its_values(study):
    fit = study[0].fit(physics=unknown({"A": "-loss"}, "k", "V", definitions={"loss": "k*A"}), vary=[])
    lines = str(fit).splitlines()
    assert lines[:2] == ["dA = (-loss) dt", "loss = A*k"]
    assert any(line.startswith("V = 10.") and "±" in line for line in lines)


def test_correlated_effects_have_the_likelihood_found_by_quadrature(tmp_path):
    case = correlated(seed=0, subjects=12)
    case.fit().save(tmp_path)
    fit = hs.load(tmp_path)
    assert_parameters(fit, case.truth)
    values, effects = fit.parameters.value, np.stack(np.meshgrid(*[np.linspace(-1.5, 1.5, 201)] * 2), axis=-1)
    sds, corr = values[["sd[CL]", "sd[V]"]].to_numpy(), values["corr[CL,V]"]
    prior = stats.multivariate_normal.pdf(effects, cov=np.outer(sds, sds) * [[1, corr], [corr, 1]]) * 0.015**2
    clearance, volume = (values[name] * np.exp(effects[..., i, None]) for i, name in enumerate(["CL", "V"]))
    curves = 100 / volume * np.exp(-clearance / volume * case.series.t[0])
    given = (stats.lognorm.pdf(run[:, 0], values["measurement_sd[c]"], scale=curves) for run in case.series.values)
    assert fit.log_likelihood == pytest.approx(sum(np.log(np.sum(each.prod(-1) * prior)) for each in given), abs=0.2)


def test_many_short_runs_leave_residuals_that_do_not_correlate():
    assert not doses(seed=1, subjects=60)[0].fit().diagnose()


def test_the_plots_of_runs_that_differ_follow_the_closed_form(study):
    case, _, fit = study
    t, curve = fit.plot("run", Figure().subplots()).lines[0].get_data()
    expected = case.series.inputs["dose"][0][0] / fit.parameters.value["V"] * np.exp(-fit.run_parameters.k[0] * t)
    np.testing.assert_allclose(curve, expected, rtol=1e-2)
    axes = fit.plot("quantiles", Figure().subplots())
    for line, band in zip(axes.lines, axes.collections, strict=True):
        assert band.get_paths()[0].contains_points(line.get_xydata()[1:-1]).mean() >= 0.5


def test_a_profile_is_students_interval_in_a_linear_regression():
    t = np.arange(10.0)
    x = 2 + 0.5 * t + np.random.default_rng(0).normal(size=10)
    physics, line = hs.Physics({"x": "b"}, {"a": None, "b": None}), stats.linregress(t, x)
    fit = hs.fit(hs.Series(x, t=t), model="physics", physics=physics, noise="none", initial={"x": "a"})
    expected = line.slope + np.array([0, -1, 1]) * stats.t.ppf(0.975, 8) * line.stderr
    np.testing.assert_allclose(fit.profile("b"), expected, rtol=2e-3)
    np.testing.assert_allclose(fit.profile("1/b"), 1 / expected[[0, 2, 1]], rtol=5e-3)


@pytest.mark.filterwarnings("ignore::hybridsde.errors.FitWarning")
def test_a_profile_is_open_where_the_data_sets_no_end():
    t = np.linspace(0, 2, 12)
    x = 10 * (1 - np.exp(-0.1 * t)) + 0.08 * np.random.default_rng(1).normal(size=12)
    physics = unknown({"x": "k*(top - x)"}, "k", "top")
    fit = hs.fit(hs.Series(x, t=t), model="physics", physics=physics, noise="none", initial={"x": 0})
    assert x.max() < fit.profile("top").low < 10 < 1000 < fit.profile("top").high
