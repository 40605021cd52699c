"""The distributions that a sensor's error may have. Each method concerns one column of the data.

`own` holds the family's parameters, (parameters, lanes). Innovations are (rows, lanes), and `scaled` is (rows, 1).
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import betainc, betaln, ndtr, ndtri, xlogy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.errors import DataError
from hybridsde.model.parameters import Parameter
from hybridsde.symbolic.functions import TINY, call

_COMPONENTS = 20  # of the mixture of normals that stands for Student's t
_LEAST_COUNT = 1e-9  # expected, so that a count where none is expected is unlikely but possible
_RAREST = 1e-7  # share of outliers
_FINEST = 1e-9  # of the outliers' sd
_OUTLYING = 4  # usual steps
_TAIL = 1e-15  # the least probability that is turned into a normal quantile


class Innovations(NamedTuple):
    """What the filter finds for each measurement, on the scale of the signals. Arrays are (rows, columns, lanes).

    Attributes:
        errors: the measurement less the predicted signal.
        variances: of the errors.
        signal_variances: the part of those that is due to the uncertain state.
    """

    errors: Array
    variances: Array
    signal_variances: Array


class Normal:
    """y = s + sd · ε. The other families derive from it."""

    is_normal = True
    is_count = False

    def parameters(self, column: str, sd: float | None) -> list[Parameter]:
        """Return the parameters of the error of `column`. Its `sd` is fixed if it is given."""
        mean, spread = (0.0, math.inf) if sd is None else (sd, 0.0)
        return [Parameter(f"measurement_sd[{column}]", mean, spread, 0, role="measurement_sd", generated=True)]

    def require_valid(self, column: str, measured: Array) -> None:
        """Refuse measurements that this family cannot give."""

    def signal(self, mean: Expr) -> Expr:
        """Return the expression that the filter compares with the `scaled` measurement."""
        return mean

    def scaled(self, measured: Array) -> Array:
        """Return the measurements on the scale of the signal."""
        return measured

    def unscaling(self, scaled: Array) -> Array:
        """Return the derivative of each measurement by its `scaled` value."""
        return np.ones_like(scaled)

    def cleaned(self, measured: Array) -> Array:
        """Return a column as first guesses should see it."""
        return measured

    def first_values(self, roughness: float, size: float) -> list[float]:
        """Return starting values, from the RMS of the scaled data's second differences over √6, and of that data."""
        return [roughness]

    def variance_function(self, own: Array) -> list[Array | float]:
        """Return (a, b, c) of the variance a + b s + c s²."""
        return [own[0] ** 2, 0, 0]

    def information(self, own: Array) -> list[Array | float]:
        """Return each parameter's Fisher information in one measurement, as far as `as_normal` does not show it."""
        return []

    def scale_mixture(self, own: Array) -> Array:
        """Return the weights and the factors on the variance, (2, components, lanes)."""
        return np.ones((2, 1, own.shape[1]))

    def as_normal(self, scaled: Array, found: Innovations, own: Array) -> tuple[Array, Array]:
        """Return the errors and variances of the equivalent normal, as in `Observation.as_normal`."""
        return found.errors * self.unscaling(scaled), found.variances * self.unscaling(scaled) ** 2

    def standardized(self, scaled: Array, found: Innovations, own: Array) -> Array:
        """Return residuals that are standard normal if the model is right."""
        return self.normal_scores(scaled, found, own)

    def normal_scores(self, scaled: Array, found: Innovations, own: Array) -> Array:
        """Return Φ⁻¹ of the probability of a measurement below `scaled`."""
        return found.errors / np.sqrt(found.variances)

    def sample(self, means: Array, own: Array, rng: np.random.Generator) -> Array:
        """Draw measurements shaped like `means` (times, lanes)."""
        return means + own[0] * rng.standard_normal(means.shape)


class Proportional(Normal):
    """y = s (1 + sd · ε)."""

    def first_values(self, roughness: float, size: float) -> list[float]:
        return [roughness / size]

    def variance_function(self, own: Array) -> list[Array | float]:
        return [0, 0, own[0] ** 2]

    def standardized(self, scaled: Array, found: Innovations, own: Array) -> Array:
        """Leave out a zero that was expected, since it has no error."""
        residuals = super().standardized(scaled, found, own)
        return np.where((scaled == 0) & (np.abs(residuals) < 1), np.nan, residuals)

    def sample(self, means: Array, own: Array, rng: np.random.Generator) -> Array:
        return means * (1 + own[0] * rng.standard_normal(means.shape))


class Combined(Normal):
    """y = s + √(sd² + (share · s)²) · ε."""

    def parameters(self, column: str, sd: float | None) -> list[Parameter]:
        share = Parameter(f"proportional_sd[{column}]", low=0, role="measurement_sd", generated=True)
        return [*super().parameters(column, sd), share]

    def first_values(self, roughness: float, size: float) -> list[float]:
        return [roughness / 2, roughness / size / 2]

    def variance_function(self, own: Array) -> list[Array | float]:
        return [own[0] ** 2, 0, own[1] ** 2]

    def sample(self, means: Array, own: Array, rng: np.random.Generator) -> Array:
        return means + np.hypot(own[0], own[1] * means) * rng.standard_normal(means.shape)


