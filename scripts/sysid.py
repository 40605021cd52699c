"""Free runs on the benchmarks of nonlinearbenchmark.org.

python -m scripts.sysid FOLDER [NAME ...] [--seeds 3] [--training] [key=value ...]

FOLDER holds silverbox.npz, emps.npz, wiener_hammerstein.npz and cascaded_tanks.csv. Each NAME is a config in
conf/experiment, less its prefix sysid_. A model is fitted to the training record. On a test record it gets the whole
input and the first outputs, and the score is the RMSE of its mean forecast of the rest. --training scores the training
record in that way instead, which is how options are to be chosen.
"""

import argparse
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import hybridsde as hs
from hybridsde.arrays import Array
from hybridsde.cli.arguments import rewrite
from hybridsde.cli.config import configs
from scripts.trials import print_table


class Benchmark(NamedTuple):
    """Its file, how many outputs a free run is given, and the unit of its score with the factor to it."""

    file: str
    given: int
    unit: str
    factor: float


BENCHMARKS = {
    "silverbox": Benchmark("silverbox.npz", 50, "mV", 1e3),
    "emps": Benchmark("emps.npz", 20, "mm", 1e3),
    "tanks": Benchmark("cascaded_tanks.csv", 50, "V", 1),
    "tanks_physics": Benchmark("cascaded_tanks.csv", 50, "V", 1),
    "wiener_hammerstein": Benchmark("wiener_hammerstein.npz", 50, "mV", 1e3),
}


def records(path: Path) -> dict[str, hs.Series]:
    """The training record, and each test record."""

    def series(u: Array, y: Array, dt: float) -> hs.Series:
        return hs.Series(y, dt=dt, names=["y"], inputs={"u": u})

    if path.suffix == ".csv":
        columns = hs.read(path, dt=4, states=["uEst", "yEst", "uVal", "yVal"]).values[0].T
        return {"train": series(columns[0], columns[1], 4), "test": series(columns[2], columns[3], 4)}
    arrays = np.load(path)
    parts = [name.removeprefix("y_") for name in arrays if name.startswith("y_")]
    return {part: series(arrays[f"u_{part}"], arrays[f"y_{part}"], float(arrays["dt"])) for part in parts}


def free_run(fit: hs.Fit, record: hs.Series, given: int, seed: int) -> tuple[float, float]:
    """The RMSE of the mean forecast, and the share of the record inside the 90% band."""
    t, y, u = record.t[0], record.values[0][:, 0], record.inputs["u"][0]
    history = hs.Series(y[:given], t=t[:given], names=["y"], inputs={"u": u[:given]})
    forecast = fit.forecast(history, t[given:], inputs={"u": u[given:]}, paths=400, seed=seed)
    low, high = forecast.quantile([0.05, 0.95])[:, :, 0]
    inside = (low <= y[given:]) & (y[given:] <= high)
    return float(np.sqrt(np.mean((forecast.mean[:, 0] - y[given:]) ** 2))), float(inside.mean())


def rows_of(name: str, folder: Path, seeds: int, on_training: bool, overrides: list[str]) -> list[dict[str, Any]]:
    """A row for each scored record, with the medians over the seeds."""
    benchmark, (options,) = (
        BENCHMARKS[name],
        configs("fit", rewrite([f"experiment=sysid_{name}", *overrides]).overrides),
    )
    data = records(folder / benchmark.file)
    scored = {part: record for part, record in data.items() if (part == "train") == on_training}
    costs, scores = [], []
    for seed in range(seeds):
        start = time.process_time()
        fit = hs.fit(data["train"], **options | {"seed": seed})
        costs.append((time.process_time() - start, len(fit.terms)))
        scores.append([free_run(fit, record, benchmark.given, seed) for record in scored.values()])
        print(
            f"{name}, seed {seed}: {[f'{benchmark.factor * rmse:.3g}' for rmse, _ in scores[-1]]}\n{fit}\n", flush=True
        )
    seconds, terms = np.median(costs, axis=0)
    return [
        {
            "Data": f"{name}, {part}",
            "RMSE": f"{benchmark.factor * rmse:.3g} {benchmark.unit}",
            "In the 90% band": f"{coverage:.0%}",
            "Terms": f"{terms:g}",
            "CPU seconds": f"{seconds:.0f}",
        }
        for part, (rmse, coverage) in zip(scored, np.median(scores, axis=0), strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*", metavar="NAME or key=value")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--training", action="store_true")
    given = parser.parse_intermixed_args()
    overrides = [word for word in given.words if "=" in word]
    names = [word for word in given.words if "=" not in word] or list(BENCHMARKS)
    if unknown := set(names) - BENCHMARKS.keys():
        parser.error(f"unknown benchmark {unknown.pop()!r}; choose from {', '.join(BENCHMARKS)}")
    with warnings.catch_warnings(action="default", category=hs.FitWarning):
        print_table(
            [row for name in names for row in rows_of(name, given.folder, given.seeds, given.training, overrides)]
        )


if __name__ == "__main__":
    main()
