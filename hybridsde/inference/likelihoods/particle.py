"""The marginal likelihood as the particle filter estimates it."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, ndtr, ndtri, softmax

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.inference.likelihoods.filter_steps import first_rows
from hybridsde.inference.likelihoods.steps import Steps
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.observation import Innovations
from hybridsde.solvers.filter_inputs import filter_inputs
from hybridsde.solvers.particle_filter import particle_filter

REPLICATES, IMPOSSIBLE = 16, -1e100  # filters; and the log density of a row that none of their particles can explain
_RESIDUAL_PARTICLES, _RESIDUAL_ROWS = 1000, 2000


class MonteCarlo(NamedTuple):
    """The result of independent filters, for each of some rows of values.

    Attributes:
        samples: (values, filters), whose mean is ln L. Their sd is the jackknife's standard error, also of any
            difference between the rows.
        log_densities: (rows, values), of each of the data's rows; NaN where nothing is scored.
        effective: (rows, values), the effective number of particles in all the filters.
    """

    samples: Array
    log_densities: Array
    effective: Array


class ParticleLikelihood(FilterLikelihood):
    """The likelihood of `runs` by filters of so many `particles`. It scores the rows that the Kalman filter does.

    Its noise would swamp any finite difference, so neither `quadratic` nor `density` is of use.
    """

    def __init__(self, model: StateSpaceModel, runs: list[Run], particles: int, seed: int) -> None:
        super().__init__(model, runs)
        self.particles, self.seed, self.rng = particles, seed, np.random.default_rng([seed, 1])

    def deviances(self, model: StateSpaceModel, values: Array, extents: Array | None = None) -> Array:
        """Estimate −2 ln L for each row of `values`. The rows share random numbers, which are new in each call."""
        rows = particle_filter(model, values, self.runs, self.particles, self.rng, streams=1)
        return -2 * np.sum([row.log_density for row in rows], axis=0)

    def replicated(self, model: StateSpaceModel, values: Array, count: int = REPLICATES) -> MonteCarlo:
        """Run `count` filters for each row of `values`. The rows share random numbers, which are the same each time.

        The filters' densities are averaged row by row, which removes most of the bias of a logarithm.
        """
        rng, own = np.random.default_rng(self.seed), self.inputs.data_rows
        rows = particle_filter(model, values.repeat(count, axis=0), self.runs, self.particles, rng, count)
        each, effective = np.stack([row[:2] for row in rows], axis=1).reshape(2, -1, len(values), count)
        means = logsumexp(each := each.clip(IMPOSSIBLE), axis=-1) - np.log(count)
        others = np.column_stack([logsumexp(np.delete(each, k, -1), -1).sum(axis=0) for k in range(count)])
        samples = means.sum(axis=0)[:, None] + np.sqrt(count - 1) * (others - others.mean(axis=1, keepdims=True))
        pooled = 1 / np.sum(softmax(each, axis=-1) ** 2 / np.maximum(effective, 1e-9), axis=-1)
        means[~self.inputs.scored.any(axis=1)] = np.nan
        return MonteCarlo(samples, means[own], pooled[own])

    def log_densities(self, model: StateSpaceModel) -> Array:
        """See `Likelihood.log_densities`."""
        return self.replicated(model, model.repeated(1)).log_densities[:, 0]

    def steps(self, model: StateSpaceModel) -> Steps:
        """See `Likelihood.steps`. A residual is the normal quantile of the reading's place in its prediction."""
        runs, observation = first_rows(self.runs, _RESIDUAL_ROWS), model.observation
        passed = particle_filter(model, model.repeated(1), runs, _RESIDUAL_PARTICLES, np.random.default_rng(self.seed))
        predictions, means = map(np.array, zip(*((row.predictions, row.states.mean(1)) for row in passed), strict=True))
        inputs, found = filter_inputs(model, runs), Innovations(*predictions[:, :3].swapaxes(0, 1))
        each = inputs.standardized(observation, found, model.values_of(observation, model.repeated(1)))
        shares = softmax(np.nan_to_num(predictions[:, 3], nan=-1e300), axis=-1)
        weights = np.ma.masked_array(shares, ~np.isfinite(each + found.errors))

        def average(own: Array) -> Array:
            return np.where(inputs.scored, np.ma.filled(np.ma.average(own, -1, weights), np.nan), np.nan)

        each, errors = np.nan_to_num(each), np.nan_to_num(found.errors)
        below, above = (np.maximum(average(ndtr(sign * each)), 1e-300) for sign in (1, -1))
        standardized, error = np.where(below < above, ndtri(below), -ndtri(above)), average(errors)
        of_signal = average((errors - error[..., None]) ** 2 + found.signal_variances)
        whole = of_signal + average(found.variances - found.signal_variances)
        places = np.flatnonzero(inputs.substeps[inputs.data_rows] > 0)
        rows, forcing = inputs.data_rows[places], inputs.forcing
        dt, sds, excess = inputs.change[rows - 1, -1], *np.full((2, means.shape[1], len(rows)), np.nan)
        dt[dt == 0] = np.nan
        for column, state in observation.shown.items():  # as far as a Kalman filter would correct the state
            gains = (of_signal / np.sqrt(whole) * observation.unscaling(inputs.measured - error))[rows, column]
            sds[state], excess[state] = gains / dt, gains / dt * standardized[rows, column]
        points = np.hstack([means[rows - 1], (forcing[rows - 1] + forcing[rows]) / 2]).T
        share, white = np.ma.median(np.ma.masked_invalid(1 - of_signal / whole), axis=0), standardized[rows].T
        return Steps(
            white, white, excess, sds, points, model.drift_at(points), places, forcing[rows, -1], share.filled(0)
        )
