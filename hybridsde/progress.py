"""A progress bar that appears only once work has taken a while."""

import io
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def progress_bar(label: str, total: int, done: int = 0, shown: bool = True) -> tqdm:
    seconds_between_updates = 0.2 if sys.stderr and sys.stderr.isatty() else 10  # spare log files
    file = sys.stderr if shown else io.StringIO()
    return tqdm(
        file=file, desc=label, total=total, initial=done, leave=False, delay=2, mininterval=seconds_between_updates
    )


def progress(items: Iterable[Item], label: str, total: int | None = None) -> Iterator[Item]:
    with progress_bar(label, len(items) if total is None else total) as bar:  # type: ignore[arg-type]
        for item in items:
            yield item
            bar.update()
