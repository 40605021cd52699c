from dataclasses import replace

import pytest

import hybridsde as hs
from tests.cases import FINDINGS, FRICTION, assert_recovers, coefficients, exact_ou, sampled

pytestmark = pytest.mark.filterwarnings(FINDINGS)


def assert_near(fit, name, true):
    value, error = fit.parameters.loc[name]
    assert abs(value - true) < 3.5 * error < 2 * true


def test_friction_is_named_beside_the_physics():
    physics = hs.Physics({"x": "y", "y": "-4*sin(x)"})
    hybrid = hs.fit(replace(FRICTION, seed=102).sample(), model="hybrid", physics=physics, trainer={"max_steps": 20})
    fit = hybrid.distill()
    assert_recovers(fit, {("y", "tanh(k*y)"): -0.5})
    assert_near(fit, "k", 5)
    assert not fit.result.model.drift.residuals
    assert fit.diagnose() == []


def test_a_complete_equation_gains_no_term():
    fit = hs.fit(sampled({"x": "y", "y": "-x - y - x**3"}, n=2000, dt=0.05))
    assert coefficients(fit.distill()) == pytest.approx(coefficients(fit))


def test_own_terms_replace_the_wide_library_and_must_pay_their_way(tmp_path):
    series = sampled({"x": "-2*atan(4*x)"}, n=20_000, dt=0.02)
    hs.fit(series, library="polynomial").save(tmp_path)
    assert_recovers(hs.load(tmp_path).distill(["atan(4*x)", "cos(x)"], series=series), {("x", "atan(4*x)"): -2})
    assert_near(hs.load(tmp_path).distill(["atan(a*x)"], series=series), "a", 4)
    assert list(coefficients(hs.fit(exact_ou()).distill(["cos(x)", "sign(x)"]))) == [("x", "x")]


@pytest.mark.filterwarnings("ignore::hybridsde.errors.FitWarning")
def test_a_few_rows_are_enough():
    fit = hs.fit(exact_ou(n=14, dt=1), likelihood="euler")
    assert coefficients(fit.distill()) == pytest.approx(coefficients(fit))
