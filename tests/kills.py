"""Killing a process at a random moment. `scripts/kills.py` does so more often, and to training too."""

import itertools
import multiprocessing
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

import hybridsde as hs


def run_for(seconds: float | None, work: Callable[[], None]) -> int | None:
    """The exit code of `work`, which gets SIGKILL after `seconds`."""
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    return process.exitcode


def killed_saves(folder: Path, kills: int, generator: np.random.Generator) -> Counter[str]:
    fits = [hs.fit(hs.Series(generator.normal(size=200).cumsum(), dt=1), degree=1, select="none") for _ in range(2)]

    def save_for_ever() -> None:
        for fit in itertools.cycle(fits):
            fit.save(folder, overwrite=True)

    fits[0].save(folder)
    outcomes: Counter[str] = Counter()
    for _ in range(kills):
        run_for(generator.uniform(0.02, 0.1), save_for_ever)
        outcomes["loaded one of the two models" if str(hs.load(folder)) in map(str, fits) else "FAILED"] += 1
    return outcomes
