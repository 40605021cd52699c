"""The best values for one support of a `Regression`, with their covariance."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from hybridsde.arrays import Array
from hybridsde.inference.least_squares import bounded_least_squares
from hybridsde.inference.problem import Problem
from hybridsde.inference.regression import Regression
from hybridsde.model.noise import amplitude_of, gaussian_deviance

_REWEIGHTINGS = 4


@dataclass(frozen=True)
class Solution:
    """The estimate for one support.

    Attributes:
        values, covariance: of the free physics parameters, then the support's coefficients.
        scatter: the covariance of the residuals, per unit time.
        deviance: −2 ln L as selection sees it: only what the instruments explain counts against a support.
    """

    values: Array
    covariance: Array
    scatter: Array
    deviance: float


def solve(
    problem: Problem, regression: Regression, support: Array, ridge: Array | None = None, linear_only: bool = False
) -> Solution:
    """Solve by generalised least squares, alternating with the noise that weights it.

    Args:
        ridge: as in a `Selection`.
        linear_only: holds at the anchor the physics parameters that do not enter linearly, so that the result is exact.
    """
    system = _System(problem, regression, support, ridge, linear_only)
    scatter = regression.unexplained / regression.count
    coupled = problem.noise_kind == "full" or len(problem.known.free) > 0
    for _ in range(_REWEIGHTINGS if coupled else 2):
        change, covariance = system.solve(amplitude_of(regression.floored(scatter), problem.noise_kind))
        weights = system.weights(change)
        residuals = regression.targets - np.einsum("src,cs->rs", regression.regressors, weights)
        scatter = residuals.T @ residuals / regression.count + np.diag(regression.rounding)
    misfit = regression.projected - np.einsum("src,cs->rs", regression.design, weights)
    seen = regression.floored(regression.unexplained / regression.count) + misfit.T @ misfit / regression.count
    values = change + np.append(regression.anchor, np.zeros(support.sum()))
    deviance = gaussian_deviance(seen, problem.noise_kind, regression.count)
    return Solution(
        values, covariance, scatter, deviance + float(problem.known.space.prior_deviance(values[: system.free]))
    )


class _Group(NamedTuple):
    """States that are solved together. Their `rows` (states, rows, unknowns + 1) and `priors` end with the target."""

    states: Array
    unknowns: Array
    rows: Array
    priors: Array
    limits: Array
    names: list[object]

    def solve(self, noise: Array) -> tuple[Array, Array]:
        whitened = blas.dtrsm(
            1.0, noise[self.states[:, None], self.states], self.rows.reshape(len(self.states), -1), lower=True
        )
        system = np.vstack([whitened.reshape(-1, len(self.unknowns) + 1), self.priors])
        return bounded_least_squares(system[:, :-1], system[:, -1], self.limits, self.names)


class _System:
    """The unknowns are the physics parameters' changes from the anchor, then the coefficients."""

    def __init__(
        self, problem: Problem, regression: Regression, support: Array, ridge: Array | None, linear_only: bool
    ) -> None:
        self.problem, self.regression = problem, regression
        self.free = len(problem.known.free)
        self.moving = problem.known.linear if linear_only else np.ones(self.free, dtype=bool)
        self.states, self.terms = np.nonzero(support)
        self.ridge = np.zeros(len(self.terms)) if ridge is None else ridge[support]
        self.size = self.free + len(self.terms)

    def weights(self, change: Array) -> Array:
        """Arrange `change` as (columns, states): the coefficient of each column in each state's drift."""
        weights = np.zeros((self.regression.design.shape[2], len(self.regression.slope_columns)))
        weights[self.terms, self.states] = change[self.free :]
        for state, columns in enumerate(self.regression.slope_columns):
            np.add.at(weights[:, state], columns, change[: self.free])
        return weights

    def solve(self, noise: Array) -> tuple[Array, Array]:
        change, covariance = np.zeros(self.size), np.zeros((self.size, self.size))
        for group in self._prepared_groups:
            block = group.unknowns[:, None], group.unknowns
            change[group.unknowns], covariance[block] = group.solve(noise)
        return change, covariance

    @cached_property
    def _prepared_groups(self) -> list[_Group]:
        groups = []
        for states, shares_physics in self._groups():
            is_own = (self.states[:, None] == states).any(axis=1)
            if len(unknowns := np.flatnonzero(np.append(self.moving & shares_physics, is_own))):
                groups.append(self._group(states, unknowns))
        return groups

    def _groups(self) -> list[tuple[Array, bool]]:
        """Group the states that share parameters or noise. Each other state is a group of its own."""
        coupled = (self.regression.slope_columns >= 0).any(axis=1) | (self.problem.noise_kind == "full")
        alone = [(np.array([state]), False) for state in np.flatnonzero(~coupled)]
        return [(np.flatnonzero(coupled), True), *alone] if coupled.any() else alone

    def _group(self, states: Array, unknowns: Array) -> _Group:
        regression, space = self.regression, self.problem.known.space
        free, own = unknowns[unknowns < self.free], unknowns[unknowns >= self.free] - self.free
        rows = np.stack(
            [
                np.column_stack(
                    [
                        regression.slopes(i)[:, free],
                        regression.design[i][:, self.terms[own]] * (self.states[own] == i),
                        regression.projected[:, i],
                    ]
                )
                for i in states
            ]
        )
        mean, limits = np.zeros(len(unknowns)), np.array([[-np.inf], [np.inf]]).repeat(len(unknowns), axis=1)
        mean[: len(free)] = (space.mean - regression.anchor)[free]
        limits[:, : len(free)] = (space.limits - regression.anchor)[:, free]
        prior_weights = np.append(1 / space.sd[free], self.ridge[own])
        priors = (np.column_stack([np.eye(len(unknowns)), mean]) * prior_weights[:, None])[prior_weights > 0]
        return _Group(states, unknowns, rows, priors, limits, [self._name(i) for i in unknowns])

    def _name(self, unknown: int) -> object:
        if unknown < self.free:
            return self.problem.known.free[unknown].name
        return self.problem.library.terms[self.terms[unknown - self.free]]
