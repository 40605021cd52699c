"""Choose the support of a `Regression`, by the method that the problem names."""

from dataclasses import replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.errors import ConfigError
from hybridsde.inference.least_squares import independent
from hybridsde.inference.problem import Path, Problem, Selection
from hybridsde.inference.regression import Regression
from hybridsde.inference.selection.penalised import Block, select_by_penalty
from hybridsde.inference.selection.rivals import name_rivals
from hybridsde.inference.selection.threshold import select_by_threshold
from hybridsde.inference.solution import solve
from hybridsde.inference.subsets import Subset
from hybridsde.inference.term_regression import TermRegression
from hybridsde.model.drift_terms import coefficient_of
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
        own = _of_state(problem, regression, state)
        blocks.append(Block.of(own.columns[:, full[own.optional]] / sd, own.given, own.target / sd))
    return select_by_penalty(problem, full, blocks, refit, regression.count)


def largest_support(problem: Problem, regression: Regression) -> Array:
    """Mark every allowed term that is not a combination of the physics' derivatives and of simpler terms."""
    support = problem.library.kept.copy()
    for state in range(len(support)):
        own = _of_state(problem, regression, state)
        support[own.optional] = independent(own.columns, own.given)
    return support


def _of_state(problem: Problem, regression: Regression, state: int) -> TermRegression:
    library, design = problem.library, regression.design[state]
    optional, kept = np.zeros_like(library.allowed), np.flatnonzero(library.kept[state])
    optional[state] = library.allowed[state] & ~library.kept[state]
    of_kept = [coefficient_of(library.variables.states[state], library.terms[j]) for j in kept]
    columns, given = design[:, np.flatnonzero(optional[state])], np.hstack([regression.slopes(state), design[:, kept]])
    target = regression.projected[:, state]
    return TermRegression(library, optional, columns, given, [*problem.known.free, *of_kept], target, regression.count)


def _search_each_state(problem: Problem, regression: Regression) -> Selection:
    """Search the states one by one. The path follows them in turn, each with the others at their best."""
    support = problem.library.kept.copy()
    squares = np.maximum(regression.unexplained.diagonal(), regression.floor * regression.count)
    visits, regressions = list[tuple[TermRegression, Subset, float, float]](), []
    for state in progress(range(len(support)), "Selecting terms"):
        pool = squares if problem.noise_kind == "scalar" else squares[state : state + 1]
        count, total, own = regression.count * len(pool), pool.sum(), _of_state(problem, regression, state)
        if not own.optional.any():
            continue
        scores = own.search(lambda misfit, count=count, total=total: count * np.log1p(misfit / total))  # type: ignore[misc]
        chosen = min(scores, key=scores.__getitem__)
        support |= own.support(chosen)
        visits += [(own, subset, len(subset) - len(chosen), score - scores[chosen]) for subset, score in scores.items()]
        sd = np.sqrt(total / count * np.exp((scores[chosen] - own.cost(chosen)) / count))
        regressions.append(replace(own, columns=own.columns / sd, given=own.given / sd, target=own.target / sd))
    best = solve(problem, regression, support).deviance + problem.library.cost(support, regression.count)
    size = support.sum()
    path: Path = [{"terms": float(size + more), "criterion": float(best + behind)} for *_, more, behind in visits]

    def support_of(visit: int) -> Array:
        own, subset, *_ = visits[visit]
        return support & ~own.optional | own.support(subset)

    return Selection(support, name_rivals(path, problem.library, support, support_of), regressions=regressions)


def _require_independent_kept(problem: Problem, regression: Regression) -> None:
    library = problem.library
    for state, name in enumerate(library.variables.states):
        kept = np.flatnonzero(library.kept[state])
        for j in kept[~independent(regression.design[state][:, kept], regression.slopes(state))]:
            raise ConfigError(
                f"In keep: {to_text(library.terms[j])!r} of {name!r} cannot be told from the other kept terms "
                "or from a change in the physics' parameters. Remove it, or fix those parameters."
            )
