"""What is known of the state before any measurement."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.data.run import Run, median_step
from hybridsde.errors import DataError
from hybridsde.model.formulas import Formulas, restored_rows, saved_rows
from hybridsde.model.parameters import Parameter
from hybridsde.model.part import Saved, Surroundings
from hybridsde.model.variables import Variables

_LEAD_STEPS, _LEAD_RUNS = 10_000, 10  # how far before the data the initial values may hold: the longer of these


class InitialState(Formulas, saved_as="initial_state"):
    """p(h₀): independent normals for the `stated` states, and for the others a vague prior as wide as the data.

    Args:
        stated: for some states, the mean and the sd, as expressions in the inputs and the parameters.
        time: at which those hold; by default at each run's first row.
    """

    def __init__(
        self,
        variables: Variables,
        stated: Mapping[str, tuple[Expr, Expr]] | None = None,
        parameters: Sequence[Parameter] = (),
        time: float | None = None,
    ) -> None:
        self.stated, self.time = dict(stated or {}), time
        super().__init__([row for pair in self.stated.values() for row in pair], parameters, variables)

    @property
    def is_stated(self) -> Array:
        """Marks the states that are stated."""
        return np.array([state in self.stated for state in self.variables.states], dtype=bool)

    @property
    def is_certain(self) -> bool:
        """Whether every state is stated, and without any spread."""
        return len(self.stated) == len(self.variables.states) and all(sd.is_zero for sd in self.expressions[1::2])

    def require_near(self, runs: list[Run], longest_lead: float | None = None) -> None:
        """Refuse `runs` that begin before `time`, or so long after it that they must be on another clock."""
        if self.time is None:
            return
        if longest_lead is None:
            longest_lead = max(_LEAD_STEPS * median_step(runs), _LEAD_RUNS * max(np.ptp(run.t) for run in runs))
        for run in runs:
            seen = f"The initial values hold at t = {self.time:.12g}, but a run begins"
            if run.t[0] < self.time - 1e-9 * np.ptp(run.t):
                raise DataError(
                    f"{seen} earlier, at {run.t[0]:.12g}. Leave out the earlier rows, or correct initial.t."
                )
            if run.t[0] > self.time + longest_lead:
                raise DataError(
                    f"{seen} far later, at {run.t[0]:.12g}. Give initial.t on the clock of the data's time stamps, "
                    "or leave it out if the values hold at each run's first row."
                )

    def moments(self, forcing: Array, values: Array) -> Array:
        """Return the means and the variances (2, runs, d, rows), NaN where none is stated.

        `forcing` (runs, inputs + 1) holds the inputs and the time at each start, and `values` is (rows, free) or
        (runs, rows, free).
        """
        d = len(self.variables.states)
        found = np.full((2, len(forcing), d, values.shape[-2]), np.nan)
        with np.errstate(all="ignore"):
            arguments = [*np.full(d, np.nan), *forcing.T[:, :, None], *np.moveaxis(values, -1, 0)]
            rows = self.tape.run(arguments, np, np.float64)
            for state, mean, sd in zip(self.stated, rows[::2], rows[1::2], strict=True):
                place = self.variables.states.index(state)
                found[0, :, place], found[1, :, place] = np.nan_to_num(mean, nan=np.inf), sd**2
        return found

    def saved(self) -> Saved:
        return {"states": list(self.stated), "time": self.time, **saved_rows(self.rows, self.parameters)}

    @classmethod
    def restored(cls, saved: Saved, surroundings: Surroundings) -> Self:
        rows, parameters = restored_rows(saved, surroundings.variables)
        stated = dict(zip(saved["states"], zip(rows[::2], rows[1::2], strict=True), strict=True))
        return cls(surroundings.variables, stated, parameters, saved["time"])
