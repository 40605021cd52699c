"""Checks of the drift's terms: whether one is missing, and whether the data can tell them from others."""

from collections.abc import Iterator
from itertools import combinations_with_replacement

import numpy as np
import sympy
from scipy.special import chdtrc, chdtri
from sympy import Expr

from hybridsde.analysis.diagnostics.residuals import CHANCE, variance_ratio
from hybridsde.analysis.diagnostics.steps import Steps
from hybridsde.analysis.finding import Finding
from hybridsde.arrays import Array
from hybridsde.errors import listing
from hybridsde.inference.selection.library import Library
from hybridsde.inference.selection.search import outside, span, unit_columns
from hybridsde.inference.selection.wide_library import wide_terms
from hybridsde.model.model import Model
from hybridsde.model.variables import Variables
from hybridsde.symbolic.notation import to_text
from hybridsde.symbolic.tape import Tape

_MISSING = 0.05  # of the drift's RMS
_MOST_MONOMIALS = 300
_MOST_ENTRIES = 1_500_000  # of the candidates' table
_WAVES = 24
_ALIKE = 0.99  # the correlation of two terms, given the others
_TOLD_APART = 6  # in −2 ln L


def missing_drift(model: Model, steps: Steps) -> Iterator[Finding]:
    """Score tests, robust to uneven noise: for each of many further terms, and for smooth functions together."""
    variables, found = model.variables, []
    terms = _monomials(variables) + wide_terms(variables, steps.points)
    rows = slice(None, None, len(terms) * len(steps.t) // _MOST_ENTRIES + 1)
    points = np.ascontiguousarray(steps.points[:, rows])
    table, waves = _scaled(Tape(terms, variables.symbols)(points)), _waves(points[:-1])
    squares = table**2
    for state in np.flatnonzero(variables.learned).tolist():
        weights = np.nan_to_num(1 / steps.push_sds[state, rows]) * np.isfinite(steps.pushes[state, rows])
        scores = np.clip(np.nan_to_num(steps.pushes[state, rows]) * weights, -5, 5)
        if np.count_nonzero(scores) < 2 * _WAVES:
            continue
        basis = span((_present(model, state, points) * weights).T)
        test = _ScoreTest(outside(basis, scores), weights, basis)
        gains, together = test.each(table, squares), test.together(waves)
        # The fitted values leave nothing along their own terms in their own data, but may in other data.
        together += _ScoreTest(scores, np.ones(len(scores)), basis[:, :0]).together(basis.T) if basis.size else 0
        explained, best = max(gains.max(), together), int(np.argmax(gains)) if gains.max() > together / 2 else None
        fitted = np.sum((np.nan_to_num(steps.drift[state, rows]) * weights) ** 2)
        found.append((np.sqrt(explained / (fitted + explained + 1e-300)), variables.states[state], best))
    share, state_name, best = max(found, key=lambda entry: entry[0], default=(0, "", None))
    if share > _MISSING:
        hint = "" if best is None else f", and {to_text(terms[best])!r} explains most"
        remedy = (
            "Raise trainer.max_steps or network.width"
            if model.network
            else "Raise degree, add terms, call distill, or use model=hybrid"
        )
        yield Finding(
            "missing_drift",
            f"The drift of {state_name!r} lacks a part, about {share:.0%} of its size: the residuals still depend "
            f"on the state{hint}. {remedy}.",
        )


class _ScoreTest:
    """The sum of squares of `scores` that weighted rows explain beside a `basis`; zero unless it is beyond chance."""

    def __init__(self, scores: Array, weights: Array, basis: Array) -> None:
        self.scores, self.weights, self.basis = scores, weights, basis
        self.inflation = max(variance_ratio(scores), 1)

    def each(self, table: Array, squares: Array) -> Array:
        """From products with the table and its `squares`, since projecting it for each state would be slow."""
        spread = self.basis * self.scores[:, None] ** 2
        sums = table @ (np.column_stack([self.scores, self.basis, spread]) * self.weights[:, None])
        products, (along, spread_along) = sums[:, 0], np.split(sums[:, 1:], 2, axis=1)
        whole, spread_whole = (squares @ np.column_stack([self.weights, self.weights * self.scores]) ** 2).T
        lengths = whole - np.sum(along**2, axis=1)
        variances = spread_whole + np.sum(along * (along @ (self.basis.T @ spread) - 2 * spread_along), axis=1)
        is_real = (lengths > 1e-10 * whole) & (
            products**2 > chdtri(1, CHANCE / len(table)) * self.inflation * variances
        )
        return np.where(is_real, products**2 / lengths, 0)

    def together(self, rows: Array) -> float:
        rows = rows * self.weights
        rows -= (rows @ self.basis) @ self.basis.T
        moments, scaled = rows @ self.scores, rows * self.scores
        evidence, explained = (moments @ np.linalg.lstsq(x @ x.T, moments, rcond=1e-9)[0] for x in (scaled, rows))
        is_real = chdtrc(len(rows), evidence / self.inflation) < CHANCE
        return max(float(explained - len(rows) * np.mean(self.scores**2)), 0) * bool(is_real)


def confounded_terms(model: Model, steps: Steps, library: Library) -> Iterator[Finding]:
    """A term is confounded with rivals that are at least as simple, and would fit as well in its place."""
    equations, terms = model.equations, model.equations.drift.terms
    points = np.ascontiguousarray(steps.points[:, :: len(steps.t) // 2000 + 1])
    table = unit_columns(np.nan_to_num(library.tape(points)).T)[0]
    strengths = (equations.coefficients / equations.errors[len(equations.physics_values) :]) ** 2
    for (state, expression), strength in zip(terms, strengths, strict=True):
        if expression not in library.terms or library.kept[state, j := library.terms.index(expression)]:
            continue
        rivals = np.flatnonzero(library.allowed[state] & (library.degrees <= library.degrees[j]))
        rivals, basis = rivals[rivals != j], span(_present(model, state, points, without=expression).T)
        rest = outside(basis, table[:, [j, *rivals]])
        # Linear terms are few and cheap, so several together may stand in for one.
        if len(alike := rivals[_stand_ins(rest, min(1 - _ALIKE**2, _TOLD_APART / strength), library.degrees[j] <= 1)]):
            yield Finding(
                "confounded_terms",
                f"In the drift of {model.variables.states[state]!r}, the data cannot tell {to_text(expression)!r} from "
                f"{listing((to_text(library.terms[k]) for k in alike), 5)}, so the choice between them is arbitrary. "
                "Forbid the ones that you can rule out, or record a wider range of states.",
            )
            return


def _stand_ins(columns: Array, leeway: float, together: bool) -> Array:
    """Marks the further columns that, alone or `together`, leave under `leeway` of the first one's square."""
    unit, lengths = unit_columns(columns)
    own, others = unit[:, 0], unit[:, 1:] * (lengths[1:] > 1e-9)
    alone = 1 - (own @ others) ** 2 < leeway
    if alone.any() or not together:
        return alone
    weights = np.linalg.lstsq(others, own)[0]
    return (np.abs(weights) > 0.05) & (np.sum((own - others @ weights) ** 2) < leeway)


def _present(model: Model, state: int, points: Array, without: Expr | None = None) -> Array:
    """What the fitted values multiply in a state's drift, (values, n)."""
    drift = model.equations.drift
    own = [term.expression for term in drift.terms if term.state == state and term.expression != without]
    slopes = drift.known.slopes_at(points, model.equations.physics_values)[state]
    return np.nan_to_num(np.vstack([Tape(own, drift.variables.symbols)(points), slopes]), posinf=0, neginf=0)


def _monomials(variables: Variables) -> list[Expr]:
    visible, terms = [symbol for symbol in variables.symbols[:-1] if symbol.name not in variables.hidden], list[Expr]()
    for degree in range(6):
        more = list(combinations_with_replacement(visible, degree))
        if degree > 1 and len(terms) + len(more) > _MOST_MONOMIALS:
            break
        terms += [sympy.Mul(*factors) for factors in more]
    return terms


def _scaled(rows: Array) -> Array:
    sizes = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    rows[~np.isfinite(sizes)] = 0
    rows /= np.where(sizes > 0, sizes, 1)[:, None]
    return rows


def _waves(points: Array) -> Array:
    """Random smooth functions of all variables."""
    rng, spreads = np.random.default_rng(0), points.std(axis=1, keepdims=True)
    scaled = (points - points.mean(axis=1, keepdims=True)) / np.where(spreads > 0, spreads, 1) / np.sqrt(len(points))
    frequencies = rng.standard_normal((_WAVES, len(points))) * np.linspace(0.7, 3, _WAVES)[:, None]
    return np.cos((frequencies @ scaled + rng.uniform(0, 2 * np.pi, (_WAVES, 1))).astype(np.float32))
