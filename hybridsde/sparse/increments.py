"""The steps from one complete row to the next, which the closed-form likelihoods regress."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.grid import pauses
from hybridsde.data.run import Run

_CHUNK = 4096
_BLOCK = 50


class Chunk(NamedTuple):
    """Points (variables, n) at both ends of n steps; their lengths; and Δh/Δt, (d, n)."""

    start: Array
    end: Array
    dt: Array
    rate: Array


@dataclass(frozen=True)
class Increments:
    """Steps from the points at the indices `first` to the points after them."""

    points: Array
    first: Array
    states: int
    held_inputs: bool = True

    @classmethod
    def along(cls, runs: list[Run]) -> Self:
        """No step spans two runs, a missing value or a pause."""
        points = np.hstack([np.vstack([run.values.T, run.inputs.T, run.t]) for run in runs])
        complete = ~np.isnan(points).any(axis=0)
        usable = complete[:-1] & complete[1:]
        usable[np.cumsum([len(run) for run in runs[:-1]], dtype=int) - 1] = False
        usable &= ~pauses(points[-1])
        return cls(np.ascontiguousarray(points), np.flatnonzero(usable), runs[0].values.shape[1])

    def __len__(self) -> int:
        return len(self.first)

    def thinned(self, most: int) -> Self:
        """At most `most` steps, in blocks of consecutive ones spread over the data."""
        if len(self) <= most:
            return self
        starts = np.linspace(0, len(self) - _BLOCK, most // _BLOCK).astype(int)
        return replace(self, first=self.first[np.add.outer(starts, np.arange(_BLOCK)).ravel()])

    def chunks(self) -> Iterator[Chunk]:
        return (self._gather(self.first[i : i + _CHUNK]) for i in range(0, len(self), _CHUNK))

    @property
    def chunk_count(self) -> int:
        return -(-len(self) // _CHUNK)

    def whole(self) -> Chunk:
        return self._gather(self.first)

    def _gather(self, first: Array) -> Chunk:
        start, end = self.points.take(first, axis=1), self.points.take(first + 1, axis=1)
        if self.held_inputs:
            end[self.states : -1] = start[self.states : -1]
        dt = end[-1] - start[-1]
        return Chunk(start, end, dt, (end[: self.states] - start[: self.states]) / dt)
