"""From the options to a search: they only choose the parts of the problem, and the moves in their order."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
from threadpoolctl import threadpool_limits

from hybridsde.analysis.bands import forecast_error
from hybridsde.api.option_checks import MOST_HIDDEN
from hybridsde.api.options import Options
from hybridsde.api.specification import by_column, given_parts, variables_of, without_volatility
from hybridsde.data.checks import inputs_look_smooth
from hybridsde.data.increments import Increments
from hybridsde.data.run import Run, median_step
from hybridsde.data.sampling import stretches
from hybridsde.errors import ConfigError, FitError, FitWarning, require_known
from hybridsde.inference.free_run.delay import fit_with_delays, with_delays
from hybridsde.inference.free_run.hidden import HiddenFit
from hybridsde.inference.free_run.horizon import affordable_degree
from hybridsde.inference.library import build_library, far_origins, variance_library
from hybridsde.inference.moves.adaptation import adaptation
from hybridsde.inference.moves.free_runs import (
    ForecastScores,
    bounded_free_run,
    fit_for_forecasts,
    law_for_horizon,
    one_step_fit,
)
from hybridsde.inference.moves.laws import laws
from hybridsde.inference.moves.level_shift import laws_or_level_shift
from hybridsde.inference.moves.likelihood import fit_problem, likelihood_for, measured_steps
from hybridsde.inference.moves.particles import checked_by_particles
from hybridsde.inference.moves.physics_meaning import physics_meaning
from hybridsde.inference.moves.residual import with_residual
from hybridsde.inference.particle_fit import best_start, fit_by_particles
from hybridsde.inference.problem import Estimate, Problem
from hybridsde.inference.residual.fit import Shape
from hybridsde.inference.search.costs import of_input_curves
from hybridsde.inference.search.improve import Candidate, Decision, Move, Standing, improve
from hybridsde.inference.shortlist import shortlist
from hybridsde.inference.volatility import volatility_starts, volatility_states
from hybridsde.model.drift import Drift
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.module_physics import known_drift
from hybridsde.model.sensors import Sensors
from hybridsde.model.variables import Variables
from hybridsde.solvers.capabilities import first_serving, require_plain_sensors

_START_ROWS, _START_STRETCH = 4000, 1000  # of the one-step fit from which a fit for a horizon starts
_DRIVEN_HORIZON, _UNDRIVEN_HORIZON = 200, 10  # rows, for learned hidden states


def problem_of(variables: Variables, runs: list[Run], options: Options) -> Problem:
    """Read the given parts, and make the candidates that the data can carry."""
    known, law, observation, initial, events = given_parts(variables, options, median_step(runs))
    observation = observation.calibrated(runs) if isinstance(observation, Sensors) else observation
    groups = [[each] if isinstance(each, str) else list(dict.fromkeys(each)) for each in options.vary]
    initial.require_near(runs)
    steps = len(Increments.along(runs)) if options.likelihood in ("euler", "trapezoid") else measured_steps(runs)
    degree = None if options.model == "physics" or not variables.measured else options.degree
    origins = far_origins(variables, runs)
    wanted = variance_library(variables, steps, options.terms) if options.noise == "state" else law
    library = build_library(variables, degree, steps, options.terms, options.keep, options.forbid, origins)
    if events.own_inputs:  # a dose is no rate
        is_free = [all(each.name not in events.own_inputs for each in term.free_symbols) for term in library.terms]
        library = replace(library, allowed=library.allowed & np.array(is_free, dtype=bool) | library.kept)
    return Problem(
        library=library,
        known=known,
        observation=observation,
        initial=initial,
        noise_kind="diagonal" if wanted else options.noise,
        select=options.select,
        threshold=options.threshold,
        seed=options.seed,
        likelihood="filter" if options.likelihood == "particle" else options.likelihood,  # from whose fit they start
        input_curves=of_input_curves(inputs_look_smooth(runs), options.input_curve),
        law=wanted,
        jumps=options.jumps,
        white=problem_of(variables.without_memory(), runs, options) if variables.remembering else None,
        vary=tuple(name for group in groups for name in group),
        correlated=tuple(dict.fromkeys(pair for group in groups for pair in combinations(group, 2))),
        events=events,
    )


def require_possible(problem: Problem, options: Options) -> None:
    """Refuse parts that the likelihood or the horizon of `options` cannot serve, before any work is done."""
    likelihood_for(problem)
    if options.likelihood == "particle":
        first_serving(["particle"], problem.needs, "likelihood=particle", "Leave that out, or use likelihood=filter.")
    if options.is_for_horizon:
        first_serving(["rollout"], problem.needs, "horizon", "Leave it out.")
    if problem.jumps:
        require_plain_sensors(problem.observation)


def problem_again(variables: Variables, runs: list[Run], options: Options) -> Problem:
    """Return `problem_of` without its warnings, which the first fit has issued."""
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        return problem_of(variables, runs, options)


def estimate(variables: Variables, runs: list[Run], options: Options) -> Estimate:
    """Select the terms and fit them, with no further move."""
    with threadpool_limits(1, "blas"):
        return fit_problem(problem_of(variables, runs, options), runs)


def search(variables: Variables, runs: list[Run], options: Options) -> Estimate:
    """Fit `runs`, whose inputs are as they were applied, with every move that the options call for but the residual."""
    require_known("input in delay", options.delay, variables.inputs)
    if options.input_curve != "auto" and not variables.inputs:
        raise ConfigError("input_curve has no effect, since the data has no inputs. Name them when you read it.")
    if options.learns_hidden:
        return _with_learned_states(variables, runs, options)
    if options.is_for_horizon:
        return _for_horizon(variables, runs, options)
    require_possible(problem := problem_of(variables, runs, options), options)
    if _has_volatility(problem, options):
        return _with_volatility(problem, runs, options)
    return _by_steps(problem, runs, options)


def _by_steps(problem: Problem, runs: list[Run], options: Options) -> Estimate:
    def fit(acting: list[Run]) -> Estimate:
        return improve(fit_problem(problem, acting), _moves(acting, options))

    return _with_delays(fit, problem.known.variables, runs, options)


def _has_volatility(problem: Problem, options: Options) -> bool:
    """Tell whether a hidden state sets the size of the noise, and particles may be used to see it."""
    may_sample = options.likelihood in ("auto", "particle") and not options.is_for_horizon
    return may_sample and bool(volatility_states(problem.blank))


def _with_volatility(problem: Problem, runs: list[Run], options: Options) -> Estimate:
    """Find a start for the particles: from a fit without the volatility, or the Kalman filter's if that can see it."""
    volatile, variables, starts = volatility_states(problem.blank), problem.known.variables, []
    if not any(volatile.values()):
        with suppress(FitError):
            starts.append(_by_steps(problem, runs, options))
    if problem.vary and not starts:
        raise ConfigError("vary cannot go with a hidden state that only sets the noise. Fit each run alone.")
    spared = (FitError, ConfigError) if starts else ()
    with suppress(*spared), warnings.catch_warnings(action="ignore", category=FitWarning):
        simpler = without_volatility(options, problem.blank, volatile)
        calm = search(variables_of(variables.columns, variables.inputs, simpler), runs, simpler)
        starts += volatility_starts(problem, calm)
    return best_start(starts)


