"""The particle likelihood in torch, on windows of the data."""

import numpy as np
import torch
from torch import Tensor

from hybridsde.arrays import Array
from hybridsde.model.bounds import FREE, bounds_of
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.sde import HybridSDE
from hybridsde.solvers.torch.filter import Rows, State, filter_steps
from hybridsde.solvers.torch.filter_model import FilterModel
from hybridsde.training.filter_assessment import FilterAssessor
from hybridsde.training.resampling import resampled

_JITTER = 1e-8  # of a variance, so that a singular covariance has a root


class ParticleAssessor(FilterAssessor):
    """Scores a window by particles, each of which takes the Kalman filter's step from one row to the next.

    The states are drawn at the rows alone. That biases the values, by up to a standard error where rows are coarse, so
    the compiled particle filter fits them again. Draws between the rows would need far more particles than a window can
    afford: with 16, they bias the noise by more than that.
    """

    particles = 16

    def filtered(
        self, parts: FilterModel, state: State, rows: Rows, places: Array, generator: torch.Generator | None
    ) -> tuple[Tensor, list[Tensor]]:
        """See `FilterAssessor.filtered`."""
        count, generator, shape = self.particles, generator or torch.Generator().manual_seed(0), state.mean.shape[:2]
        state = State(*(each.expand(*shape, *each.shape[2:]).repeat_interleave(count, 1) for each in state))
        tables = [each if each is None else each.repeat_interleave(count, 1) for each in rows]
        places = places.repeat(count, 1)
        is_bounded = bounds_of(self.start, self.inputs.forcing, self.inputs.guesses) != FREE
        lowest = state.mean.new_tensor(np.where(np.pad(is_bounded, (0, parts.size - parts.states)), 0, -np.inf))
        total, carried, means = state.mean.new_zeros(shape), state.mean.new_zeros(()), []
        for k in range(rows.measured.shape[2]):
            row = Rows(*(each if each is None else each[:, :, k : k + 1] for each in tables))  # type: ignore[arg-type]
            (step,) = filter_steps(parts, _drawn(state, lowest, generator), row)
            innovations = step.innovations[:, :, None].unbind(3)
            densities = self.log_densities(row.measured, places[..., k + 1 : k + 2], *innovations)
            found = resampled(carried + densities.sum((2, 3)), count, generator)
            state = State(*(found.take(each.expand_as(like)) for each, like in zip(step.filtered, state, strict=True)))
            total, carried = total + found.log_mean, found.log_weights
            means.append(state.mean.unflatten(1, (-1, count)).mean(2))
        return total, means

    def finished(self, sde: HybridSDE) -> StateSpaceModel:
        """Take the snapshot. The values that no window trains stay those that the particles found."""
        return self.snapshot(sde)


def _drawn(state: State, lowest: Tensor, generator: torch.Generator) -> State:
    """Turn each Gaussian into a point, no lower than `lowest`."""
    variances = state.covariance.diagonal(dim1=-2, dim2=-1).detach().abs()
    jitter = _JITTER * variances + (_JITTER * state.mean.detach()) ** 2 + 1e-100
    root = torch.linalg.cholesky_ex(state.covariance + jitter.diag_embed()).L
    normal = torch.randn(*state.mean.shape, 1, generator=generator).to(root)
    return State(torch.maximum(state.mean + (root @ normal)[..., 0], lowest), 0 * state.covariance, state.process)
