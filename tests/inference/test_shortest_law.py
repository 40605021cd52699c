"""Simulated ODEs, as users make them: clean, collinear, from a loose solver, or far from zero."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import hybridsde as hs
from tests.cases import FINDINGS, LORENZ_TERMS, coefficients, sampled

PEOPLE = 7.9e6


def solved(rates, start, t, names=None, **tolerances):
    solution = solve_ivp(lambda _, h: rates(*h), (t[0], t[-1]), start, t_eval=t, **tolerances)
    return hs.Series(solution.y.T, t=t, names=names and list(names))


def exactly(rates, start, t, names):
    return solved(rates, start, t, names, method="DOP853", rtol=1e-11, atol=1e-13)


@pytest.mark.filterwarnings("ignore:The data determines only a combination of .G")
@pytest.mark.filterwarnings(FINDINGS)
def test_an_epidemic_with_its_conserved_sum():
    def rates(s, i, _):
        return [-0.5 * s * i / PEOPLE, 0.5 * s * i / PEOPLE - 0.33 * i, 0.33 * i]

    with pytest.warns(hs.FitWarning, match="is conserved"):
        fit = hs.fit(exactly(rates, [PEOPLE - 10, 10, 0], np.arange(150.0), "SIR"))
    true = {("S", "I*S"): -0.5 / PEOPLE, ("I", "I"): -0.33, ("I", "I*S"): 0.5 / PEOPLE, ("R", "I"): 0.33}
    assert coefficients(fit) == pytest.approx(true, rel=1e-3)
    assert "Conserved in the data: S + I + R = 7.9e+06." in str(fit)


@pytest.mark.filterwarnings(FINDINGS)
def test_an_enzyme_has_two_conserved_sums():
    def rates(s, e, c, _):
        return [0.5 * c - 2 * s * e, 1.5 * c - 2 * s * e, 2 * s * e - 1.5 * c, c]

    with pytest.warns(hs.FitWarning, match="is conserved"):
        fit = hs.fit(exactly(rates, [1, 0.5, 0, 0], np.arange(600) * 0.02, "SECP"))
    assert list(fit.terms.term) == ["C", "E*S"] * 3 + ["C"]
    assert fit.terms.coefficient.tolist() == pytest.approx([0.5, -2, 1.5, -2, -1.5, 2, 1], rel=1e-4)
    assert "E + C = 0.5" in str(fit)


def test_the_error_of_a_loose_solver_is_not_fitted():
    def lorenz(x, y, z):
        return [10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]

    fit = hs.fit(solved(lorenz, [-8, 8, 27], np.arange(1000) * 0.01))
    assert coefficients(fit) == pytest.approx(LORENZ_TERMS, rel=0.015)
    assert "ODE solver" in str(fit)
    fit = hs.fit(solved(lambda x, y: [y, 2 * (1 - x**2) * y - x], [2, 0], np.arange(2000) * 0.01))
    assert coefficients(fit) == pytest.approx({("x", "y"): 1, ("y", "x"): -1, ("y", "y"): 2, ("y", "x**2*y"): -2}, 0.01)


@pytest.mark.parametrize("centre", [50, -3000])
@pytest.mark.filterwarnings(FINDINGS)
def test_a_state_far_from_zero_keeps_its_cubic(centre):
    well = sampled({"x": "x - x**3"}, noise=0.7, n=10_000, dt=0.05).values[0]
    series, x = hs.Series(centre + 0.02 * well, dt=0.05), np.linspace(-1.3, 1.3, 9)
    fit = hs.fit(series)
    np.testing.assert_allclose(fit.drift(centre + 0.02 * x)[:, 0] / 0.02, x - x**3, atol=0.2)
    assert f"(x {'-' if centre > 0 else '+'} {abs(centre)})**3" in set(fit.terms.term)
    with pytest.warns(hs.FitWarning, match="missing_drift"):
        assert not any("**3" in term for term in hs.fit(series, degree=3, forbid={"x": ["x**3"]}).terms.term)
