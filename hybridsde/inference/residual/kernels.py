"""The priors that a residual may have, and features that approximate each of them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
from scipy.special import fdtri, ndtri

from hybridsde.arrays import Array
from hybridsde.model.features import Features

_OCTAVES = range(-3, 5)  # a length scale is 2^octave standard deviations of its variable
_USUAL_OCTAVE, _OCTAVE_SD = 0.5, 1.3
_SMOOTHNESS = {0.75: 0.4, 2.5: 0.35, 50.0: 0.25}  # Matérn's ν, and its prior probability; 50 is nearly Gaussian
_FURTHER_VARIABLE = 0.5  # the prior odds of depending on one variable more
_FEWEST_FREQUENCIES = 16
_SLOPE = 0.5  # of the linear path, in gains for each length scale or standard deviation, whichever is longer


@dataclass(frozen=True)
class Domain:
    """The region of the data.

    Attributes:
        centre, spread: of each variable of a point.
        visible: the variables that a residual may depend on.
    """

    centre: Array
    spread: Array
    visible: tuple[int, ...]

    @classmethod
    def of(cls, points: Array, with_time: bool) -> Self:
        """Measure points (variables, n). A constant variable is not visible, and time only `with_time`."""
        centre, spread = points.mean(axis=1), points.std(axis=1)
        varies = spread > 1e-12 * np.abs(centre)
        varies[-1] &= with_time
        return cls(centre, np.where(varies, spread, 1), tuple(np.flatnonzero(varies).tolist()))

    def straddles_origin(self, variables: list[int]) -> bool:
        """Tell whether the data lies on both sides of zero in all these variables."""
        return bool(np.all(np.abs(self.centre[variables]) < self.spread[variables]))

    def linear_path(self, slopes: Array) -> Features:
        """Make a feature for each variable whose slope, in its standard deviations, is not zero."""
        used = np.flatnonzero(slopes)
        frequencies = np.diag(1 / self.spread)[used]
        return Features(self.centre, frequencies, np.zeros(len(used)), slopes[used], np.ones(len(used), dtype=bool))

    def affine_features(self) -> Features:
        """Make a constant and a slope for each visible variable, of unit variance together."""
        constant = Features(self.centre, np.zeros((1, len(self.centre))), np.ones(1), np.ones(1), np.ones(1, bool))
        slopes = self.linear_path(np.isin(range(len(self.centre)), self.visible).astype(float))
        return Features.concatenate([constant, slopes]).scaled((1 + len(slopes)) ** -0.5)


@dataclass(frozen=True)
class Kernel:
    """A Gaussian process of unit variance.

    Attributes:
        octaves: pairs of a variable and log₂ of its length scale in standard deviations, by variable. The scales of
            the other variables are infinite.
        smoothness: the ν of its Matérn kernel.
        odd: whether f(−x) = −f(x), as for most restoring forces and friction. Each side of the data then also
            teaches the other.
    """

    octaves: tuple[tuple[int, int], ...]
    smoothness: float = 2.5
    odd: bool = False

    @classmethod
    def over(cls, variables: tuple[int, ...], octave: int) -> Self:
        """Make the kernel with one length scale for all these variables."""
        return cls(tuple((variable, octave) for variable in sorted(variables)))

    @property
    def variables(self) -> list[int]:
        """The variables that it depends on."""
        return [variable for variable, _ in self.octaves]

    def log_prior(self, domain: Domain) -> float:
        """Return its log prior probability among all kernels on `domain`."""
        count, visible = len(self.octaves), len(domain.visible)
        sizes = _FURTHER_VARIABLE ** np.arange(visible)
        octaves = np.exp(-(((np.array(_OCTAVES) - _USUAL_OCTAVE) / _OCTAVE_SD) ** 2) / 2)
        shares = [
            sizes[count - 1] / sizes.sum() / math.comb(visible, count),
            *(octaves[_OCTAVES.index(octave)] / octaves.sum() for _, octave in self.octaves),
            _SMOOTHNESS[self.smoothness],
            0.5 if domain.straddles_origin(self.variables) else 1,
        ]
        return float(np.log(shares).sum())

    def neighbours(self, domain: Domain) -> Iterator["Kernel"]:
        """Yield the kernels that differ in one choice, or in all length scales by one octave."""
        own = dict(self.octaves)
        changes = [{variable: octave + step for variable, octave in own.items()} for step in (1, -1)]
        changes += [own | {variable: own[variable] + step} for variable in own for step in (1, -1)]
        changes += [{other: own[other] for other in own if other != variable} for variable in own]
        changes += [own | {variable: max(*own.values(), 1)} for variable in domain.visible if variable not in own]
        found = [replace(self, odd=not self.odd), *(replace(self, smoothness=each) for each in _SMOOTHNESS)]
        found += [replace(self, octaves=tuple(sorted(change.items()))) for change in changes if change]
        for kernel in found:
            possible = not kernel.odd or domain.straddles_origin(kernel.variables)
            if possible and kernel != self and all(octave in _OCTAVES for _, octave in kernel.octaves):
                yield kernel

    def features(self, domain: Domain, width: int) -> Features:
        """Approximate it by a sine and a cosine at `width` frequencies; by half as many for one variable."""
        variables, scales = self.variables, 2.0 ** np.array([octave for _, octave in self.octaves])
        count = max(width // 2, min(width, _FEWEST_FREQUENCIES)) if len(variables) == 1 else width
        standard, amplitudes = _spectrum(len(variables), 2 * self.smoothness, count)
        frequencies = np.zeros((count, len(domain.centre)))
        frequencies[:, variables] = standard / (scales * domain.spread[variables])
        sines = Features(domain.centre, frequencies, np.zeros(count), amplitudes, np.zeros(count, dtype=bool))
        if self.odd:
            return replace(sines, phases=frequencies @ domain.centre).scaled(np.sqrt(2))
        return Features.concatenate([sines, replace(sines, phases=np.full(count, np.pi / 2))])

    def slopes(self, domain: Domain) -> Array:
        """Return the prior sd of a linear trend in each variable. It keeps the bands growing beyond the data."""
        slopes = np.zeros(len(domain.centre))
        slopes[self.variables] = [_SLOPE / 2 ** max(octave, 0) for _, octave in self.octaves]
        return slopes


@lru_cache(maxsize=64)
def _spectrum(dimensions: int, degrees_of_freedom: float, count: int) -> tuple[Array, Array]:
    """Sample a Student-t spectrum evenly. Returns frequencies (count, dimensions) and their amplitudes.

    In few dimensions a few low frequencies suffice, while precise data needs the tail. So the tail is sampled more
    densely than its share, at amplitudes that are smaller to match. Its very last stratum is left out: one far
    frequency for so wide a band would show as a ripple.
    """
    remaining, power = 1 - (np.arange(count) + 0.5) / (count + 1), 1 + min(0.4 * degrees_of_freedom, 2) / dimensions
    radii = np.sqrt(dimensions * fdtri(dimensions, degrees_of_freedom, 1 - remaining**power))
    shares = remaining ** (power - 1)
    return radii[:, None] * _directions(dimensions, count), np.sqrt(shares / shares.sum())


def _directions(dimensions: int, count: int) -> Array:
    """Spread unit vectors evenly, by a Kronecker sequence of the generalised golden ratio."""
    steps = np.arange(1, count + 1)[:, None]
    if dimensions == 2:
        angles = steps * np.pi * (np.sqrt(5) - 1) / 2
        return np.hstack([np.cos(angles), np.sin(angles)])
    if dimensions > 5:  # short Kronecker sequences then fall on a few planes
        normals = np.random.default_rng(dimensions).standard_normal((count, dimensions))
    else:
        ratio = np.roots([1, *[0] * (dimensions - 1), -1, -1]).real.max()
        normals = ndtri((0.5 + steps / ratio ** np.arange(1, dimensions + 1)) % 1)
    return normals / np.linalg.norm(normals, axis=1, keepdims=True)
