"""The steps from one complete row to the next, which the closed-form likelihoods regress."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.blocks import slices
from hybridsde.data.grid import pauses
from hybridsde.data.run import Run, end_to_end, median_step

_CHUNK = 6080  # whole strips of the compiled loops; no power of two, whose rows would share places in the cache
_BLOCK = 50


class Chunk(NamedTuple):
    """Points (variables, n) at both ends of n steps; their lengths; and Δh/Δt, (d, n).

    `chain` holds the n + 1 points, if each step starts where the one before ends.
    """

    start: Array
    end: Array
    dt: Array
    rate: Array
    chain: Array | None = None

    def at_ends(self, function: Callable[[Array], Array]) -> tuple[Array, Array]:
        """Evaluate `function` at the start and the end of each step, once for a point that two steps share."""
        if self.chain is None:
            return function(self.start), function(self.end)
        values = function(self.chain)
        return values[:, :-1], values[:, 1:]


@dataclass(frozen=True)
class Increments:
    """Stretches of consecutive steps in `rows`, so that its size does not grow with the data.

    Attributes:
        firsts: the row at which each stretch starts.
        edges: the number of steps before each stretch, and at the end that of all.
    """

    rows: Run
    firsts: Array
    edges: Array
    held_inputs: bool = True

    @classmethod
    def along(cls, runs: list[Run]) -> Self:
        """Find the steps of these runs. None spans two runs, a missing value or a pause, or takes no time."""
        rows, lasts, changes = end_to_end(runs), np.cumsum([len(run) for run in runs]) - 1, []
        median, before = median_step(runs) if len(rows) > len(runs) else 1, False
        for part in slices(len(rows)):
            around = rows[(first := max(part.start - 1, 0)) : part.stop + 2]
            complete = ~np.isnan(around.values @ np.zeros(rows.values.shape[1]) + around.inputs.sum(axis=1))
            usable = complete[:-1] & complete[1:] & ~pauses(around.t, median=median) & (np.diff(around.t) > 0)
            usable = np.append(usable, False)
            if around.event_changes is not None:
                usable &= ~np.isnan(around.event_changes.sum(axis=1))
            usable = usable[part.start - first : part.stop - first]
            usable[lasts[(lasts >= part.start) & (lasts < part.stop)] - part.start] = False
            changes.append(part.start + np.flatnonzero(np.diff(usable, prepend=before)))
            before = usable[-1]
        firsts, stops = np.concatenate(changes).reshape(-1, 2).T
        return cls(rows, firsts, np.append(0, np.cumsum(stops - firsts)))

    def __len__(self) -> int:
        return int(self.edges[-1])

    @property
    def states(self) -> int:
        """The number of states."""
        return self.rows.values.shape[1]

    def first(self, steps: Array | None = None) -> Array:
        """Return the row at which each of these steps starts; by default, of all steps."""
        steps = np.arange(len(self)) if steps is None else steps
        stretches = np.searchsorted(self.edges, steps, side="right") - 1
        return self.firsts[stretches] + steps - self.edges[stretches]

    def only(self, first: Array) -> Self:
        """Keep the steps that start at these rows."""
        edges = np.flatnonzero(np.diff(first, prepend=-2) != 1)
        return replace(self, firsts=first[edges], edges=np.append(edges, len(first)))

    def thinned(self, most: int) -> Self:
        """Keep at most `most` steps, in blocks of consecutive ones spread over the data."""
        if len(self) <= most:
            return self
        starts = np.linspace(0, len(self) - _BLOCK, most // _BLOCK).astype(int)
        return self.only(self.first(np.add.outer(starts, np.arange(_BLOCK)).ravel()))

    def chunks(self) -> Iterator[Chunk]:
        """Yield the steps in chunks of bounded size."""
        return (self._between(i, min(i + _CHUNK, len(self))) for i in range(0, len(self), _CHUNK))

    @property
    def chunk_count(self) -> int:
        """The number of `chunks`."""
        return -(-len(self) // _CHUNK)

    def whole(self) -> Chunk:
        """Gather all the steps as one chunk."""
        return self._between(0, len(self))

    def _between(self, begin: int, stop: int) -> Chunk:
        """Gather the steps from `begin` up to `stop`."""
        chain, ends = None, self.first(np.array([begin, stop - 1])) if stop > begin else None
        is_plain = not self.rows.inputs.shape[1] and self.rows.event_changes is None
        if ends is not None and ends[1] - ends[0] == stop - 1 - begin and is_plain:
            chain = self._points(slice(ends[0], ends[1] + 2))
            start, end = chain[:, :-1], chain[:, 1:]
        else:
            first = self.first(np.arange(begin, stop))
            start, end = self._points(first), self._points(first + 1)
            if self.rows.event_changes is not None:
                start[: self.states] += self.rows.event_changes[first].T
            if self.held_inputs:
                end[self.states : -1] = start[self.states : -1]
        dt = end[-1] - start[-1]
        return Chunk(start, end, dt, (end[: self.states] - start[: self.states]) / dt, chain)

    def _points(self, rows: Array | slice) -> Array:
        # Column by column, since NumPy is slow to transpose a table of few columns.
        return np.array([*self.rows.values[rows].T, *self.rows.inputs[rows].T, self.rows.t[rows]])
