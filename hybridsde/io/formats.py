"""From paths to files, and from each file to a `Table`, by its type."""

import datetime
import glob
import gzip
import io
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from hybridsde.data.spelling import is_value, matches
from hybridsde.errors import ConfigError, DataError, listing, unknown
from hybridsde.files import decoded
from hybridsde.io.array_files import array_table, matlab_variables, numpy_variables
from hybridsde.io.delimited import joined, read_delimited
from hybridsde.io.request import Request, listed
from hybridsde.io.table import Table

Content = TypeVar("Content")

_WORKBOOKS = (".xlsx", ".xlsm")
_ARRAYS = {".npy": numpy_variables, ".npz": numpy_variables, ".mat": matlab_variables}


def files_of(paths: Any) -> list[Path]:
    """Patterns are expanded, with run2 before run10."""
    if not listed(paths) or not all(isinstance(path, str | os.PathLike) for path in listed(paths)):
        raise ConfigError(f"Give a file's path, a pattern such as 'runs/*.csv', or a list of them; got {paths!r:.80}.")
    files = []
    for path in (Path(path).expanduser() for path in listed(paths)):
        found = [] if os.path.lexists(path) else glob.glob(str(path), recursive=True)  # noqa: PTH207
        found.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
        files += [Path(name) for name in found if not Path(name).name.startswith("~$")] or [path]  # Excel's locks
    if len({path.absolute() for path in files}) < len(files):
        raise DataError(f"A file is given twice among {listing(map(str, files), 8)}. Give each once.")
    return files


def table_of(path: Path, request: Request) -> Table:
    content, kind = _content(path)
    for key, kinds in {"sheet": _WORKBOOKS, "variable": _ARRAYS, "axes": _ARRAYS}.items():
        if getattr(request, key) not in (None, []) and kind not in kinds:
            raise ConfigError(f"{key} is only for {', '.join(kinds)} files, not for {path}. Remove it.")
    if kind in _ARRAYS:
        return array_table(_opened(_ARRAYS[kind], content, kind), request)
    if kind in _WORKBOOKS:
        return _sheet_table(_opened(_sheets, content, kind), request)
    if kind in (".parquet", ".pq"):
        frame = _opened(_parquet, content, kind)
        return Table(frame.T.infer_objects() if request.layout == "rows" else frame, decimal=request.decimal)
    text = decoded(content).rstrip("\0\x1a")  # padding, as loggers and DOS leave it
    if "\0" in text:
        raise DataError("It is not text, nor named .xlsx, .parquet, .npy, .npz or .mat. Save it as one of these.")
    return read_delimited(text, request)


def _content(path: Path) -> tuple[bytes, str]:
    """And the suffix that tells its type."""
    try:
        content = path.read_bytes()
    except IsADirectoryError:
        raise DataError(f"It is a folder. Give its files, as in '{path / '*.csv'}'.") from None
    except OSError as error:
        raise DataError(f"{error.strerror}. Check the path.") from None
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    return _opened(gzip.decompress, content, "gzip") if content.startswith(b"\x1f\x8b") else content, kind


def _opened(engine: Callable[[bytes], Content], content: bytes, kind: str) -> Content:
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
            return engine(content)
    except Exception as error:  # each engine has its own, and more for a damaged file
        cause = "it holds pickled objects, which are never loaded" if "pickle" in str(error) else str(error)[:200]
        raise DataError(f"It cannot be read as a {kind} file ({cause}). Save it again.") from None


def _parquet(content: bytes) -> pd.DataFrame:
    frame = pd.read_parquet(io.BytesIO(content))
    counts_rows = frame.index.names == [None] and pd.api.types.is_integer_dtype(frame.index)
    return frame if counts_rows else frame.reset_index(names=[name or "" for name in frame.index.names])


def _sheets(content: bytes) -> dict[str, list[list[str]]]:
    """The cells of each sheet as text, so that a sheet is understood just as its export would be."""
    sheets = pd.read_excel(io.BytesIO(content), None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    return {name: [[_as_text(cell) for cell in row] for row in sheet.to_numpy()] for name, sheet in sheets.items()}


def _as_text(cell: object) -> str:
    if isinstance(cell, float):
        return re.sub(r"\.\d{3}$", r"\g<0>0", repr(cell))  # 1.234 could be taken for 1234
    return str(cell).removesuffix(" 00:00:00") if isinstance(cell, datetime.datetime) else str(cell)


def _sheet_table(sheets: dict[str, list[list[str]]], request: Request) -> Table:
    name = _chosen_sheet(sheets, request.sheet)
    margin = min((next(i for i, cell in enumerate(row) if cell) for row in sheets[name] if any(row)), default=0)
    table = read_delimited("\n".join(joined(row[margin:]) for row in sheets[name]), request, "\t")
    if len(sheets) > 1:
        table.notes.insert(0, f"sheet {name!r}")
    return table


def _chosen_sheet(sheets: dict[str, list[list[str]]], wanted: object) -> str:
    """By default the only one that is more than a page of notes."""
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
