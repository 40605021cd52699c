"""Evaluate, simulate and forecast a fitted model from a user's arguments. `Fit` documents those."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hybridsde.analysis import uncertainty
from hybridsde.api.result import FitResult
from hybridsde.api.sampled import Sampled
from hybridsde.arrays import Array, as_floats
from hybridsde.data.clock import Clock, converted
from hybridsde.data.series import Series
from hybridsde.errors import ConfigError, DataError, require_choice, require_integer, warn
from hybridsde.model.variables import Variables, per_row, time_grid
from hybridsde.solvers.schemes import Solver

if TYPE_CHECKING:
    from hybridsde.analysis.forecast import Forecast

Inputs = Mapping[str, Any] | None


def drift(result: FitResult, x: Any, t: Any, inputs: Inputs) -> Array:
    """Evaluate the drift at the states `x`, as an array (n, d)."""
    found = result.model.drift_at(
        points_of(result.variables, x, _as_numbers(t, result.clock), inputs, result.model.drift.uses_time)
    ).T
    if undefined := np.count_nonzero(~np.isfinite(found).all(axis=1)):
        warn(f"The drift is undefined or infinite at {undefined} of the {len(found)} states.")
    return found


def drift_sd(result: FitResult, x: Any, t: Any, inputs: Inputs) -> Array:
    """Compute the standard deviation of the drift at the states `x`, as an array (n, d)."""
    t = _as_numbers(t, result.clock)
    points = points_of(result.variables, x, t, inputs, result.model.drift.with_undetected.uses_time)
    found = uncertainty.drift_sd(result.model, points).T
    if undefined := np.count_nonzero(~np.isfinite(found).all(axis=1)):
        warn(f"The drift's error is undefined or infinite at {undefined} of the {len(found)} states.")
    return found


def diffusion(result: FitResult, x: Any, t: Any, inputs: Inputs) -> Array:
    """Evaluate G at the states `x`, as an array (n, d, sources)."""
    noise, names = result.model.noise, result.variables.inputs
    inputs = inputs if noise.uses(*names) else dict.fromkeys(names, 0)
    found = result.model.diffusion_at(
        points_of(result.variables, x, _as_numbers(t, result.clock), inputs, noise.uses("t"))
    )
    if undefined := np.count_nonzero(~np.isfinite(found).all(axis=(1, 2))):
        warn(f"The noise law is undefined or infinite at {undefined} of the {len(found)} states.")
    return found


def points_of(variables: Variables, x: Any, t: Any, inputs: Inputs, uses_time: bool) -> Array:
    """Stack a user's states, inputs and times into an array (variables, n)."""
    rows = variables.state_rows(x, "x")
    if t is None and uses_time:
        raise ConfigError("This model depends on time. Pass t=, one number or one a row.")
    times = per_row(0 if t is None else t, len(rows), "t")
    return np.column_stack([rows, variables.input_rows(inputs, len(rows)), times]).T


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


def _input_rows(result: FitResult, inputs: Inputs, count: int) -> Array:
    """Convert the inputs along a path. A dose may be empty, and an input that the physics ignores may be left out."""
    model = result.model
    if result.info.model == "physics" and model.is_symbolic and (inputs is None or hasattr(inputs, "items")):
        rows = [*model.observation.signals, *(row for part in model.parts for row in getattr(part, "expressions", ()))]
        used = {symbol.name for row in [*rows, *model.noise.variances] for symbol in row.free_symbols}
        inputs = {name: 0 for name in model.variables.inputs if name not in used} | dict(
            {} if inputs is None else inputs
        )
    if inputs is not None and (doses := [name for name in model.events.own_inputs if name in inputs]):
        inputs = dict(inputs) | {name: np.nan_to_num(as_floats(inputs[name], name), posinf=np.inf) for name in doses}
    return result.variables.input_rows(inputs, count)


def simulate(
    result: FitResult, x0: Any, t: Any, paths: int, seed: int, inputs: Inputs, substeps: int | None, solver: Any
) -> Array:
    """Sample paths at the fitted values, as an array (paths, len(t), d)."""
    from hybridsde.analysis.paths import grid_for, report_divergence, starts_for  # Numba is slow to import
    from hybridsde.solvers.compiled.simulation import Members
    from hybridsde.solvers.ensemble import Ensemble

    times, variables = time_grid(_as_numbers(t, result.clock)), result.variables
    starts = starts_for(variables.state_rows(x0, "x0"), require_integer("paths", paths, 1), times)
    for name in (name for name in variables.nonnegative if (starts[:, variables.states.index(name)] < 0).any()):
        raise DataError(f"x0 starts {name!r} below zero, but it is listed in nonnegative. Start it at zero or above.")
    signals = result.model.input_curve.acting(times, _input_rows(result, inputs, len(times)))
    grid = grid_for(result.model, times, signals, substeps)
    members = Members.at_means(result.model, starts)
    found = Ensemble(result.model, Solver.of(solver)).paths(members, grid, generator(seed))
    report_divergence(found, times, variables.states)
    return found


