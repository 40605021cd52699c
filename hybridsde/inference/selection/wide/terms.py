"""Terms of the wide search: a monomial times shapes; their values, their expressions and their charges."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import sympy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.inference.search import costs
from hybridsde.inference.selection.wide.shapes import CIRCULAR, SATURATION, Extent, Shape
from hybridsde.symbolic.functions import call
from hybridsde.symbolic.notation import as_number

_NEAR_POLE = 1e-3  # of the typical size of a denominator


@cache  # the search asks again and again, and NumPy is slow on single numbers
def _monomial_cost(degree: int, as_simple: int, rows: int) -> float:
    return float(costs.of_monomial(degree, as_simple, rows))


class Factor(NamedTuple):
    """A shape of these variables, with values for its constants. Equal factors share their constants.

    Attributes:
        variables: rows of the points.
        bounds: of each constant. They are equal if it is fixed.
    """

    shape: Shape
    variables: tuple[int, ...]
    values: tuple[float, ...] = ()
    bounds: tuple[tuple[float, float], ...] = ()

    @property
    def free(self) -> list[int]:
        """The places of the constants that are fitted."""
        return [j for j, (low, high) in enumerate(self.bounds) if low < high]

    @property
    def form(self) -> tuple[object, ...]:
        """What is left when the fitted values are ignored."""
        return self.shape, self.variables, tuple(low if low == high else None for low, high in self.bounds)

    @property
    def on_bound(self) -> bool:
        """Whether a constant has run to where the shape turns into another."""
        return any(not self.bounds[j][0] < self.values[j] < self.bounds[j][1] for j in self.free)

    def fixed(self, place: int, value: float) -> Self:
        """Copy this factor, with the constant at `place` held at `value`."""
        values, bounds = list(self.values), list(self.bounds)
        values[place], bounds[place] = value, (value, value)
        return self._replace(values=tuple(values), bounds=tuple(bounds))

    def at(self, extents: Sequence[Extent], slopes: bool = False) -> Array:
        """Evaluate the factor at the points, as (1, points). With `slopes`, each constant adds a row of derivatives."""
        origins = [extents[j].origin * self.shape.shifted for j in self.variables]
        points = np.array([extents[j].values - origin for j, origin in zip(self.variables, origins, strict=True)])
        table = (self.shape.slope_tape if slopes else self.shape.tape)(points, self.values)
        if self.shape.is_own:  # the catalogue's bounds keep its poles away; a user's term is undefined near one
            below = self.shape.denominator_tape(points, self.values)
            crosses = np.any(below * below[:, :1] <= 0)
            if crosses or np.any(np.abs(below).min(axis=1) < _NEAR_POLE * np.median(np.abs(below), axis=1)):
                table[:] = np.nan
        return table

    def expression(self, symbols: Sequence[Expr], extents: Sequence[Extent], constants: Mapping[int, Expr]) -> Expr:
        """Write the factor in the variables' `symbols`, with `constants` standing for the free ones."""
        arguments = [symbols[j] - as_number(extents[j].origin * self.shape.shifted) for j in self.variables]
        numbers = [constants.get(j, as_number(value)) for j, value in enumerate(self.values)]
        written = self.shape.expression.xreplace(dict(zip(self.shape.symbols, arguments + numbers, strict=True)))
        if self.shape.is_own:  # a user's term stays as it was written
            return written
        # A power needs its abs only where the data may be negative, and the exponent is not even.
        bare = {call("abs", symbols[j]): symbols[j] for j in self.variables}
        exponent = numbers[-1] if numbers else sympy.S.Half
        amounts = all(extents[j].amount for j in self.variables) and exponent.is_Integer
        plain = exponent.is_even or amounts or all(extents[j].positive for j in self.variables)
        return written.xreplace(bare) if plain else written


