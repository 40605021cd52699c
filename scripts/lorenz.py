"""The Lorenz ablation of Haußmann et al. (2021), with our default modes beside it.

python -m scripts.lorenz [--seeds 5] [--figure runs/lorenz.png] [--curve | TEXT ...]

Each row trains on 1,000 samples and forecasts the next 1,000 as 10 sequences of 100, each from its first point.
That split is our reading of the paper. With TEXT, only the rows whose names contain it are run.
--curve gives the learning curve instead: what each known equation saves the residual at 100, 300 and 1,000 rows.
"""

import argparse
import time
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

import hybridsde as hs
from hybridsde.analysis.forecast import forecast
from hybridsde.analysis.metrics import Trial, forecast_metrics
from hybridsde.analysis.plots import plot_band
from hybridsde.cli.arguments import rewrite
from hybridsde.cli.config import configs
from hybridsde.data.run import Run
from hybridsde.datasets.system import System
from hybridsde.solvers.schemes import Solver
from scripts.residual import closed_form
from scripts.trials import in_parallel, mean_and_error, print_table

SEQUENCE = 100
PAPER = "experiment=lorenz_paper"
PUBLISHED = {"[0,0,0]": (29.20, 29.05), "[1,0,0]": (27.58, 27.42), "[0,1,0]": (15.87, 15.06), "[0,0,1]": (27.82, 28.37)}
CURVE_ROWS, CURVE_GAMMAS = (100, 300, 1000), ("[0,0,0]", "[0,1,0]", "[0,1,1]", "[1,1,1]")
DRAWN = ["true equations", "hybrid", "neural", "γ = [0,1,0], pac_bayes", "γ = [1,1,1], no network"]


class Row(NamedTuple):
    name: str
    overrides: str
    published: float | None = None  # the paper's rows know each parameter only up to one N(0, 1) draw


class Result(NamedTuple):
    scores: dict[str, float]
    seconds: float
    trials: list[Trial]


ROWS = [
    Row("true equations", f"{PAPER} model=physics rollout=marginal physics.gamma=[1,1,1]"),
    *(Row(mode, f"experiment=lorenz model={mode}") for mode in ("sparse", "hybrid", "neural")),
    *(
        Row(f"γ = {gamma}, {objective}", f"{PAPER} physics.gamma={gamma} objective={objective}", published)
        for gamma, pair in PUBLISHED.items()
        for objective, published in zip(("empirical_bayes", "pac_bayes"), pair, strict=True)
    ),
    Row("γ = [1,1,1], no network", f"{PAPER} physics.gamma=[1,1,1] objective=empirical_bayes network.width=0", 16.40),
]


def trial(row: Row, seed: int) -> Result:
    (options,) = configs("fit", rewrite(row.overrides.split()).overrides)
    data = options.pop("data")
    half, series = data["n"], System(**data | {"n": 2 * data["n"], "seed": seed}).sample()
    if row.published:
        parameters, rng = options["physics"]["parameters"], np.random.default_rng([seed, 1])
        options["physics"]["parameters"] = {name: value + rng.normal() for name, value in parameters.items()}
    x, t, began = series.values[0], series.t[0], time.perf_counter()
    fit = hs.fit(hs.Series(x[:half], t=t[:half]), seed=seed, **options)
    seconds, trials = time.perf_counter() - began, []
    for first in range(half, 2 * half, SEQUENCE):
        start, rest = slice(first, first + 1), slice(first + 1, first + SEQUENCE)
        trials.append((fit.forecast(hs.Series(x[start], t=t[start]), t[rest], seed=first), x[rest]))
    return Result(forecast_metrics(trials), seconds, trials)


def table(rows: list[Row], seeds: range, workers: int | None, drawn: dict[str, Result]) -> Iterator[dict[str, Any]]:
    stream = in_parallel(trial, [(row, seed) for row in rows for seed in seeds], workers)
    true_mse = None
    for row in rows:
        results = list(islice(stream, len(seeds)))
        each = {name: [result.scores[name] for result in results] for name in results[0].scores}
        true_mse = true_mse or np.mean(each["mse"])
        if row.name in DRAWN:
            drawn[row.name] = results[0]
        yield {
            "Model": row.name,
            "MSE of the mean": mean_and_error(each["mse"]),
            "Against the true equations": f"{np.mean(each['mse']) / true_mse:.2f}",
            "MSE per path": mean_and_error(each["path_mse"]),
            "Published": f"{row.published:.2f}" if row.published else "",
            "90% band covers": f"{np.mean(each['coverage_90']):.1%}",
            "Seconds": f"{np.median([result.seconds for result in results]):.0f}",
        }


