"""Sample paths through a model's events, by a simulator that knows none."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from hybridsde.arrays import Array
from hybridsde.model.model import StateSpaceModel
from hybridsde.solvers.compiled.simulation import Members, TimeGrid


def through_events(
    simulate: Callable[[Members, TimeGrid], Array], model: StateSpaceModel, members: Members, grid: TimeGrid
) -> Array:
    """Return the states (paths, times, d) along `grid`, before each time's events.

    `simulate` is called for each stretch between two events, or between rows that share a time.
    """
    events, is_row = model.events, np.ones(len(grid.t), dtype=bool) if grid.is_row is None else grid.is_row
    if len(times := events.missing_times(grid.t)):
        at = np.searchsorted(grid.t, times)
        t, inputs = np.insert(grid.t, at, times), np.insert(grid.inputs, at, model.input_curve.at(times, *grid[:2]), 0)
        finer = TimeGrid(t, inputs, np.insert(grid.substeps, at - 1, grid.substeps[at - 1]), grid.scheme)
        found = through_events(simulate, model, members, finer._replace(is_row=np.insert(is_row, at, False)))
        return np.delete(found, at + np.arange(len(at)), axis=1)
    fires, is_still = events.fires(grid.t, grid.inputs, is_row), np.diff(grid.t) == 0
    if not fires[:-1].any() and not is_still.any():
        return simulate(members, grid)
    spline = model.input_curve.spline_coefficients(grid.t, grid.inputs, grid.spline_coefficients)
    paths, values = np.repeat(members.starts[:, None], len(grid.t), axis=1), model.values_of(events, members.values)
    cuts = np.flatnonzero(fires[:-1].any(axis=1) | np.diff(is_still, prepend=~is_still[0]))
    for first, last in pairwise([*cuts, len(grid.t) - 1]):
        starts = events.applied(fires[first], paths[:, first], np.append(grid.inputs[first], grid.t[first]), values)
        rows = slice(first, last + 1)
        part = TimeGrid(grid.t[rows], grid.inputs[rows], grid.substeps[first:last], grid.scheme, spline[rows])
        found = starts[:, None] if is_still[first] else simulate(members._replace(starts=starts), part)[:, 1:]
        paths[:, first + 1 : last + 1] = found
    return paths
