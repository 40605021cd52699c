"""Kill a training run, and a save, at random moments, and see what is left.

python -m scripts.kills [--kills 20] [--seed 0]

A killed run must finish with the same command, and reach the weights of an unbroken one. A folder that was being
saved to must hold the old model or the new. The processes are forked, so that no kill is spent on their imports.
"""

import argparse
import contextlib
import importlib
import io
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import hybridsde as hs
from hybridsde.cli.main import main as command
from scripts.trials import print_table
from tests.kills import killed_saves, run_for

TRAINING = ["fit", "data=van_der_pol", "data.n=1500", "model=neural", "network.width=8", "trainer.max_steps=300"]


def train(folder: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        sys.exit(command([*TRAINING, f"out={folder}"]))


def killed_trainings(root: Path, kills: int, generator: np.random.Generator) -> Counter[str]:
    importlib.import_module("hybridsde.training.train")
    for name in ("warming up", "unbroken"):
        start = time.perf_counter()
        run_for(None, partial(train, root / name))
    duration, expected = time.perf_counter() - start, (root / "unbroken" / "weights.safetensors").read_bytes()
    outcomes: Counter[str] = Counter()
    for kill in range(kills):
        folder = root / str(kill)
        run_for(generator.uniform(0, duration), partial(train, folder))
        left = next((name for name in ("model.json", "checkpoint.ckpt") if (folder / name).exists()), "nothing")
        if left == "model.json":
            hs.load(folder)
        finished = run_for(None, partial(train, folder)) == 0
        same = finished and (folder / "weights.safetensors").read_bytes() == expected
        outcomes[f"left {left}; {'finished with the same weights' if same else 'FAILED'}"] += 1
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    generator = np.random.default_rng(arguments.seed)
    with tempfile.TemporaryDirectory() as root:
        print_table(
            {"Killed": name, "Outcome": outcome, "Times": times}
            for name, trial in {"save": killed_saves, "training": killed_trainings}.items()
            for outcome, times in trial(Path(root) / name, arguments.kills, generator).items()
        )


if __name__ == "__main__":
    main()
