"""Whether the diagnostics fire when they should, `distill` finds a force, and the certificate holds.

python -m scripts.trust [findings] [distill] [certificate] [--seeds N] [--first-seed 0]
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice, product

import numpy as np
import pandas as pd

import hybridsde as hs
from hybridsde.analysis.risk import forecast_miss_rates
from hybridsde.analysis.windows import Window
from hybridsde.datasets.system import System
from scripts.trials import in_parallel, run_tables
from tests.cases import FRICTION, LORENZ
from tests.finding_cases import CASES, trial


def findings(seeds: range, workers: int | None) -> Iterator[dict[str, object]]:
    results = in_parallel(trial, [(name, seed) for name in CASES for seed in seeds], workers)
    for name, case in CASES.items():
        found, fired, mended = zip(*islice(results, len(seeds)), strict=True)
        counts = Counter(each.code for findings in found for each in findings if each.code != case.code)
        yield {
            "Case": name,
            "Built for": f"`{case.code}`" if case.code else "none",
            "Fired": f"{sum(fired if case.code else map(bool, found))}/{len(seeds)}",
            "Mended by its advice": f"{sum(map(bool, mended))}/{len(seeds)}" if case.is_right else "",
            "Other findings": ", ".join(f"`{code}` {count}" for code, count in counts.most_common()),
        }


def distilled(seed: int) -> dict[str, object]:
    physics = hs.Physics({"x": "y", "y": "-4*sin(x)"})
    hybrid = hs.fit(replace(FRICTION, seed=seed).sample(), model="hybrid", physics=physics, seed=seed)
    terms = hybrid.distill().terms
    return {
        "Seed": seed,
        "Network's share": f"{(hybrid.result.info.training or {}).get('shares', {}).get('network', 0):.0%}",
        "Names sign or tanh": "yes" if terms.term[terms.state == "y"].str.match(r"(sign|tanh)\(.*y\)").any() else "no",
        "Terms": ", ".join(f"`d{row.state}: {row.coefficient:.2f}*{row.term}`" for row in terms.itertuples()),
    }


CERTIFIED = {  # systems whose runs are independent, with a tolerance
    "Lorenz": (replace(LORENZ, n=11, burn_in=5, substeps=4), 1.0),
    "Van der Pol": (
        System({"x": "y", "y": "(1 - x**2)*y - x"}, noise=0.2, start=[2, 0], dt=0.1, n=11, burn_in=30),
        0.6,
    ),
    "Friction": (replace(FRICTION, n=11, dt=0.05, burn_in=10), 0.6),
}


def certified(name: str, share: float, seed: int) -> dict[str, float]:
    """Certify on 400 runs, and measure the risk on 400 fresh ones."""
    system, tolerance = CERTIFIED[name]
    series, fresh = (replace(system, runs=400, seed=each).sample() for each in (seed, 10_000 + seed))
    certificate = hs.fit(series, degree=3).certificate(tolerance, 10, prior=share, seed=seed)
    result = certificate.fit.result
    windows = [Window(run[:1], run) for run in result.runs_of(fresh)]
    risks = forecast_miss_rates(result.model, windows, tolerance, 10, np.random.default_rng(seed))
    return {name: getattr(certificate, name) for name in ("bound", "held_out_bound", "kl")} | {
        "fresh": risks[:, 0].mean()
    }


def certificates(seeds: range, workers: int | None) -> Iterator[dict[str, object]]:
    cells = list(product(CERTIFIED, (0.25, 0.02)))
    results = in_parallel(certified, [(*cell, seed) for cell in cells for seed in seeds], workers)
    for name, share in cells:
        trials = pd.DataFrame(islice(results, len(seeds)))
        labels = {"bound": "Certificate", "held_out_bound": "Hold-out bound", "kl": "KL", "fresh": "Risk on fresh runs"}
        medians = {label: f"{trials[key].median():.3f}" for key, label in labels.items()}
        yield {
            "System": name,
            "`prior`": share,
            **medians,
            "Holds": f"{(trials.bound > trials.fresh).sum()}/{len(seeds)}",
        }


def distillations(seeds: range, workers: int | None) -> Iterator[dict[str, object]]:
    return in_parallel(distilled, [(seed,) for seed in seeds], workers)


TABLES: dict[str, tuple[Callable[[range, int | None], Iterator[dict[str, object]]], int]] = {
    "findings": (findings, 20),
    "distill": (distillations, 10),
    "certificate": (certificates, 20),
}


if __name__ == "__main__":
    run_tables(__doc__, TABLES)
