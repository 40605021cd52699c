"""The pace of a run: the factor by which its clock is faster than the latent SDE's."""

import torch
from torch import Tensor, nn

from hybridsde.model.phase import PhaseFinder

ANCHORS = 64
LEADING = 4  # latent states that place a row on the rhythm
LARGEST_SURPRISE = 3  # standard deviations of a cue
_PRIOR_PRECISION = 200  # of the pace: where the cues say little, it stays within about 7% of 1


class PaceReader(nn.Module):
    """Reads a run's pace p from a few rows, by generalised least squares.

    Its *cues* are the channels' levels, then their slopes. At pace p the slopes are p times the usual ones at that
    state, and all cues may shift as the runs have shown. The usual cues, and the filters that weigh them, are
    blended from those of nearby anchors. Rows and anchors are *placed* by their leading states; or, if the reader has
    a `phase`, by the point of the unit circle at that phase.

    Attributes:
        shifts: what the cues' derivative by p has beyond the scaling of the slopes.
        filters: C⁻¹ s, for the cues' covariance C and their `sensitivity` s.
        calibration: a row for each of two groups of runs that are equally likely. It holds the offset and the gain
            that turn a reading into the mean of ln p, the sd of ln p, and the mean and the sd of the group's readings.
    """

    anchors: Tensor
    bandwidth: Tensor
    usual: Tensor
    shifts: Tensor
    filters: Tensor
    calibration: Tensor

    def __init__(self, size: int, channels: int, phased: bool = False) -> None:
        super().__init__()
        self.phase = PhaseFinder(2 * channels) if phased else None
        shapes = {"anchors": [ANCHORS, 2 if phased else min(size, LEADING)], "bandwidth": [1], "calibration": [2, 5]}
        shapes |= {name: [ANCHORS, 2 * channels] for name in ("usual", "shifts", "filters")}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def places(self, states: Tensor, cues: Tensor) -> Tensor:
        """Place each row among the anchors."""
        return states[:, :LEADING] if self.phase is None else on_circle(self.phase(cues))

    def shares(self, places: Tensor, widening: float = 1) -> Tensor:
        """Weigh the anchors for each place, as (n, anchors)."""
        distances = torch.cdist(places, self.anchors) / (widening * self.bandwidth)
        return (-(distances**2) / 2).softmax(-1)

    def surprises(self, shares: Tensor, cues: Tensor) -> Tensor:
        """Subtract the usual cues, and clip what is left."""
        return (cues - shares @ self.usual).clamp(-LARGEST_SURPRISE, LARGEST_SURPRISE)

    def sensitivity(self, shares: Tensor) -> Tensor:
        """Differentiate the cues by p."""
        levels, slopes = (shares @ self.usual).chunk(2, dim=-1)
        return torch.cat([0 * levels, slopes], dim=-1) + shares @ self.shifts

    def reading(self, states: Tensor, cues: Tensor) -> Tensor:
        """Estimate about p − 1 for each row, before calibration."""
        shares = self.shares(self.places(states, cues))
        filters = shares @ self.filters
        precision = (filters * self.sensitivity(shares)).sum(-1).clamp(0) + _PRIOR_PRECISION
        return (filters * self.surprises(shares, cues)).sum(-1) / precision

    def draw(self, states: Tensor, cues: Tensor, normal: Tensor) -> Tensor:
        """Turn standard normals (draws, n) into paces from the posterior of each of n rows. Strata stay strata."""
        reading, (offset, gain, sd, centre, spread) = self.reading(states, cues), self.calibration.T[..., None]
        first = (-(((reading - centre) / spread) ** 2) / 2 - spread.log()).softmax(0)[0]
        first = torch.ones_like(first) if torch.equal(*self.calibration) else first
        level = torch.special.ndtr(normal)
        in_first = level < first
        within = torch.where(in_first, level / first, (level - first) / (1 - first)).clamp(1e-12, 1 - 1e-12)
        log_paces = (offset + gain * reading)[:, None] + sd[:, None] * torch.special.ndtri(within)
        return torch.where(in_first, log_paces[0], log_paces[1]).exp()

    @property
    def uncertainty(self) -> float:
        """The RMS over the groups of the sd of ln p."""
        return float(self.calibration[:, 2].square().mean().sqrt())


def on_circle(phases: Tensor) -> Tensor:
    """Convert angles to points of the unit circle, (n, 2)."""
    return torch.stack([phases.cos(), phases.sin()], dim=-1)


def at_pace(forcing: Tensor, pace: Tensor) -> Tensor:
    """Speed up each path's time by its `pace` (draws, n), in inputs and times (draws, n, times, inputs + 1)."""
    t = forcing[..., -1:]
    return torch.cat([forcing[..., :-1], t[:, :, :1] + pace[..., None, None] * (t - t[:, :, :1])], dim=-1)
