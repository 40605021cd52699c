"""How time and memory grow with the work, and how long the command takes.

python -m scripts.scaling
"""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import hybridsde as hs
from scripts.contenders import DT, ours
from scripts.recovery import LORENZ
from scripts.trials import print_table

START = np.array([1.0, 1.0, 28.0])
REPEATS = 3


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    """The median, after a first call."""
    stamps = [(work(), clock())[1] for _ in range(REPEATS + 1)]
    return float(np.median(np.diff(stamps)))


def peak(work: Callable[[], object]) -> str:
    tracemalloc.start()
    work()
    size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{size / 1e6:.0f}"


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


if __name__ == "__main__":
    os.environ["TQDM_DISABLE"] = "1"
    with tempfile.TemporaryDirectory() as name:
        print_table(commands(Path(name)))
        print_table(growth(Path(name)))
