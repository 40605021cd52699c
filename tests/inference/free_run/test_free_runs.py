"""Fits for a horizon, smooth and late inputs, and learned hidden states, against data from SciPy's solvers."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torchsde
from scipy.integrate import solve_ivp
from scipy.interpolate import CubicSpline
from scipy.signal import lfilter, lsim

import hybridsde as hs
from hybridsde.api.fit import Fit
from hybridsde.api.options import Options
from hybridsde.api.pipeline import prefit
from hybridsde.cli.main import main
from hybridsde.data.run import Run
from hybridsde.inference.free_run.bounded import stays_bounded
from hybridsde.inference.free_run.subspace import subspace_fit
from hybridsde.inference.likelihoods.rollout import RolloutLikelihood
from hybridsde.solvers.smoother import filtered
from tests.cases import exact_ou


def steps(rng, n, hold):
    return np.repeat(rng.uniform(-1, 1, n // hold), hold)


def driven(y, u, dt=1.0):
    return hs.Series(y, dt=dt, names=["y"], inputs={"u": u})


def free_run(fit, series, given=30):
    """The RMS error of the mean forecast, and the share of the data in the 90% band."""
    t, y, u = series.t[0], series.values[0][:, 0], series.inputs["u"][0]
    history = hs.Series(y[:given], t=t[:given], names=["y"], inputs={"u": u[:given]})
    forecast = fit.forecast(history, t[given:], inputs={"u": u[given:]}, paths=60)
    low, high = forecast.quantile([0.05, 0.95])[..., 0]
    return np.sqrt(np.mean((forecast.mean[:, 0] - y[given:]) ** 2)), np.mean((low < y[given:]) & (y[given:] < high))


def duffing(seed, n=700):
    """y'' = u − y − 0.3 y' − y³/2, with a spline through rough samples of u, and a sensor error of 0.002."""
    rng, t = np.random.default_rng(seed), 0.5 * np.arange(n)
    u = lfilter([0.5], [1, -0.5], rng.normal(size=n))
    force = CubicSpline(t, u)

    def rates(time, state):
        return state[1], force(time) - state[0] - 0.3 * state[1] - state[0] ** 3 / 2

    y = solve_ivp(rates, t[[0, -1]], [0, 0], t_eval=t, rtol=1e-6, atol=1e-7).y[0]
    return driven(y + 0.002 * rng.normal(size=n), u, 0.5)


@pytest.fixture(scope="module")
def oscillator():
    return hs.fit(duffing(0), order=2, horizon=100)


def test_an_oscillator_under_a_smooth_force(oscillator):
    terms = oscillator.terms.set_index("term")
    assert set(terms.index) == {"y", "y_dot", "u", "y**3"}
    np.testing.assert_allclose(terms.coefficient[["y", "y_dot", "u", "y**3"]], [-1, -0.3, 1, -0.5], rtol=0.01)
    error, coverage = free_run(oscillator, duffing(1))
    assert error < 0.0025
    assert 0.8 < coverage < 0.97


def test_every_solver_follows_the_smooth_curve_and_the_delay(oscillator, tmp_path):
    model = oscillator.result.model.with_constant_noise(np.zeros((2, 2)))
    Fit(replace(oscillator.result, model=replace(model, step=0.05, delays={"u": [1.0, 0.0]}))).save(tmp_path)
    fit, t, u = hs.load(tmp_path), 0.5 * np.arange(12), np.cos(2.0 * np.arange(12))
    force = CubicSpline(t, np.append(u[[0, 0]], u[:-2]))
    truth = solve_ivp(
        lambda s, x: fit.drift(x, inputs={"u": force(s)})[0], t[[0, -1]], [0.5, 0], t_eval=t, rtol=1e-7
    ).y.T
    np.testing.assert_allclose(fit.simulate([0.5, 0], t, inputs={"u": u})[0], truth, atol=1e-4)
    np.testing.assert_allclose(fit.simulate([0.5, 0], t, inputs={"u": u}, solver="torchsde")[0], truth, atol=5e-3)
    sde, start = fit.sde.driven(t, {"u": u}), torch.tensor([[0.5, 0.0]], dtype=torch.float64)
    with torch.no_grad():
        np.testing.assert_allclose(torchsde.sdeint(sde, start, torch.tensor(t), dt=0.05)[:, 0], truth, atol=5e-3)


