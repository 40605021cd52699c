"""A model's estimate of its states along some runs: filtered, and smoothed by Rauch–Tung–Striebel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.errors import FitError
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.observation import Innovations
from hybridsde.solvers.compiled.filter import Filter, Moments
from hybridsde.solvers.compiled.kernel import in_place
from hybridsde.solvers.filter_inputs import FilterInputs, filter_inputs
from hybridsde.solvers.filters import filter_for, filters_by_run
from hybridsde.solvers.run_effects import own_values

_ROWS_AT_A_TIME = 500
_OUTLYING = 6  # standard deviations of a prediction with the error's scale as its sd


class FilterPass(NamedTuple):
    """All that one pass of the filter finds, for each row of its `inputs`. The innovations have one lane."""

    inputs: FilterInputs
    moments: Moments
    innovations: Innovations


def final_states(model: StateSpaceModel, run: Run, values: Array) -> tuple[Array, Array]:
    """Return the filtered means (rows, d) and covariances at the end of `run`, for each row of `values`.

    The mean is NaN where the filter diverged.

    A model with a part that has no formula is filtered once, at its own values.
    """
    own = slice(len(model.variables.states))
    if not model.is_symbolic:
        moments = filtered(model, [run]).moments
        return np.tile(moments.mean[-1, own], (len(values), 1)), moments.covariance[-1, own, own]
    running = Filter(model, values, inputs := filter_inputs(model, [run]))
    for first in range(0, len(inputs.measured), _ROWS_AT_A_TIME):
        running.innovations(first, min(first + _ROWS_AT_A_TIME, len(inputs.measured)))
    mean, covariance = running.mean[own].T, np.moveaxis(running.covariance[own, own], -1, 0)
    lost = ~np.isfinite(covariance.sum(axis=(1, 2)))
    return np.where(lost[:, None], np.nan, mean), np.where(lost[:, None, None], 0, covariance)


def filtered(
    model: StateSpaceModel, runs: list[Run], rng: np.random.Generator | None = None, stops: Sequence[float] | Array = ()
) -> FilterPass:
    """Run the filter along `runs`, at the model's values, or at each run's `own_values`, which `rng` may draw."""
    inputs = filter_inputs(model, runs, stops)
    if model.variation.varying:
        filters = filters_by_run(model, own_values(model, inputs, rng).values[:, None], inputs, recording=True)
        passes = [(each.moments, each.innovations(0, len(each.inputs.measured))) for each in filters]
        joined = ([np.concatenate(part) for part in zip(*each, strict=True)] for each in zip(*passes, strict=True))
        found = FilterPass(inputs, Moments(*next(joined)), Innovations(*next(joined)))
    else:
        running = filter_for(model)(model, model.repeated(1), inputs, recording=True)
        found = FilterPass(inputs, running.moments, running.innovations(0, len(inputs.measured)))
    if not np.isfinite(found.moments.mean).all():
        raise FitError("The model cannot follow this data: its filter diverged. Check the data's units and columns.")
    return found


def smoothed(found: FilterPass) -> tuple[Array, Array]:
    """Return the means (rows, d) and covariances (rows, d, d) of the states at the data's rows, given all of those."""
    moments, rows, own = found.moments, found.inputs.data_rows, slice(found.inputs.guesses.shape[1])
    sds = np.sqrt(np.einsum("kii->ki", moments.predicted[1:]).clip(0))[:, :, None]
    units = np.where(sds > 0, sds, 1)
    crossed = moments.transition[1:] @ moments.covariance[:-1] / units
    correlations = moments.predicted[1:] / (units * units.mT) + 1e-12 * np.eye(units.shape[1])
    gains = np.linalg.solve(correlations, crossed) / units
    mean, covariance = moments.mean.copy(), moments.covariance.copy()
    _backwards(np.ascontiguousarray(gains.mT), moments.predicted_mean, moments.predicted, mean, covariance)
    return mean[rows, own], covariance[rows, own, own]


def outlying(model: StateSpaceModel, found: FilterPass, distances: Array | float = np.inf) -> Array:
    """Mark the measurements (rows, columns) with a heavy-tailed error that lie far from their prediction.

    Their `distances` from another estimate must be as large. A first reading that the filter dropped counts too.
    """
    errors, variances = (each[found.inputs.data_rows, :, 0] for each in found.innovations[:2])
    is_heavy = model.observation.scale_mixture(model.values_of(model.observation)[None])[0, 0, :, 0] < 1
    is_dropped = np.isnan(found.inputs.measured[found.inputs.data_rows]) & (distances > 0) & (not model.initial.stated)
    return is_heavy & (is_dropped | (np.minimum(np.abs(errors), distances) > _OUTLYING * np.sqrt(variances)))


def draw_states(mean: Array, covariance: Array, rng: np.random.Generator) -> Array:
    """Draw one state for each row of `mean`. The covariances may be singular, and in any units."""
    units = np.sqrt(np.maximum(np.einsum("...ii->...i", covariance), 1e-300))[..., None]
    sizes, directions = np.linalg.eigh(np.clip(covariance / units / units.mT, -1, 1))
    normal = rng.standard_normal(mean.shape) * np.sqrt(np.maximum(sizes, 0))
    return mean + (units * (directions @ normal[..., None]))[..., 0]


@in_place
def _backwards(gains: Array, predicted_mean: Array, predicted: Array, mean: Array, covariance: Array) -> None:
    d = mean.shape[1]
    for k in range(len(gains) - 1, -1, -1):
        for i in range(d):
            for a in range(d):
                mean[k, i] += gains[k, i, a] * (mean[k + 1, a] - predicted_mean[k + 1, a])
                for j in range(d):
                    for b in range(d):
                        change = covariance[k + 1, a, b] - predicted[k + 1, a, b]
                        covariance[k, i, j] += gains[k, i, a] * change * gains[k, j, b]
