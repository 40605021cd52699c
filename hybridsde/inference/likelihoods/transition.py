"""The likelihood of the steps between complete rows, each of which is taken to be the state itself."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.increments import Chunk, Increments
from hybridsde.data.run import Run
from hybridsde.inference.likelihoods.steps import Steps
from hybridsde.inference.likelihoods.transition_density import TransitionDensity
from hybridsde.inference.quadrature import EndCorrection, centres, log_volumes, noise_increments, residuals
from hybridsde.inference.residuals import negligible_variances
from hybridsde.model.model import StateSpaceModel

_CORRECTION_STEPS = 5000
_MOST_STEPS, _BLOCK = 20_000, 200
_DIFFERENCE_STEP, _MOST_STATES_DIFFERENCED = 1e-4, 20
_AROUND = np.arange(-50, 51)


class TransitionLikelihood:
    """The likelihood of `runs` for models near `model`.

    Args:
        rule: `euler` or `trapezoid`, as in `inference.quadrature`.
        lag: 1/m, if the trapezoid is to allow for a simulator's m Euler steps a sample.
    """

    def __init__(self, model: StateSpaceModel, runs: list[Run], rule: str, lag: float = 0.0) -> None:
        self.rule, self.increments = rule, replace(Increments.along(runs), held_inputs=model.held_inputs)
        self.correction, self.corrects_volume = None, True
        if rule == "trapezoid":
            self.correction = EndCorrection(model, self.increments.thinned(_CORRECTION_STEPS).whole(), lag)

    @property
    def count(self) -> int:
        """How many steps count."""
        return len(self.increments)

    def deviances(self, model: StateSpaceModel, values: Array) -> Array:
        """Compute −2 ln L for each row of `values`."""
        return np.array([-2 * sum(each.sum() for each in self._log_densities(model.at(row))) for row in values])

    def log_densities(self, model: StateSpaceModel) -> Array:
        """See `Likelihood.log_densities`."""
        found = np.full(len(self.increments.rows), np.nan)
        found[self.increments.first() + 1] = np.concatenate([np.empty(0), *self._log_densities(model)])
        return found

    def _log_densities(self, model: StateSpaceModel) -> Iterator[Array]:
        amplitude = model.amplitude
        constant = np.log(amplitude.diagonal() * np.sqrt(2 * np.pi)).sum()
        for chunk in self.increments.chunks():
            whitened = np.linalg.solve(amplitude, residuals(model, chunk, self.rule, self.correction))
            yield self._log_volumes(model, chunk) - constant - np.sum(whitened**2, axis=0) / 2

    def _log_volumes(self, model: StateSpaceModel, chunk: Chunk) -> Array:
        """Compute each step's `log_volumes`, with the end correction's share.

        That share is only (rate Δt)²/12 a step, but it adds up where likelihoods are compared.
        """
        plain, d = log_volumes(model, chunk, self.rule), len(chunk.rate)
        if self.correction is None or not self.corrects_volume or d > _MOST_STATES_DIFFERENCED:
            return plain
        difference_steps = _DIFFERENCE_STEP * np.where(model.extent[1] > 0, model.extent[1], 1)
        at_end, slopes = self.correction(chunk), []
        for state, difference_step in enumerate(difference_steps):
            end = chunk.end.copy()
            end[state] += difference_step
            slopes.append((self.correction(chunk._replace(end=end, chain=None)) - at_end) / difference_step)
        before = (
            np.eye(d) - np.nan_to_num(model.drift.jacobian(chunk.end, model.drift_values)) * chunk.dt[:, None, None] / 2
        )
        after = before - np.transpose(slopes) * chunk.dt[:, None, None]
        change = np.linalg.slogdet(after)[1] - np.linalg.slogdet(before)[1]
        return plain + np.where(np.abs(change) < 1, change, 0)  # the correction is cut off where it is not small

    def noise_increments(self, model: StateSpaceModel, first: Array) -> tuple[Array, Array]:
        """Compute the `centres` and the `noise_increments` of the steps from the rows `first`, where those exist."""
        chunk = self.increments.only(np.intersect1d(first, self.increments.first())).whole()
        with np.errstate(all="ignore"):
            points, left = centres(model, chunk, self.rule), noise_increments(model, chunk, self.rule, self.correction)
        is_finite = np.isfinite(left).all(axis=0)
        return points[:, is_finite], left[:, is_finite]

    def density(self, model: StateSpaceModel) -> TransitionDensity:
        """See `Likelihood.density`."""
        return TransitionDensity(model, self.increments, self.rule, self.correction)

    def steps(self, model: StateSpaceModel) -> Steps:
        """See `Likelihood.steps`."""
        sample, amplitude = self._sample(), model.amplitude
        chunk = sample.whole()
        left, points = noise_increments(model, chunk, self.rule, self.correction), centres(model, chunk, self.rule)
        sds = model.noise_profile(points) * np.linalg.norm(amplitude, axis=1)[:, None] * np.ones_like(left)
        negligible = negligible_variances(left, chunk, sample.first(), self.correction)[1]
        left[np.mean(left**2, axis=1) <= negligible] = np.nan
        return Steps(
            standardized=left / sds,
            whitened=_whitened(left / sds, amplitude @ amplitude.T),
            excess=left / np.sqrt(chunk.dt),
            excess_sd=sds / np.sqrt(chunk.dt),
            points=points,
            drift=model.drift_at(points),
            rows=sample.first() + 1,
            t=chunk.end[-1],
            measurement_share=np.zeros(len(left)),
        )

    def _sample(self) -> Increments:
        """Sample long data in scattered blocks.

        Each state gets one more around its sharpest kink, where an outlier would be.
        """
        if len(whole := self.increments) <= _MOST_STEPS:
            return whole
        sharpest, places, seen = np.zeros(whole.states), np.zeros(whole.states, dtype=int), 0
        for chunk in whole.chunks():
            kinks = np.abs(np.diff(chunk.rate, prepend=chunk.rate[:, :1])) * np.sqrt(chunk.dt)
            places = np.where(kinks.max(axis=1) > sharpest, seen + kinks.argmax(axis=1), places)
            sharpest, seen = np.maximum(sharpest, kinks.max(axis=1)), seen + len(chunk.dt)
        around = whole.first(np.clip(np.add.outer(places, _AROUND), 0, len(whole) - 1).ravel())
        return whole.only(np.union1d(whole.first(_scattered_blocks(len(whole))), around))


def _whitened(standardized: Array, covariance: Array) -> Array:
    """Multiply `standardized` (d, n) by the inverse root of the correlation in `covariance`."""
    sds = np.sqrt(covariance.diagonal())
    sizes, directions = np.linalg.eigh(np.nan_to_num(covariance / np.outer(sds, sds)))
    root = directions / np.sqrt(np.maximum(sizes, 1e-9)) @ directions.T
    return root @ np.nan_to_num(standardized) + 0 * standardized


def _scattered_blocks(count: int) -> Array:
    """Pick blocks of consecutive steps, one at random in each part of the data.

    Evenly spaced blocks would alias a period.
    """
    edges = np.linspace(0, count, _MOST_STEPS // _BLOCK + 1).astype(int)
    starts = np.random.default_rng(0).integers(edges[:-1], edges[1:] - _BLOCK, endpoint=True)
    return np.add.outer(starts, np.arange(_BLOCK)).ravel()
