"""−2 ln L from the filter's innovations, and its quadratic approximation.

With innovations e of variances S, the gradient and the Fisher information are those of least squares on the
rows [∂e/√S | e/√S] and [∂ln S/√2 | (1 − e²/S)/√2]. The derivatives are finite differences, one lane each.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.grid import typical_step
from hybridsde.data.run import Run
from hybridsde.inference.least_squares import qr_update
from hybridsde.inference.likelihoods.filter_steps import filter_steps
from hybridsde.inference.likelihoods.steps import Steps
from hybridsde.inference.optimiser import Quadratic
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.noise_law import StateDependentDiffusion
from hybridsde.progress import progress
from hybridsde.solvers.compiled.jumps import JumpInputs
from hybridsde.solvers.compiled.kernel import CORES, in_place
from hybridsde.solvers.compiled.simd import WIDTH
from hybridsde.solvers.filter_inputs import FilterInputs, filter_inputs
from hybridsde.solvers.filters import filter_for

if TYPE_CHECKING:
    from hybridsde.solvers.compiled.filter import Filter
    from hybridsde.solvers.torch.chunked_filter import TorchFilter

_CHUNK = 50_000  # innovations times lanes, which keeps a chunk in the cache
_LANES_PER_THREAD = 16
_DRIFT_DIFFERENCE_STEP = 1e-7  # of the states' spread, in one step
_NOISE_DIFFERENCE_STEP = 1e-4  # of a variance
_RELATIVE_DIFFERENCE_STEP = 1e-6
_LEAST_EFFECT = 1e-9  # on a standardised innovation, below which a difference is mostly rounding
_SAMPLER_DIFFERENCE_STEP = 1e-3  # standard errors. The sampler is exact whatever the gradient's error.


class FilterLikelihood:
    """The likelihood of `runs` for models that have the observation, the start and the step of `model`."""

    def __init__(self, model: StateSpaceModel, runs: list[Run]) -> None:
        self.runs, self.step, self.form = runs, model.step, model

    @cached_property
    def inputs(self) -> FilterInputs:
        """The runs as the filter reads them."""
        return filter_inputs(self.form, self.runs)

    @cached_property
    def count(self) -> int:
        """How many rows have a measurement that counts."""
        return max(int(self.inputs.scored.any(axis=1).sum()), 2)

    @cached_property
    def measurements(self) -> int:
        """How many measurements count."""
        return int(self.inputs.scored.sum())

    @cached_property
    def dt(self) -> float:
        """The median step."""
        return typical_step(self.inputs.change[:-1, -1][self.inputs.substeps[1:] > 0])

    def deviances(self, model: StateSpaceModel, values: Array, extents: Array | None = None) -> Array:
        """Compute −2 ln L for each row of `values`.

        It is infinite where the filter diverges. `extents` are as in `Filter`.
        """
        return self._total(sum(_deviance(*chunk) for chunk in self._chunks(model, values, extents)))

    def innovations(self, model: StateSpaceModel) -> Array:
        """Run the filter, and return the innovations and their variances as a normal has them, (2, measurements)."""
        return np.concatenate(list(self._chunks(model, model.repeated(1))), axis=1)[..., 0]

    def log_densities(self, model: StateSpaceModel) -> Array:
        """See `Likelihood.log_densities`."""
        return self._log_densities(self._filters(model))

    def _log_densities(self, filters: "Iterator[Filter | TorchFilter]") -> Array:
        parts = [running.advance(0, len(running.inputs.measured)) for running in filters]
        (errors, variances), scored = np.concatenate(parts, axis=1)[..., 0], self.inputs.scored
        each = -(errors**2 / variances + np.log(2 * np.pi * variances)) / 2
        found = np.bincount(np.nonzero(scored)[0], each, len(scored))
        return np.where(scored.any(axis=1), found, np.nan)[self.inputs.data_rows]

    def standardized_residuals(self, model: StateSpaceModel) -> Array:
        """Standardise the innovations. Returns (rows, columns), with NaN where nothing is scored."""
        parts = []
        for running in self._filters(model):
            found = running.innovations(0, len(running.inputs.measured))
            residuals = running.inputs.standardized(model.observation, found, running.of_observation)
            parts.append(JumpInputs.of(model, running.values, running.inputs).standardized(found, residuals))
        return np.where(self.inputs.scored, np.concatenate(parts)[..., 0], np.nan)

    def _filters(self, model: StateSpaceModel) -> "Iterator[Filter | TorchFilter]":
        """Yield the filters, of one lane, that cover the runs in turn."""
        yield filter_for(model)(model, model.repeated(1), self.inputs)

    def steps(self, model: StateSpaceModel) -> Steps:
        """See `Likelihood.steps`."""
        return filter_steps(model, self.runs)

    def density(self, model: StateSpaceModel) -> partial[tuple[float, Array]]:
        """See `Likelihood.density`."""
        return partial(self._slopes, model)

    def _slopes(self, model: StateSpaceModel, values: Array, directions: Array) -> tuple[float, Array]:
        deviances = self.deviances(model, np.vstack([values, values + _SAMPLER_DIFFERENCE_STEP * directions.T]))
        return float(deviances[0]), (deviances[1:] - deviances[0]) / _SAMPLER_DIFFERENCE_STEP

    def quadratic(self, model: StateSpaceModel, units: Array, moving: Array | slice = slice(None)) -> Quadratic:
        """Approximate −2 ln L at the model's values by a quadratic in those that are `moving`.

        `units` are those of `NoiseScales`.
        """
        return self._by_differences(model, units, moving, partial(self._differences, model, moving))

    @np.errstate(over="ignore")  # a poor trial's slopes may be vast
    def _by_differences(
        self, model: StateSpaceModel, units: Array, moving: Array | slice, differences: Callable[[Array], Quadratic]
    ) -> Quadratic:
        """Choose the steps for `differences`, lengthen those that have no effect, and divide its result by them."""
        difference_steps, guessed = (each[moving] for each in self._difference_steps(model, units))
        for _ in range(4):
            found, used = differences(difference_steps), difference_steps
            too_small = guessed & (np.linalg.norm(found.design, axis=0) < _LEAST_EFFECT * np.sqrt(self.measurements))
            if not (too_small.any() and np.isfinite(found.deviance)):
                break
            difference_steps = np.where(too_small, 1e4 * used, used)
        return found._replace(design=found.design / used)

    def _differences(self, model: StateSpaceModel, moving: Array | slice, difference_steps: Array) -> Quadratic:
        """Compute the quadratic by finite differences, in units of the `difference_steps`."""
        roots, total = self._further_roots(model)[moving] * difference_steps, np.zeros(1)
        triangle = np.asfortranarray(np.diag(np.append(roots, 0)))
        for errors, variances in self._chunks(model, shifted_values(model, difference_steps, moving)):
            total += _deviance(errors[:, -1:], variances[:, -1:])
            if len(errors):
                triangle = qr_update(triangle, information_rows(model, errors, variances))
        deviance = self._total(total)[0] if np.isfinite(triangle).all() else np.inf
        return Quadratic(float(deviance), triangle[:-1, :-1], triangle[:-1, -1])

    def _further_roots(self, model: StateSpaceModel) -> Array:
        """Return the root of the information about each value that the innovations do not show."""
        found, observation = np.zeros(len(model.values)), model.observation
        found[model.index(observation)] = self.count * observation.information(model.values_of(observation))
        return np.sqrt(found)

    def _total(self, sums: Array | int) -> Array:
        return np.where(np.isfinite(sums), sums + self.measurements * np.log(2 * np.pi), np.inf)

    def typical_points(self, model: StateSpaceModel) -> Array:
        """Pick points (variables, n) near the data. A hidden state is scattered about its centre."""
        rows = slice(None, None, len(self.inputs.guesses) // 1000 + 1)
        states = self.inputs.guesses[rows]
        scattered = model.extent[0] + model.extent[1] * np.random.default_rng(0).uniform(-1, 1, states.shape)
        return np.column_stack([np.where(np.isnan(states), scattered, states), self.inputs.forcing[rows]]).T

    def sensitivities(self, model: StateSpaceModel) -> Array:
        """Measure how far a change of 1 in each of the drift's values moves the states in a step, in their spreads."""
        drift, points, spread = model.drift, self.typical_points(model), model.extent[1]
        slopes = np.zeros((len(drift.free), points.shape[1]))
        for part in [drift.known, drift.sparse] if drift.constants else [drift.known]:
            own = part.slopes_at(points, model.values_of(part))
            slopes[model.index(part)] += np.abs(own / spread[:, None, None]).sum(axis=0)
        terms = drift.term_tape(points, model.drift_values)
        slopes[drift.coefficients] = np.abs(terms) / spread[[term.state for term in drift.terms], None]
        return self.dt * np.nan_to_num(slopes, posinf=0).mean(axis=1)

    def _difference_steps(self, model: StateSpaceModel, units: Array) -> tuple[Array, Array]:
        """Choose a finite-difference step for each value, and mark those that are guessed from its size alone."""
        drift, noise, sizes = model.drift, model.noise, np.abs(model.values)
        with np.errstate(divide="ignore"):
            difference_steps = _NOISE_DIFFERENCE_STEP * units
            difference_steps[: len(drift.free)] = _DRIFT_DIFFERENCE_STEP / self.sensitivities(model)
            if isinstance(noise, StateDependentDiffusion):
                changes = noise.relative_slopes(self.typical_points(model), model.values_of(noise))
                own = model.index(noise)
                difference_steps[own] = np.minimum(difference_steps[own], _NOISE_DIFFERENCE_STEP / 2 / changes)
        guessed = np.isinf(difference_steps)
        difference_steps[guessed] = _RELATIVE_DIFFERENCE_STEP * np.where(sizes > 0, sizes, 1)[guessed]
        # A parameter inside a function must move little against itself, and not past its bound.
        curved = np.ones(drift.coefficients.start, dtype=bool)
        curved[: len(drift.known.free)] = ~drift.known.linear | bool(model.initial.stated or model.events.free)
        curved = np.flatnonzero(curved)
        difference_steps[curved] = np.minimum(
            difference_steps[curved], 1e-5 * sizes[curved] + 1e-6 * difference_steps[curved]
        )
        # Beside a rate that is far faster than the steps, a difference that suits them would be lost to rounding.
        least = _RELATIVE_DIFFERENCE_STEP if model.stiff else 1e-3 * _RELATIVE_DIFFERENCE_STEP
        inner = slice(drift.coefficients.start)
        difference_steps[inner] = np.maximum(difference_steps, least * sizes)[inner]
        is_free = model.space.limits[0] <= 0  # on a logarithmic scale, no effect means that the likelihood is flat
        guessed[len(drift.free) :] &= is_free[len(drift.free) :]
        guessed[: len(drift.free)] = False
        overshoots = model.values + difference_steps > model.space.limits[1]
        return np.where(overshoots, -difference_steps, difference_steps), guessed

    def _chunks(
        self, model: StateSpaceModel, values: Array, extents: Array | None = None
    ) -> Iterator[tuple[Array, ...]]:
        """Yield the innovations and their variances, a chunk of rows at a time.

        The lanes are shared among the cores, which work on the next chunk while this one is used.
        """
        (rows, columns), count = self.inputs.measured.shape, len(values)
        kind, cores = filter_for(model), CORES if model.is_compiled else 1  # torch holds the GIL
        share = WIDTH * math.ceil(count / np.clip(count // _LANES_PER_THREAD, 1, cores) / WIDTH)
        groups = [slice(first, first + share) for first in range(0, count, share)]
        filters = [kind(model, values[own], self.inputs, None if extents is None else extents[own]) for own in groups]
        length = max(_CHUNK // (columns * max(count, WIDTH)), 64)
        if len(filters) == 1:
            for first in progress(range(0, rows, length), "Filtering"):
                yield filters[0].advance(first, min(first + length, rows))
            return
        with ThreadPoolExecutor(len(filters)) as pool:

            def begin(first: int) -> list:
                return [pool.submit(f.advance, first, min(first + length, rows)) for f in filters if first < rows]

            pending = begin(0)
            for first in progress(range(0, rows, length), "Filtering"):
                parts = [future.result() for future in pending]
                pending = begin(first + length)
                yield parts[0] if len(parts) == 1 else tuple(map(np.hstack, zip(*parts, strict=True)))


def shifted_values(model: StateSpaceModel, difference_steps: Array, moving: Array | slice) -> Array:
    """Return a row of values for each of the `difference_steps` of those that are `moving`, and last the model's."""
    steps = np.zeros((len(difference_steps) + 1, len(model.space)))
    steps[:-1, moving] = np.diag(difference_steps)
    return model.space.unsquared(model.space.squared(model.values) + steps)


def information_rows(model: StateSpaceModel, errors: Array, variances: Array) -> Array:
    """Build one or two rows of least squares for each measurement, from the lanes of `shifted_values`."""
    return (_score_rows if model.jumps.states else _fisher_rows)(errors, variances)


def _fisher_rows(errors: Array, variances: Array) -> Array:
    """Build the rows of this module's docstring, from the differences of each lane from the last."""
    columns = np.empty((errors.shape[1], 2 * len(errors)))
    _fill_fisher_columns(errors, variances, columns)
    return columns.T


@in_place
def _fill_fisher_columns(errors: Array, variances: Array, columns: Array) -> None:
    count, last = len(errors), len(columns) - 1
    for k in range(count):
        error, variance = errors[k, last], variances[k, last]
        by_error, by_variance = 1 / np.sqrt(variance), np.sqrt(0.5) / variance
        for lane in range(last):
            columns[lane, 2 * k] = (errors[k, lane] - error) * by_error
            columns[lane, 2 * k + 1] = (variances[k, lane] - variance) * by_variance
        columns[last, 2 * k], columns[last, 2 * k + 1] = -error * by_error, (error**2 - variance) * by_variance


def _score_rows(errors: Array, variances: Array) -> Array:
    """Build rows of scores for a mixture, whose information is their outer product."""
    with np.errstate(all="ignore"):
        scores = np.asfortranarray(-(errors**2 / variances + np.log(variances)) / 2)
        scores -= scores[:, -1:].copy()
    scores[:, -1] = 1
    return scores


def _deviance(errors: Array, variances: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.sum(errors**2 / variances + np.log(variances), axis=0)
