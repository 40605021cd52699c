"""A progress bar that appears only once work has taken a while."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def progress(items: Iterable[Item], label: str, total: int | None = None) -> Iterable[Item]:
    seconds_between_updates = 0.2 if sys.stderr and sys.stderr.isatty() else 10  # spare log files
    return tqdm(items, label, total, leave=False, delay=2, mininterval=seconds_between_updates)
