"""The walking benchmark: the four variants of Haußmann et al. (2021), our configuration, and the zero forecast.

python -m scripts.mocap [--data FOLDER | mocap35.mat] [--part test] [--seeds 5] [--out runs/mocap] [TEXT ...]

Each model sees 3 frames of a walk and forecasts the other 297. Without --data the walks are downloaded.
With TEXT, only the rows whose names contain it are run. With --part train, the rows with two training walks are
scored on the other fourteen.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import hybridsde as hs
from hybridsde.analysis.metrics import Trial, forecast_metrics
from hybridsde.analysis.plots import forecast_figure
from hybridsde.cli.arguments import rewrite
from hybridsde.cli.config import configs
from hybridsde.datasets.mocap.acclaim import read_amc, read_asf
from hybridsde.datasets.mocap.animation import animate
from hybridsde.datasets.mocap.walks import CHANNELS, FILES, located, restored, walks
from scripts.trials import in_parallel, mean_and_error, print_table

SEEN = 3
MOVING = [name for name in CHANNELS if "clavicle" not in name]
DRAWN = ["rfemur_rx", "rtibia_rx", "rfoot_rx", "lhumerus_rx"]


class Row(NamedTuple):
    """`few` leaves only two of the training walks, others for each seed, beside the validation walks."""

    name: str
    overrides: str
    published: float | None = None
    few: bool = False

    @property
    def transfers(self) -> bool:
        return any(word in self.overrides for word in ("_hybrid", "_transfer"))


class Result(NamedTuple):
    scores: dict[str, float]
    seconds: float
    trials: list[Trial]


FEW = "trainer.max_steps=200 training.held_out=0.6"
ROWS = [
    Row("Ours", "experiment=mocap"),
    Row("Defaults", "data=mocap model=latent"),
    Row("With transfer", "experiment=mocap_transfer"),
    Row("Two walks", f"experiment=mocap {FEW}", few=True),
    Row("Two walks, transfer", f"experiment=mocap_transfer {FEW}", few=True),
    Row("Without pace", "experiment=mocap_no_pace"),
    Row("E-Bayes", "experiment=mocap_e_bayes", 8.68),
    Row("E-PAC-Bayes", "experiment=mocap_e_pac_bayes", 9.17),
    Row("E-Bayes-Hybrid", "experiment=mocap_e_bayes_hybrid", 9.25),
    Row("E-PAC-Bayes-Hybrid", "experiment=mocap_e_pac_bayes_hybrid", 7.84),
]


def fitted(row: Row, seed: int, data: Path | None, out: Path) -> hs.Fit:
    (options,) = configs("fit", rewrite(row.overrides.split()).overrides)
    if "physics" in options:
        options["physics"]["run"] = out / "others"
    series = walks(data, options.pop("data")["part"])
    if row.few:
        series = with_runs(series, [*pair_for(seed), *range(-len(FILES["validation"]), 0)])
    return hs.fit(series, seed=seed, **options)


def pair_for(seed: int) -> list[int]:
    return [k % len(FILES["train"]) for k in (2 * seed, 2 * seed + 1)]


def with_runs(series: hs.Series, kept: list[int]) -> hs.Series:
    return hs.Series([series.values[k] for k in kept], t=[series.t[k] for k in kept], names=CHANNELS)


def pretrain(data: Path | None, out: Path) -> None:
    """Fit the other subjects' walks once, for all seeds."""
    if not (out / "others").exists():
        fitted(Row("Others", "experiment=mocap_others"), 0, data, out).save(out / "others")


def trial(row: Row, seed: int, data: Path | None, out: Path, part: str) -> Result:
    began = time.process_time()
    fit = fitted(row, seed, data, out)
    seconds, scored = time.process_time() - began, walks(data, part)
    if part == "train":
        scored = with_runs(scored, [k for k in range(len(scored.t)) if k not in pair_for(seed)])
    trials = [
        (fit.forecast(hs.Series(x[:SEEN], t=t[:SEEN], names=CHANNELS), t[SEEN:], seed=seed), x[SEEN:])
        for t, x in zip(scored.t, scored.values, strict=True)
    ]
    every, moving = forecast_metrics(trials), forecast_metrics(only(MOVING, trial) for trial in trials)
    found = {
        "MSE of the mean": every["mse"],
        "MSE per path": every["path_mse"] - np.mean(fit.measurement_sd**2),
        "NLL per frame": moving["nll"] * len(MOVING),
        "90% band covers, %": 100 * moving["coverage_90"],
    }
    return Result(found, seconds, trials if (row, seed) == (ROWS[0], 0) else [])


def only(names: list[str], trial: Trial) -> Trial:
    (forecast, measured), columns = trial, [CHANNELS.index(name) for name in names]
    return replace(forecast, names=tuple(names), paths=forecast.paths[..., columns]), measured[:, columns]


def table(rows: list[Row], given: argparse.Namespace) -> Iterator[dict[str, Any]]:
    jobs = [(row, seed, given.data, given.out, given.part) for row in rows for seed in range(given.seeds)]
    stream = in_parallel(trial, jobs, given.workers)
    for row in rows:
        results = list(islice(stream, given.seeds))
        cells = {name: mean_and_error([result.scores[name] for result in results]) for name in results[0].scores}
        seconds = f"{np.median([result.seconds for result in results]):.0f}"
        line = {"Model": row.name, **cells, "Published": row.published or "", "CPU seconds": seconds}
        yield line
        if row == ROWS[0]:
            draw(results[0].trials, given)
    zero = f"{np.mean(np.array(walks(given.data, given.part).values)[:, SEEN:] ** 2):.2f}"
    yield dict.fromkeys(line, "") | {"Model": "Zero forecast", "MSE of the mean": zero, "MSE per path": zero}


def draw(trials: list[Trial], given: argparse.Namespace) -> None:
    panels = [(forecast, forecast.t[::4], measured[::4]) for forecast, measured in (only(DRAWN, t) for t in trials)]
    figure = forecast_figure(panels)
    for axes, name in zip(figure.axes, FILES[given.part], strict=False):
        axes.set_title(name.removesuffix(".amc"))
    figure.savefig(given.out / "walking.png", dpi=75)
    if has_raw_files(given.data):
        original = read_amc(located(FILES[given.part][0], given.data))
        walk = walks(given.data, given.part).values[0]
        predicted = np.vstack([walk[:SEEN], trials[0][0].mean])
        motions = {"Measured": restored(walk, original), "Mean forecast": restored(predicted, original)}
        animate(read_asf(located("35.asf", given.data)), motions, given.out / "walking.gif")


def has_raw_files(data: Path | None) -> bool:
    return data is None or data.is_dir()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", nargs="*", default=[""])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--part", choices=["test", "validation", "train"], default="test")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, default=Path("runs/mocap"))
    given = parser.parse_args()
    rows = [row for row in ROWS if any(text in row.name for text in given.text)]
    if given.part == "train":
        rows = [row for row in rows if row.few]
    if not has_raw_files(given.data):
        print("The animation and the rows with transfer need the raw files, and are left out.")
        rows = [row for row in rows if not row.transfers]
    if not rows:
        parser.error("no row is left to run")
    given.out.mkdir(parents=True, exist_ok=True)
    try:
        walks(given.data)  # any download happens once, before the workers start
        if any(row.transfers for row in rows):
            walks(given.data, "others")
            list(in_parallel(pretrain, [(given.data, given.out)], given.workers))
        print_table(table(rows, given))
    except (hs.DataError, hs.ConfigError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
