"""The states behind the measurements."""

from dataclasses import dataclass

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.errors import DataError
from hybridsde.model.model import Model
from hybridsde.solvers.smoother import draw_states, filtered, smoothed

_MEMORY = 300  # rows of history that the NumPy filter reads; a filter soon forgets, and that one is slow


@dataclass(frozen=True)
class Smoothed:
    """The estimated states, given all measurements. Like a `Series`, it holds lists of arrays, one a run.

    Attributes:
        mean, sd: arrays (n, d), with a column for each of `names`.
    """

    t: list[Array]
    names: tuple[str, ...]
    mean: list[Array]
    sd: list[Array]


def smooth(model: Model, runs: list[Run]) -> Smoothed:
    mean, covariance = smoothed(filtered(model, runs))
    sd = np.sqrt(np.maximum(np.einsum("kii->ki", covariance), 0))
    return Smoothed([run.t for run in runs], model.variables.states, _by_run(mean, runs), _by_run(sd, runs))


def plausible_states(model: Model, runs: list[Run], rng: np.random.Generator) -> list[Array]:
    """For each row, a draw from its smoothed state.

    The smoothed mean itself would not do as the start of a window: it varies less than the state does, and
    a regression of later rows on it is biased.
    """
    return _by_run(draw_states(*smoothed(filtered(model, runs)), rng), runs)


def last_states(model: Model, history: Run, count: int, rng: np.random.Generator) -> tuple[int, Array]:
    """The last measured row of `history`, and draws (count, d) from the filtered state there."""
    seen = np.flatnonzero(~np.isnan(history.values).all(axis=1))
    if not len(seen):
        raise DataError("The history holds no measurement to start from. Give a longer one.")
    last = int(seen[-1])
    if is_exact(model) and not np.isnan(history.values[last]).any():
        return last, np.tile(history.values[last], (count, 1))
    moments = filtered(model, [history[0 if model.is_symbolic else max(last - _MEMORY, 0) : last + 1]])
    return last, draw_states(np.tile(moments.mean[-1], (count, 1)), moments.covariance[-1], rng)


def is_exact(model: Model) -> bool:
    """Whether a complete row is the state."""
    return model.variables.measured == model.variables.states and not model.equations.noise.measurement_sd.any()


def _by_run(rows: Array, runs: list[Run]) -> list[Array]:
    return np.split(rows, np.cumsum([len(run) for run in runs[:-1]], dtype=int))
