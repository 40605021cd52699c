"""Delimited text as a table of cells."""

import csv
import io
import re
from pathlib import Path

import pandas as pd

from hybridsde.errors import DataError

_SEPARATORS = ("\t", ";", ",")  # in this order, since a comma may also stand inside a name
_WHITESPACE = r"\s+"
_SPLIT_DECIMAL = re.compile(r"\s*-?\d+,0\d+\s*$")
TIME_NAME = re.compile(
    r"(t|time|times|timestamp|elapsed|seconds|minutes|hours?|days?|years?)(\s*[(\[/].*|_(s|ms|us|sec|min|h))?", re.I
)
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
        has_header = _is_header(first[labelled_rows:]) or (not labelled_rows and _numbers_columns(first, lines[-1]))
        body = lines[has_header:]
        if not body:
            raise DataError(f"{path} has a header and no rows of data.")
        if separator != _WHITESPACE or len(first) > 1:
            body = [line for line in body if line.strip()]
        if not labelled_rows:
            _require_aligned(body, separator, has_header, path)
        cells = _parse(body, separator, len(first))
    except (csv.Error, pd.errors.ParserError) as error:
        raise DataError(f"Cannot read {path} as delimited text: {error}. Check its quotes.") from None
    # numpy.savetxt writes its header as a comment.
    commented = _split(comment, separator)
    if has_header:
        return _labelled(cells, first, path)
    if len(commented) == cells.shape[1] > 1 and _is_header(commented) and not re.search("[:=]", comment):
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
    return bool(re.match(r"\s*#(?!N/A|[A-Z/0]+[!?])", line))  # but not a spreadsheet's #DIV/0!


def _split(line: str, separator: str) -> list[str]:
    if separator == _WHITESPACE:
        line, separator = " ".join(line.split()), " "
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _is_header(cells: list[str]) -> bool:
    """Mostly words. A first row of data may hold a label among its numbers."""
    words = [cell for cell in cells if cell not in _MISSING and not _is_number(cell)]
    numbers = [cell for cell in cells if cell not in _MISSING and _is_number(cell)]
    return len(words) > len(numbers) or any(map(TIME_NAME.fullmatch, words))


def _numbers_columns(cells: list[str], last_line: str) -> bool:
    """The header 0, 1, 2, … that pandas writes above unnamed columns of decimals."""
    return "." in last_line and cells[cells[0] == "" :] == [str(i) for i in range(len(cells) - (cells[0] == ""))] != [
        "0"
    ]


def _require_aligned(lines: list[str], separator: str, has_header: bool, path: Path) -> None:
    if separator == _WHITESPACE:
        counts = [len(line.split()) if '"' not in line else len(_split(line, separator)) for line in lines]
        if max(counts) > 1 and len(set(counts)) > 1:
            row = next(i for i, count in enumerate(counts) if count != counts[0])
            raise DataError(
                f"Row {row + 1} of the data in {path} has {counts[row]} cells and the first has {counts[0]}. "
                "Between spaces an empty cell cannot be seen: write NaN there. Start any title line with #."
            )
    elif separator == "," and not has_header and (split := next(filter(_SPLIT_DECIMAL.match, lines[:500]), None)):
        raise DataError(f"{split[:40]!r} in {path} looks like a decimal comma. Save it with decimal points.")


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