def curve_trial(gamma: str, rows: int, seed: int) -> tuple[float, float]:
    """The RMS error of the drift over its RMS, and the MSE of forecasts, on the 1,000 samples after the first 1,000.

    The model is the closed form of `model=neural`. The physics has the paper's priors, whose means are off by one sd.
    """
    (options,) = configs("fit", rewrite(f"{PAPER} rollout=marginal physics.gamma={gamma}".split()).overrides)
    system, rng = (
        System(**options.pop("data") | {"n": 2 * CURVE_ROWS[-1], "seed": seed}),
        np.random.default_rng([seed, 1]),
    )
    parameters, series = options["physics"]["parameters"], system.sample()
    options["physics"]["parameters"] = {name: (value + rng.normal(), 1) for name, value in parameters.items()}
    x, t, half = series.values[0], series.t[0], CURVE_ROWS[-1]
    model = closed_form(hs.Series(x[half - rows : half], t=t[half - rows : half], names=series.names), options)
    truth = system.model.drift_at(points := np.vstack([x[half:].T, t[half:]]))
    squares = []
    for first in range(half, 2 * half, SEQUENCE):
        history, rest = (
            Run(t[first : first + 1], x[first : first + 1], np.empty((1, 0))),
            slice(first + 1, first + SEQUENCE),
        )
        found = forecast(model, history, t[rest], np.empty((SEQUENCE - 1, 0)), 32, rng, Solver())
        squares.append(np.mean((np.median(found.paths, axis=0) - x[rest]) ** 2))
    return float(np.sqrt(np.mean((model.drift_at(points) - truth) ** 2) / np.mean(truth**2))), float(
        np.nanmean(squares)
    )


def curve(seeds: range, workers: int | None) -> Iterator[dict[str, Any]]:
    stream = in_parallel(curve_trial, list(product(CURVE_GAMMAS, CURVE_ROWS, seeds)), workers)
    for gamma in CURVE_GAMMAS:
        medians = {rows: np.median(list(islice(stream, len(seeds))), axis=0) for rows in CURVE_ROWS}
        yield {"γ": gamma} | {f"{rows:,} rows": f"{error:.3f} / {mse:.1f}" for rows, (error, mse) in medians.items()}


def draw(drawn: dict[str, Result], path: Path) -> None:
    figure = Figure(figsize=(11, 0.8 + 1.6 * len(drawn)), layout="constrained")
    column = figure.subplots(len(drawn), sharex=True, sharey=True, squeeze=False)[:, 0]
    for axes, (name, result) in zip(column, drawn.items(), strict=True):
        for prediction, measured in result.trials:
            plot_band(axes, prediction, 0, prediction.t)
            axes.plot(prediction.t, measured[:, 0], "k", linewidth=0.7, label="measured")
        axes.set_title(f"{name}: MSE {result.scores['mse']:.1f}", loc="left", fontsize=10)
        axes.set_ylabel("x")
    column[-1].set_xlabel("t")
    handles, labels = column[0].get_legend_handles_labels()
    figure.legend(handles[:3], labels[:3], loc="outside upper right", ncols=3, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", nargs="*", default=[""])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--figure", type=Path, default=Path("runs/lorenz.png"))
    parser.add_argument("--curve", action="store_true")
    arguments = parser.parse_args()
    if arguments.curve:
        print_table(curve(range(arguments.first_seed, arguments.first_seed + arguments.seeds), arguments.workers))
        return
    rows = [ROWS[0], *(row for row in ROWS[1:] if any(text in row.name for text in arguments.text))]
    drawn: dict[str, Result] = {}
    print_table(
        table(rows, range(arguments.first_seed, arguments.first_seed + arguments.seeds), arguments.workers, drawn)
    )
    draw(drawn, arguments.figure)


if __name__ == "__main__":
    main()
