"""Term selection by scoring: search the quadratic approximation, and confirm on the likelihood itself."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.least_squares import independent, unit_columns
from hybridsde.inference.likelihoods.maximum import Optimum
from hybridsde.inference.optimiser import Quadratic
from hybridsde.inference.problem import Path, Selection
from hybridsde.inference.scoring import FisherScoring
from hybridsde.inference.selection.penalised import Block, select_by_penalty
from hybridsde.inference.selection.rivals import name_rivals
from hybridsde.inference.selection.threshold import select_by_threshold
from hybridsde.inference.subsets import Candidates, search
from hybridsde.inference.term_regression import TermRegression
from hybridsde.model.model import StateSpaceModel

TRIAL_ITERATIONS = 12  # a set of terms that converges slowly is mostly wrong, and the next round offers a better
_ROUNDS = 20
_PROPOSALS = 3
_ALIKE = (1e-2, 1e-4)  # of a drift: the differences that rewriting it may make
_MOST_REWRITTEN = 150  # terms in the library
_STACK = 3
_NEARLY_EXACT = 1e4  # times the floor of a variance
_DAMPINGS = (0, 1e-3, 1e-2, 0.1)  # far from its point, the quadratic may mislead


@dataclass
class Patience:
    """The work that a search may still spend on fits that gain little, so that it ends even where nothing fits.

    An iteration costs the number of values over the substep, as a pass of the filter does.
    """

    left: float = np.inf

    @property
    def is_spent(self) -> bool:
        """Whether the search must stop."""
        return self.left < 0

    def charge(self, found: Optimum, before: Optimum, count: int) -> None:
        """Pay for `found`, unless it improves on `before` by a unit for each of the `count` rows."""
        if not found.criterion < before.criterion - count:
            self.left -= found.iterations * len(found.model.values) / found.model.step


def select_terms(scoring: FisherScoring, start: Optimum, patience: Patience | None = None) -> tuple[Optimum, Selection]:
    """Choose the terms by the problem's method. All begin with the search, since the filter needs a sparse start."""
    problem, count = scoring.problem, scoring.likelihood.count
    full, patience = _largest_support(scoring, start.model), patience or Patience()
    if np.any(scoring.support(start.model) & ~full):
        start = scoring.maximise(_rewritten(scoring, start.model, full, min(_ALIKE)))
    best, selection = _search(scoring, start, full, patience)
    # On clean data a stack of terms can stand in for a few, and the quadratic shows no way from the one to the other.
    for tolerance in _ALIKE if len(problem.library.terms) <= _MOST_REWRITTEN else ():
        short = _rewritten(scoring, best.model, problem.library.allowed, tolerance)
        has, had = scoring.support(short), scoring.support(best.model)
        if has.sum() < had.sum() and (np.any(has & ~had) or has.sum() <= had.sum() - _STACK):
            # Where the noise is at its floor, the shorter of two exact models wins, whatever their likelihoods.
            is_clean = _is_at_floor(scoring, best.model, _NEARLY_EXACT)
            found = scoring.maximise(short, give_up_above=np.inf if is_clean else best.criterion)
            if found.criterion < best.criterion or (is_clean and _is_at_floor(scoring, found.model)):
                best, selection = _search(scoring, found, full := _largest_support(scoring, found.model), patience)
    if problem.select == "search":
        return best, selection
    whole = scoring.maximise(scoring.with_support(best.model, full))
    if problem.select == "none":
        return whole, Selection(full)
    landscape = _Landscape(scoring, whole.model, whole.quadratic)
    if problem.select == "threshold":
        selection = select_by_threshold(problem, full, landscape.refit, count)
    else:
        own = landscape.regression
        block = Block.of(own.columns, own.given, own.target)
        selection = select_by_penalty(problem, full, [block], landscape.refit, count)
    return replace(scoring, ridge=selection.ridge).maximise(landscape.start_for(selection.support)), selection


