"""How often the default fit finds precisely the true terms of a simulated system.

python -m scripts.recovery [--seeds 20] [--first-seed 0] [--library auto] [TEXT ...]
python -m scripts.recovery --flows flows.json [--seeds 1]

With TEXT, only the cases whose names contain it are run. "short runs" and "scaling" name two further tables.
flows.json maps each flow's name to its `equations` in x, y, z and w, a `start`, and its `period`.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import hybridsde as hs
from hybridsde.datasets.system import System
from scripts import flows
from scripts.trials import in_parallel, likelihood_of, print_table, true_coefficients
from tests.cases import LORENZ, coefficients, measurement

VAN_DER_POL = System("van_der_pol", {"mu": 5.5}, noise=0.25, start=[2, 0])
WALKS = System({"x": "0", "y": "0", "z": "0"})
EULER: dict[str, Any] = {"scheme": "euler", "substeps": 1}

Measurement = Callable[[hs.Series, np.random.Generator], hs.Series]


@dataclass(frozen=True)
class Case:
    name: str
    system: System
    measure: Measurement = lambda series, _: series
    options: dict[str, Any] = field(default_factory=dict)
    sd: float = 0  # of the measurement
    noise_unit: float = 1  # by which `measure` scales G


def rescaled(states: float, clock: float) -> Measurement:
    return lambda series, _: hs.Series(series.values[0] * states, t=series.t[0] * clock)


SLOW_VAN_DER_POL = replace(VAN_DER_POL, parameters={"mu": 2})
CASES = [
    Case("Van der Pol, fine", VAN_DER_POL),
    Case("Van der Pol, Euler", replace(VAN_DER_POL, **EULER)),
    Case("Lorenz", LORENZ),
    Case("Lorenz, n = 1,000", replace(LORENZ, n=1000)),
    Case("Lorenz, G = 10", replace(LORENZ, noise=10)),
    Case("Lorenz, G = 0.001, Euler", replace(LORENZ, noise=0.001, **EULER)),
    Case("Lorenz, G = 0.001, 40 Euler substeps", replace(LORENZ, noise=0.001, scheme="euler")),
    Case("Three random walks", WALKS),
    Case("Lorenz, states and time × 1e3", LORENZ, rescaled(1e3, 1e3), noise_unit=1e3 / 1e3**0.5),
    Case("Lorenz, states × 1e-3, time × 1e3", LORENZ, rescaled(1e-3, 1e3), noise_unit=1e-3 / 1e3**0.5),
    Case("Rough: Lorenz, dt = 0.05, n = 4,000", replace(LORENZ, dt=0.05, n=4000)),
    Case("Rough: Lorenz, dt = 0.1, n = 2,000", replace(LORENZ, dt=0.1, n=2000)),
    Case("Rough: Lorenz, sd 0.5", LORENZ, measurement(0.5), sd=0.5),
    Case("Rough: Lorenz, sd 2", LORENZ, measurement(2), sd=2),
    Case("Rough: Lorenz, sd 0.5, half the rows, 20% NaN", LORENZ, measurement(0.5, 0.5, 0.8), sd=0.5),
    Case("Rough: Van der Pol μ = 2, G = 0.3, sd 0.2", replace(SLOW_VAN_DER_POL, noise=0.3), measurement(0.2), sd=0.2),
    Case("Rough: Lorenz, G = 0.001", replace(LORENZ, noise=0.001)),
    Case("Rough: Lorenz, G = 0", replace(LORENZ, noise=0)),
    Case(
        "Rough: Van der Pol μ = 2, G = 0.5 on the velocity, x alone, sd 0.02, dt = 0.05",
        System({"x": "x_dot", "x_dot": "2*(1 - x**2)*x_dot - x"}, noise=[0, 0.5], start=[2, 0], dt=0.05),
        measurement(0.02, states=1),
        {"order": 2},
        sd=0.02,
    ),
]


def trial(name: str, seed: int, library: str) -> dict[str, Any]:
    (case,) = (case for case in CASES if case.name == name)
    rng = np.random.default_rng([seed, 1])
    start = np.add(case.system.start, rng.normal(size=3)) if case.system.noise == 0 else case.system.start
    system = replace(case.system, seed=seed, start=start)  # without noise, only the start tells seeds apart
    series = case.measure(system.sample(), rng)
    began = time.process_time()
    fit = hs.fit(series, library=library, **case.options)
    seconds = time.process_time() - began
    given = {("x", "x_dot")}  # by `order=2`
    true, found = set(true_coefficients(system)) - given, set(coefficients(fit))
    noise = fit.diffusion(np.zeros_like(fit.measurement_sd))[0].diagonal()
    return {
        "exact": found == true,
        "false": len(found - true),
        "missed": len(true - found),
        "likelihood": likelihood_of(fit),
        "G": worst_error(noise, np.broadcast_to(system.noise, noise.shape) * case.noise_unit),
        "sd": worst_error(fit.measurement_sd[: len(series.names)], np.full(len(series.names), case.sd)),
        "seconds": seconds,
    }


def worst_error(found: np.ndarray, true: np.ndarray) -> float:
    """The largest relative error among the states; NaN if the truth is zero for all."""
    return float(np.abs(found[true > 0] / true[true > 0] - 1).max()) if true.any() else np.nan


def summary(case: Case, trials: pd.DataFrame) -> dict[str, object]:
    errors = {name: "" if trials[name].isna().all() else f"{trials[name].median():.1%}" for name in ("G", "sd")}
    return {
        "Case": case.name,
        "Exact": f"{trials.exact.sum()}/{len(trials)}",
        "False terms": f"{trials.false.mean():.2f}",
        "Missed terms": f"{trials.missed.mean():.2f}",
        "Likelihood": ", ".join(trials.likelihood.value_counts().index),
        "Error of G": errors["G"],
        "Error of sd": errors["sd"],
        "CPU seconds": f"{trials.seconds.median():.1f}",
    }


def short_runs(seeds: range) -> Iterator[dict[str, object]]:
    """500 runs of 8 points of an Ornstein–Uhlenbeck process of rate 1, with 30% missing."""
    scores = []
    for seed in seeds:
        runs = np.array(System({"x": "-x"}, n=8, dt=0.2, runs=500, burn_in=5, seed=seed).sample().values)
        runs[np.random.default_rng([seed, 1]).random(runs.shape) < 0.3] = np.nan
        terms = hs.fit(hs.Series(runs, dt=0.2)).terms.set_index("term")
        scores.append(abs(terms.coefficient["x"] + 1) / terms.stderr["x"] if list(terms.index) == ["x"] else np.inf)
    within = f"{np.sum(np.less(scores, 3))}/{len(seeds)}"
    yield {"Exact, with the rate within 3 standard errors": within, "Largest error, in those": f"{max(scores):.1f}"}


def scaling(seeds: range) -> Iterator[dict[str, object]]:
    """Lorenz with measurement sd 0.5, one fit at a time, after a fit that loads the compiled code."""

    def seconds(rows: int, seed: int) -> float:
        series = measurement(0.5)(replace(LORENZ, n=rows, seed=seed).sample(), np.random.default_rng([seed, 1]))
        began = time.perf_counter()
        hs.fit(series)
        return time.perf_counter() - began

    seconds(1000, 0)
    for rows in (10_000, 30_000, 100_000):
        yield {"Rows": f"{rows:,}", "Seconds, median of 3": f"{np.median([seconds(rows, s) for s in seeds[:3]]):.1f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", nargs="*", default=[""])
    parser.add_argument("--flows", type=Path)
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--library", default="auto")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + (arguments.seeds or (1 if arguments.flows else 20)))
    if arguments.flows:
        print_table(flows.table(arguments.flows, seeds, arguments.library, arguments.workers))
        return
    cases = [case for case in CASES if any(text in case.name for text in arguments.text)]
    if cases:
        stream = in_parallel(
            trial, [(case.name, seed, arguments.library) for case in cases for seed in seeds], arguments.workers
        )
        print_table(summary(case, pd.DataFrame(list(islice(stream, len(seeds))))) for case in cases)
    for name, table in {"short runs": short_runs, "scaling": scaling}.items():
        if any(text in name for text in arguments.text):
            print_table(table(seeds))


if __name__ == "__main__":
    main()
