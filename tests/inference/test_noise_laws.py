import numpy as np
import pandas as pd
import pytest
import torch
import torchsde
from scipy.optimize import minimize

import hybridsde as hs
from tests.cases import assert_parameters, assert_recovers, blurred, coefficients, exact_ou, sampled

POWER_LAW = hs.Physics({"x": "sigma*x**beta"}, {"sigma": None, "beta": None})


def square_root_process(n=6000, dt=0.05, seed=0):
    """dx = (1 − x) dt + 0.9 √x dW from its non-central χ² transitions, with no code of the package."""
    rng, x = np.random.default_rng(seed), [1.0]
    scale = 0.81 * (1 - np.exp(-dt)) / 4
    for _ in range(n - 1):
        x.append(scale * rng.noncentral_chisquare(4 / 0.81, x[-1] * np.exp(-dt) / scale))
    return hs.Series(np.array(x), dt=dt)


@pytest.fixture(scope="module")
def series():
    return square_root_process()


@pytest.fixture(scope="module")
def fit(series):
    return hs.fit(series, noise="state")


@pytest.mark.parametrize(("likelihood", "sd"), [("trapezoid", 0), ("filter", 0), ("auto", 0.1)])
def test_a_variance_is_found(series, likelihood, sd):
    fit = hs.fit(blurred(series, sd), noise="state", likelihood=likelihood)
    assert_recovers(fit, {("x", "1"): 1, ("x", "x"): -1})
    assert list(fit.parameters.filter(like="variance", axis=0).index) == ["variance[x: x]"]
    assert_parameters(fit, {"variance[x: x]": 0.81})


@pytest.mark.parametrize(("likelihood", "sd"), [("trapezoid", 0), ("filter", 0.1)])
def test_a_written_law_needs_no_starting_values(series, likelihood, sd):
    assert_parameters(hs.fit(blurred(series, sd), noise=POWER_LAW, likelihood=likelihood), {"sigma": 0.9, "beta": 0.5})


def test_euler_reaches_the_maximum_of_its_likelihood():
    series = sampled({"x": "-x"}, noise="0.3 + 0.2*x**2", n=2000, dt=0.05, scheme="euler", substeps=1, seed=1)
    x, steps = series.values[0][:-1, 0], np.diff(series.values[0][:, 0])

    def deviance(values):
        variance = (values[1] + values[2] * x**2) ** 2 * 0.05
        return np.sum((steps - values[0] * x * 0.05) ** 2 / variance + np.log(2 * np.pi * variance))

    best = minimize(deviance, [-1, 0.3, 0.2], method="Nelder-Mead")
    fit = hs.fit(series, likelihood="euler", noise=hs.Physics({"x": "a + b*x**2"}, {"a": None, "b": None}))
    found = np.append(fit.terms.coefficient, fit.parameters.value)
    assert np.all(np.abs(found - best.x) < 0.1 * np.append(fit.terms.stderr, fit.parameters.stderr))
    assert -2 * fit.result.info.log_likelihood == pytest.approx(best.fun, abs=0.1)


def test_the_law_does_not_depend_on_units(series, fit):
    other = hs.fit(hs.Series(series.values[0] * 1e-6, dt=50), noise="state")
    assert other.diffusion([2e-6]) * np.sqrt(1e3) / 1e-6 == pytest.approx(fit.diffusion([2]), rel=1e-4)


def test_constant_noise_stays_constant():
    assert list(hs.fit(exact_ou(), noise="state").parameters.index) == ["G[x]"]


@pytest.mark.parametrize("likelihood", ["trapezoid", "filter"])
def test_priors_bounds_and_states_without_a_law(likelihood):
    series = sampled({"x": "1 - x", "y": "-y"}, noise=["0.9*sqrt(x)", 0.4], start=1, n=1500, dt=0.05)
    law = hs.Physics({"x": "sigma*x**beta"}, {"sigma": None, "beta": (0.45, 1e-4)}, bounds={"sigma": (0, 0.85)})
    fit = hs.fit(series, noise=law, likelihood=likelihood, measurement_sd=0)
    assert fit.parameters.value[["sigma", "beta"]].tolist() == pytest.approx([0.85, 0.45], abs=2e-4)
    assert_parameters(fit, {"G[y]": 0.4})


def test_the_velocity_of_a_measured_position_may_have_a_law():
    whole = sampled({"x": "v", "v": "-x - v"}, noise=["1e-9", "0.4 + 0.5*x**2"], n=3000, dt=0.05)
    law = hs.Physics({"x_dot": "a + b*x**2"}, {"a": None, "b": None})
    fit = hs.fit(hs.Series(whole.values[0][:, 0], dt=0.05), order=2, degree=1, noise=law)
    assert_parameters(fit, {"a": 0.4, "b": 0.5})


def test_the_variance_is_never_negative(series, fit):
    for model in (fit, hs.fit(series, noise=POWER_LAW)):
        assert model.diffusion([-5, 0]).ravel() == pytest.approx(0)
        assert np.isfinite(model.simulate([0.01], np.arange(200) * 0.05, paths=1000)).all()


