"""From the rows of a table to runs, each in the order of time."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from hybridsde.arrays import Array
from hybridsde.errors import ConfigError, DataError, counted, warn
from hybridsde.io.dates import elapsed, is_clock, is_date, packed_format
from hybridsde.io.request import SECONDS, Request
from hybridsde.io.roles import AGE_NAME, DATE_NAME, first_text
from hybridsde.io.table import Table

BLOCKS = "blocks"
_SERIAL_DAYS = (10_000, 80_000)  # a spreadsheet's numbers for the years 1927 to 2119


class Stamps(NamedTuple):
    """The time of each row. If it is `directed`, it is known to count forward."""

    t: Array
    label: object
    directed: bool


def read_stamps(table: Table, columns: list[int], request: Request) -> Stamps | None:
    """Read each row's time from the time columns. Returns None if there are none, or `dt` stands in for them."""
    if not columns:
        if request.time_direction == "backward":
            raise ConfigError("time_direction needs a time column. Name it with time=.")
        return None
    label = table.labels[columns[0]]
    try:
        t, dated = _parse_times(table, columns, request)
    except DataError:
        if request.dt is None:
            raise
        table.notes.append(f"kept the order of the rows, since {label!r} cannot be read as time")
        return None
    if request.time_direction is None and not dated and AGE_NAME.search(str(label)):
        raise _undirected(f"The time column {label!r} is named like an age")
    if request.time_direction == "backward":
        table.notes.append(f"time is minus {label!r}")
    return Stamps(-t if request.time_direction == "backward" else t, label, dated or bool(request.time_direction))


def _undirected(cause: str) -> DataError:
    return DataError(
        f"{cause}. Give time_direction='backward' if larger values are earlier, as with years before the present, "
        "or time_direction='forward' if they are later."
    )


def _parse_times(table: Table, columns: list[int], request: Request) -> tuple[Array, bool]:
    """Parse the time columns. Returns `(t, is_datetime)`."""
    column, unit = columns[0], request.time_unit
    first, label = first_text(table, column), table.labels[column]
    written = len(columns) > 1 or request.date_format or is_date(first) or is_clock(first)
    date_format = request.date_format if written else packed_format(table.numbers(column))
    if not written and not date_format:
        return _plain_times(table, column, request), False
    text = table.text(column)
    for other in columns[1:]:
        text = (text + " " + table.text(other)).dropna()
    if text.empty:
        raise DataError(f"The time column {label!r} is empty. Choose another with time=, or give dt=.")
    if unit is None and request.dt is None:
        raise DataError(
            f"The time column {label!r} holds dates or clock times, such as {text.iloc[0]!r}. Say in which unit "
            "the equations should count time: time_unit='s', 'min', 'h', 'day', 'week', 'month' or 'year'."
        )
    t, origin = elapsed(text, date_format, unit or "s")
    if request.dt is None:
        table.notes.append(f"time in the unit {unit!r} since {origin}")
    return t.reindex(table.cells.index).to_numpy(float), True


def _plain_times(table: Table, column: int, request: Request) -> Array:
    t, label = table.numbers(column), table.labels[column]
    if request.time_unit is None or request.dt is not None:
        return t
    low, high = np.fmin.reduce(t), np.fmax.reduce(t)
    if DATE_NAME.fullmatch(str(label)) and _SERIAL_DAYS[0] < low <= high < _SERIAL_DAYS[1]:
        table.notes.append(f"read {label!r} as a spreadsheet's day numbers")
        return (t - low) * SECONDS["day"] / SECONDS[request.time_unit]
    raise ConfigError(f"time_unit is for dates and clock times, but {label!r} holds plain numbers. Remove it.")


def group_rows(table: Table, grouping: list[int]) -> list[Array]:
    """Return the rows of each run, in the order of first appearance. Empty rows at the end are padding."""
    filled = table.filled
    rows = np.arange(len(filled) - int(np.argmax(filled[::-1])))
    if not grouping:
        return np.split(rows, table.starts[1:])
    keys = pd.concat([table.text(column) for column in grouping], axis=1, keys=grouping).dropna()
    rows = keys.index.to_numpy()
    members = keys.groupby([np.searchsorted(table.starts, rows, "right"), *(keys[i] for i in grouping)]).indices
    if unlabelled := int(filled.sum()) - len(rows):
        if len(members) == len(rows):  # as where a label is written only in its run's first row
            row = np.setdiff1d(np.flatnonzero(filled), rows)[0]
            raise DataError(f"The group column is empty in row {row + 1} of the data. Fill in every row.")
        table.notes.append(f"left out {counted(unlabelled, 'row')} with an empty group")
        warn(f"Left out {counted(unlabelled, 'row')} with an empty group. If they belong to a run, fill it in.")
    return [rows[places] for places in sorted(members.values(), key=lambda places: places[0])]


