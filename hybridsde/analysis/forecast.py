"""Forecasts from the end of a measured history."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from hybridsde.analysis.paths import grid_for, is_runaway
from hybridsde.analysis.states import last_row, last_states
from hybridsde.arrays import Array
from hybridsde.data.clock import Clock
from hybridsde.data.run import Run
from hybridsde.errors import DataError, FitError
from hybridsde.model.model import StateSpaceModel
from hybridsde.solvers.ensemble import Ensemble
from hybridsde.solvers.schemes import Solver

_RUNAWAY = 1e6  # spreads from the median path


@dataclass(frozen=True)
class Forecast:
    """What may be measured at the times `t`; for a state that is not measured, what it may be.

    Attributes:
        paths: array (paths, len(t), d). A path that diverged is NaN from there on.
        clock: what `t` stands for, if that is known.
        event_rows: the places in `t` that an event follows.
    """

    t: Array
    names: tuple[str, ...]
    paths: Array
    clock: Clock | None = None
    event_rows: tuple[int, ...] = ()

    def __repr__(self) -> str:
        return f"Forecast({len(self.paths)} paths, {self.diverged} diverged; t from {self.t[0]:g} to {self.t[-1]:g})"

    @property
    def dates(self) -> pd.DatetimeIndex | None:
        """The date of each time; None if the data had no dates."""
        return self.clock.dates(self.t) if self.clock and self.clock.has_dates else None

    @property
    def diverged(self) -> int:
        """How many paths diverged. The mean and the quantiles leave them out."""
        return len(self.paths) - len(self._whole)

    @property
    def mean(self) -> Array:
        """Array (len(t), d)."""
        return self._whole.mean(axis=0)

    def quantile(self, q: Any) -> Array:
        """Array (len(t), d), with a first axis if `q` is a list."""
        # Placed so that a new draw falls below with probability q, however few the paths.
        return np.quantile(self._whole, q, axis=0, method="weibull")

    @property
    def _whole(self) -> Array:
        return self.paths[~np.isnan(self.paths[:, -1, 0])]


def forecast(
    model: StateSpaceModel,
    history: Run,
    t: Array,
    inputs: Array,
    count: int,
    rng: np.random.Generator,
    solver: Solver,
    sampled: Array | None = None,
) -> Forecast:
    """Simulate paths that carry the uncertainty of the last state, parameters, weights, process and measurement.

    The parameters come from the rows of `sampled`, or else from their Gaussian approximation.
    """
    end = history.t[-1]
    if t[0] < end - 1e-6 * model.step:
        raise DataError(
            f"The history ends {end - t[0]:.6g} after the first time to forecast. Give absolute times from its end on, "
            "counted as its own t is."
        )
    values = model.draw(count, rng) if sampled is None else rng.choice(sampled, count)
    first = last_row(model, history)
    # The paths pass the history's own times, for its inputs, and then the future's.
    is_shared, before = t[0] <= end + 1e-6 * model.step, history.filled_inputs()
    past = slice(first, len(history) - is_shared)
    times, signals = np.maximum.accumulate(np.append(history.t[past], t)), np.vstack([before[past], inputs])
    if is_shared and model.events:  # the history's last dose stands, unless the future gives one for that row
        signals[-len(t)] = np.where(model.events.is_own & (inputs[0] == 0), before[-1], inputs[0])
    grid = grid_for(model, times, signals, as_fitted=True)
    if model.smooth_inputs:  # one spline through the past and the future, since each alone must guess where they meet
        whole = np.append(history.t[:first], times), np.vstack([before[:first], signals])
        spline = model.input_curve.spline_coefficients(*whole)
        history = replace(history[: first + 1], spline_coefficients=spline[: first + 1])
        grid = grid._replace(spline_coefficients=spline[first:])
    members = last_states(model, history, values, rng)
    paths = Ensemble(model, solver, uncertain=True).measurements(members, grid, rng, history.values[first])[
        :, -len(t) :
    ]
    _end_runaways(paths, model, history)
    if np.isnan(paths[:, -1]).all():
        raise FitError("Every path of the forecast diverged. Forecast less far, or fit with a lower degree.")
    event_rows = np.flatnonzero(model.events.fires(times, signals)[-len(t) :].any(axis=1))
    return Forecast(t, model.observation.reported, paths, event_rows=tuple(event_rows.tolist()))


def _end_runaways(paths: Array, model: StateSpaceModel, history: Run) -> None:
    """Set to NaN the rest of each path that is on its way to infinity: finite as it is, it would decide the mean."""
    sizes = dict(zip(model.measured, np.nan_to_num(np.abs(history.values[-1000:])).max(axis=0), strict=True))
    sizes |= dict(zip(model.variables.states, np.abs(model.extent).sum(axis=0), strict=True))
    least = np.array([sizes.get(name, np.inf) for name in model.observation.reported])
    is_large = (np.abs(paths) > _RUNAWAY / 2 * least).any()  # mostly not, which saves the quantiles
    if is_large and len(finite := np.flatnonzero(np.isfinite(paths[:, -1]).all(axis=1))):
        which, times = np.nonzero(np.logical_or.accumulate(is_runaway(paths[finite], least, _RUNAWAY), axis=1))
        paths[finite[which], times] = np.nan
