"""Write files so that a crash leaves the old content or the new, never a part."""

import os
from pathlib import Path

import pandas as pd

from hybridsde.errors import ConfigError


def write_together(contents: dict[Path, bytes | str]) -> None:
    """No file is replaced until all are on the disk."""
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}.tmp") for path in contents}
    try:
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with drafts[path].open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        for draft in filter(os.path.exists, drafts.values()):
            draft.unlink()
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def as_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    text = table.select_dtypes(exclude="number")
    table = table.assign(**{name: column.map(inert) for name, column in text.items()})
    return table.rename(columns=inert).to_csv(index=False, lineterminator="\n")
