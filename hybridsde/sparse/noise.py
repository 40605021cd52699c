"""Constant noise: G from the residuals' covariance, and its standard errors."""

import numpy as np

from hybridsde.arrays import Array


def amplitude(covariance: Array, kind: str) -> Array:
    """The lower triangular G of this kind for which G Gᵀ best matches `covariance`."""
    variances = covariance.diagonal()
    if kind == "full":
        # States that share one source of noise make the covariance singular.
        return np.linalg.cholesky(covariance + 1e-12 * np.diag(variances))
    return np.diag(np.sqrt(np.full_like(variances, variances.mean()) if kind == "scalar" else variances))


def gaussian_deviance(covariance: Array, kind: str, count: int) -> float:
    """−2 ln L of `count` residuals with this covariance, at the G that fits them best."""
    log_determinant = 2 * np.log(amplitude(covariance, kind).diagonal()).sum()
    return float(count * (log_determinant + len(covariance) * np.log(2 * np.pi * np.e)))


def amplitude_errors(noise: Array, kind: str, count: int) -> Array:
    """The standard error of each entry of G, by the Bartlett decomposition of a Wishart matrix."""
    squares = noise**2
    to_the_right = np.cumsum(squares[:, ::-1], axis=1)[:, ::-1] - squares
    return np.sqrt((squares / 2 + to_the_right) / (count * (len(noise) if kind == "scalar" else 1)))
