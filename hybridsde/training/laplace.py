"""Error bars for a user's network that was trained from its own first weights.

Training holds its independent weights narrow, since otherwise their draws drown its signal. So their spread says
little. Laplace's approximation at the trained means does better: along an eigenvector of the Gauss–Newton matrix JᵀJ,
of eigenvalue λ in units of the prior, the posterior's variance is 1 / (1 + λ). Only the directions that the data
informs are kept. Along the others the drift does not change to first order, and a draw would show only its curvature.
"""

import torch
from torch import Tensor

from hybridsde.model.scaled_module import ModuleResidual

_PROBES = 128  # and so the most directions
_LEAST_INFORMATION = 0.1  # of the prior's
_BLOCK = 2048  # steps at a time


@torch.no_grad()
def posterior_directions(residual: ModuleResidual, points: Tensor, weights: Tensor) -> Tensor:
    """Return rows (k, size of `residual.mean`) whose sum, each times a standard normal, is a draw of the means' error.

    Args:
        points, weights: (n, variables) and (n, d), where the data shows the drift, and 1/sd of what it shows.
    """
    _, roots, axes = torch.linalg.svd(_sketch(residual, points, weights).nan_to_num(0, 0, 0), full_matrices=False)
    rough = (axes / (1 + roots[:, None] ** 2).sqrt())[roots**2 > _LEAST_INFORMATION].double()
    # The sketch finds the directions, but their lengths only roughly. Differences along them give those exactly.
    precision = rough @ rough.T
    for own_points, own_weights in zip(points.split(_BLOCK), weights.split(_BLOCK), strict=True):
        slopes = rough.new_empty(len(rough), own_weights.numel())
        for slope, direction in zip(slopes, rough, strict=True):
            ahead, behind = (residual.drift_if_moved(step, own_points) for step in (direction, -direction))
            slope.copy_(((ahead - behind) / 2 * own_weights).flatten().nan_to_num(0, 0, 0))
        precision += slopes @ slopes.T
    return torch.linalg.solve_triangular(torch.linalg.cholesky(precision), rough, upper=False).to(residual.mean)


@torch.enable_grad()
def _sketch(residual: ModuleResidual, points: Tensor, weights: Tensor) -> Tensor:
    """Return S = ΩJ/√probes for a standard normal Ω, so that SᵀS estimates JᵀJ. It needs only backward passes."""
    generator, sketch = torch.Generator().manual_seed(0), residual.mean.new_zeros(_PROBES, len(residual.mean))
    for own_points, own_weights in zip(points.split(_BLOCK), weights.split(_BLOCK), strict=True):
        scores = residual.drift_if_moved(torch.zeros(()), own_points) * own_weights
        for row in sketch:
            probe = torch.randn(scores.shape, generator=generator, dtype=scores.dtype)
            row += torch.autograd.grad(scores, residual.mean, probe, retain_graph=True)[0]
    return sketch / _PROBES**0.5
