"""Forecasts from many rows of a record, scored by how far ahead they look."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from hybridsde.analysis.metrics import METRICS, scored, trial_of
from hybridsde.analysis.states import recent
from hybridsde.arrays import Array
from hybridsde.data.grid import pauses
from hybridsde.data.run import Run, bridged
from hybridsde.data.sampling import spread_over
from hybridsde.errors import DataError, FitError
from hybridsde.model.model import StateSpaceModel
from hybridsde.progress import progress

_HISTORY, _NUMPY_HISTORY = 200, 25  # rows; the filter that can run a network is slow


def backtest(
    model: StateSpaceModel, windows: list[tuple[Run, Run]], columns: list[int], paths: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Score forecasts of the `rolling_windows`. Each lead gets a row of means over those and the measured `columns`."""
    trials = [trial_of(model, history, future, paths, rng) for history, future in progress(windows, "Forecasting")]
    scores = scored(trials) if trials else []
    if all(each.diverged[-1] == 1 for each in scores):
        raise FitError("Every forecast of the backtest diverged. Choose a shorter horizon, or fit with a lower degree.")
    # Both are (forecasts, horizon, columns), and scored on the same values.
    changes = np.array([future.values - bridged(past.t, past.values)[-1] for past, future in windows])[..., columns]
    found = np.array([each.metrics for each in scores])[..., columns].swapaxes(0, 1) + 0 * changes
    metrics = dict(zip(METRICS, found, strict=True))
    with np.errstate(all="ignore"):
        ratios = np.nansum(metrics["crps"], axis=0) / np.nansum(np.abs(changes), axis=0)
    table = {
        "time": np.mean([future.t - history.t[-1] for history, future in windows], axis=0),
        "mse": _mean(metrics["mse"]),
        "persistence_mse": _mean(changes**2),
        "crps": _mean(metrics["crps"]),
        "persistence_crps": _mean(np.abs(changes)),
        "skill": 1 - _mean(ratios[None]),
        "coverage_90": _mean(metrics["coverage_90"]),
        "diverged": np.mean([each.diverged for each in scores], axis=0),
        "forecasts": np.isfinite(changes).any(axis=2).sum(axis=0),
    }
    return pd.DataFrame(table, pd.RangeIndex(1, changes.shape[1] + 1, name="lead"))


def _mean(values: Array) -> Array:
    """Average the finite `values` (forecasts, leads, columns) for each lead; NaN if there are none."""
    return np.ma.masked_invalid(values).mean(axis=(0, 2)).filled(np.nan)


def rolling_windows(model: StateSpaceModel, runs: list[Run], horizon: int, origins: int) -> Iterator[tuple[Run, Run]]:
    """Yield histories that end in a measurement, and their futures.

    They are spread evenly over the rows, and no future spans a pause.
    """
    # A state that is filtered needs some rows before its estimate means anything.
    settling = 0 if model.is_exact else min(10, (max(map(len, runs)) - horizon) // 4)
    first = max(model.observation.rows_read, settling)
    if not (chosen := spread_over(runs, [range(first, len(run) - horizon + 1) for run in runs], origins)):
        raise DataError(
            f"horizon={horizon} leaves no row to forecast from: the longest run has {max(map(len, runs))} rows. "
            "Choose a shorter horizon."
        )
    for run, row in chosen:
        begin = max(row - (_HISTORY if model.is_compiled or model.observation.encoder else _NUMPY_HISTORY), 0)
        history, future = recent(model, run[:row], row - begin), run[row : row + horizon]
        spans_pause = pauses(run.t[begin : row + horizon])[-horizon:].any()
        if not (spans_pause or np.isnan(history.values[-1]).all() or np.isnan(future.values).all()):
            yield history, future
