"""The likelihood fit that a series and its options call for, and `auto`'s choice of likelihood."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from hybridsde.api.options import Options
from hybridsde.api.specification import given_parts
from hybridsde.data.blocks import blocks
from hybridsde.data.checks import isolated_spike
from hybridsde.data.increments import Increments
from hybridsde.data.run import Run, median_step
from hybridsde.errors import ConfigError, FitError, listing
from hybridsde.inference.closed_form import fit_closed_form
from hybridsde.inference.library import MAX_TERMS, Library, build_library
from hybridsde.inference.problem import Estimate, Problem
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.noise_law import StateDependentDiffusion
from hybridsde.model.variables import Variables

_USABLE = 0.7  # of the measured rows: with fewer steps between complete rows, the closed forms waste the data
_FEW_STEPS = 500  # too few for the residuals' correlation to show measurement error, so the filter is asked
_MEASURABLE = 4  # standard errors of an sd, which are 2 of its variance
_QUARTIC_TERMS = 70  # a variance may be of degree 4, the square of a quadratic G, in up to four variables
_TORCH_COST = 100  # of a row of the filter, against the compiled one
_AUTO_WORK = 3e10  # operations in one pass of the filter over the whole library: some 15 seconds


def problem_of(variables: Variables, runs: list[Run], options: Options) -> Problem:
    """The given parts, and the candidates that the data can carry."""
    known, law, observation, initial = given_parts(variables, options, median_step(runs))
    steps = len(Increments.along(runs)) if options.likelihood in ("euler", "trapezoid") else _measured_steps(runs)
    degree = None if options.model == "physics" or not variables.measured else options.degree
    library = build_library(variables, degree, steps, options.terms, options.keep, options.forbid)
    wanted = _variance_terms(variables, options, steps) if options.noise == "state" else law
    kind = "diagonal" if wanted else options.noise
    selection = (options.select, options.threshold, options.seed)
    problem = Problem(library, known, observation, initial, kind, *selection, law=wanted, vary=tuple(options.vary))
    white = problem_of(variables.without_memory(), runs, options) if variables.remembering else None
    return replace(problem, jumps=options.jumps, white=white)


def _measured_steps(runs: list[Run]) -> int:
    measured = sum(int(np.isfinite(block).sum()) for block in blocks(*(run.values for run in runs)))
    return measured // runs[0].values.shape[1] - len(runs)


def estimate(variables: Variables, runs: list[Run], options: Options) -> Estimate:
    return fit_problem(problem_of(variables, runs, options), runs, options)


def fit_problem(problem: Problem, runs: list[Run], options: Options) -> Estimate:
    increments, steps = Increments.along(runs), _measured_steps(runs)
    with threadpool_limits(1, "blas"):  # the matrices are small, and threads only slow them down
        reason = options.filter_reason or _law_needs_filter(problem, options)
        if options.likelihood == "filter" or reason:
            found = _by_filter(problem, runs, options, reason or Estimate.reason, steps)
        elif options.likelihood == "auto":
            found = _auto(problem, runs, increments, options, steps)
        else:
            found = fit_closed_form(problem, increments, options.likelihood)
    if not all(np.isfinite(part).all() for part in (found.model.values, found.model.covariance, found.deviance)):
        raise FitError("The fit overflowed. Rescale the data nearer to 1, or lower degree.")
    return found


def _law_needs_filter(problem: Problem, options: Options) -> str | None:
    """Why the noise law cannot be fitted apart from the drift, if it cannot."""
    law, reason = problem.law, None
    if isinstance(law, StateDependentDiffusion) and any(parameter in problem.known.space for parameter in law.free):
        reason = "the drift and the noise share a parameter"
    elif problem.law and not problem.noisy.all():
        reason = "a state has no noise"
    if reason and options.likelihood in ("euler", "trapezoid"):
        raise ConfigError(f"likelihood={options.likelihood} cannot serve, because {reason}. Use auto or filter.")
    return reason


def _variance_terms(variables: Variables, options: Options, steps: int) -> Library:
    visible = len(variables.names) - len(variables.hidden) - 1
    sizes = {degree: math.comb(visible + degree, degree) for degree in (1, 2, 4)}
    most = {1: math.inf, 2: min(MAX_TERMS / 2, steps / 5), 4: min(_QUARTIC_TERMS, steps / 20)}
    return build_library(variables, max(n for n in sizes if sizes[n] <= most[n]), steps, options.terms)


def _auto(problem: Problem, runs: list[Run], increments: Increments, options: Options, steps: int) -> Estimate:
    """The closed forms, unless the data or their residuals call for the filter."""
    gaps = f"only {len(increments):,} of about {steps:,} steps join two complete rows"
    if len(increments) < _USABLE * steps and not _obstacle(problem, runs):
        return _by_filter(problem, runs, options, gaps, steps)
    closed = fit_closed_form(problem, increments, "auto")
    obstacle = _obstacle(problem, runs) if closed.rough or steps < _FEW_STEPS else None
    if closed.rough and not obstacle:
        try:
            return _better(closed, _by_filter(problem, runs, options, closed.rough, steps))
        except FitError as failure:
            obstacle = f"it failed. {failure}"
    if closed.rough:
        warning = (
            f"The data needs the filter, because {closed.rough}. {closed.likelihood} was used instead, and may give "
            f"false terms, biased coefficients and too large a G. The filter was not used because {obstacle}"
        )
        return replace(closed, doubts=(*closed.doubts, warning))
    if steps < _FEW_STEPS and not obstacle:
        with suppress(FitError):
            found = _by_filter(problem, runs, options, "it finds measurement error", steps)
            model, sds = found.model, found.model.space.has_role("measurement_sd")
            return found if np.any(model.values[sds] > _MEASURABLE * model.errors[sds]) else closed
    return closed


def _better(closed: Estimate, filtered: Estimate) -> Estimate:
    """The filter's fit, unless Euler steps made the data: that is not the sampled process that it assumes."""
    comparable = closed.likelihood == "euler" and closed.count == filtered.count
    return closed if comparable and closed.criterion < filtered.criterion else filtered


