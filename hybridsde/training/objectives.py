"""The objectives of Haußmann et al. (2021), and their ingredients.

    empirical_bayes:  (1/N) Σ_n ln( (1/S) Σ_s Π_k p(y_k | h_k) )
    pac_bayes:        (1/(S N)) Σ_n Σ_s Σ_k ln p(y_k | h_k)  −  sqrt( (KL + ln(4 √N / δ)) / (2 N) )

Tensors lead with S draws and n windows.
"""

import math

import torch
from torch import Tensor

from hybridsde.model.vector_field import Part
from hybridsde.training.options import DELTA

_LOG_TWO_PI = math.log(2 * math.pi)


def log_likelihood(paths: Tensor, targets: Tensor, covariance: Tensor) -> Tensor:
    """Compute Σ_k ln N(y_k; h_k, covariance) over the measured values, as (draws, n).

    `covariance` holds variances that broadcast against `paths`, or whole matrices, with one more axis.
    """
    seen = ~targets.isnan()
    errors = (targets.nan_to_num() - paths).where(seen, 0)
    if covariance.ndim <= paths.ndim:
        return -(errors**2 / covariance + seen * (covariance.log() + _LOG_TWO_PI)).sum((-2, -1)) / 2
    # Giving a missing value a row and a column of the identity leaves the marginal density of the rest.
    identity = torch.eye(paths.shape[-1], dtype=paths.dtype, device=paths.device)
    root = torch.linalg.cholesky(covariance.where(seen[..., None] & seen[..., None, :], identity))
    whitened = torch.linalg.solve_triangular(root, errors[..., None], upper=False)[..., 0]
    return -(whitened**2 + 2 * root.diagonal(dim1=-2, dim2=-1).log() + seen * _LOG_TWO_PI).sum((-2, -1)) / 2


def empirical_bayes(log_likelihoods: Tensor) -> Tensor:
    """Average over windows the log of the mean likelihood over draws, from logs (draws, n)."""
    return (log_likelihoods.logsumexp(0) - math.log(len(log_likelihoods))).mean()


def pac_penalty(kl: Tensor, windows: int, delta: float = DELTA) -> Tensor:
    """Compute the PAC-Bayes term, for a bound that fails with probability `delta`."""
    return ((kl + math.log(4 * math.sqrt(windows) / delta)) / (2 * windows)).sqrt()


def path_kl(added: Part, paths: Tensor, forcing: Tensor, noise: Tensor) -> Tensor:
    """Compute ½ E ∫ aᵀ (G Gᵀ)⁻¹ a dt for a window, by the trapezoid rule along `paths`.

    `added` gives a, the drift beyond the prior's. States without noise have no a, and are left out.
    """
    points = torch.cat([paths, forcing], dim=-1)
    noisy = noise.diagonal() > 0
    excess = added(points.flatten(1, 2))[..., noisy]
    whitened = torch.linalg.solve_triangular(noise[noisy][:, noisy].T, excess, upper=True, left=False)
    return torch.trapezoid((whitened**2).sum(-1).view(paths.shape[:3]), forcing[..., -1]).mean() / 2
