"""Split R-hat and the effective sample size of Markov chains, in memory that is linear in the draws."""

import numpy as np
from scipy.fft import irfft, rfft

from hybridsde.arrays import Array


def convergence(samples: Array) -> tuple[Array, Array]:
    """Return split R-hat and the effective sample size of each unknown, for samples (chains, draws, unknowns).

    An unknown that never moves has an infinite R-hat and no effective draws.
    """
    r_hat, sizes, half = np.full(samples.shape[2], np.inf), np.zeros(samples.shape[2]), samples.shape[1] // 2
    for j in range(samples.shape[2]):
        if np.ptp(halves := np.vstack([samples[:, :half, j], samples[:, -half:, j]]), axis=1).any():
            r_hat[j], sizes[j] = _of_halves((halves - halves.mean()) / np.ptp(halves))
    return r_hat, sizes


def _of_halves(chains: Array) -> tuple[float, float]:
    """Return R-hat, and the number of draws over their autocorrelation time by Geyer's initial monotone sequence."""
    draws, means, within = chains.shape[1], chains.mean(axis=1, keepdims=True), chains.var(axis=1, ddof=1).mean()
    pooled = within * (1 - 1 / draws) + means.var(ddof=1)
    autocovariance = irfft(np.mean(np.abs(rfft(chains - means, 2 * draws)) ** 2, axis=0))[:draws] / draws
    pairs = np.append(1, 1 - (within - autocovariance[1:]) / pooled)[: draws // 2 * 2].reshape(-1, 2).sum(axis=1)
    time = 2 * np.minimum.accumulate(pairs.clip(min=0)).sum() - 1
    # Chains that alternate about the mean can make the time zero or negative.
    return np.sqrt(pooled / within), chains.size / max(time, 1 / np.log10(chains.size))