def split_blocks(table: Table, rows: Array, stamps: Stamps | None, values: Array, asked: bool) -> list[Array]:
    """Cut `rows` where a new run evidently begins; if `asked`, wherever one may."""
    if stamps or asked:  # an empty row has no time; otherwise it is a row of missing values
        rows = rows[table.filled[rows]]
    marked = np.isin(rows[1:], table.breaks) | (np.diff(rows) > 1)
    if 2 * marked.sum() > len(marked):  # lines that are merely spaced out
        marked = np.zeros_like(marked)
    steps = np.diff(stamps.t[rows] if stamps else rows)
    restarts = steps < 0 if np.sum(steps < 0) <= np.sum(steps > 0) else steps > 0
    evident = marked[restarts].all() if restarts.any() else _jumps(values[rows], marked)
    cuts = marked | restarts if asked else marked & evident
    if cuts.any():
        table.notes.append(f"a new run begins at {counted(cuts.sum(), 'break')} in the rows")
    elif marked.any() and not stamps:
        warn(
            f"Joined the rows around {counted(marked.sum(), 'blank line')}, since the states do not jump there. "
            f"If each begins a new run, give group={BLOCKS!r}; if it stands for missing values, write NaN there."
        )
    return np.split(rows, np.flatnonzero(cuts) + 1)


def _jumps(values: Array, marked: Array) -> bool:
    """Whether a marked step is larger than any other."""
    if not marked.any():
        return False
    steps = np.nan_to_num(np.abs(np.diff(values, axis=0)))
    return bool(np.any(steps[marked] > steps[~marked].max(axis=0)))


def sort_runs(
    table: Table, runs: list[Array], stamps: Stamps, values: Array, labelled: bool, has_dt: bool
) -> list[Array]:
    """Sort each run's rows by time if they are reversed or shuffled. Any other disorder is left for `Series`.

    Runs that are `labelled` by a group column are judged together, since a tracker's may be too short to judge alone.
    """
    steps = np.concatenate([np.diff(stamps.t[rows]) for rows in runs])
    if labelled and np.any(steps < 0) and np.any(steps > 0):
        ordered = [rows[np.argsort(stamps.t[rows])] for rows in runs]
        unique = all(np.all(np.diff(stamps.t[rows]) > 0) for rows in ordered)
        if unique and _roughness(values[np.concatenate(ordered)]) <= _roughness(values[np.concatenate(runs)]):
            table.notes.append("sorted the rows by time")
            return ordered
    return [_sort_run(table, rows, stamps, values, has_dt) for rows in runs]


def _sort_run(table: Table, rows: Array, stamps: Stamps, values: Array, has_dt: bool) -> Array:
    t = stamps.t[rows]
    falls, rises = int(np.sum(t[1:] < t[:-1])), int(np.sum(t[1:] > t[:-1]))
    if not falls or np.isnan(t).any():
        return rows
    if not rises and not stamps.directed:
        raise _undirected(f"The time column {stamps.label!r} falls throughout")
    ordered = rows[::-1] if not rises else rows[np.argsort(t)]
    if not rises or (_is_shuffled(t, min(falls, rises)) and _roughness(values[ordered]) < 2 * _roughness(values[rows])):
        table.notes.append("sorted the rows by time")
        return ordered
    if has_dt and falls < rises:
        warn(
            f"The time column {stamps.label!r} jumps back {falls} time(s), but dt= joins its rows into one run. "
            "If these are separate runs, tell them apart with group=."
        )
    return rows


def _is_shuffled(t: Array, turns: int) -> bool:
    """Whether time turns as often as in a random order, where n/2 ± √(n/12) of n steps fall."""
    steps = len(t) - 1
    return turns >= max(2, steps / 4, steps / 2 - 4 * np.sqrt(steps / 12)) and len(np.unique(t)) == len(t)


def _roughness(values: Array) -> float:
    """The mean change of rank from row to row. If sorting raises it, the column is not the time."""
    return float(pd.DataFrame(values).rank().diff().abs().mean().sum()) + 1e-9
