"""The maps between the many channels of a wide series and its small latent state, and the SDE that carries them."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from hybridsde.errors import ConfigError
from hybridsde.model.channel_errors import ChannelErrors
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.sde import HybridSDE
from hybridsde.model.vector_field import Diffusion, VaryingNoise

PACE_UNIT, _FIRST_PACE_SD = 0.1, 0.3  # of the logarithm of a pace; and in that unit
_WIDTH, _PRIOR_SD = 64, 0.3  # of a layer, and of a weight
_FARTHEST = 8  # standard deviations: one glitch in the data, or one path that strays, must not decide a forecast
_CUE_NOISE = 0.1  # on what the encoder reads in training


class Perceptron(nn.Module):
    """The built-in encoder and decoder: a linear map beside two hidden layers, both starting at zero."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.hidden = nn.Sequential(nn.Linear(inputs, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH), nn.SiLU())
            self.last = nn.Linear(inputs + _WIDTH, outputs)
        nn.init.zeros_(self.last.weight)

    def forward(self, rows: Tensor) -> Tensor:
        return self.last(torch.cat([rows, self.hidden(rows)], dim=-1))


class Codec(nn.Module):
    """The encoder, from whose estimate of a run's first state the filter starts, and the decoder with its errors.

    If the model is `paced`, the state that the filter estimates ends in the logarithm of the run's pace.

    Args:
        error: each channel's family.
        given: the user's own `encoder` and `decoder`.

    Attributes:
        networks: the encoder, which reads one row, and the decoder.
        prior_mean: of their `weights`. After a transfer, it is the source's.
        centre, spread: of the channels. A constant one has no spread.
        log_trust: of a factor on the information that the filter takes from each channel. Channels repeat each other's
            errors, which must not count as evidence twice.
        log_memory: of the time for which each channel's error persists, so that closer rows add less, and
            a forecast starts from the last row's error.
        widening: the factor by which each channel's error has more variance in a new run than in the training runs.
        log_pace_sd, least_pace_sd: the two parts of the scale of the runs' log paces, in `PACE_UNIT`. The first is
            trained. The second is what so few runs cannot rule out.
    """

    centre: Tensor
    spread: Tensor
    least_pace_sd: Tensor
    prior_mean: Tensor

    def __init__(self, error: dict[str, str], size: int, paced: bool, given: dict[str, Any]) -> None:
        super().__init__()
        self.error, self.size, self.paced, self.given = error, size, paced, [*given]
        count, self.errors = len(error), ChannelErrors([*error.values()])
        sizes = {"encoder": (count, size), "decoder": (size, count)}
        self.networks = nn.ModuleDict({role: _network(given, role, *sizes[role]) for role in sizes})
        self.trained = [name for name, each in self.named_parameters() if each.requires_grad and "networks." in name]
        self.log_start_sd = nn.Parameter(torch.zeros(size, dtype=torch.float64))
        self.log_trust, self.log_memory = (nn.Parameter(torch.zeros(count, dtype=torch.float64)) for _ in range(2))
        self.log_pace_sd = nn.Parameter(torch.tensor(_FIRST_PACE_SD, dtype=torch.float64).log())
        for name, length in {"centre": count, "spread": count, "widening": count, "least_pace_sd": 1}.items():
            self.register_buffer(name, torch.ones(length, dtype=torch.float64))
        self.register_buffer("prior_mean", nn.utils.parameters_to_vector(self.weights()).detach())

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode: a filter needs functions, so dropout is off and batch statistics are fixed."""
        return super().train(False)

    def weights(self) -> list[nn.Parameter]:
        """List the networks' parameters that the user has not frozen. Unlike the rest, they are not scaled."""
        return [*map(self.get_parameter, self.trained)]

    def log_prior(self) -> Tensor:
        """Compute the log prior density of the `weights`, up to a constant."""
        return -(nn.utils.parameters_to_vector(self.weights()) - self.prior_mean).square().sum() / (2 * _PRIOR_SD**2)

    def encode(self, rows: Tensor, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Estimate the mean and the variance (n, size) of the state from single rows. Missing values widen it.

        Training gives a `generator`, and the rows then get noise.
        """
        cues = ((rows - self.centre) / self.spread).where(self.spread > 0, 0).nan_to_num().clamp(-_FARTHEST, _FARTHEST)
        if generator is not None:
            cues = cues + _CUE_NOISE * torch.randn(cues.shape, generator=generator).to(cues)
        return self.run("encoder", cues), (2 * self.log_start_sd).exp() + rows.isnan().double().mean(-1, keepdim=True)

    def decode(self, states: Tensor) -> Tensor:
        """Decode states (..., size) into the signals (..., channels). For a count the network gives a logarithm."""
        found = self.run("decoder", states.clamp(-_FARTHEST, _FARTHEST))
        signals = torch.addcmul(self.centre, self.spread, found)
        if not (is_count := self.errors.marks("poisson", "negative_binomial")).any():
            return signals
        return (self.centre.clamp(1e-9) * found.clamp(max=_FARTHEST).exp()).where(is_count, signals)

    def run(self, name: str, rows: Tensor) -> Tensor:
        """Apply one of the `networks` along the last axis, in its own precision."""
        found = self.networks[name](rows.reshape(-1, rows.shape[-1]).to(self.prior_mean))
        return found.to(rows).reshape(*rows.shape[:-1], -1)


def _network(given: dict[str, Any], role: str, inputs: int, outputs: int) -> Any:
    """Copy the user's module for `role`, or make the built-in one, and check its sizes."""
    wanted = f"latent.{role} must be a torch module from (n, {inputs}) to (n, {outputs})"
    try:
        module = copy.deepcopy(given.get(role, Perceptron(inputs, outputs))).float().cpu().eval()
        shape = tuple(module(torch.zeros(3, inputs)).shape)
    except (RuntimeError, TypeError, IndexError, ValueError, AttributeError) as error:
        raise ConfigError(f"{wanted}, but it failed: {error}") from error
    if shape != (3, outputs):
        raise ConfigError(f"{wanted}, but for n = 3 it gives {shape}. Change it, or latent.size.")
    return module


class LatentSDE(HybridSDE):
    """The SDE of the latent state. It carries its `codec`, so that as another fit's physics it brings its coordinates.

    No state is measured, so G is trained with the rest: exp(`log_gain`) multiplies its rows, or a law's values.
    """

    def __init__(self, model: StateSpaceModel) -> None:
        super().__init__(model)
        self.codec = copy.deepcopy(model.observation.encoder)
        rows = 1 if model.noise.structure == "scalar" else len(self.noise)
        self.log_gain = nn.Parameter(self.noise.new_zeros(len(self.law_values) or rows))

    def diffusion(self) -> Tensor | VaryingNoise:
        if self.law is not None:
            return Diffusion(self.law, (self.law_values * self.log_gain.exp())[None])
        return self.log_gain.exp()[:, None] * self.noise if self.noise_module is None else self.noise_module

    def log_prior(self) -> Tensor:
        return super().log_prior() + self.codec.log_prior()

    def written(self) -> None:
        """Return None: a latent drift cannot be exported without its encoder."""


def sde_of(model: StateSpaceModel) -> HybridSDE:
    """Build a new torch module for `model`."""
    return HybridSDE(model) if model.observation.encoder is None else LatentSDE(model)
