"""Everything that a fit estimates, as one vector: what a posterior draws, and what a forecast varies."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from hybridsde.arrays import Array
from hybridsde.model.equations import Equations, root_of
from hybridsde.model.noise import Noise
from hybridsde.symbolic.notation import to_text


class Draws(NamedTuple):
    """A row for each draw. Under a law, `amplitudes` repeats its RMS."""

    values: Array
    law_values: Array
    amplitudes: Array
    measurement_sd: Array


def amplitude_places(noise: Noise, states: tuple[str, ...]) -> dict[str, Array]:
    """For each number of a constant G, its name and the entries that it fills."""
    present, single = noise.amplitude != 0, np.eye(len(states), dtype=bool)
    places = {
        "scalar": {"G": single},
        "diagonal": {f"G[{state}]": np.diag(row) for state, row in zip(states, single, strict=True)},
        "full": {f"G[{states[i]},{states[j]}]": np.outer(single[i], single[j]) for i, j in np.argwhere(present)},
    }[noise.kind]
    return {} if noise.law else {name: at & present for name, at in places.items() if np.any(at & present)}


class Unknowns:
    """The drift's values, the law's, those of a constant G, and the measurement errors that were estimated.

    Attributes:
        estimate: the fitted vector.
        limits, prior: the lowest and highest values, and the means and sds of the normal priors; each (2, size).
        places: (numbers of G, d, d), the entries that each fills.
    """

    def __init__(self, equations: Equations) -> None:
        noise, states = equations.noise, equations.drift.variables.states
        self.equations, self._law = equations, noise.law
        self._named = amplitude_places(noise, states)
        self.places = np.array(list(self._named.values()), dtype=float).reshape(-1, len(states), len(states))
        self._measured = np.flatnonzero(noise.measurement_errors)
        sizes = [(noise.amplitude[at][0], noise.amplitude_errors[at][0]) for at in self._named.values()]
        sizes += [(noise.measurement_sd[i], noise.measurement_errors[i]) for i in self._measured]
        of_sizes, self._size_errors = np.reshape(sizes, (-1, 2)).T
        of_law = noise.law.values if noise.law else np.empty(0)
        self.estimate = np.concatenate([equations.values, of_law, of_sizes])
        self._ends = np.cumsum([len(equations.values), len(of_law), len(self.places)])
        self.limits, self.prior = np.split(self._beliefs(), 2)

    @property
    def names(self) -> list[str]:
        drift, states = self.equations.drift, self.equations.drift.variables.states
        return [
            *(parameter.name for parameter in drift.known.free),
            *(f"d{states[term.state]}: {to_text(term.expression)}" for term in drift.terms),
            *(parameter.name for parameter in (self._law.form.free if self._law else [])),
            *self._named,
            *(f"measurement_sd[{states[i]}]" for i in self._measured),
        ]

    @property
    def root(self) -> Array:
        """A square root of the estimate's covariance, in which the drift, the law and each size are independent."""
        of_law = root_of(self._law.covariance) if self._law else np.empty((0, 0))
        return block_diag(self.equations.root, of_law, np.diag(self._size_errors))

    def _beliefs(self) -> Array:
        """All but the stated priors are flat, those of the noise's sizes from zero up."""
        table = np.tile([[-np.inf], [np.inf], [0], [np.inf]], len(self.estimate))
        written = [(0, self.equations.drift.known), *([(self._ends[0], self._law.form)] if self._law else [])]
        for first, formulas in written:
            table[:, first : first + len(formulas.free)] = [*map(formulas.field, ("low", "high", "mean", "sd"))]
        table[0, self._ends[1] : self._ends[2]] = np.where(np.einsum("kii->k", self.places), 0, -np.inf)
        table[0, self._ends[2] :] = 0
        return table

    def split(self, vectors: Array) -> Draws:
        noise = self.equations.noise
        values, of_law, of_amplitude, of_measurement = np.split(vectors, self._ends, axis=1)
        amplitudes = np.tensordot(of_amplitude, self.places, 1) + (noise.amplitude if noise.law else 0)
        measurement_sd = np.tile(noise.measurement_sd, (len(vectors), 1))
        measurement_sd[:, self._measured] = of_measurement
        return Draws(values, of_law, amplitudes, measurement_sd)

    def at_estimate(self, count: int) -> Draws:
        return self.split(np.tile(self.estimate, (count, 1)))

    def drawn(self, count: int, rng: np.random.Generator) -> Draws:
        """From the Gaussian approximation. The noise's sizes are log-normal, so that they stay positive."""
        changes = rng.standard_normal((count, len(self.estimate))) @ self.root.T
        vectors = np.clip(self.estimate + changes, *self.limits)
        positive = np.flatnonzero(self.limits[0, self._ends[1] :] == 0)
        sizes = self._ends[1] + positive
        scales = np.maximum(self.estimate[sizes], 2 * self._size_errors[positive])
        vectors[:, sizes] = self.estimate[sizes] * np.exp(changes[:, sizes] / scales)
        return self.split(vectors)
