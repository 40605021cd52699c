"""The part of a model that can be written down: physics, sparse terms and noise."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import sympy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.model.noise import Noise
from hybridsde.model.noise_law import Law, LawForm
from hybridsde.model.physics import KnownDrift
from hybridsde.symbolic.functions import derivative
from hybridsde.symbolic.tape import Tape


class Term(NamedTuple):
    state: int
    expression: Expr


class Drift:
    """The form of γ ∘ r + C Θ. Its *values* list the free physics parameters, then the terms' coefficients."""

    def __init__(self, known: KnownDrift, terms: list[Term]) -> None:
        self.known = known
        self.variables = known.variables
        self.terms = terms
        coefficients = [sympy.Dummy("c") for _ in terms]
        self.symbols = known.symbols + coefficients
        parts = [[row] for row in known.expressions]
        for coefficient, term in zip(coefficients, terms, strict=True):
            parts[term.state].append(coefficient * term.expression)
        self.expressions = [sympy.Add(*row) for row in parts]

    def __call__(self, points: Array, values: Array) -> Array:
        """Array (d, n) from points (variables, n)."""
        return self.tape(points, values) + (self.known.external.at(points) if self.known.external else 0)

    @property
    def limits(self) -> Array:
        """The lowest and the highest of each value, (2, values)."""
        unbounded = np.tile([[-np.inf], [np.inf]], len(self.terms))
        return np.hstack([self.known.limits, unbounded])

    @property
    def uses_time(self) -> bool:
        return any(row.has_free(self.variables.symbols[-1]) for row in self.expressions)

    @cached_property
    def tape(self) -> Tape:
        return Tape(self.expressions, self.variables.symbols + self.symbols)

    @cached_property
    def gradients(self) -> list[list[Expr]]:
        """Each state's drift by each variable."""
        return [[derivative(row, by) for by in self.variables.symbols] for row in self.expressions]

    @cached_property
    def _jacobian_tape(self) -> Tape:
        entries = [entry for row in self.gradients for entry in row[: len(self.expressions)]]
        return Tape(entries, self.variables.symbols + self.symbols)

    def jacobian(self, points: Array, values: Array) -> Array:
        """Array (n, d, d)."""
        d = len(self.expressions)
        jacobian = self._jacobian_tape(points, values).T.reshape(-1, d, d)
        return jacobian + self.known.external.slopes(points)[:d].T if self.known.external else jacobian

    @cached_property
    def _acceleration_tape(self) -> Tape:
        flow = [sympy.Dummy("rate") for _ in self.variables.names]
        rows = [sympy.Add(*[a * b for a, b in zip(row, flow, strict=True)]) for row in self.gradients]
        return Tape(rows, self.variables.symbols + flow + self.symbols)

    def acceleration(self, points: Array, input_rates: Array, values: Array) -> Array:
        """The drift's rate of change along the flow, (d, n)."""
        flow = np.vstack([self(points, values), *input_rates, np.ones(points.shape[1])])
        written = self._acceleration_tape(np.vstack([points, flow]), values)
        external = self.known.external
        return written + (external.slopes(points) * flow[:, None]).sum(axis=0) if external else written

    @cached_property
    def pullback_tape(self) -> Tape:
        """The derivatives of λ · drift by the states and then by the values. λ follows the values as arguments."""
        weights = [sympy.Dummy("λ") for _ in self.expressions]
        rows = [
            sympy.Add(*[weight * derivative(row, by) for weight, row in zip(weights, self.expressions, strict=True)])
            for by in self.variables.symbols[: len(weights)] + self.symbols
        ]
        return Tape(rows, self.variables.symbols + self.symbols + weights)

    def written(self, values: Array) -> list[Expr]:
        """The expressions with numbers in place of symbols."""
        numbers = dict(zip(self.symbols, map(sympy.Float, values.tolist()), strict=True))
        return [row.xreplace(numbers) for row in self.expressions]


@dataclass(frozen=True)
class Equations:
    """dh = drift(h, u, t; values) dt + G(h, u, t) dW.

    Attributes:
        covariance: of the values.
        extent: the centre and the spread of each state, (2, d): what a filter assumes before any measurement.
        step: the longest Runge–Kutta step with which to integrate.
        held_inputs: whether an input keeps its value until the next sample, or moves linearly towards it.
        euler_step: the step, if the model was fitted by Euler steps. Forecasts then take the same steps.
    """

    drift: Drift
    values: Array
    covariance: Array
    noise: Noise
    extent: Array
    step: float = np.inf
    held_inputs: bool = True
    euler_step: float | None = None

    @property
    def as_fitted(self) -> tuple[str, float]:
        """The scheme and the step under which the model predicts its data."""
        return ("rk4", self.step) if self.euler_step is None else ("euler", self.euler_step)

    @property
    def forms(self) -> tuple[Drift, LawForm | None]:
        return self.drift, self.noise.law.form if self.noise.law else None

    @property
    def errors(self) -> Array:
        return np.sqrt(self.covariance.diagonal())

    @cached_property
    def root(self) -> Array:
        return root_of(self.covariance)

    def with_law(self, law: Law, points: Array) -> Self:
        """The step is shortened until G changes by under a fifth in it, at most of the data's `points`."""
        steepness = np.nan_to_num(law.form.steepness_tape(points[:, :: points.shape[1] // 2000 + 1], law.values))
        substeps = np.clip(np.ceil(30 * self.step * np.quantile(np.abs(steepness), 0.9, axis=1).max() ** 2), 1, 16)
        return replace(self, noise=self.noise.with_law(law, points), step=float(self.step / substeps))

    def without_terms(self) -> Self:
        free = slice(len(self.drift.known.free))
        bare = Drift(self.drift.known, [])
        return replace(self, drift=bare, values=self.values[free], covariance=self.covariance[free, free])

    @property
    def physics_values(self) -> Array:
        return self.values[: len(self.drift.known.free)]

    @property
    def coefficients(self) -> Array:
        return self.values[len(self.drift.known.free) :]


def root_of(covariance: Array) -> Array:
    """The Cholesky factor: lower triangular, with root rootᵀ = covariance, even if that is singular."""
    units = np.where(covariance.diagonal() > 0, np.sqrt(covariance.diagonal()), 1)
    # From the eigenvectors, since Cholesky's method fails where rounding has made an eigenvalue negative.
    sizes, directions = np.linalg.eigh(covariance / np.outer(units, units))
    root = np.linalg.qr((directions * np.sqrt(np.maximum(sizes, 0))).T)[1].T
    return units[:, None] * root * np.where(root.diagonal() < 0, -1, 1)


def integration_step(
    drift: Drift, values: Array, points: Array, sampling_step: float, per_time_scale: float = 3
) -> float:
    """The sampling step, shortened to a fraction of the fastest time scale that the data visits."""
    jacobians = drift.jacobian(points[:, :: points.shape[1] // 500 + 1], values)
    rates = np.abs(np.linalg.eigvals(np.nan_to_num(jacobians, posinf=0, neginf=0))).max(axis=1)
    substeps = np.clip(np.ceil(per_time_scale * sampling_step * np.quantile(rates, 0.99)), 1, 64)
    return float(sampling_step / substeps)