class LogNormal(Normal):
    """ln y = ln s + sd · ε."""

    is_normal = False

    def require_valid(self, column: str, measured: Array) -> None:
        if np.any(measured <= 0):
            raise DataError(
                f"error=lognormal needs positive values, but {column!r} reaches {np.nanmin(measured):.4g}. "
                "Replace such values by NaN, or choose another error."
            )

    def signal(self, mean: Expr) -> Expr:
        return call("log", call("max", mean, TINY))

    def scaled(self, measured: Array) -> Array:
        return np.log(measured)

    def unscaling(self, scaled: Array) -> Array:
        return np.exp(scaled)

    def sample(self, means: Array, own: Array, rng: np.random.Generator) -> Array:
        return np.maximum(means, 0) * np.exp(own[0] * rng.standard_normal(means.shape))


class Student(Normal):
    """y = s + sd · t, for Student's t with `dof` degrees of freedom: a normal whose precision is gamma distributed."""

    is_normal = False

    def parameters(self, column: str, sd: float | None) -> list[Parameter]:
        return [*super().parameters(column, sd), Parameter(f"dof[{column}]", low=1, high=100, generated=True)]

    def first_values(self, roughness: float, size: float) -> list[float]:
        return [roughness, 3]

    def cleaned(self, measured: Array) -> Array:
        """Remove the values that stand far from the median of their neighbours, by Hampel's filter."""
        from scipy.ndimage import median_filter  # slow to import

        seen, cleaned = np.flatnonzero(~np.isnan(measured)), measured.copy()
        if len(seen) > 5:
            distances = np.abs(measured[seen] - median_filter(measured[seen], 5, mode="mirror"))
            usual = median_filter(np.abs(np.diff(measured[seen], append=measured[seen[-2]])), 25, mode="mirror")
            cleaned[seen[distances > _OUTLYING * np.maximum(usual, np.median(usual))]] = np.nan
        return cleaned

    def scale_mixture(self, own: Array) -> Array:
        """Discretise the mixture by the trapezoid rule over the log precision, in steps of about its sd."""
        logarithms = np.outer(3 - np.arange(_COMPONENTS), 1.3 * np.sqrt(2 / (own[1] + 2)))
        weights = np.exp(own[1] / 2 * (logarithms - np.expm1(logarithms)))
        return np.stack([weights / weights.sum(axis=0), np.exp(-logarithms)])

    def _components(self, found: Innovations, own: Array) -> tuple[Array, Array]:
        weights, factors = self.scale_mixture(own)[:, :, None]
        return weights, found.signal_variances + self.variance_function(own)[0] * factors

    def as_normal(self, scaled: Array, found: Innovations, own: Array) -> tuple[Array, Array]:
        weights, variances = self._components(found, own)
        heights = weights / np.sqrt(2 * np.pi * variances)
        exponents = -(found.errors**2) / (2 * variances)
        density = exponents[-1] + np.log(np.sum(heights * np.exp(exponents - exponents[-1]), axis=0))  # the widest
        return equivalent_normal(found.errors, density, np.log(heights.sum(axis=0)))

    def normal_scores(self, scaled: Array, found: Innovations, own: Array) -> Array:
        weights, variances = self._components(found, own)
        tail = np.sum(weights * ndtr(-np.abs(found.errors) / np.sqrt(variances)), axis=0)
        return -np.sign(found.errors) * ndtri(np.maximum(tail, _TAIL))

    def sample(self, means: Array, own: Array, rng: np.random.Generator) -> Array:
        return means + own[0] * rng.standard_t(own[1], means.shape)


class Contaminated(Student):
    """y = s + sd · ε, and a share of the readings have a further normal error of a size of its own (Tukey, 1960)."""

    def parameters(self, column: str, sd: float | None) -> list[Parameter]:
        share = Parameter(f"outlier_share[{column}]", low=_RAREST, high=0.5, generated=True)
        return [
            *Normal().parameters(column, sd),
            share,
            Parameter(f"outlier_sd[{column}]", low=float(TINY), generated=True),
        ]

    def first_values(self, roughness: float, size: float) -> list[float]:
        return [roughness, 0.01, 20 * roughness]

    def variance_function(self, own: Array) -> list[Array | float]:
        return [own[0] ** 2 + (_FINEST * own[2]) ** 2, 0, 0]  # an exact sensor must leave a finite factor

    def information(self, own: Array) -> list[Array | float]:
        """Return what the outliers would tell if they were known: as a count, and as a sample of a normal."""
        return [0, 1 / own[1], 2 * own[1] / own[2] ** 2]

    def scale_mixture(self, own: Array) -> Array:
        factor = 1 + own[2] ** 2 / self.variance_function(own)[0]
        return np.array([[1 - own[1], own[1]], [np.ones_like(factor), factor]])

    def standardized(self, scaled: Array, found: Innovations, own: Array) -> Array:
        """Scale each error by a component drawn from its posterior. Normal scores would shrink all large ones."""
        weights, variances = self._components(found, own)
        usual, wide = np.log(weights) - (found.errors**2 / variances + np.log(variances)) / 2
        is_outlier = wide - usual > np.random.default_rng(0).logistic(size=scaled.shape)
        return found.errors / np.sqrt(np.where(is_outlier, variances[1], variances[0]))

    def sample(self, means: Array, own: Array, rng: np.random.Generator) -> Array:
        sds = np.hypot(own[0], own[2] * (rng.random(means.shape) < own[1]))
        return means + sds * rng.standard_normal(means.shape)


