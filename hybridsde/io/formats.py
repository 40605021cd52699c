"""From paths to files, and from each file to a `Table`, by its type."""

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

from hybridsde.errors import ConfigError, DataError, listing, warn
from hybridsde.files import decoded, encoding_of
from hybridsde.io.array_files import Variables, array_table, matlab_variables, numpy_variables
from hybridsde.io.delimited import read_delimited
from hybridsde.io.request import Request, listed
from hybridsde.io.table import Table
from hybridsde.io.workbook import read_sheets, sheet_table

Content = TypeVar("Content")

_WORKBOOKS = (".xlsx", ".xlsm")
_NO_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_PARQUET = (".parquet", ".pq")
_ARRAYS = {".npy": numpy_variables, ".npz": numpy_variables, ".mat": matlab_variables}


def files_of(paths: Any) -> list[Path]:
    """Return the files that a path, a pattern or a list of them stands for, with run2 before run10."""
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
    """Read one file's cells, by the type that its suffix tells."""
    content, kind = _content(path)
    if request.header is not None and kind in (*_ARRAYS, *_PARQUET):
        raise ConfigError(f"header is only for text files and workbooks, not for {path}. Remove it.")
    if request.encoding and kind in (*_ARRAYS, *_PARQUET, *_WORKBOOKS):
        raise ConfigError(f"encoding is only for text files, not for {path}. Remove it.")
    for key, kinds in {"sheet": _WORKBOOKS, "variable": _ARRAYS, "axes": _ARRAYS}.items():
        if getattr(request, key) not in (None, []) and kind not in kinds:
            raise ConfigError(f"{key} is only for {', '.join(kinds)} files, not for {path}. Remove it.")
    if kind in _ARRAYS:
        return array_table(_run_engine(_ARRAYS[kind], content, kind), request)
    if kind in _WORKBOOKS:
        return sheet_table(_run_engine(read_sheets, content, kind), request)
    if kind in _PARQUET:
        frame = _run_engine(_parquet, content, kind)
        return Table(frame.T.infer_objects() if request.layout == "rows" else frame, decimal=request.decimal)
    encoding = request.encoding or encoding_of(content)
    text = decoded(content, encoding).rstrip("\0\x1a")  # padding, as loggers and DOS leave it
    if "\0" in text:
        raise DataError("It is not text, nor named .xlsx, .parquet, .npy, .npz or .mat. Save it as one of these.")
    table = read_delimited(text, request)
    if not request.encoding and not text.isascii() and not encoding.lower().startswith("utf"):
        table.notes.insert(0, f"guessed the encoding {encoding} (if names are garbled, give encoding=)")
    if _NO_CHARACTER in text and _NO_CHARACTER in table.cells.to_csv():
        warn(f"The table in {path} has bytes that are not {encoding}. Give the file's encoding with encoding=.")
    return table


def read_matlab(path: Path) -> Variables:
    """Read the arrays of a MATLAB file of any version."""
    return _run_engine(matlab_variables, _content(path)[0], ".mat")


def _content(path: Path) -> tuple[bytes, str]:
    """Return a file's bytes, unzipped, and the suffix that tells its type."""
    try:
        content = path.read_bytes()
    except IsADirectoryError:
        raise DataError(f"It is a folder. Give its files, as in '{path / '*.csv'}'.") from None
    except OSError as error:
        raise DataError(f"{error.strerror}. Check the path.") from None
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    return _run_engine(gzip.decompress, content, "gzip") if content.startswith(b"\x1f\x8b") else content, kind


def _run_engine(engine: Callable[[bytes], Content], content: bytes, kind: str) -> Content:
    """Run a library's reader, and turn whatever it raises into a `DataError`."""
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
