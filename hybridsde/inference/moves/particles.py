"""The move to the particle likelihood: where it is asked for, and where the Kalman filter is in doubt."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from hybridsde.inference.particle_fit import FEWEST, fit_by_particles, scored, steps_from, work_of
from hybridsde.inference.problem import Estimate
from hybridsde.inference.search import costs
from hybridsde.inference.search.improve import Candidate, Standing
from hybridsde.inference.search.score import Score
from hybridsde.model.bounds import FREE, bounds_of
from hybridsde.solvers.capabilities import needs_of, obstacle
from hybridsde.solvers.smoother import filtered

_SMALL_COUNT, _OFTEN = 5, 0.05
_NEAR = 2  # sds from a bound
_CURVED = 0.15  # the second-order term over the prediction's sd
_SHORT, _WORK_FOR_CURVATURE, _WORK = 2e4, 3e4, 1.5e5  # as in `work_of`
_GAIN = 2  # in −2 ln L
_OTHER_LIKELIHOOD = 1  # in ln L
_SHIFT, _WIDER = 0.5, 1.5  # in standard errors, and as a factor on one: the changes of an answer


def by_particles(standing: Standing[Estimate], particles: int | None) -> Iterator[Candidate[Estimate]]:
    """Check the Kalman filter's optimum where it is in doubt, and propose the particles' if that is another answer."""
    best, model = standing.best, standing.best.model
    if best.likelihood != "filter" or not (model.amplitude.any() and model.is_compiled and len(model.values)):
        return
    if model.is_exact or work_of(best, model) > _WORK or obstacle("particle", needs_of(model)):
        return
    with np.errstate(all="ignore"):
        reason = _near_zero(best)
        if (is_mild := not reason) and work_of(best, model) <= _WORK_FOR_CURVATURE:
            reason = _curvature(best)
    if reason:
        fit = partial(_if_different, best, particles, is_mild or work_of(best, model) > _SHORT)
        yield Candidate(
            "likelihood",
            lambda each: each.likelihood,
            fit,
            f"{reason}, and the Kalman filter's answer differs",
            _scores,
        )


def _near_zero(fit: Estimate) -> str | None:
    """Say so if many counts are small, or a state is often near its bound."""
    model, d = fit.model, len(fit.model.variables.states)
    is_count = model.observation.variance_function(model.values_of(model.observation)[None])[1, :, 0] > 0
    counts = np.vstack([run.values[:, is_count] for run in fit.runs])
    if np.any(np.sum(counts < _SMALL_COUNT, axis=0) > _OFTEN * np.isfinite(counts).sum(axis=0)):
        return "some counts are small"
    if model.noise.is_constant and not model.variables.nonnegative:
        return None
    inputs, moments, _ = filtered(model, fit.runs)
    means, variances = moments.predicted_mean[:, :d], np.einsum("kii->ki", moments.predicted)[:, :d]
    is_near = np.mean((means < _NEAR * np.sqrt(variances))[inputs.substeps > 0], axis=0) > _OFTEN
    is_near &= bounds_of(model, inputs.forcing, means) != FREE
    return f"{model.variables.states[is_near.argmax()]} comes near zero" if is_near.any() else None


def _curvature(fit: Estimate) -> str | None:
    """Say so if the drift, the noise or a signal often bends within the uncertainty of the state."""
    model, d = fit.model, len(fit.model.variables.states)
    inputs, moments, found = filtered(model, fit.runs)
    rows = np.flatnonzero(inputs.substeps > 0)
    sizes, axes = np.linalg.eigh(moments.covariance[rows - 1, :d, :d])
    offsets = np.moveaxis(axes * np.sqrt(sizes.clip(0))[:, None], -1, 0)
    states = moments.mean[rows - 1, :d] + np.concatenate([0 * offsets[:1], offsets, -offsets])
    points = np.concatenate([states, np.tile(inputs.forcing[rows - 1], (len(states), 1, 1))], axis=-1)
    flat, sds = points.reshape(-1, points.shape[-1]).T, np.sqrt(np.einsum("kii->ki", moments.predicted)[rows, :d])
    moves = model.drift_at(flat).T.reshape(states.shape) * inputs.change[rows - 1, -1:] / sds
    signals = model.observation.mean(points, model.values_of(model.observation))
    signals /= (np.sqrt(found.variances[..., 0]) * model.observation.unscaling(inputs.measured))[rows]
    both = np.concatenate([moves, np.where(inputs.scored[rows], signals, 0)], axis=-1)
    bends = np.abs(both[1 : d + 1] + both[d + 1 :] - 2 * both[0]).sum(axis=0) / 2
    noise = model.noise.sizes(flat, model.values_of(model.noise)).T.reshape(states.shape) ** 2
    swings = np.abs(noise[1 : d + 1] - noise[d + 1 :]).max(axis=0) * inputs.change[rows - 1, -1:] / sds**2 / 4
    is_curved = np.mean(np.hstack([bends, swings]) > _CURVED, axis=0).max() > 4 * _OFTEN
    return "the states' uncertainty is large against the equations' curvature" if is_curved else None


def _if_different(kalman: Estimate, particles: int | None, probes: bool) -> Estimate | None:
    """Fit by particles, unless the answer stays. If it `probes`, one iteration that gains little shows that."""
    if probes and next(steps_from(kalman, replace(kalman.model, particles=particles or FEWEST))).gain < _GAIN:
        return None
    found, errors = fit_by_particles(kalman, particles), kalman.model.errors
    is_shifted = np.abs(found.model.values - kalman.model.values) > _SHIFT * np.minimum(errors, found.model.errors)
    is_different = is_shifted | (found.model.errors > _WIDER * errors)
    moved = abs(found.score.deviance - kalman.score.deviance) / 2 - 3 * found.log_likelihood_error
    return found if (is_different.any() or moved > _OTHER_LIKELIHOOD) and not found.warnings else None


def _scores(kalman: Estimate, found: Estimate) -> tuple[Score, Score]:
    """Score both fits by particles."""
    old = scored(
        found, replace(kalman.model, particles=found.model.particles, step=found.model.step, stiff=found.model.stiff)
    )
    return old.score.with_costs(approximation=costs.KALMAN_IN_DOUBT), found.score
