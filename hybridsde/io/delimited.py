"""Delimited text as a `Table`."""

import csv
import io
import re
import warnings
from functools import partial
from itertools import repeat, zip_longest

import numpy as np
import pandas as pd

from hybridsde.data.spelling import decimal_mark, is_value, is_word, readings, tidy
from hybridsde.errors import DataError, counted
from hybridsde.io.layout import TableLayout, outline, sample_of
from hybridsde.io.request import Request
from hybridsde.io.table import Table

_SEPARATORS = ("\t", ";", "|", ",")  # a tie goes to the first, since a comma may also stand inside a number
_WHITESPACE = r"\s+"
_COMMENT = re.compile(r'\s*("?#(?!N/?[AV]\b|[A-Z/0]+[!?])|%|//)+')  # but not a spreadsheet's #DIV/0!
_QUOTED_CELL = re.compile(r'(?<![^,;\t\n])"(?![,;\t\n])[^"]*(?:""[^"]*)*"(?![^,;\t\n])')  # but not a ditto mark
_MISSING = ["", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "#N/A", "NULL"]  # a short cut; `Table` knows more


def read_delimited(text: str, request: Request, separator: str | None = None) -> Table:
    lines, comments = _lines(text)
    if not any(line.strip() for line in lines):
        raise DataError("It holds no data.")
    try:
        separator = separator or _separator(sample_of(lines), request.decimal)
        if request.layout == "rows":
            lines, comments, separator = _transposed(lines, separator), {}, "\t"
        return _table(lines, comments, separator, request.decimal)
    except (csv.Error, pd.errors.ParserError) as error:
        raise DataError(f"It cannot be read as delimited text: {error}. Check its quotes.") from None


def joined(cells: list[str]) -> str:
    """A line of text with tabs that holds these cells."""
    return "\t".join(tidy(cell).replace('"', "″") for cell in cells) if any(cells) else ""


def _lines(text: str) -> tuple[list[str], dict[int, str]]:
    """The lines with their comments blanked, and those comments by line."""
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    lines = text.split("\n")
    if '"' in text and any(line.count('"') % 2 for line in lines):
        lines = _QUOTED_CELL.sub(lambda cell: cell[0].replace("\n", " "), text).split("\n")
    marked = any(mark in text for mark in ("#", "%", "//"))
    comments = {i: line[m.end() :] for i, line in enumerate(lines) if (m := _COMMENT.match(line))} if marked else {}
    for i in comments:
        lines[i] = ""
    return lines, comments


def _split(line: str, separator: str) -> list[str]:
    if separator == _WHITESPACE:
        line, separator = " ".join(line.split()), " "
    if separator == " " and '"' not in line and re.search(r"[^\W\d]\d* [(\[]", line):  # as in "t (s)  x (mm)"
        return re.findall(r"\S+(?: \(.*?\)| \[.*?\])?", line)
    return [cell.strip() for cell in next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True))]


def _separator(sample: list[str], decimal: str | None) -> str:
    """Of the marks that most lines have, the one that sets most numbers free."""

    def numbers(separator: str) -> int:
        return sum(bool(readings(cell)) for line in sample for cell in _split(line, separator))

    bare = [_QUOTED_CELL.sub("", line) for line in sample]
    common = [mark for mark in _SEPARATORS if 2 * sum(mark in line for line in bare) > len(sample)]
    best = max(common, key=numbers, default=_WHITESPACE)
    # Such as "0,5 1,5", or columns lined up by both tabs and spaces.
    spaced = [line for line in sample if len(line.split()) > 1 and all(map(readings, line.split()))]
    split_wrongly = sum(not all(map(readings, filter(None, _split(line, best)))) for line in spaced)
    if 2 * split_wrongly > len(sample) or (best == decimal == "," and bare == sample):
        return _WHITESPACE
    return best


def _transposed(lines: list[str], separator: str) -> list[str]:
    rows = [row for row in (_split(line, separator) for line in lines) if any(map(is_value, row))]
    return [joined(list(column)) for column in zip_longest(*rows, fillvalue="")]


def _table(lines: list[str], comments: dict[int, str], separator: str, decimal: str | None) -> Table:
    split = partial(_split, separator=separator)
    parts = outline(lines, split, aligned=separator == _WHITESPACE)
    header = None if parts.header is None else split(lines[parts.header])
    if header is None and _numbers_columns(split(lines[parts.first]), lines[parts.end - 1]):
        header, parts = split(lines[parts.first]), TableLayout(parts.first, parts.first + 1, parts.end)
    sample = [split(line) for line in sample_of(lines[parts.first : parts.end])]
    width = max([len(header or []), *map(len, sample)])
    body, breaks = _body(lines, comments, parts, separator, width)
    if separator == _WHITESPACE:
        _require_aligned(body)
    elif separator == "," and header is None and decimal is None:
        _refuse_split_decimals(body, lines[max(parts.first - 1, 0)])
    decimal = decimal or decimal_mark(readings(cell) for row in sample for cell in row)
    cells = _parse(body, separator, width, decimal)
    header = header or _commented_header(comments.get(parts.first - 1, ""), separator, cells.shape[1])
    return Table(_labelled(cells, header) if header else cells, breaks, decimal, _skipped(lines, comments, parts))


