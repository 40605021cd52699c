"""The likelihood fit that a series and its options call for."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from hybridsde.api.options import Options
from hybridsde.api.specification import given_parts
from hybridsde.data.blocks import blocks
from hybridsde.data.increments import Increments
from hybridsde.data.run import Run, median_step
from hybridsde.errors import ConfigError, FitError, listing
from hybridsde.inference.auto import fit_auto, fit_filtered
from hybridsde.inference.closed_form import fit_closed_form
from hybridsde.inference.library import MAX_TERMS, Library, build_library, far_origins
from hybridsde.inference.problem import Estimate, Problem
from hybridsde.inference.selection.solver_error import without_solver_error
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.noise_law import StateDependentDiffusion
from hybridsde.model.variables import Variables

_QUARTIC_TERMS = 70  # a variance may be of degree 4, the square of a quadratic G, in up to four variables


def problem_of(variables: Variables, runs: list[Run], options: Options) -> Problem:
    """The given parts, and the candidates that the data can carry."""
    known, law, observation, initial = given_parts(variables, options, median_step(runs))
    initial.require_near(runs)
    steps = len(Increments.along(runs)) if options.likelihood in ("euler", "trapezoid") else _measured_steps(runs)
    degree = None if options.model == "physics" or not variables.measured else options.degree
    origins = far_origins(variables, runs)
    library = build_library(variables, degree, steps, options.terms, options.keep, options.forbid, origins)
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
    """Select the terms and fit them, with no search for wider laws."""
    return fit_problem(problem_of(variables, runs, options), runs, options)


def fit_problem(problem: Problem, runs: list[Run], options: Options) -> Estimate:
    """Select the terms and fit them, by the likelihood that the options call for."""
    fit = partial(_by_likelihood, runs=runs, options=options)
    return without_solver_error(problem, runs, fit(problem), fit)


def _by_likelihood(problem: Problem, runs: list[Run], options: Options) -> Estimate:
    increments, steps = Increments.along(runs), _measured_steps(runs)
    with threadpool_limits(1, "blas"):  # the matrices are small, and threads only slow them down
        reason = options.filter_reason or _law_needs_filter(problem, options)
        if options.likelihood == "filter" or reason:
            found = fit_filtered(problem, runs, steps, reason or Estimate.reason)
        elif options.likelihood == "auto":
            found = fit_auto(problem, runs, increments, steps)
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


def physics_doubts(model: StateSpaceModel, options: Options) -> tuple[str, ...]:
    """Warn of physics parameters that sit on a bound, defy their prior or are confounded, and of missing equations."""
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
