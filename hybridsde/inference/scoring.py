"""Fisher scoring: maximise a likelihood for one set of terms, and move between such sets."""

from dataclasses import dataclass, replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.likelihoods.maximum import Maximisable, Optimum, objective_of
from hybridsde.inference.optimiser import NoiseScales, Objective
from hybridsde.inference.problem import Problem
from hybridsde.model.drift import Drift
from hybridsde.model.model import StateSpaceModel


@dataclass(frozen=True)
class FisherScoring:
    """Fits models whose terms come from the problem's library.

    Attributes:
        ridge: as in a `Selection`.
        logarithmic: whether named parameters without a prior keep their signs and move by factors.
    """

    problem: Problem
    likelihood: Maximisable
    scales: NoiseScales
    ridge: Array | None = None
    logarithmic: bool = False

    def support(self, model: StateSpaceModel) -> Array:
        """Mark the library's terms that `model` has."""
        return self.problem.library.support_of(model.drift.terms)

    def penalty(self, model: StateSpaceModel) -> float:
        """Return what the model's terms cost."""
        return self.problem.library.cost(self.support(model), self.likelihood.count)

    def with_support(self, model: StateSpaceModel, support: Array, drift: Drift | None = None) -> StateSpaceModel:
        """Give `model` the terms of `support`, with new ones at zero.

        `drift` may give the support's drift if it is already made.
        """
        if np.array_equal(support, self.support(model)):
            return model
        return model.with_parts(drift=drift or model.drift.with_terms(self.problem.library.chosen(support)))

    def objective(self, model: StateSpaceModel) -> Objective:
        """Build the objective over the values of `model`: the likelihood times the priors."""
        ridge = np.zeros(len(model.space))
        if self.ridge is not None:
            ridge[model.drift.coefficients] = self.ridge[self.support(model)]
        logs = self.logarithmic & np.isinf(model.space.sd) & model.space.is_named
        return replace(objective_of(self.likelihood, model, self.scales), ridge=ridge, logarithmic=logs)

    def best_of(self, model: StateSpaceModel, rows: Array) -> tuple[StateSpaceModel, float]:
        """Move `model` to the best of some `rows` of values. Also returns its criterion."""
        deviances = self.objective(model).deviances(rows)
        return model.at(rows[deviances.argmin()]), float(deviances.min()) + self.penalty(model)

    def maximise(
        self, model: StateSpaceModel, iterations: int = 60, give_up_above: float = np.inf, tolerance: float = 0.02
    ) -> Optimum:
        """Fit the values of `model`.

        The fit stops early once the criterion has no prospect of getting below `give_up_above`.
        """
        penalty = self.penalty(model)
        found = self.objective(model).minimise(model.values, iterations, give_up_above - penalty, tolerance)
        criterion = found.quadratic.deviance + penalty
        return Optimum(model.at(found.values), found.quadratic, criterion, found.settled, found.iterations)
