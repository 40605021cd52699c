"""Measure each run's pace, tell whether the runs differ in it, and learn to read it from a few rows."""

import warnings

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from scipy.special import fdtri
from torch import Tensor

from hybridsde.errors import DataError
from hybridsde.model.codec import Codec
from hybridsde.model.pace import ANCHORS, LEADING, PaceReader
from hybridsde.training.windows import Windows, evenly

# An anchor has few rows of its own. So its covariance is from further around, and in part that of all rows.
_WIDENING, _POOLED, _FLOOR = 2, 0.4, 1e-4
_STEADY = 0.8  # the lead of the turns in one direction over those in the other
_RIDGE = 0.1  # rows
_SHIFT_SD = 6.0  # the prior's: at a pace higher by 1%, a cue may shift by 0.06 of its scatter between runs
_SIGNIFICANCE = 0.01  # of the test that runs differ in pace
_FOLDS = 4
_SAMPLE = 20_000


def run_paces(codec: Codec, windows: Windows, owners: Tensor, lag: int) -> Tensor:
    """Measure for each row its run's pace: how fast the first two states turn in it, against all training rows.

    `owners` gives each row's run, and `lag` rows are a small part of a turn.
    """
    rows, turns, times = _turns(codec, windows, lag)
    if not _is_steady(turns):
        raise DataError("latent.pace needs a steady rhythm, and this data shows none. Leave that key out.")
    trained = torch.isin(rows, windows.trainable)
    turned, took = (owners[rows].bincount(each, int(owners[-1]) + 1) for each in (turns, times))
    paces = (turned / took * times[trained].sum() / turns[trained].sum()).nan_to_num(1)
    if not (paces > 0).all():
        raise DataError("A run goes against the rhythm of the others. Leave out that run, or latent.pace.")
    return paces[owners]


def paces_differ(codec: Codec, windows: Windows, owners: Tensor, lag: int) -> bool:
    """Tell whether runs differ in pace by more than their own two halves do, by an F test.

    Noise alone makes a phase wander, and so gives each run a slightly different mean pace. The SDE covers that.
    """
    if codec.size < 2:
        return False
    rows, turns, times = _turns(codec, windows, lag)
    runs = [own for run in owners[rows].unique() if len(own := (owners[rows] == run).nonzero()[:, 0]) > 1]
    if len(runs) < 2 or not _is_steady(turns):
        return False
    rates = np.array([[float(turns[half].sum() / times[half].sum()) for half in own.tensor_split(2)] for own in runs])
    if not np.all(rates.mean(axis=1) * rates.mean() > 0):
        return False
    weights = np.array([len(own) for own in runs])
    between = weights @ (rates.mean(axis=1) - np.average(rates.mean(axis=1), weights=weights)) ** 2 / (len(runs) - 1)
    within = weights @ (np.diff(rates)[:, 0] / 2) ** 2 / len(runs)
    return bool(between > fdtri(len(runs) - 1, len(runs), 1 - _SIGNIFICANCE) * within)


def period_of(codec: Codec, windows: Windows, lag: int) -> int:
    """Count the rows in which the first two states make a turn; 0 if they have no steady rhythm."""
    turns = _turns(codec, windows, lag)[1] if codec.size > 1 else torch.zeros(1)
    return round(2 * np.pi * lag / abs(float(turns.mean()))) if _is_steady(turns) else 0


