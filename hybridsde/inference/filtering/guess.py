"""All the numbers of a model under the filter, and steps from one such guess to others."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from hybridsde.arrays import Array
from hybridsde.model.equations import Drift
from hybridsde.model.noise_law import Law
from hybridsde.solvers.compiled.filter import Lanes
from hybridsde.solvers.compiled.filter_program import FilterProgram

_REVIVAL = 1e-5


@dataclass(frozen=True)
class NoiseForm:
    """How the noise numbers make G and the measurement variances.

    They list process variances, measurement variances, and for `full` noise the ratios below G's diagonal.
    Under a law they list the measurement variances and then the law's values.

    Attributes:
        noisy: marks the states that have process noise.
        given: the variance of each measurement where the user stated it, else NaN.
        law: the form and the floor of the law; its errors are the changes that about double a variance.
    """

    kind: str
    noisy: Array
    given: Array
    law: Law | None = None

    @cached_property
    def process(self) -> slice:
        return slice(0, 0 if self.law else 1 if self.kind == "scalar" else int(self.noisy.sum()))

    @cached_property
    def measurement(self) -> slice:
        return slice(self.process.stop, self.process.stop + int(np.isnan(self.given).sum()))

    @cached_property
    def _below(self) -> tuple[Array, ...]:
        return np.nonzero(np.tril(np.outer(self.noisy, self.noisy), -1) & (self.kind == "full"))

    def pack(self, process: Array, measurement: Array) -> Array:
        """From a variance for each state, and one for each measured state."""
        own = process[self.noisy].mean(keepdims=True) if self.kind == "scalar" else process[self.noisy]
        return np.concatenate([own, measurement[np.isnan(self.given)], np.zeros(len(self._below[0]))])

    def amplitudes(self, numbers: Array) -> Array:
        """G for each row of `numbers`, or the floor of the law."""
        if self.law:
            return np.tile(np.diag(self.law.floor), (len(numbers), 1, 1))
        sizes = np.zeros((len(numbers), len(self.noisy)))
        sizes[:, self.noisy] = np.sqrt(numbers[:, self.process])
        mixing = np.tile(np.eye(len(self.noisy)), (len(numbers), 1, 1))
        mixing[:, self._below[0], self._below[1]] = numbers[:, self.measurement.stop :]
        return sizes[:, :, None] * mixing

    def law_values(self, numbers: Array) -> Array:
        return numbers[..., self.measurement.stop if self.law else numbers.shape[-1] :]

    def variances(self, numbers: Array) -> Array:
        """Of the measurements, for each row of `numbers`."""
        variances = np.tile(self.given, (len(numbers), 1))
        variances[:, np.isnan(self.given)] = numbers[:, self.measurement]
        return variances


@dataclass(frozen=True)
class Guess:
    """A *step* lists changes of the drift's values, then of the noise numbers in their units.

    Attributes:
        support: the library's terms that `drift` has.
        extent: the centre and the spread of each state, (2, d), which set the prior at a restart.
        roughness: the noise numbers that would each alone account for the steps of the data.
    """

    drift: Drift
    support: Array
    values: Array
    form: NoiseForm
    noise: Array
    extent: Array
    roughness: Array

    @property
    def size(self) -> int:
        return len(self.values) + len(self.noise)

    @property
    def coefficients(self) -> Array:
        """Shaped like the support, with zeros outside it."""
        coefficients = np.zeros(self.support.shape)
        coefficients[self.support] = self.values[len(self.drift.known.free) :]
        return coefficients

    @property
    def noise_units(self) -> Array:
        """What a step of 1 adds to each noise number.

        A variance moves in proportion to itself, but one that is tiny beside the others must be able to return.
        """
        variances = slice(self.form.measurement.stop)
        largest = 1 if self.form.law else np.max(self.noise[variances] / self.roughness[variances])
        least = _REVIVAL * self.roughness[variances] * largest
        rest = self.form.law.errors if self.form.law else np.ones(len(self.noise) - len(least))
        return np.append(np.maximum(self.noise[variances], least), rest)

    @property
    def program(self) -> FilterProgram:
        return FilterProgram.of(self.drift, self.form.law.form if self.form.law else None)

    def _numbers(self, steps: Array) -> tuple[Array, Array]:
        of_values, of_noise = np.split(steps, [len(self.values)], axis=-1)
        return self.values + of_values, self.noise + of_noise * self.noise_units

    def moved(self, step: Array) -> Self:
        values, noise = self._numbers(step)
        return replace(self, values=np.clip(values, *self.drift.limits), noise=noise)

    def lanes(self, steps: Array | None = None) -> Lanes:
        """A lane for each row of `steps`, or one for the guess itself."""
        values, noise = self._numbers(np.zeros((1, self.size)) if steps is None else steps)
        amplitudes = self.form.amplitudes(noise)
        centre, spread = np.repeat(self.extent[:, None], len(values), axis=1)
        values = np.hstack([values, self.form.law_values(noise)])
        return Lanes(values, amplitudes @ amplitudes.mT, self.form.variances(noise), centre, spread)
