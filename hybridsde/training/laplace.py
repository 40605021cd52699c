"""Error bars for a user's network that was trained from its own first weights.

Training holds its independent weights narrow, since otherwise their draws drown its signal. So their spread says
little. Laplace's approximation at the trained means does better: along an eigenvector of the Gauss–Newton matrix JᵀJ,
of eigenvalue λ in units of the prior, the posterior's variance is 1 / (1 + λ). A network keeps only the directions that
the data informs. Along the others its drift on the data does not change to first order, and a draw would show only
the curvature in its weights. A formula has few parameters, each with a meaning, and keeps them all.
"""

import torch
from torch import Tensor

from hybridsde.errors import warn
from hybridsde.model.scaled_module import ModuleResidual

_PROBES = 128  # at first. They are doubled until they are twice the directions.
_MOST_NUMBERS = 2**26  # in the sketch, beyond which it is not doubled
_LEAST_INFORMATION = 0.1  # of the prior's
_BLOCK = 2048  # steps at a time


@torch.no_grad()
def posterior_directions(residual: ModuleResidual, points: Tensor, weights: Tensor) -> Tensor:
    """Return rows (k, size of `residual.mean`) whose sum, each times a standard normal, is a draw of the means' error.

    Args:
        points, weights: (n, variables) and (n, d), where the data shows the drift, and 1/sd of what it shows.
    """
    rough = _rough_directions(residual, points, weights).double()
    # The sketch finds the directions, but their lengths only roughly. Differences along them give those exactly.
    precision = rough @ rough.T
    for own_points, own_weights in zip(points.split(_BLOCK), weights.split(_BLOCK), strict=True):
        slopes = rough.new_empty(len(rough), own_weights.numel())
        for slope, direction in zip(slopes, rough, strict=True):
            ahead, behind = (residual.drift_if_moved(step, own_points) for step in (direction, -direction))
            slope.copy_(((ahead - behind) / 2 * own_weights).flatten().nan_to_num(0, 0, 0))
        precision += slopes @ slopes.T
    return torch.linalg.solve_triangular(torch.linalg.cholesky(precision), rough, upper=False).to(residual.mean)


def _rough_directions(residual: ModuleResidual, points: Tensor, weights: Tensor) -> Tensor:
    """Find the posterior's directions from a random sketch of the Jacobian J.

    The sketch is S = ΩJ/√probes for a standard normal Ω, since SᵀS estimates JᵀJ and needs only backward passes.
    """
    generator = torch.Generator().manual_seed(0)
    sketch = _probed(residual, points, weights, _PROBES, generator)
    while True:
        _, roots, axes = torch.linalg.svd(sketch / len(sketch) ** 0.5, full_matrices=False)
        is_kept = (roots**2 > _LEAST_INFORMATION) | residual.is_formula
        if 2 * is_kept.sum() <= len(sketch) or sketch.numel() > _MOST_NUMBERS:
            break
        sketch = torch.cat([sketch, _probed(residual, points, weights, len(sketch), generator)])
    if is_kept.sum() == len(sketch):
        warn(
            "The network is too large for all its uncertainty to be kept, so drift_sd is too small. Use a smaller one."
        )
    return (axes / (1 + roots[:, None] ** 2).sqrt())[is_kept]


@torch.enable_grad()
def _probed(
    residual: ModuleResidual, points: Tensor, weights: Tensor, count: int, generator: torch.Generator
) -> Tensor:
    """Return `count` rows of ΩJ."""
    rows = residual.mean.new_zeros(count, len(residual.mean))
    for own_points, own_weights in zip(points.split(_BLOCK), weights.split(_BLOCK), strict=True):
        scores = residual.drift_if_moved(torch.zeros(()), own_points) * own_weights
        for row in rows:
            probe = torch.randn(scores.shape, generator=generator, dtype=scores.dtype)
            row += torch.autograd.grad(scores, residual.mean, probe, retain_graph=True)[0]
    return rows.nan_to_num(0, 0, 0)
