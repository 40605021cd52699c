"""Draws from the posterior by Metropolis–Hastings steps whose proposals do not depend on the chain's point.

They need no gradient, and many can be evaluated side by side. That suits the likelihoods whose gradient is dear.

A particle filter's estimate of L is unbiased. So a chain that keeps each point's estimate until it leaves that point
has the exact posterior, however noisy the estimates are: it is pseudo-marginal (Andrieu and Roberts, 2009).
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
from scipy.special import softmax

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.inference.likelihoods.likelihood import Likelihood
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.parameters import root_of
from hybridsde.progress import progress
from hybridsde.solvers.particle_filter import particle_filter

_DOF = 4  # of the proposals' Student distribution, whose tails must outlast the posterior's
_PILOTS, _PILOT_DRAWS, _WARM_UP = 3, 150, 25
_TRUST = 2  # effective draws for each unknown, for which a pilot's own proposal counts
_LANES, _BATCH_ROWS = 20_000, 100_000  # particles times filters; and the data's rows times the rows of values
_LEAST_EFFICIENCY = 0.15


class Proposals:
    """A Student distribution that pilot samples have aimed at the posterior of the values of `model`.

    Args:
        log_likelihoods: from at most `batch` rows of values to their ln L.
        limits: (2, size), outside which the posterior is zero.

    Attributes:
        efficiency: the share of the last pilot's draws that were effective.
    """

    def __init__(
        self,
        model: StateSpaceModel,
        log_likelihoods: Callable[[Array], Array],
        batch: int,
        limits: Array,
        rng: np.random.Generator,
    ) -> None:
        self._space, self._log_likelihoods, self._batch, self._limits = model.space, log_likelihoods, batch, limits
        self._centre, self._covariance, self._rng = model.values, model.covariance, rng
        for _ in range(_PILOTS):
            rows, ratios = self._drawn(_PILOT_DRAWS)
            weights = softmax(ratios)
            self.efficiency = 1 / np.sum(weights**2) / _PILOT_DRAWS
            weights *= 1 / (1 + _TRUST * rows.shape[1] * np.sum(weights**2))
            self._centre = self._centre + weights @ (rows - self._centre)
            offsets = rows - self._centre
            self._covariance = (1 - weights.sum()) * self._covariance + (weights * offsets.T) @ offsets

    def _drawn(self, n: int) -> tuple[Array, Array]:
        """Return rows of values, and ln of the posterior's density over the proposal's."""
        size, (low, high) = len(self._centre), self._limits
        scores = self._rng.standard_normal((n, size)) / np.sqrt(self._rng.chisquare(_DOF, (n, 1)) / _DOF)
        rows = self._centre + scores @ root_of(self._covariance).T
        is_inside = np.all((rows > low) & (rows < high), axis=1)
        ratios = (_DOF + size) * np.log1p(np.sum(scores**2, axis=1) / _DOF) - self._space.prior_deviance(rows)
        ratios, inside = np.where(is_inside, ratios / 2, -np.inf), np.flatnonzero(is_inside)
        for first in progress(range(0, len(inside), self._batch), "Sampling"):
            own = inside[first : first + self._batch]
            ratios[own] += self._log_likelihoods(rows[own])
        return rows, ratios

    def chains(self, draws: int, chains: int, steps: int = 1) -> Array:
        """Return draws (chains, draws, unknowns), each so many `steps` after the last."""
        rows, ratios = self._drawn(chains * (_WARM_UP + steps * draws))
        places = np.arange(len(rows)).reshape(-1, chains)
        for here, offered in pairwise(places):
            is_refused = ratios[offered] + self._rng.exponential(size=chains) <= ratios[here]
            offered[is_refused] = here[is_refused]
        return rows[places[_WARM_UP::steps].T]


def sample_by_particles(
    model: StateSpaceModel, runs: list[Run], count: int, draws: int, chains: int, seed: int
) -> Array:
    """Return draws (chains, draws, unknowns), by filters of `count` particles."""
    rng = np.random.default_rng(seed)

    def log_likelihoods(rows: Array) -> Array:
        return np.sum([row.log_density for row in particle_filter(model, rows, runs, count, rng)], axis=0)

    return Proposals(model, log_likelihoods, _LANES // count + 1, _limits(model, runs), rng).chains(draws, chains)


def sample_in_batches(
    model: StateSpaceModel, likelihood: Likelihood, draws: int, chains: int, seed: int
) -> Array | None:
    """Return draws (chains, draws, unknowns); or None if the posterior is too unlike any of the proposals."""
    batch, rng = _BATCH_ROWS // likelihood.count + 1, np.random.default_rng(seed)
    proposals = Proposals(model, lambda rows: -likelihood.deviances(model, rows) / 2, batch, model.space.limits, rng)
    if not proposals.efficiency > _LEAST_EFFICIENCY:
        return None
    return proposals.chains(draws, chains, round(2 / proposals.efficiency))


def _limits(model: StateSpaceModel, runs: list[Run]) -> Array:
    """Return the values' bounds, with one at zero where the sign means nothing, as that of a noise's size does.

    Wide proposals would find the mirror image, and a mean over both would be of no use.
    """
    rows = model.values * (1 - 2 * np.eye(len(model.values) + 1, len(model.values)))
    passed = particle_filter(model, rows, runs, 1, np.random.default_rng(0), streams=1)
    *flipped, own = np.sum([row.log_density for row in passed], axis=0)
    is_mirrored = np.isfinite(own) & np.isclose(flipped, own, rtol=1e-12, atol=0)
    return np.where(is_mirrored & (model.space.limits * model.values < 0), 0, model.space.limits)
