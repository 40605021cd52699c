from dataclasses import replace

import pytest

import hybridsde as hs
from tests.cases import FRICTION, assert_recovers, coefficients, exact_ou, sampled

pytestmark = pytest.mark.filterwarnings(r"ignore:.*\[(missing_drift|unstable|poor_self_consistency)\]")


def test_friction_is_named_beside_the_physics():
    physics = hs.Physics({"x": "y", "y": "-4*sin(x)"})
    hybrid = hs.fit(replace(FRICTION, seed=102).sample(), model="hybrid", physics=physics, trainer={"max_steps": 100})
    fit = hybrid.distill()
    assert_recovers(fit, {("y", "tanh(5*y)"): -0.5})
    assert not fit.result.model.drift.residuals
    assert fit.diagnose() == []
    assert fit.result.info.criterion < hybrid.result.info.criterion


def test_a_complete_equation_gains_no_term(lorenz_fit):
    assert coefficients(lorenz_fit.distill()) == pytest.approx(coefficients(lorenz_fit))


@pytest.mark.parametrize("unit", [1, 1000])
def test_the_scales_follow_the_data(unit):
    series = sampled({"x": "-x + 2*sin(3*x)"}, n=20_000, dt=0.02)
    fit = hs.fit(hs.Series(series.values[0] * unit, dt=0.02)).distill()
    assert_recovers(fit, {("x", "x"): -1, ("x", "sin(3*x)" if unit == 1 else "sin(0.003*x)"): 2 * unit})


def test_own_terms_replace_the_wide_library_and_must_pay_their_way(tmp_path):
    series = sampled({"x": "-2*atan(4*x)"}, n=20_000, dt=0.02)
    hs.fit(series).save(tmp_path)
    assert_recovers(hs.load(tmp_path).distill(["atan(4*x)", "cos(x)"], series=series), {("x", "atan(4*x)"): -2})
    assert list(coefficients(hs.fit(exact_ou()).distill(["cos(x)", "sign(x)"]))) == [("x", "x")]


@pytest.mark.filterwarnings("ignore::hybridsde.errors.FitWarning")
def test_a_few_rows_are_enough():
    fit = hs.fit(exact_ou(n=14, dt=1), likelihood="euler")
    assert coefficients(fit.distill()) == pytest.approx(coefficients(fit))
