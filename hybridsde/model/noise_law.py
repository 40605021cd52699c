"""Noise that depends on the state: G's diagonal as expressions."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import sympy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.errors import ConfigError
from hybridsde.model.formulas import Formulas, Parameter, with_fixed
from hybridsde.model.physics import Physics, parsed_rows
from hybridsde.model.variables import Variables
from hybridsde.symbolic.functions import TINY, call, derivative
from hybridsde.symbolic.notation import to_text
from hybridsde.symbolic.tape import Tape


class LawForm(Formulas):
    """The variance of a state is the square of its row, and a root or a power of a negative number is zero.

    Attributes:
        rows, parameters: as given.
        shown: the rows to print. `expressions` stop just short of zero, where the slopes would be infinite.
    """

    def __init__(self, rows: list[Expr], parameters: list[Parameter], variables: Variables) -> None:
        self.rows, self.parameters = rows, parameters
        super().__init__([_guarded(row, TINY) for row in rows], parameters, variables)
        self._bare = [with_fixed(row, self.fixed) for row in rows]
        self.shown = [_guarded(row, sympy.S.Zero) for row in self._bare]

    @classmethod
    def of_physics(cls, physics: Physics, variables: Variables) -> Self:
        """A state that has noise but no equation gets a constant, named as in `G[x]`."""
        if physics.module is not None or physics.gamma is not None:
            raise ConfigError("A noise law takes equations, parameters and bounds, but no gamma or module.")
        rows, parameters = parsed_rows(physics, variables, "the noise law"), list(physics._priors)
        for i, (state, noisy) in enumerate(zip(variables.states, variables.noisy, strict=True)):
            if state in physics.equations and not noisy:
                raise ConfigError(f"With order=2 the noise belongs to {state}_dot. Give the law for that.")
            if state in physics.equations and rows[i].is_zero:
                raise ConfigError(f"The noise law of {state!r} is zero. Leave it out, and a constant is fitted.")
            if state not in physics.equations and noisy:
                parameters.append(Parameter(f"G[{state}]", low=0))
                rows[i] = sympy.Symbol(parameters[-1].name)
        return cls(rows, parameters, variables)

    @classmethod
    def of_variances(cls, terms: list[Expr], support: Array, variables: Variables) -> Self:
        """Each state's variance is a sum of the `terms` that `support` marks. The parameters follow that order."""
        sums, parameters = [sympy.S.Zero] * len(support), []
        for i, j in np.argwhere(support):
            name = f"variance[{variables.states[i]}: {to_text(terms[j]).replace('`', '')}]"
            parameters.append(Parameter(name, low=0 if terms[j] == 1 and support[i].sum() == 1 else -np.inf))
            sums[i] += sympy.Symbol(parameters[-1].name) * terms[j]
        return cls([call("sqrt", total) if total != 0 else total for total in sums], parameters, variables)

    @property
    def variances(self) -> list[Expr]:
        """The squares of the rows, but not yet cut off at zero where a row is a root."""
        pairs = zip(self._bare, self.expressions, strict=True)
        return [_guarded(bare.args[0], TINY) if bare.func.__name__ == "sqrt" else row**2 for bare, row in pairs]

    @cached_property
    def steepness_tape(self) -> Tape:
        """∂Gᵢ/∂hᵢ."""
        pairs = zip(self.expressions, self.variables.symbols, strict=False)
        return Tape([derivative(row, state) for row, state in pairs], self.variables.symbols + self.symbols)


@dataclass(frozen=True)
class Law:
    """A form with the values of its free parameters, and their covariance.

    Attributes:
        floor: for each state, the least G that a likelihood assumes: where the law vanishes, it still has to divide.
    """

    form: LawForm
    values: Array
    covariance: Array
    floor: Array

    def __call__(self, points: Array) -> Array:
        """G's diagonal, (d, n), from points (variables, n)."""
        return np.abs(self.form.tape(points, self.values))

    @property
    def errors(self) -> Array:
        return np.sqrt(self.covariance.diagonal())


def _guarded(expression: Expr, least: Expr) -> Expr:
    def needs_guard(part: Expr) -> bool:
        fractional = part.is_Pow and not part.exp.is_Integer and not part.base.is_number
        return (fractional or part.func.__name__ == "sqrt") and part.args[0].func.__name__ != "abs"

    return expression.replace(needs_guard, lambda part: part.func(call("max", part.args[0], least), *part.args[1:]))
