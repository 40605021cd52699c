"""Resampling that lets gradients through, by the stopped gradients of Ścibior and Wood (2021)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Resampled(NamedTuple):
    """Particles lie along the second axis, those of one window side by side.

    Attributes:
        log_mean: (draws, n), of each window's weights.
        parents: (draws, n · particles), the places of the chosen particles.
        log_weights: zeros, which carry the gradient of each particle's chance of being chosen.
    """

    log_mean: Tensor
    parents: Tensor
    log_weights: Tensor

    def take(self, each: Tensor) -> Tensor:
        """Pick the chosen particles of `each` (draws, n · particles, ...)."""
        return each.take_along_dim(self.parents.view(*self.parents.shape, *[1] * (each.ndim - 2)), dim=1)


def resampled(log_weights: Tensor, particles: int, generator: torch.Generator) -> Resampled:
    """Resample each window's `particles` systematically, by their `log_weights` (draws, n · particles)."""
    by_window = log_weights.unflatten(1, (-1, particles))
    shares, (draws, n, _) = by_window.log_softmax(-1), by_window.shape
    marks = (torch.rand(draws, n, 1, generator=generator) + torch.arange(particles)).to(shares) / particles
    chosen = torch.searchsorted(shares.detach().exp().cumsum(-1), marks).clamp(max=particles - 1)
    parents, own = chosen + particles * torch.arange(n).to(chosen)[:, None], shares.gather(-1, chosen)
    return Resampled(by_window.logsumexp(-1) - math.log(particles), parents.flatten(1), (own - own.detach()).flatten(1))
