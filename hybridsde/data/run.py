"""One run of a `Series`, with its columns in a model's order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.blocks import blocks, gathered, slices
from hybridsde.data.clock import Clock
from hybridsde.data.grid import typical_step
from hybridsde.data.series import Series, default_names
from hybridsde.data.spelling import matches
from hybridsde.errors import DataError, listing


@dataclass(frozen=True)
class Run:
    """Arrays (n,), (n, states) and (n, inputs).

    Attributes:
        spline_coefficients: those of the inputs, if they are known from the longer run that this was cut from.
        censored: as in a `Series`, if any value is.
        event_changes: what events add to each value right after its row; NaN where that is not known.
    """

    t: Array
    values: Array
    inputs: Array
    spline_coefficients: Array | None = None
    censored: Array | None = None
    event_changes: Array | None = None

    def __len__(self) -> int:
        return len(self.t)

    def __getitem__(self, rows: slice) -> Self:
        whole = self.spline_coefficients
        spline = None if whole is None or getattr(rows, "step", 0) is not None else whole[rows]
        marks = (None if each is None else each[rows] for each in (self.censored, self.event_changes))
        return type(self)(self.t[rows], self.values[rows], self.inputs[rows], spline, *marks)

    def without_replicates(self) -> Self:
        """Return a row for each time: the last one there, with the means of the values."""
        if (is_last := np.diff(self.t, append=np.inf) > 0).all():
            return self
        firsts = np.flatnonzero(np.append(True, is_last[:-1]))
        sums = np.add.reduceat(np.nan_to_num(self.values), firsts)
        counts = np.add.reduceat(1.0 * ~np.isnan(self.values), firsts)
        return replace(self[is_last], values=sums / np.where(counts, counts, np.nan))  # type: ignore[index]

    def filled_inputs(self) -> Array:
        """Return the inputs, with their gaps bridged by straight lines."""
        filled = bridged(self.t, self.inputs)
        if np.isnan(filled).any():
            raise DataError("An input has no value in one of the runs. Give it, or leave that run out.")
        return filled


def bridged(t: Array, table: Array) -> Array:
    """Fill each column's gaps by linear interpolation in `t`. An empty column stays empty."""
    filled = table.copy()
    for column, known in zip(filled.T, ~np.isnan(filled.T), strict=True):
        if known.any() and not known.all():
            column[~known] = np.interp(t[~known], t[known], column[known])
    return filled


def runs_of(series: Series, states: Sequence[str], inputs: Sequence[str], clock: Clock | None = None) -> list[Run]:
    """Split a series into runs with these columns, matched by name, or by position if it has only default names.

    With a `clock`, their times are counted on that.
    """
    if not isinstance(series, Series):
        raise DataError(f"Expected a Series, not {type(series).__name__}. Use hs.Series(values, t=...).")
    unnamed = series.names == default_names(len(states)) and set(series.names) != set(states)
    names = list(states) if unnamed else series.names
    columns = [column for state in states for column in matches(state, names)[:1]]
    if len(set(columns)) < len(states) or not set(inputs) <= set(series.inputs):
        raise DataError(
            f"The model needs the states {listing(states)} and the inputs {listing(inputs)}, but the data has "
            f"{listing(names)} and {listing(series.inputs)}. Choose or rename its columns."
        )
    runs, is_as_stored = [], columns == list(range(len(series.names)))
    for i, (t, values) in enumerate(zip(series.on_clock(clock).t, series.values, strict=True)):
        values = values if is_as_stored else _side_by_side([values[:, j] for j in columns], len(t))
        signals = _side_by_side([series.inputs[name][i] for name in inputs], len(t))
        runs.append(Run(t, values, signals, censored=series.censored[i][:, columns] if series.censored else None))
    return runs


def as_series(runs: list[Run], states: Sequence[str], inputs: Sequence[str]) -> Series:
    """Turn runs back into a `Series` with these names."""
    signals = {name: [run.inputs[:, j] for run in runs] for j, name in enumerate(inputs)}
    values, t, censored = zip(*((run.values, run.t, run.censored) for run in runs), strict=True)
    return Series(values, None, t, states, signals, censored=None if censored[0] is None else censored, replicates=True)


def _side_by_side(columns: list[Array], rows: int) -> Array:
    if not columns:
        return np.empty((rows, 0))
    parts = (np.column_stack([column[part] for column in columns]) for part in slices(rows))
    return gathered(parts, (rows, len(columns)))


def end_to_end(runs: list[Run]) -> Run:
    """Concatenate the runs. Time starts again wherever one of them does."""
    if len(runs) == 1:
        return runs[0]
    parts = zip(*((run.t, run.values, run.inputs) for run in runs), strict=True)
    t, values, inputs = (gathered(blocks(*each), (sum(map(len, runs)), *each[0].shape[1:])) for each in parts)
    changes = [run.event_changes for run in runs if run.event_changes is not None]
    return Run(t, values, inputs, event_changes=np.concatenate(changes) if changes else None)


def by_run(rows: Array, runs: list[Run]) -> list[Array]:
    """Split the rows of all runs into those of each."""
    return np.split(rows, np.cumsum([len(run) for run in runs[:-1]], dtype=int))


def median_step(runs: list[Run]) -> float:
    """Return the median step between rows that differ in time; of a sample of them, if there are very many."""
    stride = sum(map(len, runs)) // 100_000 * 2 + 1
    return typical_step(np.concatenate([run.t[1::stride] - run.t[:-1:stride] for run in runs]))


def with_unmeasured(values: Array, states: int) -> Array:
    """Pad measured values (n, measured) with columns of NaN for the other states."""
    return np.pad(values, [(0, 0), (0, states - values.shape[1])], constant_values=np.nan)
