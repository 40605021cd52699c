"""`hybridsde forecast`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hybridsde.analysis.forecast import Forecast
from hybridsde.analysis.metrics import summary
from hybridsde.analysis.paths import require_room
from hybridsde.analysis.plots import forecast_figure
from hybridsde.api.folder_guard import METRICS
from hybridsde.cli.saved_run import SavedRun, with_dates
from hybridsde.data.clock import converted
from hybridsde.data.run import Run, as_series, median_step, runs_of
from hybridsde.errors import ConfigError, DataError, require_flag, require_integer
from hybridsde.files import as_png

_KEYS = ["horizon", "holdout", "inputs", "paths", "posterior", "seed", "solver"]
_HORIZON = 100


def main(arguments: list[str]) -> None:
    """Continue a file from a saved model, and write the bands as a table and a picture."""
    saved = SavedRun("forecast", arguments, _KEYS, "forecast.csv")
    if saved.series is None:
        raise ConfigError("forecast needs the data to continue: hybridsde forecast RUN FILE.")
    variables, keys = saved.fit.result.variables, dict(saved.keys)
    measured = saved.fit.result.model.measured
    run = runs_of(saved.series, measured, variables.inputs)[-1]  # on the file's own clock
    (run,) = saved.fit.result.model.as_read([run])
    holdout = require_flag("holdout", keys.pop("holdout", False))
    picture = saved.out.with_name(saved.out.name.removesuffix(".csv") + ".png")
    saved.claim_out(picture)
    saved.claim([METRICS] if holdout else [])
    step = np.ptp(converted(np.array([0, saved.fit.result.info.sampling_step]), saved.fit.clock, saved.series.clock))
    past, future = _split(run, keys.pop("horizon", None), holdout, step)
    history = as_series([past], measured, variables.inputs)
    history.clock = saved.series.clock
    keys["inputs"] = _by_name(variables.inputs, future) | (keys.get("inputs") or {})
    for name, values in keys["inputs"].items():
        if np.any(pd.isna(values)):
            raise ConfigError(
                f"The future of the input {name!r} is unknown. Add rows for it to the file, or give inputs.{name}."
            )
    forecast = saved.fit.forecast(history, future.t, **keys)
    saved.write(_table(forecast), f"a forecast of {len(future)} samples")
    _draw(saved, picture, forecast, past[-2 * len(future) :], future)
    if holdout:
        _record_scores(saved, summary([(forecast, future.values)]))


def _by_name(names: tuple[str, ...], run: Run) -> dict[str, Any]:
    return dict(zip(names, run.inputs.T, strict=True))


def _split(run: Run, horizon: Any, holdout: bool, step: float) -> tuple[Run, Run]:
    """Split a run into the rows to start from and the rows to forecast."""
    end = len(run) - int(np.argmax(~np.isnan(run.values[::-1]).all(axis=1)))
    blank = 0 if holdout else len(run) - end
    horizon = require_integer("horizon", (blank or _HORIZON) if horizon is None else horizon, 1)
    if holdout and horizon >= end:
        raise DataError(f"Holding out {horizon} of {end} rows leaves none to start from. Lower horizon.")
    if holdout or blank >= horizon:
        first = end - horizon * holdout
        inputs = pd.DataFrame(run.inputs, run.t).interpolate("index", limit_area=None if holdout else "inside")
        return run[:first], replace(run, inputs=inputs.to_numpy())[first : first + horizon]
    require_room(1, horizon, run.values.shape[1])
    step = median_step([run]) if len(run) > 1 else step
    unknown = [np.full((horizon, part.shape[1]), np.nan) for part in (run.values, run.inputs)]
    return run[:end], Run(run.t[end - 1] + step * np.arange(1, horizon + 1), *unknown)


def _table(forecast: Forecast) -> pd.DataFrame:
    statistics = {"": forecast.mean, " 5%": forecast.quantile(0.05), " 95%": forecast.quantile(0.95)}
    columns = {name + label: rows[:, i] for i, name in enumerate(forecast.names) for label, rows in statistics.items()}
    return with_dates(pd.DataFrame({"t": forecast.t} | columns), forecast.clock)


def _draw(saved: SavedRun, path: Path, forecast: Forecast, past: Run, future: Run) -> None:
    measured = np.append(past.t, future.t), np.vstack([past.values, future.values])
    saved.write_out(path, as_png(forecast_figure([(forecast, *measured)])))
    print(f"Wrote its picture to {path}")


def _record_scores(saved: SavedRun, scores: dict[str, float]) -> None:
    print(", ".join(f"{name} {value:.4g}" for name, value in scores.items()))
    path = saved.folder / METRICS
    try:
        metrics = (json.loads(path.read_bytes()) if path.exists() else {}) | {"holdout": scores}
    except (ValueError, TypeError):
        raise DataError(f"{path} is damaged, so these scores were not added to it. Restore or delete it.") from None
    saved.add({METRICS: json.dumps(metrics, indent=2) + "\n"})
