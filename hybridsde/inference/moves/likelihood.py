"""The fit of one problem, and the choice of its likelihood: the closed forms, or the filter where it does better."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from hybridsde.data.blocks import ROWS, blocks
from hybridsde.data.checks import isolated_spike
from hybridsde.data.increments import Increments
from hybridsde.data.run import Run
from hybridsde.data.sampling import stretches
from hybridsde.errors import FitError
from hybridsde.inference.closed_form import fit_closed_form, name_of_likelihood
from hybridsde.inference.filter_cost import filter_work, lanes_work
from hybridsde.inference.moves.common_key import noise_floors, under_one_key
from hybridsde.inference.moves.solver_error import solver_error
from hybridsde.inference.problem import Estimate, Problem
from hybridsde.inference.search import costs
from hybridsde.inference.search.improve import Candidate, Decision, Standing, improve
from hybridsde.inference.search.score import Score
from hybridsde.model.model import StateSpaceModel
from hybridsde.progress import expecting
from hybridsde.solvers.capabilities import first_serving, obstacle

_USABLE = 0.7  # of the measured rows: with fewer steps between complete rows, the closed forms waste the data
_EVIDENT = 8  # standard errors of a measurement error: more than a misfit of the drift would cause
_FEW_STEPS = 500  # too few for the residuals' correlation to show measurement error, so the filter is asked
_AUTO_WORK = 3e10  # operations in one pass of the filter over the whole library: some 15 seconds
_WORK_RATE = 1e8  # of those operations, for each second of the whole fit
_CLOSED_RATE = 1e9  # rows times the square of the terms, for each second of a fit by the closed forms
_FEWEST_ROWS, _MOST_ROWS = 5000, 100_000  # on which the terms are selected if all rows are too many
_STRETCH = 1000  # rows


def fit_problem(problem: Problem, runs: list[Run]) -> Estimate:
    """Select the terms and fit them, by the problem's likelihood or by the one that suits the data."""
    fit = partial(_by_likelihood, runs=runs)
    if problem.blank.functions and not problem.start:
        from hybridsde.inference.functions.fit import fit_with_functions  # Numba is slow to import

        return fit_with_functions(problem, runs, fit_problem)
    found = improve(fit(problem.folded()), [partial(solver_error, fit=fit)])
    problem = problem.with_noise_of(found.model)
    rivals = tuple(each._replace(model=problem.unfold(each.model)) for each in found.rivals)
    return replace(found, problem=problem, model=problem.unfold(found.model), rivals=rivals)


def measured_steps(runs: list[Run]) -> int:
    """Count the steps that are measured, completely or not."""
    measured = sum(int(np.isfinite(block).sum()) for block in blocks(*(run.values for run in runs)))
    return measured // runs[0].values.shape[1] - len(runs)


def likelihood_for(problem: Problem) -> str:
    """Name the first likelihood that serves the problem, or refuse the one that was asked for."""
    providers = ["trapezoid", "filter"] if problem.likelihood == "auto" else [problem.likelihood]
    return first_serving(providers, problem.needs, f"likelihood={problem.likelihood}", "Use auto or filter.")


def _by_likelihood(problem: Problem, runs: list[Run]) -> Estimate:
    asked = problem.likelihood
    if likelihood_for(problem) == "filter":
        # What the user asked for is done whatever it takes, and under `vary` each run needs its own values.
        fit = _filtered_within_means if problem.adapted and not problem.vary else _filtered
        found = _for_reason(fit(problem, runs), obstacle("trapezoid", problem.needs))
    else:
        with expecting(sum(map(len, runs)) * len(problem.library.terms) ** 2 / _CLOSED_RATE):
            found = _by_the_better(problem, runs) if asked == "auto" else fit_closed_form(problem, runs, asked)
    if not all(np.isfinite(part).all() for part in (found.model.values, found.model.covariance, found.score.deviance)):
        raise FitError("The fit overflowed. Rescale the data nearer to 1, or lower degree.")
    return found


def _by_the_better(problem: Problem, runs: list[Run]) -> Estimate:
    """Fit by the closed forms, and by the filter if there is a reason to think that it does better."""
    if problem.start and _has_evident_error(problem.start):  # which no closed form allows for
        return _filtered_within_means(problem, runs)
    steps, usable = measured_steps(runs), len(Increments.along(runs))
    if usable < _USABLE * steps and not _hindrance(problem, runs):
        reason = f"only {usable:,} of about {steps:,} steps join two complete rows"
        return _for_reason(_filtered_within_means(problem, runs), reason)
    if any(map(_has_replicates, runs)) and not _hindrance(problem, runs):
        return _for_reason(_filtered_within_means(problem, runs), "replicates show measurement error")
    return improve(fit_closed_form(problem, runs, "auto"), [_the_filter])


def _has_evident_error(model: StateSpaceModel) -> bool:
    is_estimated = model.space.has_role("measurement_sd") & (model.errors > 0)
    return bool(np.any(is_estimated & (model.values > _EVIDENT * model.errors)))


