"""Tables in which each row continues the one before, as a year's twelve months do."""

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.clock import DAY, SECONDS
from hybridsde.errors import DataError, listing
from hybridsde.io.table import Table, is_name
from hybridsde.io.timeline import Stamps

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_ALIKE = 4  # months that begin as in English, which most European languages have
_YEARS = (1000, 2500)


def calendar_columns(table: Table) -> list[int]:
    """Find the columns that are named as a year's months, in words or as 1 to 12, or as its quarters."""
    names = [label.casefold() if is_name(label) else "" for label in table.labels]
    for first in range(len(names)):
        twelve = names[first : first + 12]
        is_alike = len(twelve) == 12 and sum(map(str.startswith, twelve, _MONTHS)) >= _ALIKE
        if is_alike or [name.lstrip("m0") for name in twelve] == [str(month) for month in range(1, 13)]:
            return list(range(first, first + 12))
        if twelve[:4] == ["q1", "q2", "q3", "q4"] and "q5" not in twelve:
            return list(range(first, first + 4))
    return []


def refuse_year_table(table: Table, stamps: Stamps | None, chosen: list[int], is_continued: bool) -> None:
    """Raise if the states, `chosen` by default, are a year's months; or under `is_continued`, those and a mean."""
    if stamps is None or not _are_years(stamps.t[table.filled]):
        return
    months, is_unnamed = calendar_columns(table), not any(is_name(table.labels[i]) for i in chosen)
    if not is_continued and (months or (is_unnamed and len(chosen) in (12, 13))):
        raise DataError(
            "It has a row for each year, and what may be a column for each part of the year. If they are one series, "
            "give layout='continued'. If each is a state, list them with states=."
        )
    if is_continued and not months and 12 < len(chosen) < 20:
        raise DataError(
            f"Each year has {len(chosen)} cells, of which some may be means or totals: "
            f"{listing(table.labels[i] for i in chosen)}. List those that divide the year with states=."
        )


def _are_years(t: Array) -> bool:
    return bool(np.all((t > _YEARS[0]) & (t < _YEARS[1]) & (t % 1 == 0)) and np.any(np.abs(np.diff(t)) == 1))


def cell_times(stamps: Stamps, runs: list[Array], cells: int) -> Array:
    """Return the time of each cell, (rows, cells). They divide their row's step, or before a gap the usual one."""
    steps = np.full(len(stamps.t), np.nan)
    for rows in runs:
        steps[rows[:-1]] = np.diff(stamps.t[rows])
    if not np.any(steps > 0):
        raise DataError("Its times do not say how long a row lasts. Give the step between cells with dt=.")
    usual = np.quantile(steps[steps > 0], 0.5, method="lower")
    if stamps.clock and cells == 31 and 27 < usual * SECONDS[stamps.clock.unit] / DAY < 32:
        raise DataError("A month's 31 cells do not divide it evenly. Save the table with a row for each day.")
    steps = np.where((steps > 0) & (steps < 1.5 * usual), steps, usual)
    return stamps.t[:, None] + steps[:, None] * np.arange(cells) / cells
