"""Score two fits under one likelihood and on the same rows, so that they can be compared."""

from dataclasses import replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.increments import Increments
from hybridsde.data.run import Run
from hybridsde.inference.closed_form import PILOT_STEPS
from hybridsde.inference.likelihoods.likelihood import Method
from hybridsde.inference.optimiser import PROCESS_FLOOR
from hybridsde.inference.problem import Estimate
from hybridsde.inference.search.score import Score


def under_one_key(first: Estimate, second: Estimate) -> tuple[Score, Score]:
    """Return the two scores. If their keys differ, both are of the filter's likelihood, on the rows that it scored.

    The trapezoid's density is only an approximation, which is too good on rough data and too poor on a sharp force.
    """
    if first.score.key == second.score.key:
        return first.score, second.score
    if first.likelihood == "filter":
        return first.score, _by_filter(second, first)
    return _by_filter(first, second), second.score


def _by_filter(fit: Estimate, like: Estimate) -> Score:
    """Score `fit` as `like` was scored. G is held to the filter's floor, since below it enough terms fit any rule."""
    model, key = fit.model, like.score.key
    variances = np.sum(model.amplitude**2, axis=1)
    floors = np.zeros_like(variances) if fit.likelihood == "filter" else noise_floors(fit.runs)
    if fit.likelihood == "euler" and fit.count == key.rows:  # whose density is exact for a model of Euler steps
        shares = np.clip(variances / np.maximum(floors, 1e-300), 1e-300, 1)
        return replace(
            fit.score, key=key, deviance=fit.score.deviance + fit.count * np.sum(shares - 1 - np.log(shares))
        )
    if model.noise.is_constant and np.any(variances < floors):
        model = model.with_constant_noise(np.diag(np.sqrt(np.maximum(variances, floors))))
    substep = min(each.likelihood_settings.get("substep", each.model.step) for each in (fit, like))
    with np.errstate(all="ignore"):
        likelihood = Method("filter", {"substep": substep}).on(model, like.runs)
        deviance = float(likelihood.deviances(model, model.repeated(1))[0])
    return Score(key, deviance, {**fit.score.costs, **fit.problem.score(fit.model, key, deviance).costs})


def noise_floors(runs: list[Run]) -> Array:
    """Return the least variance of each state's process noise that the filter assumes."""
    steps = Increments.along(runs).thinned(PILOT_STEPS).whole()
    return PROCESS_FLOOR * np.mean(steps.rate**2 * steps.dt, axis=1)
