"""Which fit the options `horizon`, `hidden=N` and `delay` call for. Without them it is the likelihood's."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from hybridsde.api.estimation import fit_problem, problem_of
from hybridsde.api.laws import refuse_laws, with_laws
from hybridsde.api.option_checks import MOST_HIDDEN
from hybridsde.api.options import Options
from hybridsde.api.result import FitResult
from hybridsde.api.specification import by_column
from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.data.sampling import stretches
from hybridsde.errors import ConfigError, require_known
from hybridsde.inference.library import Library
from hybridsde.inference.problem import Estimate, Problem, Selection
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.variables import Variables

Fitter = Callable[[list[Run]], Estimate]

_START_ROWS = 4000
_CLEARLY = 0.03
_DRIVEN_HORIZON, _UNDRIVEN_HORIZON = 200, 10  # rows, for learned hidden states


def fit_runs(variables: Variables, runs: list[Run], options: Options) -> tuple[Estimate, Library | None]:
    """Return the fit to `runs`, whose inputs are as they were applied, and the candidates that it chose from."""
    require_known("input in delay", options.delay, variables.inputs)
    if options.learns_hidden:
        with threadpool_limits(1, "blas"):
            return _learn_hidden(variables, runs, options), None
    problem = problem_of(variables, runs, options)
    if (options.horizon or 1) == 1 and not options.delay:
        return with_laws(problem, runs, _one_step(problem, runs, options), options), problem.library
    refuse_laws(problem, options, "delay" if options.delay else "horizon")
    if (options.horizon or 1) == 1:
        return _with_delays(
            lambda acting: _one_step(problem, acting, options), variables, runs, options
        ), problem.library
    from hybridsde.inference.free_run.horizon import fit_for_horizon  # Numba is slow to import

    if not problem.known.is_symbolic:
        raise ConfigError("horizon cannot run physics that is a torch module or has a network. Write it as equations.")
    whole = bool(problem.initial.stated)
    start = _with_delays(
        lambda acting: fit_problem(problem, stretches(acting, _START_ROWS, 1000, whole), options),
        variables,
        runs,
        options,
    )
    if start.model.stiff:
        raise ConfigError("horizon takes explicit steps, and this model is stiff. Leave horizon out.")
    with threadpool_limits(1, "blas"):
        found = fit_for_horizon(problem, start.model.input_curve.acting_in(runs), start.model, options.horizon or 1)
    # Where noise spreads the paths widely, their mean is no path of the drift, and the likelihood may forecast better.
    acting = found.model.input_curve.acting_in(runs)
    if forecasts_better(start, found, acting, options, margin=_CLEARLY):
        found = _with_delays(lambda acting: fit_problem(problem, acting, options), variables, runs, options)
        found = replace(found, reason=f"{found.reason}; a drift fitted to runs without noise forecasts worse")
    return found, problem.library


def forecasts_better(estimate: Estimate, rival: Estimate, runs: list[Run], options: Options, margin: float = 0) -> bool:
    """Whether `estimate` forecasts `runs` better than `rival` over the horizon, by a `margin` of the squared error.

    It must not be far worse well beyond the horizon either, as a model that drifts off slowly would be.
    """
    from hybridsde.analysis.bands import forecast_error

    def is_within(factor: float, horizon: int) -> bool:
        own, other = (forecast_error(each.model, runs, horizon, options.seed) for each in (estimate, rival))
        return own < factor * other

    horizon = _horizon(estimate.model.variables, options)
    return is_within(1 - margin, horizon) and is_within(4, 20 * horizon)


def with_bands_for_horizon(result: FitResult) -> FitResult:
    """Set the noise of a fit for a horizon so that its bands hold there. A latent model calibrates itself."""
    if not result.options.is_for_horizon or result.is_latent:
        return result
    from hybridsde.analysis.bands import with_bands_that_hold

    runs, horizon = result.runs_of(result.data(None, "a horizon")), _horizon(result.variables, result.options)
    return replace(result, model=with_bands_that_hold(result.model, runs, horizon, result.info.seed))


def _horizon(variables: Variables, options: Options) -> int:
    return options.horizon or (_DRIVEN_HORIZON if variables.inputs else _UNDRIVEN_HORIZON)


def _with_delays(fit: Fitter, variables: Variables, runs: list[Run], options: Options) -> Estimate:
    if not options.delay:
        return fit(runs)
    from hybridsde.inference.free_run.delay import fit_with_delays

    given = {variables.inputs.index(name): delay for name, delay in options.delay.items()}
    return fit_with_delays(fit, runs, given, variables.inputs)


def _one_step(problem: Problem, runs: list[Run], options: Options) -> Estimate:
    """The likelihood's fit. One that inputs drive is meant to run free, so it should stay bounded."""
    found = fit_problem(problem, runs, options)
    if not (found.model.variables.inputs and found.model.is_symbolic and options.select == "search"):
        return found
    from hybridsde.inference.free_run.bounded import prefer_bounded

    same = replace(options, likelihood=found.likelihood)
    return prefer_bounded(
        found, problem, runs, lambda fewer: replace(fit_problem(fewer, runs, same), reason=found.reason)
    )


def _learn_hidden(variables: Variables, runs: list[Run], options: Options) -> Estimate:
    from hybridsde.inference.free_run.hidden import HiddenFit

    sds = by_column(options.measurement_sd, variables.measured, "measurement_sd", None)
    horizon = _horizon(variables, options) if options.is_for_horizon else _UNDRIVEN_HORIZON
    counts = [options.hidden] if isinstance(options.hidden, int) else list(range(1, MOST_HIDDEN + 1))
    nothing = Selection(np.empty((0, 0), dtype=bool))

    def linear(acting: list[Run]) -> Estimate:
        learner = HiddenFit(variables, sds, acting, horizon)
        return learner.estimate(learner.linear(counts), nothing, _bic_penalty)

    model = _with_delays(linear, variables, runs, options).model if options.delay else None
    learner = HiddenFit(variables, sds, model.input_curve.acting_in(runs) if model else runs, horizon)
    model = learner.with_bends(model or learner.linear(counts), np.random.default_rng(options.seed))
    if not options.is_for_horizon:
        return learner.by_filter(model, nothing, _bic_penalty)
    return learner.estimate(learner.polish(model, steps=5), nothing, _bic_penalty)


def _bic_penalty(model: StateSpaceModel, support: Array, count: int) -> float:
    return float(len(model.drift.free) * np.log(count))
