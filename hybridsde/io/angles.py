"""Unwrap angles that an instrument reports within one turn."""

import numpy as np

from hybridsde.arrays import Array
from hybridsde.errors import DataError, counted, warn

_TURNS = (2 * np.pi, 360.0)


def unwrap_runs(angle: Array, runs: list[Array], period: float | None, label: object, notes: list[str]) -> Array:
    """Add whole periods to `angle` so that no step within a run, or across its gaps, exceeds half of one.

    `runs` holds the rows of each run in the order of time. What was done is added to `notes`.
    """
    runs = [rows[np.isfinite(angle[rows])] for rows in runs]
    steps = np.abs(np.concatenate([np.diff(angle[rows]) for rows in runs]))
    if not len(steps):
        return angle
    period = period or _recognise_period(np.ptp(angle[np.concatenate(runs)]), steps.max(), label)
    if doubtful := int(np.sum(np.abs(steps % period / period - 0.5) < 0.05)):
        warn(
            f"The angle {label!r} moves by nearly half a turn at {counted(doubtful, 'step')}, so it may be unwrapped "
            "in the wrong direction there. Mask lost frames with valid=, or sample faster."
        )
    unwrapped = angle.copy()
    for rows in runs:
        unwrapped[rows] = np.unwrap(angle[rows], period=period)
    notes.append(f"unwrapped {label!r} with the period {period:.6g}")
    return unwrapped


def _recognise_period(span: float, largest_step: float, label: object) -> float:
    """Choose radians or degrees, whichever turn holds the values.

    A jump across a much smaller span means another period, and is refused.
    """
    period = next((turn for turn in _TURNS if span <= 1.01 * turn), _TURNS[-1])
    wraps = largest_step > 0.75 * span or largest_step > period / 2
    if wraps and not 0.8 * period < span <= 1.01 * period:
        raise DataError(
            f"The angle {label!r} spans {span:.6g} and jumps by {largest_step:.6g}, so its period is evidently "
            f"neither 2π nor 360. Give it, as in unwrap={{{label!r}: 4096}}."
        )
    return period
