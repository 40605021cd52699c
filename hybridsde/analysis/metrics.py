"""How well forecasts match what was then measured."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from hybridsde.analysis.forecast import Forecast, forecast
from hybridsde.analysis.paths import is_runaway
from hybridsde.analysis.states import recent
from hybridsde.arrays import Array
from hybridsde.data.held_out import Stretch
from hybridsde.data.run import Run, with_unmeasured
from hybridsde.errors import DataError, FitError
from hybridsde.model.model import StateSpaceModel
from hybridsde.solvers.schemes import Solver

METRICS = ("mse", "path_mse", "nll", "crps", "coverage_90")
_HORIZON = 50
_FORECASTS = 20
_PATHS = 100
_SEED = 0  # not the fit's, so that two fits differ by their models and not by their random paths
_OVERFLOW = 1e100  # whose square is still finite
_RUNAWAY = 100  # spreads from the median path
_HISTORY, _TORCH_HISTORY = 100, 25  # rows; the filter that can run a network is slow

Trial = tuple[Forecast, Array]  # a forecast, and the values (times, d) measured at its times


def forecast_metrics(trials: Iterable[Trial]) -> dict[str, float]:
    """Return the means of the `METRICS` over all measured values, and the share of the paths that `diverged`.

    `nll` is under a normal with the paths' mean and variance.
    """
    scores = scored(list(trials))
    means = np.hstack([each.metrics[:, ~np.isnan(each.measured)] for each in scores]).mean(axis=1)
    diverged = float(np.mean([each.diverged[-1] for each in scores]))
    return dict(zip(METRICS, means.tolist(), strict=True)) | {"diverged": diverged}


class Scored(NamedTuple):
    """A trial's `METRICS` (5, times, d) at its `measured` values (times, d), and the share (times,) that `diverged`."""

    metrics: Array
    measured: Array
    diverged: Array


def scored(trials: list[Trial]) -> list[Scored]:
    """Score each trial. From the time at which a path diverges, its share of each score is that of a gross miss.

    That miss is the error of the other paths' mean, plus the range of all measured values. So each score is worse than
    that of the other paths alone, and yet one path does not decide it.
    """
    measured = [with_unmeasured(values, len(prediction.names)) for prediction, values in trials]
    pooled = np.ma.masked_invalid(np.vstack(measured))
    data_range, found = np.ma.filled(pooled.max(axis=0) - pooled.min(axis=0), np.inf), []
    for (prediction, _), values in zip(trials, measured, strict=True):
        paths, metrics = prediction.paths, np.full((len(METRICS), *values.shape), np.nan)
        is_lost = _has_diverged(paths, data_range)
        counts, share = is_lost.sum(axis=0), is_lost.mean(axis=0)[:, None]
        for count in np.unique(counts[counts < len(paths)]):
            times = np.flatnonzero(counts == count)
            metrics[:, times] = pointwise_metrics(paths[~is_lost[:, times[0]]][:, times], values[times])
        if share.any():
            miss = np.sqrt(np.nan_to_num(metrics[0])) + data_range + 0 * values
            nll = (np.log(2 * np.pi * miss**2 + 1e-300) + 1) / 2  # under the normal that suits such a miss best
            gross = np.array([*np.fmax(metrics[:-1], [miss**2, miss**2, nll, miss]), 0 * miss])
            metrics = np.where(share < 1, metrics + share * (gross - metrics), gross)
        found.append(Scored(metrics, values, share[:, 0]))
    return found


def _has_diverged(paths: Array, data_range: Array) -> Array:
    """Mark (paths, times) each path from where it overflows, or runs far outside the data's range and the others."""
    is_lost = ~(np.abs(paths) < _OVERFLOW)
    if is_lost.any():
        paths = np.where(is_lost, np.ma.median(np.ma.masked_array(paths, is_lost), axis=0).filled(0), paths)
    return np.logical_or.accumulate(is_lost.any(axis=2) | is_runaway(paths, data_range, _RUNAWAY), axis=1)


