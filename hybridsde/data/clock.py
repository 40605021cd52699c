"""`Clock`: which moment each value of t stands for."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from hybridsde.arrays import Array

DAY = 86400.0
_UNITS = {
    ("us", "microsecond"): 1e-6,
    ("ms", "millisecond"): 1e-3,
    ("s", "second"): 1.0,
    ("min", "minute"): 60.0,
    ("h", "hour"): 3600.0,
    ("d", "day"): DAY,
    ("week",): 7 * DAY,
    ("month",): 365.25 / 12 * DAY,
    ("year",): 365.25 * DAY,
}
SECONDS = {name: seconds for names, seconds in _UNITS.items() for name in names}
_MONTHS = {"month": 1, "year": 12}


@dataclass(frozen=True)
class Clock:
    """t counts `unit`s since `origin`.

    Attributes:
        origin: with a time zone, if the data had one.
        monthly_on: if the stamps fall on one day of the month, that day, or 0 for the last. Months and years are then
            counted by the calendar, so that the steps are even.
        has_dates: False for times of day alone, of whose `origin` only the time counts.
    """

    origin: pd.Timestamp
    unit: str
    monthly_on: int | None = None
    has_dates: bool = True

    @classmethod
    def of(cls, dates: pd.DatetimeIndex, unit: str) -> Self:
        """Return the clock that starts at the earliest of these dates."""
        local = dates.tz_localize(None)
        if unit not in _MONTHS or (local - local.normalize()).nunique() > 1:
            return cls(dates.min(), unit)
        day = int(local.day[0]) if local.day.nunique() == 1 else None
        return cls(dates.min(), unit, 0 if local.is_month_end.all() else day)

    def __str__(self) -> str:
        origin = str(self.origin).removesuffix(" 00:00:00") if self.has_dates else self.origin.time()
        return f"time in the unit {self.unit!r} since {origin}"

    def times(self, dates: Any) -> Array:
        """Return t at these dates. Where only the dates or only the clock have a time zone, both are local time."""
        dates = pd.DatetimeIndex(dates)
        if dates.tz is None or self.origin.tz is None:
            dates = dates.tz_localize(self.origin.tz, np.ones(len(dates), bool), "shift_forward")
        if self.monthly_on is None:
            return ((dates - self.origin) / pd.Timedelta(seconds=1)).to_numpy() / SECONDS[self.unit]
        local = (dates.tz_convert(self.origin.tz).tz_localize(None) if dates.tz else dates) - self._into_month
        months = local.to_numpy().astype("datetime64[M]")
        share = (local.to_numpy() - months) / _lengths(months)
        return ((months - self._first_month) / np.timedelta64(1, "M") + share) / _MONTHS[self.unit]

    def dates(self, t: Any) -> pd.DatetimeIndex:
        """Return the dates at the times `t`: to a microsecond, or a millisecond if the unit is over a second."""
        t = np.ravel(t).astype(float)
        if self.monthly_on is None:
            ticks, tick = (1e3, "ms") if SECONDS[self.unit] > 1 else (1e6, "us")
            return self.origin + pd.TimedeltaIndex(np.round(t * SECONDS[self.unit] * ticks).astype(f"m8[{tick}]"))
        whole, share = np.divmod(np.round(t * _MONTHS[self.unit], 10), 1)
        months = self._first_month + whole.astype(int)
        local = pd.DatetimeIndex(months + share * _lengths(months)) + self._into_month
        return local.tz_localize(self.origin.tz, np.ones(len(t), bool), "shift_forward")

    def saved(self) -> dict[str, Any]:
        """Return the clock as plain data."""
        return vars(self) | {"origin": self.origin.isoformat(), "timezone": self.origin.tz and str(self.origin.tz)}

    @classmethod
    def restored(cls, origin: str, timezone: str | None, **others: Any) -> Self:
        """Rebuild a clock from the result of `saved`."""
        return cls(pd.Timestamp(origin, tz=timezone), **others)

    @property
    def _into_month(self) -> pd.Timedelta:
        """How long after the beginning of a month its stamp falls."""
        local = self.origin.tz_localize(None)
        return local - local.normalize() + pd.Timedelta(days=(self.monthly_on or 0) - 1)

    @property
    def _first_month(self) -> np.datetime64:
        return (self.origin.tz_localize(None) - self._into_month).to_datetime64().astype("datetime64[M]")


def converted(t: Array, source: Clock | None, target: Clock | None) -> Array:
    """Return the times `t` of one clock on another. If either is unknown, they are taken to be the same.

    Times of day alone fall on the first day of a clock with dates.
    """
    if source is None or target is None or source == target:
        return t
    if source.has_dates != target.has_dates:
        origin = target.origin.normalize() + (source.origin - source.origin.normalize())
        source = replace(source, origin=origin, monthly_on=None)
    if source.monthly_on is None and target.monthly_on is None:
        return target.times([source.origin])[0] + t * (SECONDS[source.unit] / SECONDS[target.unit])
    return target.times(source.dates(t))


def _lengths(months: Array) -> Array:
    return (months + 1).astype("datetime64[ms]") - months
