"""The experiment repeated in simulation, and checks that the data looks like one of its replicas."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import fft

from hybridsde.analysis.finding import Finding
from hybridsde.analysis.paths import grid_for
from hybridsde.analysis.states import is_exact
from hybridsde.arrays import Array
from hybridsde.data.grid import pauses
from hybridsde.data.run import Run
from hybridsde.model.model import Model
from hybridsde.solvers.compiled.simulation import Members
from hybridsde.solvers.ensemble import Ensemble
from hybridsde.solvers.smoother import filtered, smoothed

_REPLICAS = 24
_MOST_SUBSTEPS, _MOST_WITH_NETWORK, _MOST_IN_TORCH = 10_000, 2000, 200
_MOST_RUNS = 20
_START_ROWS = 100
_BLOWN, _BLOWN_SHARE = 100, 0.1  # in ranges of the data, beyond it
_STRAYED, _STRAYED_SHARE = 2, 0.6
_OTHER_DENSITY, _OTHER_CORRELATION = 0.1, 0.15
_BEYOND = 1.7  # times the largest distance among the replicas


@dataclass(frozen=True)
class Replicas:
    """For each stretch of the data, paths (replicas, rows, measured states) from its start, under its inputs."""

    runs: list[Run]
    paths: list[Array]

    def measured(self, state: int) -> list[Array]:
        """For each stretch, the data and then each replica that stayed finite, with the data's gaps: (1 + k, rows)."""
        return [
            np.vstack([run.values[:, state], paths[self._finite, :, state] + 0 * run.values[:, state]])
            for run, paths in zip(self.runs, self.paths, strict=True)
        ]

    def autocorrelations(self, state: int) -> Array:
        """Array (1 + k, lags), in the order of `measured`, up to a tenth of the rows or half a stretch."""
        stretches = self.measured(state)
        lengths, mean = [rows.shape[1] for rows in stretches], np.nanmean(np.hstack(stretches), axis=1, keepdims=True)
        lags, sums = max(min(sum(lengths) // 10, max(lengths) // 2), 2), 0
        for rows in stretches:
            size = fft.next_fast_len(rows.shape[1] + lags, real=True)
            spectrum = fft.rfft(np.nan_to_num(rows - mean), size)
            sums = sums + fft.irfft(spectrum.real**2 + spectrum.imag**2, size)[:, :lags]
        return np.asarray(sums) / np.maximum(np.asarray(sums)[:, :1], 1e-300)

    @cached_property
    def _finite(self) -> Array:
        return np.all([(np.abs(paths) < 1e100).all(axis=(1, 2)) for paths in self.paths], axis=0)


def replicas_of(model: Model, runs: list[Run], seed: int) -> Replicas:
    rng, equations, found = np.random.default_rng(seed), model.equations, Replicas([], [])
    budget = _budget(model)
    for run in _stretches(runs, is_exact(model), budget):
        substeps = grid_for(equations, run.t, run.inputs, as_fitted=True).substeps
        run = run[: max(int(np.searchsorted(np.cumsum(substeps), budget)), 1) + 1]
        grid = grid_for(equations, run.t, run.filled_inputs(), as_fitted=True)
        start = run.values[0] if is_exact(model) else smoothed(filtered(model, [run[:_START_ROWS]]))[0][0]
        paths = Ensemble(model).paths(Members.at_means(equations, np.tile(start, (_REPLICAS, 1))), grid, rng)
        if equations.noise.measurement_sd.any():
            paths += equations.noise.measurement_sd * rng.standard_normal(paths.shape)
        found.runs.append(run)
        found.paths.append(paths[..., : run.values.shape[1]])
        if (budget := budget - int(grid.substeps.sum())) <= 1:
            break
    return found


def _budget(model: Model) -> int:
    """Of solver steps: what takes a moment, for this kind of model."""
    if model.equations.drift.known.external or (model.network and model.equations.noise.law):
        return _MOST_IN_TORCH
    return _MOST_WITH_NETWORK if model.network else _MOST_SUBSTEPS // max(len(model.variables.states) // 4, 1)


def _stretches(runs: list[Run], complete: bool, longest: int) -> list[Run]:
    """The longest parts between pauses, each from its first measured row, or its first `complete` one."""
    parts = []
    for run in runs[:: len(runs) // (5 * _MOST_RUNS) + 1]:
        run = run[: 2 * longest]
        for first, last in pairwise([0, *(np.flatnonzero(pauses(run.t)) + 1), len(run)]):
            seen = ~np.isnan(run.values[first:last])
            starts = first + np.flatnonzero(seen.all(axis=1) if complete else seen.any(axis=1))
            parts += [run[starts[0] : last]] if len(starts) > 1 else []
    return sorted(parts, key=len, reverse=True)[:_MOST_RUNS]


def unstable(model: Model, replicas: Replicas, runs: list[Run]) -> Iterator[Finding]:
    low, high = (
        bound.reduce(np.vstack([run.values[:: len(run) // 20_000 + 1] for run in runs])) for bound in (np.fmin, np.fmax)
    )
    ends = [(paths.min(axis=1), paths.max(axis=1)) for paths in replicas.paths]
    beyond = np.vstack([np.maximum(top - high, low - bottom) for bottom, top in ends]) / np.where(
        high > low, high - low, np.inf
    )
    beyond = np.nan_to_num(beyond, nan=np.inf)
    blown, strayed = np.mean(beyond.max(axis=1) > _BLOWN), np.mean(beyond.max(axis=1) > _STRAYED)
    if blown > _BLOWN_SHARE or strayed > _STRAYED_SHARE:
        name = model.variables.states[int(np.argmax((beyond > _STRAYED).sum(axis=0)))]
        seen = (
            f"{blown:.0%} blow up"
            if blown > _BLOWN_SHARE
            else f"{strayed:.0%} leave the data's range of {name!r} far behind"
        )
        yield Finding(
            "unstable",
            f"Of simulations from the data's start, {seen} within the data's time. Trust only short forecasts, or "
            "add what holds the state back: physics, a kept term, or another degree.",
            serious=bool(blown > _BLOWN_SHARE),  # a process that is not stationary may well stray
        )


def inconsistent(model: Model, replicas: Replicas) -> Iterator[Finding]:
    found = []
    for state, name in enumerate(model.variables.measured):
        values = np.hstack(replicas.measured(state))
        values = values[:, np.isfinite(values[0])]
        if len(values) <= _REPLICAS / 2 or values.shape[1] < 50:
            continue
        values = np.sort(values[:, :: values.shape[1] // 2000 + 1], axis=1)
        # The shape alone shows more where slow swings make each run's mean and spread its own.
        shapes = (values - values.mean(axis=1, keepdims=True)) / values.std(axis=1, keepdims=True)
        for what, curves, least in [
            ("distribution", _cumulative(values), _OTHER_DENSITY),
            ("distribution", _cumulative(shapes), _OTHER_DENSITY),
            ("autocorrelation", replicas.autocorrelations(state), _OTHER_CORRELATION),
        ]:
            distances = np.abs(curves - curves[1:].mean(axis=0)).max(axis=1)
            if distances[0] > max(least, _BEYOND * distances[1:].max()):
                found.append((distances[0] / least, what, name, distances[0]))
    if found:
        _, what, name, distance = max(found)
        yield Finding(
            "poor_self_consistency",
            f"The {what} of {name!r} differs between the data and simulations of the fit, by up to {distance:.2f}, so "
            "long forecasts will mislead. Look for a missing term or state, or a change during the recording.",
        )


def _cumulative(rows: Array) -> Array:
    """The distribution function of each sorted row, at levels that span the first two."""
    levels = np.quantile(rows[:2], np.linspace(0.02, 0.98, 25))
    return np.array([np.searchsorted(row, levels) for row in rows]) / rows.shape[1]
