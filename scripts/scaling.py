"""How time and memory grow with the work, and how long the command takes.

python -m scripts.scaling [commands] [growth] [features] [states]
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import hybridsde as hs
from hybridsde.datasets.system import System
from scripts.contenders import DT, ours
from scripts.recovery import LORENZ
from scripts.trials import print_table
from tests import observed_cases, wide

START = np.array([1.0, 1.0, 28.0])
REPEATS = 3
RELAXATION = System({"x": "3 - x"}, noise=0.5, start=3, dt=0.05, substeps=4)
SATURATION = System({"x": "-3*tanh(2*x)"}, noise=2, dt=0.05, substeps=4)
FEATURES = ["Poisson counts", "Student's errors", "Runs that differ", "The wide library", "The residual"]
FEATURES += ["Events", "A sensor's ceiling", "An unknown function", "The latent model"]


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    """The median, after a first call."""
    stamps = [(work(), clock())[1] for _ in range(REPEATS + 1)]
    return float(np.median(np.diff(stamps)))


def peak(work: Callable[[], object]) -> str:
    tracemalloc.start()
    work()
    size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{size / 1e6:.3g}"


def growth(folder: Path) -> Iterator[dict[str, object]]:
    np.save(folder / "long.npy", replace(LORENZ, n=10_000_000, substeps=2).sample().values[0])
    mapped = np.load(folder / "long.npy", mmap_mode="r")

    def fit(rows: int) -> Callable[[], object]:
        return lambda: hs.fit(hs.Series(mapped[:rows], dt=DT))

    pairs: dict[str, list[Callable[[], object]]] = {
        "Closed-form fit of a mapped array, from 10⁶ rows": [fit(rows) for rows in (10**6, 10**7)],
        "Simulation of 1,000 paths, from 1,000 steps": [partial(ours.simulate(1000, n), START) for n in (1000, 10_000)],
        "Simulation of 1,000 steps, from 1,000 paths": [partial(ours.simulate(n, 1000), START) for n in (1000, 10_000)],
        "Training pass, from 4 × 20 × 50, in steps": [partial(ours.train(4, 20, n), START) for n in (50, 500)],
        "Training pass, from 4 × 20 × 50, in windows": [partial(ours.train(4, n, 50), START) for n in (20, 200)],
    }
    for name, (small, large) in pairs.items():
        before, after = seconds(small), seconds(large)
        yield {
            "Ten times the work": name,
            "CPU seconds": f"{before:.3g} to {after:.3g}",
            "Ratio": f"{after / before:.1f}",
            "Peak MB allocated": f"{peak(small)} to {peak(large)}" if "mapped" in name else "",
        }


def commands(folder: Path) -> Iterator[dict[str, object]]:
    np.savetxt(folder / "run.csv", LORENZ.sample().values[0], delimiter=",")
    for arguments in (["--help"], ["fit", "run.csv", "data.dt=0.01"]):
        command = [sys.executable, "-m", "hybridsde", *arguments]
        work = partial(subprocess.run, command, cwd=folder, check=True, capture_output=True)
        yield {"Command": f"`hybridsde {' '.join(arguments)}`", "Seconds": f"{seconds(work, time.perf_counter):.1f}"}


def feature_fit(name: str, size: int) -> Callable[[], object]:
    """A fit that takes the named path, on `size` rows."""
    rng, options = np.random.default_rng(0), dict[str, Any]()
    values = replace(RELAXATION, n=size).sample().values[0]
    relaxing = {"model": "physics", "physics": hs.Physics({"x": "k*(m - x)"}, {"k": (1, 1), "m": (3, 1)})}
    match name:
        case "Poisson counts":
            counts = hs.Series(rng.poisson(np.exp(values)), dt=RELAXATION.dt, names=["n"])
            return partial(hs.fit, counts, observe={"n": "exp(x)"}, error="poisson", **relaxing)
        case "Student's errors":
            values, options = values + 0.1 * rng.standard_t(3, values.shape), relaxing | {"error": "student"}
        case "Runs that differ":
            runs = np.split(values + 0.1 * rng.normal(size=values.shape), size // 100)
            shifted = [run + rng.normal() for run in runs]
            return partial(hs.fit, hs.Series(shifted, dt=RELAXATION.dt), vary=["m"], **relaxing)
        case "Events":
            return observed_cases.harvested(0, size, 0.2).fit
        case "A sensor's ceiling":
            return observed_cases.saturated(0, size).fit
        case "The latent model":
            return partial(hs.fit, wide.oscillator(1, size)[0], model="latent", trainer={"max_steps": 50})
        case "An unknown function":
            values = replace(SATURATION, n=size).sample().values[0] + 0.1 * rng.normal(size=values.shape)
            options = {"model": "physics", "physics": hs.Physics({"x": "f(x)"}, functions={"f": None})}
        case "The wide library":
            values, options = replace(SATURATION, n=size).sample().values[0], {"library": "wide"}
        case "The residual":
            values = replace(SATURATION, n=size).sample().values[0]
            options = {"model": "hybrid", "degree": 1, "trainer": {"max_steps": 50}}
    return partial(hs.fit, hs.Series(values, dt=RELAXATION.dt), **options)


def features(_: Path) -> Iterator[dict[str, object]]:
    """Each fit once, after the small one has compiled what it needs. The peaks leave out what torch allocates."""
    for name in FEATURES:
        small, large = (feature_fit(name, size) for size in (1000, 10_000))
        before, after = np.diff([(work(), time.process_time())[1] for work in (small, small, large)])
        yield {
            "From 1,000 to 10,000 rows": name,
            "CPU seconds": f"{before:.2g} to {after:.2g}",
            "Ratio": f"{after / before:.1f}",
            "Peak MB allocated": f"{peak(small)} to {peak(large)}",
        }


def states(_: Path) -> Iterator[dict[str, object]]:
    """A ring of linear states. The peak is that of the process, so this table comes first."""
    for d in (20, 200):
        ring = {f"x{i}": f"0.5*x{(i + 1) % d} - x{i}" for i in range(d)}
        series = System(ring, n=5000, dt=0.05, substeps=2).sample()
        began = time.process_time()
        fit = hs.fit(series, degree=1)
        yield {
            "States, by 5,000 rows": d,
            "CPU seconds": f"{time.process_time() - began:.1f}",
            "Peak MB": f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f}",
            "Terms found": f"{len(fit.terms)} of {2 * d}",
        }


def main() -> None:
    tables = {table.__name__: table for table in (states, commands, growth, features)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", default=list(tables))
    os.environ["TQDM_DISABLE"] = "1"
    warnings.simplefilter("ignore", hs.FitWarning)
    with tempfile.TemporaryDirectory() as folder:
        for name in parser.parse_args().tables:
            print_table(tables[name](Path(folder)))


if __name__ == "__main__":
    main()
