"""Error families, runs that differ, exposures and outliers, on data with a known truth.

python -m scripts.observations [coverage] [experiments] [exposure] [outliers] [proportional] [--sets 100] [--workers N]

A fit that fails counts as a miss. `proportional` reads ODEBench as scripts/odebench.py does.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import numpy as np
import pandas as pd

import hybridsde as hs
from scripts import odebench
from scripts.trials import in_parallel, print_table
from tests import observed_cases as cases
from tests.cases import LORENZ_TERMS, coefficients, lorenz
from tests.observed_cases import MEASURE, doses, filmed, wandering, with_outliers

Rows = Iterator[dict[str, object]]


def covered(error: str, seed: int) -> list[bool]:
    """Whether the 95% interval of each parameter holds its true value."""
    case = doses(seed)[0] if error == "vary" else wandering("normal" if error == "auto" else error, seed)
    try:
        table = case.fit(likelihood="auto" if error == "auto" else "filter").parameters
    except hs.FitError:
        return [False] * len(case.truth)
    return [abs(table.value[name] - true) < 1.96 * table.stderr[name] for name, true in case.truth.items()]


def coverage(sets: int, workers: int | None) -> Rows:
    """For each error family, and for `vary`. Under `auto`, the fit must find out by itself that there is an error."""
    cells = [*MEASURE, "vary", "auto"]
    results = in_parallel(covered, [(error, seed) for error in cells for seed in range(sets)], workers)
    for error in cells:
        shares = np.mean(list(islice(results, sets)), axis=0)
        each = ", ".join(f"{share:.0%}" for share in shares)
        yield {"Case": error, "Covered": f"{shares.mean():.0%}", "By parameter": each}


EXPERIMENTS: dict[str, Callable[[int], cases.Case]] = {
    "doses": partial(cases.repeated_doses, subjects=2),
    "harvests": partial(cases.harvested, error=0.2),
    "limit": cases.assay,
    "ceiling": cases.saturated,
    "staircase": partial(cases.cooling, rows=200),
    "rounded": cases.coarse,
    "replicates": cases.triplicates,
    "correlated": cases.correlated,
}


def experiment_covered(name: str, seed: int) -> dict[str, bool]:
    """Whether the 95% interval of each parameter holds its true value."""
    case = EXPERIMENTS[name](seed)
    try:
        table = case.fit().parameters.reindex(case.truth)
    except hs.FitError:
        return dict.fromkeys(case.truth, False)
    return {name: abs(table.value[name] - true) < 1.96 * table.stderr[name] for name, true in case.truth.items()}


def experiments(sets: int, workers: int | None) -> Rows:
    """For events, limits, rounding, replicates and correlated effects. Ceilings and steps must be noticed."""
    for name in EXPERIMENTS:
        shares = pd.DataFrame(in_parallel(experiment_covered, [(name, seed) for seed in range(sets)], workers)).mean()
        each = ", ".join(f"{parameter} {share:.0%}" for parameter, share in shares.items())
        yield {"Case": name, "Covered": f"{shares.mean():.0%}", "By parameter": each}


def bead_errors(share: float, option: float | str, seed: int) -> tuple[float, float]:
    """The relative errors of the rate and of D."""
    fit = hs.fit(filmed(share, seed), degree=1, exposure=option)
    return -coefficients(fit)["x", "x"] / 56 - 1, fit.diffusion([0.0]).item() ** 2 - 1


def exposure(_: int, workers: int | None) -> Rows:
    """The mean errors over five films, with the exposure left out, given, and fitted."""
    cells = [(share, option) for share in (0.25, 0.5, 1) for option in (0, share, "fit")]
    results = in_parallel(bead_errors, [(*cell, seed) for cell in cells for seed in range(5)], workers)
    for share, option in cells:
        rate, diffusion = np.mean(list(islice(results, 5)), axis=0)
        yield {"True share": share, "exposure": option, "Rate": f"{rate:+.1%}", "D": f"{diffusion:+.1%}"}


def through_outliers(seed: int) -> tuple[bool, int, int, int]:
    """Whether the terms are exact; and the numbers of gross errors, of those listed, and of other values listed."""
    series, is_gross = with_outliers(lorenz(n=2000, dt=0.01, seed=seed), 0.02, seed)
    fit = hs.fit(series, error="student")
    listed = fit.outliers()
    hits = is_gross[np.searchsorted(series.t[0], listed.t), list(map(series.names.index, listed.column))]
    return set(coefficients(fit)) == set(LORENZ_TERMS), is_gross.sum(), hits.sum(), (~hits).sum()


def outliers(_: int, workers: int | None) -> Rows:
    """Lorenz with 2% gross errors, on 20 seeds."""
    totals = np.sum(list(in_parallel(through_outliers, [(seed,) for seed in range(20)], workers)), axis=0)
    yield dict(zip(["Exact of 20", "Gross errors", "Of those listed", "Others listed"], totals, strict=True))


def free_runs(number: int, error: str) -> list[bool]:
    """Whether R² > 0.9 from each start; and whether a finding advises proportional errors, or a noise law."""
    system = odebench.systems()[number]
    series = hs.Series(system.measured("suite", 0)[0], t=odebench.TIMES, names=system.names)
    try:
        fit = hs.fit(series, error=error, library="polynomial")
    except (hs.FitError, hs.DataError):
        return [False] * 4
    advice = " ".join(finding.message for finding in fit.diagnose())
    with np.errstate(all="ignore"):
        scores = [system.r_squared(odebench.as_function(fit), start) > 0.9 for start in (0, 1)]
    return [*scores, "proportional" in advice, "noise=state" in advice]


def proportional(_: int, workers: int | None) -> Rows:
    """ODEBench with errors of 5% of the value."""
    names = ["R² > 0.9, same start", "R² > 0.9, other start", "Advised proportional", "Advised noise=state"]
    for error in ("normal", "proportional"):
        results = list(in_parallel(free_runs, [(number, error) for number in odebench.systems()], workers))
        yield {"Error": error, "Systems": len(results), **dict(zip(names, np.sum(results, axis=0), strict=True))}


TABLES = {table.__name__: table for table in (coverage, experiments, exposure, outliers, proportional)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE")
    parser.add_argument("--sets", type=int, default=100)
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    for name in arguments.tables or TABLES:
        print_table(TABLES[name](arguments.sets, arguments.workers))
