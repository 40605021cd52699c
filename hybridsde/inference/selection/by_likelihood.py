"""Term selection by scoring: search the quadratic approximation, and confirm on the likelihood itself."""

from dataclasses import replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.least_squares import independent
from hybridsde.inference.optimiser import Quadratic
from hybridsde.inference.problem import Path, Selection
from hybridsde.inference.scoring import FisherScoring, Optimum
from hybridsde.inference.selection.penalised import Block, select_by_penalty
from hybridsde.inference.selection.rivals import name_rivals
from hybridsde.inference.selection.search import Candidates, search
from hybridsde.inference.selection.threshold import select_by_threshold
from hybridsde.model.model import StateSpaceModel

TRIAL_ITERATIONS = 12  # a set of terms that converges slowly is mostly wrong, and the next round offers a better
_ROUNDS = 20
_PROPOSALS = 3
_DAMPINGS = (0, 1e-3, 1e-2, 0.1)  # far from its point, the quadratic may mislead


def select_terms(scoring: FisherScoring, start: Optimum) -> tuple[Optimum, Selection]:
    """Choose the terms by the problem's method. All begin with the search, since the filter needs a sparse start."""
    problem, count = scoring.problem, scoring.likelihood.count
    full = _largest_support(scoring, start.model)
    # Under a conserved quantity the start may have terms that simpler ones could replace. The search does that.
    best, path = _search(scoring, start, full | scoring.support(start.model))
    if problem.select == "search":
        return best, Selection(scoring.support(best.model), path)
    whole = scoring.maximise(scoring.with_support(best.model, full))
    if problem.select == "none":
        return whole, Selection(full)
    landscape = _Landscape(scoring, whole.model, whole.quadratic)
    if problem.select == "threshold":
        selection = select_by_threshold(problem, full, landscape.refit, count)
    else:
        selection = select_by_penalty(problem, full, [landscape.block()], landscape.refit, count)
    return replace(scoring, ridge=selection.ridge).maximise(landscape.start_for(selection.support)), selection


def _largest_support(scoring: FisherScoring, model: StateSpaceModel) -> Array:
    """Judged on the terms themselves: finite differences are too rough to show an exact dependence."""
    library, points = scoring.problem.library, scoring.likelihood.typical_points(model)
    terms = np.nan_to_num(library.tape(points)).T
    slopes = np.nan_to_num(model.drift.known.slopes_at(points, model.physics_values))
    support = library.kept.copy()
    for state, own in enumerate(slopes):
        optional = library.allowed[state] & ~library.kept[state]
        support[state, optional] = independent(terms[:, optional], np.hstack([own.T, terms[:, library.kept[state]]]))
    return support


def _search(scoring: FisherScoring, best: Optimum, full: Array) -> tuple[Optimum, Path]:
    """Each round takes the first proposal that is better. When none is, the best is fitted to the end."""
    tried, finished = {scoring.support(best.model).tobytes(): best}, None
    wide = scoring.with_support(best.model, full).drift  # made once, so that its tape is too
    for rounds_left in reversed(range(_ROUNDS if np.any(full & ~scoring.problem.library.kept) else 0)):
        model = scoring.with_support(best.model, full, wide)
        landscape = _Landscape(scoring, model, scoring.objective(model).quadratic(model.values))
        is_exact = _is_at_floor(scoring, best.model)  # then more terms can only fit the solver's error
        for support in landscape.proposals() if rounds_left else []:
            if (key := support.tobytes()) not in tried and not (
                is_exact and support.sum() > len(best.model.drift.terms)
            ):
                tried[key] = scoring.maximise(landscape.start_for(support), TRIAL_ITERATIONS, best.criterion)
                if not np.isfinite(tried[key].criterion):  # the leap was too far, so add the new terms from zero
                    both = scoring.with_support(best.model, support | scoring.support(best.model))
                    tried[key] = scoring.maximise(both, TRIAL_ITERATIONS, best.criterion)
                if tried[key].criterion < best.criterion:
                    best = tried[key]
                    break
        else:
            if best.settled or is_exact or best is finished:
                break
            best = finished = tried[scoring.support(best.model).tobytes()] = scoring.maximise(best.model)
    finite = [found for found in tried.values() if np.isfinite(found.criterion)]
    path: Path = [{"terms": float(len(found.model.drift.terms)), "criterion": found.criterion} for found in finite]
    supports = [scoring.support(found.model) for found in finite]
    return best, name_rivals(path, scoring.problem.library, scoring.support(best.model), supports.__getitem__)


def _is_at_floor(scoring: FisherScoring, model: StateSpaceModel) -> bool:
    """Whether the model has noise, and all of it is about the least that a fit may assume."""
    sds = model.space.is_sd
    return bool(sds.any() and np.all(model.values[sds] ** 2 <= 10 * scoring.scales.floors(model.space)[sds]))


class _Landscape:
    """The quadratic at a model that has every term, as a regression of `target` on the terms kept."""

    def __init__(self, scoring: FisherScoring, model: StateSpaceModel, quadratic: Quadratic) -> None:
        self.scoring, self.model, self.quadratic, self.full = scoring, model, quadratic, scoring.support(model)

    def _columns(self, support: Array) -> Array:
        columns = np.ones(len(self.model.values), dtype=bool)
        columns[self.model.drift.coefficients] = support[self.full]
        return columns

    def _without(self, columns: Array) -> Quadratic:
        """The quadratic with the other values set to zero."""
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

    def block(self) -> Block:
        given = self._columns(self.scoring.problem.library.kept)
        reduced = self._without(given)
        return Block.of(self.quadratic.design[:, ~given], reduced.design, reduced.target)

    def proposals(self) -> list[Array]:
        """The supports that look best, in that order."""
        if not np.isfinite(self.quadratic.deviance):
            return []
        library = self.scoring.problem.library
        optional, given = self.full & ~library.kept, self._columns(library.kept)
        terms, reduced = np.nonzero(optional)[1], self._without(given)
        penalties = library.penalties(self.scoring.likelihood.count)[terms]
        candidates = Candidates(self.quadratic.design[:, ~given], penalties, library.degrees[terms], reduced.design)
        scores = search(candidates, reduced.target, lambda misfit: misfit)
        supports = np.tile(library.kept, (min(len(scores), _PROPOSALS), 1, 1))
        for support, subset in zip(supports, sorted(scores, key=scores.__getitem__), strict=False):
            support[optional] = np.isin(range(len(terms)), list(subset))
        return list(supports)
