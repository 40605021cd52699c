"""The stretch of time between two rows."""

from typing import NamedTuple

import torch
from torch import Tensor


class Interval(NamedTuple):
    """The inputs and time (draws, n, inputs + 1) at its start, and their change across it."""

    forcing: Tensor
    change: Tensor
    bends: Tensor | None = None  # of smooth inputs, as `spline_bends` gives them

    @property
    def dt(self) -> Tensor:
        """Its duration, (draws, n, 1)."""
        return self.change[..., -1:]

    def points(self, states: Tensor, along: float | Tensor) -> Tensor:
        """`states` with the inputs and time at the share `along` of the interval, (draws, n, variables)."""
        forcing = self.forcing + along * self.change
        if self.bends is not None:
            forcing = forcing + along * (1 - along) * (self.bends[..., 0, :] + along * self.bends[..., 1, :])
        return torch.cat([states, forcing], dim=-1)
