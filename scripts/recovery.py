"""How often the default fit finds precisely the true terms of a simulated system.

python scripts/recovery.py [--seeds 20] [--first-seed 0] [TEXT ...]

With TEXT, only the cases whose names contain it are run.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

import hybridsde as hs
from hybridsde.model.notation import to_text
from hybridsde.systems.system import System

LORENZ = System("lorenz", {"sigma": 10, "rho": 28, "beta": 8 / 3}, start=[1, 1, 28])
VAN_DER_POL = System("van_der_pol", {"mu": 5.5}, noise=0.25, start=[2, 0])
WALKS = System({"x": "0", "y": "0", "z": "0"})
EULER: dict[str, Any] = {"scheme": "euler", "substeps": 1}

Measurement = Callable[[hs.Series, np.random.Generator], hs.Series]


@dataclass(frozen=True)
class Case:
    name: str
    system: System
    target: int  # exact fits in 20
    measure: Measurement = lambda series, _: series
    options: dict[str, Any] = field(default_factory=dict)


def rescaled(states: float, clock: float) -> Measurement:
    return lambda series, _: hs.Series(series.values[0] * states, t=series.t[0] * clock)


CASES = [
    Case("Van der Pol, fine", VAN_DER_POL, 19),
    Case("Van der Pol, Euler", replace(VAN_DER_POL, **EULER), 19),
    Case("Lorenz", LORENZ, 19),
    Case("Lorenz, n = 1,000", replace(LORENZ, n=1000), 16),
    Case("Lorenz, G = 10", replace(LORENZ, noise=10), 12),
    Case("Lorenz, G = 0.001, Euler", replace(LORENZ, noise=0.001, **EULER), 19),
    Case("Three random walks", WALKS, 17),
    Case("Lorenz, states and time × 1e3", LORENZ, 19, rescaled(1e3, 1e3)),
    Case("Lorenz, states × 1e-3, time × 1e3", LORENZ, 19, rescaled(1e-3, 1e3)),
]


def trial(case: Case, seed: int) -> dict[str, float]:
    system = replace(case.system, seed=seed)
    series = case.measure(system.sample(), np.random.default_rng([seed, 1]))
    began = time.perf_counter()
    fit = hs.fit(series, **case.options)
    seconds = time.perf_counter() - began
    drift = system.equations.drift
    true = {(drift.variables.states[term.state], to_text(term.expression)) for term in drift.terms}
    found = set(zip(fit.terms.state, fit.terms.term, strict=True))
    return {
        "exact": found == true,
        "false": len(found - true),
        "missed": len(true - found),
        "seconds": seconds,
    }


def summary(case: Case, seeds: range) -> dict[str, object]:
    trials = pd.DataFrame([trial(case, seed) for seed in seeds])
    return {
        "Case": case.name,
        "Exact": f"{trials.exact.sum()}/{len(seeds)}",
        "Target": f"{case.target}/20",
        "False terms": f"{trials.false.mean():.2f}",
        "Missed terms": f"{trials.missed.mean():.2f}",
        "Seconds": f"{trials.seconds.median():.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", nargs="*", default=[""])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", hs.FitWarning)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for number, case in enumerate(case for case in CASES if any(text in case.name for text in arguments.text)):
        row = summary(case, seeds)
        if number == 0:
            print("| " + " | ".join(row) + " |\n" + "|---" * len(row) + "|")
        print("| " + " | ".join(map(str, row.values())) + " |", flush=True)


if __name__ == "__main__":
    main()
