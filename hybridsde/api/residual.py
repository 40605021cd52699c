"""The stage of `model=hybrid` and `model=neural` between the sparse fit and training: the residual in closed form."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from hybridsde.analysis.diagnostics.replicas import replicas_of
from hybridsde.api.estimation import fit_problem, problem_of
from hybridsde.api.free_run import forecasts_better
from hybridsde.api.laws import with_laws
from hybridsde.api.options import OF_THE_EXPERIMENT, Options
from hybridsde.api.result import FitResult
from hybridsde.data.increments import Increments
from hybridsde.data.run import Run
from hybridsde.errors import ConfigError, FitError, FitWarning, listing
from hybridsde.inference.closed_form import EULER_MARGIN, PILOT_STEPS
from hybridsde.inference.problem import Estimate, Problem, Selection
from hybridsde.inference.quadrature import EndCorrection
from hybridsde.inference.residual.fit import Shape, fit_residual, refit_last_layer
from hybridsde.inference.residuals import Residuals
from hybridsde.inference.selection.wide.contest import CLEAR_WIN
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.variables import Variables

_FITTED_SHARE = 0.7
_LAYER_COST = 10  # in −2 ln L: about what the priors of a kernel and a gain charge


def with_residual(
    estimate: Estimate, runs: list[Run], options: Options
) -> tuple[Estimate, Callable[[StateSpaceModel], StateSpaceModel]]:
    """Add the built-in residual to a sparse fit, if the evidence calls for one. `model=neural` drops the terms.

    A law from the wide library cannot be displaced as a power can. So the polynomial and the law each get a residual,
    and the criterion chooses. A close call goes to the law: it can be read, and is then the more accurate on average.

    Returns that fit, and a function that solves for the last layer again once Lightning has trained the features.
    """
    problem = _problem_again(estimate.model.variables, runs, options)
    model = estimate.model
    if shared := {each for part in model.parts[1:] for each in part.free} & set(model.drift.free):
        raise ConfigError(
            f"The drift shares {listing(sorted(each.name for each in shared))} with another part, which a residual "
            "cannot allow for. Fix that parameter, or use model=sparse or physics."
        )
    found = _fitted(problem, estimate, runs, options)
    if options.has_terms and options.library == "auto" and not (options.delay or options.is_for_horizon):
        lawful = with_laws(problem, runs, estimate, options, as_sparse=True)
        if lawful.model.drift.terms != estimate.model.drift.terms:
            rival = _fitted(problem, lawful, runs, options)
            cost = _cost(estimate, found)
            if found.likelihood != rival.likelihood:
                with suppress(FitError, ConfigError):
                    cost = _polynomial_cost(problem, runs, replace(options, likelihood=rival.likelihood))
            found = found if cost + CLEAR_WIN < _cost(lawful, rival) else rival
    return found, partial(_refitted, problem, found, runs)


def best_for_horizon(found: Estimate, sparse: Estimate, runs: list[Run], options: Options) -> Estimate:
    """Return `found`, whose residual was fitted one step ahead, if it also forecasts better than `sparse` does.

    A network can learn a path by heart, so it is judged on the ends of the runs, after a fit to their beginnings.
    Otherwise the result is `sparse`, or for `model=neural` a network that imitates it.
    """
    problem = _problem_again(found.model.variables, runs, options)
    judged, ends = found, runs
    if not problem.initial.stated:  # which hold only where a run begins
        cuts = [max(int(_FITTED_SHARE * len(run)), 2) for run in runs]
        beginnings = [run[:cut] for run, cut in zip(runs, cuts, strict=True)]
        ends = [run[cut - 2 :] for run, cut in zip(runs, cuts, strict=True)]
        judged = replace(found, model=_refitted(problem, replace(found, criterion=np.inf), beginnings, found.model))
    if forecasts_better(judged, sparse, ends, options):
        return found
    if options.has_terms:
        return sparse
    imitation = _imitation_of(sparse, runs, options)
    return imitation if forecasts_better(imitation, judged, ends, options) else found


def _imitation_of(sparse: Estimate, runs: list[Run], options: Options) -> Estimate:
    """Fit the network of `model=neural` to a simulation of `sparse` under the data's inputs, in place of the data.

    Where the data lacks a state, single steps teach a network that one path by heart. Terms that were fitted for the
    horizon have not learned it, and so give training a sounder start.
    """
    replicas = replicas_of(sparse.model, runs, options.seed)
    simulated = [replace(run, values=paths[0]) for run, paths in zip(replicas.runs, replicas.paths, strict=True)]
    return with_residual(sparse, simulated, options)[0]


def _problem_again(variables: Variables, runs: list[Run], options: Options) -> Problem:
    """Return `problem_of` without its warnings, which the sparse fit has issued."""
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        return problem_of(variables, runs, options)


def _cost(sparse: Estimate, found: Estimate) -> float:
    """Return the criterion of `found`, with the price of choosing each layer's kernel and gain.

    It is at most that of the `sparse` fit behind it, so that a residual never counts against the terms beside it.
    """
    residual = found.model.drift.feature_residual
    return min(found.criterion + (_LAYER_COST * len(residual.layers) if residual else 0), sparse.criterion)


def _polynomial_cost(problem: Problem, runs: list[Run], options: Options) -> float:
    """Return the `_cost` of the polynomial with its residual, under the likelihood of `options`.

    Criteria compare only under one likelihood: on a sharp force the filter's is the lower even for the same drift.
    """
    sparse = fit_problem(problem, runs, options)
    return _cost(sparse, _fitted(problem, sparse, runs, options))


def untrainable(model: StateSpaceModel, options: Options) -> str | None:
    """Say why Lightning's windows cannot serve for `model`, if they cannot. Its closed form is then the result."""
    if options.modules.keys() - {"physics"} or not options.network.width:
        return None
    for name in (name for name in OF_THE_EXPERIMENT if not options.is_default(name)):
        return f"its windows cannot follow {name}"
    if options.noise == "none":
        return "its windows need process noise"
    return "its solver cannot take the steps of a stiff model" if model.stiff else None


