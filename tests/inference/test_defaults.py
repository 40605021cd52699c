"""Data on which a default fit could be confidently wrong, with the right answers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from scipy.signal import lfilter

import hybridsde as hs
from hybridsde.data.inputs import InputCurve
from hybridsde.inference.search.costs import of_input_curves
from tests.cases import assert_parameters, assert_recovers, blurred, coefficients, exact_ou, sampled
from tests.finding_cases import CASES

pytestmark = pytest.mark.filterwarnings("ignore::hybridsde.errors.FitWarning")

WELL = sampled({"x": "x - x**3"}, noise=0.7, dt=0.03, n=6000)
CYCLE = sampled({"x": "y", "y": "(1 - x**2)*y - x"}, noise=0.4, dt=0.03, n=2000, start=[2, 0])


def chosen(fit, question):
    return fit.decisions.query("question == @question").chosen.iloc[-1]


def rms(values):
    return np.sqrt(np.mean(values**2, axis=0))


@pytest.fixture(scope="module")
def unshifted():
    return [(series, hs.fit(series)) for series in (WELL, CYCLE)]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 1), st.lists(st.floats(-1, 5.5), min_size=2, max_size=2), st.sampled_from([-1, 1]))
def test_adding_a_constant_only_shifts_the_drift(unshifted, system, exponents, sign):
    series, fit = unshifted[system]
    states = series.values[0]
    shift = sign * 10 ** np.array(exponents[: states.shape[1]])
    moved = hs.fit(hs.Series(states + shift, t=series.t[0]))
    change = moved.drift(states[::20] + shift) - fit.drift(states[::20])
    assert np.all(
        rms(change) < 3 * np.minimum(rms(moved.drift_sd(states[::20] + shift)), rms(fit.drift_sd(states[::20])))
    )


@pytest.mark.parametrize("seed", [0, 1])
def test_a_law_in_the_radius_does_not_displace_the_hopf_normal_form(seed):
    equations = {"x": "x - 2*y - x*(x**2 + y**2)", "y": "2*x + y - y*(x**2 + y**2)"}
    of_x = {("x", "x"): 1, ("x", "y"): -2, ("x", "x**3"): -1, ("x", "x*y**2"): -1}
    of_y = {("y", "x"): 2, ("y", "y"): 1, ("y", "x**2*y"): -1, ("y", "y**3"): -1}
    assert_recovers(hs.fit(sampled(equations, noise=0.4, dt=0.02, n=10_000, start=[1, 0], seed=seed)), of_x | of_y)


def test_a_shift_in_level_is_a_step_in_time_and_no_law_of_the_state():
    fit = hs.fit(sampled({"x": "1.5 - x + 1.5*sign(t - 80)"}, dt=0.05, n=3000))
    (step,) = set(fit.terms.term) - {"1", "x"}
    assert float(step.removeprefix("sign(t - ").removesuffix(")")) == pytest.approx(80, abs=2)
    assert_recovers(fit, {("x", "1"): 1.5, ("x", "x"): -1, ("x", step): 1.5})


def test_a_rate_that_follows_a_period_is_found():
    fit = hs.fit(sampled({"x": "-(1 + 1.5*sin(2*t))*x"}, dt=0.05, n=6000))
    t = np.linspace(100, 104, 9)
    errors = fit.drift(np.ones((9, 1)), t)[:, 0] + 1 + 1.5 * np.sin(2 * t)
    assert np.all(np.abs(errors) < 4 * fit.drift_sd(np.ones((9, 1)), t)[:, 0]) and rms(errors) < 0.3


def test_smooth_residuals_are_no_sign_of_euler_steps():
    states = sampled({"x": "y", "y": "-4*x - y"}, dt=0.01, n=20_000).values[0]
    assert "Likelihood: euler" not in str(hs.fit(hs.Series(states.reshape(-1, 10, 2).mean(axis=1), dt=0.1), degree=1))


def test_a_record_too_long_for_the_search_is_still_filtered(monkeypatch):
    monkeypatch.setattr("hybridsde.inference.moves.likelihood._AUTO_WORK", 3e6)
    fit = hs.fit(blurred(exact_ou(n=20_000, dt=0.02), 0.2))
    assert chosen(fit, "terms").startswith("selected on")
    assert_recovers(fit, {("x", "x"): -1})
    assert_parameters(fit, {"measurement_sd[x]": 0.2})


def test_a_code_for_a_missing_value_is_passed_over():
    values = blurred(exact_ou(n=3000), 0.1).values[0].copy()
    values[1500] = -999
    fit = hs.fit(hs.Series(values, dt=0.05))
    assert_recovers(fit, {("x", "x"): -1})
    assert -999 in fit.outliers().value.tolist()


def test_a_proportional_error_is_taken_unless_the_error_is_given(tmp_path):
    t = np.linspace(0, 10, 150)
    series = hs.Series(20 * np.exp(-0.5 * t) * (1 + 0.05 * np.random.default_rng(0).normal(size=150)), t=t)
    fit = hs.fit(series, out=tmp_path)
    assert chosen(fit, "measurement error") == "proportional"
    assert_recovers(fit, {("x", "x"): -0.5})
    assert_parameters(fit, {"measurement_sd[x]": 0.05})
    assert "proportional" in str(hs.load(tmp_path).distill(["sin(x)"], series=series))
    assert "proportional" not in str(hs.fit(series, error="normal", degree=1)).split("Likelihood")[0]


def test_noise_that_follows_the_state_is_taken_unless_the_noise_is_given():
    rng, x = np.random.default_rng(0), [1.0]
    for kick in 0.1 * rng.normal(size=8000):
        x.append(x[-1] + 0.01 * (1 - x[-1]) + 0.7 * x[-1] * kick)
    fit = hs.fit(series := hs.Series(np.array(x), dt=0.01))
    assert_recovers(fit, {("x", "1"): 1, ("x", "x"): -1})
    np.testing.assert_allclose(fit.diffusion([[0.5], [2]]).ravel(), [0.35, 1.4], rtol=0.05)
    assert np.ptp(hs.fit(series, noise="diagonal", degree=1).diffusion([[0.5], [2]])) == 0


def test_a_term_does_not_take_over_the_physics_for_a_slight_flaw():
    """The sensor lags, which the physics does not know, and T² would explain a little of that."""
    keep = np.exp(-1 / np.array([140, 20]))
    rise = lfilter([0, 1 - keep[1]], [1, -keep[1]], 35 * (1 - keep[0] ** np.arange(800)))
    series = hs.Series(21 + rise + np.random.default_rng(0).normal(0, 0.1, 800), dt=1.0, names=["T"])
    physics = hs.Physics({"T": "(21 + rise - T)/tau"}, {"rise": None, "tau": None}, bounds={"tau": (0, None)})
    fit = hs.fit(series, physics=physics, library="polynomial")
    assert chosen(fit, "terms that imitate the physics") == "left out"
    assert fit.parameters.value["rise"] == pytest.approx(35, rel=0.1)


def test_a_real_term_that_imitates_the_physics_stays_with_a_finding():
    series = sampled({"x": "2 - 0.5*x - 0.05*x**2"}, noise=1e-4, dt=0.02, n=300, start=[9])
    fit = hs.fit(series, physics=hs.Physics({"x": "c - k*x"}, {"c": None, "k": None}), degree=2)
    assert coefficients(fit) == pytest.approx({("x", "x**2"): -0.05}, rel=0.01)
    assert any(each.code == "displaced_parameter" and "'k'" in each.message for each in fit.diagnose())


def test_memory_is_compared_with_white_noise_across_a_pause():
    series = sampled({"x": "-x + z", "z": "-4*z"}, noise=[0, 3], dt=0.05, n=1200)
    values = series.values[0][:, 0].copy()
    values[500:560] = np.nan
    fit = hs.fit(hs.Series(values, dt=0.05), memory=1, degree=1, library="polynomial")
    assert chosen(fit, "memory") == "memory"


def test_outliers_are_passed_over_beside_memory():
    values = sampled({"x": "-x + z", "z": "-4*z"}, noise=[0, 3], dt=0.05, n=600).values[0][:, 0]
    values = values + 0.02 * np.random.default_rng(0).normal(size=600) + 3 * (np.arange(600) % 100 == 50)
    fit = hs.fit(hs.Series(values, dt=0.05), memory=1, degree=1, library="polynomial")
    assert chosen(fit, "measurement error") == "contaminated"
    assert len(fit.outliers()) == 6


def test_a_shift_in_level_is_found_after_outliers_in_a_model_with_a_stated_start():
    values = blurred(sampled({"x": "3 - x + sign(t - 90)"}, noise=0.4, dt=0.2, n=900, start=[2]), 0.1).values[0].copy()
    values[200] = 30
    fit = hs.fit(hs.Series(values, dt=0.2), initial={"x": 2})
    assert chosen(fit, "measurement error") == "contaminated" and chosen(fit, "shift in level").startswith("sign(t - ")


def test_a_proportional_error_is_found_in_every_column_and_leaves_no_noise_law():
    """The third state is nearly always small, so a misfit hides its error, and its spikes look like noise."""
    equations = {"x": "-5*y - 5*z", "y": "5*x + y", "z": "1 + 5*z*(x - 5.7)"}
    states = sampled(equations, noise=0, dt=1 / 15, n=150, start=[2.3, 1.1, 0.8], substeps=40).values[0]
    errors = np.random.default_rng([0, 59]).normal(size=states.shape)
    fit = hs.fit(hs.Series(states * (1 + 0.05 * errors), dt=1 / 15))
    assert chosen(fit, "measurement error") == "proportional" and "Noise:" not in str(fit)
    assert set(fit.terms.query("state == 'z'").term) == {"1", "z", "x*z"}


def spoiled(series, sd, share, seed=0):
    """The series with a sensor's error, and with a `share` of the readings off by about three spreads."""
    rng, values = np.random.default_rng(seed), np.array(series.values)
    sizes = values.std(axis=(0, 1)) * np.where(rng.random(values.shape) < share, 3, sd)
    return hs.Series(list(values + sizes * rng.normal(size=values.shape)), t=series.t)


