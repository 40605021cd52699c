"""The part of a model that can be written down: physics, sparse terms and noise."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import sympy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.model.functions import derivative
from hybridsde.model.physics import KnownDrift
from hybridsde.model.tape import Tape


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
        return self._jacobian_tape(points, values).T.reshape(-1, d, d)

    @cached_property
    def acceleration(self) -> Tape:
        """The drift's rate of change along the flow, from a point followed by its inputs' rates."""
        input_rates = [sympy.Dummy("rate") for _ in self.variables.inputs]
        flow = [*self.expressions, *input_rates, 1]
        rows = [sympy.Add(*[a * b for a, b in zip(row, flow, strict=True)]) for row in self.gradients]
        return Tape(rows, self.variables.symbols + input_rates + self.symbols)

    def written(self, values: Array) -> list[Expr]:
        """The expressions with numbers in place of symbols."""
        numbers = dict(zip(self.symbols, map(sympy.Float, values.tolist()), strict=True))
        return [row.xreplace(numbers) for row in self.expressions]


@dataclass(frozen=True)
class Equations:
    """dh = drift(h, u, t; values) dt + noise dW.

    Attributes:
        noise: G, lower triangular.
        noise_kind: `scalar`, `diagonal` or `full`.
        step: the longest step with which to integrate.
        held_inputs: whether an input keeps its value until the next sample, or moves linearly towards it.
    """

    drift: Drift
    values: Array
    noise: Array
    noise_kind: str = "diagonal"
    step: float = np.inf
    held_inputs: bool = True

    @property
    def physics_values(self) -> Array:
        return self.values[: len(self.drift.known.free)]

    @property
    def coefficients(self) -> Array:
        return self.values[len(self.drift.known.free) :]


def integration_step(drift: Drift, values: Array, points: Array, sampling_step: float) -> float:
    """The sampling step, shortened to a fifth of the fastest time scale that the data visits."""
    jacobians = drift.jacobian(points[:, :: points.shape[1] // 500 + 1], values)
    rates = np.abs(np.linalg.eigvals(np.nan_to_num(jacobians, posinf=0, neginf=0))).max(axis=1)
    substeps = np.clip(np.ceil(5 * sampling_step * np.quantile(rates, 0.99)), 1, 64)
    return float(sampling_step / substeps)
