"""From the options to a search: they only choose the parts of the problem, and the moves in their order."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from hybridsde.api.option_checks import MOST_HIDDEN
from hybridsde.api.options import Options
from hybridsde.api.specification import by_column, given_parts
from hybridsde.data.checks import inputs_look_smooth
from hybridsde.data.increments import Increments
from hybridsde.data.run import Run, median_step
from hybridsde.data.sampling import stretches
from hybridsde.errors import FitWarning, require_known
from hybridsde.inference.library import MAX_TERMS, Library, build_library, far_origins
from hybridsde.inference.moves.free_runs import (
    ForecastScores,
    bounded_free_run,
    fit_for_forecasts,
    law_for_horizon,
    one_step_fit,
)
from hybridsde.inference.moves.laws import laws
from hybridsde.inference.moves.likelihood import fit_problem, measured_steps
from hybridsde.inference.problem import Estimate, Problem
from hybridsde.inference.search.improve import Move, improve
from hybridsde.model.variables import Variables
from hybridsde.solvers.capabilities import first_serving

_QUARTIC_TERMS = 70  # a variance may be of degree 4, the square of a quadratic G, in up to four variables
_START_ROWS, _START_STRETCH = 4000, 1000  # of the one-step fit from which a fit for a horizon starts
_DRIVEN_HORIZON, _UNDRIVEN_HORIZON = 200, 10  # rows, for learned hidden states


def problem_of(variables: Variables, runs: list[Run], options: Options) -> Problem:
    """Read the given parts, and make the candidates that the data can carry."""
    known, law, observation, initial = given_parts(variables, options, median_step(runs))
    initial.require_near(runs)
    steps = len(Increments.along(runs)) if options.likelihood in ("euler", "trapezoid") else measured_steps(runs)
    degree = None if options.model == "physics" or not variables.measured else options.degree
    origins = far_origins(variables, runs)
    wanted = _variance_terms(variables, options, steps) if options.noise == "state" else law
    return Problem(
        library=build_library(variables, degree, steps, options.terms, options.keep, options.forbid, origins),
        known=known,
        observation=observation,
        initial=initial,
        noise_kind="diagonal" if wanted else options.noise,
        select=options.select,
        threshold=options.threshold,
        seed=options.seed,
        likelihood=options.likelihood,
        inputs_look_smooth=inputs_look_smooth(runs),
        law=wanted,
        jumps=options.jumps,
        white=problem_of(variables.without_memory(), runs, options) if variables.remembering else None,
        vary=tuple(options.vary),
    )


def problem_again(variables: Variables, runs: list[Run], options: Options) -> Problem:
    """Return `problem_of` without its warnings, which the first fit has issued."""
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        return problem_of(variables, runs, options)


def _variance_terms(variables: Variables, options: Options, steps: int) -> Library:
    visible = len(variables.names) - len(variables.hidden) - 1
    sizes = {degree: math.comb(visible + degree, degree) for degree in (1, 2, 4)}
    most = {1: math.inf, 2: min(MAX_TERMS / 2, steps / 5), 4: min(_QUARTIC_TERMS, steps / 20)}
    return build_library(variables, max(n for n in sizes if sizes[n] <= most[n]), steps, options.terms)


def estimate(variables: Variables, runs: list[Run], options: Options) -> Estimate:
    """Select the terms and fit them, with no further move."""
    with threadpool_limits(1, "blas"):
        return fit_problem(problem_of(variables, runs, options), runs)


def search(variables: Variables, runs: list[Run], options: Options) -> Estimate:
    """Fit `runs`, whose inputs are as they were applied, with every move that the options call for but the residual."""
    require_known("input in delay", options.delay, variables.inputs)
    with threadpool_limits(1, "blas"):  # the matrices are small, and threads only slow them down
        if options.learns_hidden:
            return _with_learned_states(variables, runs, options)
        problem = problem_of(variables, runs, options)
        if options.is_for_horizon:
            return _for_horizon(problem, runs, options)
        # A trained model starts from the polynomial, and `with_network` sets a law against its residual.
        moves = [bounded_free_run, *_law_moves(options, is_unasked_too=options.model == "sparse")]
        return _with_delays(lambda acting: improve(fit_problem(problem, acting), moves), variables, runs, options)


def _law_moves(options: Options, is_unasked_too: bool) -> list[Move[Estimate]]:
    """Return the search for laws. Unless `is_unasked_too`, `library=auto` tries only the user's own terms."""
    library = "polynomial" if options.library == "auto" and not is_unasked_too else options.library
    return [partial(laws, library=library)]


