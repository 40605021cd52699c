"""Noise that depends on the state: G's diagonal as expressions, or sources that each act on several states."""

import copy
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import sympy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.errors import ConfigError
from hybridsde.model.formulas import Formulas, restored_rows, saved_rows, with_fixed
from hybridsde.model.noise import ProcessNoise
from hybridsde.model.parameters import Parameter
from hybridsde.model.part import Saved, Surroundings
from hybridsde.model.physics import Physics, parsed_rows
from hybridsde.model.scope import Scope
from hybridsde.model.unknown_function import written_out
from hybridsde.model.variables import Variables
from hybridsde.symbolic.functions import TINY, call, derivative
from hybridsde.symbolic.notation import to_text
from hybridsde.symbolic.tape import Tape

_SOURCE = "dW_"


class StateDependentDiffusion(Formulas, ProcessNoise, saved_as="noise_law"):
    """The variance of a state is the square of its row, and a root or a power of a negative number is zero.

    The `expressions` stop just short of that zero, where their slopes would be infinite. The `rows` may instead be sums
    over sources, as in `a*dW_birth - b*dW_death`. Each expression is then the size of its state's whole noise.

    Attributes:
        floor: for each state, the least G that a likelihood assumes: where the law vanishes, it still has to divide.
        typical: for each state, the RMS of G over the data.
    """

    def __init__(self, rows: Sequence[Expr], parameters: Sequence[Parameter], variables: Variables) -> None:
        super().__init__(rows, parameters, variables)
        self._bare = self.expressions
        self.diagonal = self.expressions = [with_fixed(written_out(_guarded(row, TINY)), self.fixed) for row in rows]
        # The squares of the rows, but not yet cut off at zero where a row is a root.
        self.variances = [
            _guarded(bare.args[0], TINY) if bare.func.__name__ == "sqrt" else row**2
            for bare, row in zip(self._bare, self.expressions, strict=True)
        ]
        self.sources = _sources_in(rows, [*variables.names, *(parameter.name for parameter in parameters)])
        if self.sources:
            self._matrix = matrix = self.by_source(self.expressions)
            self.variances = [_inner(row, row) for row in matrix]
            self.covariances = [_inner(row, earlier) for i, row in enumerate(matrix) for earlier in matrix[:i]]
            self.diagonal = self.expressions = [call("sqrt", each) if each != 0 else each for each in self.variances]
        self.floor, self.typical = np.zeros(len(rows)), np.ones(len(rows))

    @classmethod
    def of_physics(cls, physics: Physics, scope: Scope) -> Self:
        """Read the law that a user wrote.

        A state that has noise but no equation gets a constant, named as in `G[x]`.
        """
        if physics.module is not None or physics.gamma is not None:
            raise ConfigError("A noise law takes equations, parameters and bounds, but no gamma or module.")
        variables = scope.variables
        if variables.remembering:  # the memory's states take the noise
            equations = {variables.remembering.get(state, state): row for state, row in physics.equations.items()}
            arguments: dict[str, Any] = physics.arguments() | {"equations": equations}
            physics = Physics(**arguments)
        named = re.findall(rf"\b{_SOURCE}\w+", " ".join(map(str, physics.equations.values())))
        rows, parameters = parsed_rows(physics, scope.with_names(named), "the noise law"), [*scope.parameters]
        for i, (state, noisy) in enumerate(zip(variables.states, variables.noisy, strict=True)):
            if not (noisy or rows[i].is_zero):
                raise ConfigError(f"With order=2 the noise belongs to {state}_dot. Give the law for that.")
            if state not in physics.equations and noisy:
                parameters.append(Parameter(f"G[{state}]", low=0))
                rows[i] = parameters[-1].symbol
        if sources := _sources_in(rows, [*variables.names, *(parameter.name for parameter in parameters)]):
            rows = [_over_sources(row, state, sources) for row, state in zip(rows, variables.states, strict=True)]
        return cls(rows, parameters, variables)

    @classmethod
    def of_variances(cls, terms: list[Expr], support: Array, variables: Variables) -> Self:
        """Make each state's variance a sum of the `terms` that `support` marks. The parameters follow that order."""
        sums, parameters = [sympy.S.Zero] * len(support), []
        for i, j in np.argwhere(support):
            name = f"variance[{variables.states[i]}: {to_text(terms[j]).replace('`', '')}]"
            parameters.append(Parameter(name, low=0 if terms[j] == 1 and support[i].sum() == 1 else -np.inf))
            sums[i] += parameters[-1].symbol * terms[j]
        return cls([call("sqrt", total) if total != 0 else total for total in sums], parameters, variables)

    def scaled_to(self, points: Array, values: Array, floor: Array | None = None) -> Self:
        floor = self.floor if floor is None else floor
        typical = np.sqrt(np.mean(np.fmax(self.sizes(points, values), floor[:, None]) ** 2, axis=1))
        law = copy.copy(self)  # which shares the tapes
        law.floor, law.typical = floor, typical
        return law

    def sizes(self, points: Array, values: Array) -> Array:
        return np.abs(self.tape(points, values))

    def by_source(self, rows: Sequence[Expr]) -> list[list[Expr]]:
        """Split sums over the sources, such as the `rows`, into G's entries. Without sources they are its diagonal."""
        if not self.sources:
            return sympy.diag(*rows).tolist()
        return [[derivative(row, sympy.Symbol(_SOURCE + name)) for name in self.sources] for row in rows]

    @cached_property
    def entry_tape(self) -> Tape:
        if not self.sources:
            return self.tape
        return Tape([entry for row in self._matrix for entry in row], self.variables.symbols + self.symbols)

    @cached_property
    def ito_tape(self) -> Tape:
        """The tape that computes ½ Σⱼₖ Gⱼₖ ∂Gᵢₖ/∂hⱼ: what a Stratonovich solver adds to the drift."""
        matrix, symbols = self._matrix if self.sources else self.by_source(self.expressions), self.variables.symbols
        rows = [
            sum(_inner([derivative(entry, by) for entry in row], own) for by, own in zip(symbols, matrix, strict=False))
            for row in matrix
        ]
        return Tape([row / 2 for row in rows], symbols + self.symbols)

    def relative_slopes(self, points: Array, values: Array) -> Array:
        """Return the share by which a change of 1 in each value typically changes G."""
        sizes = np.fmax(self.sizes(points, values), np.maximum(self.floor, 1e-300)[:, None])
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(np.abs(self.slopes_at(points, values) / sizes[:, None])).sum(axis=0).mean(axis=1)

    @cached_property
    def steepness_tape(self) -> Tape:
        """The tape that computes ∂Gᵢ/∂hᵢ."""
        pairs = zip(self.expressions, self.variables.symbols, strict=False)
        return Tape([derivative(row, state) for row, state in pairs], self.variables.symbols + self.symbols)

    def shortened(self, step: float, points: Array, values: Array) -> float:
        steepness = np.nan_to_num(self.steepness_tape(points[:, :: points.shape[1] // 2000 + 1], values))
        return float(step / np.clip(np.ceil(30 * step * np.quantile(np.abs(steepness), 0.9, axis=1).max() ** 2), 1, 16))

    def amplitude(self, values: Array) -> Array:
        return np.tile(np.diag(self.typical), (*values.shape[:-1], 1, 1))

    def least_covariance(self, values: Array) -> Array:
        return np.tile(np.diag(self.floor**2), (*values.shape[:-1], 1, 1))

    def at(self, points: Array, values: Array) -> Array:
        if self.sources:
            return self.entry_tape(points, values).T.reshape(-1, len(self.rows), len(self.sources))
        return self.sizes(points, values).T[:, :, None] * np.eye(len(self.rows))

    def profile(self, points: Array, values: Array) -> Array:
        typical, sizes = self.typical[:, None], np.fmax(self.sizes(points, values), self.floor[:, None])
        return np.divide(sizes, typical, out=np.ones_like(sizes), where=typical > 0)

    def entries(self) -> list[list[Expr]]:
        return self.by_source([_guarded(row, sympy.S.Zero) for row in self._bare])

    def extra_parameters(self) -> int:
        return len(self.free) - int(np.count_nonzero(self.floor))

    def saved(self) -> Saved:
        sources = {"sources": [_SOURCE + name for name in self.sources]} if self.sources else {}
        return saved_rows(self.rows, self.parameters) | {"floor": self.floor, "typical": self.typical} | sources

    @classmethod
    def restored(cls, saved: Saved, surroundings: Surroundings) -> Self:
        law = cls(*restored_rows(saved, surroundings.variables), surroundings.variables)
        law.floor, law.typical = saved["floor"], saved["typical"]
        return law


def _sources_in(rows: Sequence[Expr], taken: Sequence[str]) -> list[str]:
    """Name the sources that the rows use, as `birth` for `dW_birth`."""
    names = dict.fromkeys(name for row in rows for name in sorted(symbol.name for symbol in row.free_symbols))
    return [name.removeprefix(_SOURCE) for name in names if name.startswith(_SOURCE) and name not in taken]


def _over_sources(row: Expr, state: str, sources: Sequence[str]) -> Expr:
    """Check that `row` is a sum over sources. One that names none gets a source of its own."""
    symbols = [sympy.Symbol(_SOURCE + name) for name in sources]
    if not row.has_free(*symbols):
        return row * sympy.Symbol(_SOURCE + state)
    if row.xreplace(dict.fromkeys(symbols, 0)) != 0 or any(derivative(row, by).has_free(*symbols) for by in symbols):
        raise ConfigError(
            f"In the noise law of {state!r}: each summand must be a size times one source, as in "
            "sqrt(b*x)*dW_birth - sqrt(d*x)*dW_death."
        )
    return row


def _inner(first: Sequence[Expr], second: Sequence[Expr]) -> Expr:
    """Return the inner product of two rows, in which a root times itself is its argument."""
    total = sympy.Add(*[a * b for a, b in zip(first, second, strict=True)])
    return total.replace(
        lambda part: part.is_Pow and part.exp == 2 and part.base.func.__name__ == "sqrt", lambda part: part.base.args[0]
    )


def _guarded(expression: Expr, least: Expr) -> Expr:
    def needs_guard(part: Expr) -> bool:
        fractional = part.is_Pow and not part.exp.is_Integer and not part.base.is_number
        return (fractional or part.func.__name__ == "sqrt") and part.args[0].func.__name__ != "abs"

    return expression.replace(needs_guard, lambda part: part.func(call("max", part.args[0], least), *part.args[1:]))
