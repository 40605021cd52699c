"""The likelihood fit that a series and its options call for, and `auto`'s choice of likelihood."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from hybridsde.api.options import Options
from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.errors import ConfigError, FitError, listing, require_known
from hybridsde.model.equations import Equations
from hybridsde.model.physics import KnownDrift
from hybridsde.model.variables import Variables
from hybridsde.sparse.closed_form import fit_closed_form
from hybridsde.sparse.increments import Increments
from hybridsde.sparse.library import build_library
from hybridsde.sparse.problem import Estimate, Problem

_USABLE = 0.7  # of the measured rows: with fewer steps between complete rows, the closed forms waste the data
_AUTO_WORK = 3e10  # operations in one pass of the filter over the whole library: some 15 seconds


def estimate(variables: Variables, runs: list[Run], options: Options) -> Estimate:
    known, increments = KnownDrift(options.physics, variables), Increments.along(runs)
    steps = sum(int(np.isfinite(run.values).sum()) for run in runs) // len(variables.measured) - len(runs)
    degree = None if options.model == "physics" else options.degree
    carried = len(increments) if options.likelihood in ("euler", "trapezoid") else steps
    library = build_library(variables, degree, carried, options.terms, options.keep, options.forbid)
    problem = Problem(library, known, options.noise, options.select, options.threshold, options.seed)
    with threadpool_limits(1, "blas"):  # the matrices are small, and threads only slow them down
        if options.likelihood == "filter" or options.filter_reason:
            found = _by_filter(problem, runs, options, options.filter_reason or Estimate.reason, steps)
        elif options.likelihood == "auto":
            found = _auto(problem, runs, increments, options, steps)
        else:
            found = fit_closed_form(problem, increments, options.likelihood)
    if not all(
        np.isfinite(part).all() for part in (found.equations.values, found.equations.covariance, found.deviance)
    ):
        raise FitError("The fit overflowed. Rescale the data nearer to 1, or lower degree.")
    return found


def _auto(problem: Problem, runs: list[Run], increments: Increments, options: Options, steps: int) -> Estimate:
    """The closed forms, unless the data or their residuals call for the filter."""
    gaps = f"only {len(increments):,} of about {steps:,} steps join two complete rows"
    obstacle, sparse = _obstacle(problem, runs), len(increments) < _USABLE * steps
    if sparse and not obstacle:
        return _by_filter(problem, runs, options, gaps, steps)
    closed = fit_closed_form(problem, increments, "auto")
    if not closed.rough:
        return closed
    try:
        if not obstacle:
            found = _by_filter(problem, runs, options, closed.rough, steps)
            # Data that Euler steps made is not the sampled process that the filter assumes.
            made_by_euler = (
                closed.likelihood == "euler" and closed.criterion / closed.count < found.criterion / found.count
            )
            return closed if made_by_euler and closed.count == found.count else found
    except FitError as failure:
        obstacle = f"it failed. {failure}"
    risk = f"{closed.likelihood} was used instead, and may give false terms, biased coefficients and too large a G"
    return replace(
        closed,
        misfits=(),
        doubts=(
            f"The data needs the filter, because {closed.rough}. {risk}. The filter was not used because {obstacle}",
        ),
    )


def _obstacle(problem: Problem, runs: list[Run]) -> str | None:
    """Why `auto` cannot use the filter."""
    if problem.known.external:
        return "it cannot run a torch module. Write the physics as equations."
    d, values = len(problem.library.allowed), int(problem.library.allowed.sum()) + len(problem.known.free)
    lanes = values + 2 * d
    if sum(map(len, runs)) * lanes * (8 * values + 5 * d**3 + d * lanes / 4) > _AUTO_WORK:
        return (
            "the problem is too large for it. Lower degree, use fewer rows or states, or insist with likelihood=filter."
        )
    return None


def _by_filter(problem: Problem, runs: list[Run], options: Options, reason: str, steps: int) -> Estimate:
    from hybridsde.sparse.filtering.fit import fit_by_filter  # Numba is slow to import

    if problem.known.external:
        raise ConfigError("The filter cannot run physics that is a torch module. Write it as equations.")
    problem.require_steps(steps, "are measured")
    given = _measurement_sd(options.measurement_sd, problem.known.variables.measured)
    return replace(fit_by_filter(problem, runs, given), reason=reason)


def _measurement_sd(given: float | list[float] | Mapping[str, float] | None, names: tuple[str, ...]) -> Array:
    """For each measured state; NaN where it is to be estimated."""
    if isinstance(given, Mapping):
        require_known("state in measurement_sd", given, names)
        return np.array([given.get(name, np.nan) for name in names])
    if isinstance(given, list) and len(given) != len(names):
        raise ConfigError(f"measurement_sd has {len(given)} entries, but {listing(names)} are measured. Give one each.")
    return np.full(len(names), np.nan if given is None else given)


def physics_doubts(equations: Equations, options: Options) -> tuple[str, ...]:
    known, doubts = equations.drift.known, []
    for parameter, value, error in zip(known.free, equations.values, equations.errors, strict=False):
        if min(value - parameter.low, parameter.high - value) <= 1e-6 * error:
            doubts.append(f"{parameter.name!r} sits on its bound, {value:.4g}. Check the bound and the physics.")
        elif abs(value - parameter.mean) > 5 * parameter.sd:
            doubts.append(
                f"{parameter.name!r} came out as {value:.4g}, far outside its prior of {parameter.mean:.4g} ± "
                f"{parameter.sd:.4g}. Check the prior's units and the physics."
            )
    free = len(known.free)
    errors = equations.errors[:free]
    vague = errors > np.abs(equations.physics_values) / 2
    tied = (np.abs(equations.covariance[:free, :free]) > 0.99 * np.outer(errors, errors)) & np.outer(vague, vague)
    if names := [parameter.name for parameter, row in zip(known.free, tied, strict=True) if row.sum() > 1]:
        doubts.append(f"The data determines only a combination of {listing(names)}. Fix one, or give it a prior.")
    bare = [state for state, row in zip(known.variables.states, known.expressions, strict=True) if row == 0]
    if options.model == "physics" and bare and not known.external:
        doubts.append(f"The physics gives {listing(bare)} no drift. Add equations, or let model=sparse find them.")
    return tuple(doubts)
