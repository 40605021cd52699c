"""Time, peak memory and accuracy, against PySINDy, StochasticForceInference, torchsde and diffrax.

python -m venv peers && peers/bin/pip install pysindy==2.1.0 StochasticForceInference==2.0.4 diffrax
python -m scripts.benchmark --peer-python peers/bin/python [train] [fit] [rough] [simulate] [large]

Each contender runs in a process of its own, on one core and on the same arrays. Times are CPU seconds.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import sympy

from hybridsde.datasets.system import System
from scripts.recovery import CASES, LORENZ
from scripts.trials import print_table, true_drift

Rows = Iterator[dict[str, object]]
START = np.array([[1.0, 1.0, 28.0]])
LORENZ_96 = System("lorenz96", {"forcing": 8}, start=8, size=20, n=100_000, burn_in=5, substeps=8)


@dataclass(frozen=True)
class Bench:
    peer_python: str
    seeds: int

    def compare(
        self,
        task: str,
        data: np.ndarray,
        contenders: dict[str, tuple[str, dict[str, Any]]],
        judge: Callable[[list], str],
    ) -> Rows:
        """`data` has an array for each call. The first contender is the one that the others are set against."""
        ours = None
        with tempfile.TemporaryDirectory() as folder:
            np.save(file := Path(folder) / "data.npy", data)
            for label, (name, settings) in contenders.items():
                python = self.peer_python if name.startswith("peers") else sys.executable
                command = [python, "-m", "scripts.contenders", name, str(file), json.dumps(settings)]
                found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
                warm = float(np.median(found["seconds"][1:]))
                ours = ours or warm
                yield {
                    "Work": task if ours == warm else "",
                    "By": label,
                    "First call, s": f"{found['seconds'][0]:.3g}",
                    "Warm, s": f"{warm:.3g}",
                    "Warm, against ours": f"{warm / ours:.1f}",
                    "Peak MB": f"{found['MB']:,.0f}",
                    "Result": judge(found["results"]),
                }

    def train(self) -> Rows:
        for draws, windows, steps in [(1, 2, 50), (4, 20, 50), (8, 128, 100)]:
            size = {"draws": draws, "windows": windows, "steps": steps, "repeats": 8 if windows > 100 else 30}
            contenders = {
                "hybridsde": ("ours.train", size),
                "its torch loop": ("ours.train", size | {"fuses": False}),
                "torchsde": ("ours.torchsde_train", size),
                "diffrax": ("peers.diffrax_train", size),
            }
            yield from self.compare(
                f"{draws} × {windows} × {steps}", START, contenders, lambda losses: f"loss {losses[0]:.0f}"
            )

    def simulate(self) -> Rows:
        size = {"paths": 1000, "steps": 10_000, "repeats": 4}
        names = {
            "hybridsde": "ours.simulate",
            "torchsde": "ours.torchsde_simulate",
            "diffrax": "peers.diffrax_simulate",
        }
        contenders = {label: (name, size) for label, name in names.items()}
        return self.compare("1,000 paths × 10,000 steps", START, contenders, lambda means: f"mean z {means[0]:.1f}")

    def fit(self) -> Rows:
        system, keys = replace(LORENZ, n=1_000_000, substeps=8), {"dt": 0.01, "degree": 3, "repeats": 4}
        contenders = {
            "hybridsde": ("ours.fit", keys),
            "PySINDy STLSQ": ("peers.stlsq", keys),
        }
        return self.compare("Lorenz, 10⁶ rows", np.array(system.sample().values), contenders, exactness(system))

    def rough(self) -> Rows:
        """The rough recovery cases that the peers can take: no gaps, every state measured, and some noise."""
        for case in CASES:
            if (
                case.name.startswith("Rough")
                and case.system.noise not in (0, 0.001)
                and "NaN" not in case.name
                and not case.options
            ):
                rng = np.random.default_rng(0)
                keys: dict[str, Any] = {"dt": case.system.dt, "degree": 3}
                data = np.array(
                    [
                        case.measure(replace(case.system, seed=seed).sample(), rng).values[0]
                        for seed in range(self.seeds)
                    ]
                )
                parametric = {} if case.sd else {"eiv": False, "n_substeps": 2, "max_outer": 20}
                contenders = {
                    "hybridsde": ("ours.fit", keys),
                    "SFI parametric": ("peers.sfi", keys | {"states": data.shape[2], "parametric": parametric}),
                    "PySINDy weak": ("peers.weak_sindy", keys),
                }
                yield from self.compare(case.name.removeprefix("Rough: "), data, contenders, exactness(case.system))

    def large(self) -> Rows:
        data = np.array([replace(LORENZ_96, seed=seed).sample().values[0] for seed in range(5)])
        keys = {"dt": 0.01, "degree": 2}
        contenders = {"hybridsde": ("ours.fit", keys), "PySINDy STLSQ": ("peers.stlsq", keys)}
        return self.compare("Lorenz-96, 20 states, 10⁵ rows", data, contenders, exactness(LORENZ_96))


def exactness(system: System) -> Callable[[list], str]:
    drift = true_drift(system)
    states = sympy.symbols(list(drift))
    true = {(state, *powers) for state, row in enumerate(drift.values()) for powers in sympy.Poly(row, states).monoms()}

    def judge(results: list) -> str:
        wrong = [len(true ^ {(state, *powers) for state, powers in terms}) for terms in results]
        return f"exact {wrong.count(0)}/{len(wrong)}" + f", {np.mean(wrong):.1f} terms wrong" * any(wrong)

    return judge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", default=["train", "fit", "rough", "simulate", "large"])
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--seeds", type=int, default=3, help="of each rough case")
    arguments = parser.parse_args()
    for table in arguments.tables:
        print_table(getattr(Bench(arguments.peer_python, arguments.seeds), table)())


if __name__ == "__main__":
    main()
