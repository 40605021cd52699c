"""The pace of a run: the factor by which its clock is faster than the latent SDE's."""

import torch
from torch import Tensor, nn

ANCHORS = 64
LEADING = 4  # latent states that place a row on the rhythm
_LARGEST_SURPRISE = 3  # standard deviations of a cue
_PRIOR_PRECISION = 200  # of the pace: where the cues say little, it stays within about 7% of 1


class PaceReader(nn.Module):
    """At pace p, the channels' slopes are p times their usual ones at that state. Generalised least squares finds p.

    Its *cues* are the channels' levels, then their slopes. The levels do not change with p, but explain part of the
    slopes' scatter. The usual cues, and the filters that weigh them, are blended from those of nearby anchors.

    Attributes:
        filters: C⁻¹ s, for the cues' covariance C and their `sensitivity` s.
        calibration: the offset and the gain that turn a reading into the mean of ln p, and the sd of ln p.
    """

    anchors: Tensor
    bandwidth: Tensor
    usual: Tensor
    filters: Tensor
    calibration: Tensor

    def __init__(self, size: int, channels: int) -> None:
        super().__init__()
        shapes = {"anchors": [ANCHORS, min(size, LEADING)], "bandwidth": [1], "calibration": [3]}
        for name, shape in (shapes | {name: [ANCHORS, 2 * channels] for name in ("usual", "filters")}).items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def shares(self, states: Tensor, widening: float = 1) -> Tensor:
        """Each anchor's weight, (n, anchors)."""
        distances = torch.cdist(states[:, :LEADING], self.anchors) / (widening * self.bandwidth)
        return (-(distances**2) / 2).softmax(-1)

    def surprises(self, states: Tensor, cues: Tensor) -> Tensor:
        return (cues - self.shares(states) @ self.usual).clamp(-_LARGEST_SURPRISE, _LARGEST_SURPRISE)

    def sensitivity(self, states: Tensor) -> Tensor:
        """The cues' derivative by p."""
        levels, slopes = (self.shares(states) @ self.usual).chunk(2, dim=-1)
        return torch.cat([0 * levels, slopes], dim=-1)

    def reading(self, states: Tensor, cues: Tensor) -> Tensor:
        """About p − 1, for each row."""
        filters = self.shares(states) @ self.filters
        precision = (filters * self.sensitivity(states)).sum(-1).clamp(0) + _PRIOR_PRECISION
        return (filters * self.surprises(states, cues)).sum(-1) / precision

    def draw(self, states: Tensor, cues: Tensor, normal: Tensor) -> Tensor:
        offset, gain, sd = self.calibration
        return (offset + gain * self.reading(states, cues) + sd * normal).exp()


def at_pace(forcing: Tensor, pace: Tensor) -> Tensor:
    """Inputs and times (draws, n, times, inputs + 1), with each path's time sped up by its `pace` (draws, n)."""
    t = forcing[..., -1:]
    return torch.cat([forcing[..., :-1], t[:, :, :1] + pace[..., None, None] * (t - t[:, :, :1])], dim=-1)
