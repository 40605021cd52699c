"""`Series`: one or more runs of measured states, with their times and control inputs."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from hybridsde.arrays import Array, as_floats
from hybridsde.data.blocks import ROWS, blocks, gathered, slices, steps
from hybridsde.data.clock import Clock, converted
from hybridsde.data.grid import restore_grid
from hybridsde.errors import ConfigError, DataError, counted, listing, require_positive, warn


class Series:
    """Measured states over time.

    Args:
        values: an (n, d) array, tensor or DataFrame, or a list of them, one a run. NaN is a missing value.
        dt: the step between rows. Give this or `t`.
        t: the time of each row; for several runs, a list, one array that they share, or a column's name.
        names: the states' names. By default a DataFrame's columns, or `x, y, z`, or `x1 … xd` past three.
        inputs: control inputs by name, each shaped like `t`, or one number a run.

    Attributes:
        values, t: lists of arrays, one a run.
        names: the states' names.
        inputs: for each input's name, a list of arrays, one a run.
        notes: what `read` skipped or assumed, in words.
        clock: the origin and the unit of `t`, if `read` found dates or clock times; else None.
    """

    clock: Clock | None = None

    def __init__(
        self,
        values: Any,
        dt: float | None = None,
        t: Any = None,
        names: Sequence[str] | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> None:
        if inputs is not None and not hasattr(inputs, "items"):
            raise ConfigError("inputs must map each name to its values, as in inputs={'u': array}.")
        runs, t = _without_time(_split_runs(values), t)
        labels = _column_labels(runs[0])
        self.values = [_as_table(run, labels) for run in runs]
        self.names = _state_names(labels if names is None else names, self.values)
        self.inputs = {
            str(name): self._per_row(signal, f"input {name!r}")
            for name, signal in ({} if inputs is None else inputs).items()
        }
        self.t = self._times(dt, t)
        _check_names([*self.names, *self.inputs])
        self._check_finite()
        self.notes: list[str] = []

    def __repr__(self) -> str:
        return f"Series({self.describe()})"

    def describe(self) -> str:
        """Describe the runs, rows, columns, steps and missing values in one line."""
        missing = sum(int(np.isnan(block).sum()) for block in blocks(*self.values))
        facts = [
            counted(len(self.values), "run"),
            counted(sum(map(len, self.values)), "row"),
            f"states {listing(self.names, 8)}",
            f"inputs {listing(self.inputs, 8)}" if self.inputs else "",
            _describe_steps(self.t),
            counted(missing, "missing value") if missing else "no missing values",
            str(self.clock or ""),
            *self.notes,
        ]
        return "; ".join(filter(None, facts))

    def on_clock(self, clock: Clock | None) -> Self:
        """Return this series with its times counted on `clock`. Plain numbers are taken to be on it already."""
        if clock is None or clock == self.clock:
            return self
        moved = copy.copy(self)
        moved.clock, moved.t = clock, [converted(t, self.clock, clock) for t in self.t]
        return moved

    def _per_row(self, signal: Any, what: str) -> list[Array]:
        """Return `signal` as one vector a run, each as long as its run."""
        if np.isscalar(signal) or (isinstance(signal, list | tuple) and all(map(np.isscalar, signal))):
            levels = as_floats(signal, what).reshape(-1)
            if what != "t" and len(levels) in (1, len(self.values)):  # a setting, of all runs or of each
                return [np.full(len(run), levels[i % len(levels)]) for i, run in enumerate(self.values)]
        several = isinstance(signal, list | tuple) and len(signal) > 0 and np.ndim(signal[0]) > 0
        if several or (len(self.values) > 1 and np.ndim(signal) == 2 and np.shape(signal)[1] > 1):
            vectors = [as_floats(part, what) for part in signal]
        else:
            vectors = [as_floats(signal, what)] * len(self.values)
        if len(vectors) != len(self.values):
            raise DataError(f"{what} has {len(vectors)} runs, values has {len(self.values)}. Give one each.")
        for run, (vector, table) in enumerate(zip(vectors, self.values, strict=True)):
            if vector.shape not in [(len(table),), (len(table), 1)]:
                raise DataError(
                    f"{what} has shape {vector.shape}, but there are {len(table)} rows{self._run_suffix(run)}. "
                    "Give one number a row."
                )
        return [vector.reshape(-1) for vector in vectors]

    def _times(self, dt: float | None, t: Any) -> list[Array]:
        if (dt is None) == (t is None):
            raise ConfigError("Give exactly one of dt= (the step between rows) and t= (each row's time).")
        if dt is not None:
            step, counts = require_positive("dt", dt), list(map(len, self.values))
            return [gathered((step * np.arange(rows.start, rows.stop) for rows in slices(n)), (n,)) for n in counts]
        return [self._check_stamps(stamps, run) for run, stamps in enumerate(self._per_row(t, "t"))]

    def _check_stamps(self, stamps: Array, run: int) -> Array:
        """Return one run's times, with a rounded grid restored. Refuse them unless they rise."""
        if _is_long_and_sound(stamps):
            return stamps
        if not np.isfinite(stamps).all():
            row = np.argmin(np.isfinite(stamps))
            raise DataError(
                f"Time is missing or infinite at row {row + 1}{self._run_suffix(run)}. Remove that row, or give dt=."
            )
        t = restore_grid(stamps)
        gaps = np.diff(t)
        written = np.diff(stamps)
        if run == 0 and t is not stamps and written.min() > 0 and np.abs(written - gaps).max() > 0.25 * gaps.min():
            warn(
                f"The uneven time stamps were read as a regular step of {gaps.mean():.6g}, rounded. If that is "
                "right, give it as dt=. If they are exact, add rows of missing values to make them regular."
            )
        if np.any(gaps < 0):
            row = np.argmax(gaps < 0)
            raise DataError(
                f"Time jumps back from {t[row]:.12g} to {t[row + 1]:.12g} at row {row + 2}{self._run_suffix(run)}. "
                "If several runs are stacked, name the column that tells them apart with group=, or give "
                "group='blocks', or pass a list of runs. For a row a reading, give long=; for a clock that was set "
                "back, timezone=. Otherwise sort the rows by time."
            )
        if np.any(gaps == 0):
            row = np.argmax(gaps == 0)
            raise DataError(
                f"Time repeats: {t[row]:.12g} stands at rows {row + 1} and {row + 2}{self._run_suffix(run)}. Remove "
                "the repeated rows, separate the runs with group=, give long= if each row is one reading, or give dt= "
                "if the step is regular."
            )
        return t

    def _check_finite(self) -> None:
        for run, table in enumerate(self.values):
            columns = dict(zip(self.names, table.T, strict=True))
            columns |= {name: signal[run] for name, signal in self.inputs.items()}
            for name, column in columns.items():
                if any(np.isinf(block).any() for block in blocks(column)):
                    raise DataError(
                        f"{name!r} is infinite at row {np.argmax(np.isinf(column)) + 1}{self._run_suffix(run)}. "
                        "Replace infinities by NaN to treat them as missing."
                    )

    def _run_suffix(self, run: int) -> str:
        return f" of run {run + 1}" if len(self.values) > 1 else ""


