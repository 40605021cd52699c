"""`read`: give each column of a file its role, and make a `Series`."""

import numbers
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from hybridsde.arrays import Array
from hybridsde.data.delimited import TIME_NAME, read_cells
from hybridsde.data.grid import restore_grid
from hybridsde.data.series import Series, default_names
from hybridsde.errors import ConfigError, DataError, doubt, is_number, listing, require_choice, unknown

Column = str | int


def read(
    path: str | os.PathLike[str],
    *,
    time: Column | None = None,
    dt: float | None = None,
    states: Sequence[Column] | Column | None = None,
    inputs: Sequence[Column] | Column | None = None,
    group: Column | None = None,
    layout: str = "table",
    names: Sequence[str] | None = None,
) -> Series:
    """Read a `Series` from delimited text. Columns are given by name, or by index from 0 (-1 is the last).

    Args:
        path: a file separated by commas, semicolons, tabs or spaces, with or without a header.
        time: the time column. Without it or `dt`, a column that is evidently time is used.
        dt: the step between rows. It overrides the time column.
        states: the state columns; by default, all columns with no other role.
        inputs: the columns of control inputs.
        group: the column that says which run a row belongs to.
        layout: `table` (a column is a state), `columns` (a column is a run of one state) or `rows`
            (a row is a run of one state; `time`, `states` and `inputs` then mean rows).
        names: names for the states, in place of the header's.
    """
    require_choice("layout", layout, ("table", "columns", "rows"))
    cells = read_cells(Path(path).expanduser(), labelled_rows=layout == "rows")
    table = _Table(_transposed(cells) if layout == "rows" else cells)
    grouping, driving, chosen = table.find(group), table.find(inputs), table.find(states)
    runs = table.runs(grouping)
    taken = grouping + driving + chosen
    timing = table.find(time) or table.evident_time(taken, runs[0], dt)
    if not timing and dt is None:
        raise DataError(
            f"No column of {path} is evidently time. Name it with time= (a name or an index), or give the "
            f"step between rows with dt=. The columns are: {listing(table.labels)}."
        )
    if timing and dt is not None:
        table.doubt_restarts(timing[0], runs)
    table.require_one_role_each(taken + timing)
    chosen = chosen or table.numeric_columns(besides=taken + timing)
    values = np.column_stack([table.numbers(column) for column in chosen])
    if layout == "table":
        pieces = [(rows, values[rows]) for rows in runs]
        names = names or table.names(chosen, default_names(len(chosen)))
    else:
        pieces = [_trimmed(rows, column[rows]) for rows in runs for column in values.T]
    signals = [table.numbers(column) for column in driving]
    input_names = table.names(driving, ["u"] if len(driving) == 1 else [f"u{i}" for i in driving])
    stamps = table.numbers(timing[0]) if dt is None else None
    return Series(
        [run for _, run in pieces],
        dt=dt,
        t=None if stamps is None else [stamps[rows] for rows, _ in pieces],
        names=names,
        inputs={name: [u[rows] for rows, _ in pieces] for name, u in zip(input_names, signals, strict=True)},
    )


