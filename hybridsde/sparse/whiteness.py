"""Whether a model's residuals are the independent noise that it takes them for."""

from collections.abc import Sequence

import numpy as np

from hybridsde.arrays import Array

_CORRELATED = 0.1


def lag_correlations(residuals: Array, rows: Array, negligible: Array | float = 0.0) -> tuple[Array, float]:
    """For each state of `residuals` (d, n), between consecutive `rows`; and the standard error of that.

    A variance that is `negligible` does not count as correlated.
    """
    products = (residuals[:, 1:] * residuals[:, :-1])[:, np.diff(rows) == 1]
    pairs = np.maximum(np.isfinite(products).sum(axis=1), 1)
    variances = np.nansum(residuals**2, axis=1) / np.maximum(np.isfinite(residuals).sum(axis=1), 1) + negligible
    return np.nansum(products, axis=1) / pairs / np.maximum(variances, 1e-300), float(pairs.min() ** -0.5)


def correlation_doubts(
    states: Sequence[str], residuals: Array, rows: Array, negligible: Array | float = 0.0, filtered: bool = False
) -> tuple[str, ...]:
    correlations, error = lag_correlations(residuals, rows, negligible)
    worst = int(np.argmax(np.abs(correlations)))
    if abs(correlations[worst]) <= max(_CORRELATED, 4 * error):
        return ()
    noisy = correlations[worst] < 0 and not filtered
    cause = (
        "measurement error, for which there is likelihood=filter"
        if noisy
        else "a missing term or state, or smoothed data"
    )
    return (
        f"The residuals of {states[worst]!r} correlate from one step to the next ({correlations[worst]:+.2f}), "
        f"which suggests {cause}. The model and its errors may be wrong.",
    )
