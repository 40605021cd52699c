"""The one optimiser: bounded Levenberg–Marquardt steps on a quadratic approximation of −2 ln L and the priors.

A *step* changes the square of each standard deviation, and every other value itself. A value on a logarithmic scale
follows the exponential that starts along its step.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import sympy
from scipy.linalg import qr

from hybridsde.arrays import Array
from hybridsde.inference.least_squares import bounded_solution, unit_columns
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.parameters import ParameterSpace

_LARGEST_FACTOR = 20  # by which a variance, or a value on a logarithmic scale, changes in one step
_NOISE_RIDGE = 1e-3  # holds a part of the noise that the data says nothing about
_REVIVAL = 1e-5
PROCESS_FLOOR = 1e-9  # of the variance of the data's steps: below it lies the solver's own error
_MEASUREMENT_FLOOR = 1e-12
# The damping and the length of the steps to try if a full one disappoints, and then if none of those helps.
_FALLBACKS = (
    [(0, 0.5), (0, 0.2), (0, 0.05), (1e-3, 1), (1e-2, 1), (0.1, 1), (1, 1), (10, 1)],
    [(0, 1e-2), (0, 1e-3), (0, 1e-4), (0, 1e-5), (100, 1)],
)


class Quadratic(NamedTuple):
    """−2 ln L after a step is about `deviance` − ‖target‖² + ‖design @ step − target‖²."""

    deviance: float
    design: Array
    target: Array

    @classmethod
    def of_rows(cls, deviance: float, design: Array, target: Array) -> Self:
        """Make the approximation from rows of least squares, compressed to the triangle of their QR factorisation."""
        (triangle,) = qr(np.column_stack([design, target]), mode="r", check_finite=False)
        return cls(deviance, triangle[: design.shape[1], :-1], triangle[: design.shape[1], -1])

    def promise(self, step: Array) -> float:
        """Return the predicted reduction of −2 ln L by `step`."""
        return float(self.target @ self.target - np.sum((self.design @ step - self.target) ** 2))


class Minimum(NamedTuple):
    """Where the optimiser stopped, the quadratic there with the priors' rows, whether it converged, and its steps."""

    values: Array
    quadratic: Quadratic
    settled: bool
    iterations: int


@dataclass(frozen=True)
class NoiseScales:
    """For each standard deviation, the variance that would alone account for the roughness of the data.

    Attributes:
        given_share: of that roughness, in errors that no standard deviation sizes, such as those of counts.
    """

    variances: Mapping[sympy.Symbol, float] = field(default_factory=dict)
    given_share: float = 0.0

    @classmethod
    def of(cls, model: StateSpaceModel) -> Self:
        """Size each standard deviation of `model` by its value and its error."""
        variances = np.maximum(model.values**2 + np.nan_to_num(model.errors, posinf=0) ** 2, np.finfo(float).tiny)
        of_sds = {model.space.symbols[j]: variances[j] for j in np.flatnonzero(model.space.is_sd)}
        return cls(of_sds, _given_share(model))

    def _by_place(self, space: ParameterSpace, squared: Array) -> Array:
        return np.array([self.variances.get(symbol, own) for symbol, own in zip(space.symbols, squared, strict=True)])

    def floors(self, space: ParameterSpace) -> Array:
        """Return the least variance for each standard deviation, and zero for the other values."""
        shares = np.where(space.has_role("measurement_sd"), _MEASUREMENT_FLOOR, PROCESS_FLOOR) * space.is_sd
        return shares * self._by_place(space, np.zeros(len(space)))

    def units(self, space: ParameterSpace, values: Array) -> Array:
        """Return the size of a moderate step in each variance and loading; infinite for the other values.

        A variance moves in proportion to itself, but one that is tiny beside the others must be able to return.
        """
        squared, units, sds = space.squared(values), np.full(len(space), np.inf), space.is_sd
        sizes = self._by_place(space, squared)[sds]
        largest = np.max(squared[sds] / sizes, initial=self.given_share) if space.has_role("process_sd").any() else 1
        units[sds] = np.maximum(squared[sds], _REVIVAL * sizes * largest)
        for j in np.flatnonzero(space.has_role("loading")):
            units[j] = np.sqrt(squared[j] ** 2 + units[space.names.index(str(space.parameters[j].partner))])
        return units