class Poisson(Normal):
    """A count with the mean s.

    An uncertain s is taken to be gamma distributed, which makes the count negative binomial (West, Harrison and
    Migon, 1985). That is exact where the state is known.
    """

    is_normal = False
    is_count = True

    def parameters(self, column: str, sd: float | None) -> list[Parameter]:
        return []

    def require_valid(self, column: str, measured: Array) -> None:
        if len(odd := measured[(measured < 0) | (measured % 1 > 0)]):
            raise DataError(
                f"Counts are whole and not negative, but {column!r} holds {odd[0]:.6g}. Give the raw counts, and put "
                "any scaling into observe; or choose error=proportional."
            )

    def first_values(self, roughness: float, size: float) -> list[float]:
        return []

    def dispersion(self, own: Array) -> Array:
        """Return each lane's α of the variance s + α s²."""
        return np.zeros(own.shape[1])

    def variance_function(self, own: Array) -> list[Array | float]:
        return [_LEAST_COUNT, 1, self.dispersion(own)]

    def _predicted(self, scaled: Array, found: Innovations, own: Array) -> tuple[Array, Array]:
        """Return the mean and the shape of the negative binomial. A signal below zero counts as zero."""
        signal, sd = scaled - found.errors, np.sqrt(np.maximum(found.signal_variances, 1e-300))
        ratio = np.clip(signal / sd, -30, 30)
        mean = signal * ndtr(ratio) + sd * np.exp(-(ratio**2) / 2) / np.sqrt(2 * np.pi) + _LEAST_COUNT
        uncertain, dispersion = sd**2 * ndtr(ratio) / mean**2, self.dispersion(own)
        return mean, 1 / (uncertain + dispersion * (1 + uncertain) + 1e-12)

    def as_normal(self, scaled: Array, found: Innovations, own: Array) -> tuple[Array, Array]:
        mean, shape = self._predicted(scaled, found, own)
        constant = -betaln(scaled + 1, shape) - np.log(scaled + shape)

        def log_density(mean: Array) -> Array:
            return constant + xlogy(scaled, mean / (mean + shape)) - shape * np.log1p(mean / shape)

        return equivalent_normal(scaled - mean, log_density(mean), log_density(scaled))

    def standardized(self, scaled: Array, found: Innovations, own: Array) -> Array:
        """Return randomised quantile residuals (Dunn and Smyth, 1996)."""
        mean, shape = self._predicted(scaled, found, own)
        above, from_here = (betainc(np.maximum(k, 1e-300), shape, mean / (mean + shape)) for k in (scaled + 1, scaled))
        tail = above + np.random.default_rng(0).random(scaled.shape) * (from_here - above)
        return -ndtri(np.clip(tail, _TAIL, 1 - _TAIL))

    def normal_scores(self, scaled: Array, found: Innovations, own: Array) -> Array:
        mean, shape = self._predicted(scaled, found, own)
        from_here = betainc(np.maximum(np.ceil(scaled), 1e-300), shape, mean / (mean + shape))
        return -ndtri(np.clip(from_here, _TAIL, 1 - _TAIL))

    def sample(self, means: Array, own: Array, rng: np.random.Generator) -> Array:
        dispersion = np.maximum(self.dispersion(own), 1e-12)
        rates = np.clip(means, 0, 1e15) * rng.gamma(1 / dispersion, dispersion, means.shape)
        return np.where(np.isnan(rates), np.nan, rng.poisson(np.minimum(np.nan_to_num(rates), 1e18)))


class NegativeBinomial(Poisson):
    """A count with the mean s and the variance s + dispersion · s²."""

    def parameters(self, column: str, sd: float | None) -> list[Parameter]:
        return [Parameter(f"dispersion[{column}]", low=0, generated=True)]

    def first_values(self, roughness: float, size: float) -> list[float]:
        return [0.2]

    def dispersion(self, own: Array) -> Array:
        return own[0]


FAMILIES: dict[str, Normal] = {
    "normal": Normal(),
    "proportional": Proportional(),
    "combined": Combined(),
    "lognormal": LogNormal(),
    "student": Student(),
    "contaminated": Contaminated(),
    "poisson": Poisson(),
    "negative_binomial": NegativeBinomial(),
}


def equivalent_normal(signs: Array, log_density: Array, at_best: Array) -> tuple[Array, Array]:
    """Return the error and variance of the normal with this density whose peak is as high as `at_best`.

    Its z-score is the deviance residual.
    """
    sd = np.exp(-at_best) / np.sqrt(2 * np.pi)
    return np.sign(signs) * np.sqrt(2 * np.maximum(at_best - log_density, 0)) * sd, sd**2