def _turns(codec: Codec, windows: Windows, lag: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return rows, the angle by which the first two states turn in the `lag` rows after each, and the time taken."""
    rows = torch.cat([windows.trainable, windows.held_out]).sort().values
    rows = rows[windows.remaining[rows] >= lag]
    plane = torch.view_as_complex(codec.pace_cues(windows.states)[0][:, :2].contiguous())
    turns = (plane[rows + lag] * plane[rows].conj()).angle()
    rows, turns = rows[~turns.isnan()], turns[~turns.isnan()]
    return rows, turns, windows.forcing[rows + lag, -1] - windows.forcing[rows, -1]


def _is_steady(turns: Tensor) -> bool:
    return bool(turns.sign().mean().abs() >= _STEADY)


def fit_reader(codec: Codec, windows: Windows, paces: Tensor, owners: Tensor, seed: int) -> PaceReader:
    """Fit a reader to all rows, and calibrate it on readings of runs by readers that have not seen them."""
    rows = evenly(torch.cat([windows.trainable, windows.held_out]), _SAMPLE)
    states, cues = codec.pace_cues(windows.states[rows])
    paces, runs = paces[rows], owners[rows].unique(return_inverse=True)[1]
    reader = _uncalibrated(states, cues, paces, runs, seed)
    readings = reader.reading(states, cues)
    if runs.max() >= 2:
        # Runs are dealt out in order of pace, so that every fold's reader sees about the whole range.
        folds = (runs.bincount(paces) / runs.bincount()).argsort().argsort()[runs] % _FOLDS
        for fold in folds.unique():
            own = folds == fold
            other = _uncalibrated(states[~own], cues[~own], paces[~own], runs[~own], seed)
            readings[own] = other.reading(states[own], cues[own])
    reader.calibration.copy_(_calibration(readings, paces.log(), runs, torch.isin(rows, windows.held_out)))
    return reader


def _uncalibrated(states: Tensor, cues: Tensor, paces: Tensor, runs: Tensor, seed: int) -> PaceReader:
    channels = cues.shape[1] // 2
    reader, cues = PaceReader(states.shape[1], channels), cues.clone()
    cues[:, channels:] /= paces[:, None]
    with warnings.catch_warnings(action="ignore"):  # an anchor without rows does no harm
        reader.anchors.copy_(torch.tensor(kmeans2(states[:, :LEADING].numpy(), ANCHORS, minit="++", seed=seed)[0]))
    reader.bandwidth.copy_((2 * torch.cdist(states[:, :LEADING], reader.anchors).amin(1).square().mean()).sqrt())
    shares, around = reader.shares(states), reader.shares(states, _WIDENING)
    gram = shares.T @ shares + _RIDGE * torch.eye(ANCHORS)
    reader.usual.copy_(cues.mean(0) + torch.linalg.solve(gram, shares.T @ (cues - cues.mean(0))))
    surprises, log_paces = reader.surprises(states, cues), paces.log() - paces.log().mean()
    # The rows of a run repeat one another, so near an anchor each run counts as one measurement.
    weights = around / around.sum(0) * len(runs.unique())
    shifts = (weights.T * log_paces) @ surprises / (weights.T @ log_paces**2 + _SHIFT_SD**-2)[:, None]
    reader.shifts.copy_(shifts)
    surprises, sensitivity = surprises - log_paces[:, None] * (shares @ shifts), reader.sensitivity(states)
    pooled = surprises.T @ surprises / len(states)
    for near, wide, row in zip(shares.T, around.T, reader.filters, strict=True):
        used = wide > 0.01 * wide.max()
        covariance = torch.lerp((surprises[used].T * wide[used]) @ surprises[used] / wide[used].sum(), pooled, _POOLED)
        row.copy_(torch.linalg.solve(covariance + _FLOOR * torch.eye(len(pooled)), near @ sensitivity / near.sum()))
    return reader


def _calibration(readings: Tensor, log_paces: Tensor, runs: Tensor, is_held_out: Tensor) -> Tensor:
    """Combine a line from ln p to the readings with a normal prior on ln p, for each of two groups.

    The groups are the training rows and the held-out rows. These are the latest runs, and so say most of the next.
    """
    x, y = log_paces.numpy(), readings.numpy()
    slope = max(np.mean((x - x.mean()) * y) / max(x.var(), 1e-12), 0)
    offset, rows = y.mean() - slope * x.mean(), []
    error = max(np.var(y - slope * x), 1e-12)
    for group in (~is_held_out, is_held_out):
        count = len(runs[group].unique())
        own = x[group.numpy()] if count > 2 else x
        # The spread of a new run about a few known ones is wider than theirs.
        count = max(count if count > 2 else len(runs.unique()), 2)
        mean, variance = own.mean(), own.var() * (count + 1) / (count - 1)
        spread = slope**2 * variance + error
        gain, centre = slope * variance / spread, offset + slope * mean
        rows.append([mean - gain * centre, gain, np.sqrt(variance * error / spread), centre, np.sqrt(spread)])
    return torch.tensor(rows)
