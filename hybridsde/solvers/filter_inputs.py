"""Runs laid end to end, in the arrays that a filter steps through."""

from typing import NamedTuple

import numpy as np
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.data.grid import pauses
from hybridsde.data.run import Run
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.observation import Observation
from hybridsde.solvers.schemes import substep_counts

_HIDDEN_PAUSE = 1000
_MOST_LEAD_SUBSTEPS = 1e7  # from the initial values to a run's first row
_NEAR_ZERO = 1e-3  # of a column's RMS


class FilterInputs(NamedTuple):
    """The data as a filter reads it. A run gains an empty first row if its initial state holds at an earlier time.

    Attributes:
        measured: (rows, columns), on the scale of the observation's signals; NaN where there is nothing to read.
        forcing, change: the inputs and time at each row, and their change up to the next.
        substeps: those that lead to each row. At 0 the filter restarts: at a run's start, and after a pause.
        guesses: (rows, states), rough values to restart from; NaN where there is none.
        starts: for each row at which the stated initial values hold, its number among such rows; else −1.
        scored: marks the measurements that count. At a restart, those of a state with a vague prior only set it.
        data_rows: where the rows of the data are.
        spline_coefficients: of the inputs between rows, from the model's `InputCurve`.
        zero_variances: for each column whose error is proportional, the variance of a reading or a signal that is
            exactly zero; else 0. Without it such a row would have an infinite density, and decide the whole fit.
    """

    measured: Array
    forcing: Array
    change: Array
    substeps: Array
    guesses: Array
    starts: Array
    scored: Array
    data_rows: Array
    spline_coefficients: Array
    zero_variances: Array


def filter_inputs(model: StateSpaceModel, runs: list[Run]) -> FilterInputs:
    """Lay out the runs for the filter of `model`, with substeps no longer than its `step`."""
    model.initial.require_near(runs, _MOST_LEAD_SUBSTEPS * model.step)
    whole = [_from_initial_time(run, model.initial.time) for run in runs]
    firsts = np.cumsum([0, *map(len, whole)])
    measured = np.array(model.observation.scaled(np.concatenate([run.values for run in whole])), order="C")
    forcing = np.concatenate([np.column_stack([run.filled_inputs(), run.t]) for run in whole])
    change = np.diff(forcing, axis=0, append=forcing[-1:])
    if model.held_inputs:
        change[:, :-1] = 0
    substeps = np.concatenate([_substeps(model, run) for run in whole])
    guesses = np.concatenate([model.observation.rough_states(run) for run in whole])
    starts, counts = np.full(len(measured), -1), np.tile((substeps > 0)[:, None], measured.shape[1])
    if model.initial.stated:
        starts[firsts[:-1]], counts[firsts[:-1]] = np.arange(len(runs)), _follow_from_stated(model)
        measured[np.ix_(firsts[:-1], _singular_at_start(model, measured[firsts[:-1]]))] = np.nan
    data_rows = np.concatenate([np.arange(end - len(run), end) for run, end in zip(runs, firsts[1:], strict=True)])
    spline = np.concatenate(
        [model.input_curve.spline_coefficients(run.t, run.filled_inputs(), run.spline_coefficients) for run in whole]
    )
    scored = counts & ~np.isnan(measured)
    at_zero = _zero_variances(model.observation, measured)
    return FilterInputs(measured, forcing, change, substeps, guesses, starts, scored, data_rows, spline, at_zero)


def _zero_variances(observation: Observation, measured: Array) -> Array:
    constant, _, square = observation.variance_function(np.ones((1, len(observation.free))))[..., 0]
    if not (is_proportional := (constant == 0) & (square > 0)).any():
        return np.zeros(len(constant))
    return is_proportional * (_NEAR_ZERO**2 * np.mean(np.nan_to_num(measured) ** 2, axis=0) + 1e-300)


def _from_initial_time(run: Run, time: float | None) -> Run:
    """Prepend an empty row if the initial values hold before the run's first row."""
    if time is None or np.isclose(time, run.t[0], rtol=0, atol=1e-9 * (run.t[-1] - run.t[0])):
        return run
    values = np.pad(run.values, [(1, 0), (0, 0)], constant_values=np.nan)
    return Run(np.append(time, run.t), values, np.pad(run.filled_inputs(), [(1, 0), (0, 0)], "edge"))


def _substeps(model: StateSpaceModel, run: Run) -> Array:
    """Count the substeps that lead to each row.

    Unless the start is stated, the count is 0, a restart, up to the first measured row and after a long pause.
    """
    substeps = np.append(0, substep_counts(np.diff(run.t), model.step))
    seen = np.flatnonzero(~np.isnan(run.values).all(axis=1))
    if len(seen) and not model.initial.stated:
        substeps[: seen[0] + 1] = 0
        # A restart costs a measured state one step, but a hidden state everything that was known of it.
        # The noise's memory does not count, so that a model scores the same rows with it and without.
        has_hidden = len(model.variables.hidden) > len(model.variables.remembering)
        substeps[seen[1:][pauses(run.t[seen], _HIDDEN_PAUSE) if has_hidden else pauses(run.t[seen])]] = 0
    return substeps


def _follow_from_stated(model: StateSpaceModel) -> list[bool]:
    """Mark the columns that depend on no state with a vague prior."""
    vague = [
        symbol for symbol, stated in zip(model.variables.symbols, model.initial.is_stated, strict=False) if not stated
    ]
    return [not (vague and row.has_free(*vague)) for row in model.observation.averaged or model.observation.signals]


def _singular_at_start(model: StateSpaceModel, readings: Array) -> Array:
    """Mark the columns whose first `readings` (runs, columns) would make the likelihood unbounded.

    At an exact start a reading's only variance is the sensor's. Process noise lets that go to zero at a finite cost in
    the later rows, so a start that matches the reading has an infinite density. A stated number may well be copied
    from the reading. A fitted one can match as many readings as it has parameters, and with more they all count.
    """
    observation, initial = model.observation, model.initial
    states = dict(zip(model.variables.states, model.variables.symbols, strict=False))
    stated = zip(initial.stated, initial.expressions[::2], initial.expressions[1::2], strict=True)
    exact = {states[name]: mean for name, mean, sd in stated if not (sd.is_number and sd != 0)}
    uncertain = (set(states.values()) - set(exact)) | {each.symbol for each in model.variation.varying}
    without_free_sds = np.where(observation.space.is_sd, 0, model.values_of(observation))
    (least,) = observation.variance_function(without_free_sds[None]).T  # (columns, powers of the signal)

    def is_singular(column: int, signal: Expr) -> bool:
        if signal.free_symbols & uncertain or least[column].any() or not model.amplitude.any():
            return False
        fitted, own = signal.free_symbols & set(model.space.symbols), readings[:, column]
        return not fitted or len(np.unique(own[~np.isnan(own)])) <= len(fitted)

    signals = observation.averaged or observation.signals
    return np.array([is_singular(column, signal.xreplace(exact)) for column, signal in enumerate(signals)])