def _obstacle(problem: Problem, runs: list[Run]) -> str | None:
    """Why `auto` cannot use the filter."""
    d, values = len(problem.library.allowed), int(problem.library.allowed.sum()) + len(problem.known.free)
    lanes = values + 2 * d
    rows = sum(map(len, runs)) * (1 if problem.known.is_symbolic else _TORCH_COST)
    if rows * lanes * (8 * values + 5 * d**3 + d * lanes / 4) > _AUTO_WORK:
        return (
            "the problem is too large for it. Lower degree, use fewer rows or states, or insist with likelihood=filter."
        )
    if spike := isolated_spike(runs, problem.known.variables.measured):
        return f"{spike}, far outside the rest. If that is an outlier or a code for a missing value, replace it by NaN."
    return None


def _by_filter(problem: Problem, runs: list[Run], options: Options, reason: str, steps: int) -> Estimate:
    from hybridsde.inference.filtering.fit import fit_by_filter  # Numba is slow to import

    problem.require_steps(steps, "are measured")
    return replace(fit_by_filter(problem, runs), reason=reason)


def physics_doubts(model: StateSpaceModel, options: Options) -> tuple[str, ...]:
    known, doubts = model.drift.known, []
    for parameter, value, error in zip(known.free, model.values, model.errors, strict=False):
        if min(value - parameter.low, parameter.high - value) <= 1e-6 * error:
            doubts.append(f"{parameter.name!r} sits on its bound, {value:.4g}. Check the bound and the physics.")
        elif abs(value - parameter.mean) > 5 * parameter.sd:
            doubts.append(
                f"{parameter.name!r} came out as {value:.4g}, far outside its prior of {parameter.mean:.4g} ± "
                f"{parameter.sd:.4g}. Check the prior's units and the physics."
            )
    free = len(known.free)
    errors = model.errors[:free]
    vague = errors > np.abs(model.physics_values) / 2
    tied = (np.abs(model.covariance[:free, :free]) > 0.99 * np.outer(errors, errors)) & np.outer(vague, vague)
    if names := [parameter.name for parameter, row in zip(known.free, tied, strict=True) if row.sum() > 1]:
        doubts.append(f"The data determines only a combination of {listing(names)}. Fix one, or give it a prior.")
    bare = [state for state, row in zip(known.variables.states, known.expressions, strict=True) if row == 0]
    bare = [state for state in bare if str(known.physics and known.physics.equations.get(state)).strip() != "0"]
    if options.model == "physics" and bare and known.is_symbolic:
        doubts.append(f"The physics gives {listing(bare)} no drift. Add equations, or let model=sparse find them.")
    return tuple(doubts)
