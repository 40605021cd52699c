"""Equations that fit about as well as the chosen one, and where a measurement would tell them apart."""

from typing import NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.model.model import StateSpaceModel

_POINTS = 2000
_MARGIN = 0.25  # of the data's range, on each side
_UNLIKE = 0.05  # of the drift's size: a smaller difference anywhere near the data is of no consequence
_NEAR_POLE = 0.005  # the share of the largest differences that is passed over


class Rival(NamedTuple):
    """Another model, which differs in one state's equation.

    Attributes:
        behind: by how much its criterion is worse. It is negative if the polynomial was kept on a close call.
        point: the variables near the data at which the two drifts differ most.
    """

    model: StateSpaceModel
    state: int
    behind: float
    point: Array


def surroundings(points: Array) -> Array:
    """Points (variables, n) in and around the box of the data's `points`. What is positive stays so."""
    low, high = points.min(axis=1), points.max(axis=1)
    margin = np.append(_MARGIN * (high - low)[:-1], 0)
    low = np.where(low > 0, np.maximum(low - margin, low / 2), low - margin)
    return np.random.default_rng(0).uniform(low, high + margin, (_POINTS, len(low))).T


def greatest_difference(first: Array, second: Array) -> int | None:
    """The place at which two drifts of one state, at the same points, differ most; None if they are alike."""
    with np.errstate(all="ignore"):
        differences = np.nan_to_num(np.abs(first - second), posinf=0)
    place = int(np.argsort(differences)[-1 - int(_NEAR_POLE * len(differences))])
    return place if differences[place] > _UNLIKE * np.nanmedian(np.abs(first)) else None
