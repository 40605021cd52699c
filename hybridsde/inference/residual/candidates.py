"""The drift's unknowns beside the residual: between a model's parameters and the columns of a regression."""

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.problem import Estimate, Problem
from hybridsde.inference.residual.linearisation import Coefficients
from hybridsde.model.drift import Drift
from hybridsde.model.drift_terms import Term, coefficient_of
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.parameters import ParameterSpace
from hybridsde.symbolic.tape import Tape

_SIMPLEST = 40  # terms of the library that each state may add beside a residual


class TermCandidates:
    """The physics parameters and the constants in terms, and then the coefficient of each of `terms`.

    The terms are those of the sparse fit and, if that was a search, the simplest of the library. Only a search is
    repeated beside the residual: the other selectors keep the terms that they chose.
    """

    def __init__(self, problem: Problem, estimate: Estimate, keeps_terms: bool) -> None:
        library, drift = problem.library, estimate.model.drift
        self._known, self._constants, self._keeps_terms = drift.known, drift.constants, keeps_terms
        places = {term: place for place, term in enumerate(library.terms)}
        is_searched = keeps_terms and problem.select == "search"
        offered = library.allowed & (np.cumsum(library.allowed, axis=1) <= _SIMPLEST) & is_searched
        self.terms = sorted(
            {*drift.terms, *library.chosen(offered)},
            key=lambda term: (term.state, places.get(term.expression, len(places)), str(term.expression)),
        )
        self._inner = drift.free[: drift.coefficients.start]
        states = drift.variables.states
        self._space = ParameterSpace([*self._inner, *(coefficient_of(states[i], term) for i, term in self.terms)])
        self._expressions = list(dict.fromkeys(term.expression for term in self.terms))
        fixed = {parameter.symbol: parameter.mean for parameter in drift.fixed}
        arguments = drift.variables.symbols + [parameter.symbol for parameter in self._inner]
        self._tape = Tape(
            [expression.subs(fixed) for expression in self._expressions] if fixed else self._expressions, arguments
        )
        size, penalties = len(self._space), library.penalties(estimate.count)
        self._optional, self._penalties, self._degrees = np.zeros(size, dtype=bool), np.zeros(size), np.zeros(size)
        self._prior_sd = self._space.sd.copy()
        for unknown, (state, expression) in enumerate(self.terms, len(self._inner)):
            if (place := places.get(expression)) is not None:
                self._optional[unknown] = is_searched and not library.kept[state, place]
                self._penalties[unknown], self._degrees[unknown] = penalties[place], library.degrees[place]
                if estimate.selection.ridge is not None and (ridge := estimate.selection.ridge[state, place]):
                    self._prior_sd[unknown] = 1 / ridge

    def at(self, model: StateSpaceModel, points: Array) -> Coefficients:
        """Tabulate the unknowns of `model`, and the drift's slopes by them at points (variables, n)."""
        space, drift, inner = self._space, model.drift, len(self._inner)
        values, active = space.neutral, np.zeros(len(space), dtype=bool)
        values[space.index(drift.free)], active[space.index(drift.free)] = model.drift_values, True
        active[len(self._known.free) :] &= self._keeps_terms
        by_inner = np.zeros((len(drift.expressions), inner, points.shape[1]))
        by_inner[:, : len(self._known.free)] = self._known.slopes_at(points, model.physics_values)
        if drift.constants and self._keeps_terms:
            own = space.index(drift.sparse.free)
            by_inner[:, own[own < inner]] += drift.sparse.slopes_at(points, model.values_of(drift.sparse))[
                :, own < inner
            ]
        table, slopes = self._tape(points, values[:inner]), []
        columns = {expression: column for column, expression in enumerate(self._expressions)}
        for state, rows in enumerate(np.nan_to_num(by_inner, posinf=0, neginf=0)):
            terms = np.array([j for j, term in enumerate(self.terms) if term.state == state], dtype=int)
            of_terms = np.nan_to_num(table[[columns[self.terms[j].expression] for j in terms]], posinf=0, neginf=0)
            used = np.flatnonzero(rows.any(axis=1))
            slopes.append((np.append(used, inner + terms), np.vstack([rows[used], of_terms]).T))
        return Coefficients(
            *(list(space.names), values, active, self._optional, self._penalties, self._degrees),
            *(space.mean, self._prior_sd, space.limits, slopes),
        )

    def chosen(self, active: Array) -> list[Term]:
        """Return the terms that are `active` among the unknowns."""
        return [term for term, is_active in zip(self.terms, active[len(self._inner) :], strict=True) if is_active]

    def drift(self, active: Array) -> Drift:
        """Make the drift, without a residual, whose values are the `active` unknowns in their order."""
        return Drift(self._known, self.chosen(active), self._constants if self._keeps_terms else ())
