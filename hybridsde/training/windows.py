"""Short stretches of the data to roll out over, from training time or from held-out time."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hybridsde.arrays import Array
from hybridsde.data.grid import pauses
from hybridsde.data.held_out import held_out_mask
from hybridsde.data.run import Run, median_step, with_unmeasured
from hybridsde.errors import DataError
from hybridsde.model.events import NO_EVENTS, Events
from hybridsde.training.options import HELD_OUT


class Batch(NamedTuple):
    """Starts (draws, n, d), inputs and time (draws, n, length + 1, ·), and targets (draws, n, length, d).

    A window that ends early stands still from there on, and its targets are NaN.
    """

    starts: Tensor
    forcing: Tensor
    targets: Tensor

    @property
    def elapsed(self) -> Tensor:
        """The time from each start to each target, (draws, n, length, 1)."""
        return self.forcing[:, :, 1:, -1:] - self.forcing[:, :, :1, -1:]


class Windows(nn.Module):
    """All rows of all runs. No window crosses the end of a run, a pause, or the edge of a held-out block.

    Args:
        states: for each run, the states to start windows from; NaN where there is none.
        is_held_out: marks rows; by default in blocks.
        width: of the targets; by default that of the states.
        events: those that no window may cross either.

    Attributes:
        stretches: the held-out rows, by run.
        trainable, held_out: the rows at which windows may start.
    """

    states: Tensor
    forcing: Tensor
    spread: Tensor
    targets: Tensor
    remaining: Tensor
    trainable: Tensor
    held_out: Tensor

    def __init__(
        self,
        runs: list[Run],
        states: list[Array],
        is_held_out: Array | None = None,
        width: int = 0,
        events: Events = NO_EVENTS,
    ) -> None:
        super().__init__()
        t, edges = np.concatenate([run.t for run in runs]), np.cumsum([0, *map(len, runs)])
        self.dt = median_step(runs)
        is_held_out = held_out_mask(len(t), HELD_OUT) if is_held_out is None else is_held_out
        is_last = np.append((np.diff(is_held_out) != 0) | pauses(t), True)
        is_last[edges[1:] - 1] = True
        for run, first in zip(runs, edges, strict=False) if events else ():
            is_last[first : first + len(run)] |= events.fires(run.t, run.filled_inputs()).any(axis=1)
            is_last[first + np.searchsorted(run.t, events.missing_times(run.t)) - 1] = True
        lasts = np.flatnonzero(is_last)
        remaining = lasts[np.searchsorted(lasts, np.arange(len(t)))] - np.arange(len(t))
        can_start = (remaining > 0) & ~np.isnan(np.concatenate(states)).any(axis=1)
        arrays = {
            "states": np.concatenate(states),
            "forcing": np.column_stack([np.concatenate([run.filled_inputs() for run in runs]), t]),
            "targets": with_unmeasured(np.concatenate([run.values for run in runs]), width or states[0].shape[1]),
            "spread": np.nanstd(np.concatenate(states), axis=0),
            "remaining": remaining,
            "trainable": np.flatnonzero(can_start & ~is_held_out),
            "held_out": np.flatnonzero(can_start & is_held_out),
        }
        if not (len(arrays["trainable"]) and len(arrays["held_out"])):
            raise DataError(
                f"Too few rows to train on and to hold out: {len(t)}. Record more, change training.held_out, "
                "or use model=sparse."
            )
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array), persistent=False)
        owners = np.searchsorted(edges, lasts, side="right") - 1
        self.stretches = [
            (runs[owner], slice(before + 1 - edges[owner], last + 1 - edges[owner]))
            for (before, last), owner in zip(pairwise([-1, *lasts]), owners, strict=True)
            if is_held_out[last]
        ]

    def cut(self, first: Tensor, length: int, stride: int = 1) -> Batch:
        """Cut the windows that start at the rows `first`, (draws, n), and take `stride` rows a step."""
        first = first.to(self.remaining.device)
        steps, remaining = stride * torch.arange(length + 1, device=first.device), self.remaining[first][..., None]
        rows = first[..., None] + torch.minimum(steps, remaining)
        targets = self.targets[rows].where((steps <= remaining)[..., None], np.nan)
        return Batch(self.states[first], self.forcing[rows], targets[:, :, 1:])

    def points(self, rows: Tensor) -> Tensor:
        """Gather the states, inputs and time at `rows`, (..., variables)."""
        return torch.cat([self.states[rows], self.forcing[rows]], dim=-1)


def evenly(rows: Tensor, most: int) -> Tensor:
    """Pick at most `most` of `rows`, evenly spaced."""
    return rows[:: -(-len(rows) // most)]
