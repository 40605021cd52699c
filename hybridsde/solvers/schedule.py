"""What happens to the state apart from measurements: the intervals that it moves through, and the maps between them.

From one row to the next, the events of the first act, the state moves on, and a shutter opens for the averages of the
second. At a restart a prior takes the place of all that.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.grid import pauses
from hybridsde.data.run import Run
from hybridsde.model.model import StateSpaceModel
from hybridsde.solvers.schemes import substep_counts

_HIDDEN_PAUSE = 1000
_MOST_LEAD_SUBSTEPS = 1e7  # from the initial values to a run's first row
WIDE_PRIOR = 10  # spreads, for a state that is measured in a first row


@dataclass(frozen=True)
class Schedule:
    """Runs laid end to end. A run gains an empty row for its initial values or an event, if it has none at that time.

    Attributes:
        forcing, change: the inputs and time at each row, and their change up to the next.
        spline_coefficients: of the inputs between rows, from the model's `InputCurve`.
        substeps: those that lead to each row. At 0 the state restarts: at a run's start, and after a pause.
        fires: (rows, events), marks the events that follow each row's measurement.
        shutter: (rows, 2), the time from each row to the next of the data's, and to that from the data's row before.
        starts: for each row at which the stated initial values hold, its number among such rows; else −1.
        guesses, widths: (rows, states), rough values to restart from, or NaN; and that prior's sd, in spreads.
        firsts: the row at which each run begins, and last the number of rows.
        data_rows: where the rows of the data are.
    """

    forcing: Array
    change: Array
    spline_coefficients: Array
    substeps: Array
    fires: Array
    shutter: Array
    starts: Array
    guesses: Array
    widths: Array
    firsts: Array
    data_rows: Array

    @cached_property
    def owners(self) -> Array:
        """The run that each row belongs to."""
        return np.repeat(np.arange(len(self.firsts) - 1), np.diff(self.firsts))

    def priors(self, model: StateSpaceModel, rows: Array, values: Array, extents: Array) -> Array:
        """Return the means and variances (rows, 2, d, lanes) of a restart at each of these `rows`.

        Each lane has a row of `values`, and an extent (2, d) in `extents`. `values` may also be (rows, lanes, size).
        """
        if not len(rows):  # as in most of a particle filter's calls, which are of one substep
            return np.empty((0, 2, extents.shape[2], len(extents)))
        guesses, (centre, spread) = self.guesses[rows, :, None], extents.transpose(1, 2, 0)
        priors = np.stack([np.where(np.isnan(guesses), centre, guesses), (self.widths[rows, :, None] * spread) ** 2], 1)
        if (is_start := self.starts[rows] >= 0).any():
            own = model.values_of(model.initial, values[is_start] if values.ndim == 3 else values)
            stated = model.initial.moments(self.forcing[rows[is_start]], own)
            priors[is_start] = np.where(np.isnan(stated[0, :, None]), priors[is_start], stated.swapaxes(0, 1))
        return np.ascontiguousarray(priors)


def schedule_of(model: StateSpaceModel, runs: list[Run], stops: Sequence[float] | Array = ()) -> Schedule:
    """Lay out the runs for `model`, with substeps no longer than its `step`, and with further rows at `stops`."""
    model.initial.require_near(runs, _MOST_LEAD_SUBSTEPS * model.step)
    whole, marks = zip(*(_with_stops(model, run, stops) for run in runs), strict=True)
    forcing = np.concatenate([np.column_stack([run.inputs, run.t]) for run in whole])
    change = np.diff(forcing, axis=0, append=forcing[-1:])
    if model.held_inputs:
        change[:, :-1] = 0
    starts, widths = np.full(len(forcing), -1), np.ones((len(forcing), len(model.variables.states)), dtype=np.int8)
    firsts = np.cumsum([0, *map(len, whole)])
    if model.initial.stated:
        starts[firsts[:-1]] = np.arange(len(runs))
    for column, state in model.observation.shown.items():
        widths[~np.isnan(np.concatenate([run.values[:, column] for run in whole])), state] = WIDE_PRIOR
    pairs, curve = list(zip(whole, marks, strict=True)), model.input_curve
    shutters = [_shutter(run.t, is_row) for run, is_row in pairs if model.observation.averaged]
    return Schedule(
        forcing,
        change,
        np.concatenate([curve.spline_coefficients(run.t, run.inputs, run.spline_coefficients) for run in whole]),
        np.concatenate([_substeps(model, run) for run in whole]),
        np.concatenate([model.events.fires(run.t, run.inputs, is_row) for run, is_row in pairs]),
        np.concatenate(shutters or [np.empty((0, 2))]),
        starts,
        np.concatenate([model.observation.rough_states(run) for run in whole]),
        widths,
        firsts,
        np.flatnonzero(np.concatenate(marks)),
    )


def _with_stops(model: StateSpaceModel, run: Run, stops: Sequence[float] | Array) -> tuple[Run, Array]:
    """Return `run` with filled inputs, and rows for its start, its events and the `stops`; and mark its own rows."""
    time, inputs = model.initial.time, run.filled_inputs()
    is_early = time is not None and abs(time - run.t[0]) > 1e-9 * (run.t[-1] - run.t[0])
    lead = np.array([time] if is_early else [], dtype=float)
    of_events = model.events.missing_times(np.append(lead, run.t)) if model.events else ()
    if not len(times := np.array(sorted({*lead, *stops, *of_events}))):
        return Run(run.t, run.values, inputs, run.spline_coefficients), np.ones(len(run), dtype=bool)
    order = np.argsort(t := np.concatenate([times, run.t]), kind="stable")
    values = np.concatenate([np.full((len(times), run.values.shape[1]), np.nan), run.values])
    inputs = np.concatenate([model.input_curve.at(times, run.t, inputs), inputs])
    return Run(t[order], values[order], inputs[order]), order >= len(times)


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


def _shutter(t: Array, is_row: Array) -> Array:
    ends, following = np.append(t[0], t[is_row]), np.cumsum(is_row) - is_row + 1
    return np.column_stack([ends[following] - t, ends[following] - ends[following - 1]])
