"""Term selection under the filter: search the quadratic approximation, and confirm on the likelihood itself."""

from dataclasses import replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.filtering.guess import Guess
from hybridsde.inference.filtering.likelihood import Quadratic
from hybridsde.inference.filtering.scoring import Optimum, Scorer
from hybridsde.inference.problem import Path, Selection
from hybridsde.inference.selection.penalised import Block, select_by_penalty
from hybridsde.inference.selection.search import Candidates, independent, search
from hybridsde.inference.selection.threshold import select_by_threshold

_ROUNDS = 12
_PROPOSALS = 3
_DAMPINGS = (0, 1e-3, 1e-2, 0.1)  # far from its point, the quadratic may mislead


def select_terms(scorer: Scorer, start: Optimum) -> tuple[Optimum, Selection]:
    """The other methods also begin with the search, since the filter needs a sparse start."""
    problem = scorer.problem
    full = _largest_support(scorer, start.guess)
    if np.any(start.guess.support & ~full):
        start = scorer.maximise(scorer.with_support(start.guess, start.guess.support & full))
    best, path = _search(scorer, start, full)
    if problem.select == "search":
        return best, Selection(best.guess.support, path)
    whole = scorer.maximise(scorer.with_support(best.guess, full))
    if problem.select == "none":
        return whole, Selection(full)
    landscape = _Landscape(scorer, whole.guess, whole.quadratic)
    if problem.select == "threshold":
        selection = select_by_threshold(problem, full, landscape.refit, scorer.count)
    else:
        selection = select_by_penalty(problem, full, [landscape.block()], landscape.refit, scorer.count)
    return replace(scorer, ridge=selection.ridge).maximise(landscape.guess_for(selection.support)), selection


def _largest_support(scorer: Scorer, guess: Guess) -> Array:
    """Judged on the terms themselves: finite differences are too rough to show an exact dependence."""
    library, known = scorer.problem.library, scorer.problem.known
    points = scorer.likelihood.typical_points(guess)
    terms = np.nan_to_num(library.tape(points)).T
    slopes = np.nan_to_num(known.slopes_at(points, guess.values[: len(known.free)]))
    support = library.kept.copy()
    for state, own in enumerate(slopes):
        optional = library.allowed[state] & ~library.kept[state]
        support[state, optional] = independent(terms[:, optional], np.hstack([own.T, terms[:, library.kept[state]]]))
    return support


def _search(scorer: Scorer, best: Optimum, full: Array) -> tuple[Optimum, Path]:
    tried = {best.guess.support.tobytes(): best}
    wide = scorer.with_support(best.guess, full).drift  # made once, so that its tape is too
    for _ in range(_ROUNDS if np.any(full & ~scorer.problem.library.kept) else 0):
        guess = scorer.with_support(best.guess, full, wide)
        landscape = _Landscape(scorer, guess, scorer.quadratic(guess))
        for support in landscape.proposals():
            if (key := support.tobytes()) not in tried:
                tried[key] = scorer.maximise(landscape.guess_for(support), give_up_above=best.criterion)
                if tried[key].criterion < best.criterion:
                    best = tried[key]
                    break
        else:
            break
    finite = [found for found in tried.values() if np.isfinite(found.criterion)]
    return best, [{"terms": float(found.guess.support.sum()), "criterion": found.criterion} for found in finite]


class _Landscape:
    """The quadratic at a guess that has every term, as a regression of `target` on the terms kept."""

    def __init__(self, scorer: Scorer, guess: Guess, quadratic: Quadratic) -> None:
        self.scorer, self.guess, self.quadratic = scorer, guess, quadratic
        self.terms = slice(len(guess.drift.known.free), len(guess.values))

    def _columns(self, support: Array) -> Array:
        columns = np.ones(self.guess.size, dtype=bool)
        columns[self.terms] = support[self.guess.support]
        return columns

    def _without(self, columns: Array) -> Quadratic:
        """The quadratic with the other values set to zero."""
        design, dropped = self.quadratic.design, np.flatnonzero(~columns)
        target = self.quadratic.target + design[:, dropped] @ self.guess.values[dropped]
        return Quadratic(self.quadratic.deviance, design[:, columns], target)

    def guess_for(self, support: Array) -> Guess:
        guess = self.scorer.with_support(self.guess, support)
        reduced = self._without(self._columns(support))
        steps = np.array([self.scorer.step(guess, reduced, damping) for damping in _DAMPINGS])
        steps[:, len(guess.values) :] = 0  # the noise suited the old terms, and is safer left until the new fit
        options = [guess.moved(step) for step in steps]
        return options[int(np.argmin(self.scorer.deviances(options)))]

    def refit(self, support: Array) -> tuple[Array, float]:
        guess, reduced = self.scorer.with_support(self.guess, support), self._without(self._columns(support))
        step = self.scorer.step(guess, reduced)
        return guess.moved(step).coefficients, reduced.deviance + np.sum((reduced.design @ step - reduced.target) ** 2)

    def block(self) -> Block:
        given = self._columns(self.scorer.problem.library.kept)
        reduced = self._without(given)
        return Block.of(self.quadratic.design[:, ~given], reduced.design, reduced.target)

    def proposals(self) -> list[Array]:
        """The supports that look best, in that order."""
        if not np.isfinite(self.quadratic.deviance):
            return []
        library = self.scorer.problem.library
        optional, given = self.guess.support & ~library.kept, self._columns(library.kept)
        terms, reduced = np.nonzero(optional)[1], self._without(given)
        penalties = library.penalties(self.scorer.count)[terms]
        candidates = Candidates(self.quadratic.design[:, ~given], penalties, library.degrees[terms], reduced.design)
        scores = search(candidates, reduced.target, lambda misfit: misfit)
        supports = np.tile(library.kept, (min(len(scores), _PROPOSALS), 1, 1))
        for support, subset in zip(supports, sorted(scores, key=scores.__getitem__), strict=False):
            support[optional] = np.isin(range(len(terms)), list(subset))
        return list(supports)
