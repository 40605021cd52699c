"""Robust statistics that several checks share."""

from itertools import pairwise

import numpy as np

from hybridsde.arrays import Array

CHANCE = 1e-4  # of a false finding, in one check of a whole fit
_LAG_EDGES = (0, 1, 2, 4, 8, 16, 32)


def normalised(residuals: Array) -> Array:
    """Divide by a standard deviation that a few outliers cannot inflate."""
    squares = residuals[np.isfinite(residuals)] ** 2
    if not squares.any():
        return residuals
    variance = squares.mean()
    for _ in range(12):
        variance, before = np.minimum(squares, 25 * variance).mean(), variance
        if variance > 0.9 * before:
            break
    return residuals / np.sqrt(variance)


def variance_ratio(residuals: Array, length: int = 20) -> float:
    """Return how much more sums of `length` consecutive residuals vary than those of independent ones."""
    residuals = residuals[np.isfinite(residuals)]
    sums = residuals[: len(residuals) // length * length].reshape(-1, length).sum(axis=1)
    return float(sums.var() / length / residuals.var()) if len(sums) > 1 and residuals.var() > 0 else 1.0


def is_smooth(residuals: Array) -> bool:
    """Return whether any row of `residuals` changes so slowly that it is mostly the model's error, and not noise."""
    return any(variance_ratio(row) > 5 or variance_ratio(row, 4) > 2.5 for row in residuals)


def earlier_sums(residuals: Array, rows: Array) -> Array:
    """Sum the residuals in windows of earlier steps, as far back as those are consecutive: (n, windows)."""
    places, sums = np.arange(len(rows)), np.append(0, np.cumsum(residuals))
    firsts = np.maximum.accumulate(np.where(np.diff(rows, prepend=-2) != 1, places, 0))
    ends = [sums[np.maximum(places - lag, firsts)] for lag in _LAG_EDGES]
    return np.column_stack([near - far for near, far in pairwise(ends)])


def quantile_bins(values: Array, count: int) -> Array:
    """Assign each value to one of `count` bins that are about equally full."""
    sample = np.sort(values[:: len(values) // 2000 + 1])
    return np.searchsorted(sample[np.arange(1, count) * len(sample) // count], values)


def binned_means(x: Array, *columns: Array) -> tuple[Array, Array, Array]:
    """Return the mean of `x` in each of its bins, and each column's means and their standard errors."""
    table = np.vstack([x, *columns])
    table = table[:, np.isfinite(table).all(axis=0)]
    places = quantile_bins(table[0], int(np.clip(np.sqrt(table.shape[1]) / 3, 3, 20))) if table.size else np.empty(0)
    groups = [table[:, places == place] for place in np.unique(places)]
    means = np.reshape([group.mean(axis=1) for group in groups], (-1, len(table))).T
    errors = np.reshape([group.std(axis=1) / np.sqrt(group.shape[1]) for group in groups], (-1, len(table))).T
    return means[0], means[1:], errors[1:]


def moving_mean(values: Array, width: int) -> Array:
    """Return the mean of the `width` values around each, or of those that there are at the ends."""
    sums, places = np.append(0, np.cumsum(values)), np.arange(len(values))
    first, last = np.maximum(places - width // 2, 0), np.minimum(places + width // 2 + 1, len(values))
    return (sums[last] - sums[first]) / (last - first)
