"""The move to the particle likelihood, where the Kalman filter is in doubt."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.data.sampling import beginnings
from hybridsde.errors import FitError
from hybridsde.inference.likelihoods.particle import ParticleLikelihood
from hybridsde.inference.likelihoods.varying import filter_likelihood
from hybridsde.inference.particle_fit import fit_by_particles, with_own_step, work_of
from hybridsde.inference.problem import Estimate
from hybridsde.inference.response_surface import Frame
from hybridsde.model.bounds import FREE, bounds_of
from hybridsde.model.model import StateSpaceModel
from hybridsde.solvers.smoother import FilterPass, filtered

_SMALL_COUNT, _OFTEN = 5, 0.05
_NEAR = 2  # sds from a bound
_CURVED = 0.15  # the second-order term over the prediction's sd
_CHECKED, _AFFORDABLE = 5e4, 5e5  # as in `work_of`: about a second, and ten
_SHORT = 500  # rows, up to which one Newton step may fall far short
_ROWS_PER_VALUE, _LEAST_SHARE = 10, _CHECKED / _AFFORDABLE
_FEATURES_PER_STEP = 4  # of a network, which cost as much as a substep of the equations
_FILTERS, _PARTICLES, _WORK = 8, (48, 512), 1.5e6  # the last in particles times `work_of`
_SHIFT = 0.4  # standard errors: one Newton step falls a little short of the optimum, so this finds a shift of a half
_LONG_SHIFT = 1.0  # in a long record; a 95% interval then holds 83%
_BY_CHANCE = 0.4  # how many of a check's changes would seem real by Monte Carlo error alone, if that were large
_LOST = 6  # the Monte Carlo error of −2 ln L, beyond which no affordable number of particles could fit
_CURVATURE = 0.8  # ln of 1.5², by which a variance changes


class _Check(NamedTuple):
    """The `changes` that particles would make, in units of the least that matters, and their Monte Carlo `errors`.

    The particles are lost mostly where the model cannot explain some rows.
    """

    changes: Array
    errors: Array
    is_lost: bool

    @property
    def margins(self) -> Array:
        """What chance could add to each change, given how many there are."""
        return self.errors * stdtrit(_FILTERS - 1, 1 - _BY_CHANCE / 2 / len(self.changes))

    @property
    def differs(self) -> bool:
        """Whether some change both matters and is real."""
        return bool(np.any(self.changes > np.maximum(1, self.margins)))


def checked_by_particles(kalman: Estimate, particles: int | None) -> Estimate:
    """Check the Kalman filter's optimum where it is in doubt, and fit by particles if theirs is another answer.

    A long record is first checked on its beginning, unless that cannot determine the values. If that check leaves the
    question open, a second takes the whole record and more particles.
    """
    model, runs, rows = kalman.model, kalman.runs, sum(map(len, kalman.runs))
    if model.is_exact or not (model.amplitude.any() and model.is_compiled and len(model.values)):
        return kalman
    own = with_own_step(model, runs, filter_likelihood(model, beginnings(runs, 1000)).typical_points(model), 3)
    features = len(residual.mean) if (residual := model.drift.feature_residual) else 0
    work = work_of(runs, own) * (1 + features / _FEATURES_PER_STEP)
    if (most := int(rows * _CHECKED / work)) < min(rows, _ROWS_PER_VALUE * len(model.values)):
        return kalman
    with np.errstate(all="ignore"):
        passed = filtered(model, first := beginnings(runs, most, most))
        if not (reason := _near_zero(model, passed) or _curvature(model, passed)):
            return kalman
        check = _check(kalman, own, first, _WORK, is_short := rows <= _SHORT)
        is_open = np.any(check.changes > 1 - check.errors) if is_short else check.differs
        is_settled = check.is_lost or (most >= rows and np.any(check.changes > 1 + check.margins))
        if is_open and work <= _AFFORDABLE and not is_settled:
            check = _check(kalman, own, runs, 6 * _WORK, is_short)
    if not check.differs:
        return kalman
    reason += ", and the Kalman filter's answer differs"
    with suppress(FitError):
        fit = fit_by_particles(kalman, particles, reason) if work <= _AFFORDABLE and not check.is_lost else None
        # Too few particles can only lower their ln L, so a lead counts in spite of a warning.
        if fit and (not fit.warnings or fit.score.deviance < kalman.score.deviance):
            return fit
    doubt = f"In a short check {reason} from the particles'. Their fit would be long or hard; try likelihood=particle."
    return replace(kalman, warnings=(*kalman.warnings, doubt))


def _check(kalman: Estimate, own: StateSpaceModel, runs: list[Run], work: float, is_short: bool) -> _Check:
    """Estimate how much particles would change each value, its precision and ln L.

    `own` is the model with the particles' substep. Each value is moved by a standard error both ways, and the others
    follow by their correlations. The slope there gives its Newton step, and the curvature its precision. Only the
    difference between the two likelihoods is used, so the priors cancel, and so does any skew that both have. A change
    of ln L matters if it is what BIC charges for a parameter.

    `runs` may be a part of the record, whose bias is the more standard errors of the whole, the longer that is.
    Unless the record `is_short`, a fit takes minutes, and only a change that spoils an interval counts.
    """
    model, share = kalman.model, sum(map(len, runs)) / sum(map(len, kalman.runs))
    frame = Frame(replace(model, covariance=model.covariance / share))
    rows = frame.reflected(frame.values_at(np.vstack([0 * frame.root[:1], frame.root, -frame.root])))
    usual = filter_likelihood(model, runs).deviances(model, rows)[:, None]
    likelihood = ParticleLikelihood(own, runs, int(np.clip(work / work_of(runs, own), *_PARTICLES)), 0)
    excess = -2 * likelihood.replicated(own, rows, _FILTERS).samples - usual
    ahead, behind = np.split(excess[1:] - excess[0], 2)
    curvatures = np.maximum(np.add(*np.split(usual[1:] - usual[0], 2)) / 2, 1)  # more where a ridge bends away
    steps, changes = (behind - ahead) / (4 * np.sqrt(curvatures)), (ahead + behind) / (2 * curvatures)
    most_shift = (_SHIFT if is_short else _LONG_SHIFT) * max(share, _LEAST_SHARE) ** 0.5
    found = np.vstack([steps / most_shift, changes / _CURVATURE, excess[0] / np.log(kalman.count + 1) * is_short])
    return _Check(np.abs(found.mean(axis=1)), found.std(axis=1), not excess[0].std() < _LOST)


def _near_zero(model: StateSpaceModel, passed: FilterPass) -> str | None:
    """Say so if many counts are small, or a state is often near its bound."""
    (inputs, moments, _), d = passed, len(model.variables.states)
    is_count = model.observation.variance_function(model.values_of(model.observation)[None])[1, :, 0] > 0
    if np.any(is_count & (np.sum(inputs.measured < _SMALL_COUNT, axis=0) > _OFTEN * inputs.scored.sum(axis=0))):
        return "some counts are small"
    means, variances = moments.predicted_mean[:, :d], np.einsum("kii->ki", moments.predicted)[:, :d]
    is_near = np.mean((means < _NEAR * np.sqrt(variances))[inputs.substeps > 0], axis=0) > _OFTEN
    is_near &= bounds_of(model, inputs.forcing, means) != FREE
    return f"{model.variables.states[is_near.argmax()]} comes near zero" if is_near.any() else None


def _curvature(model: StateSpaceModel, passed: FilterPass) -> str | None:
    """Say so if the drift, the noise or a signal often bends within the state's uncertainty midway between rows."""
    (inputs, moments, found), d = passed, len(model.variables.states)
    rows = np.flatnonzero(inputs.substeps > 0)
    sizes, axes = np.linalg.eigh((moments.covariance[rows - 1] + moments.predicted[rows])[:, :d, :d] / 2)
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
