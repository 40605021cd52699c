"""Unknown functions inside the physics, against systems that SciPy simulates."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import multivariate_normal

import hybridsde as hs
from hybridsde.cli.main import main
from hybridsde.inference.functions.evidence import _deviances
from hybridsde.model.curve import Curve
from hybridsde.model.unknown_function import UnknownFunction
from tests.cases import FINDINGS, exact_ou, sampled
from tests.function_cases import SYSTEMS

CHEMOSTAT = SYSTEMS["chemostat"]


def assert_within_band(found, truth, errors=4):
    assert np.all(np.abs(found.mean - truth) <= errors * found.sd + 1e-12)


def free(equations, parameters=None, **constraints):
    return {"model": "physics", "physics": hs.Physics(equations, parameters, functions={"f": constraints})}


@pytest.fixture(scope="module")
def case():
    return CHEMOSTAT.sampled(0)


@pytest.fixture(scope="module")
def fit(case):
    return hs.fit(case.series, **case.options)


@pytest.mark.parametrize(("name", "variant"), [("neuron", "given"), ("epidemic", "counts")])
def test_a_function_is_learned_beside_a_hidden_state(name, variant):
    case = SYSTEMS[name].sampled(0, variant)
    found = hs.fit(case.series, **case.options).function("f", case.arguments)
    assert_within_band(found, case.values)
    assert np.median(found.sd) < 0.2 * case.values.std()


def test_the_function_is_shown_and_not_its_weights(fit, case, tmp_path):
    assert_within_band(found := fit.function("f", case.arguments), case.values)
    assert np.median(found.sd / case.values) < 0.01
    page = fit.report(tmp_path / "report.html").read_text(encoding="utf-8")
    assert "X*(f(S) - 0.25)" in str(fit) and "as a curve" in str(fit) and "Unknown functions" in page
    assert list(fit.parameters.index) == ["measurement_sd[X]", "measurement_sd[S]"]
    assert "f[" not in str(fit) + fit.to_latex() + page


def test_the_drift_and_its_error_are_those_of_the_function(fit):
    found, inputs = fit.function("f", 3.0), {"X0": 1, "S0": 1}
    assert fit.drift([2, 3], inputs=inputs)[0, 0] == pytest.approx(2 * (found.mean - 0.25))
    assert fit.drift_sd([2, 3], inputs=inputs)[0, 0] == pytest.approx(2 * found.sd, rel=0.12)


def test_a_saved_or_pickled_model_is_the_same(fit, tmp_path):
    fit.save(tmp_path)
    for other in (hs.load(tmp_path), pickle.loads(pickle.dumps(fit))):
        assert str(other) == str(fit)
        assert other.function("f", [1, 20]).draws == pytest.approx(fit.function("f", [1, 20]).draws)


def test_distilling_finds_haldanes_law(fit):
    plain = fit.distill()
    values, errors = plain.parameters.loc[["f_c", "f_K", "f_L"]].to_numpy().T
    assert np.all(np.abs(values - [0.9, 2, 6]) < 4 * errors)
    assert "Formula: f(S) = " in str(plain) and hs.compare({"free": fit, "plain": plain}).index[0] == "plain"


@pytest.mark.filterwarnings(FINDINGS)
def test_distilling_says_if_no_formula_is_as_good():
    t = np.linspace(0, 8, 60)
    x = np.sin(t**2 / 6) + 0.002 * np.random.default_rng(0).normal(size=len(t))
    fit = hs.fit(hs.Series(x, t=t), noise="none", **free({"x": "f(t)"}))
    with pytest.warns(hs.FitWarning, match="No formula was found"):
        assert_within_band(fit.distill().function("f", t), t / 3 * np.cos(t**2 / 6), 5)


def test_a_formula_keeps_a_given_zero():
    series = sampled({"x": "0.15 - x"}, noise=0.5, dt=0.1, n=500)
    plain = hs.fit(series, measurement_sd=0, **free({"x": "f(x)"}, through={0.1: 0})).distill()
    assert plain.drift([0.1, 1])[:, 0] == pytest.approx([0, -0.85], rel=0.5) and "Formula" in str(plain)


def test_the_result_does_not_depend_on_units_or_origins():
    series, x = sampled({"x": "x - x**3"}, noise=0.7, dt=0.1, n=300), np.linspace(-1, 1, 5)
    moved = hs.Series(1e-6 * (series.values[0] + 50), t=1e3 * series.t[0], names=["x"])
    usual, other = (hs.fit(each, measurement_sd=0, **free({"x": "f(x)"})) for each in (series, moved))
    assert_within_band(usual.function("f", x), 1e9 * other.function("f", 1e-6 * (x + 50)).mean, 0.1)


@pytest.mark.parametrize(("equation", "shape"), [("f(x)", "a line"), ("-f(x)*x", "a constant")])
def test_the_print_says_if_the_data_shows_no_curve(equation, shape):
    assert f"no more than {shape}" in str(hs.fit(exact_ou(n=400, dt=0.2), measurement_sd=0, **free({"x": equation})))


def test_parameters_and_terms_that_the_function_can_imitate_are_held():
    series = sampled({"x": "y", "y": "-2*x - y"}, noise=1, dt=0.1, n=400)
    physics = hs.Physics({"y": "-k*x - a*f(y) + b"}, dict.fromkeys("kab"), functions={"f": None})
    fit = hs.fit(series, physics=physics, degree=2, measurement_sd=0)
    assert "Held: a = 1, b = 0, because f can stand in for them." in str(fit)
    assert abs(fit.parameters.value["k"] - 2) < 4 * fit.parameters.stderr["k"]
    assert fit.terms[["state", "term"]].to_numpy().tolist() == [["x", "y"]]


def test_a_start_that_the_function_can_make_up_for_is_named():
    case = SYSTEMS["epidemic"].sampled(0, "unknown")
    with pytest.warns(hs.FitWarning, match="where the hidden state 'S' starts"):
        hs.fit(case.series, **case.options)


def test_the_band_allows_for_process_noise_that_a_function_of_time_takes_up():
    case = SYSTEMS["epidemic"].sampled(0, "noise")
    fit = hs.fit(case.series, **case.options)
    curve = fit.function("f", case.arguments)
    low, high = curve.quantile([0.05, 0.95])
    assert np.mean((low < case.values) & (case.values < high)) > 0.9 and case.error(curve.mean) < 0.15
    assert fit.parameters.value["G[S]"] == pytest.approx(0.016, abs=2 * fit.parameters.stderr["G[S]"])


def test_a_function_in_a_noise_law():
    series, x = sampled({"x": "-x"}, noise="0.5 + 0.3*tanh(2*x)", dt=0.05, n=600), np.linspace(-0.4, 0.4, 5)
    law = hs.Physics({"x": "f(x)"}, functions={"f": {"positive": True}})
    fit = hs.fit(series, model="physics", physics=hs.Physics({"x": "-x"}), noise=law, measurement_sd=0)
    assert_within_band(found := fit.function("f", x), 0.5 + 0.3 * np.tanh(2 * x))
    assert "f(x) dW_x" in str(fit) and found.sd.max() < 0.1


def test_a_function_in_observe_from_a_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    h = 3 * np.exp(-(t := np.linspace(0, 4, 50)))
    y = np.tanh(h) + 0.01 * np.random.default_rng(0).normal(size=len(t))
    np.savetxt("run.csv", np.column_stack([t, y]), delimiter=",", header="t,y", comments="")
    (tmp_path / "own.yaml").write_text("equations: {h: -h}\nfunctions:\n  f: {through: {0: 0}}\n")
    main(
        ["fit", "run.csv", "model=physics", "physics=own.yaml", "observe.y=f(h)", "initial.h=3", "noise=none", "out=a"]
    )
    assert_within_band(hs.load("a").function("f", [0, *h]), np.tanh([0, *h]))


def test_a_function_of_a_parameter_that_varies():
    rng, t = np.random.default_rng(0), np.linspace(0, 1, 3)
    rates = rng.lognormal(0, 0.3, 5)
    series = hs.Series([np.exp(-rate * t) + 0.005 * rng.normal(size=3) for rate in rates], t=[t] * 5)
    fit = hs.fit(series, noise="none", initial={"x": 1}, vary=["b"], **free({"x": "-f(b)*x"}, {"b": None}))
    assert fit.function("f", fit.run_parameters["b"]).mean == pytest.approx(rates, abs=0.04)
    assert "Held: b = 1, sd[b] = 0.3" in str(fit)


@pytest.mark.parametrize(
    "constraints",
    [
        {"positive": True, "through": {0: 0, 1: 2}},
        {"through": {-1: 3, 0: 1, 2: 0}},
        {"monotone": "decreasing", "through": {0: 1, 1: -1}},
        {"monotone": "increasing", "positive": True, "through": {0: 0}},
        {"monotone": "increasing", "positive": True, "through": {1: 2}},
        {"period": 1.5, "positive": True, "through": {0: 1, 1: 2}},
    ],
)
def test_constraints_hold_for_any_weights(constraints):
    declared = UnknownFunction.declared("f", constraints)
    curve = Curve(replace(declared, ranges=((0.5, 2), (0, 1)), size=8, scale=3.0))
    rows, x = 0.5 * np.random.default_rng(0).normal(size=(20, len(curve.function.weights))), np.linspace(-9, 9, 400)

    def at(x):
        return curve.at_each(np.array([x, 0 * x + 0.7]), rows)

    assert at(x).std(axis=0).mean() > 0.1
    assert np.allclose(at(np.array(list(constraints["through"]), dtype=float)), list(constraints["through"].values()))
    assert at(x).min() >= 0 or "positive" not in constraints
    assert np.all(curve.function.direction * np.diff(at(x)) >= 0)
    assert np.allclose(at(x + constraints.get("period", 0)), at(x))


def test_the_evidence_is_the_marginal_likelihood():
    rng = np.random.default_rng(0)
    design, target, sds = rng.normal(size=(6, 4)), rng.normal(size=6), rng.uniform(0.1, 3, (3, 4))
    exact = [-2 * multivariate_normal(cov=np.eye(6) + design * each**2 @ design.T).logpdf(target) for each in sds]
    assert _deviances(np.column_stack([design, target]), sds) + 6 * np.log(2 * np.pi) == pytest.approx(exact)


@pytest.mark.parametrize(
    ("equation", "functions", "message"),
    [
        ("f(x)", None, "declare it under the physics' functions"),
        ("-x", {"f": None}, "called in no equation"),
        ("f(x) + f(x, t)", {"f": None}, "differ in their number of arguments"),
        ("f()", {"f": None}, "from 1 to 4 arguments"),
        ("sin(x)", {"sin": None}, "no built-in function has"),
        ("x(x)", {"x": None}, "also as something else"),
        ("f(x)", {"f": "positive"}, "a mapping of constraints"),
        ("f(x)", {"f": {"positiv": True}}, "positive"),
        ("f(x)", {"f": {"through": [0, 0]}}, "as in {0: 0}"),
        ("f(x)", {"f": {"monotone": "increasing", "period": 1}}, "both monotone and periodic"),
        ("f(x)", {"f": {"monotone": "increasing", "through": {0: 1, 1: 0}}}, "with increasing values"),
    ],
)
def test_a_bad_declaration_is_refused(equation, functions, message):
    with pytest.raises(hs.ConfigError) as error:
        hs.fit(exact_ou(n=50), model="physics", physics=hs.Physics({"x": equation}, functions=functions))
    assert message in str(error.value)


@pytest.mark.parametrize("arguments", [(), (1, 2), (np.nan,)])
def test_bad_arguments_are_refused(fit, arguments):
    with pytest.raises(hs.DataError, match=r"f\(S\) takes 1 argument"):
        fit.function("f", *arguments)