def pointwise_metrics(paths: Array, measured: Array) -> Array:
    """Return an array (5, times, d): each of the `METRICS` at each value, and NaN where none was measured."""
    seen = ~np.isnan(measured)
    paths, truth = np.sort(paths[:, seen], axis=0), measured[seen]
    squared, variance = (paths.mean(axis=0) - truth) ** 2, np.maximum(paths.var(axis=0), 1e-300)
    # E|X − y| − E|X − X'|/2, the second from the order statistics and without the bias of few paths.
    half_spread = (2 * np.arange(len(paths)) - len(paths) + 1) @ paths / (len(paths) * max(len(paths) - 1, 1))
    low, high = np.quantile(paths, [0.05, 0.95], axis=0, method="weibull")  # as in `Forecast.quantile`
    nll = (np.log(2 * np.pi * variance) + squared / variance) / 2
    crps = np.abs(paths - truth).mean(axis=0) - half_spread
    found = np.full((len(METRICS), *measured.shape), np.nan)
    found[:, seen] = squared, squared + variance, nll, crps, (low <= truth) & (truth <= high)
    return found


def trial_of(model: StateSpaceModel, history: Run, future: Run, paths: int, rng: np.random.Generator) -> Trial:
    """Forecast the rows of `future`. If every path diverges, one that is NaN throughout stands for them."""
    try:
        return forecast(model, history, future.t, future.filled_inputs(), paths, rng, Solver()), future.values
    except FitError:
        names = model.observation.reported
        return Forecast(future.t, names, np.full((1, len(future), len(names)), np.nan)), future.values


def surviving(trials: list[Trial]) -> list[Trial]:
    """Keep the trials in which some path stayed finite."""
    return [(prediction, values) for prediction, values in trials if prediction.diverged < len(prediction.paths)]


def forecast_windows(
    model: StateSpaceModel, stretches: list[Stretch], most: int = _FORECASTS, horizon: int = _HORIZON
) -> list[Trial]:
    """Forecast windows spread over stretches of runs, each from the rows up to its start."""
    seen = model.observation.rows_read
    horizon = max(min(horizon, int(np.median([rows.stop - rows.start for _, rows in stretches])) - seen), 1)
    spacing = horizon * (sum(rows.stop - rows.start for _, rows in stretches) // (1000 * horizon) + 1)
    origins = [(run, k) for run, rows in stretches for k in range(rows.start + seen, rows.stop - horizon + 1, spacing)]
    rng, trials = np.random.default_rng(_SEED), []
    for run, k in origins[:: -(-len(origins) // most) or 1]:
        history = recent(model, run[:k], _HISTORY if model.is_compiled else _TORCH_HISTORY)
        with suppress(DataError):  # there is nothing to start from
            trials.append(trial_of(model, history, run[k : k + horizon], _PATHS, rng))
    return [(prediction, values) for prediction, values in trials if not np.isnan(values).all()]


def split_in_time(runs: list[Run], share: float) -> tuple[list[Run], list[Stretch]]:
    """Split the runs into the first `share` of all rows, and the stretches that are left to forecast."""
    lengths = list(map(len, runs))
    cuts = np.clip(share * sum(lengths) - np.cumsum([0, *lengths[:-1]]), 0, lengths).astype(int).tolist()
    pairs = list(zip(runs, cuts, strict=True))
    later = [(run, slice(max(cut - 1, 0), len(run))) for run, cut in pairs if cut < len(run) - 1]
    return [run[:cut] for run, cut in pairs if cut > 1], later


def summary(trials: list[Trial]) -> dict[str, float]:
    """Return the `forecast_metrics`, if any path survived, and the forecasts' number and length."""
    if not surviving(trials):
        return {"diverged": 1.0, "forecasts": len(trials)} if trials else {"forecasts": 0}
    return forecast_metrics(trials) | {"forecasts": len(trials), "horizon": len(trials[0][0].t)}