class _Table:
    """Cells whose columns are looked up by label or index, and from then on known by index."""

    def __init__(self, cells: pd.DataFrame) -> None:
        # Trailing separators leave empty, unnamed columns, which must not count as "the last".
        while cells.shape[1] > 1 and not _is_name(cells.columns[-1]) and cells.iloc[:, -1].isna().all():
            cells = cells.iloc[:, :-1]
        self.cells = cells
        self.labels = list(cells.columns)

    def find(self, wanted: Sequence[Column] | Column | None) -> list[int]:
        if wanted is None:
            return []
        several = isinstance(wanted, Sequence | np.ndarray) and not isinstance(wanted, str)
        return [self._index(column) for column in (wanted if several else [wanted])]  # type: ignore[union-attr]

    def _index(self, column: object) -> int:
        if isinstance(column, numbers.Integral) and not isinstance(column, bool):
            if not -len(self.labels) <= int(column) < len(self.labels):
                raise DataError(f"There is no column {column}: they run from 0 to {len(self.labels) - 1}.")
            return int(column) % len(self.labels)
        if self.labels.count(column) > 1:
            raise DataError(f"The column name {column!r} is used twice. Give the column by its index.")
        if column in self.labels:
            return self.labels.index(column)
        if not any(map(_is_name, self.labels)):
            raise DataError(f"Unknown column {column!r}: the file has no header. Give an index, from 0.")
        raise DataError(unknown("column", column, self.labels))

    def names(self, columns: list[int], fallback: list[str]) -> list[str]:
        labels = [self.labels[column] for column in columns]
        return labels if all(map(_is_name, labels)) else fallback

    def numbers(self, column: int) -> Array:
        cells = self.cells.iloc[:, column]
        values = self._coerced(column)
        unreadable = np.isnan(values) & cells.notna().to_numpy()
        if unreadable.any():
            row = int(np.argmax(unreadable))
            raise DataError(
                f"Column {self.labels[column]!r} holds {cells.iloc[row]!r} in row {row + 1} of the data, "
                "which is not a number. Write numbers with a decimal point and leave missing values empty, "
                "or choose other columns with time= and states=."
            )
        return values

    def _coerced(self, column: int) -> Array:
        return pd.to_numeric(self.cells.iloc[:, column], errors="coerce").to_numpy(float, na_value=np.nan)

    def runs(self, grouping: list[int]) -> list[Array]:
        """The rows of each run, in the order of first appearance. Empty rows at the end are padding."""
        length = len(self.cells) - int(np.argmax(self.cells.notna().any(axis=1).to_numpy()[::-1]))
        if not grouping:
            return [np.arange(length)]
        keys = self.cells.iloc[:length, grouping].set_axis(grouping, axis=1)
        if keys.isna().any(axis=None):
            row = keys.isna().any(axis=1).argmax()
            raise DataError(f"The group column is empty in row {row + 1} of the data. Fill in every row.")
        return sorted(keys.groupby(grouping).indices.values(), key=lambda rows: rows[0])

    def evident_time(self, taken: list[int], rows: Array, dt: float | None) -> list[int]:
        """The one column that is named like time or, failing that, the only one to rise, in equal steps."""
        free = {i: self._coerced(i)[rows] for i, label in enumerate(self.labels) if i not in taken and label != ""}
        named = [i for i in free if TIME_NAME.fullmatch(str(self.labels[i])) and self.labels[i] != "T"]  # temperature
        if len(named) > 1:
            raise DataError(
                f"Each of {listing(self.labels[i] for i in named)} could be time. Say which with time=, "
                "and list the states with states=."
            )
        rising = [i for i, values in free.items() if np.all(np.diff(values) >= 0) and values[-1] > values[0]]
        regular = [i for i in rising if _is_regular(free[i])]
        if named or len(regular) != 1:
            return named
        step = np.ptp(free[regular[0]]) / (len(rows) - 1)
        if dt is None:  # a row counter beside another rising column is not evidently the time
            return regular if step != 1 or len(rising) == 1 else []
        # With dt, a ramp with a name of its own is a state, unless it just counts rows or steps of dt.
        counts = step == 1 or (is_number(dt) and np.isclose(step, dt, rtol=1e-3, atol=0))
        return regular if counts or not _is_name(self.labels[regular[0]]) else []

    def doubt_restarts(self, column: int, runs: list[Array]) -> None:
        """For a time column that `dt` overrides."""
        stamps = self._coerced(column)
        steps = np.concatenate([np.diff(stamps[rows]) for rows in runs])
        if 0 < np.sum(steps < 0) < np.sum(steps > 0):
            doubt(
                f"The time column {self.labels[column]!r} jumps back {np.sum(steps < 0)} time(s), but dt= joins "
                "its rows into one run. If these are separate runs, tell them apart with group=."
            )

    def numeric_columns(self, besides: list[int]) -> list[int]:
        rest = [i for i in range(len(self.labels)) if i not in besides]
        # An unnamed column in a header is a saved row index.
        skipped = [i for i in rest if self.labels[i] == "" or self._holds_no_digits(i)]
        if len(skipped) == len(rest):
            raise DataError(f"No column of numbers is left for the states among {listing(self.labels)}.")
        if skipped:
            doubt(
                f"Skipped the columns {listing(self.labels[i] for i in skipped)}: they are unnamed, empty or "
                "text. If one tells runs apart, name it with group=; list states= to silence this."
            )
        return [i for i in rest if i not in skipped]

    def _holds_no_digits(self, column: int) -> bool:
        """Labels or nothing, as opposed to numbers in a form that cannot be read."""
        if not np.isnan(self._coerced(column)).all():
            return False
        return not self.cells.iloc[:, column].dropna().astype(str).str.match(r"[-+.,]*\d").any()

    def require_one_role_each(self, columns: list[int]) -> None:
        for column in columns:
            if columns.count(column) > 1:
                raise ConfigError(
                    f"Column {self.labels[column]!r} is given twice among time, states, inputs and group. "
                    "Give each column one role."
                )


def _is_name(label: object) -> bool:
    return isinstance(label, str) and label != ""


def _is_regular(values: Array) -> bool:
    if len(values) < 3 or not np.isfinite(values).all():
        return False
    steps = np.diff(restore_grid(values))
    return bool(steps.min() > 0 and np.ptp(steps) <= 1e-6 * steps.max())


def _transposed(cells: pd.DataFrame) -> pd.DataFrame:
    """Rows as columns, labelled by their first cells if those are text."""
    first = cells.iloc[:, 0]
    if cells.shape[1] > 1 and first.notna().all() and pd.to_numeric(first, errors="coerce").isna().all():
        return cells.iloc[:, 1:].T.set_axis([str(label).strip() for label in first], axis=1)
    return cells.T


def _trimmed(rows: Array, values: Array) -> tuple[Array, Array]:
    """A run without the empty cells that pad it to the length of the longest."""
    length = len(values) - int(np.argmax(~np.isnan(values[::-1])))
    return rows[:length], values[:length]
