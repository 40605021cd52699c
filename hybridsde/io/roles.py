"""Which columns of a table are the time and the states, where the user has not said."""

import re

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.grid import restore_grid
from hybridsde.data.spelling import TIME_NAME, is_value
from hybridsde.errors import DataError, is_number, listing, warn
from hybridsde.io.dates import is_clock, is_date
from hybridsde.io.table import Table, is_name

AGE_NAME = re.compile(r"(?<![a-z])(age|bp|b2k|ago)(?![a-z])", re.I)
DATE_NAME = re.compile(r"date(_? ?time)?|datum|yyyymm.*", re.I)
_TEMPERATURE = re.compile(r"T(\W+(deg\W*)?º?[CFK]\W*)?")
_REMARKS = re.compile(r"comment|note|remark|annotation|event|marker", re.I)  # columns that instruments leave empty
_INDEX_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?|index|level_0|__index_level_0__", re.I)


def evident_time(table: Table, taken: list[int], rows: Array | None, dt: float | None) -> list[int]:
    """Find the column that is named like time, or holds dates, or is the only one to rise evenly in `rows`."""
    free = [i for i in range(len(table.labels)) if i not in taken]
    dates, clocks = ([i for i in free if test(first_text(table, i))] for test in (is_date, is_clock))
    named = [i for i in free if TIME_NAME.fullmatch(name := str(table.labels[i])) and not _TEMPERATURE.fullmatch(name)]
    if len(dates) == len(clocks) == 1 and set(named) <= {*dates, *clocks}:
        return dates + clocks
    found = named or dates + clocks or [i for i in free if DATE_NAME.fullmatch(str(table.labels[i]))]
    if len(found) > 1:
        raise DataError(
            f"Each of {listing(table.labels[i] for i in found)} could be time. Say which with time=, "
            "and list the states with states=."
        )
    if found or rows is None:
        return found
    columns = {i: table.coerced(i)[rows] for i in free if not _is_saved_index(table, i)}
    ages = [i for i in columns if AGE_NAME.search(str(table.labels[i])) and _rises(columns[i], either_way=True)]
    return _regular_column(table, columns, dt) or ages[:1]


def first_text(table: Table, column: int) -> str:
    """Return a column's first filled cell, or an empty string if the column holds numbers."""
    row = None if table.is_numeric(column) else table.cells.iloc[:, column].first_valid_index()
    return "" if row is None else str(table.cells.iloc[row, column]).strip()


def _rises(values: Array, either_way: bool = False) -> bool:
    return bool(np.all(values[1:] >= values[:-1]) and values[-1] > values[0]) or (either_way and _rises(-values))


def _regular_column(table: Table, columns: dict[int, Array], dt: float | None) -> list[int]:
    """Find the only column that rises in equal steps."""
    rising = [i for i, values in columns.items() if _rises(values)]
    regular = [i for i in rising if _is_regular(columns[i])]
    if len(regular) != 1:
        return []
    step = np.ptp(columns[regular[0]]) / (len(columns[regular[0]]) - 1)
    if dt is None:  # a row counter beside another rising column is not evidently the time
        return regular if step != 1 or len(rising) == 1 else []
    # With dt, a ramp with a name of its own is a state, unless it just counts rows or steps of dt.
    counts = step == 1 or (is_number(dt) and np.isclose(step, dt, rtol=1e-3, atol=0))
    return regular if counts or not is_name(table.labels[regular[0]]) else []


def _is_regular(values: Array) -> bool:
    if len(values) < 3 or not np.isfinite(values).all():
        return False
    steps = np.diff(restore_grid(values))
    return bool(steps.min() > 0 and np.ptp(steps) <= 1e-6 * steps.max())


def _is_saved_index(table: Table, column: int) -> bool:
    if not _INDEX_NAME.fullmatch(str(table.labels[column])) or not table.is_numeric(column):
        return False
    values = table.cells.iloc[:, column].dropna()
    if table.labels[column] == "":
        return bool((values % 1 == 0).all())
    return bool((values % 1 == 0).all() and values.is_unique)


def state_columns(table: Table, besides: list[int], flags: set[int]) -> list[int]:
    """Choose the columns that hold numbers, but for a saved index, and for `flags` unless nothing else is left."""
    rest = [i for i in range(len(table.labels)) if i not in besides]
    if flags.intersection(rest) and any(i not in flags and not holds_no_numbers(table, i) for i in rest):
        table.notes.append(f"skipped {listing((table.labels[i] for i in rest if i in flags), 8)}, named in valid")
        rest = [i for i in rest if i not in flags]
    counters = [i for i in rest if _is_saved_index(table, i) or (i == 0 and len(rest) > 1 and _counts_rows(table))]
    others = [i for i in rest if i not in counters and (table.labels[i] == "" or holds_no_numbers(table, i))]
    if len(counters + others) == len(rest):
        raise DataError(f"No column of numbers is left for the states among {listing(table.labels)}.")
    unused = [i for i in others if _REMARKS.search(str(table.labels[i])) and table.cells.iloc[:, i].isna().all()]
    if lost := [i for i in others if i not in unused]:
        warn(
            f"Skipped the columns {listing(table.labels[i] for i in lost)}: they are unnamed, empty or "
            "text. If one tells runs apart, name it with group=, and if it says what was measured, with long=. "
            "List states= to silence this."
        )
    for i in sorted(counters + others):
        if i in others or table.cells.iloc[:, i].notna().any():
            table.notes.append(f"skipped the {'index ' * (i in counters)}column {table.labels[i] or i!r}")
    return [i for i in rest if i not in counters + others]


def _counts_rows(table: Table) -> bool:
    first = table.coerced(0)
    return len(first) > 8 and first[0] in (0, 1) and np.array_equal(first, first[0] + np.arange(len(first)))


def holds_no_numbers(table: Table, column: int) -> bool:
    """Tell whether a column holds labels, dates or nothing, as opposed to numbers in a form that cannot be read."""
    if not np.isnan(table.coerced(column)).all():
        return False
    if is_date(first := first_text(table, column)) or is_clock(first):
        return True
    return not any(is_value(cell) or re.match(r"[-+.,]*\d", cell) for cell in table.text(column).unique())
