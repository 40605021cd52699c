"""The likelihood of the noise increments that a drift leaves, as a function of their variances.

For increments r of variance v, the gradient and the information of −2 ln L = Σ r²/v + ln v are those of least
squares on the rows [∂ ln v / √2 | (r²/v − 1) / √2]. The squares pass through the robust loss.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.optimiser import Minimum, Objective, Quadratic
from hybridsde.inference.robust_loss import LARGEST_SQUARE, robust_squares
from hybridsde.model.parameters import ParameterSpace

_TOLERANCE = 1e-3  # in −2 ln L


@dataclass(frozen=True)
class VarianceLikelihood:
    """`variance` and `slopes` take values to (n,) and (n, values). `squares` are those of the n increments.

    Attributes:
        floor: the least variance that is assumed.
        dispersion: by which the information is divided.
    """

    space: ParameterSpace
    variance: Callable[[Array], Array]
    slopes: Callable[[Array], Array]
    squares: Array
    floor: Array | float
    dispersion: float = 1.0

    def standardized_residuals(self, values: Array) -> Array:
        """Compute the sizes of the standardised residuals, capped where the robust loss sets in."""
        return np.sqrt(np.minimum(self.squares / np.maximum(self.variance(values), self.floor), LARGEST_SQUARE))

    def deviances(self, rows: Array) -> Array:
        """Compute −2 ln L for each row of values, up to a constant."""
        with np.errstate(all="ignore"):
            return np.array([self._deviance(self.variance(values)) for values in rows])

    def _deviance(self, variance: Array) -> float:
        variance = np.maximum(variance, self.floor)
        total = float(np.sum(robust_squares(self.squares / variance) + np.log(variance)))
        return total if np.isfinite(total) else np.inf

    def quadratic(self, values: Array) -> Quadratic:
        """Approximate −2 ln L by a quadratic at `values`."""
        with np.errstate(all="ignore"):
            variance = self.variance(values)
            weights = (variance > self.floor) / np.maximum(variance, self.floor) / np.sqrt(2 * self.dispersion)
            excess = np.minimum(self.squares, LARGEST_SQUARE * variance) - variance
            rows = (
                np.nan_to_num(each, posinf=0, neginf=0) for each in (self.slopes(values).T * weights, excess * weights)
            )
            return Quadratic.of_rows(self._deviance(variance), *(each.T for each in rows))

    @property
    def objective(self) -> Objective:
        """With the priors."""
        return Objective(self.space, self.deviances, self.quadratic)

    def maximise(self, start: Array) -> Minimum:
        """Find the best values near `start`."""
        return self.objective.minimise(start, tolerance=_TOLERANCE)
