"""Runs laid end to end, in the arrays that a filter steps through."""

from typing import NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.grid import pauses
from hybridsde.data.run import Run, bridged
from hybridsde.model.variables import Variables
from hybridsde.solvers.schemes import substep_counts

_HIDDEN_PAUSE = 1000


class FilterInputs(NamedTuple):
    """Attributes:
    measured: (rows, measured states).
    forcing, change: the inputs and time at each row, and their change up to the next.
    substeps: those that lead to each row. At 0 the filter restarts: at a run's start, and after a pause.
    guesses: (rows, states), rough values to restart from; NaN where there is none.
    """

    measured: Array
    forcing: Array
    change: Array
    substeps: Array
    guesses: Array


def filter_inputs(runs: list[Run], variables: Variables, step: float, held_inputs: bool) -> FilterInputs:
    forcing = np.concatenate([np.column_stack([run.filled_inputs(), run.t]) for run in runs])
    change = np.diff(forcing, axis=0, append=forcing[-1:])
    if held_inputs:
        change[:, :-1] = 0
    substeps = np.concatenate([_substeps(run, step, bool(variables.hidden)) for run in runs])
    guesses = np.concatenate([rough_states(run, variables) for run in runs])
    return FilterInputs(
        np.array(np.concatenate([run.values for run in runs]), order="C"), forcing, change, substeps, guesses
    )


def _substeps(run: Run, step: float, hidden: bool) -> Array:
    """Nothing is carried into the first measured row, or across a long stretch without measurements."""
    substeps = np.append(0, substep_counts(np.diff(run.t), step))
    seen = np.flatnonzero(~np.isnan(run.values).all(axis=1))
    if len(seen):
        substeps[: seen[0] + 1] = 0
        # A restart costs a measured state one step, but a hidden state everything that was known of it.
        substeps[seen[1:][pauses(run.t[seen], _HIDDEN_PAUSE) if hidden else pauses(run.t[seen])]] = 0
    return substeps


def rough_states(run: Run, variables: Variables, width: float = 0) -> Array:
    """The measurements bridged and, if `width` in rows is given, smoothed; their slopes as velocities."""
    positions = bridged(run.t, run.values)
    if width:
        from scipy.ndimage import gaussian_filter1d

        # Mirrored through its ends, a trend stays a trend.
        margin = min(int(4 * width) + 1, len(run) - 1)
        padded = np.pad(positions, [(margin, margin), (0, 0)], "reflect", reflect_type="odd")
        positions = gaussian_filter1d(padded, width, axis=0)[margin : margin + len(run)]
    states = np.full((len(run), len(variables.states)), np.nan)
    states[:, : positions.shape[1]] = positions
    if variables.order == 2 and len(run) > 1:
        states[:, variables.velocities] = np.gradient(positions, run.t, axis=0)
    return states
