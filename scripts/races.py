"""Start two different fits into one folder at nearly the same time, and see what is left.

python -m scripts.races [--races 20] [--seed 0]

One must finish and the other be refused, and the folder must equal that of the winner run alone.
"""

import argparse
import contextlib
import io
import multiprocessing
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from hybridsde.cli.main import main as command
from scripts.trials import print_table

FITS = [["fit", "data=ornstein_uhlenbeck", "data.n=2000", f"data.parameters.rate={rate}"] for rate in (2, 5)]
COMPARED = ["model.json", "weights.safetensors", "terms.csv", "metrics.json", "config.yaml", "report.html"]
REFUSALS = {"Another run is writing": "the lock", "holds the results of other data": "the winner's results"}


def fit(which: int, folder: Path, log: Path, delay: float = 0) -> int:
    time.sleep(delay)
    with log.open("w") as errors, contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors):
        return command([*FITS[which], f"out={folder}"])


def contents(folder: Path) -> list[bytes]:
    return [(folder / name).read_bytes() for name in COMPARED]


def race(folder: Path, delays: np.ndarray, alone: list[list[bytes]]) -> str:
    logs = [folder.with_suffix(f".{which}.log") for which in range(2)]
    processes = [
        multiprocessing.get_context("fork").Process(target=lambda i=i: sys.exit(fit(i, folder, logs[i], delays[i])))
        for i in range(2)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    codes = [process.exitcode for process in processes]
    if codes not in ([0, 2], [2, 0]) or contents(folder) != alone[codes.index(0)]:
        return "FAILED"
    said = logs[codes.index(2)].read_text()
    return next((f"one whole result; refused for {why}" for words, why in REFUSALS.items() if words in said), "FAILED")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--races", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    generator = np.random.default_rng(arguments.seed)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for which in range(2):
            start = time.perf_counter()
            fit(which, root / f"alone {which}", root / "log")
        duration, alone = time.perf_counter() - start, [contents(root / f"alone {which}") for which in range(2)]
        # Half of the races start together, and half at any moment of the other fit.
        delays = [generator.uniform(0, 1.5 * duration * (k % 2), 2) for k in range(arguments.races)]
        outcomes = Counter(race(root / str(k), delay, alone) for k, delay in enumerate(delays))
    print_table({"Outcome": outcome, "Times": times} for outcome, times in outcomes.items())


if __name__ == "__main__":
    main()
