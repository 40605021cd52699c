"""One state's equation as a regression, and the fit of its constants by variable projection.

The coefficients are solved for at every value of the constants, and Gauss–Newton steps move only the constants
(Golub and Pereyra 1973, with Kaufman's Jacobian).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from hybridsde.arrays import Array
from hybridsde.inference.least_squares import outside, span, unit_columns
from hybridsde.inference.selection.wide.shapes import Extent
from hybridsde.inference.selection.wide.terms import Charges, Factor, Term, distinct_factors
from hybridsde.inference.selection.wide.weak_form import WeakForm
from hybridsde.inference.subsets import Candidates, descend

_RESOLUTION = 1e-7  # of the target's size: no misfit below this can be told from the quadrature's error
_SETTLED = 0.1  # in −2 ln L
_OF_RESIDUALS, _OF_DRIFT, _USUAL_CHARGE = 0.1, 0.01, 30
_SLOW = 0.03  # of the way to the bar, in one step
_HOPELESS = 50
_DAMPINGS = (1e-8, 1e-2, 1, 30)
_LONGEST_STEP = 0.08  # of the range between the bounds
_WIDE_RANGE = 10  # the ratio of the bounds past which a constant is a scale
_ON_BOUND = 10  # charged for a factor whose constant has run to its bound


@dataclass(frozen=True)
class Offer:
    """What one state's equation is made of, apart from shapes.

    Attributes:
        places: those of the library's terms that the state may have. They are called *plain*.
        plain, penalties, degrees: their values (terms, points), what each costs, and its degree.
        known: the drift that the physics gives, at the points.
        given: (m, points): functions that are always in, such as kept terms and the physics' derivatives.
        variables: those that its shapes may depend on.
    """

    places: Array
    plain: Array
    penalties: Array
    degrees: Array
    known: Array
    given: Array
    variables: list[int]


class Equation(NamedTuple):
    """A set of terms with its fit.

    Attributes:
        plain: places among the offered plain terms.
        shaped: the terms with shapes.
        coefficients: of the first, then of the second.
        score: `deviance` plus the charges; lower is better.
    """

    plain: tuple[int, ...]
    shaped: tuple[Term, ...]
    coefficients: Array
    deviance: float
    score: float

    @property
    def shapes(self) -> frozenset[object]:
        """The forms of the terms with shapes."""
        return frozenset(term.form for term in self.shaped)


class Linearised(NamedTuple):
    """The regression at one value of the constants, in a few rows that keep all inner products.

    Attributes:
        slopes: a column for each free constant of each term.
        owners: for each of those, the term, the factor and the place of the constant.
    """

    plain: Array
    shaped: Array
    slopes: Array
    target: Array
    owners: list[tuple[int, Factor, int]]


class Regression:
    """The weak form of one state, with the given functions projected out.

    Attributes:
        dispersion: divides the deviance. See `dispersion_at`.
    """

    def __init__(
        self, form: WeakForm, offer: Offer, extents: Sequence[Extent], charges: Charges, dispersion: float = 1
    ) -> None:
        self.form, self.offer, self.extents, self.charges, self.dispersion = form, offer, extents, charges, dispersion
        self.given = span(form.columns(offer.given))
        whole = form.whitened((form.differences - form.quadrature @ offer.known)[:, None])[:, 0]
        self.target = outside(self.given, whole)
        self.floor = _RESOLUTION**2 * np.sum(form.whitened(form.differences[:, None]) ** 2) + 1e-300
        self.plain = self.columns(offer.plain)
        self._basis, self._triangle = np.linalg.qr(self.plain)

    def columns(self, values: Array) -> Array:
        """Turn the values (m, points) of m functions into columns (rows, m), with the given columns projected out."""
        columns = self.form.columns(values)
        return outside(self.given, columns) if self.given.size else columns

    def deviance(self, squares: Array) -> Array:
        """Convert sums of squares to −2 ln L at the best variance, up to a constant."""
        return (len(self.form) - self.given.shape[1]) * np.log(squares + self.floor) / self.dispersion

    def residuals(self, equation: Equation) -> Array:
        """Subtract the equation's fit from the target."""
        return self.target - self.design(equation.plain, equation.shaped) @ equation.coefficients

    def dispersion_at(self, equation: Equation) -> float:
        """Compute the factor by which a gain in −2 ln L is discounted, given the best equation so far.

        In a long and precise record every flaw of the sensor is significant, and a stack of shapes would fit them.
        So a shape must also matter: it must explain a tenth of the residuals' variance, or 1% of the drift.
        """
        squares = np.sum(self.residuals(equation) ** 2) + self.floor
        material = min(_OF_RESIDUALS, _OF_DRIFT**2 * (self.target @ self.target) / squares)
        return max(float(len(self.form) * material / _USUAL_CHARGE), 1)

    def design(self, plain: Sequence[int], shaped: Sequence[Term]) -> Array:
        """Stack the columns of these terms."""
        values = np.array([term.at(self.extents) for term in shaped]).reshape(len(shaped), len(self.offer.known))
        return np.hstack([self.plain[:, list(plain)], self.columns(values)])

    def drift(self, equation: Equation) -> tuple[Array, Array]:
        """Evaluate the equation's whole drift at the points.

        It includes the best multiples of the given functions, which are returned too.
        """
        values = np.vstack([self.offer.plain[list(equation.plain)], *(t.at(self.extents) for t in equation.shaped)])
        drift = self.offer.known + equation.coefficients @ values
        left = self.form.whitened((self.form.differences - self.form.quadrature @ drift)[:, None])[:, 0]
        multiples = _solve(self.form.columns(self.offer.given), left)
        return drift + multiples @ self.offer.given, multiples

    def linearised(self, shaped: Sequence[Term]) -> Linearised | None:
        """Linearise the shaped terms in their constants. Returns None if a term is not finite on the data."""
        tables = {factor: factor.at(self.extents, bool(factor.free)) for factor in distinct_factors(shaped)}
        values, slopes, owners = [], [], []
        for number, term in enumerate(shaped):
            monomial, parts = term.monomial_at(self.extents), [tables[factor][0] for factor in term.factors]
            values.append(math.prod(parts, start=monomial))
            for place, factor in enumerate(term.factors):
                others = math.prod(parts[:place] + parts[place + 1 :], start=monomial)
                slopes += [others * tables[factor][1 + j] for j in factor.free]
                owners += [(number, factor, j) for j in factor.free]
        table = np.array(values + slopes).reshape(-1, len(self.offer.known))
        if not np.abs(table).max(initial=0) < 1e140:
            return None
        columns = np.column_stack([self.columns(table), self.target])
        inside = self._basis.T @ columns
        beside = np.triu(lapack.dgeqrf(columns - self._basis @ inside)[0][: columns.shape[1]])
        small = np.vstack([inside, beside])
        plain = np.vstack([self._triangle, np.zeros((len(beside), self._triangle.shape[1]))])
        return Linearised(plain, small[:, : len(shaped)], small[:, len(shaped) : -1], small[:, -1], owners)

    def equation(self, plain: Sequence[int], shaped: Sequence[Term], linear: Linearised | None) -> Equation:
        """Fit the coefficients of these terms by least squares, at the constants of `linear`."""
        if linear is None:
            return Equation(tuple(plain), tuple(shaped), np.zeros(len(plain) + len(shaped)), np.inf, np.inf)
        design = np.hstack([linear.plain[:, list(plain)], linear.shaped])
        coefficients = _solve(design, linear.target)
        deviance = float(self.deviance(np.sum((linear.target - design @ coefficients) ** 2)))
        charge = self.offer.penalties[list(plain)].sum() + self.charges.of_terms(shaped)
        charge += _ON_BOUND * sum(factor.on_bound for factor in distinct_factors(shaped))
        return Equation(tuple(plain), tuple(shaped), coefficients, deviance, deviance + charge)

    def fit(self, plain: Sequence[int], shaped: Sequence[Term], iterations: int = 10, bar: float = np.inf) -> Equation:
        """Fit the constants and select the plain terms beside the shapes, in turn, starting from these terms.

        It gives up once the score has no prospect of getting below `bar`.
        """
        start = self.equation(plain, shaped, linear := self.linearised(shaped))
        best, fits = start, [(start, linear)]
        for _ in range(3 if linear else 0):
            ((equation, linear),) = fits = refine([self], fits, iterations, bar - self.charges.of_terms(shaped))
            best = min(best, equation, key=lambda each: each.score)
            assert linear is not None
            given = np.hstack([linear.shaped, linear.slopes])
            candidates = Candidates(linear.plain, self.offer.penalties, self.offer.degrees, given)
            chosen = tuple(sorted(descend(candidates, linear.target, self.deviance, frozenset(equation.plain))))
            if chosen == equation.plain:
                break
            fits = [(self.equation(chosen, equation.shaped, linear), linear)]
            if equation.deviance > bar + _HOPELESS and set(chosen) < set(equation.plain):
                break
        return min(best, fits[0][0], key=lambda each: each.score)