def _has_replicates(run: Run) -> bool:
    rows = np.flatnonzero(np.diff(run.t[:ROWS]) == 0)
    return bool(np.nan_to_num(run.values[rows + 1] - run.values[rows]).any())


def _the_filter(standing: Standing[Estimate]) -> Iterator[Candidate[Estimate]]:
    """Propose the filter, and warn if the data needs it and it cannot be had."""
    closed, problem, runs = standing.best, standing.best.problem, standing.best.runs
    if not (closed.rough or closed.hints_at_error or measured_steps(runs) < _FEW_STEPS):
        return
    if closed.likelihood == "euler" and problem.start and problem.start.euler_step:
        return  # Euler steps won the first fit too, and the filter is slowest where it loses

    def fit() -> Estimate | None:
        found = _filtered_within_means(problem, runs)
        is_shorter = len(found.model.drift.terms) < len(closed.model.drift.terms)
        # Else it is the same model, or one with terms that fit the error of whatever computed the data.
        return found if closed.rough or is_shorter or not found.model.is_exact else None

    if not (hindrance := _hindrance(problem, runs)):
        reason = closed.rough or "it finds measurement error or needs fewer terms"
        yield Candidate("likelihood", name_of_likelihood, fit, reason, _scores_above_floor)
        hindrance = f"it failed. {standing.failure}" if standing.failure else None
    if closed.rough and hindrance:
        warning = (
            f"The data needs the filter, because {closed.rough}. {closed.likelihood} was used instead, and may give "
            f"false terms, biased coefficients and too large a G. The filter was not used because {hindrance}"
        )
        standing.best = replace(closed, warnings=(*closed.warnings, warning))


def _scores_above_floor(closed: Estimate, filtered: Estimate) -> tuple[Score, Score]:
    """Score both fits. If the filter's is exact and shorter, the likelihoods say nothing, and only costs count."""
    old, new = under_one_key(closed, filtered)
    old = old.with_costs(rough=costs.ROUGH_TRAPEZOID if closed.rough and closed.likelihood == "trapezoid" else 0)
    variances = np.sum(filtered.model.amplitude**2, axis=1)
    is_exact = filtered.model.is_exact and np.all(variances <= 10 * noise_floors(closed.runs))
    is_shorter = len(filtered.model.drift.terms) < len(closed.model.drift.terms)
    return old, replace(new, deviance=min(new.deviance, old.deviance)) if is_exact and is_shorter else new


def _filtered(problem: Problem, runs: list[Run], most_work: float = np.inf) -> Estimate:
    """Fit by the filter. `most_work` limits the `lanes_work`."""
    from hybridsde.inference.filtering.fit import fit_by_filter  # Numba is slow to import

    problem.require_steps(measured_steps(runs), "are measured")
    with expecting(filter_work(problem, runs) / _WORK_RATE):
        return fit_by_filter(problem, runs, lanes_work(problem, runs) <= most_work)


def _filtered_within_means(problem: Problem, runs: list[Run]) -> Estimate:
    """Fit by the filter. If the rows are too many for that, select the terms on some, and fit only those to more."""
    if (rows := _affordable_rows(problem, runs)) >= sum(map(len, runs)):
        return _filtered(problem, runs, _AUTO_WORK)
    is_whole = bool(problem.initial.stated)
    pilot = _filtered(problem, stretches(runs, min(rows, _MOST_ROWS), _STRETCH, is_whole), _AUTO_WORK)
    problem = problem.with_noise_of(pilot.model)
    chosen = replace(problem.library, allowed=pilot.selection.support, kept=pilot.selection.support)
    narrow = replace(problem, library=chosen, start=pilot.model)
    found = _filtered(narrow, stretches(runs, _affordable_rows(narrow, runs), _STRETCH, is_whole), _AUTO_WORK)
    reason = f"a search on all would take too long; their values are fitted to {found.count:,}"
    sampled = Decision("terms", f"selected on {pilot.count:,} rows", reason=reason)
    selection = pilot.selection if found.model.variables == pilot.model.variables else found.selection
    return replace(found, problem=problem, selection=selection, decisions=(*found.decisions, sampled))


def _affordable_rows(problem: Problem, runs: list[Run]) -> int:
    return int(sum(map(len, runs)) * _AUTO_WORK / filter_work(problem, runs))


def _for_reason(found: Estimate, reason: str | None) -> Estimate:
    """Record the `reason` for the filter, if one left no choice."""
    forced = [Decision("likelihood", "filter", reason=reason)] if reason else []
    return replace(found, decisions=(*forced, *found.decisions))


def _hindrance(problem: Problem, runs: list[Run]) -> str | None:
    """Say why `auto` cannot use the filter, if it cannot."""
    if _affordable_rows(problem, runs) < min(_FEWEST_ROWS, sum(map(len, runs))):
        return (
            "the problem is too large for it. Lower degree, use fewer rows or states, or insist with likelihood=filter."
        )
    if spike := isolated_spike(runs, problem.known.variables.measured):
        return f"{spike}, far outside the rest. If that is an outlier or a code for a missing value, replace it by NaN."
    return None
