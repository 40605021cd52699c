"""The stretch of time between two rows."""

from typing import NamedTuple

import torch
from torch import Tensor


class Interval(NamedTuple):
    """The inputs and time (draws, n, inputs + 1) at its start, and their change across it."""

    forcing: Tensor
    change: Tensor
    spline_coefficients: Tensor | None = None  # of smooth inputs, as `cubic_coefficients` gives them

    @property
    def dt(self) -> Tensor:
        """Its duration, (draws, n, 1)."""
        return self.change[..., -1:]

    def points(self, states: Tensor, along: float | Tensor) -> Tensor:
        """Append to `states` the inputs and time at the share `along` of the interval: (draws, n, variables)."""
        forcing = self.forcing + along * self.change
        if (spline := self.spline_coefficients) is not None:
            forcing = forcing + along * (1 - along) * (spline[..., 0, :] + along * spline[..., 1, :])
        return torch.cat([states, forcing], dim=-1)
