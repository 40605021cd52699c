"""Time and peak memory of the default fit on a long Lorenz series, against PySINDy's STLSQ.

python -m scripts.benchmark [--rows 1000000] [--peer-python PYTHON]

Each contender runs in a process of its own, on the same array. PYTHON is an interpreter that has pysindy.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

DT = 0.01
REPEATS = 4


def ours() -> Callable[[np.ndarray], int]:
    from hybridsde import Series, fit

    return lambda values: len(fit(Series(values, dt=DT)).terms)


def stlsq() -> Callable[[np.ndarray], int]:
    import pysindy

    def fit(values: np.ndarray) -> int:
        model = pysindy.SINDy(pysindy.STLSQ(threshold=0.1), pysindy.PolynomialLibrary(3))
        model.fit(values[:-1], t=DT, x_dot=np.diff(values, axis=0) / DT)
        return int(np.count_nonzero(model.coefficients()))

    return fit


CONTENDERS = {"hybridsde": ours, "PySINDy STLSQ": stlsq}


def measure(name: str, data: str) -> dict[str, float]:
    """Imports are outside the timer, and inside the peak memory."""
    fit, values, seconds = CONTENDERS[name](), np.load(data), []
    for _ in range(REPEATS):
        began = time.perf_counter()
        terms = fit(values)
        seconds.append(time.perf_counter() - began)
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return {
        "first": seconds[0],
        "warm": float(np.median(seconds[1:])),
        "MB": int(peak) / 1024,
        "terms": terms,
    }


def compare(rows: int, peer_python: str) -> None:
    from hybridsde.systems.system import System

    lorenz = System("lorenz", {"sigma": 10, "rho": 28, "beta": 8 / 3}, start=[1, 1, 28], n=rows, dt=DT)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        data = str(Path(folder) / "lorenz.npy")
        np.save(data, lorenz.sample().values[0])
        for name, python in zip(CONTENDERS, [sys.executable, peer_python], strict=True):
            command = [python, __file__, "--measure", name, data]
            results[name] = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    print("| | First call, s | Warm, s | Warm, against ours | Peak MB | Terms (7 are true) |\n" + "|---" * 6 + "|")
    for name, r in results.items():
        ratio = r["warm"] / results["hybridsde"]["warm"]
        print(f"| {name} | {r['first']:.2f} | {r['warm']:.2f} | {ratio:.1f} | {r['MB']:.0f} | {r['terms']} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(*arguments.measure)))
    else:
        compare(arguments.rows, arguments.peer_python)


if __name__ == "__main__":
    main()
