"""The states behind the measurements."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run, by_run
from hybridsde.errors import DataError
from hybridsde.model.bounds import FREE, bounds_of
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.parameters import root_of
from hybridsde.solvers.compiled.simulation import Members
from hybridsde.solvers.filter_inputs import filter_inputs
from hybridsde.solvers.particle_filter import particle_filter, smoothed_moments
from hybridsde.solvers.run_effects import draw_for_run, placed
from hybridsde.solvers.smoother import draw_states, filtered, final_states, smoothed

# Rows of history that a forecast reads. A filter soon forgets, and the one in torch is slow.
_MEMORY, _TORCH_MEMORY, _PARTICLE_MEMORY = 20_000, 300, 500
_PARTICLES, _FILTERS, _MOST_FILTERS = (104, 1000), 12, 50
_REFUTED = 6  # in ln L, beside 1 for each value
_DIFFERENCE_STEP = 0.1  # standard errors
_DIRECTIONS = 12


@dataclass(frozen=True)
class Smoothed:
    """The estimated states, given all measurements. Like a `Series`, it holds lists of arrays, one a run.

    Attributes:
        mean, sd: arrays (n, d), with a column for each of `names`. `sd` includes the parameters' uncertainty.
    """

    t: list[Array]
    names: tuple[str, ...]
    mean: list[Array]
    sd: list[Array]


def smooth(model: StateSpaceModel, runs: list[Run]) -> Smoothed:
    """Estimate the states at every row: by the smoother that suits the model."""
    times, names = [run.t for run in runs], model.variables.states
    if model.observation.encoder:
        from hybridsde.analysis.latent import smoothed_states  # torch is slow to import

        means, sds = zip(*(smoothed_states(model, run) for run in runs), strict=True)
        return Smoothed(times, names, list(means), list(sds))
    if model.particles:
        return Smoothed(times, names, *(by_run(each, runs) for each in _smoothed_by_particles(model, runs)))
    if model.variation.varying:
        each = [smooth(alone, [run]) for alone, run in zip(placed(model, runs), runs, strict=True)]
        return Smoothed(times, names, [own.mean[0] for own in each], [own.sd[0] for own in each])
    mean, covariance = smoothed(filtered(model, runs))
    variance = np.maximum(np.einsum("kii->ki", covariance), 0)
    for nearby in _nearby(model) if model.is_symbolic else ():
        variance += ((smoothed(filtered(nearby, runs))[0] - mean) / _DIFFERENCE_STEP) ** 2
    return Smoothed(times, names, by_run(within_bounds(model, runs[0], mean), runs), by_run(np.sqrt(variance), runs))


def _smoothed_by_particles(model: StateSpaceModel, runs: list[Run]) -> tuple[Array, Array]:
    """Return the states' means and sds. Further filters run at drawn values, and add how far they stray."""
    inputs, rng = filter_inputs(model, runs), np.random.default_rng(0)
    values = np.vstack([model.repeated(_FILTERS), model.draw(_FILTERS, rng)])
    moments, log_likelihoods = smoothed_moments(particle_filter(model, values, runs, _count(model), rng), len(values))
    means, variances = moments[:, inputs.data_rows]
    mean, drawn = means[:, :_FILTERS].mean(axis=1), _FILTERS + _plausible(model, log_likelihoods[_FILTERS:])
    strays = np.mean((means[:, drawn] - mean[:, None]) ** 2, axis=1)
    return mean, np.sqrt(variances[:, :_FILTERS].mean(axis=1) + strays)


def first_state(model: StateSpaceModel, run: Run) -> Array:
    """Estimate the state at the first row of `run`, from all its rows."""
    return (_smoothed_by_particles(model, [run]) if model.particles else smoothed(filtered(model, [run])))[0][0]


