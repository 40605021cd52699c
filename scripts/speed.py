"""The time of the defaults on real sizes and from the first run, beside that of another version.

python -m scripts.speed [--other-python PYTHON] [--drone drone.npz] [first] [demo] [vary] [drone] [vectors] [interrupt]

PYTHON has the other version installed. Each piece of work runs in a process of its own, on one core, and is stopped
after `--limit` CPU seconds. `vectors` sets this version beside a copy of it whose vectors have one lane, which makes
them plain loops. `interrupt` sends Ctrl-C at random moments, and times the exit.
"""

import argparse
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from scripts.recovery import LORENZ
from scripts.trials import print_table

Rows = Iterator[dict[str, object]]
ROOT = Path(__file__).parents[1]
WORK = ["-P", str(ROOT / "scripts/contenders/defaults.py")]
ONE_CORE = dict.fromkeys(["OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "TQDM_DISABLE"], "1")
INSTALLED = {"PYTHONDONTWRITEBYTECODE": ""}  # as after pip, which compiles the modules


@dataclass(frozen=True)
class Bench:
    pythons: dict[str, str]
    folder: Path
    flights: str
    limit: int

    def _start(self, python: str, arguments: list[str], **environment: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [python, *arguments],
            cwd=self.folder,
            env=os.environ | ONE_CORE | INSTALLED | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            preexec_fn=partial(resource.setrlimit, resource.RLIMIT_CPU, (self.limit, self.limit)),
        )

    def _timed(self, python: str, *work: str, **environment: str) -> str:
        process = self._start(python, [*WORK, *work], **environment)
        lines = process.communicate()[0].splitlines()
        if process.returncode:
            return f"unfinished after {self.limit} s" if process.returncode < 0 else "failed"
        return "{seconds:.3g} s, {MB:,.0f} MB".format(**json.loads(lines[-1]))

    def _side_by_side(self, name: str, *work: str) -> dict[str, object]:
        return {"Work": name} | {label: self._timed(python, *work) for label, python in self.pythons.items()}

    def _rough_rows(self, rows: int) -> str:
        values = replace(LORENZ, n=rows, dt=0.05).sample().values[0]
        np.save(file := self.folder / f"rough{rows}.npy", np.random.default_rng(0).normal(values, 0.5))
        return str(file)

    def first(self) -> Rows:
        file, row = self._rough_rows(2000), dict[str, object](Work="The first rough fit of 2,000 rows")
        for label, python in self.pythons.items():
            row[label] = self._timed(python, "rough", file, NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=self.folder))
        yield row

    def demo(self) -> Rows:
        row = dict[str, object](Work="`hybridsde demo`, warm")
        for label, python in self.pythons.items():
            stamps = []
            for _ in range(4):
                self._start(
                    python, ["-m", "hybridsde", "demo", f"out={tempfile.mkdtemp(dir=self.folder)}"]
                ).communicate()
                stamps.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]))
            row[label] = f"{np.median(np.diff(stamps)):.1f} s"
        yield row

    def vary(self) -> Rows:
        yield self._side_by_side("`vary` over 200 runs", "vary", "200")
        yield self._side_by_side("`vary` over 5,000 runs", "vary", "5000")
        yield self._side_by_side("A posterior with `vary` over 12 runs: 100 draws after 200", "posterior")

    def drone(self) -> Rows:
        yield self._side_by_side("The default fit of the drone, with its physics", "drone", self.flights)

    def vectors(self) -> Rows:
        plain = self.folder / "plain"
        shutil.copytree(ROOT / "hybridsde", plain / "hybridsde", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copytree(ROOT / "conf", plain / "hybridsde/conf")
        source = plain / "hybridsde/solvers/compiled/simd.py"
        source.write_text(re.sub(r"WIDTH, STRIP = .*", "WIDTH, STRIP = 1, 1", source.read_text()))
        for rows in (2000, 20_000):
            timed = partial(self._timed, sys.executable, "warm_rough", self._rough_rows(rows))
            yield {
                "Work": f"Rough Lorenz, {rows:,} rows",
                "Vectors": timed(),
                "Plain loops": timed(PYTHONPATH=str(plain)),
            }

    def interrupt(self) -> Rows:
        rng, rough = np.random.default_rng(0), ["rough", self._rough_rows(200_000)]
        for work in (rough, ["vary", "5000"], ["drone", self.flights]):
            waits = []
            for moment in rng.uniform(0.5, 8, 3):
                process = self._start(sys.executable, [*WORK, *work])
                assert process.stdout and process.stdout.readline() == "ready\n"
                time.sleep(moment)
                process.send_signal(signal.SIGINT)
                sent = time.perf_counter()
                process.communicate()
                waits.append(time.perf_counter() - sent)
            yield {"Work": work[0], "Longest wait for Ctrl-C": f"{max(waits):.1f} s"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", default=["first", "demo", "vary", "drone", "vectors", "interrupt"])
    parser.add_argument("--other-python")
    parser.add_argument("--drone", type=Path, default=ROOT.parent / "shared/data/drone.npz")
    parser.add_argument("--limit", type=int, default=240)
    given = parser.parse_args()
    pythons = {"This version": sys.executable} | ({"The other": given.other_python} if given.other_python else {})
    with tempfile.TemporaryDirectory() as folder:
        for table in given.tables:
            print_table(getattr(Bench(pythons, Path(folder), str(given.drone.resolve()), given.limit), table)())


if __name__ == "__main__":
    main()
