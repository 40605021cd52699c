"""Fits that are built to raise one finding, and sound ones. `scripts/trust.py` repeats them over many seeds."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import hybridsde as hs
from hybridsde.datasets.system import System
from tests.cases import LORENZ, measurement

RELAXATION = System({"x": "-x"}, n=5000, dt=0.05, substeps=8)
VAN_DER_POL = System("van_der_pol", {"mu": 2}, start=[2, 0], noise=0.5, n=5000, substeps=8)


def first_state(series: hs.Series, _: np.random.Generator) -> hs.Series:
    return hs.Series(series.values[0][:, 0], t=series.t[0])


def with_jumps(series: hs.Series, rng: np.random.Generator) -> hs.Series:
    """Ten jumps of about nine standard deviations of a step, which then relax as the state does."""
    t, x = series.t[0], series.values[0][:, 0].copy()
    for row in rng.choice(len(t), 10):
        x[row:] += 2 * rng.choice([-1, 1]) * np.exp(t[row] - t[row:])
    return hs.Series(x, t=t)


def with_complement(series: hs.Series, rng: np.random.Generator) -> hs.Series:
    """x beside 1 − x, as a second instrument reads it."""
    x = series.values[0][:, 0]
    return hs.Series(np.column_stack([x, 1 - x + 0.01 * rng.normal(size=len(x))]), t=series.t[0])


def until_it_escapes(series: hs.Series, _: np.random.Generator) -> hs.Series:
    """Of many runs in a shallow well, those that happened to stay in it."""
    return hs.Series([x for x in series.values if np.abs(x).max() < 1.1][:10], dt=0.05)


@dataclass(frozen=True)
class Case:
    """`code` is the finding that the case is built for; without one, the fit is well specified."""

    system: System
    code: str | None = None
    measure: Callable = lambda series, _: series
    options: dict[str, Any] = field(default_factory=dict)


CASES = {
    "Measurement error, under `trapezoid`": Case(
        RELAXATION, "correlated_residuals", measurement(0.15), {"likelihood": "trapezoid"}
    ),
    "A slow state left out": Case(
        System({"x": "y - 3*x", "y": "-y"}, noise=[0.3, 2], n=5000, dt=0.05, substeps=8),
        "correlated_residuals",
        first_state,
    ),
    "Van der Pol, `degree=2`": Case(VAN_DER_POL, "missing_drift", options={"degree": 2}),
    "A ripple in the force": Case(System({"x": "-x + sin(5*x)"}, n=20_000, dt=0.02, substeps=8), "missing_drift"),
    "Noise 0.9 √x": Case(
        System({"x": "1 - x"}, noise="0.9*sqrt(x)", start=1, n=5000, dt=0.05, substeps=8), "state_dependent_noise"
    ),
    "Ten jumps": Case(RELAXATION, "heavy_tails", with_jumps),
    "x beside a measured 1 − x": Case(RELAXATION, "confounded_terms", with_complement, {"likelihood": "euler"}),
    "A shallow well that the data never left": Case(
        System({"x": "-x + x**3 - 0.05*x**5"}, noise=0.5, n=400, dt=0.05, runs=60, substeps=8),
        "unstable",
        until_it_escapes,
        {"model": "physics", "physics": hs.Physics({"x": "k*(x**3 - x)"}, {"k": None})},
    ),
    "A double well, `degree=1`": Case(
        System({"x": "4*x - 4*x**3"}, noise=1, n=20_000, dt=0.05, substeps=4),
        "poor_self_consistency",
        options={"degree": 1},
    ),
    "Ornstein–Uhlenbeck": Case(RELAXATION),
    "Ornstein–Uhlenbeck, 200 rows": Case(replace(RELAXATION, n=200, dt=0.2)),
    "Ornstein–Uhlenbeck, 100 short runs": Case(replace(RELAXATION, n=30, runs=100, start=2)),
    "Double well": Case(System({"x": "x - x**3"}, noise=0.7, n=10_000, dt=0.05, substeps=8)),
    "Random walk": Case(System({"x": "0"}, substeps=1)),
    "Van der Pol": Case(VAN_DER_POL),
    "Lorenz": Case(replace(LORENZ, substeps=8)),
    "Lorenz, G = 0.001": Case(replace(LORENZ, noise=0.001, substeps=8)),
    "Noise 0.9 √x, `noise=state`": Case(
        System({"x": "1 - x"}, noise="0.9*sqrt(x)", start=1, n=5000, dt=0.05, substeps=8), options={"noise": "state"}
    ),
    "Van der Pol, sd 0.1, 20% NaN": Case(VAN_DER_POL, measure=measurement(0.1, cells=0.8)),
    "Van der Pol, x alone, `order=2`": Case(
        replace(VAN_DER_POL, noise=[0, 0.5], dt=0.05, n=2000), None, measurement(0.02, states=1), {"order": 2}
    ),
}


def diagnosed(name: str, seed: int) -> list[str]:
    case = CASES[name]
    series = case.measure(replace(case.system, seed=seed).sample(), np.random.default_rng([seed, 1]))
    return [finding.code for finding in hs.fit(series, **case.options).diagnose()]
