"""Delimited text as a table of cells."""

import csv
import io
from pathlib import Path

import pandas as pd

from hybridsde.errors import DataError

_SEPARATORS = ("\t", ";", ",")  # in this order, since a comma may also stand inside a name
_WHITESPACE = r"\s+"
_MISSING = ["", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None"]


def read_cells(path: Path, *, labelled_rows: bool = False) -> pd.DataFrame:
    """The file's cells. Columns are labelled by the header if there is one, else by number.

    With `labelled_rows`, the first cell of each line may be text without making a header.
    """
    lines, comment = _content(path)
    separator = next((mark for mark in _SEPARATORS if mark in lines[0] and mark in lines[-1]), None)
    separator = separator or next((mark for mark in _SEPARATORS if mark in lines[0]), _WHITESPACE)
    try:
        first = _split(lines[0], separator)
        has_header = _is_header(first[labelled_rows:])
        body = lines[has_header:]
        if not body:
            raise DataError(f"{path} has a header and no rows of data.")
        if separator != _WHITESPACE or len(first) > 1:
            body = [line for line in body if line.strip()]
        cells = _parse(body, separator, len(first))
    except (csv.Error, pd.errors.ParserError) as error:
        raise DataError(f"Cannot read {path} as delimited text: {error}. Check its quotes.") from None
    # numpy.savetxt writes its header as a comment.
    commented = _split(comment, separator)
    if has_header:
        return _labelled(cells, first, path)
    if len(commented) == cells.shape[1] > 1 and {"t", "time"} & {name.lower() for name in commented}:
        return _labelled(cells, commented, path)
    return cells


def _content(path: Path) -> tuple[list[str], str]:
    """The lines from the first to the last that holds data, less comments; and the comment above them."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise DataError(f"Cannot open {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    comments = {i for i, line in enumerate(lines) if "#" in line and _is_comment(line)}
    filled = [i for i, line in enumerate(lines) if line.strip() and i not in comments]
    if not filled:
        raise DataError(f"{path} holds no data.")
    above = lines[filled[0] - 1].lstrip("# ") if filled[0] - 1 in comments else ""
    return [lines[i] for i in range(filled[0], filled[-1] + 1) if i not in comments], above


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#") and not line.lstrip().startswith("#N/A")


def _split(line: str, separator: str) -> list[str]:
    if separator == _WHITESPACE:
        line, separator = " ".join(line.split()), " "
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _is_header(cells: list[str]) -> bool:
    """Mostly words. A first row of data may hold a label among its numbers."""
    words = [cell for cell in cells if cell not in _MISSING and not _is_number(cell)]
    numbers = [cell for cell in cells if cell not in _MISSING and _is_number(cell)]
    names_time = bool({"t", "time"} & {word.lower() for word in words})
    return len(words) > len(numbers) or names_time


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _parse(lines: list[str], separator: str, least_width: int) -> pd.DataFrame:
    """Short lines are padded with missing values; a blank line in a single column is one too."""
    longest = max(lines, key=lambda line: len(line.split(None if separator == _WHITESPACE else separator)))
    return pd.read_csv(
        io.StringIO("\n".join(lines)),
        sep=separator,
        names=range(max(least_width, len(_split(longest, separator)))),
        index_col=False,
        skipinitialspace=True,
        skip_blank_lines=False,
        keep_default_na=False,
        na_values=_MISSING,
        low_memory=False,
    )


def _labelled(cells: pd.DataFrame, header: list[str], path: Path) -> pd.DataFrame:
    surplus = cells.iloc[:, len(header) :].notna().any(axis=1)
    if surplus.any():
        raise DataError(
            f"Row {surplus.argmax() + 1} of the data in {path} has more cells than the header's "
            f"{len(header)} names. Name every column, remove any title line, and use decimal points."
        )
    return cells.iloc[:, : len(header)].set_axis(header, axis=1)