class Term(NamedTuple):
    """The product of the variables listed in `monomial`, in rising order, and of `factors`."""

    monomial: tuple[int, ...]
    factors: tuple[Factor, ...] = ()

    @property
    def form(self) -> tuple[object, ...]:
        """What is left when the fitted values are ignored."""
        return self.monomial, frozenset(factor.form for factor in self.factors)

    def replaced(self, changes: Mapping[Factor, Factor]) -> Self:
        """Copy this term, exchanging each factor that is a key of `changes`."""
        return self._replace(factors=tuple(changes.get(factor, factor) for factor in self.factors))

    def monomial_at(self, extents: Sequence[Extent]) -> Array:
        """Evaluate the monomial alone at the points."""
        return math.prod((extents[j].values for j in self.monomial), start=np.ones(len(extents[0].values)))

    def at(self, extents: Sequence[Extent]) -> Array:
        """Evaluate the term at the points."""
        return math.prod((factor.at(extents)[0] for factor in self.factors), start=self.monomial_at(extents))


def distinct_factors(terms: Iterable[Term]) -> list[Factor]:
    """List the terms' distinct factors, in the order of their first use."""
    return list(dict.fromkeys(factor for term in terms for factor in term.factors))


class Charges(NamedTuple):
    """What terms with shapes cost at the prices of `search.costs`, on so many `steps` of so many `variables`."""

    steps: int
    variables: int
    extents: Sequence[Extent]
    is_scouting: bool = False  # a scout only stands in for the right shape, and need not be a true angle

    def of_degree(self, degree: int) -> float:
        """Return the cost of a coefficient and a monomial."""
        return _monomial_cost(degree, math.comb(self.variables + degree, degree), self.steps)

    def of_factor(self, factor: Factor) -> float:
        """Return the cost of naming a shape and its variables, and of its constants."""
        as_plain_term = costs.of_naming(self.variables + 2)
        named = as_plain_term if factor.shape.is_own else costs.of_shape(self.variables, len(factor.variables))
        rounded = costs.ROUND_CONSTANT * sum(low == high != 1 for low, high in factor.bounds)
        return named + factor.shape.rarity + costs.of_numbers(len(factor.free), self.steps) + rounded

    def of_terms(self, terms: Sequence[Term]) -> float:
        """Return the cost of terms with shapes. A factor is charged in full only once.

        A term always costs more than a monomial that it could imitate: a cubic, as sin(x) − x is, or what it would be
        if its shapes were straight lines.
        """
        total, paid = 0.0, set[Factor]()
        for term in terms:
            # The x of x/(K + x) is part of the shape, which is a little likelier than its mirror image 1/(K + x).
            saturates = any(f.shape is SATURATION and f.variables[0] in term.monomial for f in term.factors)
            degree = len(term.monomial) - saturates
            named = sum(costs.SHARED_SHAPE if factor in paid else self.of_factor(factor) for factor in term.factors)
            imitated = self.of_degree(max(degree + len(term.factors), 3)) + costs.SHAPE_OVER_MONOMIAL
            constants = costs.of_numbers(sum(len(each.free) for each in term.factors if each not in paid), self.steps)
            total += max(self.of_degree(degree) + named, imitated + constants if term.factors else 0) - saturates
            if not self.is_scouting:
                total += costs.TURNING_BACK * _turns_back(term, self.extents)
                total += costs.of_numbers(sum(_is_false_angle(factor, term) for factor in term.factors), self.steps)
            paid.update(term.factors)
        return total


def _turns_back(term: Term, extents: Sequence[Extent]) -> bool:
    """Tell whether a term imitates a saturation that fades again, as x/(K² + x²) does.

    So does a harmonic, such as sin 2x or sin x cos x, if its phase spreads by less than a radian over the data.
    """
    if any(factor.shape.fades and term.monomial.count(factor.variables[0]) == 1 for factor in term.factors):
        return True
    wavenumbers = Counter[int]()
    for wave in (factor for factor in term.factors if factor.shape in CIRCULAR and not factor.free):
        wavenumbers[wave.variables[0]] += int(wave.values[0])
    return any(number > 1 and number * extents[j].sd < 1 for j, number in wavenumbers.items())


def _is_false_angle(factor: Factor, term: Term) -> bool:
    """Tell whether a sine has the wavenumber of an angle, though its variable also multiplies it, as in x sin x.

    An angle enters a law only through periodic functions. So that wavenumber is charged as if it had been fitted.
    """
    return factor.shape in CIRCULAR and not factor.free and any(each in term.monomial for each in factor.variables)
