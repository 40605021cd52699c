"""One expression a state, with parameters to estimate: the physics, or a noise law."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.errors import ConfigError, listing
from hybridsde.model.variables import Variables
from hybridsde.symbolic.functions import derivative
from hybridsde.symbolic.tape import Tape


@dataclass(frozen=True)
class Parameter:
    """A normal prior within bounds. An sd of zero fixes the value; an infinite one leaves it free."""

    name: str
    mean: float = 0.0
    sd: float = math.inf
    low: float = -math.inf
    high: float = math.inf


class Formulas:
    """The fixed parameters are written into the expressions.

    Attributes:
        free: the parameters left to estimate. Those that stand in no row are neither free nor fixed.
    """

    def __init__(self, rows: list[Expr], parameters: list[Parameter], variables: Variables) -> None:
        self.variables = variables
        used = [p for p in parameters if any(row.has_free(sympy.Symbol(p.name)) for row in rows)]
        self.free = [p for p in used if p.sd > 0]
        self.fixed = [p for p in used if p.sd == 0]
        self.symbols = [sympy.Symbol(p.name) for p in self.free]
        self.expressions = [with_fixed(row, self.fixed) for row in rows]

    @cached_property
    def slopes(self) -> list[list[Expr]]:
        """Each row by each free parameter."""
        return [[derivative(row, symbol) for symbol in self.symbols] for row in self.expressions]

    @cached_property
    def tape(self) -> Tape:
        return Tape(self.expressions, self.variables.symbols + self.symbols)

    @cached_property
    def _slope_tape(self) -> Tape:
        return Tape([slope for row in self.slopes for slope in row], self.variables.symbols + self.symbols)

    def slopes_at(self, points: Array, values: Array) -> Array:
        """Array (d, free, n) from points (variables, n)."""
        return self._slope_tape(points, values).reshape(len(self.expressions), len(self.free), points.shape[1])

    @cached_property
    def linear(self) -> Array:
        """Marks a largest set of free parameters in which the rows are jointly linear."""
        chosen: list[sympy.Symbol] = []
        for j, symbol in enumerate(self.symbols):
            if not any(row[j].has_free(symbol, *chosen) for row in self.slopes):
                chosen.append(symbol)
        return np.array([symbol in chosen for symbol in self.symbols], dtype=bool)

    def field(self, name: str) -> Array:
        """One of `mean`, `sd`, `low` and `high`, over the free parameters."""
        return np.array([getattr(parameter, name) for parameter in self.free], dtype=float)

    @property
    def limits(self) -> Array:
        """Array (2, free)."""
        return np.stack([self.field("low"), self.field("high")])

    def prior_deviance(self, values: Array) -> float:
        return float(np.sum(((values - self.field("mean")) / self.field("sd")) ** 2))


def with_fixed(expression: Expr, fixed: list[Parameter]) -> Expr:
    written = expression.xreplace({sympy.Symbol(p.name): _exact(p.mean) for p in fixed})
    if written.has(sympy.zoo, sympy.nan, sympy.I):
        raise ConfigError(f"The physics is undefined at the values of {listing(p.name for p in fixed)}. Change them.")
    return written


def _exact(value: float) -> Expr:
    """Small whole numbers stay whole, so that `x**n` is defined for negative x."""
    return sympy.Integer(int(value)) if value in range(-8, 9) else sympy.Float(value)
