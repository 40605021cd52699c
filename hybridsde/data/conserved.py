"""Linear combinations of columns that keep one value, such as S + I + R in an epidemic."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.series import Series

_SAMPLE_ROWS = 5000
_CONSTANT = 1e-6  # of the columns' spreads
_MOST_SEARCHED = 12  # columns, for the shortest relations


class Relation(NamedTuple):
    """Σ weight × column = total. The first weight is 1."""

    names: list[str]
    weights: list[float]
    total: float

    def __str__(self) -> str:
        sizes = [f"{abs(weight):.5g}*".removeprefix("1*") for weight in self.weights]
        signs = ["", *(" - " if weight < 0 else " + " for weight in self.weights[1:])]
        return "".join(map("".join, zip(signs, sizes, self.names, strict=True))) + f" = {self.total:.6g}"


def linear_relations(series: Series) -> list[Relation]:
    """Find independent linear relations that hold in all runs among the states and inputs, the shortest first."""
    stride = sum(map(len, series.values)) // _SAMPLE_ROWS + 1
    runs = zip(series.values, *series.inputs.values(), strict=True)
    sample = np.concatenate([np.column_stack([part[::stride] for part in run]) for run in runs])
    sample = sample[~np.isnan(sample).any(axis=1)]
    if len(sample) <= sample.shape[1] + 2:
        return []
    varying = np.ptp(sample, axis=0) > 0
    names, sample = np.array([*series.names, *series.inputs])[varying], sample[:, varying]
    means = sample.mean(axis=0)
    peaks = np.abs(sample - means).max(axis=0)
    scales = peaks * np.linalg.norm((sample - means) / peaks, axis=0)
    relations = []
    for direction in _null_directions(np.linalg.qr((sample - means) / scales)[1]):
        own = np.flatnonzero(direction)
        weights = direction[own] / scales[own] / (direction[own[0]] / scales[own[0]])
        total = float(weights @ means[own])
        total = total if abs(total) > _CONSTANT * np.abs(weights) @ peaks[own] else 0.0
        relations.append(Relation(names[own].tolist(), weights.tolist(), total))
    return relations


def _null_directions(triangle: Array) -> list[Array]:
    """Find a basis of the combinations of the unit columns that vanish, each with as few columns as can be found."""
    count = int(np.sum(np.linalg.svd(triangle, compute_uv=False) < _CONSTANT)) if triangle.size else 0
    if not count:
        return []
    null = np.linalg.svd(triangle)[2][-count:]
    involved, found = np.flatnonzero(np.abs(null).max(axis=0) > 1e-4).tolist(), list[Array]()
    for size in range(2, len(involved) + 1) if len(involved) <= _MOST_SEARCHED else sorted({2, len(involved)}):
        for columns in combinations(involved, size):
            direction = _vanishing(triangle, columns)
            if direction is not None and np.linalg.matrix_rank([*found, direction], tol=1e-3) > len(found):
                found.append(direction)
            if len(found) == count:
                return found
    return found


def _vanishing(triangle: Array, columns: Sequence[int]) -> Array | None:
    _, sizes, directions = np.linalg.svd(triangle[:, columns], full_matrices=False)
    direction = np.zeros(triangle.shape[1])
    direction[list(columns)] = directions[-1]
    return direction if sizes[-1] < _CONSTANT else None
