"""Local times from a clock that goes forward or back an hour."""

import numpy as np
import pandas as pd

from hybridsde.errors import DataError

_HOUR = pd.Timedelta(hours=1)
# One zone for each of the common rules of summer time.
_ZONES = [
    *["Europe/Berlin", "Europe/London", "Europe/Athens", "America/New_York", "America/Santiago"],
    *["Australia/Sydney", "Pacific/Auckland", "Asia/Jerusalem", "Africa/Cairo"],
]


def in_zone(local: pd.Series, zone: str, sequences: pd.Series) -> pd.Series:
    """Place local times in `zone`. In the hour that comes twice, each of the `sequences` of rows turns back once."""
    readings = [local.dt.tz_localize(zone, np.full(len(local), summer), "NaT") for summer in (True, False)]
    for row in local.index[readings[0].isna()]:
        raise DataError(
            f"The time {local[row]} in row {row + 1} of the data does not exist in {zone}, whose clocks skip that "
            "hour. Check timezone; if the logger keeps one time all year, give its offset, such as timezone='+01:00'."
        )
    is_twice, is_falling = readings[0] != readings[1], _steps(local, sequences).median() < pd.Timedelta(0)
    placed = readings[0].mask(readings[1] < readings[0], readings[1])
    twice = local[is_twice][:: -1 if is_falling else 1]
    for _, hour in twice.groupby([sequences[twice.index], twice.dt.year]):
        if (steps := hour.diff()).min() <= pd.Timedelta(0):
            later = hour.index[steps.argmin() :]
            placed[later] += (readings[0][later] - readings[1][later]).abs()
    return placed


def refuse_clock_change(local: pd.Series, sequences: pd.Series) -> None:
    """Raise where local times skip or repeat the very hour that the clocks of some zone do."""
    steps = _steps(local, sequences)
    middles, usual = local - steps / 2, steps.median()
    if not abs(usual) <= _HOUR:
        return
    steps, usual = (-steps, -usual) if usual < pd.Timedelta(0) else (steps, usual)
    skips = (steps > max(_HOUR, 1.5 * usual)) & (steps <= _HOUR + 1.5 * usual)
    repeats = (steps >= -_HOUR) & (steps < (usual / 2 if usual > _HOUR / 2 else pd.Timedelta(0)))
    for zone in _ZONES if skips.any() or repeats.any() else ():
        skipped = middles[skips].dt.tz_localize(zone, np.ones(skips.sum(), bool), "NaT")
        repeated = middles[repeats].dt.tz_localize(zone, "NaT", "shift_forward")
        for row in [*skipped.index[skipped.isna()], *repeated.index[repeated.isna()]]:
            raise DataError(
                f"The clock goes {'forward' if skips[row] else 'back'} an hour at {local[row]}, in row {row + 1} of "
                f"the data, as summer time makes it. Name the logger's zone, such as timezone={zone!r}; or give "
                "timezone='UTC' if its clock never changes."
            )


def _steps(local: pd.Series, sequences: pd.Series) -> pd.Series:
    return local.groupby(sequences).diff()