def test_the_rollout_of_an_exact_series_has_the_closed_form():
    series = exact_ou(n=400)
    result = hs.fit(series, model="physics", physics=hs.Physics({"x": "-k*x"}, {"k": None})).result
    model, x = replace(result.model, euler_step=None), series.values[0][:, 0]
    likelihood = RolloutLikelihood(model, result.runs_of(series), 7)
    leads = np.tile(np.arange(1, 8), len(likelihood.targets) // 7)
    expected = x[likelihood.targets] - x[likelihood.targets - leads] * np.exp(-model.values[0] * 0.05 * leads)
    np.testing.assert_allclose(likelihood.errors(model)[:, 0], expected, atol=1e-6)


def test_a_forecast_starts_where_the_filter_does(oscillator):
    model = oscillator.result.model
    (run,) = oscillator.result.runs_of(duffing(0, 80))
    likelihood = RolloutLikelihood(model, [run], 1)
    innovations = filtered(model, [run]).innovations.errors[likelihood.targets, 0, 0]
    np.testing.assert_allclose(likelihood.errors(model)[:, 0], innovations, atol=2e-4)


@pytest.mark.filterwarnings("ignore::hybridsde.errors.FitWarning")
def test_standard_errors_allow_for_overlapping_forecasts():
    physics, scores = hs.Physics({"y": "b*u - k*y"}, {"k": None, "b": None}), []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        u, keep = steps(rng, 1500, 15), np.exp(-0.1)
        y = lfilter([0, 1], [1, -keep], (1 - keep) * u + 0.02 * rng.normal(size=1500))
        model = prefit(driven(y, u), Options.of({"model": "physics", "physics": physics, "horizon": 40})).estimate.model
        scores.append((model.physics_values - 0.1) / model.errors[:2])
    assert 0.55 < np.sqrt(np.mean(np.square(scores))) < 1.6


def lagged(seed):
    """Two lags in a row, of 20 and 4 steps, which one state can follow only roughly."""
    rng = np.random.default_rng(seed)
    u = steps(rng, 1200, 40)
    return driven(lsim(([1], [80, 24, 1]), u, np.arange(1200.0), interp=False)[1] + 0.001 * rng.normal(size=1200), u)


def test_a_poor_free_run_is_noticed_and_horizon_mends_it():
    with pytest.warns(hs.FitWarning) as caught:
        one_step = hs.fit(lagged(0), degree=1)
    assert any("poor_free_run" in str(each.message) and "horizon=200" in str(each.message) for each in caught)
    mended = hs.fit(lagged(0), degree=1, horizon=200)
    assert free_run(mended, lagged(0))[0] < free_run(one_step, lagged(0))[0] / 1.3  # as the finding says
    error, coverage = free_run(mended, lagged(1))
    assert error < free_run(one_step, lagged(1))[0]
    assert 0.8 < coverage < 0.97


def test_stated_initial_values_and_a_sensor_are_fitted_for_a_horizon():
    t, rng = np.linspace(0, 5, 60), np.random.default_rng(0)
    series = hs.Series(9 * np.exp(-1.4 * t) + 0.01 * rng.normal(size=60), t=t, names=["light"])
    physics = hs.Physics({"c": "-k*c"}, {"k": (1, 1), "c0": (2, 2)})
    options = {"observe": {"light": "c**2"}, "initial": {"c": "c0"}, "noise": "none", "horizon": 59}
    found = hs.fit(series, model="physics", physics=physics, **options).parameters.value
    np.testing.assert_allclose([found["k"], abs(found["c0"])], [0.7, 3], rtol=0.01)


@pytest.mark.filterwarnings("ignore::hybridsde.errors.FitWarning")
def test_a_hybrid_is_trained_on_windows_of_the_horizon():
    fit = hs.fit(lagged(0), model="hybrid", degree=1, horizon=30, trainer={"max_steps": 2})
    assert fit.result.info.training["window"] == 30
    assert free_run(fit, lagged(1))[0] < 0.1


@pytest.mark.filterwarnings("ignore::hybridsde.errors.FitWarning")
def test_a_network_for_a_horizon_does_not_learn_the_path_by_heart():
    fit = hs.fit(lagged(0), model="neural", horizon=30, trainer={"max_steps": 2})
    error, coverage = free_run(fit, lagged(1))
    assert len(fit.terms) == 0
    assert error < 1.2 * free_run(hs.fit(lagged(0), degree=1, horizon=30), lagged(1))[0]
    assert coverage > 0.8


def test_a_free_run_that_diverges_is_told_from_one_that_does_not(oscillator):
    model, runs = oscillator.result.model, oscillator.result.runs_of(duffing(0, 200))
    softening = np.where(np.array(model.space.names) == "dy_dot: y**3", -3, 1)
    assert stays_bounded(model, runs)
    assert not stays_bounded(model.at(softening * model.values), runs)


@pytest.mark.filterwarnings("ignore::hybridsde.errors.FitWarning")
def test_a_default_fit_of_the_tanks_runs_free(real_data):
    table = pd.read_csv(real_data / "cascaded_tanks.csv")
    fit = hs.fit(driven(table.yEst, table.uEst, 4))
    assert not fit.result.model.drift.uses_time  # waves in time can imitate the upper tank under this one input
    assert free_run(fit, driven(table.yVal, table.uVal, 4))[0] < table.yVal.std()


def heater(seed, delay):
    """A lag of 12 steps behind a stepped input that is late by `delay`, a multiple of 0.1 steps."""
    rng = np.random.default_rng(seed)
    u, keep = steps(rng, 600, 20), np.exp(-0.1 / 12)
    late = np.append(np.full(round(10 * delay), u[0]), np.repeat(u, 10))[:6000]
    return driven(lfilter([0, 1 - keep], [1, -keep], late)[::10] + 0.005 * rng.normal(size=600), u)


@pytest.mark.parametrize("delay", [0.0, 3.4, 26.0])
def test_a_delay_is_found_between_the_rows(delay):
    fit = hs.fit(heater(0, delay), delay={"u": None})
    value, error = fit.parameters.loc["delay[u]"]
    assert abs(value - delay) < max(4 * error, 0.01) < 0.2
    assert dict(zip(fit.terms.term, fit.terms.coefficient, strict=True)) == pytest.approx(
        {"y": -1 / 12, "u": 1 / 12}, 0.02
    )
    assert free_run(fit, heater(1, delay))[0] < 0.007


def test_a_given_delay_on_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    series = heater(0, 3.4)
    pd.DataFrame({"t": series.t[0], "y": series.values[0][:, 0], "u": series.inputs["u"][0]}).to_csv(
        "a.csv", index=False
    )
    assert main(["fit", "a.csv", "data.inputs=u", "delay.u=3.4", "horizon=50", "out=run"]) == 0
    assert main(["forecast", "run", "a.csv", "horizon=200", "holdout=true"]) == 0
    assert tuple(hs.load("run").parameters.loc["delay[u]"]) == (3.4, 0)
    assert np.std(pd.read_csv(Path("run/forecast.csv")).y - series.values[0][-200:, 0]) < 0.007


def test_the_subspace_fit_finds_the_poles():
    rng, t = np.random.default_rng(0), np.arange(3000.0)
    u, poles = rng.normal(size=(3000, 1)), [-0.1 - 0.5j, -0.1 + 0.5j, -0.05]
    y = lsim(([0.0125], np.poly(poles).real), u, t, interp=False)[1][:, None]
    found = subspace_fit([Run(t, 5 + y + 1e-3 * rng.normal(size=y.shape), u + 2)], 3)
    np.testing.assert_allclose(np.sort_complex(np.linalg.eigvals(found.a)), poles, atol=5e-3)
    resting = -np.linalg.solve(found.a, found.b @ [2] + found.c)
    assert resting[0] == pytest.approx(5, abs=0.01)


def resonance(u):
    return lsim(([0.09], [1, 0.18, 0.09]), u, np.arange(float(len(u))), interp=False)[1]


def rectified_between_two_lags(u):
    fine = lfilter([0, 0.025], [1, -0.975], np.repeat(u, 10))
    return lfilter([0, 0.02], [1, -0.98], np.maximum(2 * fine, 0))[::10]


@pytest.mark.parametrize(
    "system",
    [lambda u: resonance(u).clip(-0.4, 0.5), lambda u: resonance(u).clip(0), rectified_between_two_lags],
    ids=["a saturating sensor", "a rectifying sensor", "a static nonlinearity"],
)
def test_a_hidden_state_is_learned_with(system, tmp_path):
    def record(seed):
        rng = np.random.default_rng(seed)
        return driven(system(u := steps(rng, 600, 6)) + 0.005 * rng.normal(size=600), u)

    hs.fit(record(0), hidden=1, horizon=40).save(tmp_path)
    error, coverage = free_run(fit := hs.load(tmp_path), record(1))
    assert re.sub(r"sqrt\(\(.*?\)\*\*2", "", str(fit).splitlines()[1]).count("*u") == 1  # like terms are added up
    assert error < 0.008
    assert 0.8 < coverage < 0.97


def test_a_hidden_state_is_learned_beside_physics_and_a_network(tmp_path):
    """The force reaches a mass through a lag, and the physics is its cubic drag."""

    def record(seed):
        rng, t = np.random.default_rng(seed), np.arange(500.0)
        u = 2 * steps(rng, 500, 10)
        rates = lambda time, h: (h[1] - 0.1 * h[0] - 0.05 * h[0] ** 3, 0.2 * (0.2 * u[int(time)] - h[1]))  # noqa: E731
        y = solve_ivp(rates, t[[0, -1]], [0, 0], t_eval=t, max_step=0.5, rtol=1e-5).y[0]
        return driven(y + 0.003 * rng.normal(size=500), u)

    physics = hs.Physics({"y": "-c*y**3"}, {"c": None})
    fit = hs.fit(record(0), model="hybrid", physics=physics, hidden=1, horizon=30, trainer={"max_steps": 3})
    fit.save(tmp_path)
    assert hs.load(tmp_path).parameters.value["c"] == pytest.approx(0.05, rel=0.03)
    assert free_run(hs.load(tmp_path), record(1))[0] < 0.006


def test_a_hidden_state_is_learned_from_counts():
    rng = np.random.default_rng(0)
    u = steps(rng, 500, 10)
    mean = 60 + 30 * lsim(([0.09], [1, 0.24, 0.09]), u, np.arange(500.0), interp=False)[1]
    fit = hs.fit(driven(rng.poisson(mean).astype(float), u), hidden=1, error="poisson")
    assert "poisson" in str(fit) and free_run(fit, driven(mean.round(), u))[0] < 2.5  # the counts' sd is 8


def test_auto_chooses_the_number_of_hidden_states():
    rng, t = np.random.default_rng(0), np.arange(800.0)
    u = steps(rng, 800, 5)
    y = lsim(([0.025], np.poly([-0.1 - 0.5j, -0.1 + 0.5j, -0.1]).real), u, t, interp=False)[1]
    assert hs.fit(driven(y + 0.003 * rng.normal(size=800), u), hidden="auto", horizon=30).result.variables.hidden == (
        "h1",
        "h2",
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 0}, "at least 1"),
        ({"horizon": 10, "noise": "state"}, "constant G"),
        ({"hidden": 2, "order": 2}, "order cannot go with"),
        ({"hidden": 50}, "at most 12"),
        ({"delay": {"v": 1}}, "Unknown input in delay"),
        ({"delay": {"u": -1}}, "positive"),
        ({"delay": 3}, "must map inputs"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(hs.ConfigError, match=message):
        hs.fit(heater(0, 0), **options)


def test_a_delay_longer_than_the_record_is_refused():
    with pytest.raises(hs.ConfigError, match="would never act"):
        hs.fit(heater(0, 1), delay={"u": 1e9})
