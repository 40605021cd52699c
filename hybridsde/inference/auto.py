"""`likelihood="auto"`: fit by the closed forms, by the filter where it may do better, and compare the two."""

from dataclasses import replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.checks import isolated_spike
from hybridsde.data.increments import Increments
from hybridsde.data.run import Run
from hybridsde.errors import FitError
from hybridsde.inference.closed_form import PILOT_STEPS, fit_closed_form
from hybridsde.inference.filter_cost import filter_work, lanes_work
from hybridsde.inference.optimiser import PROCESS_FLOOR
from hybridsde.inference.problem import Estimate, Problem

_USABLE = 0.7  # of the measured rows: with fewer steps between complete rows, the closed forms waste the data
_FEW_STEPS = 500  # too few for the residuals' correlation to show measurement error, so the filter is asked
_MEASURABLE = 4  # standard errors of an sd, which are 2 of its variance
_SHORTER_MARGIN = 10  # in the criterion
_AUTO_WORK = 3e10  # operations in one pass of the filter over the whole library: some 15 seconds


def fit_auto(problem: Problem, runs: list[Run], increments: Increments, steps: int) -> Estimate:
    """The better of the closed forms and the filter. `steps` counts the measured steps, complete or not."""
    if len(increments) < _USABLE * steps and not _obstacle(problem, runs):
        reason = f"only {len(increments):,} of about {steps:,} steps join two complete rows"
        return fit_filtered(problem, runs, steps, reason, _AUTO_WORK)
    closed = fit_closed_form(problem, increments, "auto")
    if not closed.rough and steps >= _FEW_STEPS:
        return closed
    if not (obstacle := _obstacle(problem, runs)):
        if closed.likelihood == "euler" and problem.start and problem.start.like.euler_step:
            return closed  # Euler steps won the first fit too, and the filter is slowest where it loses
        try:
            return _better(closed, fit_filtered(problem, runs, steps, Estimate.reason, _AUTO_WORK), increments)
        except FitError as failure:
            obstacle = f"it failed. {failure}"
    if not closed.rough:
        return closed
    warning = (
        f"The data needs the filter, because {closed.rough}. {closed.likelihood} was used instead, and may give "
        f"false terms, biased coefficients and too large a G. The filter was not used because {obstacle}"
    )
    return replace(closed, doubts=(*closed.doubts, warning))


def fit_filtered(problem: Problem, runs: list[Run], steps: int, reason: str, most_work: float = np.inf) -> Estimate:
    """The filter's fit, with the `reason` for it that the user is shown. `most_work` limits the `lanes_work`."""
    from hybridsde.inference.filtering.fit import fit_by_filter  # Numba is slow to import

    problem.require_steps(steps, "are measured")
    return replace(fit_by_filter(problem, runs, lanes_work(problem, runs) <= most_work), reason=reason)


def _better(closed: Estimate, filtered: Estimate, increments: Increments) -> Estimate:
    """The fit with the lower criterion, after the prior cost that `_case_for_filter` gives the filter."""
    # Among models that are exact to the noise floor the likelihood says nothing, and the shorter one is the law.
    is_exact = (
        np.all(np.sum(filtered.model.amplitude**2, axis=1) <= 10 * _floors(increments)) and filtered.model.is_exact
    )
    if is_exact and len(filtered.model.drift.terms) < len(closed.model.drift.terms):
        return replace(
            filtered, reason=closed.rough or f"it fits exactly, and with fewer terms than {closed.likelihood}"
        )
    reason, cost = _case_for_filter(closed, filtered)
    # Criteria of different rows cannot be compared, so there the case for the filter decides alone.
    lead = _floored_criterion(closed, increments) - filtered.criterion if closed.count == filtered.count else 0
    return replace(filtered, reason=reason) if lead >= cost else closed


def _case_for_filter(closed: Estimate, filtered: Estimate) -> tuple[str, float]:
    """Why the filter might be preferred, and by how much its criterion must then be lower."""
    if closed.rough:
        # The trapezoid's density is not valid on such data. Euler's is, and wins if Euler steps made the data.
        return closed.rough, 0 if closed.likelihood == "euler" else -np.inf
    model, sds = filtered.model, filtered.model.space.has_role("measurement_sd")
    if np.any(model.values[sds] > _MEASURABLE * model.errors[sds]):
        return "it finds measurement error", 0
    if filtered.selection.support.sum() < closed.selection.support.sum():
        return f"it fits better than {closed.likelihood}, and with fewer terms", _SHORTER_MARGIN
    return "", np.inf  # it would gain nothing but time, or terms that fit the error of whatever computed the data


def _floored_criterion(closed: Estimate, increments: Increments) -> float:
    """The criterion if G were held to the filter's floor.

    On data without noise, enough terms fit any rule down to rounding. Under one floor both fits reach it, and the
    shorter equation wins.
    """
    floors = _floors(increments)
    shares = np.clip(np.sum(closed.model.amplitude**2, axis=1) / np.maximum(floors, 1e-300), 1e-300, 1)
    return closed.criterion + closed.count * float(np.sum(shares - 1 - np.log(shares)))


def _floors(increments: Increments) -> Array:
    """The least variance of each state's process noise that the filter assumes."""
    steps = increments.thinned(PILOT_STEPS).whole()
    return PROCESS_FLOOR * np.mean(steps.rate**2 * steps.dt, axis=1)


def _obstacle(problem: Problem, runs: list[Run]) -> str | None:
    """Why `auto` cannot use the filter."""
    if filter_work(problem, runs) > _AUTO_WORK:
        return (
            "the problem is too large for it. Lower degree, use fewer rows or states, or insist with likelihood=filter."
        )
    if spike := isolated_spike(runs, problem.known.variables.measured):
        return f"{spike}, far outside the rest. If that is an outlier or a code for a missing value, replace it by NaN."
    return None
