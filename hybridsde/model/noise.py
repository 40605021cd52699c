"""The noise of a model: in the process, and in its measurement."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hybridsde.arrays import Array
from hybridsde.model.noise_law import Law


@dataclass(frozen=True)
class Noise:
    """Attributes:
    kind: `scalar`, `diagonal` or `full`.
    amplitude, amplitude_errors: G, lower triangular, and the standard error of each entry.
    measurement_sd, measurement_errors: for each state; zero where it is taken as exact.
    law: G's diagonal, if it depends on the state. `amplitude` is then its RMS over the data.
    """

    kind: str
    amplitude: Array
    amplitude_errors: Array
    measurement_sd: Array
    measurement_errors: Array
    law: Law | None = None

    @classmethod
    def of(cls, amplitude: Array, kind: str = "diagonal", count: float = np.inf) -> Self:
        """Exactly measured, with G estimated from `count` residuals: errors by the Bartlett decomposition."""
        squares, exact = amplitude**2, np.zeros(len(amplitude))
        to_the_right = np.cumsum(squares[:, ::-1], axis=1)[:, ::-1] - squares
        variances = np.tril(squares / 2 + to_the_right) / (count * (len(amplitude) if kind == "scalar" else 1))
        return cls(kind, amplitude, np.sqrt(variances), exact, exact)

    def with_law(self, law: Law, points: Array) -> Self:
        """`points` stand for the data."""
        return replace(
            self, law=law, amplitude=np.diag(np.sqrt(np.mean(np.fmax(law(points), law.floor[:, None]) ** 2, axis=1)))
        )

    def uses(self, *names: str) -> bool:
        """Whether G depends on any of these variables."""
        return bool(self.law and any(s.name in names for row in self.law.form.rows for s in row.free_symbols))

    def at(self, points: Array) -> Array:
        """G, (n, d, d), from points (variables, n)."""
        if self.law:
            return self.law(points).T[:, :, None] * np.eye(len(self.amplitude))
        return np.tile(self.amplitude, (points.shape[1], 1, 1))

    def profile(self, points: Array) -> Array:
        """The factors (d, n) on the rows of `amplitude` that give G at `points`, kept away from zero."""
        if not self.law:
            return np.ones((len(self.amplitude), 1))
        typical, sizes = self.amplitude.diagonal()[:, None], np.fmax(self.law(points), self.law.floor[:, None])
        return np.divide(sizes, typical, out=np.ones_like(sizes), where=typical > 0)


def amplitude_of(covariance: Array, kind: str) -> Array:
    """The lower triangular G of this kind for which G Gᵀ best matches `covariance`."""
    variances = covariance.diagonal()
    if kind == "full":
        # States that share one source of noise make the covariance singular.
        return np.linalg.cholesky(covariance + 1e-12 * np.diag(variances))
    return np.diag(np.sqrt(np.full_like(variances, variances.mean()) if kind == "scalar" else variances))


def gaussian_deviance(covariance: Array, kind: str, count: int) -> float:
    """−2 ln L of `count` residuals with this covariance, at the G that fits them best."""
    log_determinant = 2 * np.log(amplitude_of(covariance, kind).diagonal()).sum()
    return float(count * (log_determinant + len(covariance) * np.log(2 * np.pi * np.e)))
