"""The walking benchmark under its three protocols, with transfer, and with the four variants of Haußmann et al. (2021).

python -m scripts.mocap [--data FOLDER | mocap35.mat] [--part test] [--seeds 5] [--out runs/mocap] [TEXT ...]

Without --data the walks are downloaded. The rows that start from one frame need gpode09.npz and gpode35.npz in FOLDER.
With TEXT, only the rows whose names contain it are run. With --part train, the rows with two training walks are
scored on the other fourteen. In every row the validation walks are the held-out runs.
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
from hybridsde.datasets.mocap.acclaim import read_amc
from hybridsde.datasets.mocap.walks import CHANNELS, FILES, RATE, located, walks
from scripts.stick_figures import animate, read_asf, restored
from scripts.trials import in_parallel, mean_and_error, print_table

DRAWN = ["rfemur_rx", "rtibia_rx", "rfoot_rx", "lhumerus_rx"]


class Row(NamedTuple):
    """A model trains on the first `frames` of each walk, and forecasts the rest of a test walk after `seen` frames.

    `file` holds the walks, unless they are the usual ones. `few` leaves two training walks, others for each seed.
    """

    name: str
    overrides: str = "experiment=mocap"
    published: float | None = None
    seen: int = 3
    frames: int = 300
    file: str | None = None
    few: bool = False

    @property
    def transfers(self) -> bool:
        return any(word in self.overrides for word in ("_hybrid", "_transfer"))


class Result(NamedTuple):
    scores: dict[str, float]
    seconds: float
    trials: list[Trial]


ROWS = [
    Row("From three frames", published=5.20),
    Row("From 100 frames", published=3.41, seen=100, frames=200),
    Row("From one frame, 09 short", published=9.11, seen=1, frames=50, file="gpode09.npz"),
    Row("From one frame, 09 long", published=8.38, seen=1, frames=100, file="gpode09.npz"),
    Row("From one frame, 35 short", published=10.11, seen=1, frames=50, file="gpode35.npz"),
    Row("From one frame, 35 long", published=11.66, seen=1, frames=250, file="gpode35.npz"),
    Row("With transfer", "experiment=mocap_transfer"),
    Row("Two walks alone", few=True),
    Row("Two walks and transfer", "experiment=mocap_transfer", few=True),
    Row("Defaults", "data=mocap model=latent"),
    Row("Without pace", "experiment=mocap_no_pace"),
    Row("E-Bayes", "experiment=mocap_e_bayes", 8.68),
    Row("E-PAC-Bayes", "experiment=mocap_e_pac_bayes", 9.17),
    Row("E-Bayes-Hybrid", "experiment=mocap_e_bayes_hybrid", 9.25),
    Row("E-PAC-Bayes-Hybrid", "experiment=mocap_e_pac_bayes_hybrid", 7.84),
]


def walks_for(row: Row, data: Path | None, part: str) -> list[np.ndarray]:
    if row.file is None:
        return walks(data, part).values
    assert data is not None
    return [np.where(np.abs(walk) < 1e-10, 0, walk) for walk in np.load(data / row.file)[part]]


def series_of(runs: list[np.ndarray]) -> hs.Series:
    return hs.Series(runs, dt=1 / RATE, names=CHANNELS)


def options_of(overrides: str) -> dict[str, Any]:
    (options,) = configs("fit", rewrite(overrides.split()).overrides)
    return {key: value for key, value in options.items() if key != "data"}


def pretrain(data: Path | None, out: Path) -> None:
    """Fit the other subjects' walks once, for all seeds."""
    if not (out / "others").exists():
        hs.fit(walks(data, "others"), **options_of("experiment=mocap_others")).save(out / "others")


def trial(row: Row, seed: int, data: Path | None, out: Path, part: str) -> Result:
    train, validation, scored = (walks_for(row, data, each) for each in ("train", "validation", part))
    if row.few:
        pair = [k % len(train) for k in (2 * seed, 2 * seed + 1)]
        scored = [walk for k, walk in enumerate(scored) if part != "train" or k not in pair]
        train = [train[k] for k in pair]
    options = options_of(f"{row.overrides} training.held_out={len(validation) / (len(train) + len(validation))}")
    if "physics" in options:
        options["physics"]["run"] = out / "others"
    began = time.process_time()
    fit = hs.fit(series_of([walk[: row.frames] for walk in (*train, *validation)]), seed=seed, **options)
    seconds = time.process_time() - began
    assert [place for place, _, _ in fit.result.info.held_out] == [len(train) + k for k in range(len(validation))]
    trials = [
        (
            fit.forecast(series_of([walk[: row.seen]]), np.arange(row.seen, len(walk)) / RATE, seed=seed),
            walk[row.seen :],
        )
        for walk in scored
    ]
    names = [name for name, spread in zip(CHANNELS, np.std(train, axis=(0, 1)), strict=True) if spread]
    every, moving = forecast_metrics(trials), forecast_metrics(only(names, trial) for trial in trials)
    found = {
        "MSE of the mean": every["mse"],
        "MSE per path": every["path_mse"] - np.mean(fit.measurement_sd**2),
        "NLL per frame": moving["nll"] * len(names),
        "90% band covers, %": 100 * moving["coverage_90"],
    }
    return Result(found, seconds, trials if (row, seed) == (ROWS[0], 0) else [])


def only(names: list[str], trial: Trial) -> Trial:
    (forecast, measured), columns = trial, [CHANNELS.index(name) for name in names]
    return replace(forecast, names=tuple(names), paths=forecast.paths[..., columns]), measured[:, columns]


def table(rows: list[Row], given: argparse.Namespace) -> Iterator[dict[str, Any]]:
    jobs = [(row, seed, given.data, given.out, given.part) for row in rows for seed in range(given.seeds)]
    stream, alone = in_parallel(trial, jobs, given.workers), list[float]()
    for row in rows:
        results = list(islice(stream, given.seeds))
        cells = {name: mean_and_error([result.scores[name] for result in results]) for name in results[0].scores}
        seconds = f"{np.median([result.seconds for result in results]):.0f}"
        yield {"Row": row.name, **cells, "Best published": row.published or "", "CPU seconds": seconds}
        if row.few:
            errors = [result.scores["MSE of the mean"] for result in results]
            if row.transfers and alone:
                gain = {"MSE of the mean": mean_and_error(list(np.subtract(alone, errors)))}
                yield dict.fromkeys(["Row", *cells, "Best published", "CPU seconds"], "") | {"Row": "Its gain"} | gain
            alone = errors
        if row == ROWS[0]:
            draw(results[0].trials, given)


def draw(trials: list[Trial], given: argparse.Namespace) -> None:
    panels = [(forecast, forecast.t[::4], measured[::4]) for forecast, measured in (only(DRAWN, t) for t in trials)]
    figure = forecast_figure(panels)
    for axes, name in zip(figure.axes, FILES[given.part], strict=False):
        axes.set_title(name.removesuffix(".amc"))
    figure.savefig(given.out / "walking.png", dpi=75)
    if has_raw_files(given.data):
        original = read_amc(located(FILES[given.part][0], given.data))
        walk = walks(given.data, given.part).values[0]
        predicted = np.vstack([walk[: ROWS[0].seen], trials[0][0].mean])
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
    rows = [row for row in rows if not row.file or (given.data and (given.data / row.file).exists())]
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
