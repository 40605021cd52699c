"""−2 ln L from the filter's innovations, and its quadratic approximation.

With innovations e of variances S, the gradient and the Fisher information are those of least squares on the
rows [∂e/√S | e/√S] and [∂ln S/√2 | (1 − e²/S)/√2]. The derivatives are finite differences, one lane each.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.filtering.guess import Guess
from hybridsde.inference.regression import qr_update
from hybridsde.progress import progress
from hybridsde.solvers.compiled.filter import Filter, Lanes
from hybridsde.solvers.compiled.filter_program import FilterProgram
from hybridsde.solvers.filter_inputs import FilterInputs
from hybridsde.symbolic.tape import Tape

_CHUNK = 200_000  # innovations times lanes, which keeps a chunk in the cache
_LANES_PER_THREAD = 16
_VALUE_NUDGE = 1e-7  # of the states' spread, in one step
_NOISE_NUDGE = 1e-4


class Quadratic(NamedTuple):
    """−2 ln L after a step is about `deviance` − ‖target‖² + ‖design @ step − target‖²."""

    deviance: float
    design: Array
    target: Array


@dataclass(frozen=True)
class Likelihood:
    track: FilterInputs

    @property
    def scored(self) -> Array:
        """Marks the measurements that count. Those at a restart only set the state."""
        return ~np.isnan(self.track.measured) & (self.track.substeps > 0)[:, None]

    @property
    def dt(self) -> float:
        return float(np.median(self.track.change[:-1, -1][self.track.substeps[1:] > 0]))

    def deviances(self, guesses: list[Guess]) -> Array:
        """Of guesses that share a drift; infinite where the filter diverges."""
        lanes = Lanes(*map(np.concatenate, zip(*(guess.lanes() for guess in guesses), strict=True)))
        return self.of_lanes(guesses[0].program, lanes)

    def of_lanes(self, program: FilterProgram, lanes: Lanes) -> Array:
        return self._total(sum(_deviance(*chunk) for chunk in self._chunks(program, lanes)))

    def innovations(self, guess: Guess) -> Array:
        """The innovations and their variances, (2, rows, measured states)."""
        return np.concatenate(list(self._chunks(guess.program, guess.lanes())), axis=1).reshape(2, *self.scored.shape)

    def scores(self, guess: Guess) -> Array:
        """The innovations over their sds, (rows, measured states); NaN where nothing is scored."""
        errors, variances = self.innovations(guess)
        return np.where(self.scored, errors / np.sqrt(variances), np.nan)

    def quadratic(self, guess: Guess) -> Quadratic:
        nudges = np.append(self._nudges(guess), np.full(len(guess.noise), _NOISE_NUDGE))
        lanes = guess.lanes(np.vstack([np.diag(nudges), np.zeros(guess.size)]))
        triangle, total = np.zeros((guess.size + 1, guess.size + 1), order="F"), np.zeros(1)
        for errors, variances in self._chunks(guess.program, lanes):
            error, variance = errors[:, -1:].copy(), variances[:, -1:].copy()
            total += _deviance(error, variance)
            with np.errstate(all="ignore"):
                of_errors = np.subtract(errors, error, order="F")
                of_errors[:, -1:] = -error
                of_errors /= np.sqrt(variance)
                of_variances = np.subtract(variances, variance, order="F")
                of_variances[:, -1:] = error**2 - variance
                of_variances /= np.sqrt(2) * variance
            triangle = qr_update(qr_update(triangle, of_errors), of_variances)
        deviance = self._total(total)[0] if np.isfinite(triangle).all() else np.inf
        return Quadratic(float(deviance), triangle[:-1, :-1] / nudges, triangle[:-1, -1])

    def _total(self, sums: Array | int) -> Array:
        return np.where(np.isfinite(sums), sums + self.scored.sum() * np.log(2 * np.pi), np.inf)

    def typical_points(self, guess: Guess) -> Array:
        """Points (variables, n) near the data; a hidden state is scattered about its centre."""
        rows = slice(None, None, len(self.track.guesses) // 1000 + 1)
        states = self.track.guesses[rows]
        scattered = guess.extent[0] + guess.extent[1] * np.random.default_rng(0).uniform(-1, 1, states.shape)
        return np.column_stack([np.where(np.isnan(states), scattered, states), self.track.forcing[rows]]).T

    def sensitivities(self, guess: Guess) -> Array:
        """For each value, how far a change of 1 moves the states in a step, in units of their spread."""
        drift, points = guess.drift, self.typical_points(guess)
        free, spread = len(drift.known.free), guess.extent[1]
        physics = drift.known.slopes_at(points, guess.values[:free])
        terms = Tape([term.expression for term in drift.terms], drift.variables.symbols)(points)
        slopes = [
            np.abs(physics / spread[:, None, None]).sum(0),
            np.abs(terms) / spread[[t.state for t in drift.terms], None],
        ]
        return self.dt * np.nan_to_num(np.vstack(slopes), posinf=0).mean(axis=1)

    def _nudges(self, guess: Guess) -> Array:
        sensitivities = self.sensitivities(guess)
        nudges = _VALUE_NUDGE / np.where(sensitivities > 0, sensitivities, 1)
        # A parameter inside a function must move little against itself, and not past its bound.
        curved = np.flatnonzero(~guess.drift.known.linear)
        nudges[curved] = np.minimum(nudges[curved], 1e-5 * np.abs(guess.values[curved]) + 1e-6 * nudges[curved])
        return np.where(guess.values + nudges > guess.drift.limits[1], -nudges, nudges)

    def _chunks(self, program: FilterProgram, lanes: Lanes) -> Iterator[Array]:
        """The lanes are shared among the cores, which work on the next chunk while this one is used."""
        (rows, measured), count = self.track.measured.shape, len(lanes.values)
        threads = int(np.clip(count // _LANES_PER_THREAD, 1, os.cpu_count() or 1))
        groups = zip(*(np.array_split(part, threads) for part in lanes), strict=True)
        filters = [Filter(program, Lanes(*group), self.track) for group in groups]
        length = max(_CHUNK // (measured * count), 64)
        with ThreadPoolExecutor(threads) as pool:

            def begin(first: int) -> list:
                return [pool.submit(f.advance, first, min(first + length, rows)) for f in filters if first < rows]

            pending = begin(0)
            for first in progress(range(0, rows, length), "Filtering"):
                parts = [future.result() for future in pending]
                pending = begin(first + length)
                yield parts[0] if threads == 1 else np.concatenate(parts, axis=-1)


def _deviance(errors: Array, variances: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.sum(errors**2 / variances + np.log(variances), axis=0)