def assert_band_holds(fit, states, drift):
    assert np.all(rms(fit.drift(states) - drift) < 3 * rms(fit.drift_sd(states)))


def test_a_noisier_run_is_no_sign_of_a_proportional_error():
    case = CASES["Runs whose noise differs fourfold"]
    fit = hs.fit(case.data(104), **case.options)
    assert not fit.result.info.adapted and "runs_differ" in [finding.code for finding in fit.diagnose()]


def test_white_noise_is_named_though_the_filter_follows_its_running_mean():
    fit = hs.fit(CASES["Rows six relaxation times apart"].data(117))
    assert any("Consecutive values of 'x' are unrelated" in finding.message for finding in fit.diagnose())


def test_a_fast_transient_does_not_hide_the_best_first_guess():
    """The second run's z collapses within a row, so no regression on the steps ranks the guesses rightly."""

    def rossler(_, h):
        return [-5 * h[1] - 5 * h[2], 5 * h[0] - h[1], 5 * h[2] * (h[0] - 5.7) + 1]

    t, starts = np.linspace(0, 10, 150), [[2.3, 1.1, 0.8], [-0.1, 4.1, -2.1]]
    runs = np.array([solve_ivp(rossler, (0, 10), start, t_eval=t, rtol=1e-10, atol=1e-12).y.T for start in starts])
    runs += 1e-3 * runs.std(axis=(0, 1)) * np.random.default_rng(11).normal(size=runs.shape)
    truth = {("x", "y"): -5, ("x", "z"): -5, ("y", "x"): 5, ("y", "y"): -1}
    truth |= {("z", "1"): 1, ("z", "z"): -28.5, ("z", "x*z"): 5}
    assert coefficients(hs.fit(hs.Series(list(runs), t=[t, t]))) == pytest.approx(truth, rel=0.01)


