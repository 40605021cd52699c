"""The rows that are held out: by training for validation, and by every mode for its final scores."""

from bisect import bisect_left, bisect_right
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run

_SHORTEST_BLOCK = 300
_MOST_BLOCKS = 20

Stretch = tuple[Run, slice]


def held_out_ranges(count: int, share: float, shortest_block: int = 0) -> list[range]:
    """Choose the rows to hold out: the last `share` of each of up to 20 equal blocks of `count` rows.

    They are spread through the data, so that a slow change in it shows on both sides.
    """
    blocks = int(np.clip(count // max(shortest_block, _SHORTEST_BLOCK), 1, _MOST_BLOCKS))

    def first_row(block: float, phase: float) -> int:
        return bisect_left(range(count), (block, phase), key=lambda row: divmod(row * blocks / count, 1))

    return [range(first_row(block, 1 - share), first_row(block + 1, 0)) for block in range(blocks)]


def held_out_mask(count: int, share: float, shortest_block: int = 0) -> Array:
    """Mark the rows of `held_out_ranges` in a boolean array (count,)."""
    mask = np.zeros(count, dtype=bool)
    for rows in held_out_ranges(count, share, shortest_block):
        mask[rows.start : rows.stop] = True
    return mask


def split_held_out(runs: list[Run], share: float) -> tuple[list[Run], list[Stretch]]:
    """Split runs, laid end to end, at `held_out_ranges`. Returns the pieces to fit and the stretches to forecast."""
    edges = [0, *accumulate(map(len, runs))]
    cuts = [row for rows in held_out_ranges(edges[-1], share) for row in (rows.start, rows.stop)]
    kept, held = [], []
    for run, first in zip(runs, edges, strict=False):
        passed = bisect_right(cuts, first)  # odd inside a held-out range
        inside = cuts[passed : bisect_left(cuts, first + len(run))]
        for place, (start, stop) in enumerate(pairwise([0, *(cut - first for cut in inside), len(run)]), passed):
            if stop - start > 1 and place % 2:
                held.append((run, slice(start, stop)))
            elif stop - start > 1:
                kept.append(run[start:stop])
    return kept, held


def without_rows(runs: list[Run], stretches: list[Stretch]) -> list[Run]:
    """Copy `runs` with the values in `stretches` missing. A run that has none left is dropped."""
    values = {id(run): np.array(run.values) for run in runs}
    for run, rows in stretches:
        values[id(run)][rows] = np.nan
    return [replace(run, values=values[id(run)]) for run in runs if not np.isnan(values[id(run)]).all()]
