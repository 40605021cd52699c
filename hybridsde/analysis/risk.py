"""The share of forecast steps that miss a tolerance, on windows of data, and bounds on its expectation."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import rel_entr

from hybridsde.analysis.paths import grid_for
from hybridsde.analysis.states import last_states, recent
from hybridsde.arrays import Array
from hybridsde.data.grid import pauses
from hybridsde.data.run import Run
from hybridsde.model.model import StateSpaceModel
from hybridsde.solvers.compiled.simulation import Members
from hybridsde.solvers.ensemble import Ensemble

_HISTORY = 20  # rows before a window, if the state has to be filtered
_BATCH = 2000  # paths at a time


class Window(NamedTuple):
    """`future` begins with the last row of `history`."""

    history: Run
    future: Run


def windows_of(model: StateSpaceModel, run: Run, horizon: int) -> list[Window]:
    """Those that share no step, start from a complete row, span no pause, and have something to score."""
    before = 0 if model.is_exact else int(np.clip(len(run) - horizon - 1, 0, _HISTORY))
    is_pause, missing = pauses(run.t), np.isnan(run.values)
    return [
        Window(recent(model, run[: k + 1], before + 1), run[k : k + horizon + 1])
        for k in range(before, len(run) - horizon, horizon + before)
        if not (missing[k].any() or is_pause[k : k + horizon].any() or missing[k + 1 : k + horizon + 1].all())
    ]


def misses(predicted: Array, future: Run, tolerance: float) -> Array:
    """The share of a window's measured rows that forecasts (..., horizon, states) miss. NaN is a miss."""
    truth = future.values[1:]
    with np.errstate(all="ignore"):
        errors = np.where(np.isnan(truth), 0, predicted[..., : truth.shape[1]] - truth)
        return np.mean(~(np.linalg.norm(errors, axis=-1) <= tolerance)[..., ~np.isnan(truth).all(axis=1)], axis=-1)


def forecast_misses(
    model: StateSpaceModel, windows: list[Window], tolerance: float, paths: int, rng: np.random.Generator
) -> Array:
    """For each window, the mean over `paths` independent paths, as `forecast` draws them; and that of their mean."""
    found = np.empty((len(windows), 2))
    for i, own in forecast_windows(model, windows, paths, rng):
        found[i] = [misses(each, windows[i].future, tolerance).mean() for each in (own, own.mean(axis=0))]
    return found


def forecast_windows(
    model: StateSpaceModel, windows: list[Window], paths: int, rng: np.random.Generator
) -> Iterator[tuple[int, Array]]:
    """Each window's index and its forecast (paths, horizon, d), in the order that is quickest."""
    for group in _alike(model, windows, max(_BATCH // paths, 1)):
        yield from zip(group, _paths(model, [windows[i] for i in group], paths, rng), strict=True)


def spread_windows(model: StateSpaceModel, runs: list[Run], horizon: int, most: int) -> list[Window]:
    """At most `most` windows that share no step, from all over the data."""
    length = horizon + (0 if model.is_exact else _HISTORY)
    ends = np.cumsum([max((len(run) - 1) // length, len(run) > horizon) for run in runs])
    windows = []
    for k in np.unique(np.linspace(0, ends[-1] - 1, min(most, ends[-1])).astype(int)):
        place = int(np.searchsorted(ends, k, side="right"))
        first = (k - (ends[place - 1] if place else 0)) * length
        windows += windows_of(model, runs[place][first : first + length + 1], horizon)
    return windows


def kl_inverse(share: float, budget: float) -> float:
    """The largest p for which the divergence kl(share ‖ p) between two coins is within `budget`."""

    def excess(p: float) -> float:
        return float(rel_entr(share, p) + rel_entr(1 - share, 1 - p)) - budget

    top = 1 - 1e-12
    return float(brentq(excess, share, top)) if share < top and excess(top) > 0 else 1.0


def _alike(model: StateSpaceModel, windows: list[Window], most: int) -> list[list[int]]:
    """Groups of windows that can be simulated together, since they have the same steps and inputs."""
    groups, timed = defaultdict(list), model.drift.uses_time or model.noise.uses("t")
    for i, (_, future) in enumerate(windows):
        clock = future.t if timed else np.diff(future.t).astype(np.float32)
        groups[clock.tobytes(), future.filled_inputs().tobytes()].append(i)
    return [group[first : first + most] for group in groups.values() for first in range(0, len(group), most)]


def _paths(model: StateSpaceModel, windows: list[Window], count: int, rng: np.random.Generator) -> Array:
    """Array (windows, count, horizon, d)."""
    values, first = model.draw(len(windows) * count, rng), windows[0].future
    shares = zip(windows, np.split(values, len(windows)), strict=True)
    each = [last_states(model, window.history, own, rng) for window, own in shares]
    members = Members(np.vstack([own.starts for own in each]), np.vstack([own.values for own in each]))
    grid = grid_for(model, first.t, first.filled_inputs(), as_fitted=True)
    paths = Ensemble(model, uncertain=True).measurements(members, grid, rng)[:, 1:]
    return paths.reshape(len(windows), count, *paths.shape[1:])
