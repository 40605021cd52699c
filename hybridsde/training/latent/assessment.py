"""How a latent model is scored: by forecasts of the channels, each from a filtered history of some length."""

# It is given only the LatentSDE that it was made for.
# mypy: disable-error-code="override"

from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from hybridsde.model.codec import LatentSDE
from hybridsde.model.latent_network import LatentNetwork
from hybridsde.solvers.torch.latent_filter import filtered, paths_of, with_usual_pace
from hybridsde.training.assessment import Assessor
from hybridsde.training.latent.start import STATE_NOISE
from hybridsde.training.windows import Batch, evenly

_SAMPLE, _VALIDATED, _LONGEST_HISTORY = 1000, 48, 24  # rows, windows and steps
_ANCHORING = 0.05  # for each channel: so a first state weighs as much as a tenth of the channels


class LatentAssessor(Assessor):
    """A step of a window is `stride` rows. The `starts` of a batch are the numbers of the rows to forecast from.

    Unless `is_sampled`, the channels are scored under the mean and the variance of a window's paths.
    """

    draws, pools_draws, is_sampled, frames = 12, True, False, 3

    def cut(self, first: Tensor, length: int) -> Batch:
        return self.windows.cut(first, length, self.stride)._replace(starts=first[..., None])

    def paths(self, sde: Any, field: Any, batch: Batch, solver: Any, generator: Generator, reach: int = -1) -> Tensor:
        """Filter the `reach` rows before each window, as far as its stretch has them, and draw paths from there.

        By default, as in training, the history is one row, or `frames` rows, or longer.
        """
        windows, codec, noisy = self.windows, sde.codec, generator if reach < 0 else None
        if reach < 0:
            steps = int(torch.randint(min(batch.targets.shape[2], _LONGEST_HISTORY), (), generator=generator)) + 1
            reach = [0, self.frames - 1, *[steps * self.stride] * 2][torch.randint(4, (), generator=generator)]
        origins = batch.starts[0, :, 0].to(windows.remaining.device)
        ends = windows.remaining + torch.arange(len(windows.remaining)).to(origins)
        first = torch.searchsorted(ends, ends[origins]).maximum(origins - reach)
        back = self.stride * torch.arange(-(-reach // self.stride), -1, -1).to(origins)
        rows = (origins[:, None] - back).maximum(first[:, None])
        scaled = windows.targets[rows].where(rows.diff(prepend=rows[:, :1] - 1)[..., None] > 0, np.nan)
        belief = with_usual_pace(filtered(sde, self.integrator, scaled, windows.forcing[rows], noisy)[-1][1], codec)
        # Draws of zero mean and unit variance leave less noise in the score of their moments.
        normal = torch.randn(len(origins), len(batch.starts), belief.mean.shape[1], generator=generator).to(scaled)
        starts = belief.at((normal - normal.mean(1, keepdim=True)) / normal.std(1, keepdim=True)).transpose(0, 1)
        return paths_of(solver, field, codec.size, starts, batch.forcing, sde.diffusion(), generator)

    def scores(self, sde: LatentSDE, paths: Tensor, batch: Batch) -> Tensor:
        errors, (first, signals) = sde.codec.errors, sde.codec.decode(paths).tensor_split([1], dim=2)
        if self.is_sampled:
            return errors.log_density(batch.targets, signals).sum((2, 3))
        spread, mean = torch.var_mean(signals, 0, keepdim=True)
        # The errors learn from the filtered row, as in the EM algorithm.
        own = errors.log_density(self.windows.targets[batch.starts[:1]], first.detach()).sum((2, 3)).mean(0)
        found = errors.log_density(batch.targets[:1], mean, spread).sum((2, 3)) + own - own.detach()
        return found - _ANCHORING * mean.shape[-1] * self._straying(paths, batch)

    def _straying(self, paths: Tensor, batch: Batch) -> Tensor:
        """Sum the squared distances of each window's mean path from the first states, in its standard deviations.

        The channels alone leave the coordinates free. On runs shorter than a cycle, those would then unwind it into a
        spiral, which fits as well and forecasts nothing beyond the length of a run.
        """
        first, (spread, mean) = batch.starts[0], torch.var_mean(paths, 0)
        steps, remaining = self.stride * torch.arange(paths.shape[2]).to(first), self.windows.remaining[first]
        squares = (mean - self.windows.states[first + steps.minimum(remaining)]).square()
        return ((squares / (spread.detach() + STATE_NOISE**2)).sum(-1) * (steps <= remaining))[:, 1:].sum(-1)

    @torch.no_grad()
    def refit_noise(self, averaged: LatentSDE, sde: LatentSDE) -> None:
        """Give the built-in residual the covariance that the training rows leave it under the present noise."""
        if isinstance(averaged.network, LatentNetwork) and averaged.noise.any():
            points, noise = self.windows.points(evenly(self.windows.trainable, _SAMPLE)), averaged.diffusion()
            sizes = noise.norm(dim=1)[None] if isinstance(noise, Tensor) else noise(points[None])[0]
            time = self.windows.dt * len(self.windows.trainable) / len(points)
            root = averaged.network.regression(points, time / sizes.fmax(sizes.mean(0) / 10) ** 2)[1]
            averaged.network.root.copy_(sde.network.root.copy_(root))

    def validated_rows(self) -> Tensor:
        return evenly(self.windows.held_out, _VALIDATED).expand(self.draws, -1)

    @torch.no_grad()
    def validation(self, sde: LatentSDE, batch: Batch) -> tuple[float, float]:
        """Score mean forecasts from a short and a long history, as if each channel had the variance that suits it best.

        Held-out runs often differ in ways that no training run shows. Under the model's own variances, they would
        favour the vague start over any better forecast. The draws are the same each time.
        """
        generator, length, errors = Generator().manual_seed(0), batch.targets.shape[2], []
        field = sde.field(sde.values().expand(self.draws, -1), sde.draw_weights(self.draws, generator))
        for reach in (self.frames - 1, min(length, _LONGEST_HISTORY) * self.stride):
            paths = self.paths(sde, field, batch, self.integrator, generator, reach)[:, :, 1:]
            errors.append(sde.codec.decode(paths.nan_to_num(np.inf)).mean(0) - batch.targets[0])
        squares = torch.cat(errors).square().nanmean((0, 1))
        # A row stands in many windows, and its channels repeat a few states: count the evidence once.
        count = len(self.windows.held_out) / self.stride * min(sde.codec.size, len(squares)) / ((length + 1) / 2)
        return float(count * squares[squares > 0].log().mean() / 2), float(squares.nanmean())