def _with_delays(
    fit: Callable[[list[Run]], Estimate], variables: Variables, runs: list[Run], options: Options
) -> Estimate:
    if not options.delay:
        return fit(runs)
    from hybridsde.inference.free_run.delay import fit_with_delays  # Numba is slow to import

    given = {variables.inputs.index(name): delay for name, delay in options.delay.items()}
    return fit_with_delays(fit, runs, given, variables.inputs)


def horizon_of(variables: Variables, options: Options) -> int:
    """Return the rows ahead for which the drift is fitted."""
    return options.horizon or (_DRIVEN_HORIZON if variables.inputs else _UNDRIVEN_HORIZON)


def _forecast_scores(variables: Variables, options: Options) -> ForecastScores:
    from hybridsde.analysis.bands import forecast_error  # Numba is slow to import

    return ForecastScores(partial(forecast_error, seed=options.seed), horizon_of(variables, options))


def _for_horizon(problem: Problem, runs: list[Run], options: Options) -> Estimate:
    """Fit some rows one step ahead, go on from there to the horizon, and keep whatever forecasts best."""
    first_serving(["rollout"], problem.needs, "horizon", "Leave it out.")
    variables, scores = problem.known.variables, _forecast_scores(problem.known.variables, options)

    def fit_some_rows(acting: list[Run]) -> Estimate:
        return fit_problem(problem, stretches(acting, _START_ROWS, _START_STRETCH, bool(problem.initial.stated)))

    start = _with_delays(fit_some_rows, variables, runs, options)
    law = improve(start, _law_moves(options, is_unasked_too=options.model == "sparse"))
    law = replace(law, model=replace(law.model, delays=start.model.delays))
    moves: list[Move[Estimate]] = [partial(one_step_fit, start=law, scores=scores)]
    if law.problem.shaped:
        moves.insert(0, partial(law_for_horizon, law=law, runs=runs, scores=scores))
    best = improve(fit_for_forecasts(start, runs, scores.horizon), moves)
    if best.model is not law.model:
        return best
    whole = _with_delays(partial(fit_problem, law.problem), variables, runs, options)
    return replace(whole, decisions=(*best.decisions, *whole.decisions))


def _with_learned_states(variables: Variables, runs: list[Run], options: Options) -> Estimate:
    from hybridsde.inference.free_run.hidden import HiddenFit  # Numba is slow to import

    sds = by_column(options.measurement_sd, variables.measured, "measurement_sd", None)
    horizon = horizon_of(variables, options) if options.is_for_horizon else _UNDRIVEN_HORIZON
    counts = [options.hidden] if isinstance(options.hidden, int) else list(range(1, MOST_HIDDEN + 1))

    def linear(acting: list[Run]) -> Estimate:
        learner = HiddenFit(variables, sds, acting, horizon)
        return learner.finish(learner.linear(counts))

    model = _with_delays(linear, variables, runs, options).model if options.delay else None
    learner = HiddenFit(variables, sds, model.input_curve.acting_in(runs) if model else runs, horizon)
    model = learner.with_bends(model or learner.linear(counts), np.random.default_rng(options.seed))
    if not options.is_for_horizon:
        return learner.finish(model, by_filter=True)
    return learner.finish(learner.polish(model, steps=5))


def with_network(sparse: Estimate, options: Options) -> Estimate:
    """Add the built-in residual of `model=hybrid` and `model=neural` to the result of `search`."""
    from hybridsde.analysis.diagnostics.replicas import replicas_of  # Numba is slow to import
    from hybridsde.inference.moves.residual import best_for_horizon, with_residual
    from hybridsde.inference.residual.fit import Shape

    network = options.network
    shape = Shape(network.width, network.depth, network.time, options.has_terms, options.seed)

    def imitation() -> Estimate:
        """Fit the network to a simulation of the terms, which have not learned the data's one path by heart."""
        replicas = replicas_of(sparse.model, sparse.runs, options.seed)
        simulated = [replace(run, values=paths[0]) for run, paths in zip(replicas.runs, replicas.paths, strict=True)]
        return replace(with_residual(replace(sparse, runs=simulated), shape), runs=sparse.runs)

    with threadpool_limits(1, "blas"):
        if not options.is_for_horizon:
            law = improve(
                sparse, [partial(laws, library="auto")] if options.has_terms and options.library == "auto" else []
            )
            law = replace(law, model=replace(law.model, delays=sparse.model.delays))
            return with_residual(sparse, shape, law if law.problem.shaped is not sparse.problem.shaped else None)
        if not (found := with_residual(sparse, shape)).model.drift.residuals:
            return found
        scores = _forecast_scores(sparse.model.variables, options)
        return best_for_horizon(found, sparse, scores, None if options.has_terms else imitation)