def _numbers_columns(cells: list[str], last_line: str) -> bool:
    """The header 0, 1, 2, … that pandas writes above unnamed columns of decimals."""
    names = cells[cells[0] == "" :]
    return "." in last_line and len(cells) > 1 and names == [str(i) for i in range(len(names))]


def _commented_header(comment: str, separator: str, width: int) -> list[str] | None:
    """numpy.savetxt writes its header as a comment."""
    for cells in (_split(comment, mark) for mark in (separator, _WHITESPACE)):
        if len(cells) == width > 1 and 2 * sum(map(is_word, cells)) >= width and not re.search("[:=]", comment):
            return cells
    return None


def _body(
    lines: list[str], comments: dict[int, str], parts: TableLayout, separator: str, width: int
) -> tuple[list[str], list[int]]:
    """The rows of data, and those among them that follow a blank line, a comment or the header again."""
    body = lines[parts.first : parts.end]
    headings = [] if parts.header is None else list(filter(str.strip, lines[: parts.first]))
    gaps = [i for i, line in enumerate(body) if (not line.strip() and separator not in line) or line in headings]
    if width == 1:  # there a blank line is a missing value
        gaps = [i for i in gaps if body[i].strip() or i + parts.first in comments]
    if gaps:
        body = np.delete(np.array(body, dtype=object), gaps).tolist()
    return body, [gap - earlier for earlier, gap in enumerate(gaps)]


def _require_aligned(lines: list[str]) -> None:
    counts = [len(line.split()) if '"' not in line else len(_split(line, _WHITESPACE)) for line in lines]
    if max(counts) > 1 and len(set(counts)) > 1:
        row = next(i for i, count in enumerate(counts) if count != counts[0])
        raise DataError(
            f"Row {row + 1} of the data has {counts[row]} cells and the first has {counts[0]}. "
            "Between spaces an empty cell cannot be seen: write NaN there. Start any other line with #."
        )


def _refuse_split_decimals(lines: list[str], above: str) -> None:
    """Pairs of whole numbers may be one column: if one is like 20,027, or a single name stands above them."""
    pairs = [line for line in lines[:500] if re.fullmatch(r"\s*-?\d+,\d+\s*", line)]
    named = "," not in above and is_word(above) and len(pairs) > len(lines[:500]) / 2
    if suspect := next((line for line in pairs if named or re.search(r",0\d", line)), None):
        raise DataError(
            f"{suspect[:40]!r} may be one number with a decimal comma, or two. Give decimal=',' or decimal='.'."
        )


def _parse(lines: list[str], separator: str, least_width: int, decimal: str | None) -> pd.DataFrame:
    """Short lines are padded with missing values."""
    most = max(map(str.count, lines, repeat(separator))) + 1
    with warnings.catch_warnings(action="ignore", category=pd.errors.ParserWarning):  # of what is refused below
        cells = pd.read_csv(
            io.BytesIO("\n".join(lines).encode()),
            sep=separator,
            decimal="," if decimal == "," != separator else ".",
            names=range(max(least_width, most)),
            index_col=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            keep_default_na=False,
            na_values=_MISSING,
            low_memory=False,
            dtype=str if decimal == "," == separator else None,
        )
    if len(cells) < len(lines):
        raise csv.Error("a stray quote joins several rows")
    return cells.drop(columns=[i for i in range(least_width, most) if cells[i].isna().all()])


def _labelled(cells: pd.DataFrame, header: list[str]) -> pd.DataFrame:
    surplus = cells.iloc[:, len(header) :].notna().any(axis=1)
    if surplus.all() and cells.shape[1] == len(header) + 1 and np.array_equal(cells[0], cells.index + 1):
        header = ["", *header]  # R gives its row numbers no place in the header
    elif surplus.any():
        raise DataError(
            f"Row {surplus.argmax() + 1} of the data has more cells than the header's {len(header)} names. "
            "Name every column, and put any number that holds the separator in quotes."
        )
    return cells.iloc[:, : len(header)].set_axis(header, axis=1)


def _skipped(lines: list[str], comments: dict[int, str], parts: TableLayout) -> list[str]:
    top = parts.first if parts.header is None else parts.header
    places = {
        "above the table": lines[:top],
        "under the header": lines[top + 1 : parts.first],
        "below the table": lines[parts.end :],
    }
    notes = [f"skipped {counted(len(comments), 'comment line')}"] if comments else []
    for place, skipped in places.items():
        if texts := [tidy(line) for line in skipped if re.search(r"\w", line)]:
            notes.append(f"skipped {counted(len(texts), 'line')} {place} ({texts[0][:30]!r})")
    return notes
