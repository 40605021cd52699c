"""Runs laid end to end, in the arrays that a filter steps through."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import compress
from typing import Self

import numpy as np
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.model.censoring import interval_as_normal, interval_residuals
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.observation import Innovations, Observation
from hybridsde.solvers.schedule import Schedule, schedule_of

_FIRST_ROWS = 25
_NEAR_ZERO = 1e-3  # of a column's RMS
_NUDGE = 1e-3  # of an innovation's sd


@dataclass(frozen=True)
class FilterInputs(Schedule):
    """A schedule with its measurements.

    Attributes:
        measured: (rows, columns), on the scale of the observation's signals; NaN where there is nothing to read.
        edges: as `Observation.edges` gives them.
        scored: marks the measurements that count. At a restart, those of a state with a vague prior only set it.
        zero_variances: for each column whose error is proportional, the variance of a reading or a signal that is
            exactly zero; else 0. Without it such a row would have an infinite density, and decide the whole fit.
    """

    measured: Array
    edges: Array
    scored: Array
    zero_variances: Array

    def only(self, runs: Array) -> Self:
        """Keep these `runs`, whose numbers rise."""
        if len(runs) == len(self.firsts) - 1:
            return self
        firsts = np.append(0, np.cumsum(lengths := self.firsts[runs + 1] - self.firsts[runs]))
        rows = np.repeat(self.firsts[runs] - firsts[:-1], lengths) + np.arange(firsts[-1])
        is_data = self.data_rows.take(np.searchsorted(self.data_rows, rows), mode="clip") == rows
        others = {"firsts": firsts, "data_rows": np.flatnonzero(is_data), "zero_variances": self.zero_variances}
        by_row = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in others}
        return replace(self, **others, **{name: own[rows] if len(own) else own for name, own in by_row.items()})

    def as_normal(
        self, observation: Observation, found: Innovations, values: Array, rows: slice = slice(None)
    ) -> tuple[Array, Array]:
        """Return `Observation.as_normal` for these `rows`, also where a measurement is an interval."""
        with np.errstate(all="ignore"):
            exact = found[:2] if observation.is_normal else observation.as_normal(self.measured[rows], found, values)
            if not len(self.edges):
                return exact[0], exact[1]
            steps = np.array([observation.resolution.get(i, 1) for i in range(self.measured.shape[1])])[:, None]
            within = interval_as_normal(*self._normal_scores(observation, found, values, rows), steps)
        errors, variances = np.where(np.isnan(self.edges[rows, :, :1]), exact, within)
        return errors, variances

    def as_linear(self, observation: Observation, found: Innovations, values: Array) -> tuple[Array, Array]:
        """Return `as_normal`, with each interval's error rescaled so that it moves one for one with the prediction."""
        errors, variances = self.as_normal(observation, found, values)
        if not len(self.edges):
            return errors, variances
        residuals, sds = errors / np.sqrt(variances), np.sqrt(found.variances[..., :1])
        moved, wider = self.as_normal(observation, found._replace(errors=found.errors + _NUDGE * sds), values)
        slopes = np.clip(np.abs(moved / np.sqrt(wider) - residuals)[..., :1] / _NUDGE, _NUDGE, 1)
        sds, is_exact = sds / slopes * observation.unscaling(self.measured)[..., None], np.isnan(self.edges[:, :, :1])
        return np.where(is_exact, errors, residuals * sds), np.where(is_exact, variances, sds**2)

    def standardized(self, observation: Observation, found: Innovations, values: Array) -> Array:
        """Return `Observation.standardized`, with a random residual within each interval."""
        with np.errstate(all="ignore"):
            residuals = observation.standardized(self.measured, found, values)
            if not len(self.edges):
                return residuals
            within = interval_residuals(*self._normal_scores(observation, found, values, slice(None)))
        return np.where(np.isnan(self.edges[:, :, :1]), residuals, within)

    def _normal_scores(
        self, observation: Observation, found: Innovations, values: Array, rows: slice
    ) -> tuple[Array, Array]:
        lower, upper = (
            observation.normal_scores(self.edges[rows, :, i], self.measured[rows], found, values) for i in (0, 1)
        )
        return lower, upper


