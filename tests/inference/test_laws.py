"""Laws beyond polynomials, through `hs.fit`."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import hybridsde as hs
from hybridsde.inference.moves import likelihood
from tests.cases import FINDINGS, FRICTION, assert_parameters, assert_recovers, exact_ou, sampled

T = np.linspace(0, 10, 120)


def solutions(rates, starts):
    return np.array([solve_ivp(rates, (0, 10), start, t_eval=T, rtol=1e-10, atol=1e-12).y.T for start in starts])


def measured(runs, sd, seed=0):
    return hs.Series(list(runs + sd * np.random.default_rng(seed).normal(size=runs.shape)), t=[T] * len(runs))


def uptake(top, half):
    return lambda _, h: 0.3 - top * h / (half + h)


@pytest.fixture(scope="module")
def uptake_series():
    return measured(solutions(uptake(1.2, 0.7), [[6.0], [1.5]]), 0.003)


@pytest.fixture(scope="module")
def uptake_fit(uptake_series):
    return hs.fit(uptake_series)


def test_saturation_is_found_by_default_and_says_so(uptake_fit):
    assert_recovers(uptake_fit, {("x", "1"): 0.3, ("x", "x/(K + x)"): -1.2})
    assert_parameters(uptake_fit, {"K": 0.7})
    assert "Library: wide" in str(uptake_fit)


def test_a_constant_has_the_error_of_shooting(uptake_series, uptake_fit):
    def misfit(values):
        supply, top, half, *starts = values
        runs = solutions(lambda _, h: supply - top * h / (half + h), np.c_[starts])
        return (runs - uptake_series.values).ravel() / 0.003

    best = least_squares(misfit, [0.3, 1.2, 0.7, 6, 1.5], diff_step=1e-5)
    error = np.sqrt(np.linalg.inv(best.jac.T @ best.jac)[2, 2])
    assert uptake_fit.parameters.value["K"] == pytest.approx(best.x[2], abs=error)
    assert uptake_fit.parameters.stderr["K"] == pytest.approx(error, rel=0.5)


def test_the_law_does_not_depend_on_units(uptake_series, uptake_fit):
    fit = hs.fit(hs.Series([1e-6 * run for run in uptake_series.values], t=[3600 * T] * 2))
    assert list(fit.terms.term) == list(uptake_fit.terms.term)
    assert fit.parameters.value["K"] == pytest.approx(1e-6 * uptake_fit.parameters.value["K"], rel=1e-3)


def test_a_law_is_saved_simulated_and_reported(uptake_series, uptake_fit, tmp_path):
    uptake_fit.save(tmp_path / "fit")
    loaded = hs.load(tmp_path / "fit")
    assert str(loaded) == str(uptake_fit)
    np.testing.assert_allclose(loaded.simulate([3.0], T)[0], solutions(uptake(1.2, 0.7), [[3.0]])[0], atol=0.02)
    assert "Library: wide" in loaded.report(tmp_path / "report.html").read_text()


def test_two_equations_share_a_constant():
    law = {"x": "1 - 2*x*y/(0.5 + x)", "y": "2*x*y/(0.5 + x) - y"}
    fit = hs.fit(_chemostat(law))
    true = {("x", "1"): 1, ("x", "x*y/(K + x)"): -2, ("y", "y"): -1, ("y", "x*y/(K + x)"): 2}
    assert_recovers(fit, true)
    assert_parameters(fit, {"K": 0.5})


def _chemostat(law):
    starts = [[4, 0.2], [0.3, 0.3], [2, 2], [0.5, 2.5]]
    runs = [sampled(law, noise=0.01, n=150, dt=0.03, start=start, seed=i).values[0] for i, start in enumerate(starts)]
    return hs.Series(runs, dt=0.03)


@pytest.mark.parametrize("likelihood", ["euler", "trapezoid"])
def test_a_sine_in_any_unit_under_the_closed_forms(likelihood):
    scheme = {"scheme": "euler", "substeps": 1} if likelihood == "euler" else {}
    series = sampled({"x": "0.5 - 2*sin(0.37*x)"}, noise=2.2, n=6000, dt=0.05, **scheme)
    fit = hs.fit(series, likelihood=likelihood)
    assert "sin(k*x)" in set(fit.terms.term)
    assert_parameters(fit, {"k": 0.37})


def test_a_pendulum_from_its_angle_alone():
    swings = solutions(lambda _, h: [h[1], -4 * np.sin(h[0]) - 0.2 * h[1]], [[2.5, 0]])
    fit = hs.fit(measured(swings[:, :, :1], 0.01), order=2)
    assert_recovers(fit, {("x_dot", "x_dot"): -0.2, ("x_dot", "sin(x)"): -4})


def test_forcing_is_found_with_its_frequency():
    fit = hs.fit(sampled({"x": "-x + 1.5*sin(2.3*t + 1)"}, noise=0.5, n=2000, dt=0.05))
    assert set(fit.terms.term) == {"x", "sin(omega*t + phase)"}
    assert_parameters(fit, {"omega": 2.3})


def test_a_users_term_may_own_constants():
    series = measured(solutions(lambda _, h: 1 - 2 * np.arctan(3 * h), [[4.0], [-3.0]]), 0.005)
    fit = hs.fit(series, terms=["atan(gain*x)"])
    assert_recovers(fit, {("x", "1"): 1, ("x", "atan(gain*x)"): -2})
    assert_parameters(fit, {"gain": 3})
    assert "Library" not in str(fit)


def test_a_users_term_keeps_its_pole_off_the_data():
    fit = hs.fit(series := exact_ou(n=1000), terms=["1/(x - c)"])
    assert all(abs(c) > np.abs(series.values[0]).min() for c in fit.parameters.value.filter(["c"]))
    assert list(fit.terms.term) == ["x"]


def test_a_polynomial_stays_one_on_a_close_call():
    series = sampled({"x": "x - x**3"}, noise=0.8, n=3000, dt=0.05)
    fit = hs.fit(series)
    assert_recovers(fit, {("x", "x"): 1, ("x", "x**3"): -1})
    assert "Library: polynomial" in str(fit)
    assert "x**3" in str(hs.fit(series, library="wide"))  # as the winner, or as a runner-up


@pytest.mark.filterwarnings(FINDINGS)
@pytest.mark.parametrize("given", [{"degree": 3}, {"select": "search"}, {"terms": []}, {"library": "polynomial"}])
def test_naming_the_candidates_keeps_the_polynomial(uptake_series, given):
    assert set(hs.fit(uptake_series, **given).terms.term) <= {"1", "x", "x**2", "x**3"}


def test_runners_up_say_where_to_measure(tmp_path):
    series = measured(solutions(lambda _, h: -np.tanh(h), [[2.0]]), 0.02)
    fit = hs.fit(series, library="wide")
    assert "Runner-up" in str(fit)
    place = float(fit.result.info.runners_up[0]["place"].removeprefix("x = "))
    assert not 0.1 < place < 1.8  # within the data they agree
    assert "Runners-up" in fit.report(tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"library": "large"}, "Unknown library"),
        ({"library": "wide", "model": "neural"}, "needs model=sparse"),
        ({"terms": ["x*q"]}, "Unknown name 'q'"),
        ({"terms": ["sinn(a*x)"]}, "Unknown"),
        ({"keep": {"x": ["x/(K + x)"]}}, "write it as physics"),
    ],
)
def test_bad_options_are_named(uptake_series, options, message):
    with pytest.raises(hs.ConfigError, match=message):
        hs.fit(uptake_series, **options)


def test_a_saturating_friction_is_not_named_by_a_false_angle():
    """On this seed y + y sin(y)² fits as well as the tanh, and has no constant to pay for."""
    fit = hs.fit(replace(FRICTION, seed=3).sample(), physics=hs.Physics({"x": "y", "y": "-4*sin(x)"}), library="wide")
    assert not fit.terms.term.str.contains("sin|cos").any()
    assert fit.drift([0, 0.6])[0, 1] == pytest.approx(-0.5, abs=3 * fit.drift_sd([0, 0.6])[0, 1])


def test_the_filter_is_not_tried_again_for_each_law_where_euler_steps_made_the_data(monkeypatch):
    series = sampled({"x": "y", "y": "-4*sin(x) - 2*y"}, noise=[1, 3], n=450, dt=0.3, substeps=1, scheme="euler")
    tried, fit_filtered = [], likelihood._filtered
    monkeypatch.setattr(likelihood, "_filtered", lambda *given: tried.append(given) or fit_filtered(*given))
    fit = hs.fit(series)
    assert_recovers(fit, {("x", "y"): 1, ("y", "sin(x)"): -4, ("y", "y"): -2})
    assert len(tried) == 1


@pytest.mark.parametrize(
    ("force", "noise", "seed"), [("-x + 2*tanh(3*x)", 1.2, 100), ("-x + 1.5*sin(2*x + x**2)", 1.3, 104)]
)
def test_a_law_whose_constant_runs_off_does_not_win(force, noise, seed):
    """On these runs a Hill function's K loses all effect, and a step of few standard errors leaves the data behind."""
    series = sampled({"x": force}, noise=noise, dt=0.05, n=3000, seed=seed, substeps=20)
    x = series.values[0][:, 0]
    left = np.diff(x) - 0.05 * hs.fit(series).drift(x[:-1])[:, 0]
    assert left.std() / np.sqrt(0.05) == pytest.approx(noise, rel=4 / np.sqrt(2 * len(left)))