def forecast(
    result: FitResult,
    history: Series,
    t: Any,
    paths: int,
    seed: int,
    inputs: Inputs,
    solver: Any,
    draws: Sampled | None,
) -> "Forecast":
    """Forecast from the end of `history`, with parameters from `draws` or else from their standard errors."""
    from hybridsde.analysis.forecast import forecast as forecast_run  # Numba is slow to import
    from hybridsde.analysis.paths import report_divergence, require_room

    run, count = result.applied_runs_of(history)[-1], require_integer("paths", paths, 1)
    clock = history.clock or result.clock
    asked = time_grid(_as_numbers(t, clock))
    times = converted(asked, clock, result.clock)
    if history.clock and not result.clock and result.model.drift.uses_time:
        warn("The drift depends on t, but the model has no dates, so t counts from the history's first. Fit it again.")
    require_room(count, len(times), max(len(result.variables.states), len(result.model.measured)))
    run, signals = result.model.input_curve.acting_after(run, times, _input_rows(result, inputs, len(times)))
    model, rows = (draws.model, np.concatenate(draws.samples)) if draws else (result.model, None)
    found = forecast_run(model, run, times, signals, count, generator(seed), Solver.of(solver), rows)
    report_divergence(found.paths, asked, found.names)
    return replace(found, t=asked, clock=clock)


def decode(result: FitResult, h: Any) -> Array:
    """Decode latent states (..., d) into the channels' means (..., channels)."""
    if not result.is_latent:
        raise ConfigError("This model's states are the measured ones. Only model=latent has any to decode.")
    states, size = as_floats(h, "h"), len(result.variables.states)
    if states.shape[-1:] != (size,) or not states.size:
        raise DataError(f"The latent states have shape {states.shape}. Give shape (..., {size}).")
    return result.model.observation.mean(states, np.empty(0))


def backtest(
    result: FitResult, series: Series, horizon: int, state: str | None, origins: int, paths: int, seed: int
) -> pd.DataFrame:
    """Score rolling forecasts of `series`, by lead."""
    from hybridsde.analysis.backtest import backtest as backtest_runs  # Numba is slow to import
    from hybridsde.analysis.paths import require_room

    names, horizon = result.model.measured, require_integer("horizon", horizon, 1)
    columns = list(range(len(names))) if state is None else [names.index(require_choice("state", state, names))]
    origins, paths = require_integer("origins", origins, 1), require_integer("paths", paths, 2)
    require_room(origins * paths, horizon, len(result.model.observation.reported))
    return backtest_runs(result.model, result.runs_of(series), horizon, columns, origins, paths, generator(seed))


def jump_probabilities(result: FitResult, series: Series) -> pd.DataFrame:
    """Tabulate the filter's probability of a jump at each row, given the rows up to it.

    A state in which no jumps were found has zeros.
    """
    from hybridsde.solvers.compiled.jumps import JumpInputs  # Numba is slow to import
    from hybridsde.solvers.smoother import filtered

    model, runs = result.model, result.runs_of(series)
    if not model.jumps.parameters:
        raise ConfigError("This fit did not look for jumps. Fit with jumps=True.")
    inputs, _, innovations = filtered(model, runs)
    found = JumpInputs.of(model, model.repeated(1), inputs).probabilities(innovations)[inputs.data_rows, :, 0]
    numbers = np.repeat(np.arange(len(runs)), list(map(len, runs)))
    index = pd.MultiIndex.from_arrays([numbers, np.concatenate(series.t)], names=["run", "t"])
    names = [name for name in model.variables.states if name in (*model.jumps.states, *model.jumps.absent)]
    return pd.DataFrame(found, index, list(model.jumps.states)).reindex(columns=names, fill_value=0.0)


def generator(seed: int) -> np.random.Generator:
    """Make a random generator from a user's seed."""
    return np.random.default_rng(require_integer("seed", seed, 0))
