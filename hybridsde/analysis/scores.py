"""How well forecasts match what was then measured."""

from collections.abc import Iterable

import numpy as np

from hybridsde.analysis.forecast import Forecast, forecast
from hybridsde.arrays import Array
from hybridsde.data.run import Run, with_unmeasured
from hybridsde.errors import DataError, FitError
from hybridsde.model.model import Model
from hybridsde.solvers.schemes import Solver

_HORIZON = 50
_FORECASTS = 20
_PATHS = 100
_HISTORY, _NUMPY_HISTORY = 100, 25  # rows; the filter that can run a network is slow

Trial = tuple[Forecast, Array]  # a forecast, and the values (times, d) measured at its times


def scores(trials: Iterable[Trial]) -> dict[str, float]:
    """Means over all measured values. `nll` is under a normal with the paths' mean and variance."""
    each = np.hstack([_pointwise(*trial) for trial in trials])
    return dict(zip(["mse", "path_mse", "nll", "crps", "coverage_90"], each.mean(axis=1).tolist(), strict=True))


def _pointwise(prediction: Forecast, measured: Array) -> Array:
    measured = with_unmeasured(measured, len(prediction.names))
    seen = ~np.isnan(measured)
    paths, truth = np.sort(prediction._whole[:, seen], axis=0), measured[seen]
    squared, variance = (paths.mean(axis=0) - truth) ** 2, np.maximum(paths.var(axis=0), 1e-300)
    # E|X − y| − E|X − X'|/2, the second from the order statistics and without the bias of few paths.
    half_spread = (2 * np.arange(len(paths)) - len(paths) + 1) @ paths / (len(paths) * max(len(paths) - 1, 1))
    low, high = prediction.quantile([0.05, 0.95])[:, seen]
    nll = (np.log(2 * np.pi * variance) + squared / variance) / 2
    crps = np.abs(paths - truth).mean(axis=0) - half_spread
    return np.stack([squared, squared + variance, nll, crps, (low <= truth) & (truth <= high)])


def trials_within(
    model: Model, stretches: list[tuple[Run, slice]], seed: int, most: int = _FORECASTS, horizon: int = _HORIZON
) -> list[Trial]:
    """Forecasts of windows spread over stretches of runs, each from the rows up to its start."""
    seen = model.codec.frames if model.codec else 1
    horizon = max(min(horizon, int(np.median([rows.stop - rows.start for _, rows in stretches])) - seen), 1)
    spacing = horizon * (sum(rows.stop - rows.start for _, rows in stretches) // (1000 * horizon) + 1)
    origins = [(run, k) for run, rows in stretches for k in range(rows.start + seen, rows.stop - horizon + 1, spacing)]
    rng, trials = np.random.default_rng(seed), []
    for run, k in origins[:: -(-len(origins) // most) or 1]:
        history, future = run[max(k - (_HISTORY if model.is_symbolic else _NUMPY_HISTORY), 0) : k], run[k : k + horizon]
        try:
            prediction = forecast(model, history, future.t, future.filled_inputs(), _PATHS, rng, Solver())
        except (DataError, FitError):  # nothing to start from, or no path survived; `forecasts` counts the rest
            continue
        if not np.isnan(future.values).all():
            trials.append((prediction, future.values))
    return trials


def split_in_time(runs: list[Run], share: float) -> tuple[list[Run], list[tuple[Run, slice]]]:
    """The first `share` of all rows, and the stretches that are left to forecast."""
    lengths = list(map(len, runs))
    cuts = np.clip(share * sum(lengths) - np.cumsum([0, *lengths[:-1]]), 0, lengths).astype(int).tolist()
    return (
        [run[:cut] for run, cut in zip(runs, cuts, strict=True) if cut > 1],
        [(run, slice(max(cut - 1, 0), len(run))) for run, cut in zip(runs, cuts, strict=True) if cut < len(run) - 1],
    )


def summary(trials: list[Trial]) -> dict[str, float]:
    if not trials:
        return {"forecasts": 0}
    with np.errstate(all="ignore"):
        found = {name: value for name, value in scores(trials).items() if np.isfinite(value)}
    diverged = float(np.mean([prediction.diverged / len(prediction.paths) for prediction, _ in trials]))
    return found | {"diverged": diverged, "forecasts": len(trials), "horizon": len(trials[0][0].t)}
