"""The chaotic polynomial flows of dysts (Gilpin, 2021), as noisy series. `scripts/recovery.py` prints their table."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import hybridsde as hs
from hybridsde.datasets.system import System
from scripts.trials import in_parallel, true_coefficients
from tests.cases import coefficients

PERIODS = 20
STEPS_PER_PERIOD = 2000  # of the simulator


@dataclass(frozen=True)
class Sampling:
    """How a flow is driven and measured.

    Attributes:
        rows: in a period.
        noise: G, as a share of the smallest state's spread per √period.
        error: the measurement error, as a share of each state's spread.
    """

    rows: int
    noise: float
    error: float


SAMPLINGS = [Sampling(50, 0.02, 0.01), Sampling(20, 0.1, 0.05)]


def measured(flow: dict[str, Any], sampling: Sampling, seed: int) -> tuple[System, hs.Series | None]:
    """The flow and its series; None if it runs to infinity."""
    names = list("xyzw"[: len(flow["start"])])
    system = System(
        dict(zip(names, flow["equations"], strict=True)),
        noise=0,
        start=flow["start"],
        n=PERIODS * sampling.rows,
        dt=flow["period"] / sampling.rows,
        substeps=STEPS_PER_PERIOD // sampling.rows,
        seed=seed,
    )
    try:
        spread = system.sample().values[0].std(axis=0)
        values = replace(system, noise=sampling.noise * spread.min() / np.sqrt(flow["period"])).sample().values[0]
    except hs.ConfigError:
        return system, None
    if not spread.all():  # the start lies on an invariant line, along which the flow runs away
        return system, None
    errors = sampling.error * spread * np.random.default_rng([seed, 1]).normal(size=values.shape)
    return system, hs.Series(values + errors, dt=system.dt, names=names)


def trial(name: str, flow: dict[str, Any], sampling: Sampling, seed: int, library: str) -> dict[str, Any] | None:
    system, series = measured(flow, sampling, seed)
    if series is None:
        return None
    began, true = time.process_time(), set(true_coefficients(system))
    try:
        found = set(coefficients(hs.fit(series, library=library)))
    except hs.FitError:
        found = set()
    return {
        "name": name,
        "false": len(found - true),
        "missed": len(true - found),
        "seconds": time.process_time() - began,
    }


def table(file: Path, seeds: range, library: str, workers: int | None) -> Iterator[dict[str, object]]:
    flows = json.loads(file.read_text(encoding="utf-8"))
    jobs = [(*flow, sampling, seed, library) for sampling in SAMPLINGS for flow in flows.items() for seed in seeds]
    stream = in_parallel(trial, jobs, workers)
    for sampling in SAMPLINGS:
        results = list(islice(stream, len(flows) * len(seeds)))
        trials = pd.DataFrame([result for result in results if result])
        wrong, slowest = trials[trials.false + trials.missed > 0], trials.loc[trials.seconds.idxmax()]
        yield {
            "Rows a period": sampling.rows,
            "G": f"{sampling.noise:.0%}",
            "Measurement error": f"{sampling.error:.0%}",
            "Exact": f"{len(trials) - len(wrong)}/{len(trials)}",
            "Diverged": len(results) - len(trials),
            "Median CPU seconds": f"{trials.seconds.median():.1f}",
            "Slowest": f"{slowest.seconds:.0f} ({slowest['name']})",
            "Wrong (false, missed)": ", ".join(f"{row.name} ({row.false}, {row.missed})" for row in wrong.itertuples()),
        }
