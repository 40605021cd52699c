"""The methods of a `Fit` that evaluate, simulate and forecast its model."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from hybridsde.analysis import uncertainty
from hybridsde.analysis.backtest import backtest, rolling_windows
from hybridsde.analysis.forecast import Forecast, forecast
from hybridsde.analysis.paths import grid_for, report_divergence, require_room, starts_for
from hybridsde.api.posterior import Posterior
from hybridsde.api.result import FitResult, Sampled
from hybridsde.api.specification import names_in
from hybridsde.arrays import Array, as_floats
from hybridsde.data.clock import Clock, converted
from hybridsde.data.series import Series
from hybridsde.errors import ConfigError, DataError, require_choice, require_integer, warn
from hybridsde.model.variables import per_row, time_grid
from hybridsde.solvers.compiled.simulation import Members
from hybridsde.solvers.ensemble import Ensemble
from hybridsde.solvers.schemes import Solver

Inputs = Mapping[str, Any] | None


class Predictions:
    """The part of `Fit` that says how the system moves."""

    result: FitResult

    def drift(self, x: Any, t: Any = None, inputs: Inputs = None) -> Array:
        """The drift at the states `x`, as an (n, d) array."""
        points = self._points(x, t, inputs, self.result.model.drift.uses_time)
        return _warn_if_undefined("drift", self.result.model.drift_at(points).T)

    def drift_sd(self, x: Any, t: Any = None, inputs: Inputs = None) -> Array:
        """The standard deviation of `drift(x)` that the data leaves, as an (n, d) array.

        It holds the errors of the parameters, of the coefficients and of any residual, and allows for the equations
        that fit nearly as well.
        """
        points = self._points(x, t, inputs, self.result.model.drift.with_undetected.uses_time)
        return _warn_if_undefined("drift's error", uncertainty.drift_sd(self.result.model, points).T)

    def diffusion(self, x: Any, t: Any = None, inputs: Inputs = None) -> Array:
        """G at the states `x`: (n, d, d), or (n, d, sources) if a law names any. The covariance rate is G Gᵀ."""
        noise, names = self.result.model.noise, self.result.variables.inputs
        points = self._points(x, t, inputs if noise.uses(*names) else dict.fromkeys(names, 0), noise.uses("t"))
        return _warn_if_undefined("noise law", self.result.model.diffusion_at(points))

    def simulate(
        self,
        x0: Any,
        t: Any,
        paths: int = 1,
        seed: int = 0,
        *,
        inputs: Inputs = None,
        substeps: int | None = None,
        solver: Any = None,
    ) -> Array:
        """Sample paths at the fitted values, as an array (paths, len(t), d).

        A path that diverges is NaN from there on, with a warning.

        Args:
            x0: the state at `t[0]`, or one for each path.
            t: rising times on the model's clock, or dates.
            inputs: for each input, a constant or its values at `t`.
            substeps: solver steps between two times. By default, as many as the model's speed needs.
            solver: `builtin`, `torchsde`, or a mapping with torchsde's `method`.
        """
        times, variables = time_grid(_as_numbers(t, self.result.clock)), self.result.variables
        starts = starts_for(variables.state_rows(x0, "x0"), require_integer("paths", paths, 1), times)
        for name in variables.nonnegative:
            if (starts[:, variables.states.index(name)] < 0).any():
                raise DataError(f"x0 starts {name!r} below zero, but it is in nonnegative. Start it at zero or above.")
        signals = self.result.model.input_curve.acting(times, self._input_rows(inputs, len(times)))
        grid = grid_for(self.result.model, times, signals, substeps)
        members = Members.at_means(self.result.model, starts)
        found = Ensemble(self.result.model, Solver.of(solver)).paths(members, grid, _generator(seed))
        report_divergence(found, times, variables.states)
        return found

    def forecast(
        self,
        history: Series,
        t: Any,
        paths: int = 200,
        seed: int = 0,
        *,
        inputs: Inputs = None,
        solver: Any = None,
        posterior: Posterior[Any] | bool = False,
    ) -> Forecast:
        """Forecast the measurements at the times `t`, from the end of the last run of `history`.

        `t` holds dates, or absolute times that are counted as `history.t` is. Each path draws its own last state,
        parameters, weights and noise. `inputs` and `solver` are as in `simulate`.
        The parameters come from their standard errors, or from a `posterior`; `True` means this fit's latest.
        """
        result, draws, count = self.result, self._draws(posterior), require_integer("paths", paths, 1)
        run, clock = result.applied_runs_of(history)[-1], history.clock or result.clock
        asked = time_grid(_as_numbers(t, clock))
        times = converted(asked, clock, result.clock)
        if history.clock and not result.clock and result.model.drift.uses_time:
            warn("The drift depends on t, but the model has no dates, so t counts from the history's first. Fit again.")
        require_room(count, len(times), max(len(result.variables.states), len(result.model.measured)))
        run, signals = result.model.input_curve.acting_after(run, times, self._input_rows(inputs, len(times)))
        model, rows = (draws.model, np.concatenate(draws.samples)) if draws else (result.model, None)
        found = forecast(model, run, times, signals, count, _generator(seed), Solver.of(solver), rows)
        report_divergence(found.paths, asked, found.names)
        return replace(found, t=asked, clock=clock)

    def backtest(
        self,
        series: Series,
        horizon: int,
        *,
        state: str | None = None,
        origins: int = 200,
        paths: int = 100,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Forecast from rows all over `series`, and score each lead beside persistence, which repeats the last value.

        The model is not fitted again, so give data that it has not seen.

        Args:
            horizon: the rows in a forecast.
            state: the one to score; by default the scores are means over all that are measured.
            origins, paths: the most forecasts to make, and the paths in each.
        """
        names, horizon = self.result.model.measured, require_integer("horizon", horizon, 1)
        columns = list(range(len(names))) if state is None else [names.index(require_choice("state", state, names))]
        origins, paths = require_integer("origins", origins, 1), require_integer("paths", paths, 2)
        require_room(origins * paths, horizon, len(self.result.model.observation.reported))
        windows = list(rolling_windows(self.result.model, self.result.runs_of(series), horizon, origins))
        return backtest(self.result.model, windows, columns, paths, _generator(seed))

    def decode(self, h: Any) -> Array:
        """For `model=latent`, decode states (..., d), as from `simulate` or `smooth`, into the channels' means."""
        if not self.result.is_latent:
            raise ConfigError("This model's states are the measured ones. Only model=latent has any to decode.")
        states, size = as_floats(h, "h"), len(self.result.variables.states)
        if states.shape[-1:] != (size,) or not states.size:
            raise DataError(f"The latent states have shape {states.shape}. Give shape (..., {size}).")
        return self.result.model.observation.mean(states, np.empty(0))

    def _points(self, x: Any, t: Any, inputs: Inputs, uses_time: bool) -> Array:
        """Stack a user's states, inputs and times into an array (variables, n)."""
        rows = self.result.variables.state_rows(x, "x")
        if t is None and uses_time:
            raise ConfigError("This model depends on time. Pass t=, one number or one a row.")
        times = per_row(0 if t is None else _as_numbers(t, self.result.clock), len(rows), "t")
        return np.column_stack([rows, self.result.variables.input_rows(inputs, len(rows)), times]).T

    def _input_rows(self, inputs: Inputs, count: int) -> Array:
        """Convert the inputs along a path. A dose may be empty, and an input that physics ignores may be left out."""
        model, given = self.result.model, {} if inputs is None else inputs
        if hasattr(given, "items"):
            doses = [name for name in model.events.own_inputs if name in given]
            given = dict(given) | {name: np.nan_to_num(as_floats(given[name], name), posinf=np.inf) for name in doses}
            if self.result.info.model == "physics" and model.is_symbolic:
                rows = [row for part in model.parts for row in getattr(part, "expressions", ())]
                used = names_in([*rows, *model.observation.signals, *model.noise.variances])
                given = {name: 0 for name in model.variables.inputs if name not in used} | given
        return model.variables.input_rows(given, count)

    def _draws(self, posterior: Posterior[Any] | bool) -> Sampled | None:
        """Find the draws that a forecast's `posterior` argument asks for: none, this fit's, or a `Posterior`'s."""
        if posterior is False or posterior is None:
            return None
        owner = self.result if posterior is True else posterior.result if isinstance(posterior, Posterior) else None
        if owner is None or owner.draws is None or owner.variables != self.result.variables:
            raise ConfigError(
                "There are no posterior draws of this model. Call fit.posterior(), or hybridsde posterior RUN."
            )
        return owner.draws


def _warn_if_undefined(what: str, values: Array) -> Array:
    """Return `values`, which have a first axis of states, and warn if some are not finite."""
    if undefined := np.count_nonzero(~np.isfinite(values).all(axis=tuple(range(1, values.ndim)))):
        warn(f"The {what} is undefined or infinite at {undefined} of the {len(values)} states.")
    return values


def _as_numbers(t: Any, clock: Clock | None) -> Any:
    """Return a user's times on `clock` if they are dates, and else as they are."""
    is_several = isinstance(t, list | tuple) or getattr(t, "ndim", 0) == 1
    if not isinstance(next(iter(t), None) if is_several else t, str | date | np.datetime64):
        return t
    if clock is None or not clock.has_dates:
        raise DataError("t holds dates, but the data had none. Give numbers, counted as the data's times are.")
    try:
        return clock.times(pd.to_datetime(t if is_several else [t], format="ISO8601"))
    except (ValueError, TypeError):
        raise DataError("t cannot be read as dates. Give them in one time zone, as in '2024-01-31 14:30'.") from None


def _generator(seed: int) -> np.random.Generator:
    """Make a random generator from a user's seed."""
    return np.random.default_rng(require_integer("seed", seed, 0))
