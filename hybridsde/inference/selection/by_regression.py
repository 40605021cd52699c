"""Choose the support of a `Regression`, by the method that the problem names."""

import numpy as np

from hybridsde.arrays import Array
from hybridsde.errors import ConfigError
from hybridsde.inference.least_squares import independent
from hybridsde.inference.problem import Path, Problem, Selection
from hybridsde.inference.regression import Regression
from hybridsde.inference.selection.penalised import Block, select_by_penalty
from hybridsde.inference.selection.rivals import name_rivals
from hybridsde.inference.selection.search import Candidates, search
from hybridsde.inference.selection.threshold import select_by_threshold
from hybridsde.inference.solution import solve
from hybridsde.progress import progress
from hybridsde.symbolic.notation import to_text


def select(problem: Problem, regression: Regression) -> Selection:
    """Choose the terms on a regression, by the problem's method."""
    _require_independent_kept(problem, regression)
    if problem.select == "search":
        return _search_each_state(problem, regression)
    full = largest_support(problem, regression)
    if problem.select == "none":
        return Selection(full)

    def refit(support: Array) -> tuple[Array, float]:
        solution = solve(problem, regression, support)
        coefficients = np.zeros(support.shape)
        coefficients[support] = solution.values[len(problem.known.free) :]
        return coefficients, solution.deviance

    if problem.select == "threshold":
        return select_by_threshold(problem, full, refit, regression.count)
    sds = np.sqrt(regression.floored(regression.unexplained / regression.count).diagonal())
    blocks = []
    for state, sd in enumerate(sds):
        optional, candidates = _candidates(problem, regression, state)
        columns = candidates.columns[:, full[state, optional]]
        blocks.append(Block.of(columns / sd, candidates.given, regression.projected[:, state] / sd))
    return select_by_penalty(problem, full, blocks, refit, regression.count)


def largest_support(problem: Problem, regression: Regression) -> Array:
    """Every allowed term that is not a combination of the physics' derivatives and of simpler terms."""
    support = problem.library.kept.copy()
    for state in range(len(support)):
        optional, candidates = _candidates(problem, regression, state)
        support[state, optional] = independent(candidates.columns, candidates.given)
    return support


def _candidates(problem: Problem, regression: Regression, state: int) -> tuple[Array, Candidates]:
    library = problem.library
    optional = np.flatnonzero(library.allowed[state] & ~library.kept[state])
    given = np.hstack([regression.slopes(state), regression.design[state][:, np.flatnonzero(library.kept[state])]])
    penalties = library.penalties(regression.count)[optional]
    return optional, Candidates(regression.design[state][:, optional], penalties, library.degrees[optional], given)


def _search_each_state(problem: Problem, regression: Regression) -> Selection:
    """The path follows the states one after another, each with the others at their best."""
    support = problem.library.kept.copy()
    squares = np.maximum(regression.unexplained.diagonal(), regression.floor * regression.count)
    visits, subsets = [], []
    for state in progress(range(len(support)), "Selecting terms"):
        pool = squares if problem.noise_kind == "scalar" else squares[state : state + 1]
        count, total = regression.count * len(pool), pool.sum()
        optional, candidates = _candidates(problem, regression, state)
        scores = search(
            candidates,
            regression.projected[:, state],
            lambda misfit, count=count, total=total: count * np.log1p(misfit / total),  # type: ignore[misc]
        )
        support[state, optional[list(min(scores, key=scores.__getitem__))]] = True
        visits.append([(len(subset), score) for subset, score in scores.items() if len(optional)])
        subsets += [(state, optional, subset) for subset in scores if len(optional)]
    best = solve(problem, regression, support).deviance
    best += problem.library.cost(support, regression.count)
    path: Path = []
    for visited in filter(None, visits):
        best_size, best_score = min(visited, key=lambda visit: visit[1])
        path += [
            {"terms": float(support.sum() + size - best_size), "criterion": float(best + score - best_score)}
            for size, score in visited
        ]

    def support_of(visit: int) -> Array:
        (state, optional, subset), other = subsets[visit], support.copy()
        other[state, optional] = [j in subset for j in range(len(optional))]
        return other

    return Selection(support, name_rivals(path, problem.library, support, support_of))


def _require_independent_kept(problem: Problem, regression: Regression) -> None:
    library = problem.library
    for state, name in enumerate(library.variables.states):
        kept = np.flatnonzero(library.kept[state])
        for j in kept[~independent(regression.design[state][:, kept], regression.slopes(state))]:
            raise ConfigError(
                f"In keep: {to_text(library.terms[j])!r} of {name!r} cannot be told from the other kept terms "
                "or from a change in the physics' parameters. Remove it, or fix those parameters."
            )