def _largest_support(scoring: FisherScoring, model: StateSpaceModel) -> Array:
    """Mark as many terms as are independent on the data, those of `model` first.

    They are judged on their values, since finite differences are too rough to show an exact dependence. Under a
    conserved sum, dependent terms would pull the filter's state back to that sum, and so seem to be needed.
    """
    library, support, has = scoring.problem.library, scoring.problem.library.kept.copy(), scoring.support(model)
    terms, given = _values(scoring, model)
    for state in range(len(support)):
        optional = np.flatnonzero(library.allowed[state] & ~library.kept[state])
        optional = optional[np.argsort(~has[state, optional], kind="stable")]
        support[state, optional] = independent(terms[:, optional], given[state])
    return support


def _values(scoring: FisherScoring, model: StateSpaceModel) -> tuple[Array, list[Array]]:
    """Evaluate the library's terms near the data, (points, terms); and for each state what is always in its drift."""
    library, points = scoring.problem.library, scoring.likelihood.typical_points(model)
    terms = np.nan_to_num(library.tape(points)).T
    slopes = np.nan_to_num(model.drift.known.slopes_at(points, model.physics_values))
    return terms, [np.hstack([own.T, terms[:, kept]]) for own, kept in zip(slopes, library.kept, strict=True)]


def _rewritten(scoring: FisherScoring, model: StateSpaceModel, permitted: Array, tolerance: float) -> StateSpaceModel:
    """Rewrite `model` in the cheapest of the `permitted` terms that give about the same drift on the data."""
    library, terms = scoring.problem.library, _values(scoring, model)[0]
    table, count = np.zeros(permitted.shape), scoring.likelihood.count
    table[scoring.support(model)] = model.coefficients
    support, penalties = library.kept.copy(), library.penalties(count)
    for state, target in enumerate(table @ terms.T):
        kept, floor = library.kept[state], tolerance**2 * (target @ target) + 1e-300
        optional = np.flatnonzero(permitted[state] & ~kept)
        candidates = Candidates(terms[:, optional], penalties[optional], library.degrees[optional], terms[:, kept])
        scores = search(candidates, target, lambda misfit, floor=floor: count * np.log1p(misfit / floor))  # type: ignore[misc]
        support[state, optional[list(min(scores, key=scores.__getitem__))]] = True
        unit, lengths = unit_columns(terms[:, support[state]])
        table[state, support[state]] = np.linalg.lstsq(unit, target)[0] / lengths
    other = scoring.with_support(model, support)
    values = other.values.copy()
    values[other.drift.coefficients] = table[support]
    return other.at(values)


def _search(scoring: FisherScoring, best: Optimum, full: Array, patience: Patience) -> tuple[Optimum, Selection]:
    """Take in each round the first proposal that is better. When none is, fit the best to the end."""
    tried, finished, landscape = {scoring.support(best.model).tobytes(): best}, None, None
    wide = scoring.with_support(best.model, full).drift  # made once, so that its tape is too
    for rounds_left in reversed(range(_ROUNDS if np.any(full & ~scoring.problem.library.kept) else 0)):
        model = scoring.with_support(best.model, full, wide)
        landscape = _Landscape(scoring, model, scoring.objective(model).quadratic(model.values))
        is_exact = _is_at_floor(scoring, best.model)  # then more terms can only fit the solver's error
        most_terms = len(best.model.drift.terms) if is_exact else np.inf
        for support in landscape.proposals() if rounds_left else []:
            if (key := support.tobytes()) not in tried and support.sum() <= most_terms and not patience.is_spent:
                tried[key] = _trial(scoring, landscape.start_for(support), best)
                patience.charge(tried[key], best, scoring.likelihood.count)
                if tried[key].criterion < best.criterion:
                    best = tried[key]
                    break
        else:
            if best.settled or is_exact or best is finished or patience.is_spent:
                break
            finished = tried[scoring.support(best.model).tobytes()] = scoring.maximise(best.model)
            patience.charge(finished, best, scoring.likelihood.count)
            best = finished
    finite = [found for found in tried.values() if np.isfinite(found.criterion)]
    path: Path = [{"terms": float(len(found.model.drift.terms)), "criterion": found.criterion} for found in finite]
    supports = [scoring.support(found.model) for found in finite]
    path = name_rivals(path, scoring.problem.library, support := scoring.support(best.model), supports.__getitem__)
    regressions = [landscape.regression] if landscape and np.isfinite(landscape.quadratic.deviance) else []
    return best, Selection(support, path, regressions=regressions)


