"""Rough data in many states: what the default fit finds, and how long it takes.

python -m scripts.many_states [--seeds 3] [--only TEXT]
"""

import argparse
import time
import warnings
from dataclasses import dataclass, replace

import numpy as np

import hybridsde as hs
from hybridsde.datasets.system import System
from scripts.trials import likelihood_of, print_table


@dataclass(frozen=True)
class Case:
    """A system, the sd of its measurement error, the share of values that are missing, and the fit's degree."""

    system: System
    sd: float
    missing: float = 0.0
    degree: int = 2


def lorenz96(size: int, n: int) -> System:
    return System("lorenz96", {"forcing": 8}, start=8, size=size, n=n, dt=0.05, burn_in=5, substeps=20)


WELLS = {f"x{i}": f"x{i} - x{i}**3 + 0.5*(x{(i + 1) % 8} - x{i})" for i in range(8)}
CHAIN = {f"x{i}": f"-x{i} + 2*x{(i + 1) % 12} - 2*x{(i - 1) % 12}" for i in range(12)}
CASES = {
    "Lorenz-96, 20 states, 5,000 rows, sd 0.7": Case(lorenz96(20, 5000), 0.7),
    "Lorenz-96, 10 states, 5,000 rows, sd 0.7": Case(lorenz96(10, 5000), 0.7),
    "Lorenz-96, 10 states, 2,000 rows, sd 1.5, 20% missing": Case(lorenz96(10, 2000), 1.5, 0.2),
    "8 coupled double wells, 5,000 rows, sd 0.2, degree 3": Case(System(WELLS, n=5000, dt=0.05), 0.2, degree=3),
    "A linear ring of 12 states, 3,000 rows, sd 0.3": Case(System(CHAIN, n=3000, dt=0.1), 0.3),
}


def trial(name: str, seed: int) -> dict[str, object]:
    case, rng = CASES[name], np.random.default_rng(seed)
    system = replace(case.system, seed=seed)
    truth, values = system.model, system.sample().values[0]
    values = values + case.sd * rng.normal(size=values.shape)
    values[rng.random(values.shape) < case.missing] = np.nan
    started = time.process_time()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", hs.FitWarning)
        fit = hs.fit(hs.Series(values, dt=system.dt, names=truth.variables.states), degree=case.degree)
    seconds, model = time.process_time() - started, fit.result.model
    found, true = (dict(zip(each.drift.terms, each.coefficients, strict=True)) for each in (model, truth))
    errors = dict(zip(model.drift.terms, model.errors, strict=False))
    covered = [abs(found[term] - true[term]) < 1.96 * errors[term] for term in found.keys() & true.keys()]
    amplitudes, sds = model.amplitude.diagonal(), model.measurement_sd / case.sd
    return {
        "Data": name,
        "Seed": seed,
        "Likelihood": likelihood_of(fit),
        "Missed, false terms": f"{len(true.keys() - found.keys())}, {len(found.keys() - true.keys())}",
        "In 95% intervals": f"{sum(covered)}/{len(covered)}",
        "G / truth": f"{amplitudes.min():.2f} to {amplitudes.max():.2f}",
        "sd / truth": f"{sds.min():.2f} to {sds.max():.2f}",
        "Warnings": len(caught),
        "CPU s": f"{seconds:.0f}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    options = parser.parse_args()
    print_table(trial(name, seed) for name in CASES if options.only in name for seed in range(options.seeds))
