"""The moves of `model=hybrid` and `model=neural` before training: the residual in closed form."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from hybridsde.data.increments import Increments
from hybridsde.data.run import Run
from hybridsde.inference.closed_form import PILOT_STEPS, name_of_likelihood
from hybridsde.inference.moves.common_key import under_one_key
from hybridsde.inference.moves.free_runs import ForecastScores
from hybridsde.inference.moves.likelihood import fit_problem
from hybridsde.inference.problem import Estimate, name_of_library
from hybridsde.inference.quadrature import EndCorrection
from hybridsde.inference.residual.fit import Shape, fit_residual, refit_last_layer
from hybridsde.inference.residuals import Residuals
from hybridsde.inference.search import costs
from hybridsde.inference.search.improve import Candidate, Move, Standing, improve
from hybridsde.inference.search.score import Score
from hybridsde.model.model import StateSpaceModel

_FITTED_SHARE = 0.7


def with_residual(sparse: Estimate, shape: Shape, law: Estimate | None = None) -> Estimate:
    """Add the built-in residual to a sparse fit, if the evidence calls for one.

    A `law` from the wide library cannot be displaced as a power can. It stands if the data shows no force beside it.
    Otherwise it may be of the wrong shape, so the polynomial gets a residual too, and the score chooses.
    """
    found = _beside(law or sparse, shape)
    if law is None or not found.model.drift.residuals:
        return found
    reason = "the residual does better beside it than beside a wider law"
    polynomial = Candidate("library", name_of_library, partial(_beside, sparse, shape), reason, _with_layers)
    return improve(found, [lambda _: [polynomial]])


def _with_layers(*fits: Estimate) -> tuple[Score, Score]:
    """Score two fits under one key, with the price of choosing each layer's kernel and gain."""
    residuals = [fit.model.drift.feature_residual for fit in fits]
    first, second = (
        score.with_costs(layers=costs.NETWORK_LAYER * len(residual.layers) if residual else 0)
        for score, residual in zip(under_one_key(*fits), residuals, strict=True)
    )
    return first, second


def _beside(sparse: Estimate, shape: Shape) -> Estimate:
    """Fit the residual. The misfit of the terms alone can mislead `likelihood=auto`, so that is chosen again."""
    problem, runs = sparse.problem, sparse.runs
    found = fit_residual(problem, sparse, runs, shape)
    if problem.likelihood != "auto" or sparse.rough or problem.shaped or sparse.model.delays:
        return found

    def refit(likelihood: str) -> Estimate:
        terms = replace(fit_problem(problem.changed(likelihood=likelihood), runs), warnings=sparse.warnings)
        return fit_residual(problem, terms, runs, shape)

    def other_likelihoods(standing: Standing[Estimate]) -> Iterator[Candidate[Estimate]]:
        if standing.best.likelihood == "euler":
            reason = "euler fits no better, once the residual is in"
            yield Candidate("likelihood", name_of_likelihood, partial(refit, "trapezoid"), reason)
        if standing.best.likelihood == "trapezoid" and (rough := _roughness(standing.best)):
            yield Candidate("likelihood", name_of_likelihood, partial(refit, "filter"), rough, under_one_key)

    return improve(found, [other_likelihoods] if found.model.drift.residuals else [])


def _roughness(found: Estimate) -> str | None:
    """Say why the data needs the filter, if the residuals of a fit by the trapezoid show that it does."""
    sample = replace(Increments.along(found.runs), held_inputs=found.model.held_inputs).thinned(PILOT_STEPS)
    correction = EndCorrection(found.model, sample.whole(), found.likelihood_settings.get("lag", 0.0))
    return Residuals(found.model, sample, found.likelihood, correction).roughness()


def best_for_horizon(
    found: Estimate, sparse: Estimate, scores: ForecastScores, imitation: Callable[[], Estimate] | None
) -> Estimate:
    """Return `found`, whose residual was fitted one step ahead, if it also forecasts better than `sparse` does.

    A network can learn a path by heart, so it is judged on the ends of the runs, after a fit to their beginnings.
    Otherwise the result is `sparse`; or, where no terms may remain, its `imitation` by a network, if that does better.
    """
    judged, ends = found, found.runs
    if not found.model.initial.stated:  # which hold only where a run begins
        cuts = [max(int(_FITTED_SHARE * len(run)), 2) for run in found.runs]
        beginnings = [run[:cut] for run, cut in zip(found.runs, cuts, strict=True)]
        ends = [run[cut - 2 :] for run, cut in zip(found.runs, cuts, strict=True)]
        judged = replace(found, model=refitted(found, found.model, beginnings))

    def on_the_ends(*fits: Estimate) -> tuple[Score, Score]:
        best, candidate = (judged if each.model is found.model else each for each in fits)
        return scores(best, candidate, ends)

    def answer(fit: Estimate) -> str:
        return (
            "fitted to single steps"
            if fit.model is found.model
            else "fitted to the terms"
            if fit.model.drift.residuals
            else "none"
        )

    def proposing(fit: Callable[[], Estimate]) -> Move[Estimate]:
        return lambda _: [Candidate("residual", answer, fit, scores=on_the_ends)]

    best = improve(sparse, [proposing(lambda: found)])
    return best if imitation is None or best.model is found.model else improve(found, [proposing(imitation)])


def refitted(estimate: Estimate, trained: StateSpaceModel, runs: list[Run] | None = None) -> StateSpaceModel:
    """Solve for the last layer again under the features of `trained`: on other `runs`, or on the estimate's own.

    If that fails, or does worse on the same runs, the estimate's model is returned.
    """
    if runs is not None:
        estimate = replace(estimate, score=estimate.score.with_costs(other_rows=np.inf))
    with threadpool_limits(1, "blas"):
        return refit_last_layer(estimate.problem, estimate, runs or estimate.runs, trained)
