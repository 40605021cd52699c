"""The maps between the many channels of a wide series and its small latent state."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hybridsde.model.model import StateSpaceModel
from hybridsde.model.network import Network
from hybridsde.model.pace import PaceReader
from hybridsde.model.sde import HybridSDE

_WIDTH = 64
_START_SD = 0.1  # of a latent state, whose spread over the data is near 1
_STEEPEST = 4  # standard deviations of a slope: a glitch must not throw the state
_LEAST_SD = 1e-3  # of a channel's spread, or of 1 if it is constant


class Codec(nn.Module):
    """An encoder to a normal distribution of the state, and a decoder to normal distributions of the channels.

    Each is a fixed linear map plus a network that starts at zero. The encoder reads *summaries*: the level of each
    channel over the last `frames` rows, then the slope of each.

    Attributes:
        centre, spread: of the summaries.
        log_sd: of each channel's measurement error, in units of its spread.
    """

    centre: Tensor
    spread: Tensor
    projection: Tensor
    readout: Tensor

    def __init__(
        self, channels: Sequence[str], size: int, frames: int, paced: bool, seed: int = 0, phased: bool = False
    ) -> None:
        super().__init__()
        self.channels, self.size, self.frames, count = tuple(channels), size, frames, len(channels)
        self.encoder = Network([2 * count, _WIDTH, 2 * size], fades=True, seed=seed + 1)
        self.decoder = Network([size, _WIDTH, count], fades=True, seed=seed + 2)
        for network in (self.encoder, self.decoder):
            network.log_sd.requires_grad_(False)  # only the drift's weights are drawn
        self.encoder.output_scale[:size] = _START_SD
        self.log_sd = nn.Parameter(torch.zeros(count, dtype=torch.float64))
        self.pace = PaceReader(size, count, phased) if paced else None
        shapes = {
            "centre": [2 * count],
            "spread": [2 * count],
            "projection": [2 * count, size],
            "readout": [size, count],
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def arguments(self) -> dict[str, Any]:
        shape = {"channels": self.channels, "size": self.size, "frames": self.frames}
        return shape | {"paced": self.pace is not None, "phased": bool(self.pace and self.pace.phase)}

    @property
    def measurement_sd(self) -> Tensor:
        return (self.log_sd.exp() + _LEAST_SD) * self.spread[: len(self.channels)]

    def scaled(self, summaries: Tensor) -> Tensor:
        levels, slopes = ((summaries - self.centre) / self.spread).chunk(2, dim=-1)
        return torch.cat([levels, slopes.clamp(-_STEEPEST, _STEEPEST)], dim=-1)

    def encode(self, summaries: Tensor) -> tuple[Tensor, Tensor]:
        """Encode summaries into the mean and the standard deviation of the state, each (..., size)."""
        scaled = self.scaled(summaries)
        correction, log_sd = _at_mean_weights(self.encoder, scaled).chunk(2, dim=-1)
        return scaled @ self.projection + correction, (log_sd + math.log(_START_SD)).clamp(max=0).exp()

    def decode(self, states: Tensor) -> Tensor:
        """Decode states into the mean of the channels, (..., channels), in their units."""
        count = len(self.channels)
        scaled = states @ self.readout + _at_mean_weights(self.decoder, states)
        return torch.addcmul(self.centre[:count], self.spread[:count], scaled)

    def pace_cues(self, summaries: Tensor) -> tuple[Tensor, Tensor]:
        """Compute what a `PaceReader` reads: the state's linear part, which training leaves as it is, and the cues."""
        return self.scaled(summaries) @ self.projection, summaries / self.spread


class LatentSDE(HybridSDE):
    """The SDE of the latent state. It carries its `codec`, so that as another fit's physics it brings its coordinates.

    No state is measured, so G is trained with the rest: as the factors exp(`log_gain`) on its rows.
    """

    def __init__(self, model: StateSpaceModel) -> None:
        super().__init__(model)
        self.codec = codec = copy.deepcopy(model.observation.encoder)
        self.log_gain = nn.Parameter(self.noise.new_zeros(1 if model.noise.structure == "scalar" else codec.size, 1))

    def diffusion(self) -> Tensor:
        return self.log_gain.exp() * self.noise

    def profile(self, points: Tensor) -> Tensor:
        return self.log_gain.exp()[:, 0]

    def written(self) -> None:
        """Return None: a latent drift cannot be exported without its encoder."""


def sde_of(model: StateSpaceModel) -> HybridSDE:
    """Build a new torch module for `model`."""
    return HybridSDE(model) if model.observation.encoder is None else LatentSDE(model)


def _at_mean_weights(network: Network, rows: Tensor) -> Tensor:
    return network.function(network.weights())(rows.reshape(1, -1, rows.shape[-1])).view(*rows.shape[:-1], -1)
