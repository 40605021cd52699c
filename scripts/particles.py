"""The particle likelihood on real data, the coverage of its intervals, and its speed and its growth.

python -m scripts.particles [real] [auto] [outbreaks] [volatility] [peer] [growth]
    [--sets 50] [--data FOLDER] [--peer-python PATH]
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
import time
import tracemalloc
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from scipy import optimize, stats

import hybridsde as hs
from hybridsde.api.plan import with_particles
from hybridsde.api.resolution import resolve_options
from hybridsde.data.run import runs_of
from hybridsde.inference.likelihoods.particle import ParticleLikelihood
from hybridsde.inference.moves import particles as moves
from hybridsde.solvers.particle_filter import particle_filter, smoothed_moments
from scripts.trials import print_table
from tests.particle_cases import (
    OUTBREAK,
    VOLATILITY,
    blurred_well,
    exact_changes,
    grid_filter,
    kalman_fit,
    model_of,
    near_zero,
    outbreak,
    small_counts,
    volatile,
)

PEER = """
import json, sys, time
import numpy as np, particles
from particles import state_space_models as ssm

returns, keep, found = np.array(json.load(sys.stdin)), np.exp(-0.026), []
model = ssm.StochVol(mu=2 * np.log(0.631), rho=keep, sigma=0.174 * np.sqrt((1 - keep**2) / 0.052))
np.random.seed(0)
for kind, count, qmc in ((ssm.Bootstrap, 1000, False), (ssm.GuidedPF, 1000, False), (ssm.Bootstrap, 256, True)):
    particles.SMC(fk=kind(ssm=model, data=returns[:5]), N=count, qmc=qmc).run()
    began, each = time.process_time(), []
    for _ in range(20):
        (smc := particles.SMC(fk=kind(ssm=model, data=returns), N=count, qmc=qmc)).run()
        each.append(smc.logLt)
    name = f"particles, {kind.__name__}" + " with SQMC" * qmc
    found.append([name, count, np.mean(each), np.std(each, ddof=1), (time.process_time() - began) / 20])
