"""The first latent states, which best predict the channels' future."""

from functools import partial

import numpy as np
from scipy.signal import savgol_filter

from hybridsde.analysis.diagnostics.replicas import autocorrelations
from hybridsde.arrays import Array
from hybridsde.data.run import Run, bridged, by_run
from hybridsde.errors import DataError
from hybridsde.training.options import LATENT_SIZES

_PERSISTENT = 0.3  # correlation between neighbouring rows, below which a component counts as measurement error
_LOOK_AHEAD, _LAGS = 5, 12  # in memories: about one period of a rhythm
_SPARE = 6  # principal components beyond the states, among which those are sought
_COVER = 6  # independent rows in each of the 2ᵈ orthants of the state
_SAMPLE = 20_000
_SMOOTHING, _LEAST_SMOOTHING = 0.4, 2  # in memories, and in rows


def survey(runs: list[Run]) -> tuple[int, int]:
    """Choose a size, and measure the memory: the rows until the channels decorrelate to 1/e.

    The size counts the components that persist from row to row, as far as the data can fill so many dimensions.
    """
    scaled = standardized(np.concatenate([run.values for run in runs]), slice(None))
    _, sizes, directions = np.linalg.svd(scaled[:: len(scaled) // _SAMPLE + 1], full_matrices=False)
    components = scaled @ directions[sizes > 1e-6 * sizes[0]][: LATENT_SIZES[-1]].T
    longest = max(int(np.median([len(run) for run in runs])) // 4, 2)
    correlations = autocorrelations([part.T for part in by_run(components, runs)], longest + 1)
    if not (persistent := correlations[:, 1] > _PERSISTENT).any():
        raise DataError(
            "No combination of the channels persists from one row to the next, so there is no motion to learn. "
            "Sample faster, and check that time runs down the rows."
        )
    decay = components.var(axis=0)[persistent] @ correlations[persistent, 1:]
    memory = np.argmax(np.append(decay < decay[0] / np.e, True)) + 1
    affordable = np.log2(len(scaled) / memory / _COVER)
    return max(int(min(persistent.sum(), affordable)), LATENT_SIZES[0]), int(memory)


def first_states(runs: list[Run], rows: Array, remaining: Array, size: int, memory: int) -> Array:
    """Find states of unit variance for all rows, by balanced truncation of a linear model of the training `rows`.

    That model moves the leading components of the smoothed channels and of as many derivatives as `size` needs. Running
    it a period ahead sorts a rhythm into its harmonics, the strongest first, even if no run is that long. `remaining`
    counts the rows that follow each in its stretch.
    """
    count, reach = runs[0].values.shape[1], max(round(_SMOOTHING * memory), _LEAST_SMOOTHING)
    cues = standardized(np.concatenate([_derivatives(run, size // count + 1, reach) for run in runs]), rows)
    rows, lag = rows[:: len(rows) // _SAMPLE + 1], max(round(_LOOK_AHEAD * memory / _LAGS), 1)
    _, sizes, directions = np.linalg.svd(cues[rows], full_matrices=False)
    leading = standardized(cues @ directions[sizes > 1e-6 * sizes[0]][: size + _SPARE].T, rows)
    rows = rows[remaining[rows] >= min(lag, remaining[rows].max())]
    step = np.linalg.lstsq(leading[rows], leading[rows + np.minimum(lag, remaining[rows])])[0]
    readout = np.linalg.lstsq(leading[rows], cues[rows, :count])[0]
    future = np.hstack([np.linalg.matrix_power(step, k) @ readout for k in range(_LAGS)])
    states = leading @ np.linalg.svd(future, full_matrices=False)[0][:, :size]
    if states.shape[1] < size:
        raise DataError(f"The channels do not vary in {size} independent ways. Lower latent.size.")
    return standardized(states * np.sign(states[rows[0]]), rows)  # or rounding would choose the signs


def _derivatives(run: Run, highest: int, reach: int) -> Array:
    """Smooth the channels over `reach` rows on each side, and put their derivatives up to the `highest` beside them.

    Local parabolas do it, since a plain average would lag at the ends of a run, and so make a short run seem slow.
    They get the changes from the first row, so that a constant channel stays exactly so.
    """
    length, filled = min(2 * reach + 1, len(run) - 1 + len(run) % 2), bridged(run.t, run.values)
    fitted = partial(savgol_filter, window_length=length, polyorder=min(2, length - 1), axis=0)
    orders, steps = [filled[0] + fitted(filled - filled[0])], fitted(run.t - run.t[0], deriv=1)[:, None]
    for _ in range(highest):
        orders.append(fitted(orders[-1] - orders[-1][0], deriv=1) / np.where(steps > 0, steps, np.nan))
    return np.hstack(orders)


def spread_of(table: Array) -> Array:
    """Compute each column's standard deviation; 0 for one that only rounding moves."""
    spread = np.nanstd(table, axis=0)
    return np.where(spread > 1e-14 * np.nanmax(np.abs(table), axis=0), spread, 0)


def standardized(table: Array, rows: Array | slice) -> Array:
    """Scale the columns to their mean and spread in `rows`. What is missing or constant becomes 0."""
    spread = spread_of(table[rows])
    return np.nan_to_num((table - np.nanmean(table[rows], axis=0)) / np.where(spread, spread, np.inf))
