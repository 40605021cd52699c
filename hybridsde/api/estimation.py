"""The likelihood fit that a series and its options call for."""

import numpy as np
from threadpoolctl import threadpool_limits

from hybridsde.api.options import Options
from hybridsde.data.series import Series
from hybridsde.errors import FitError, listing
from hybridsde.model.equations import Equations
from hybridsde.model.physics import KnownDrift
from hybridsde.model.variables import Variables
from hybridsde.sparse.closed_form import fit_closed_form
from hybridsde.sparse.increments import Increments
from hybridsde.sparse.library import build_library
from hybridsde.sparse.problem import Estimate, Problem


def estimate(series: Series, options: Options) -> Estimate:
    variables = Variables(tuple(series.names), tuple(series.inputs))
    known = KnownDrift(options.physics, variables)
    increments = Increments.of(series)
    degree = None if options.model == "physics" else options.degree
    library = build_library(variables, degree, len(increments), options.terms, options.keep, options.forbid)
    problem = Problem(library, known, options.noise, options.select, options.threshold, options.seed)
    with threadpool_limits(1, "blas"):  # the matrices are small, and threads only slow them down
        found = fit_closed_form(problem, increments, options.likelihood)
    if not all(
        np.isfinite(part).all() for part in (found.equations.values, found.equations.covariance, found.deviance)
    ):
        raise FitError("The fit overflowed. Rescale the data nearer to 1, or lower degree.")
    return found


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
    bare = [state for state, row in zip(known.variables.states, known.expressions, strict=True) if row == 0]
    if options.model == "physics" and bare and not known.external:
        doubts.append(f"The physics gives {listing(bare)} no drift. Add equations, or let model=sparse find them.")
    return tuple(doubts)
