"""What a `Series` needs before a model can be learned from it."""

from collections.abc import Collection, Sequence

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.blocks import ROWS, blocks
from hybridsde.data.conserved import linear_relations
from hybridsde.data.run import Run
from hybridsde.data.series import Series
from hybridsde.errors import DataError, listing, warn

_FEWEST_STEPS = 8
_SPIKE = 10
_STEP_TEST = "In a step test, keep some rows from before the step, or write the input into your physics."
_LOOKED_AT = 500_000  # rows of a run


def require_learnable(series: Series, learns_inputs: bool = True) -> None:
    """Refuse a series that is too short, or has an empty, constant or duplicated column.

    Unless the fit `learns_inputs`, the physics says how they act, and they may be alike.
    """
    rows, width = sum(map(len, series.values)), len(series.names)
    if rows - len(series.values) < _FEWEST_STEPS:
        hint = " If time runs along the columns, transpose the array or use layout='rows'." if width > rows else ""
        raise DataError(
            f"Too few rows: {rows} rows in {len(series.values)} run(s) make {rows - len(series.values)} "
            f"steps, and a fit needs at least {_FEWEST_STEPS}. Record more.{hint}"
        )
    if all(t[0] == t[-1] for t in series.t):
        raise DataError("All rows of a run have the same time, so they show no motion. Check the time column.")
    for column, name in enumerate(series.names):
        if not any(_varies(run[:ROWS, column]) or _varies(run[:, column]) for run in series.values):
            empty = all(np.isnan(run[:, column]).all() for run in series.values)
            raise DataError(
                f"State {name!r} {'has no values' if empty else 'is constant'}, so it has no dynamics to "
                "learn. Leave it out of the states; if it is a setting of each run, make it an input."
            )
    for name, signal in series.inputs.items():
        if all(np.isnan(block).all() for block in blocks(*signal)):
            raise DataError(f"Input {name!r} has no values. Leave it out.")
    _check_independent(series, learns_inputs)


def warn_of_constant_inputs(series: Series, stated: Collection[str]) -> None:
    """Warn of each input whose effect cannot be learned because it never changes, unless physics has `stated` it."""
    for name, signal in series.inputs.items():
        if name not in stated and not _varies(np.array([f.reduce(run) for run in signal for f in (np.fmin, np.fmax)])):
            warn(f"Input {name!r} never changes, so its effect cannot be learned. {_STEP_TEST}")


def _varies(column: Array) -> bool:
    low, high = np.fmin.reduce(column), np.fmax.reduce(column)
    return bool(high - low > 1e-14 * max(abs(low), abs(high)))


def _check_independent(series: Series, learns_inputs: bool) -> None:
    """Refuse a column that is a copy of another, and warn of sums that are conserved."""
    for relation in linear_relations(series):
        has_input = not series.inputs.keys().isdisjoint(relation.names)
        if not learns_inputs and set(relation.names) <= set(series.inputs):
            continue
        if len(relation.names) == 2 and (has_input or (relation.total == 0 and relation.weights[1] < 0)):
            raise DataError(
                f"Columns {listing(relation.names)} are duplicates, up to scale and offset, "
                "so no fit can tell them apart. Leave one of them out."
            )
        warn(
            f"Columns {listing(relation.names)} are linearly dependent: {relation} is conserved. So the equations are "
            "not unique. The fit takes the shortest, which hold only where that sum has this value."
        )


def inputs_look_smooth(runs: list[Run]) -> Array:
    """Tell of each input that changes whether it seems to move between samples: its changes correlate by over half."""
    changes = np.nan_to_num(np.diff(np.concatenate([run.inputs[:_LOOKED_AT] for run in runs]), axis=0))
    return (np.sum(changes[1:] * changes[:-1], axis=0) > np.sum(changes**2, axis=0) / 2)[changes.any(axis=0)]


def isolated_spike(runs: list[Run], names: Sequence[str]) -> str | None:
    """Describe a value that lies many ranges outside its column while its neighbours do not, such as −999."""
    values, t = np.concatenate([run.values for run in runs]), np.concatenate([run.t for run in runs])
    low, high = np.nanquantile(values, [0.02, 0.98], axis=0)
    outside = np.nan_to_num(np.maximum(values - high, low - values)) / np.where(high > low, high - low, np.inf)
    beside = np.pad(outside, [(1, 1), (0, 0)])
    for row, column in np.argwhere((outside > _SPIKE) & (np.maximum(beside[:-2], beside[2:]) < 1)):
        return f"{names[column]!r} is {values[row, column]:.6g} at t = {t[row]:.6g}"
    return None
