"""A workbook's sheet as a `Table`. Its cells become text, so that it is understood just as its export would be."""

import datetime
import io
import re
import zipfile

import pandas as pd

from hybridsde.data.spelling import is_value, matches
from hybridsde.errors import DataError, listing, unknown
from hybridsde.io.delimited import joined, read_delimited
from hybridsde.io.request import Request
from hybridsde.io.table import Table

Sheets = dict[str, list[list[str]]]


def read_sheets(content: bytes) -> Sheets:
    """Read the cells of each sheet as text."""
    sheets = _cells(content)
    if any(_has_fraction(cell) for rows in sheets.values() for row in rows for cell in row):
        for name, serials in _cells(_without_styles(content)).items():
            sheets[name] = [list(map(_unrounded, *rows)) for rows in zip(sheets[name], serials, strict=True)]
    return {name: [list(map(_as_text, row)) for row in rows] for name, rows in sheets.items()}


def _cells(content: bytes) -> dict[str, list[list[object]]]:
    sheets = pd.read_excel(io.BytesIO(content), None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    return {name: sheet.to_numpy().tolist() for name, sheet in sheets.items()}


def _has_fraction(cell: object) -> bool:
    """Tell whether a cell is a date, a clock time or a duration with a fraction of a second."""
    return bool(getattr(cell, "microsecond", 0) or getattr(cell, "microseconds", 0))


def _without_styles(content: bytes) -> bytes:
    """Strip a workbook of its styles, so that its dates are read as counts of days.

    Only its style makes a cell a date, which openpyxl rounds to milliseconds.
    """
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(copy := io.BytesIO(), "w") as target:
        for name in set(source.namelist()) - {"xl/styles.xml"}:
            target.writestr(name, source.read(name))
    return copy.getvalue()


def _unrounded(cell: object, days: object) -> object:
    if not isinstance(days, float):
        return cell
    if isinstance(cell, datetime.datetime):  # a present-day date is stored only to about a microsecond
        milliseconds = days % 1 * 86_400_000
        return cell + datetime.timedelta(milliseconds=round(milliseconds - round(milliseconds), 2))
    return datetime.timedelta(days=days) if isinstance(cell, datetime.time | datetime.timedelta) else cell


def _as_text(cell: object) -> str:
    if isinstance(cell, float):
        return re.sub(r"\.\d{3}$", r"\g<0>0", repr(cell))  # 1.234 could be taken for 1234
    return str(cell).removesuffix(" 00:00:00") if isinstance(cell, datetime.datetime) else str(cell)


def sheet_table(sheets: Sheets, request: Request) -> Table:
    """Read the table of the chosen sheet, wherever on it that begins."""
    name = _choose_sheet(sheets, request.sheet)
    margin = min((next(i for i, cell in enumerate(row) if cell) for row in sheets[name] if any(row)), default=0)
    table = read_delimited("\n".join(joined(row[margin:]) for row in sheets[name]), request, "\t")
    if len(sheets) > 1:
        table.notes.insert(0, f"sheet {name!r}")
    return table


def _choose_sheet(sheets: Sheets, wanted: object) -> str:
    """Find the sheet that is asked for, or else the only one that is more than a page of notes."""
    names = list(sheets)
    if wanted is not None:
        for found in matches(str(wanted), names):
            return names[found]
        if isinstance(wanted, int) and -len(names) <= wanted < len(names):
            return names[wanted]
        raise DataError(unknown("sheet", wanted, names))
    sizes = {name: sum(is_value(cell) for row in rows[:100] for cell in row) for name, rows in sheets.items()}
    tables = [name for name, size in sizes.items() if size > max(sizes.values()) / 10]
    if len(tables) > 1:
        raise DataError(f"The sheets {listing(tables)} all hold numbers. Choose one with sheet=.")
    if not tables:
        raise DataError("It has no rows of numbers. If they are formulas, open and save it in a spreadsheet first.")
    return tables[0]
