"""Text from files; and files written so that a crash leaves the old content or the new, never a part."""

import glob
import io
import os
import re
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import chardet
import pandas as pd
import yaml

from hybridsde.errors import WriteError, remedy_for

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ABANDONED_AFTER = 600  # seconds; a younger draft may be another process's
# Unicode, and what Windows writes in Western, Cyrillic, Greek, Japanese, Chinese and Korean locales. Among more, a few
# names are too little to go by: "T (°C)" passes for Thai.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
_ENCODINGS += ["cp1252", "cp1251", "cp1253", "cp932", "gb18030", "cp949"]
_ASCII = bytes(range(128))
_HEAD = 256  # bytes or lines, which are enough to judge by


def encoding_of(content: bytes) -> str:
    """Ask chardet for the encoding of a file.

    It is shown the cell with most bytes beyond ASCII, since rows of numbers drown the evidence, and a stray byte
    elsewhere should not count. Lines cannot be told apart in UTF-16, whose zero bytes show at once.
    """
    lines = [] if b"\0" in content[:_HEAD] else [line for line in content.splitlines() if not line.isascii()]
    cells = re.split(rb"[,;\t]", b",".join(lines[:_HEAD])) if lines else [content[:_HEAD]]
    sample = max(cells, key=lambda cell: len(cell.translate(None, _ASCII)))
    return chardet.detect(sample, prefer_superset=True, include_encodings=_ENCODINGS)["encoding"] or "utf-8"


def decoded(content: bytes, encoding: str) -> str:
    """Decode a file without its byte-order mark. A byte that is no character shows as U+FFFD."""
    return content.decode(encoding, "replace").removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")


def write_together(contents: dict[Path, bytes | str]) -> None:
    """Write files so that none is replaced until all are on the disk. A crash between two leaves the rest as drafts."""
    drafts = {path: path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp") for path in contents}
    replaced = False
    try:
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with drafts[path].open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
            replaced = True
    except OSError as error:
        for draft in [] if replaced else filter(os.path.exists, drafts.values()):
            draft.unlink()
        raise WriteError(f"Cannot write {path}: {error.strerror}. {remedy_for(error)}") from None
    for draft in [draft for path in contents for draft in drafts_of(path)]:
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER:
                draft.unlink()


def drafts_of(path: Path) -> list[Path]:
    """List the drafts of `path` that writes have left, or are making now."""
    return list(path.parent.glob(f".{glob.escape(path.name)}.*.tmp"))


def as_csv(table: pd.DataFrame) -> str:
    """Format a table as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    text = table.select_dtypes(exclude="number")
    table = table.assign(**{name: column.map(inert) for name, column in text.items()})
    return table.rename(columns=inert).to_csv(index=False, lineterminator="\n")


class _Dumper(yaml.SafeDumper):
    """Also quotes the text that only other dialects of YAML take for something else, such as `1e3` and `None`."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.\d]|(inf|None)$"), None)


def as_yaml(content: dict[str, Any]) -> str:
    """Format a mapping as YAML, in its own order."""
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def as_png(figure: "Figure", dpi: float = 130) -> bytes:
    """Render a figure as PNG."""
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=dpi, pil_kwargs={"compress_level": 3})
    return picture.getvalue()
