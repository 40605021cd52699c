"""The keywords of `read`, checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from hybridsde.data.clock import SECONDS
from hybridsde.errors import ConfigError, is_number, require_choice, require_integer, require_positive

Column = str | int
Columns = Sequence[Column] | Column | None

AXES = ["runs", "time", "states"]
_OFFLINE = ["unavailable", "unknown"]  # as home automation lists a sensor that does not answer


@dataclass
class Request:
    """The keywords of `read`. What may be one value or several is a list here.

    Attributes:
        header: the header's lines in rising order; empty if there is none, and None if it is to be found.
        unwrap: each angle's period, or None where it is to be recognised; True for all the states.
    """

    time: list[Column]
    dt: float | None
    states: list[Column]
    inputs: list[Column]
    group: list[Column]
    long: list[Column]
    layout: str
    time_unit: str | None
    time_direction: str | None
    timezone: str | None
    date_format: str | None
    encoding: str | None
    decimal: str | None
    missing: list[str | float]
    sheet: Column | None
    variable: list[str]
    axes: list[str]
    header: list[int] | None
    valid: str | None
    unwrap: dict[Column, float | None] | bool
    replicates: bool = False

    def __post_init__(self) -> None:
        require_choice("layout", self.layout, ("table", "columns", "rows", "continued"))
        if self.long and (len(self.long) != 2 or self.layout != "table"):
            raise ConfigError("long needs the column of names and that of values, and cannot go with another layout.")
        try:
            pd.Timestamp(0, tz=None if self.timezone is None else str(self.timezone) or "?")
        except (LookupError, ValueError, OSError):
            raise ConfigError(
                f"Unknown timezone {self.timezone!r}. Give one like 'Europe/Berlin' or '+01:00'."
            ) from None
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError, TypeError):
            raise ConfigError(f"Unknown encoding {self.encoding!r}. Give one like 'utf-8' or 'cp1250'.") from None
        if self.time_unit is not None:
            singular = str(self.time_unit).removesuffix("s")
            self.time_unit = require_choice("time_unit", singular if singular in SECONDS else self.time_unit, SECONDS)
        if self.time_direction is not None:
            require_choice("time_direction", self.time_direction, ("forward", "backward"))
        if self.decimal is not None:
            require_choice("decimal", self.decimal, (".", ","))
        if self.date_format is not None and "%" not in str(self.date_format):
            raise ConfigError(f"date_format must be a pattern such as '%d/%m/%Y', not {self.date_format!r}.")
        if not all(isinstance(mark, str) or is_number(mark) for mark in self.missing):
            raise ConfigError(f"missing must list numbers or words, such as [-999, 'lost'], not {self.missing!r}.")
        self.missing = self.missing + _OFFLINE if self.long else self.missing
        if self.valid is not None and not isinstance(self.valid, str):
            raise ConfigError(f"valid must be a condition as text, such as 'likelihood > 0.9', not {self.valid!r}.")
        if self.axes and sorted(map(str, self.axes)) not in (sorted(AXES), sorted(AXES[1:])):
            raise ConfigError(f"axes must list time and states, and runs for a 3-D array, in order; got {self.axes}.")


def header_lines(header: Any) -> list[int] | None:
    """Check the keyword `header`, and return it as `Request` holds it."""
    if header is None or isinstance(header, bool):
        return [] if header is False else None
    return sorted({require_integer("Each line of header", line, 0) for line in listed(header)})


def angle_periods(unwrap: Any) -> dict[Column, float | None] | bool:
    """Check the keyword `unwrap`, and return it as `Request` holds it."""
    if isinstance(unwrap, bool):
        return unwrap
    if isinstance(unwrap, Mapping):
        return {name: require_positive(f"The period of {name!r} in unwrap", size) for name, size in unwrap.items()}
    if not all(isinstance(column, str | int) for column in listed(unwrap)):
        raise ConfigError(f"unwrap must be true, a list of columns, or a mapping of them to periods, not {unwrap!r}.")
    return dict.fromkeys(listed(unwrap))


def listed(given: Any) -> list[Any]:
    """Return one value or several as a list, and None as an empty one."""
    if given is None:
        return []
    return list(given) if isinstance(given, Sequence | np.ndarray) and not isinstance(given, str) else [given]