def with_particles(found: Estimate, options: Options) -> Estimate:
    """Go on by particles where they are asked for or needed, and under `auto` where the Kalman filter is in doubt."""
    count = None if options.is_trained else options.training.particles
    if _has_volatility(found.problem, options):
        return fit_by_particles(found, count, "a hidden state sets the size of the noise")
    if options.likelihood == "particle":
        return fit_by_particles(found, count, "it was asked for")
    is_open = options.likelihood == "auto" and found.likelihood == "filter" and not options.is_for_horizon
    return checked_by_particles(found, count) if is_open else found


def _moves(runs: list[Run], options: Options) -> list[Move[Estimate]]:
    """List the moves of a fit to single steps. The rows get their right weights before a law is sought.

    A misfit of the drift can hide what the noise is like, so those moves come again once a law has been found.
    """
    adapting = partial(adaptation, options=() if options.is_trained else options.adapt)
    has_time = options.model == "sparse" and options.library != "polynomial"

    meaning = partial(physics_meaning, fit=partial(fit_problem, runs=runs))

    def adapting_again(standing: Standing[Estimate]) -> Iterable[Candidate[Estimate]]:
        return adapting(standing) if standing.best.problem.shaped else ()

    seeking_laws = partial(laws_or_level_shift, laws=_laws(options)) if has_time else _laws(options)
    return [adapting, bounded_free_run, seeking_laws, adapting_again, meaning]


def _laws(options: Options) -> Move[Estimate]:
    """Return the search for laws. A trained model starts from the polynomial, and `with_network` tries a law."""
    is_left_out = options.library == "auto" and options.model != "sparse"
    return partial(laws, library="polynomial" if is_left_out else options.library)


def _with_delays(
    fit: Callable[[list[Run]], Estimate], variables: Variables, runs: list[Run], options: Options
) -> Estimate:
    if not options.delay:
        return fit(runs)
    given = {variables.inputs.index(name): delay for name, delay in options.delay.items()}
    return fit_with_delays(fit, runs, given, variables.inputs)


