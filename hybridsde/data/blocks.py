"""Work on long arrays a block at a time, so that data which is mapped from a file need not fit in memory."""

import math
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np

from hybridsde.arrays import Array
from hybridsde.errors import DataError

ROWS = 65_536
_MOST_IN_MEMORY = 2**20  # numbers


def slices(rows: int) -> Iterator[slice]:
    """Cut so many rows into consecutive blocks."""
    return (slice(first, min(first + ROWS, rows)) for first in range(0, rows, ROWS))


def blocks(*arrays: Array) -> Iterator[Array]:
    """Yield the blocks of each array in turn."""
    return (array[rows] for array in arrays for rows in slices(len(array)))


def steps(*times: Array) -> Iterator[Array]:
    """Yield the differences of each array of times, a block at a time."""
    return (np.diff(t[rows.start : rows.stop + 1]) for t in times for rows in slices(len(t) - 1))


def gathered(parts: Iterable[Array], shape: tuple[int, ...]) -> Array:
    """Concatenate the `parts`, as float64. A large result is mapped from a temporary file."""
    if math.prod(shape) <= _MOST_IN_MEMORY:
        return np.concatenate(list(parts), dtype=float)
    try:
        with tempfile.TemporaryFile() as file:
            for part in parts:
                file.write(np.ascontiguousarray(part, dtype=float).data)
            file.flush()
            return np.asarray(np.memmap(file, float, "r+", shape=shape))
    except OSError as error:
        raise DataError(
            f"Long data needs {8e-6 * math.prod(shape):,.0f} MB in {tempfile.gettempdir()}: {error.strerror}. "
            "Make room, or set TMPDIR to another folder."
        ) from None
