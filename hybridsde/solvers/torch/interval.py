"""The stretch of time between two rows."""

from typing import NamedTuple

import torch
from torch import Tensor


class Interval(NamedTuple):
    """The inputs and time (draws, n, inputs + 1) at its start, and their change across it."""

    forcing: Tensor
    change: Tensor

    @property
    def dt(self) -> Tensor:
        """Its duration, (draws, n, 1)."""
        return self.change[..., -1:]

    def points(self, states: Tensor, along: float | Tensor) -> Tensor:
        """`states` with the inputs and time at the share `along` of the interval, (draws, n, variables)."""
        return torch.cat([states, self.forcing + along * self.change], dim=-1)