def refitted_to(result: FitResult, runs: list[Run]) -> StateSpaceModel | None:
    """Return the model with its terms and its residual's features, but fitted to `runs`; None if that fails."""
    model, info = result.model, result.info
    problem = _problem_again(model.variables, runs, result.options)
    facts = Selection(problem.library.kept), info.likelihood, info.count, np.inf, np.inf
    found = _refitted(problem, Estimate(model, *facts, likelihood_settings=info.likelihood_settings), runs, model)
    return None if found is model else found


def _refitted(problem: Problem, estimate: Estimate, runs: list[Run], trained: StateSpaceModel) -> StateSpaceModel:
    with threadpool_limits(1, "blas"):
        return refit_last_layer(problem, estimate, runs, trained)


def _fitted(problem: Problem, estimate: Estimate, runs: list[Run], options: Options) -> Estimate:
    """The misfit of the terms alone can mislead `likelihood=auto`, so that choice is checked again."""
    network = options.network
    shape = Shape(network.width, network.depth, network.time, options.has_terms, options.seed)

    def refit(likelihood: str, reason: str) -> Estimate:
        sparse = fit_problem(problem, runs, replace(options, likelihood=likelihood))
        return fit_residual(problem, replace(sparse, reason=reason, doubts=estimate.doubts), runs, shape)

    with threadpool_limits(1, "blas"):
        found = fit_residual(problem, estimate, runs, shape)
        is_plain = not options.delay and all(
            term.expression in problem.library.terms for term in estimate.model.drift.terms
        )
        if options.likelihood != "auto" or estimate.rough or not (is_plain and found.model.drift.residuals):
            return found
        with suppress(FitError, ConfigError):
            if found.likelihood == "euler":
                other = refit("trapezoid", "euler fits no better, once the residual is in")
                found = other if other.criterion < found.criterion + EULER_MARGIN else found
            if found.likelihood == "trapezoid" and (reason := _roughness(found, runs)):
                found = refit("filter", reason)
    return found


def _roughness(found: Estimate, runs: list[Run]) -> str | None:
    """Say why the data needs the filter, if the residuals of a fit by the trapezoid show that it does."""
    sample = replace(Increments.along(runs), held_inputs=found.model.held_inputs).thinned(PILOT_STEPS)
    correction = EndCorrection(found.model, sample.whole(), found.likelihood_settings.get("lag", 0.0))
    return Residuals(found.model, sample, found.likelihood, correction).roughness()
