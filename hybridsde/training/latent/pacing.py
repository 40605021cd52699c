"""Measure each run's pace, and tell whether the runs differ in it."""

import numpy as np
import torch
from scipy.special import fdtri
from torch import Tensor

from hybridsde.errors import DataError
from hybridsde.model.codec import Codec
from hybridsde.training.windows import Windows

_STEADY = 0.8  # the lead of the turns in one direction over those in the other
_SIGNIFICANCE = 0.01  # of the test that runs differ in pace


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