Fitted = tuple[Equation, Linearised | None]


def refine(regressions: Sequence[Regression], fits: list[Fitted], iterations: int, bar: float = np.inf) -> list[Fitted]:
    """Take Levenberg–Marquardt steps in the constants of one or several equations, which may share factors.

    They stop when they settle, or gain too little for the deviance to get below `bar`.
    """
    for _ in range(iterations):
        factors = distinct_factors(term for equation, _ in fits for term in equation.shaped)
        unknowns = [(factor, j) for factor in factors for j in factor.free]
        if not unknowns or any(linear is None for _, linear in fits):
            break
        rows = np.vstack([_rows(regression, *fit, unknowns) for regression, fit in zip(regressions, fits, strict=True)])
        (unit, lengths), residuals = unit_columns(rows[:, :-1]), rows[:, -1]
        normal, gradient = unit.T @ unit, unit.T @ residuals
        before = sum(equation.deviance for equation, _ in fits)
        enough = max(_SETTLED, (before - bar) * _SLOW)
        for damping in _DAMPINGS:
            step = np.linalg.solve(normal + damping * np.eye(len(unknowns)), gradient)
            # A promise that is small beside the whole misfit can be trusted.
            small = len(regressions[0].form) / regressions[0].dispersion / 20
            if step @ gradient < max(_SETTLED, min((before - bar) / 3, small)):
                return fits
            changes = _moved(unknowns, step / lengths)
            trials = []
            for regression, (equation, _) in zip(regressions, fits, strict=True):
                shaped = [term.replaced(changes) for term in equation.shaped]
                trials.append((regression.equation(equation.plain, shaped, new := regression.linearised(shaped)), new))
            if (gain := before - sum(equation.deviance for equation, _ in trials)) > 0:
                fits = trials
                break
        if not gain > enough:
            break
    return fits