def test_outliers_do_not_hide_a_law():
    series = sampled({"x": "-1.3*tanh(3*x)"}, noise=0.03, dt=0.1, n=100, start=[3])
    fit = hs.fit(spoiled(hs.Series([series.values[0], -series.values[0]], dt=0.1), 0.005, 0.04))
    assert list(fit.terms.term) == ["tanh(k*x)"]
    assert_parameters(fit, {"k": 3})


def test_outliers_are_found_though_cubic_terms_fit_their_way_back():
    series = spoiled(sampled({"x": "-x", "y": "x - y"}, noise=0.4, dt=0.2, n=2500), 0.02, 0.015)
    fit = hs.fit(series, library="polynomial")
    assert chosen(fit, "measurement error") == "contaminated"
    assert_recovers(fit, {("x", "x"): -1, ("y", "x"): 1, ("y", "y"): -1})
    assert_parameters(fit, {"G[x]": 0.4, "G[y]": 0.4})


def test_an_outlier_in_the_first_row_does_not_refute_the_rest_of_its_run():
    rng, t = np.random.default_rng(0), 0.1 * np.arange(60)
    runs = [start * np.exp(-0.5 * t) + 0.01 * rng.normal(size=60) for start in (1, 2, -1.5)]
    runs[0][0], runs[1][20], runs[2][30] = 4, -2, 2
    fit = hs.fit(hs.Series(runs, t=[t] * 3), degree=1)
    assert_recovers(fit, {("x", "x"): -0.5})
    assert fit.outliers()[["run", "t"]].to_numpy() == pytest.approx(np.array([[0, 0], [1, 2], [2, 3]]))