def filter_inputs(model: StateSpaceModel, runs: list[Run], stops: Sequence[float] | Array = ()) -> FilterInputs:
    """Lay out the runs for the filter of `model`, on its `schedule_of`."""
    schedule, observation = schedule_of(model, runs, stops), model.observation
    values, censored = np.full((len(schedule.forcing), len(observation.columns)), np.nan), None
    values[schedule.data_rows] = np.concatenate([run.values for run in runs])
    if any(run.censored is not None for run in runs):
        censored = np.zeros(values.shape)
        censored[schedule.data_rows] = np.concatenate([run.censored for run in runs])
    measured, edges = np.array(observation.scaled(values), order="C"), observation.edges(values, censored)
    counts = np.tile((schedule.substeps > 0)[:, None], measured.shape[1])
    if model.initial.stated:
        firsts = np.flatnonzero(schedule.starts >= 0)
        counts[firsts] = _follow_from_stated(model)
        measured[np.ix_(firsts, _singular_at_start(model, measured[firsts]))] = np.nan
    elif not observation.is_normal:  # nothing checks a run's first reading, and an outlier there would refute the rest
        is_dropped = np.isnan([observation.cleaned(run[:_FIRST_ROWS]).values[0] for run in runs])
        firsts = schedule.data_rows[np.cumsum([0, *map(len, runs[:-1])])]
        measured[firsts] = np.where(is_dropped, np.nan, measured[firsts])
    if len(later := 1 + np.flatnonzero((schedule.change[:-1, -1] == 0) & (schedule.substeps[1:] > 0))):
        is_exact = ~observation.variance_function(np.ones((1, len(observation.free))))[..., 0].any(axis=0)
        measured[np.ix_(later, is_exact)] = np.nan  # an exact sensor has no replicates
    for column, state in observation.shown.items():  # beside a jump, rounding counts as a further normal error
        if state in model.jumps.places:
            edges[np.isfinite(edges[:, column]).all(axis=1), column] = np.nan
    scored, at_zero = counts & ~np.isnan(measured), _zero_variances(observation, measured)
    return FilterInputs(**vars(schedule), measured=measured, edges=edges, scored=scored, zero_variances=at_zero)


def _zero_variances(observation: Observation, measured: Array) -> Array:
    constant, _, square = observation.variance_function(np.ones((1, len(observation.free))))[..., 0]
    if not (is_proportional := (constant == 0) & (square > 0)).any():
        return np.zeros(len(constant))
    return is_proportional * (_NEAR_ZERO**2 * np.mean(np.nan_to_num(measured) ** 2, axis=0) + 1e-300)


def _follow_from_stated(model: StateSpaceModel) -> list[bool]:
    """Mark the columns that depend on no state with a vague prior."""
    vague = list(compress(model.variables.symbols, ~model.initial.is_stated))
    return [not (vague and row.has_free(*vague)) for row in model.observation.averaged or model.observation.signals]


def _singular_at_start(model: StateSpaceModel, readings: Array) -> Array:
    """Mark the columns whose first `readings` (runs, columns) would make the likelihood unbounded.

    At an exact start a reading's only variance is the sensor's. Process noise lets that go to zero at a finite cost in
    the later rows, so a start that matches the reading has an infinite density. A stated number may well be copied
    from the reading. A fitted one can match as many readings as it has parameters, and with more they all count.
    """
    observation, initial = model.observation, model.initial
    states = dict(zip(model.variables.states, model.variables.symbols, strict=False))
    stated = zip(initial.stated, initial.expressions[::2], initial.expressions[1::2], strict=True)
    exact = {states[name]: mean for name, mean, sd in stated if not (sd.is_number and sd != 0)}
    uncertain = (set(states.values()) - set(exact)) | {each.symbol for each in model.variation.varying}
    without_free_sds = np.where(observation.space.is_sd, 0, model.values_of(observation))
    (least,) = observation.variance_function(without_free_sds[None]).T  # (columns, powers of the signal)

    def is_singular(column: int, signal: Expr) -> bool:
        is_bounded = least[column].any() or column in observation.resolution or not model.amplitude.any()
        if signal.free_symbols & uncertain or is_bounded:
            return False
        fitted, own = signal.free_symbols & set(model.space.symbols), readings[:, column]
        return not fitted or len(np.unique(own[~np.isnan(own)])) <= len(fitted)

    signals = observation.averaged or observation.signals
    return np.array([is_singular(column, signal.xreplace(exact)) for column, signal in enumerate(signals)])