def _rows(
    regression: Regression, equation: Equation, linear: Linearised | None, unknowns: list[tuple[Factor, int]]
) -> Array:
    """Build [Jacobian | residuals] with the equation's own columns projected out, at a residual variance of 1."""
    assert linear is not None
    rows = np.zeros((len(linear.target), len(unknowns) + 1))
    for slope, (term, factor, j) in zip(linear.slopes.T, linear.owners, strict=True):
        rows[:, unknowns.index((factor, j))] += equation.coefficients[len(equation.plain) + term] * slope
    rows[:, -1] = linear.target
    design = np.hstack([linear.plain[:, list(equation.plain)], linear.shaped])
    rows -= design @ _solve(design, rows)
    return rows * np.sqrt(len(regression.form) / regression.dispersion / (rows[:, -1] @ rows[:, -1] + regression.floor))


def _moved(unknowns: list[tuple[Factor, int]], step: Array) -> dict[Factor, Factor]:
    """Move the factors' constants by `step`, within their bounds. A positive one moves on a logarithmic scale.

    The step is kept short, since a long one tends to end on a plateau, such as the tail of a logistic.
    """
    value, low, high = np.array([(factor.values[j], *factor.bounds[j]) for factor, j in unknowns]).T
    positive = (low > 0) & (high > _WIDE_RANGE * low)
    step = step / max(np.max(np.abs(step) / np.where(positive, value, (high - low) * _LONGEST_STEP)), 1)
    moved = np.where(positive, value * np.exp(step / np.where(positive, value, np.inf)), value + step)
    values = {factor: list(factor.values) for factor, _ in unknowns}
    for (factor, j), new in zip(unknowns, np.clip(moved, low, high).tolist(), strict=True):
        values[factor][j] = new
    return {factor: factor._replace(values=tuple(new)) for factor, new in values.items()}


def _solve(design: Array, target: Array) -> Array:
    """Solve by least squares, whatever the units of the columns."""
    lengths = np.sqrt(np.einsum("ij,ij->j", design, design))
    lengths[lengths == 0] = 1
    return (np.linalg.lstsq(design / lengths, target, rcond=1e-12)[0].T / lengths).T
