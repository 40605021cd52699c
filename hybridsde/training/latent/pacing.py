"""Measure each run's pace, and learn to read it from a few rows."""

import warnings

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch import Tensor

from hybridsde.errors import DataError
from hybridsde.model.codec import Codec
from hybridsde.model.pace import ANCHORS, LEADING, PaceReader
from hybridsde.training.windows import Windows, evenly

# An anchor has few rows of its own. So its covariance is from further around, and in part that of all rows.
_WIDENING, _POOLED = 2, 0.2
_STEADY = 0.8  # the lead of the turns in one direction over those in the other
_RIDGE = 0.1  # rows
_SAMPLE = 20_000


def run_paces(codec: Codec, windows: Windows, owners: Tensor, lag: int) -> Tensor:
    """For each row its run's pace: how fast the first two states turn in that run, against all training rows.

    `owners` gives each row's run, and `lag` rows are a small part of a turn.
    """
    rows = torch.cat([windows.trainable, windows.held_out])
    rows = rows[windows.remaining[rows] >= lag]
    plane = torch.view_as_complex(codec.pace_cues(windows.states)[0][:, :2].contiguous())
    turns = (plane[rows + lag] * plane[rows].conj()).angle()
    rows, turns = rows[~turns.isnan()], turns[~turns.isnan()]
    times, trained = windows.forcing[rows + lag, -1] - windows.forcing[rows, -1], torch.isin(rows, windows.trainable)
    if turns.sign().mean().abs() < _STEADY:
        raise DataError("latent.pace needs a steady rhythm, and this data shows none. Leave that key out.")
    turned, took = (owners[rows].bincount(each, int(owners[-1]) + 1) for each in (turns, times))
    paces = (turned / took * times[trained].sum() / turns[trained].sum()).nan_to_num(1)
    if not (paces > 0).all():
        raise DataError("A run goes against the rhythm of the others. Leave out that run, or latent.pace.")
    return paces[owners]


def fit_reader(codec: Codec, windows: Windows, paces: Tensor, seed: int) -> PaceReader:
    reader, rows = PaceReader(codec.size, len(codec.channels)), evenly(windows.trainable, _SAMPLE)
    states, cues = codec.pace_cues(windows.states[rows])
    cues[:, len(codec.channels) :] /= paces[rows, None]
    with warnings.catch_warnings(action="ignore"):  # an anchor without rows does no harm
        reader.anchors.copy_(torch.tensor(kmeans2(states[:, :LEADING].numpy(), ANCHORS, minit="++", seed=seed)[0]))
    reader.bandwidth.copy_((2 * torch.cdist(states[:, :LEADING], reader.anchors).amin(1).square().mean()).sqrt())
    shares = reader.shares(states)
    gram = shares.T @ shares + _RIDGE * torch.eye(ANCHORS)
    reader.usual.copy_(cues.mean(0) + torch.linalg.solve(gram, shares.T @ (cues - cues.mean(0))))
    surprises, sensitivity = reader.surprises(states, cues), reader.sensitivity(states)
    pooled = surprises.T @ surprises / len(rows) + 1e-4 * torch.eye(cues.shape[1])
    for near, around, row in zip(shares.T, reader.shares(states, _WIDENING).T, reader.filters, strict=True):
        covariance = torch.lerp((surprises.T * around) @ surprises / around.sum(), pooled, _POOLED)
        row.copy_(torch.linalg.solve(covariance, near @ sensitivity / near.sum()))
    reader.calibration.copy_(_calibration(reader, codec, windows, paces))
    return reader


def _calibration(reader: PaceReader, codec: Codec, windows: Windows, paces: Tensor) -> Tensor:
    """A line from readings to ln p.

    The held-out rows weigh as much as the training rows. Only they show how the reader does on new runs, but alone
    they are too few.
    """
    groups = [evenly(rows, _SAMPLE) for rows in (windows.trainable, windows.held_out)]
    weights = np.concatenate([np.full(len(rows), 0.5 / len(rows)) for rows in groups])
    readings = reader.reading(*codec.pace_cues(windows.states[torch.cat(groups)])).numpy()
    measured = paces[torch.cat(groups)].log().numpy()
    gain, offset = np.polyfit(readings, measured, 1, w=np.sqrt(weights))
    return torch.tensor([offset, gain, np.sqrt(weights @ (offset + gain * readings - measured) ** 2)])
