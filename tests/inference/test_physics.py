import numpy as np
import pytest
from scipy.optimize import least_squares

import hybridsde as hs
from tests.cases import FINDINGS, LORENZ_TERMS, assert_parameters, assert_recovers, exact_ou, sampled

LORENZ = {"x": "sigma*(y - x)", "y": "x*(rho - z) - y", "z": "x*y - beta*z"}


def test_fixed_uncertain_and_free_parameters(lorenz_series):
    physics = hs.Physics(LORENZ, {"sigma": 10, "rho": (27, 2), "beta": None})
    fit = hs.fit(lorenz_series, model="physics", physics=physics)
    assert fit.terms.empty
    assert fit.parameters.loc["sigma"].tolist() == [10, 0]
    assert_parameters(fit, {"rho": 28, "beta": 8 / 3})


def test_sparse_terms_fill_in_what_gamma_masks(lorenz_series):
    physics = hs.Physics(LORENZ, dict.fromkeys(["sigma", "rho", "beta"]), gamma=[0, 1, 0])
    fit = hs.fit(lorenz_series, physics=physics)
    assert_recovers(fit, {key: value for key, value in LORENZ_TERMS.items() if key[0] != "y"})
    assert fit.parameters.index.tolist() == ["rho", "G[x]", "G[y]", "G[z]"]
    assert_parameters(fit, {"rho": 28})


def test_a_partial_gamma_scales_the_physics():
    assert_recovers(hs.fit(exact_ou(rate=2), physics=hs.Physics({"x": "-2*x"}, gamma=[0.25])), {("x", "x"): -1.5})


@pytest.mark.parametrize("select", ["search", "none"])
def test_no_term_takes_a_parameters_meaning(select):
    fit = hs.fit(exact_ou(), degree=1, physics=hs.Physics({"x": "-k*x"}, {"k": (1, 5)}), select=select)
    assert "x" not in fit.terms.term.tolist()
    assert_parameters(fit, {"k": 1})


def test_a_prior_combines_as_a_gaussian():
    def rate(prior):
        physics = hs.Physics({"x": "-k*x"}, {"k": prior})
        return hs.fit(exact_ou(), model="physics", physics=physics, likelihood="euler").parameters.loc["k"]

    (value, error), joint = rate(None), rate((1.2, 0.1))
    precision = error**-2 + 0.1**-2
    assert joint.tolist() == pytest.approx([(value / error**2 + 1.2 / 0.01) / precision, precision**-0.5], rel=1e-3)


def test_a_shared_parameter_is_weighted_by_each_states_noise():
    series = sampled({"x": "-x + 0.5*y", "y": "-0.5*x - y"}, noise=[0.05, 2])
    fit = hs.fit(series, model="physics", physics=hs.Physics({"x": "-x + w*y", "y": "-w*x - y"}, {"w": None}))
    assert_parameters(fit, {"w": 0.5})
    assert fit.parameters.stderr["w"] < 0.005


def test_nonlinear_parameters_match_a_general_optimiser():
    series = sampled({"x": "-3*tanh(2*x)"}, n=20_000)
    x = series.values[0][:, 0]
    expected = least_squares(lambda p: np.diff(x) / 0.01 + p[0] * np.tanh(p[1] * x[:-1]), [3, 2], ftol=1e-14).x
    physics = hs.Physics({"x": "-a*tanh(b*x)"}, {"a": None, "b": None})
    fit = hs.fit(series, model="physics", physics=physics, likelihood="euler")
    assert np.all(np.abs(fit.parameters.value[:2] - expected) < 0.03 * fit.parameters.stderr[:2])


@pytest.mark.parametrize(("unit", "clock"), [(1, 1), (1e-7, 1e3), (1e5, 1e-4)])
def test_nonlinear_parameters_need_no_start_in_any_units(unit, clock):
    series = sampled({"x": "-4*x/(2 + x)"}, noise=0.1, start=10, n=300, runs=5)
    series = hs.Series([run * unit for run in series.values], dt=0.01 * clock)
    fit = hs.fit(series, model="physics", physics=hs.Physics({"x": "-V*x/(K + x)"}, {"V": None, "K": None}))
    assert_parameters(fit, {"V": 4 * unit / clock, "K": 2 * unit})


def test_a_forcing_frequency_is_found_beside_sparse_terms():
    series = sampled({"x": "-2*x + 1.5*sin(3.7*t)"}, noise=0.3)
    fit = hs.fit(series, physics=hs.Physics({"x": "a*sin(w*t)"}, {"a": None, "w": None}))
    assert_parameters(fit, {"a": 1.5, "w": 3.7})
    assert_recovers(fit, {("x", "x"): -2})


@pytest.mark.filterwarnings(FINDINGS)
def test_a_bound_holds_and_is_reported():
    with pytest.warns(hs.FitWarning, match="'k' sits on its bound"):
        physics = hs.Physics({"x": "-k*x"}, {"k": None}, bounds={"k": (0, 0.6)})
        assert hs.fit(exact_ou(), model="physics", physics=physics).parameters.value["k"] == pytest.approx(0.6)


