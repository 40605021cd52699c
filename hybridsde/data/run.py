"""One run of a `Series`, with its columns in a model's order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.series import Series, default_names
from hybridsde.data.spelling import matches
from hybridsde.errors import DataError, listing


@dataclass(frozen=True)
class Run:
    """Arrays (n,), (n, states) and (n, inputs)."""

    t: Array
    values: Array
    inputs: Array

    def __len__(self) -> int:
        return len(self.t)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.t[rows], self.values[rows], self.inputs[rows])

    def filled_inputs(self) -> Array:
        """The inputs, with their gaps bridged by straight lines."""
        filled = bridged(self.t, self.inputs)
        if np.isnan(filled).any():
            raise DataError("An input has no value in one of the runs. Give it, or leave that run out.")
        return filled


def bridged(t: Array, table: Array) -> Array:
    """`table` with straight lines across each column's gaps. An empty column stays so."""
    filled = table.copy()
    for column, known in zip(filled.T, ~np.isnan(filled.T), strict=True):
        if known.any() and not known.all():
            column[~known] = np.interp(t[~known], t[known], column[known])
    return filled


def runs_of(series: Series, states: Sequence[str], inputs: Sequence[str]) -> list[Run]:
    """Columns are matched by name, or by position if the series has only the default names."""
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
    return [
        Run(t, values[:, columns], np.array([series.inputs[name][i] for name in inputs]).reshape(-1, len(t)).T)
        for i, (t, values) in enumerate(zip(series.t, series.values, strict=True))
    ]


def with_unmeasured(values: Array, states: int) -> Array:
    """Measured values (n, measured), with columns of NaN for the other states."""
    return np.pad(values, [(0, 0), (0, states - values.shape[1])], constant_values=np.nan)