@pytest.mark.parametrize("solver", ["builtin", {"method": "heun"}, {"method": "milstein"}])
def test_paths_follow_ito(fit, solver):
    """A square-root process has a known mean and variance. Stratonovich's rule would raise the mean by 0.13."""
    (level, rate), (variance,) = fit.terms.coefficient * [1, -1], fit.parameters.value
    decay, count = np.exp(-rate), 4000
    mean = 0.5 * decay + level / rate * (1 - decay)
    spread = variance / rate * (0.5 * (decay - decay**2) + level / rate / 2 * (1 - decay) ** 2)
    ends = fit.simulate([0.5], [0, 1], paths=count, solver=solver)[:, 1, 0]
    assert abs(ends.mean() - mean) < 4 * np.sqrt(spread / count)
    assert abs(ends.var() - spread) < 4 * ((ends - mean) ** 2).std() / np.sqrt(count)


def test_the_module_has_the_law(fit):
    states = torch.tensor([[-1.0], [0.5], [2.0]], dtype=torch.float64)
    assert fit.sde.g(0, states).numpy() == pytest.approx(fit.diffusion(states)[:, 0])
    assert torchsde.sdeint(fit.sde, states.float(), torch.tensor([0, 0.5]), dt=0.05).isfinite().all()


@pytest.mark.parametrize("options", [{}, {"model": "hybrid", "trainer": {"max_steps": 50}}], ids=["sparse", "hybrid"])
def test_bands_widen_with_the_state_and_survive_saving(series, options, tmp_path):
    fit = hs.fit(series, noise="state", **options)
    fit.save(tmp_path)
    assert str(hs.load(tmp_path)) == str(fit)
    for level in (0.3, 3):
        paths = hs.load(tmp_path).forecast(hs.Series([level], dt=1), [0.02], paths=2000).paths
        assert paths.std() == pytest.approx(0.9 * np.sqrt(level * 0.02), rel=0.1)


def test_the_printed_law(fit):
    (variance,) = fit.parameters.value
    assert f"sqrt(max({variance:.4g}*x, 0)) dW_x" in str(fit)
    assert float(fit.to_sympy().diffusion[0].subs("x", 2)) == pytest.approx(np.sqrt(2 * variance))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"noise": "states"}, hs.ConfigError, "Did you mean 'state'"),
        ({"noise": hs.Physics({"y": "1"})}, hs.ConfigError, "In the noise law"),
        ({"noise": hs.Physics({"x": "s*x"})}, hs.ConfigError, "Declare each parameter"),
        ({"noise": hs.Physics({"x": "1"}, gamma=[1])}, hs.ConfigError, "no gamma"),
        ({"noise": POWER_LAW, "order": 2}, hs.ConfigError, "belongs to x_dot"),
        ({"noise": hs.Physics({"x": "a + b"}, {"a": None, "b": None})}, hs.FitError, "'a', 'b'"),
    ],
)
def test_a_bad_law_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        hs.fit(exact_ou(n=600), **options)


@pytest.mark.filterwarnings("ignore::hybridsde.errors.FitWarning")
def test_the_fish_school(real_data):
    fit = hs.fit(hs.read(real_data / "fish_school.csv", dt=0.12), likelihood="euler", noise="state")
    states = np.array([[0, 0], [0.5, 0], [0, 0.5], [0.6, 0.6]])
    variances = np.einsum("nii->in", fit.diffusion(states)) ** 2
    assert variances == pytest.approx(np.tile(0.23 - 0.22 * (states**2).sum(axis=1), (2, 1)), abs=0.02)


@pytest.mark.filterwarnings("ignore::hybridsde.errors.FitWarning")
def test_the_treasury_rate_has_an_interval_for_beta(real_data):
    rates = pd.read_csv(real_data / "treasury_10y.csv").Rate.to_numpy()
    fit = hs.fit(hs.Series(rates, dt=1 / 252), noise=POWER_LAW)
    beta, error = fit.parameters.loc["beta"]
    assert 0 < beta - 2 * error < beta + 2 * error < 1
    assert not coefficients(fit)


@pytest.mark.filterwarnings("ignore::hybridsde.errors.FitWarning")
def test_a_selected_variance_is_positive_on_scarce_data(real_data):
    series = hs.read(real_data / "lynx_hare.csv")
    fit = hs.fit(series, noise="state", degree=2)
    assert (fit.parameters.value.filter(like=": 1]") >= 0).all()
    assert fit.diffusion(series.values[0])[:, 0, 0].min() > 1e-100


@pytest.mark.filterwarnings("error")
def test_a_power_law_in_tiny_units(series):
    assert_parameters(hs.fit(hs.Series(series.values[0][:2000] * 1e-9, dt=0.05), noise=POWER_LAW), {"beta": 0.5})


def test_a_sensors_error_is_found_where_the_users_law_nearly_vanishes():
    """The trapezoid's rate is over 4 here, and leaves the residuals uncorrelated."""
    series = hs.example({"x": "0.5 - x"}, noise="0.8*sqrt(x)", start=0.5, dt=0.1, n=1500, measurement_sd=0.1)
    physics, law = hs.Physics({"x": "k*(m - x)"}, dict.fromkeys("km")), hs.Physics({"x": "s*sqrt(x)"}, {"s": None})
    fit = hs.fit(series, model="physics", physics=physics, noise=law, adapt=[])
    truth = pd.Series({"k": 1, "m": 0.5, "s": 0.8, "measurement_sd[x]": 0.1})
    assert ((fit.parameters.value - truth).abs() < 3 * fit.parameters.stderr).all()