def _improved_under_delays(start: Estimate, move: Move[Estimate]) -> Estimate:
    """Make a `move` whose candidates are fitted to the inputs as the delays of `start` have them act."""
    if not start.model.delays:
        return improve(start, [move])
    return with_delays(improve(replace(start, score=start.score.with_costs(delays=0)), [move]), start.model.delays)


def horizon_of(variables: Variables, options: Options) -> int:
    """Return the rows ahead for which the drift is fitted."""
    return options.horizon or (_DRIVEN_HORIZON if variables.inputs else _UNDRIVEN_HORIZON)


def _for_horizon(variables: Variables, runs: list[Run], options: Options) -> Estimate:
    """Fit for the horizon. Unless the user chose the candidates, they are those that can be searched in minutes."""
    problem, degree = problem_of(variables, runs, options), affordable_degree(variables, runs, options.degree)
    if degree == options.degree or options.library != "auto" or options.model == "physics":
        return _best_forecasts(problem, runs, options)
    allowed = problem.library.allowed & (problem.library.degrees <= degree) | shortlist(problem, runs).support
    fewer = replace(problem, library=problem.library.narrowed(allowed))
    found = _best_forecasts(fewer, runs, replace(options, library="polynomial"))
    reason = "a search among all would take too long; library=polynomial insists on it"
    decision = Decision("candidates", f"those of degree {degree}, and others that explain much", reason=reason)
    return replace(found, decisions=(*found.decisions, decision))


def _best_forecasts(problem: Problem, runs: list[Run], options: Options) -> Estimate:
    """Fit some rows one step ahead, go on from there to the horizon, and keep whatever forecasts best."""
    require_possible(problem, options)
    variables = problem.known.variables
    scores = ForecastScores(partial(forecast_error, seed=options.seed), horizon_of(variables, options))

    def fit_some_rows(problem: Problem) -> Estimate:
        some = partial(stretches, rows=_START_ROWS, length=_START_STRETCH, whole=bool(problem.initial.stated))
        return _with_delays(lambda acting: fit_problem(problem, some(acting)), variables, runs, options)

    start = fit_some_rows(problem)
    law = _improved_under_delays(start, _laws(options))
    moves: list[Move[Estimate]] = [
        partial(law_for_horizon, law=law, runs=runs, scores=scores),
        partial(one_step_fit, start=law, scores=scores),
        partial(physics_meaning, fit=lambda fewer: fit_for_forecasts(fit_some_rows(fewer), runs, scores.horizon)),
    ]
    best = improve(fit_for_forecasts(start, runs, scores.horizon), moves)
    if best.model is not law.model:
        return best
    whole = _with_delays(partial(fit_problem, law.problem), variables, runs, options)
    return replace(whole, decisions=(*best.decisions, *whole.decisions))


def _with_learned_states(variables: Variables, runs: list[Run], options: Options) -> Estimate:
    sds = by_column(options.measurement_sd, variables.measured, "measurement_sd", None)
    errors = by_column(options.error, variables.measured, "error", "normal")
    horizon = horizon_of(variables, options) if options.is_for_horizon else _UNDRIVEN_HORIZON
    counts = [options.hidden] if isinstance(options.hidden, int) else list(range(1, MOST_HIDDEN + 1))
    curves = of_input_curves(inputs_look_smooth(runs), options.input_curve)

    given = StateSpaceModel.of(Drift(known_drift(options.physics, variables)))
    if given.drift.free:
        physics_alone = Options(model="physics", physics=options.physics, likelihood="trapezoid")
        given = estimate(variables, runs, physics_alone).model

    def linear(acting: list[Run]) -> Estimate:
        learner = HiddenFit(given, sds, curves, acting, horizon)
        return learner.finish(learner.linear(counts))

    model = _with_delays(linear, variables, runs, options).model if options.delay else None
    learner = HiddenFit(given, sds, curves, model.input_curve.acting_in(runs) if model else runs, horizon)
    model = learner.with_bends(model or learner.linear(counts), np.random.default_rng(options.seed))
    if not options.is_for_horizon:
        return learner.finish(learner.with_errors(model, errors), by_filter=True)
    return learner.finish(learner.polish(model, steps=5))


def with_network(sparse: Estimate, options: Options) -> Estimate:
    """Add the built-in residual of `model=hybrid` and `model=neural` to the result of `search`."""
    network = options.network
    shape = Shape(network.width, network.depth, network.time, options.has_terms, options.seed)
    tries_laws = options.has_terms and options.library == "auto"
    law = _improved_under_delays(sparse, partial(laws, library="auto")) if tries_laws else sparse
    is_polynomial = law.problem.shaped is sparse.problem.shaped  # or a law that multiplies out to one
    return with_residual(law, shape) if is_polynomial else with_residual(sparse, shape, law)
