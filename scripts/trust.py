"""Whether the diagnostics fire when they should, `distill` finds a force, and the certificate holds.

python -m scripts.trust [findings] [distill] [certificate] [--seeds N] [--first-seed 0]
"""

import argparse
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

import hybridsde as hs
from hybridsde.datasets.system import System
from scripts.recovery import LORENZ, SLOW_VAN_DER_POL, Measurement, blurred
from scripts.trials import in_parallel, print_table

RELAXATION = System({"x": "-x"}, n=5000, dt=0.05, substeps=8)
VAN_DER_POL = replace(SLOW_VAN_DER_POL, noise=0.5, n=5000, substeps=8)
FRICTION = System({"x": "y", "y": "-4*sin(x) - 0.5*tanh(5*y)"}, noise=[0.05, 0.5], n=20_000, dt=0.02, substeps=8)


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
    measure: Measurement = lambda series, _: series
    options: dict[str, Any] = field(default_factory=dict)


CASES = {
    "Measurement error, under `trapezoid`": Case(
        RELAXATION, "correlated_residuals", blurred(0.15), {"likelihood": "trapezoid"}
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
    "Van der Pol, sd 0.1, 20% NaN": Case(VAN_DER_POL, measure=blurred(0.1, cells=0.8)),
    "Van der Pol, x alone, `order=2`": Case(
        replace(VAN_DER_POL, noise=[0, 0.5], dt=0.05, n=2000), None, blurred(0.02, states=1), {"order": 2}
    ),
}


def diagnosed(name: str, seed: int) -> list[str]:
    case = CASES[name]
    series = case.measure(replace(case.system, seed=seed).sample(), np.random.default_rng([seed, 1]))
    return [finding.code for finding in hs.fit(series, **case.options).diagnose()]


def findings(seeds: range, workers: int | None) -> Iterator[dict[str, object]]:
    results = in_parallel(diagnosed, [(name, seed) for name in CASES for seed in seeds], workers)
    for name, case in CASES.items():
        found = list(islice(results, len(seeds)))
        counts = Counter(code for codes in found for code in codes)
        fired = counts.pop(case.code, 0) if case.code else sum(map(bool, found))
        yield {
            "Case": name,
            "Built for": f"`{case.code}`" if case.code else "none",
            "Fired": f"{fired}/{len(seeds)}",
            "Other findings": ", ".join(f"`{code}` {count}" for code, count in counts.most_common()),
        }


def distilled(seed: int) -> dict[str, object]:
    physics = hs.Physics({"x": "y", "y": "-4*sin(x)"})
    hybrid = hs.fit(replace(FRICTION, seed=seed).sample(), model="hybrid", physics=physics, seed=seed)
    terms = hybrid.distill().terms
    return {
        "Seed": seed,
        "Network's share": f"{(hybrid._info.training or {})['shares']['network']:.0%}",
        "Names sign or tanh": "yes" if terms.term[terms.state == "y"].str.match(r"(sign|tanh)\(.*y\)").any() else "no",
        "Terms": ", ".join(f"`d{row.state}: {row.coefficient:.2f}*{row.term}`" for row in terms.itertuples()),
    }


def lorenz_runs(count: int, seed: int) -> list[np.ndarray]:
    """Independent runs of 21 rows, started on the attractor."""
    return replace(LORENZ, n=21, runs=count, burn_in=20, substeps=4, seed=seed).sample().values


def certified(model: str, seed: int) -> dict[str, float]:
    certificate = hs.fit(hs.Series(lorenz_runs(1000, seed), dt=0.01), model=model).certificate(2, 20, seed=seed)
    errors = [
        certificate.fit.forecast(hs.Series(run[:1], dt=0.01), 0.01 * np.arange(1, 21), 5, k).paths - run[1:]
        for k, run in enumerate(lorenz_runs(1000, 10_000 + seed))
    ]
    names = ["bound", "paper_bound", "risk", "mean_risk", "persistence", "kl"]
    return {name: getattr(certificate, name) for name in names} | {
        "fresh": np.mean(np.linalg.norm(errors, axis=-1) > 2)
    }


def certificates(seeds: range, workers: int | None) -> Iterator[dict[str, object]]:
    for model in ("sparse", "hybrid"):
        trials = pd.DataFrame(in_parallel(certified, [(model, seed) for seed in seeds], workers))
        labels = {
            "bound": "Certificate",
            "fresh": "Risk on fresh runs",
            "paper_bound": "The paper's bound",
            "mean_risk": "Risk of the mean",
            "persistence": "Persistence",
            "kl": "KL",
        }
        ranges = {label: f"{trials[key].min():.3f} to {trials[key].max():.3f}" for key, label in labels.items()}
        yield {"Model": model, "Holds": f"{(trials.bound > trials.fresh).sum()}/{len(seeds)}", **ranges}


def distillations(seeds: range, workers: int | None) -> Iterator[dict[str, object]]:
    return in_parallel(distilled, [(seed,) for seed in seeds], workers)


TABLES: dict[str, tuple[Callable[[range, int | None], Iterator[dict[str, object]]], int]] = {
    "findings": (findings, 20),
    "distill": (distillations, 10),
    "certificate": (certificates, 10),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", default=list(TABLES))
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    for table, seeds in map(TABLES.__getitem__, arguments.tables):
        print_table(
            table(range(arguments.first_seed, arguments.first_seed + (arguments.seeds or seeds)), arguments.workers)
        )


if __name__ == "__main__":
    main()
