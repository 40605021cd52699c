"""The equations that the default fit finds for stochastic systems beyond polynomials, given no physics.

python -m scripts.laws [--seeds 5] [--rows 30000] [NAME ...]

A fit has the true form if its terms are the true ones, apart from the values of their constants. The predator is
sampled in runs of 500 rows, less those in which the noise takes a population below zero.
"""

import argparse
import re
import time
from contextlib import suppress
from dataclasses import replace
from itertools import count

import numpy as np

import hybridsde as hs
from hybridsde.analysis.writing import drift_as_text
from hybridsde.datasets.system import System
from scripts.trials import in_parallel, print_table

_RUN = 500
_FRICTION = "-4*sin(x) - (0.3 + 0.9*exp(-(y/0.6)**2))*tanh(10*y) - 0.3*y"
SYSTEMS = {
    "predator": System(
        {"x": "x*(1 - x/4) - x*y/(1 + x)", "y": "x*y/(1 + x) - 0.5*y"}, noise=0.05, dt=0.1, start=[1, 1]
    ),
    "genes": System({"x": "4/(1 + y**4) - x", "y": "3*x**4/(1 + x**4) - y"}, noise=0.4, dt=0.05, start=[1, 1]),
    "friction": System({"x": "y", "y": _FRICTION}, noise=[0.05, 1], dt=0.05, start=[1, 0]),
    "bump": System(
        {"x": "y", "y": "-4*x - 0.3*y + 1.5*exp(-4*x**2)*sin(3*y)"}, noise=[0.2, 0.8], dt=0.02, start=[1, 0]
    ),
}
# Each state's terms, with C for a constant.
TRUE_FORMS = {
    "predator": {"x": {"x", "x**2", "x*y/(C + x)"}, "y": {"y", "x*y/(C + x)"}},
    "genes": {"x": {"x", "1/(1 + y**4/C**4)"}, "y": {"y", "x**4/(C**4 + x**4)"}},
    "friction": {"x": {"y"}, "y": {"y", "sin(x)", "tanh(C*y)", "exp(-y**2/C**2)*tanh(C*y)"}},
    "bump": {"x": {"y"}, "y": {"x", "y", "exp(-x**2/C**2)*sin(3*y)"}},
}


def series_of(name: str, rows: int, seed: int) -> hs.Series:
    """Simulated data of one of the `SYSTEMS`."""
    system, runs = SYSTEMS[name], list[np.ndarray]()
    if name != "predator":
        return replace(system, n=rows, seed=seed).sample()
    for attempt in count(1000 * seed):
        with suppress(hs.ConfigError):  # it diverged
            run = replace(system, n=_RUN, seed=attempt).sample().values[0]
            runs += [run] if run.min() > -0.1 else []
        if len(runs) * _RUN >= rows:
            break
    return hs.Series(runs, dt=system.dt)


def trial(name: str, rows: int, seed: int) -> dict[str, object]:
    """One row of the table."""
    series, began = series_of(name, rows, seed), time.process_time()
    fit = hs.fit(series)
    seconds = time.process_time() - began
    forms = {state: {re.sub(r"\b[Kks]\d?\b", "C", t) for t in own.term} for state, own in fit.terms.groupby("state")}
    return {
        "System": name,
        "Seed": seed,
        "True form": "yes" if forms == TRUE_FORMS[name] else "no",
        "CPU seconds": f"{seconds:.0f}",
        "Drift": "; ".join(f"`{row}`" for row in drift_as_text(fit.result.model)),
    }


def main() -> None:
    """Run the trials that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(SYSTEMS))
    parser.add_argument("--rows", type=int, default=30_000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    given = parser.parse_args()
    seeds = range(given.first_seed, given.first_seed + given.seeds)
    print_table(in_parallel(trial, [(name, given.rows, seed) for name in given.names for seed in seeds], given.workers))


if __name__ == "__main__":
    main()
