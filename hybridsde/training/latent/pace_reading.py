"""Learn to read a run's pace from a few of its rows."""

import warnings
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch import Tensor

from hybridsde.model.codec import Codec
from hybridsde.model.pace import ANCHORS, LARGEST_SURPRISE, LEADING, PaceReader, on_circle
from hybridsde.model.phase import PhaseFinder, fourier_basis
from hybridsde.training.windows import Windows, evenly

# An anchor has few rows of its own. So its covariance is from further around, and in part that of all rows.
_WIDENING, _POOLED = 2, 0.6
_FLOOR = 1e-6  # of a cue's variance. Combinations of cues that hardly scatter tell the most.
_PHASE_BANDWIDTH, _PHASE_WIDENING = 0.12, 4  # radians: the anchors are 0.1 apart
_PHASE_ROUNDS = 2
_RIDGE = 0.1  # rows
_SHIFT_SD = 8.0  # the prior's: at a pace higher by 1%, a cue may shift by 0.08 of its scatter between runs
_FOLDS = 4
_SAMPLE = 20_000


class _Rows(NamedTuple):
    """`plane` holds the two states that turn with the rhythm, and `runs` numbers the runs from 0."""

    states: Tensor
    cues: Tensor
    plane: Tensor
    paces: Tensor
    runs: Tensor

    def only(self, marks: Tensor) -> Self:
        return type(self)(*(each[marks] for each in self))

    @property
    def at_unit_pace(self) -> Tensor:
        """The cues, with the slopes divided by the pace."""
        levels, slopes = self.cues.chunk(2, dim=-1)
        return torch.hstack([levels, slopes / self.paces[:, None]])


def fit_reader(codec: Codec, own: Codec, windows: Windows, paces: Tensor, owners: Tensor, seed: int) -> PaceReader:
    """Fit a reader for `codec` to all rows, and calibrate it on readings of runs by readers that have not seen them.

    Those readings also choose how rows are placed: by phase if the runs repeat one cycle, and by their states if,
    say, their amplitudes differ. `own` has the data's own coordinates, which differ after a transfer.
    """
    chosen = evenly(torch.cat([windows.trainable, windows.held_out]), _SAMPLE)
    summaries, runs = windows.states[chosen], owners[chosen].unique(return_inverse=True)[1]
    rows = _Rows(*codec.pace_cues(summaries), own.pace_cues(summaries)[0][:, :2], paces[chosen], runs)
    if runs.max() >= 2:
        unseen = {phased: _unseen_readings(rows, phased, seed) for phased in (False, True)}
        phased = max(unseen, key=lambda each: _agreement(unseen[each], rows.paces.log()))
        reader, readings = _uncalibrated(rows, phased, seed), unseen[phased]
    else:
        reader = _uncalibrated(rows, False, seed)
        readings = reader.reading(rows.states, rows.cues)
    reader.calibration.copy_(_calibration(readings, rows.paces.log(), runs, torch.isin(chosen, windows.held_out)))
    return reader


def _unseen_readings(rows: _Rows, phased: bool, seed: int) -> Tensor:
    """Read each run's pace by a reader that was fitted without it.

    Runs are dealt out to the folds in order of pace, so that every fold's reader sees about the whole range.
    """
    folds = (rows.runs.bincount(rows.paces) / rows.runs.bincount()).argsort().argsort()[rows.runs] % _FOLDS
    readings = torch.zeros_like(rows.paces)
    for fold in folds.unique():
        own = folds == fold
        readings[own] = _uncalibrated(rows.only(~own), phased, seed).reading(rows.states[own], rows.cues[own])
    return readings


def _agreement(readings: Tensor, log_paces: Tensor) -> float:
    return float(torch.corrcoef(torch.stack([readings, log_paces]))[0, 1].nan_to_num(-1))


def _uncalibrated(rows: _Rows, phased: bool, seed: int) -> PaceReader:
    reader, cues = _with_anchors(rows, phased, seed), rows.at_unit_pace
    places = reader.places(rows.states, rows.cues)
    shares, around = reader.shares(places), reader.shares(places, _PHASE_WIDENING if phased else _WIDENING)
    reader.usual.copy_(_ridge_fit(shares, cues - cues.mean(0)) + cues.mean(0))
    surprises, log_paces = reader.surprises(shares, cues), rows.paces.log() - rows.paces.log().mean()
    # The rows of a run repeat one another, so near an anchor each run counts as one measurement.
    weights = torch.nn.functional.normalize(shares if phased else around, p=1, dim=0) * len(rows.runs.unique())
    shifts = (weights.T * log_paces) @ surprises / (weights.T @ log_paces**2 + _SHIFT_SD**-2)[:, None]
    reader.shifts.copy_(shifts)
    surprises, sensitivity = surprises - log_paces[:, None] * (shares @ shifts), reader.sensitivity(shares)
    pooled = _covariance(surprises, torch.ones_like(log_paces))
    for near, wide, row in zip(shares.T, around.T, reader.filters, strict=True):
        used = wide > 0.01 * wide.max()
        covariance = torch.lerp(_covariance(surprises[used], wide[used]), pooled, _POOLED)
        row.copy_(torch.linalg.solve(covariance, near @ sensitivity / near.sum()))
    return reader


def _with_anchors(rows: _Rows, phased: bool, seed: int) -> PaceReader:
    """Make a reader with only its anchors fitted, so that it can place rows but not yet read their pace."""
    reader = PaceReader(rows.states.shape[1], rows.cues.shape[1] // 2, phased)
    if reader.phase:
        _fit_phase(reader.phase, rows)
        reader.anchors.copy_(on_circle(2 * torch.pi * torch.arange(ANCHORS) / ANCHORS))
        reader.bandwidth.fill_(_PHASE_BANDWIDTH)
        return reader
    places = rows.states[:, :LEADING]
    with warnings.catch_warnings(action="ignore"):  # an anchor without rows does no harm
        reader.anchors.copy_(torch.tensor(kmeans2(places.numpy(), ANCHORS, minit="++", seed=seed)[0]))
    reader.bandwidth.copy_((2 * torch.cdist(places, reader.anchors).amin(1).square().mean()).sqrt())
    return reader


def _fit_phase(finder: PhaseFinder, rows: _Rows) -> None:
    """Fit the cycle to the phases, and the phases to the cycle, in turn."""
    slopes = _ridge_fit(rows.cues - rows.cues.mean(0), rows.plane)
    finder.plane.copy_(torch.vstack([slopes, rows.plane.mean(0) - rows.cues.mean(0) @ slopes]))
    phases, cues = finder.guess(rows.cues), rows.at_unit_pace
    for _ in range(_PHASE_ROUNDS):
        basis = fourier_basis(phases)[0]
        finder.cycle.copy_(_ridge_fit(basis, cues - cues.mean(0)))
        finder.cycle[0] += cues.mean(0)
        surprises = (cues - basis @ finder.cycle).clamp(-LARGEST_SURPRISE, LARGEST_SURPRISE)
        finder.weighted.copy_(torch.linalg.solve(_covariance(surprises, torch.ones_like(phases)), finder.cycle.T).T)
        phases = finder.improved(phases, rows.cues)


def _ridge_fit(design: Tensor, targets: Tensor) -> Tensor:
    return torch.linalg.solve(design.T @ design + _RIDGE * torch.eye(design.shape[1]), design.T @ targets)


def _covariance(surprises: Tensor, weights: Tensor) -> Tensor:
    return (surprises.T * weights) @ surprises / weights.sum() + _FLOOR * torch.eye(surprises.shape[1])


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
