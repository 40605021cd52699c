"""What every check is given: residuals and data as arrays, and the few facts about the fit that shape its advice."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.inference.likelihoods.steps import Steps
from hybridsde.model.variables import Variables


@dataclass(frozen=True)
class Subject:
    """A fit under examination.

    Attributes:
        measured: the names of the columns of `runs`.
        options: those that the fit was given, so that no finding advises one again.
        sensitivities: from a state and points (variables, n) to the drift's slope by each fitted value, by name.
        has_laws: whether a search of the wide library found terms, which naming terms alone would switch off.
    """

    variables: Variables
    measured: tuple[str, ...]
    runs: list[Run]
    steps: Steps
    is_filtered: bool
    options: Mapping[str, Any]
    sensitivities: Callable[[int, Array], dict[str, Array]]
    has_laws: bool = False

    @cached_property
    def run_starts(self) -> Array:
        """The row at which each run begins, counted through all runs."""
        return np.cumsum([0, *map(len, self.runs[:-1])])

    @cached_property
    def run_of_step(self) -> Array:
        """The run in which each step lies."""
        return np.searchsorted(self.run_starts, self.steps.rows, side="right") - 1

    def column(self, column: int) -> Array:
        """A measured column through all runs, as far as the steps reach."""
        last = self.run_of_step.max(initial=0)
        return (
            np.concatenate([run.values[:, column] for run in self.runs[: last + 1]])
            if last
            else self.runs[0].values[:, column]
        )

    def values_near(self, step: int, column: int, offsets: list[int]) -> Array:
        """A column's values at `offsets` rows from the end of a step; NaN beyond its run."""
        run = self.run_of_step[step]
        rows, values = self.steps.rows[step] - self.run_starts[run] + np.array(offsets), self.runs[run].values
        return np.where((rows >= 0) & (rows < len(values)), values[np.clip(rows, 0, len(values) - 1), column], np.nan)

    def driven_state(self, column: int) -> int | None:
        """The state whose noise a measured column shows first: itself, or under order 2 its velocity."""
        if (name := self.measured[column]) not in self.variables.states:
            return None
        return self.variables.states.index(f"{name}_dot" if self.variables.order == 2 else name)

    @property
    def has_noise_law(self) -> bool:
        """Whether G depends on the state."""
        return self.options.get("noise", "diagonal") not in ("diagonal", "scalar", "full", "none")

    @cached_property
    def is_whole_numbers(self) -> bool:
        """Whether the data may be counts."""
        values = self.runs[0].values[:1000]
        return not np.nan_to_num(values % 1).any() and not (values < 0).any()
