"""The particle filter, and the states that it finds.

A column that is linear in the states and has a normal error weights each particle's last Gaussian substep, and then
conditions it. That is the optimal proposal, and holds for an exact measurement too. Any other column, and a reading
past a limit, weights drawn states by its exact density.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.model.model import StateSpaceModel
from hybridsde.progress import progress
from hybridsde.solvers.compiled.draws import resample
from hybridsde.solvers.compiled.simd import WIDTH
from hybridsde.solvers.filter_inputs import FilterInputs
from hybridsde.solvers.particle_cloud import Cloud

_HELD = 2e7  # numbers that the smoother holds at once
_LAGS = (20, 150)  # the fewest and the most later rows on which it rests


class Row(NamedTuple):
    """What the particles find at one row. Lanes are the groups laid end to end.

    Attributes:
        log_density: (groups,), of the row given those before it.
        effective: (groups,), the effective number of particles.
        states: (d, lanes), of equal weights. The next row overwrites them.
        parents: (lanes,), their places at the row before.
        innovations, log_weights: of the particles before resampling, and their weights before each column is read.
    """

    log_density: Array
    effective: Array
    states: Array
    parents: Array
    innovations: Array
    log_weights: Array


def particle_filter(
    model: StateSpaceModel,
    values: Array,
    inputs: FilterInputs,
    count: int,
    rng: np.random.Generator,
    shared: bool = False,
) -> Iterator[Row]:
    """Read the rows one by one, with a group of about `count` particles for each row of `values`."""
    count, d = -(-count // WIDTH) * WIDTH, len(model.variables.states)
    cloud, lanes, spreads = Cloud(model, values, inputs, count, rng, shared), len(values) * count, model.extent[1]
    for row in progress(range(len(inputs.measured)), "Filtering"):
        with np.errstate(all="ignore"):
            cloud.move(row)
            is_conjugate = cloud.is_conjugate & ~np.isinf(inputs.edges[row : row + 1]).any(axis=(0, 2))
            found = _weigh(cloud, inputs, row, is_conjugate)
            log_weights = np.where(np.isfinite(cloud.log_weights), cloud.log_weights, -np.inf).reshape(-1, count)
            highest = log_weights.max(axis=1, keepdims=True)
            weights = np.where(highest > -np.inf, np.exp(log_weights - highest), 1)
            level = weights.mean(axis=1, keepdims=True)
            # Along the state that is most uncertain, close weights choose close particles.
            widest = np.argmax(np.nan_to_num(cloud.mean[:d, :count].std(axis=1) / spreads))
            order, parents = cloud.mean[widest].reshape(-1, count).argsort(axis=1), np.empty(lanes, dtype=np.int64)
            resample(weights / level, order, np.resize(rng.random(1 if shared else len(values)), len(values)), parents)
            cloud.take(parents)
            if is_conjugate[inputs.scored[row]].all():
                cloud.draw()
        effective = count * level[:, 0] ** 2 / np.mean(weights**2, axis=1) * (highest[:, 0] > -np.inf)
        yield Row((highest + np.log(level))[:, 0], effective, cloud.mean[:d], parents, *found)


def _weigh(cloud: Cloud, inputs: FilterInputs, row: int, is_conjugate: Array) -> tuple[Array, Array]:
    """Weight the particles by a row. Return its innovations (3, columns, lanes), and the weights before each column."""
    measured, observation = inputs.measured[row], cloud.model.observation
    innovations, before = np.split(np.zeros((4, len(measured), len(cloud.log_weights))), [3])
    for needs_points in (False, True):
        if not (own := inputs.scored[row] & (is_conjugate != needs_points)).any():
            continue
        if needs_points:
            cloud.draw()
        found = cloud.measure(row, np.where(own, measured, np.nan))
        errors, variances = inputs.as_normal(observation, found, cloud.of_observation, slice(row, row + 1))
        for column in np.flatnonzero(own):
            innovations[:, column], before[0, column] = [each[0, column] for each in found], cloud.log_weights
            error, variance = errors[0, column], variances[0, column]
            cloud.log_weights -= (error**2 / variance + np.log(2 * np.pi * variance)) / 2
    return innovations, before[0]


def filtered_moments(model: StateSpaceModel, inputs: FilterInputs) -> tuple[Array, Array]:
    """Return the states' means (rows, d) and covariances at the model's values, each given the rows up to its own."""
    rows = particle_filter(model, model.repeated(1), inputs, model.particles, np.random.default_rng(0))
    means, covariances = zip(
        *((row.states.mean(axis=1), np.atleast_2d(np.cov(row.states))) for row in rows), strict=True
    )
    return np.array(means), np.array(covariances)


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