def _last_by_particles(model: StateSpaceModel, history: Run, values: Array, rng: np.random.Generator) -> Members:
    """Run a filter for each of the first rows of `values`, and share the paths among those that are plausible."""
    own, log_likelihoods = values[: np.clip(len(values) // 8, _FILTERS, _MOST_FILTERS)], np.zeros(())
    for row in particle_filter(model, own, [history], _count(model), rng):
        log_likelihoods = log_likelihoods + row.log_density
    groups, count = np.resize(_plausible(model, log_likelihoods), len(values)), len(row.values) // len(own)
    chosen = groups * count + rng.integers(count, size=len(values))
    return Members(row.states.T[chosen], row.values[chosen])


def _count(model: StateSpaceModel) -> int:
    return int(np.clip(model.particles, *_PARTICLES))


def _plausible(model: StateSpaceModel, log_likelihoods: Array) -> Array:
    """Find the draws of the values that the data does not refute. A normal one may miss a ridge, or be unstable."""
    return np.flatnonzero(log_likelihoods >= log_likelihoods.max() - _REFUTED - len(model.values))


def within_bounds(model: StateSpaceModel, run: Run, states: Array) -> Array:
    """Raise to zero those of a Gaussian filter's `states` (n, d) that cannot be negative."""
    if not (states < 0).any():
        return states
    bounds = bounds_of(model, np.column_stack([run.filled_inputs(), run.t]), states)
    return np.where(bounds == FREE, states, np.maximum(states, 0))


def _nearby(model: StateSpaceModel) -> Iterator[StateSpaceModel]:
    """Yield the model moved a little along each independent direction of its values' error.

    The noise's values stay as they are.

    With many values, a few random directions of the same total variance stand in for them.
    """
    moving, limits = model.space.has_role("value"), model.space.limits
    moving[model.index(model.noise)] = False
    moving[model.index(model.drift)] = True
    root = np.zeros((len(moving), moving.sum()))
    root[moving] = root_of(model.covariance[np.ix_(moving, moving)])
    signs = np.random.default_rng(0).choice([-1, 1], (moving.sum(), _DIRECTIONS)) / np.sqrt(_DIRECTIONS)
    for direction in (root if moving.sum() <= _DIRECTIONS else root @ signs).T:
        values = model.values + _DIFFERENCE_STEP * direction
        if np.any(values != np.clip(values, *limits)):
            values = np.clip(model.values - _DIFFERENCE_STEP * direction, *limits)
        yield model.at(values)


def plausible_states(model: StateSpaceModel, runs: list[Run], rng: np.random.Generator) -> list[Array]:
    """Draw each row's state from the smoother's distribution.

    The smoothed mean itself would not do as the start of a window: it varies less than the state does, and
    a regression of later rows on it is biased.
    """
    return by_run(draw_states(*smoothed(filtered(model, runs)), rng), runs)


def last_row(model: StateSpaceModel, history: Run) -> int:
    """Return the last row that holds a measurement; or the first, if none does but the start is stated."""
    seen = np.flatnonzero(~np.isnan(history.values).all(axis=1))
    if not len(seen) and not model.initial.is_stated.all():
        raise DataError("The history holds no measurement to start from. Give a longer one.")
    return int(seen.max(initial=0))


def recent(model: StateSpaceModel, history: Run, rows: int) -> Run:
    """Return the last `rows` of `history`.

    All are kept if initial values hold at its beginning, or the run's random effects depend on them.
    """
    return history if model.initial.stated or model.variation.varying else history[-rows:]


def last_states(model: StateSpaceModel, history: Run, values: Array, rng: np.random.Generator) -> Members:
    """Draw any random effects, and the state at the last row of `history`, for each row of `values`."""
    history = history[: last_row(model, history) + 1]
    if model.observation.encoder:
        from hybridsde.analysis.latent import last_draws

        states, paces = last_draws(model, history, len(values), rng)
        return Members(states, values, paces)
    is_known = model.is_exact and not np.isnan(history.values[-1]).any()
    if model.particles and not is_known:
        return _last_by_particles(model, recent(model, history, _PARTICLE_MEMORY), values, rng)
    values = draw_for_run(model, history, values, rng)
    if is_known:
        return Members(within_bounds(model, history, np.tile(history.values[-1], (len(values), 1))), values)
    history = recent(model, history, 1 + (_MEMORY if model.is_compiled else _TORCH_MEMORY))
    return Members(within_bounds(model, history, draw_states(*final_states(model, history, values), rng)), values)
