"""The rollout likelihood: the errors of forecasts up to a horizon, from origins spread over the data.

Its −2 ln L is n Σ ln(mean squared error) over the columns, where n counts the errors that are in effect independent.
Each forecast follows the rows before its origin with the filter's gains, and so knows nothing of what it forecasts.
The gains and n are those of the model that the likelihood was made for; make it again once that has moved far.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

import numpy as np
import sympy
from scipy.fft import irfft, next_fast_len, rfft
from sympy import Expr
from sympy.core.function import AppliedUndef

from hybridsde.arrays import Array
from hybridsde.data.grid import typical_step
from hybridsde.data.run import Run
from hybridsde.inference.least_squares import qr_update
from hybridsde.inference.optimiser import Quadratic
from hybridsde.model.drift import Drift
from hybridsde.model.events import Events
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.observation import Observation
from hybridsde.solvers.compiled.free_run import Windows, free_run_errors
from hybridsde.solvers.smoother import filtered
from hybridsde.symbolic.functions import call, derivative, with_signs
from hybridsde.symbolic.tape import Tape

_HISTORY = 20  # rows
_OVERLAP = 4  # forecasts that cover each row, as far as `_ROWS` allows
_ROWS = 4000
FEWEST_ERRORS = 20  # independent errors: with fewer, not even the plainest term could pay for itself
_FLOOR = 1e-4  # of a column's spread: smaller errors are the solver's
_CHUNK = 2_000_000  # errors times lanes
_DIFFERENCE_STEP = 1e-6


class RolloutLikelihood:
    """Scores models that have the observation, the step and the inputs' curve of `model`.

    Args:
        most: the most independent errors to count. Selection limits it, so that a term must matter, not just show.

    Attributes:
        count: the n above.
        memory: the rows over which the errors are correlated.
        measurements: how many errors each column has.
        targets: the row that each error belongs to.
    """

    def __init__(self, model: StateSpaceModel, runs: list[Run], horizon: int, most: float = np.inf) -> None:
        self.inputs, moments, _ = filtered(model, runs)
        self.horizon, d = horizon, len(model.variables.states)
        self._points = np.column_stack([moments.mean[:, :d], self.inputs.forcing]).T
        self._floor = _FLOOR**2 * np.nanvar(self.inputs.measured, axis=0)
        rows = _place_windows(self.inputs.substeps, self.inputs.starts, 0 if model.is_exact else _HISTORY, horizon)
        gains = self._gains(model, rows, moments.predicted_mean, moments.predicted)
        self._windows = Windows(rows, moments.predicted_mean[rows[:, 0], :, None], gains)
        self.targets = np.concatenate([np.arange(origin + 1, last + 1) for _, origin, last in rows])
        self._seen = ~np.isnan(self.inputs.measured[self.targets])
        self.measurements = np.maximum(self._seen.sum(axis=0), 1)
        self._tapes = lru_cache(maxsize=4)(self._make_tapes)
        self.memory = _correlation_rows(np.nan_to_num(self.errors(model), posinf=0, neginf=0), horizon)
        distinct = len(np.unique(self.targets[self._seen.any(axis=1)]))
        self.count = int(np.clip(distinct / self.memory, min(FEWEST_ERRORS, distinct), most))

    def errors(self, model: StateSpaceModel) -> Array:
        """Compute the forecasts' errors (targets, columns) at the model's values; zero where nothing was measured."""
        return np.concatenate([errors[..., 0] for errors in self._chunks(model, model.repeated(1))])

    def mean_squares(self, model: StateSpaceModel, values: Array) -> Array:
        """Compute each column's mean squared error, (columns, rows of `values`); infinite where a forecast diverges."""
        with np.errstate(all="ignore"):
            sums = sum(np.einsum("kcl,kcl->cl", errors, errors) for errors in self._chunks(model, values))
            return np.where(np.isfinite(sums), sums / self.measurements[:, None] + self._floor[:, None], np.inf)

    def deviances(self, model: StateSpaceModel, values: Array) -> Array:
        """Compute −2 ln L, up to a constant, for each row of `values`."""
        return self.count * np.log(self.mean_squares(model, values)).sum(axis=0)

    def typical_points(self, model: StateSpaceModel) -> Array:
        """Pick points (variables, n) along the filtered states."""
        return self._points[:, :: self._points.shape[1] // 1000 + 1]

    def quadratic(self, model: StateSpaceModel, units: Array, moving: Array | slice = slice(None)) -> Quadratic:
        """Compute the Gauss–Newton approximation at the model's values. The noise has no part in it."""
        shaping, size = np.flatnonzero(shapes_forecasts(model)), len(model.space)
        triangles = [np.zeros((len(shaping) + 1,) * 2, order="F") for _ in self.measurements]
        for rows in self.sensitivities(model):
            if not np.abs(rows).max() < 1e100:
                return Quadratic(np.inf, np.eye(size)[:, moving], np.zeros(size))
            triangles = [qr_update(own, np.asfortranarray(rows[:, i])) for i, own in enumerate(triangles)]
        squares = np.array([own[:, -1] @ own[:, -1] for own in triangles]) / self.measurements + self._floor
        weights = np.sqrt(self.count / (self.measurements * squares))
        stacked = np.vstack([weight * own[:-1] for weight, own in zip(weights, triangles, strict=True)])
        design = np.zeros((len(stacked), size))
        design[:, shaping] = stacked[:, :-1]
        return Quadratic(float(self.count * np.log(squares).sum()), design[:, moving], stacked[:, -1])

    def sensitivities(self, model: StateSpaceModel) -> Iterator[Array]:
        """Yield the forecasts' slopes by each value that shapes them, in chunks (targets, columns, ·).

        The last entry on the last axis is the forecasts' error.
        """
        moving = np.flatnonzero(shapes_forecasts(model))
        difference_steps, values = self._difference_steps(model)[moving], model.repeated(len(moving) + 1)
        values[np.arange(len(moving)), moving] += difference_steps
        for errors in self._chunks(model, values):
            with np.errstate(all="ignore"):
                errors[..., :-1] = (errors[..., -1:] - errors[..., :-1]) / difference_steps
            yield errors

    def _difference_steps(self, model: StateSpaceModel) -> Array:
        """Choose a finite-difference step for each value.

        A coefficient's moves its state a little in one step of time. Any other is small against the value's size.
        """
        space, drift, points = model.space, model.drift, self.typical_points(model)
        sizes = np.maximum(np.abs(model.values), np.where(np.isfinite(space.sd), space.sd / 100, 0))
        with np.errstate(all="ignore"):
            terms = np.nan_to_num(np.abs(drift.term_tape(points, model.drift_values)), posinf=0).mean(axis=1)
            spreads = points.std(axis=1)[[term.state for term in drift.terms]]
            sizes[drift.coefficients] = spreads / (terms * self.horizon**0.5 * typical_step(self.inputs.change[:, -1]))
        difference_steps = _DIFFERENCE_STEP * np.where((sizes > 0) & np.isfinite(sizes), sizes, 1)
        return np.where(model.values + difference_steps > space.limits[1], -difference_steps, difference_steps)

    def _chunks(self, model: StateSpaceModel, values: Array) -> Iterator[Array]:
        windows, tapes = (
            self._windows,
            self._tapes(model.drift, model.observation, model.events, tuple(model.space.symbols)),
        )
        if model.initial.stated:
            windows = windows._replace(starts=self._stated_starts(model, values))
        length, done = max(_CHUNK // (len(values) * len(self.measurements) * self.horizon), 1), 0
        for first in range(0, len(windows.rows), length):
            errors = free_run_errors(
                *tapes, values, self.inputs, Windows(*(a[first : first + length] for a in windows))
            )
            errors[~self._seen[done : (done := done + len(errors))]] = 0
            yield errors

    def _stated_starts(self, model: StateSpaceModel, values: Array) -> Array:
        """Give each window its start, which is each lane's own initial values if it begins where they hold."""
        inputs, starts = self.inputs, np.repeat(self._windows.starts, len(values), axis=2)
        means = model.initial.moments(inputs.forcing[inputs.starts >= 0], model.values_of(model.initial, values))[0]
        numbers = inputs.starts[self._windows.rows[:, 0]]
        return np.where((numbers >= 0)[:, None, None] & ~np.isnan(means[numbers]), means[numbers], starts)

    def _make_tapes(
        self, drift: Drift, observation: Observation, events: Events, symbols: tuple
    ) -> tuple[Tape, Tape, Tape]:
        arguments = [*drift.variables.symbols, *symbols]
        states = drift.variables.symbols[: len(drift.expressions)]
        rows = [self._with_ramps(with_signs(row, states), drift.variables.symbols) for row in drift.expressions]
        maps = events.expressions[len(events) :]
        return Tape(rows, arguments), Tape(observation.signals, arguments), Tape(maps, arguments)

    def _with_ramps(self, row: Expr, variables: list[sympy.Symbol]) -> Expr:
        """Replace each sign by a ramp about one substep wide, since a finite difference cannot see a jump move."""
        ramps = {}
        for sign in (f for f in row.atoms(AppliedUndef) if f.func.__name__ == "sign"):
            if sign.free_symbols <= set(variables):
                steps = np.diff(Tape(sign.args, variables)(self._points)[0])[self.inputs.substeps[1:] > 0]
                width = float(np.sqrt(np.nanmean(steps**2)) / np.median(self.inputs.substeps))
                ramps[sign] = call("max", call("min", sign.args[0] / width, 1), -1) if width > 0 else sign
        return row.xreplace(ramps)

    def _gains(self, model: StateSpaceModel, rows: Array, means: Array, covariances: Array) -> Array:
        """Compute the Kalman gains P Hᵀ (H P Hᵀ + R)⁻¹ at the rows of each window's history."""
        states, signals = model.variables.symbols[: means.shape[1]], model.observation.signals
        history = np.minimum(rows[:, :1] + np.arange(np.max(rows[:, 1] - rows[:, 0]) + 1), rows[:, 1:2]).ravel()
        tape = Tape(
            [*signals, *(derivative(signal, state) for signal in signals for state in states)],
            model.variables.symbols + model.space.symbols,
        )
        found = tape(np.column_stack([means[history], self.inputs.forcing[history]]).T, model.values).T
        level, slopes = found[:, : len(signals)], found[:, len(signals) :].reshape(len(history), len(signals), -1)
        slopes = slopes * ~np.isnan(self.inputs.measured[history, :, None])
        a, b, c = model.observation.variance_function(model.values_of(model.observation)[None])[..., 0]
        error = (a + b * level + c * level**2 + 1e-10 * self._floor)[:, None] * np.eye(len(signals))
        crossed = slopes @ covariances[history]
        gains = np.linalg.solve(crossed @ slopes.mT + error, crossed).mT
        return np.ascontiguousarray(gains.reshape(len(rows), -1, *gains.shape[1:]))


def shapes_forecasts(model: StateSpaceModel) -> Array:
    """Mark the values on which a forecast without noise depends."""
    symbols = {*model.drift.symbols, *model.initial.symbols, *model.events.symbols}
    symbols = symbols.union(*(signal.free_symbols for signal in model.observation.signals))
    return np.array([symbol in symbols for symbol in model.space.symbols], dtype=bool)


def _place_windows(substeps: Array, starts: Array, history: int, horizon: int) -> Array:
    """Choose the first row, the origin and the last row of each window. No window crosses a restart of the filter."""
    edges, found = np.append(np.flatnonzero(substeps == 0), len(substeps)), []
    overlap = np.clip(_ROWS / len(substeps), 1, _OVERLAP)
    for first, end in ((first, end) for first, end in pairwise(edges) if end > first + 1):
        earliest = first + (0 if starts[first] >= 0 else min(history, (end - first) // 4))
        latest = max(end - 1 - horizon, earliest)
        count = int(np.ceil(overlap * (latest - earliest) / horizon)) + 1
        for origin in np.unique(np.linspace(earliest, latest, count).round().astype(np.int64)):
            found.append((max(origin - history, first), origin, min(origin + horizon, end - 1)))
    return np.array(found, dtype=np.int64)


def _correlation_rows(errors: Array, horizon: int) -> float:
    """Estimate how many correlated errors count as one, by Bartlett's 1 + 2 Σ ρ².

    That assumes sensitivities which resemble the errors.
    """
    length, lags = next_fast_len(2 * len(errors)), min(horizon, len(errors) // 4 + 1)
    covariances = irfft(np.abs(rfft(errors / (np.abs(errors).max(axis=0) + 1e-300), length, axis=0)) ** 2, length, 0)
    return float(np.mean(1 + 2 * np.sum((covariances[1:lags] / (covariances[0] + 1e-300)) ** 2, axis=0)))
