"""Free physics in many non-linear parameters of unlike sizes, with no bounds and no starting values."""

import numpy as np
import pytest
import sympy
from scipy.integrate import solve_ivp

import hybridsde as hs

pytestmark = pytest.mark.filterwarnings("ignore::hybridsde.FitWarning")
_SURFACE, _SECOND = "k1*A*B/(1 + Ka*A + Kb*B + Kc*C)**2", "k2*B*C/(1 + Kd*C)"
SYSTEMS = {
    "surface reactions": (
        {"A": f"-{_SURFACE}", "B": f"-{_SURFACE} - {_SECOND}", "C": f"{_SURFACE} - {_SECOND} - k3*C**p"},
        {"k1": 0.04, "Ka": 300, "Kb": 0.02, "Kc": 900, "k2": 2e-4, "Kd": 2000, "k3": 0.5, "p": 1.5},
        [[0.01, 100, 1e-4], [0.004, 300, 1e-3], [0.02, 30, 5e-4]],
        3,
    ),
    "grazed population": (
        {"x": "r*x*(1 - (x/K)**p) - c*x**2/(b**2 + x**2)"},
        {"r": 0.5, "K": 1e5, "p": 0.7, "c": 3000, "b": 8000},
        [[500], [2e5], [3e4]],
        25,
    ),
    "narrow heat source": (
        {"T": "k*(300 - T) + a*exp(-(T - c)**2/w**2)"},
        {"k": 0.5, "a": 1.5, "c": 303, "w": 0.6},
        [[310], [292], [306]],
        8,
    ),
}


def clean_runs(name, rows=200, by_euler=False):
    equations, truth, starts, duration = SYSTEMS[name]
    symbols, t = {each: sympy.Symbol(each) for each in [*equations, *truth]}, np.linspace(0, duration, rows)
    drift = [sympy.sympify(text, symbols).subs(truth) for text in equations.values()]
    rates = sympy.lambdify([[symbols[state] for state in equations]], drift)
    runs = [solve_ivp(lambda _, h: rates(h), t[[0, -1]], h, t_eval=t, rtol=1e-11, atol=1e-15).y.T for h in starts]
    for run in runs if by_euler else []:
        for k in range(1, rows):
            run[k] = run[k - 1] + t[1] * np.array(rates(run[k - 1]))
    return hs.Series(runs, dt=t[1], names=list(equations))


@pytest.mark.parametrize(("name", "by_euler"), [*((name, False) for name in SYSTEMS), ("surface reactions", True)])
def test_clean_runs_give_the_true_constants(name, by_euler):
    equations, truth = SYSTEMS[name][:2]
    physics = hs.Physics(equations, dict.fromkeys(truth))
    fit = hs.fit(clean_runs(name, by_euler=by_euler), model="physics", physics=physics)
    assert fit.parameters.value[list(truth)].to_dict() == pytest.approx(truth, rel=0.01)
