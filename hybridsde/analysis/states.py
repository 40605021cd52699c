"""The states behind the measurements."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.errors import DataError
from hybridsde.model.model import Model
from hybridsde.model.unknowns import Draws
from hybridsde.solvers.smoother import draw_states, filtered, final_states, smoothed

# Rows of history that a forecast reads. A filter soon forgets, and the one in NumPy is slow.
_MEMORY, _NUMPY_MEMORY = 20_000, 300
_NUDGE = 0.1  # standard errors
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


def smooth(model: Model, runs: list[Run]) -> Smoothed:
    if model.codec:
        from hybridsde.analysis.latent import encoded  # torch is slow to import

        means, sds = zip(*(encoded(model.codec, run) for run in runs), strict=True)
        return Smoothed([run.t for run in runs], model.variables.states, list(means), list(sds))
    mean, covariance = smoothed(filtered(model, runs))
    variance = np.maximum(np.einsum("kii->ki", covariance), 0)
    for nearby in _nearby(model) if model.is_symbolic else ():
        variance += ((smoothed(filtered(nearby, runs))[0] - mean) / _NUDGE) ** 2
    sd = np.sqrt(variance)
    return Smoothed([run.t for run in runs], model.variables.states, _by_run(mean, runs), _by_run(sd, runs))


def _nearby(model: Model) -> Iterator[Model]:
    """The model moved a little along each independent direction of its values' error.

    With many values, a few random directions of the same total variance stand in for them.
    """
    equations, count = model.equations, len(model.equations.values)
    signs = np.random.default_rng(0).choice([-1, 1], (count, _DIRECTIONS)) / np.sqrt(_DIRECTIONS)
    for direction in (equations.root if count <= _DIRECTIONS else equations.root @ signs).T:
        values = equations.values + _NUDGE * direction
        if np.any(values != np.clip(values, *equations.drift.limits)):
            values = np.clip(equations.values - _NUDGE * direction, *equations.drift.limits)
        yield Model(replace(equations, values=values))


def plausible_states(model: Model, runs: list[Run], rng: np.random.Generator) -> list[Array]:
    """For each row, a draw from its smoothed state.

    The smoothed mean itself would not do as the start of a window: it varies less than the state does, and
    a regression of later rows on it is biased.
    """
    return _by_run(draw_states(*smoothed(filtered(model, runs)), rng), runs)


def last_row(history: Run) -> int:
    seen = np.flatnonzero(~np.isnan(history.values).all(axis=1))
    if not len(seen):
        raise DataError("The history holds no measurement to start from. Give a longer one.")
    return int(seen[-1])


def last_states(model: Model, history: Run, draws: Draws, rng: np.random.Generator) -> tuple[int, Array]:
    """The last measured row of `history`, and for each of the `draws` a draw from the filtered state there."""
    last = last_row(history)
    if is_exact(model) and not np.isnan(history.values[last]).any():
        return last, np.tile(history.values[last], (len(draws.values), 1))
    recent = history[max(last - (_MEMORY if model.is_symbolic else _NUMPY_MEMORY), 0) : last + 1]
    return last, draw_states(*final_states(model, recent, draws), rng)


def is_exact(model: Model) -> bool:
    """Whether a complete row is the state."""
    return model.variables.measured == model.variables.states and not model.equations.noise.measurement_sd.any()


def _by_run(rows: Array, runs: list[Run]) -> list[Array]:
    return np.split(rows, np.cumsum([len(run) for run in runs[:-1]], dtype=int))