def test_parameters_that_cannot_be_told_apart_are_named():
    with pytest.raises(hs.FitError, match="cannot determine 'a', 'b'"):
        hs.fit(exact_ou(), model="physics", physics=hs.Physics({"x": "-a*b*x"}, {"a": None, "b": None}))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"q": "-x"},), "Unknown state 'q'"),
        (({"x": "-k*x"},), "Unknown name 'k'.*Declare"),
        (({"x": "-x"}, {"k": 1}), "'k' stand in no equation"),
        (({"x": "-x"}, {"x": 1}), "name of a state"),
        (({"x": "-k*x"}, {"k": (1, -1)}), "positive sd"),
        (({"x": "-x/k"}, {"k": 0}), "undefined"),
        (({"x": "-x"}, {}, [1, 0]), "gamma has 2 entries"),
        (({"x": "-x"}, {}, [2]), "between 0 and 1"),
        (({"x": "-k*x"}, {"k": None}, None, {"k": (2, 1)}), "low below high"),
    ],
)
def test_bad_physics_is_named(arguments, message):
    with pytest.raises(hs.ConfigError, match=message):
        hs.fit(exact_ou(n=100), physics=hs.Physics(*arguments))


@pytest.mark.parametrize("seed", range(4))
def test_the_frequency_of_a_forced_duffing_oscillator_is_found_on_any_seed(seed):
    series = sampled({"x": "y", "y": "x - x**3 - 0.3*y + 0.5*cos(1.2*t)"}, noise=0.05, n=5000, dt=0.05)
    physics = hs.Physics({"x": "y", "y": "a*x - b*x^3 - d*y + A*cos(w*t)"}, dict.fromkeys("abdAw"))
    assert_parameters(hs.fit(series, model="physics", physics=physics, seed=seed), {"w": 1.2, "A": 0.5})


def test_arrhenius_in_si_units():
    temperatures = [290, 310, 330, 350]
    runs = [
        sampled({"x": f"-1e7*exp(-5000/{T})*x"}, start=5, noise=0.05, n=300, seed=T).values[0] for T in temperatures
    ]
    physics = hs.Physics({"x": "-A*exp(-E/(kB*T))*x"}, {"A": None, "E": None, "kB": 1.38e-23})
    fit = hs.fit(hs.Series(runs, dt=0.01, inputs={"T": temperatures}), model="physics", physics=physics)
    assert_parameters(fit, {"E": 5000 * 1.38e-23})


@pytest.mark.filterwarnings("ignore::hybridsde.FitWarning")
@pytest.mark.parametrize("force", ["-c*sin(k*x)", "-c*tanh(k*x)"])
@pytest.mark.parametrize("seed", [1, 5, 9])
def test_the_noise_is_what_the_drift_leaves_even_if_a_parameter_cannot_settle(force, seed):
    """The true force is linear, so k tends to 0 and c grows without end."""
    series = exact_ou(n=1000, seed=seed)
    fit = hs.fit(series, model="physics", physics=hs.Physics({"x": force}, {"c": None, "k": None}), likelihood="euler")
    x = series.values[0][:, 0]
    left = np.diff(x) - 0.05 * fit.drift(x[:-1])[:, 0]
    assert fit.diffusion(0).item() == pytest.approx(np.sqrt(left @ left / (len(left) - 2) / 0.05), rel=1e-4)


@pytest.mark.filterwarnings("ignore::hybridsde.FitWarning")
@pytest.mark.parametrize(
    ("truth", "physics", "keys"),
    [
        ({"x": "1 - exp(0.8*x)"}, {"x": "a - c*exp(k*x)"}, {"noise": 0.7, "seed": 10}),
        (
            {"x": "y", "y": "-3*x - 0.6*y*abs(y)**0.5"},
            {"x": "y", "y": "-a*x - c*y*abs(y)**k"},
            {"noise": [0.05, 1], "start": [1, 0], "seed": 0},
        ),
    ],
)
def test_a_parameter_that_runs_off_does_not_end_the_fit(truth, physics, keys):
    """On these short runs, the steps lead to where the physics overflows or a parameter has no effect."""
    series = sampled(truth, dt=0.05, n=400, substeps=10, **keys)
    fit = hs.fit(series, model="physics", physics=hs.Physics(physics, dict.fromkeys("ack")))
    x = series.values[0]
    left = (np.diff(x, axis=0) - 0.05 * fit.drift(x[:-1]))[:, -1]
    assert left.std() / np.sqrt(0.05) == pytest.approx(np.max(keys["noise"]), rel=4 / np.sqrt(2 * len(left)))


@pytest.mark.parametrize(
    "keys", [{"model": "physics"}, {"model": "physics", "likelihood": "filter"}, {"model": "hybrid"}]
)
def test_a_parameter_whose_error_overflows_is_named(keys):
    physics = hs.Physics({"x": "-a*x + c*exp(-(x - 23)**2)"}, {"a": None, "c": None})
    with pytest.raises(hs.FitError, match="error of 'c' overflows"):
        hs.fit(exact_ou(n=600), physics=physics, **keys)