def _given_share(model: StateSpaceModel) -> float:
    """Compare the sensors' variance without their fitted sds with that of a step. The ratio is at most 1."""
    observation, shares = model.observation, [0.0]
    without_sds = np.where(observation.space.is_sd, 0, model.values_of(observation))
    for column, factors in enumerate(observation.variance_function(without_sds[None])[..., 0].T):
        if (state := observation.shown.get(column)) is None:
            shares.append(float(factors.any()))
        elif of_step := np.sum(model.amplitude[state] ** 2) * model.step:
            shares.append(np.polyval(factors[::-1], np.abs(model.extent[:, state]).sum()) / of_step)
    return min(max(shares), 1)


@dataclass(frozen=True)
class Objective:
    """−2 ln of a likelihood times the priors of `space`, within its bounds.

    Attributes:
        deviance_of: from rows of values to their −2 ln L; infinite where the model is undefined.
        quadratic_of: from values to the `Quadratic` of −2 ln L.
        ridge: 1/sd of a further normal prior that shrinks each value towards zero.
        logarithmic: marks further values to move on that scale, beside those whose lower bound is positive.
    """

    space: ParameterSpace
    deviance_of: Callable[[Array], Array]
    quadratic_of: Callable[[Array], Quadratic]
    scales: NoiseScales = field(default_factory=NoiseScales)
    ridge: Array | float = 0.0
    logarithmic: Array | bool = False

    def deviances(self, rows: Array) -> Array:
        """Evaluate the objective for each row of values."""
        return self.deviance_of(rows) + self.prior_deviance(rows)

    def prior_deviance(self, values: Array) -> Array:
        """Evaluate the priors' part of the objective, for `values` (..., size)."""
        return self.space.prior_deviance(values) + np.sum((self.ridge * values) ** 2, axis=-1)

    def quadratic(self, values: Array) -> Quadratic:
        """Return the Gauss–Newton approximation, with the priors as extra rows."""
        space, found = self.space, self.quadratic_of(values)
        by_step = 1 / np.where(space.is_sd, 2 * np.maximum(values, 1e-300), 1)
        weights = [by_step / space.sd, by_step * self.ridge, _NOISE_RIDGE / self.scales.units(space, values)]
        targets = [(space.mean - values) / space.sd, -self.ridge * values, np.zeros(len(values))]
        design = np.vstack([found.design, *(np.diag(each)[each > 0] for each in weights)])
        target = np.concatenate([found.target, *(own[each > 0] for own, each in zip(targets, weights, strict=True))])
        return Quadratic(found.deviance + float(self.prior_deviance(values)), design, target)

    def step(self, values: Array, quadratic: Quadratic, damping: float = 0.0) -> Array:
        """Solve for the step to the minimum of the quadratic within the bounds, with Levenberg–Marquardt damping."""
        lengths = unit_columns(quadratic.design)[1]
        design = np.vstack([quadratic.design, np.diag(max(damping, 1e-8) * lengths)])
        return bounded_solution(design, np.append(quadratic.target, np.zeros(len(values))), self._limits(values), [])[0]

    def _on_log_scale(self, values: Array) -> Array:
        return ((self.space.limits[0] > 0) | self.logarithmic) & ~self.space.is_sd & (values != 0)

    def _limits(self, values: Array) -> Array:
        """Return the lowest and the highest step, (2, size), that the bounds and the largest factor allow."""
        space, units, logs = self.space, self.scales.units(self.space, values), self._on_log_scale(values)
        squared, sds = space.squared(values), space.is_sd
        limits = np.clip(space.squared(space.limits) - squared, -units / 2, units / 2)
        least = np.clip(self.scales.floors(space)[sds], squared[sds] / _LARGEST_FACTOR, squared[sds])
        lowest, highest = space.limits[:, sds] ** 2 - squared[sds]
        limits[0, sds] = np.maximum(least - squared[sds], lowest)
        limits[1, sds] = np.minimum((_LARGEST_FACTOR - 1) * units[sds], highest)
        ratios = np.clip(space.limits[:, logs] / values[logs], 1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
        limits[:, logs] = values[logs] * np.log(ratios)
        return limits

    def moved(self, values: Array, step: Array) -> Array:
        """Apply `step` to `values`, each on its own scale."""
        moved, logs = self.space.squared(values) + step, self._on_log_scale(values)
        moved[logs] = values[logs] * np.exp(step[logs] / values[logs])
        return np.clip(self.space.unsquared(moved), *self.space.limits)

    def minimise(
        self, values: Array, iterations: int = 60, give_up_above: float = np.inf, tolerance: float = 0.02
    ) -> Minimum:
        """Descend until under `tolerance` is left to gain, or there is no prospect of getting below `give_up_above`."""
        quadratic, settled, overshot = self.quadratic(values), not len(values), False
        taken = 0
        while taken < iterations and np.isfinite(quadratic.deviance) and not settled:
            taken += 1
            step = self.step(values, quadratic)
            promise = quadratic.promise(step)
            if (settled := promise < tolerance) or quadratic.deviance - 10 * promise > give_up_above:
                break
            # After one full step that disappoints, the next is judged by its deviance alone, which costs far less.
            trial = self.moved(values, step)
            after = None if overshot else self.quadratic(trial)
            reached = after.deviance if after else self.deviances(trial[None])[0]
            if overshot := reached > quadratic.deviance - promise / 4:
                shorter = self._fall_back(values, quadratic, step, reached)
                trial, after = (trial, after) if shorter is None else (shorter, None)
            after = after or self.quadratic(trial)
            gain = quadratic.deviance - after.deviance
            if gain > 0:
                values, quadratic = trial, after
            if (settled := gain < tolerance / 4) and promise > 10 * tolerance:
                return self._along_ridge(Minimum(values, quadratic, True, taken), step, iterations, tolerance)
        return Minimum(values, quadratic, bool(settled), taken)

    def _along_ridge(self, stalled: Minimum, step: Array, iterations: int, tolerance: float) -> Minimum:
        """Go on where a promising `step` fails because it would change some parameters by more than their size.

        Their product or ratio is then what the data fixes, as in k (m − x) with k near zero. That ridge is straight
        on a logarithmic scale, and where it runs out to infinity it comes back with the signs changed.
        """
        values, (low, high), found = stalled.values, self.space.limits, [stalled]
        is_loose = self.space.is_named & (np.abs(step) > np.abs(values)) & (values != 0) & ~self._on_log_scale(values)
        for start in (values, np.where(is_loose, -values, values)) if is_loose.any() else ():
            if np.all((low <= start) & (start <= high)):
                by_factors = replace(self, logarithmic=is_loose | self.logarithmic)
                found.append(by_factors.minimise(start, iterations, stalled.quadratic.deviance, tolerance))
        return min(found, key=lambda each: each.quadratic.deviance)

    def _fall_back(self, values: Array, here: Quadratic, step: Array, reached: float) -> Array | None:
        """Try shorter and damped steps, and return the best values. None if the full `step` has `reached` lower."""
        for options in _FALLBACKS:
            steps = [length * (self.step(values, here, damping) if damping else step) for damping, length in options]
            rows = np.array([self.moved(values, each) for each in steps])
            deviances = self.deviances(rows)
            if deviances.min() < min(reached, here.deviance):
                return rows[deviances.argmin()]
            if reached < here.deviance:
                break
        return None
