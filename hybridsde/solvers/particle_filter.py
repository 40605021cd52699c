"""The particle filter, and the states that it finds.

A column that is linear in the states and has a normal error weights each particle's last Gaussian substep, and then
conditions it. That is the optimal proposal, and holds for an exact measurement too. Any other column, and a reading
that is an interval, weights drawn states by its exact density. The Kalman filter's update then guides the draws, so
that a sharp sensor does not leave only a few of them. Counts go without, since it is a poor guide to a small one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.model.jumps import NO_JUMPS
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.observation import Innovations
from hybridsde.progress import progress
from hybridsde.solvers.compiled.simd import WIDTH
from hybridsde.solvers.filter_inputs import filter_inputs
from hybridsde.solvers.particle_cloud import Cloud

_SHARPEST = 1e-200  # the variance of an exact sensor, so that a point lies inside its interval or outside
_HELD = 2e7  # numbers that the smoother holds at once
_LAGS = (20, 150)  # the fewest and the most later rows on which it rests


class Row(NamedTuple):
    """What the particles find at one row of the `filter_inputs`. Lanes are the groups laid end to end.

    Attributes:
        log_density: (groups,), of the row given those before it.
        effective: (groups,), the effective number of particles.
        parents: (lanes,), the particles' places at the row before.
        states, values: (d, lanes) and (lanes, values), of equal weights. The next row overwrites them.
        predictions: (4, columns, lanes): the fields of `Innovations`, and the log weights before a column is read.
    """

    log_density: Array
    effective: Array
    parents: Array
    states: Array
    values: Array
    predictions: Array


def particle_filter(
    model: StateSpaceModel, values: Array, runs: list[Run], count: int, rng: np.random.Generator, streams: int = 0
) -> Iterator[Row]:
    """Read the rows one by one, with a group of about `count` particles for each row of `values`.

    The groups take turns among so many `streams` of random numbers. By default each has its own.
    """
    data = filter_inputs(model.with_parts(jumps=NO_JUMPS), runs)  # beside jumps, the Kalman filter drops the intervals
    rows = progress(range(len(data.measured)), "Filtering")
    for run in runs:
        cloud = Cloud(model, values, data, run, -(-count // WIDTH) * WIDTH, rng, streams or len(values))
        for interval, row in zip(cloud.intervals, rows, strict=False):
            with np.errstate(all="ignore"):
                cloud.move(interval)
                found = _read(cloud, row)
            yield found


def _read(cloud: Cloud, row: int) -> Row:
    """Weight the particles by a row, resample them, and leave them as points."""
    data, scored, own = cloud.data, cloud.data.scored[row], (cloud.mean, cloud.covariance)
    conjugate = scored & cloud.is_conjugate & np.isnan(data.edges[row : row + 1]).all(axis=(0, 2))
    others, predictions = scored & ~conjugate, np.zeros((4, len(scored), len(cloud.values)))
    if not scored.all():  # a measurement that does not count still sets a state that restarts
        cloud.measure(row, ~scored, *own)
    if conjugate.any():
        predictions[:, conjugate] = _weigh(cloud, row, conjugate, cloud.measure(row, conjugate, *own))
    if (guided := others & ~cloud.is_count).any():
        guide, predictions[3, guided] = [each.copy() for each in own], cloud.log_weights
        predictions[:3, guided] = cloud.measure(row, guided, *guide)[:, guided]
        cloud.draw_near(*guide)
    elif others.any():
        cloud.draw()
    if others.any():
        at_points = cloud.measure(row, others, *(each.copy() for each in own))
        at_points[1] += _SHARPEST
        predictions[:, others & ~guided] = _weigh(cloud, row, others, at_points)[:, ~guided[others]]
    resampled = cloud.resample()
    if not others.any():
        cloud.draw()
    return Row(*resampled, cloud.mean[: len(cloud.model.variables.states)], cloud.values, predictions)


def _weigh(cloud: Cloud, row: int, columns: Array, found: Array) -> Array:
    """Weight the particles by the innovations that were `found` in these `columns`, and return their `predictions`."""
    observation, values = cloud.model.observation, cloud.values[:: cloud.stride]
    # Particles of equal values pass as rows, so that an error's distribution is set up once for them all.
    by_values = Innovations(*found.reshape(3, len(columns), len(values), -1).transpose(0, 3, 1, 2))
    of_errors = cloud.model.values_of(observation, values)
    errors, variances = cloud.data.as_normal(observation, by_values, of_errors, slice(row, row + 1))
    densities = -(errors**2 / variances + np.log(2 * np.pi * variances))[:, columns].transpose(1, 2, 0) / 2
    weights = np.cumsum([cloud.log_weights, *densities.reshape(len(densities), -1)], axis=0)
    cloud.log_weights = weights[-1]
    return np.array([*found[:, columns], weights[:-1]])


def filtered_moments(model: StateSpaceModel, runs: list[Run]) -> tuple[Array, Array]:
    """Return the states' means (rows, d) and covariances at the model's values, each given the rows up to its own."""
    rows = particle_filter(model, model.repeated(1), runs, model.particles, np.random.default_rng(0))
    means, covariances = zip(*((row.states.mean(axis=1), np.cov(row.states)) for row in rows), strict=True)
    return np.array(means), np.reshape(covariances, (*np.shape(means), -1))


def smoothed_moments(rows: Iterator[Row], groups: int) -> tuple[Array, Array]:
    """Return the mean and the variance (2, rows, groups, d) of the states, given many later rows; and each ln L.

    The particles' ancestors are traced back in blocks, since those of long ago are few.
    """
    found: list[Array] = []
    held: list[tuple[Array, Array]] = []
    total = np.zeros(groups)

    def traced() -> list[Array]:
        places, moments = np.arange(len(held[0][1])), []
        for states, parents in reversed(held):
            own, places = states[:, places].reshape(len(states), groups, -1), parents[places]
            moments.append(np.array([own.mean(axis=-1).T, own.var(axis=-1).T]))
        return moments[::-1]

    for row in rows:
        held.append((row.states.copy(), row.parents))
        total += row.log_density
        if len(held) > 2 * (lag := int(np.clip(_HELD / (4 * row.states.size), *_LAGS))):
            found, held = found + traced()[:lag], held[lag:]
    return np.stack(found + traced(), axis=1), total
