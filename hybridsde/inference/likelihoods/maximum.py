"""Maximise any likelihood that has a quadratic approximation, over all of a model's values or some of them."""

from dataclasses import replace
from itertools import compress
from typing import NamedTuple, Protocol

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.optimiser import NoiseScales, Objective, Quadratic
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.parameters import ParameterSpace


class Maximisable(Protocol):
    """What the optimiser, and term selection on top of it, ask of a likelihood. The trapezoid has its own solver."""

    @property
    def count(self) -> int:
        """How many independent rows it scores."""

    def deviances(self, model: StateSpaceModel, values: Array) -> Array:
        """Return −2 ln L for each row of `values`; infinite where it is undefined."""

    def quadratic(self, model: StateSpaceModel, units: Array, moving: Array | slice = slice(None)) -> Quadratic:
        """Approximate it at the model's values, in those that are `moving`. `units` are those of `NoiseScales`."""

    def typical_points(self, model: StateSpaceModel) -> Array:
        """Return points (variables, n) near the data."""


class Optimum(NamedTuple):
    """Where the optimiser stopped. `quadratic` includes the priors, and `criterion` also any costs of terms."""

    model: StateSpaceModel
    quadratic: Quadratic
    criterion: float
    settled: bool
    iterations: int = 0


def objective_of(
    likelihood: Maximisable, model: StateSpaceModel, scales: NoiseScales, free: Array | None = None
) -> Objective:
    """Return the likelihood times the priors, over the values that `free` marks, with the others held."""
    moving = slice(None) if free is None else free
    space = model.space if free is None else ParameterSpace(compress(model.space.parameters, free))

    def whole(rows: Array) -> Array:
        values = np.tile(model.values, (*rows.shape[:-1], 1))
        values[..., moving] = rows
        return values

    def quadratic(row: Array) -> Quadratic:
        return likelihood.quadratic(model.at(values := whole(row)), scales.units(model.space, values), moving)

    return Objective(space, lambda rows: likelihood.deviances(model, whole(rows)), quadratic, scales)


def maximise(
    likelihood: Maximisable,
    model: StateSpaceModel,
    scales: NoiseScales,
    iterations: int = 60,
    ridge: Array | float = 0.0,
    free: Array | None = None,
    tolerance: float = 0.02,
    give_up_above: float = np.inf,
) -> Optimum:
    """Fit the values that `free` marks, by default all. The quadratic is in those alone, and no term is charged.

    `ridge` is as in an `Objective`, and the last two are as in its `minimise`.
    """
    if free is not None and not free.any():
        return Optimum(model, Quadratic(0.0, np.empty((0, 0)), np.empty(0)), 0.0, True)
    objective, values = replace(objective_of(likelihood, model, scales, free), ridge=ridge), model.values.copy()
    moving = slice(None) if free is None else free
    values[moving], quadratic, settled, taken = objective.minimise(values[moving], iterations, give_up_above, tolerance)
    return Optimum(model.at(values), quadratic, quadratic.deviance, settled, taken)