def _trial(scoring: FisherScoring, start: StateSpaceModel, best: Optimum) -> Optimum:
    """Fit briefly from `start`. If that leap diverges, its new terms are added to those of `best`, from zero."""
    found = scoring.maximise(start, TRIAL_ITERATIONS, best.criterion)
    if np.isfinite(found.criterion):
        return found
    both = scoring.with_support(best.model, scoring.support(start) | scoring.support(best.model))
    return scoring.maximise(both, TRIAL_ITERATIONS, best.criterion)


def _is_at_floor(scoring: FisherScoring, model: StateSpaceModel, factor: float = 10) -> bool:
    """Tell whether the model has noise, and all of it is about the least that a fit may assume."""
    sds = model.space.is_sd
    return bool(sds.any() and np.all(model.values[sds] ** 2 <= factor * scoring.scales.floors(model.space)[sds]))


class _Landscape:
    """The quadratic at a model that has every term, as a regression of `target` on the terms kept."""

    def __init__(self, scoring: FisherScoring, model: StateSpaceModel, quadratic: Quadratic) -> None:
        self.scoring, self.model, self.quadratic, self.full = scoring, model, quadratic, scoring.support(model)

    def _columns(self, support: Array) -> Array:
        columns = np.ones(len(self.model.values), dtype=bool)
        columns[self.model.drift.coefficients] = support[self.full]
        return columns

    def _without(self, columns: Array) -> Quadratic:
        """Return the quadratic with the other values set to zero."""
        design, dropped = self.quadratic.design, np.flatnonzero(~columns)
        target = self.quadratic.target + design[:, dropped] @ self.model.values[dropped]
        return Quadratic(self.quadratic.deviance, design[:, columns], target)

    def start_for(self, support: Array) -> StateSpaceModel:
        model, reduced = self.scoring.with_support(self.model, support), self._without(self._columns(support))
        objective = self.scoring.objective(model)
        steps = np.array([objective.step(model.values, reduced, damping) for damping in _DAMPINGS])
        steps[:, len(model.drift.free) :] = 0  # the noise suited the old terms, and is safer left until the new fit
        return self.scoring.best_of(model, np.array([objective.moved(model.values, step) for step in steps]))[0]

    def refit(self, support: Array) -> tuple[Array, float]:
        model, reduced = self.scoring.with_support(self.model, support), self._without(self._columns(support))
        objective, coefficients = self.scoring.objective(model), np.zeros(support.shape)
        step = objective.step(model.values, reduced)
        coefficients[support] = objective.moved(model.values, step)[model.drift.coefficients]
        return coefficients, reduced.deviance + np.sum((reduced.design @ step - reduced.target) ** 2)

    @cached_property
    def regression(self) -> TermRegression:
        """The quadratic as a regression on the optional terms, beside all other values."""
        library, count = self.scoring.problem.library, self.scoring.likelihood.count
        given, optional = self._columns(library.kept), self.full & ~library.kept
        reduced, parameters = self._without(given), list(compress(self.model.space.parameters, given))
        columns = self.quadratic.design[:, ~given]
        return TermRegression(library, optional, columns, reduced.design, parameters, reduced.target, count)

    def proposals(self) -> list[Array]:
        """List the supports that look best, in that order."""
        if not np.isfinite(self.quadratic.deviance):
            return []
        scores, kept = self.regression.search(lambda misfit: misfit), self.scoring.problem.library.kept
        best = sorted(scores, key=scores.__getitem__)[:_PROPOSALS]
        return [kept | self.regression.support(subset) for subset in best]