def test_noise_that_changes_only_in_the_outer_rows_is_found():
    rng, x = np.random.default_rng(0), [1.0]
    for kick in rng.normal(size=6000):
        x.append(x[-1] + 0.1 * (1 - x[-1]) + 0.045 * x[-1] * kick)  # the variance changes by a fifth, in the RMS
    assert chosen(hs.fit(hs.Series(x, dt=0.1), library="polynomial"), "noise") == "dependent on the state"


def test_the_band_allows_for_terms_that_help_only_together():
    """The three terms that hold each state on its orbit are too faint to be selected, one by one or all at once."""
    equations = {"x": "x - 2*y - x*(x**2 + y**2)", "y": "2*x + y - y*(x**2 + y**2)"}
    series = sampled(equations, noise=0.25, dt=0.03, n=1100, start=[1, 0], seed=2)
    (x, y), fit = (states := series.values[0]).T, hs.fit(series, library="polynomial")
    assert_band_holds(fit, states, (1 - x**2 - y**2)[:, None] * states + 2 * np.column_stack([-y, x]))


def test_a_rate_near_zero_does_not_leave_its_level_on_a_ridge():
    """The best k is negative. From a positive one, the way there leads through an infinite m."""
    rng = np.random.default_rng(4)
    series = hs.Series(50 + np.cumsum(rng.normal(0.1, 1, 300)) + rng.normal(size=300), dt=1)
    given = {"model": "physics", "likelihood": "filter", "adapt": []}
    k, m = hs.fit(series, physics=hs.Physics({"x": "k*(m - x)"}, dict.fromkeys("km")), **given).parameters.value[:2]
    linear = hs.fit(series, physics=hs.Physics({"x": "a - k*x"}, dict.fromkeys("ak")), **given).parameters
    assert np.all(np.abs([k * m, k] - linear.value[["a", "k"]]) < 0.2 * linear.stderr[["a", "k"]])


def heated(curve, seed=0):
    """dx = (u − x) dt + noise, under a heater that is switched, and that follows a `curve` between its rows."""
    rng, t = np.random.default_rng(seed), 0.5 * np.arange(300)
    u, fine = np.repeat(rng.normal(size=50), 6), np.arange(0, t[-1] + 0.01, 0.005)
    push = InputCurve(curve == "held", curve == "spline").at(fine, t, u[:, None])[:, 0]
    x = lfilter([0, 0.005], [1, -0.995], push + 0.3 * rng.normal(size=len(fine)))[::100]
    return hs.Series(x, t=t, inputs={"u": u})


@pytest.mark.parametrize(
    ("curve", "options"),
    [
        ("held", {}),
        ("linear", {"likelihood": "trapezoid"}),
        ("spline", {}),
        ("spline", {"horizon": 10, "delay": {"u": 0.01}}),
    ],
)
def test_a_stated_input_curve_stands_whatever_the_data_prefers(curve, options):
    series = heated("linear" if curve == "held" else "held")
    fit = hs.fit(series, degree=1, adapt=[], input_curve=curve, **options)
    assert fit.result.model.input_curve.name == curve
    assert "inputs" not in set(fit.decisions.question)


def test_a_stated_spline_gives_the_true_rates():
    fit = hs.fit(heated("spline"), degree=1, input_curve="spline")
    assert_recovers(fit, {("x", "x"): -1, ("x", "u"): 1})


def test_a_spline_must_overrule_the_look_of_any_input_that_jumps():
    assert of_input_curves(np.array([True, True]), "auto") == {"held": 20, "linear": 0, "spline": 10}
    assert of_input_curves(np.array([True, False]), "auto") == {"held": 20, "linear": 0, "spline": 30}


def test_an_input_curve_needs_inputs():
    with pytest.raises(hs.ConfigError, match="no inputs"):
        hs.fit(WELL, input_curve="linear")
