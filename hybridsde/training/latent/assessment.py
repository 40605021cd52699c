"""How a latent model is rolled out and scored: from the encoder's draws, through the decoder."""

# It is given only the LatentSDE that it was made for.
# mypy: disable-error-code="override"

import torch
from torch import Tensor

from hybridsde.model.codec import LatentSDE
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.pace import at_pace
from hybridsde.model.vector_field import VectorField
from hybridsde.solvers.torch.rollout import Integrator
from hybridsde.training.assessment import Assessor
from hybridsde.training.latent.coordinates import reconstruction_error
from hybridsde.training.latent.start import Start
from hybridsde.training.objectives import log_likelihood
from hybridsde.training.windows import Batch, evenly

_REACH = 30  # standard deviations of a state
_VALIDATED = 64  # windows
_WORST_NATS = 50  # for each value of a diverged window


class LatentAssessor(Assessor):
    """A step of a window is `stride` rows, and its clock runs at the measured pace of its run."""

    draws = 12
    paces: Tensor

    def __init__(self, start: Start, model: StateSpaceModel, rollout: str, stride: int) -> None:
        super().__init__(start.windows, model)
        self.stride, self.pools_draws = stride, rollout == "marginal"
        self.register_buffer("paces", start.paces, persistent=False)

    def cut(self, first: Tensor, length: int) -> Batch:
        batch = self.windows.cut(first, length, self.stride)
        return batch._replace(forcing=at_pace(batch.forcing, self.paces[first]))

    def paths(
        self, sde: LatentSDE, field: VectorField, batch: Batch, integrator: Integrator, generator: torch.Generator
    ) -> Tensor:
        mean, sd = sde.codec.encode(batch.starts[:1] if self.pools_draws else batch.starts)
        normal = torch.randn(*batch.starts.shape[:2], mean.shape[-1], generator=generator).to(mean)
        return integrator.rollout(field, mean + sd * normal, batch.forcing, sde.diffusion(), generator)

    def diverged(self, paths: Tensor) -> Tensor:
        return ~(paths.abs() < _REACH).flatten(2).all(-1)

    def scores(self, sde: LatentSDE, paths: Tensor, batch: Batch) -> Tensor:
        channels, variance = sde.codec.decode(paths[:, :, 1:]), sde.codec.measurement_sd**2
        if self.pools_draws:
            return _marginal(channels, variance, batch.targets)
        return log_likelihood(channels, batch.targets, variance)

    def refit_noise(self, averaged: LatentSDE, sde: LatentSDE) -> None:
        """Set the measurement error to what encoding and decoding a row leaves.

        If trained, it would absorb part of G.
        """
        if self.pools_draws:
            log_sd = reconstruction_error(averaged.codec, self.windows).log()
            averaged.codec.log_sd.copy_(sde.codec.log_sd.copy_(log_sd))

    def validated_rows(self) -> Tensor:
        return evenly(self.windows.held_out, _VALIDATED).expand(self.draws, -1)

    @torch.no_grad()
    def validation(self, sde: LatentSDE, batch: Batch) -> tuple[float, float]:
        """Validate by the marginal likelihood, whatever the rollout in training. The draws are the same each time."""
        generator = torch.Generator().manual_seed(0)
        length = batch.targets.shape[2]
        field = sde.field(sde.values().expand(self.draws, -1), sde.draw_weights(self.draws, generator))
        paths = self.paths(sde, field, batch, self.integrator, generator)
        channels, lost = sde.codec.decode(paths[:, :, 1:]), self.diverged(paths).any(0)
        variance = sde.codec.measurement_sd**2
        worst = log_likelihood(batch.targets.nan_to_num(), batch.targets, variance)[:1]
        scores = _marginal(channels, variance, batch.targets).where(~lost, worst - _WORST_NATS * channels[0, 0].numel())
        # A row stands in many windows, and its channels repeat a few states: count the evidence once.
        windows = len(self.windows.held_out) / (length * self.stride)
        nats = -scores.mean() * windows * sde.codec.size / channels.shape[-1] / ((length + 1) / 2)
        return float(nats), float(((channels.mean(0) - batch.targets[0])[~lost] ** 2).nanmean())

    def points(self, sde: LatentSDE, rows: Tensor) -> tuple[Tensor, Tensor]:
        states = sde.codec.encode(self.windows.states[rows])[0].detach()
        return torch.cat([states, self.windows.forcing[rows]], dim=-1), states.std(0)


def _marginal(channels: Tensor, measurement_variance: Tensor, targets: Tensor) -> Tensor:
    """Compute ln p(targets), as (1, n), under normals with the mean and the variance of the draws."""
    mean = channels.mean(0, keepdim=True)
    spread = (channels - mean).square().sum(0, keepdim=True) / (len(channels) - 1)
    return log_likelihood(mean, targets[:1], spread * (1 + 1 / len(channels)) + measurement_variance)
