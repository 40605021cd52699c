"""Move a model's values to a likelihood's optimum, keeping its form."""

from functools import partial

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.data.sampling import stretches
from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.inference.likelihoods.rollout import shapes_forecasts
from hybridsde.inference.optimiser import NoiseScales, Objective, Quadratic
from hybridsde.inference.scoring import Optimum, ScoredLikelihood
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.parameters import ParameterSpace

_NOISE_ROWS = 3000


def maximise(
    likelihood: ScoredLikelihood,
    model: StateSpaceModel,
    scales: NoiseScales,
    steps: int = 60,
    ridge: Array | float = 0.0,
) -> Optimum:
    """Fit all the values, in at most so many `steps`. The criterion charges nothing for the terms."""

    def quadratic(values: Array) -> Quadratic:
        return likelihood.quadratic(model.at(values), scales.units(model.space, values))

    objective = Objective(model.space, partial(likelihood.deviances, model), quadratic, scales, ridge)
    values, found, settled, _ = objective.minimise(model.values, steps)
    return Optimum(model.at(values), found, found.deviance, settled)


def fit_noise(model: StateSpaceModel, runs: list[Run], scales: NoiseScales) -> Optimum:
    """Fit the noise and the measurement error by the filter, with the drift held. The quadratic is in those alone."""
    sample = stretches(runs, _NOISE_ROWS, 500, bool(model.initial.stated))
    likelihood, moving = FilterLikelihood(model, sample), ~shapes_forecasts(model)

    def whole(rows: Array) -> Array:
        values = np.tile(model.values, (*rows.shape[:-1], 1))
        values[..., moving] = rows
        return values

    def quadratic(row: Array) -> Quadratic:
        return likelihood.quadratic(model.at(whole(row)), scales.units(model.space, whole(row)), moving)

    if not moving.any():
        return Optimum(model, Quadratic(0.0, np.empty((0, 0)), np.empty(0)), 0.0, True)
    space = ParameterSpace(model.space.parameters[j] for j in np.flatnonzero(moving))
    objective = Objective(space, lambda rows: likelihood.deviances(model, whole(rows)), quadratic, scales)
    row, found, settled, _ = objective.minimise(model.values[moving], 25, tolerance=0.5)
    return Optimum(model.at(whole(row)), found, found.deviance, settled)
