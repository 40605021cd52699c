"""One run's random effects: their most likely values, and Laplace's approximation of the integral over them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.variation import NO_VARIATION
from hybridsde.solvers.filter_inputs import FilterInputs, filter_inputs
from hybridsde.solvers.filters import filter_for

_DIFFERENCE_STEP = 1e-6
_ITERATIONS = 40
_SETTLED = 1e-8  # in −2 ln L
_LONGEST_STEP = 2  # in sds of the effects


class Effects(NamedTuple):
    """For each row of values: the effects' posterior as a normal, and −2 ln L with the effects integrated out.

    Attributes:
        modes: (rows, varying).
        roots: (rows, varying, varying): the covariance is root rootᵀ.
    """

    modes: Array
    roots: Array
    deviances: Array


def run_effects(model: StateSpaceModel, inputs: FilterInputs, values: Array, start: Array | float = 0.0) -> Effects:
    """Find the modes for each row of `values` by Fisher scoring, from the effects `start`."""
    sds = model.values_of(model.variation, values)
    scores = np.zeros(sds.shape) + np.clip(start / np.maximum(sds, 1e-300), -5, 5)  # the effects over their sds
    found, share = _linearised(model, inputs, values, scores), np.ones(len(values))
    for _ in range(_ITERATIONS):
        deviances, information, gradient = found
        step = np.linalg.solve(information, gradient[..., None])[..., 0]
        if not np.any(share * np.sum(step * gradient, axis=1) > _SETTLED):
            break
        step *= (share / np.maximum(np.abs(step).max(axis=1) / _LONGEST_STEP, 1))[:, None]
        trial = _linearised(model, inputs, values, scores + step)
        better = trial[0] < deviances
        scores[better], share = (scores + step)[better], np.where(better, np.minimum(2 * share, 1), share / 4)
        for own, new in zip(found, trial, strict=True):
            own[better] = new[better]
    factor = np.linalg.cholesky(found[1])
    volumes = 2 * np.log(np.einsum("kii->ki", factor)).sum(axis=1)
    return Effects(sds * scores, sds[..., None] * np.linalg.inv(factor).mT, found[0] + volumes)


def _linearised(model: StateSpaceModel, inputs: FilterInputs, values: Array, scores: Array) -> tuple[Array, ...]:
    """Return −2 ln of the joint density of run and effects, half its information, and −½ its gradient."""
    variation, (count, size) = model.variation, scores.shape
    sds, medians = model.values_of(variation, values), values[:, model.space.index(variation.varying)]
    steps = _DIFFERENCE_STEP * np.where(variation.is_logarithmic, 1, np.abs(medians) + sds)
    effects = (sds * scores)[:, None] + np.eye(size + 1, size, -1) * steps[:, None]
    lanes = model.of_run(np.repeat(values, size + 1, axis=0), effects.reshape(-1, size))
    filtered = filter_for(model)(model, lanes, inputs).advance(0, len(inputs.measured))
    errors, variances = (each.reshape(-1, count, size + 1) for each in filtered)
    with np.errstate(all="ignore"):
        error, variance, per_score = errors[..., :1], variances[..., :1], sds / steps
        if model.jumps.states:  # under a mixture, the information is the outer product of the rows' scores
            log_densities = -(errors**2 / variances + np.log(variances)) / 2
            rows, targets = log_densities[..., 1:] - log_densities[..., :1], np.ones(1)
        else:
            rows = np.concatenate(
                [(errors[..., 1:] - error) / np.sqrt(variance), (variances[..., 1:] / variance - 1) / np.sqrt(2)]
            )
            targets = np.concatenate([-error / np.sqrt(variance), (error**2 / variance - 1) / np.sqrt(2)])
        rows *= per_score
        deviances = np.sum(error**2 / variance + np.log(2 * np.pi * variance), axis=0)[:, 0] + np.sum(scores**2, axis=1)
        information, gradient = np.einsum("nki,nkj->kij", rows, rows), np.sum(rows * targets, axis=0) - scores
        lost = ~np.isfinite(deviances + information.sum(axis=(1, 2)))
    deviances[lost], information[lost], gradient[lost] = np.inf, 0, 0
    return deviances, information * (1 + 1e-12 * np.eye(size)) + np.eye(size), gradient


def placed(model: StateSpaceModel, run: Run) -> StateSpaceModel:
    """Return the model of this run alone, with the run's own values and their covariance."""
    if not model.variation.varying:
        return model
    modes, roots, _ = run_effects(model, filter_inputs(model, [run]), model.repeated(1))
    (values,), own = model.of_run(model.repeated(1), modes), model.space.index(model.variation.varying)
    root, covariance = model.variation.slopes(values[own])[:, None] * roots[0], model.covariance.copy()
    covariance[own] = covariance[:, own] = 0
    covariance[np.ix_(own, own)] = root @ root.T
    return replace(model, values=values, covariance=covariance).with_parts(variation=NO_VARIATION)


def draw_for_run(model: StateSpaceModel, history: Run, values: Array, rng: np.random.Generator) -> Array:
    """Add to each row of `values` a draw of the random effects, from their posterior given `history`."""
    if not model.variation.varying:
        return values
    modes, roots, _ = run_effects(model, filter_inputs(model, [history]), values)
    return model.of_run(values, modes + (roots @ rng.standard_normal((*modes.shape, 1)))[..., 0])
