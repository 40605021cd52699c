"""Whether the diagnostics fire when they should, `distill` finds a force, and the certificate holds.

python -m scripts.trust [findings] [distill] [certificate] [--seeds N] [--first-seed 0]
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd

import hybridsde as hs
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
        "Network's share": f"{(hybrid.result.info.training or {})['shares'].get('network', 0):.0%}",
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


if __name__ == "__main__":
    run_tables(__doc__, TABLES)