print(json.dumps(found))
"""


def pound_dollar(data: Path) -> hs.Series:
    """Sum the returns, less their mean."""
    returns = pd.read_csv(data / "pound_dollar.csv").pdx.to_numpy()
    return hs.Series(np.append(0, np.cumsum(returns - returns.mean())), dt=1, names=["x"])


def timed(series: hs.Series, **options: Any) -> dict[str, float]:
    """Fit and print, and return the values by name."""
    began, fit = time.process_time(), hs.fit(series, **options)
    print(fit, f"{time.process_time() - began:.0f} CPU s; findings: {[each.code for each in fit.diagnose()]}", sep="\n")
    return dict(fit.parameters.value)


def tits_by_grid(counts: np.ndarray, r: float, capacity: float, s: float, first: float) -> float:
    """Compute ln L of the logistic model by a grid filter in ln N."""
    logs = np.log(first) + 0.012 * np.arange(-90, 130)
    drift, densities = r * (1 - np.exp(logs) / capacity) - s**2 / 2, stats.poisson.pmf(counts, np.exp(logs))
    return float(grid_filter(logs, drift, s + 0 * logs, 1, densities, np.eye(len(logs))[90])[0])


def measles_by_people(cases: np.ndarray, found: dict[str, float], dispersion: float, steps: int, seed: int) -> float:
    """Estimate ln L by a bootstrap filter of whole people, with so many binomial `steps` a week."""
    rng, count, total = np.random.default_rng(seed), 10_000, 0.0
    susceptible, infectious = np.full(count, round(38_000 * found["eta"])), np.ones(count, dtype=int)
    for reported in cases:
        recovered = np.zeros(count)
        for _ in range(steps):
            infected = rng.binomial(susceptible, -np.expm1(-found["beta"] * infectious / 38_000 / steps))
            leaving = rng.binomial(infectious, -np.expm1(-2 / steps))
            susceptible, infectious, recovered = (
                susceptible - infected,
                infectious + infected - leaving,
                recovered + leaving,
            )
        weights = stats.nbinom.pmf(reported, 1 / dispersion, 1 / (1 + dispersion * found["rho"] * recovered))
        total, kept = total + np.log(weights.mean()), rng.choice(count, count, p=weights / weights.sum())
        susceptible, infectious = susceptible[kept], infectious[kept]
    return total


def real(data: Path) -> None:
    """Fit the three data sets, and score two of the fits by filters that share no code with ours."""
    timed(pound_dollar(data), **VOLATILITY)
    series = hs.read(data / "great_tits.csv", time="year")
    physics = hs.Physics({"pop": "r*pop*(1 - pop/K)"}, dict.fromkeys(["r", "K", "first"]))
    given = {"noise": hs.Physics({"pop": "s*pop"}, {"s": None}), "error": "poisson", "initial": {"pop": "first"}}
    found = timed(series, model="physics", physics=physics, likelihood="particle", **given)
    values, counts = np.array([found[name] for name in ("r", "K", "s", "first")]), series.values[0]
    best = optimize.minimize(lambda logs: -tits_by_grid(counts, *np.exp(logs)), np.log(values), tol=1e-3)
    print(f"By a grid filter: {tits_by_grid(counts, *values):.2f}; at most {-best.fun:.2f}, at {np.exp(best.x)}")
    example = Path(__file__).parents[1] / "docs" / "examples" / "measles.py"
    began, sys.argv = time.process_time(), ["", str(data / "consett_measles.csv")]
    names = runpy.run_path(str(example))
    print(f"{time.process_time() - began:.0f} CPU s; findings: {[each.code for each in names['fit'].diagnose()]}")
    found, cases = dict(names["fit"].parameters.value), names["series"].values[0][:, 0]
    for steps, dispersion in product((7, 35), (found["dispersion[cases]"], 0.1)):
        each = [measles_by_people(cases, found, dispersion, steps, seed) for seed in range(4)]
        print(f"Whole people, {steps} steps a week, α = {dispersion:.2f}: {np.mean(each):.2f} ± {stats.sem(each):.2f}")


def coverage(make: Any, given: dict[str, Any], truth: dict[str, float], seeds: range) -> None:
    """Print how often 95% intervals cover the `truth`: the Kalman filter's, and those of the default fit."""
    options, rows, began = resolve_options(given), [], time.process_time()
    for seed in seeds:
        start = kalman_fit(make(seed), given | {"seed": seed})
        found = with_particles(start, options)
        for name, fit in [("Kalman", start)] * (given is OUTBREAK) + [("auto", found)]:
            own = [fit.model.space.names.index(each) for each in truth]
            scores = dict(
                zip(truth, (fit.model.values[own] - list(truth.values())) / fit.model.errors[own], strict=True)
            )
            rows.append(
                {"fit": name, "by particles": fit.likelihood == "particle", "warned": bool(fit.warnings)} | scores
            )
        print(seed, *(row for row in rows[-2:]), f"{time.process_time() - began:.0f} s", file=sys.stderr, flush=True)
    table = pd.DataFrame(rows)
    table[list(truth)] = table[list(truth)].abs() < 1.96
    print(table.groupby("fit").mean(), f"{(time.process_time() - began) / len(seeds):.1f} CPU s a set", sep="\n")


def auto(seeds: range) -> None:
    """Count how often `auto` moves to particles, by how far a grid filter's answer lies from the Kalman filter's."""
    rows = []
    settings: dict[Any, list[tuple[float, int]]] = {
        small_counts: [(4, 60), (20, 60), (10, 25)],
        blurred_well: [(0.25, 150), (0.7, 150), (0.4, 30)],
        near_zero: [(0.25, 120), (0.6, 120), (0.3, 30)],
    }
    for make, setting, seed in ((make, *pair) for make, own in settings.items() for pair in product(own, seeds)):
        try:
            kalman = kalman_fit(*(case := make(seed, *setting))[:2])
        except hs.FitError as error:
            print(make.__name__, setting, seed, error)
            continue
        (shifts, lead), began = exact_changes(case, kalman), time.process_time()
        if lead < -10:  # the fit has found hardly any noise, which no grid can resolve
            continue
        with mock.patch.object(moves, "fit_by_particles", return_value=replace(kalman, warnings=())) as fit:
            moves.checked_by_particles(kalman, None)
        shift, is_off = np.abs(shifts).max(), abs(lead) > np.log(kalman.count + 1) / 2
        truth = "differs" if shift > 0.5 or is_off else "borderline" if shift > 0.3 else "agrees"
        rows.append({"data": make.__name__, "truth": truth, "moved": fit.called, "CPU s": time.process_time() - began})
        print(setting, seed, shifts.round(2), f"{lead:.1f}", *rows[-1].values(), file=sys.stderr, flush=True)
    table = pd.DataFrame(rows)
    print(table.groupby(["data", "truth"]).moved.agg(["sum", "count"]))
    print("Where it stays:", table[~table.moved]["CPU s"].describe(), sep="\n")


