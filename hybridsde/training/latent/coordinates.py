"""The first latent coordinates: the linear functions of a few rows that best predict the channels' future."""

import copy

import numpy as np
import torch
from scipy.signal import correlate
from torch import Tensor

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.errors import DataError
from hybridsde.model.codec import Codec
from hybridsde.training.options import LATENT_SIZES
from hybridsde.training.windows import Windows, evenly

_PERSISTENT = 0.3  # correlation between neighbouring rows, below which a component counts as measurement error
_LOOK_AHEAD, _LAGS = 5, 12  # in memories: about one period of a rhythm
_RIDGE = 0.1
_SAMPLE = 20_000
# The mean error of decoding that a borrowed encoder may add, in spreads of a channel. It is generous, since a new
# encoder is judged on the rows that it was fitted to, and from few runs it serves unseen ones the worse.
_AS_WELL = 0.05


def survey(runs: list[Run]) -> tuple[int, int]:
    """Count the components that persist from row to row, and their memory: the rows until they decorrelate to 1/e."""
    values = np.concatenate([run.values for run in runs])
    scaled = np.nan_to_num((values - np.nanmean(values, axis=0)) / _spread(values))
    _, sizes, directions = np.linalg.svd(scaled[:: len(scaled) // _SAMPLE + 1], full_matrices=False)
    components = scaled @ directions[sizes > 1e-6 * sizes[0]][: LATENT_SIZES[-1]].T
    longest = max(int(np.median([len(run) for run in runs])) // 4, 2)
    covariances = np.zeros((longest + 1, components.shape[1]))
    for part in np.split(components, np.cumsum([len(run) for run in runs[:-1]], dtype=int)):
        for total, column in zip(covariances.T, part.T, strict=True):
            total[: len(part)] += correlate(column, column)[len(part) - 1 :][: longest + 1]
    persistent = covariances[1] > _PERSISTENT * covariances[0]
    if not persistent.any():
        raise DataError(
            "No combination of the channels persists from one row to the next, so there is no motion to learn. "
            "Sample faster, and check that time runs down the rows."
        )
    decay = covariances[1:, persistent].sum(axis=1)
    memory = np.argmax(np.append(decay < decay[0] / np.e, True)) + 1
    return max(int(persistent.sum()), LATENT_SIZES[0]), int(memory)


def fit_projection(codec: Codec, windows: Windows, memory: int) -> None:
    """Fit the encoder's linear part by reduced-rank regression.

    Looking a period ahead sorts a rhythm into its harmonics, the strongest first.
    """
    rows = evenly(windows.trainable, _SAMPLE)
    codec.centre.copy_(windows.states[rows].mean(0))
    codec.spread.copy_(torch.tensor(_spread(windows.states[rows].numpy())))
    past, count = codec.scaled(windows.states[rows]), len(codec.channels)
    variances, directions = torch.linalg.eigh(past.T @ past / len(past))
    whitening = directions / (variances + max(_RIDGE, past.shape[1] / len(past))).sqrt()
    blocks = []
    for lag in np.unique(np.linspace(0, _LOOK_AHEAD * memory, _LAGS).astype(int)):
        reach = windows.remaining[rows] >= lag
        future = (windows.targets[rows[reach] + lag] - codec.centre[:count]) / codec.spread[:count]
        blocks.append(past[reach].T @ future.nan_to_num())
    projection = (
        whitening @ torch.linalg.svd(whitening.T @ torch.hstack(blocks), full_matrices=False)[0][:, : codec.size]
    )
    spread = (past @ projection).std(0)
    if len(spread) < codec.size or spread.min() < 1e-6 * spread.max():
        raise DataError(f"The channels do not vary in {codec.size} independent ways. Lower latent.size.")
    signs = projection.gather(0, projection.abs().argmax(0, keepdim=True)).sign()  # or rounding would choose them
    codec.projection.copy_(signs * projection / spread)


def fit_readout(codec: Codec, windows: Windows) -> None:
    """Fit the decoder's linear part, and the measurement error that it leaves."""
    summaries = windows.states[evenly(windows.trainable, _SAMPLE)]
    states, levels = codec.encode(summaries)[0], codec.scaled(summaries)[:, : len(codec.channels)]
    codec.readout.copy_(torch.linalg.pinv(states) @ levels)
    left = reconstruction_error(codec, windows)
    codec.decoder.scale_to(states, left)
    codec.log_sd.copy_(left.log())


def in_coordinates_of(source: Codec, own: Codec, windows: Windows) -> Codec:
    """Return a codec for this data whose states are those of `source`, so that its drift applies.

    The source's encoder is kept, frozen, if it serves this data about as well as `own` does. Else it has learned
    other subjects or sensors, and `own` is only rotated to agree with it as far as can be.
    """
    borrowed, rotated = copy.deepcopy(own), copy.deepcopy(own)
    borrowed.encoder = copy.deepcopy(source.encoder).requires_grad_(False)
    for name in ("centre", "spread", "projection"):
        borrowed.get_buffer(name).copy_(source.get_buffer(name))
    fit_readout(borrowed, windows)
    errors = [(each.log_sd.exp() * each.spread[: len(own.channels)]) for each in (borrowed, own)]
    if ((errors[0] - errors[1]) / own.spread[: len(own.channels)]).mean() < _AS_WELL:
        return borrowed
    summaries = windows.states[evenly(windows.trainable, _SAMPLE)]
    left, _, right = torch.linalg.svd(own.encode(summaries)[0].T @ source.encode(summaries)[0])
    rotated.projection.copy_(own.projection @ left @ right)
    fit_readout(rotated, windows)
    return rotated


def reconstruction_error(codec: Codec, windows: Windows) -> Tensor:
    """Measure each channel's RMS error after encoding and decoding the training rows, in units of its spread."""
    rows = evenly(windows.trainable, _SAMPLE // 4)
    errors = windows.targets[rows] - codec.decode(codec.encode(windows.states[rows])[0])
    return (errors / codec.spread[: len(codec.channels)]).square().nanmean(0).nan_to_num(1).sqrt().clamp(1e-9)


def _spread(table: Array) -> Array:
    """Compute each column's standard deviation, or 1 for a constant column."""
    spread = np.nanstd(table, axis=0)
    return np.where(spread > 1e-14 * np.nanmax(np.abs(table), axis=0), spread, 1)