def default_names(count: int) -> list[str]:
    """Name states that have no names: `x, y, z`, or `x1 … xd` past three."""
    return ["x", "y", "z"][:count] if count <= 3 else [f"x{i + 1}" for i in range(count)]


def _without_time(runs: list[Any], t: Any) -> tuple[list[Any], Any]:
    """Drop a DataFrame's column that is given as the time, by name or as itself, so that it is not also a state."""
    name = t if isinstance(t, str) else getattr(t[0] if isinstance(t, list) and t else t, "name", None)
    if name is None or not all(name in getattr(run, "columns", ()) for run in runs):
        return runs, t
    return [run.drop(columns=name) for run in runs], [run[name] for run in runs] if isinstance(t, str) else t


def _split_runs(values: Any) -> list[Any]:
    if isinstance(values, Mapping):
        raise DataError("values is a mapping. Pass pandas.DataFrame(values), or an (n, d) array with names=.")
    if isinstance(values, list | tuple):
        if not values:
            raise DataError("values is empty. Give an (n, d) array, or a list of them.")
        first = values[0]
        is_row = not hasattr(first, "shape") and as_floats(first, "values").ndim == 1
        return [values] if is_row or np.ndim(first) == 0 else list(values)
    return list(values) if getattr(values, "ndim", 0) == 3 and len(values) else [values]


def _column_labels(run: Any) -> list[str] | None:
    labels = list(getattr(run, "columns", [getattr(run, "name", None)]))
    return labels if all(isinstance(label, str) for label in labels) else None


def _as_table(run: Any, labels: list[str] | None) -> Array:
    own = _column_labels(run)
    if labels and own and own != labels:
        if sorted(own) != sorted(labels):
            raise DataError(f"The runs' columns differ: {listing(labels)} and {listing(own)}. Rename them.")
        run = run[labels]
    if isinstance(run, np.memmap) and run.dtype != float and run.size:
        run = gathered((as_floats(block, "values") for block in blocks(run)), run.shape)
    table = as_floats(run, "values")
    if table.ndim not in (1, 2) or table.size == 0:
        raise DataError(f"A run must have shape (rows, states) and not be empty; got shape {table.shape}.")
    return table.reshape(len(table), -1)


def _state_names(names: Sequence[str] | None, runs: list[Array]) -> list[str]:
    widths = sorted({run.shape[1] for run in runs})
    if len(widths) > 1:
        raise DataError(f"The runs have {listing(widths)} columns. Every run needs the same states.")
    if names is None:
        return default_names(widths[0])
    names = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(names) != widths[0]:
        raise DataError(
            f"There are {len(names)} names for {widths[0]} columns. Give one name a column, "
            "and transpose the array if time runs along its second axis."
        )
    return names


def _check_names(names: list[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise DataError(f"The name {name!r} is used twice. Give each state and input its own name.")
        if name == "t":
            raise DataError("The name 't' means time. Pass that column as the time, or rename it.")
        if not name.strip() or "`" in name or not name.isprintable():
            raise DataError(f"The name {name!r} is empty, or has a backtick or a line break. Rename it.")
        seen.add(name)


def _describe_steps(times: list[Array]) -> str:
    if not (ends := [(block.min(), block.max()) for block in steps(*times)]):
        return ""
    if np.ptp(ends) <= 1e-3 * np.max(ends):
        return f"step {sum(t[-1] - t[0] for t in times) / sum(len(t) - 1 for t in times):.6g}"
    return f"uneven steps from {np.min(ends):.4g} to {np.max(ends):.4g}"


def _is_long_and_sound(stamps: Array) -> bool:
    """Tell whether long `stamps` rise, and are no rounded grid, without making an array of their length."""
    if len(stamps) <= ROWS or not all(block.min() > 0 and np.isfinite(block.max()) for block in steps(stamps)):
        return False
    ends = stamps[:ROWS], stamps[-ROWS:]
    return all(np.abs(restore_grid(end) - end).max() <= 1e-6 * np.diff(end).mean() for end in ends)