def peer(data: Path, python: str) -> None:
    """Time one pass over the returns. The last column is the time that an error of 0.1 would take."""
    series, law = pound_dollar(data), {"x": "0.631*exp(h/2)", "h": "0.174"}
    model = model_of({"h": "-0.026*h"}, law, step=1, columns=["x"], hidden=["h"], measurement_sd=0)
    model = replace(model, extent=np.array([[0, 0], [6, 0.174 / np.sqrt(0.052)]]))
    returns = json.dumps(np.diff(series.values[0][:, 0]).tolist())
    rows = json.loads(
        subprocess.run([python, "-c", PEER], input=returns, capture_output=True, text=True, check=True).stdout
    )
    for count in (256, 1000):
        likelihood = ParticleLikelihood(model, runs_of(series, ["x"], ()), count, 0)
        likelihood.deviances(model, model.repeated(1))
        began, each = time.process_time(), [-likelihood.deviances(model, model.repeated(1))[0] / 2 for _ in range(20)]
        rows.append(["hybridsde", count, np.mean(each), np.std(each, ddof=1), (time.process_time() - began) / 20])
    table = pd.DataFrame(rows, columns=["filter", "particles", "ln L", "sd", "CPU s"])
    print(table.assign(**{"for 0.1": table["CPU s"] * (table.sd / 0.1) ** 2}).round(2).to_string(index=False))


def growth() -> Iterator[dict[str, object]]:
    """Measure one filter and its smoother, with ten times the rows and with ten times the particles."""
    law = {"x": "0.7*exp(h/2)", "h": "0.5"}
    model = model_of({"h": "-0.1*h"}, law, step=1, columns=["x"], hidden=["h"], measurement_sd=0)

    def cost(rows: int, count: int) -> np.ndarray:
        def work() -> None:
            smoothed_moments(particle_filter(model, model.repeated(1), runs, count, np.random.default_rng(0)), 1)

        runs, began = runs_of(volatile(0, rows)[0], ["x"], ()), time.process_time()
        work()
        seconds = time.process_time() - began
        tracemalloc.start()
        work()
        megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        return np.array([seconds, megabytes])

    cost(10, 8)  # compiles
    before = cost(400, 2000)
    for name, after in (("Rows, from 400", cost(4000, 2000)), ("Particles, from 2,000", cost(400, 20_000))):
        seconds, sizes = (f"{a:.3g} to {b:.3g} ({b / a:.1f} times)" for a, b in zip(before, after, strict=True))
        yield {"Ten times the": name, "CPU seconds": seconds, "Peak MB allocated": sizes}


def main() -> None:
    """Run the parts that are named."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["real", "auto", "outbreaks", "volatility", "peer", "growth"])
    parser.add_argument("--sets", type=int, default=50)
    parser.add_argument("--first", type=int, default=0, help="the first set, to go on after an interruption")
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("HYBRIDSDE_DATA", "../shared/data")))
    parser.add_argument("--peer-python", help="a Python that has the package particles")
    given = parser.parse_args()
    warnings.simplefilter("ignore", hs.FitWarning)
    if "real" in given.parts:
        real(given.data)
    if "auto" in given.parts:
        auto(range(given.first, given.sets))
    if "outbreaks" in given.parts:
        coverage(outbreak, OUTBREAK, {"beta": 1.6, "rho": 0.3}, range(given.first, given.sets))
    if "volatility" in given.parts:
        truth = {"kappa": 0.1, "beta": 0.7, "sigma": 0.5}
        coverage(lambda seed: volatile(seed, 300)[0], VOLATILITY, truth, range(given.first, given.sets))
    if "peer" in given.parts:
        peer(given.data, given.peer_python)
    if "growth" in given.parts:
        print_table(growth())


if __name__ == "__main__":
    main()
