"""Events: doses, dilutions, harvests and resets, which change the state at once at known times."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.model.formulas import Formulas, restored_rows, saved_rows
from hybridsde.model.parameters import Parameter
from hybridsde.model.part import Saved, Surroundings
from hybridsde.model.variables import Variables
from hybridsde.symbolic.functions import comparisons_in
from hybridsde.symbolic.tape import Tape

_SAME_TIME = 1e-9  # of the span of the times


class Event(NamedTuple):
    """At each row where `when` is not zero, the states in `sets` take these values, which use the state before."""

    when: Expr
    sets: Mapping[str, Expr]


class Events(Formulas, saved_as="events"):
    """h ← φ(h, u, t), right after a row's measurement. Events at one row happen in their order.

    The rows of the formulas are the conditions, and then each event's new value of every state.

    Args:
        own_inputs: those that no other part uses. They belong to their row alone, and are 0 where they are empty.
    """

    def __init__(
        self,
        variables: Variables,
        events: Sequence[Event] = (),
        parameters: Sequence[Parameter] = (),
        own_inputs: Sequence[str] = (),
    ) -> None:
        self.events, self.own_inputs = list(events), list(own_inputs)
        self.is_own = np.isin(variables.inputs, self.own_inputs)
        states = list(zip(variables.states, variables.symbols, strict=False))
        maps = [event.sets.get(name, symbol) for event in events for name, symbol in states]
        super().__init__([*(event.when for event in events), *maps], parameters, variables)

    def __len__(self) -> int:
        return len(self.events)

    @property
    def maps(self) -> list[list[Expr]]:
        """For each event, the new value of every state."""
        rows, d = self.expressions[len(self) :], len(self.variables.states)
        return [rows[event * d : (event + 1) * d] for event in range(len(self))]

    @cached_property
    def _times(self) -> list[list[float]]:
        """For each event, the times that its condition names, as in `t == 24`."""
        time, found = self.variables.symbols[-1], []
        for condition in self.expressions[: len(self)]:
            sides = [set(each.args) for each in comparisons_in(condition) if each.func.__name__ == "=="]
            found.append([float(other) for pair in sides if time in pair for other in pair if other.is_number])
        return found

    def missing_times(self, t: Array) -> Array:
        """Return the times of events that fall between the rows `t`, where a solver has to stop too."""
        times = np.unique([time for own in self._times for time in own if t[0] < time < t[-1]])
        return times[[np.abs(t - time).min() > _SAME_TIME * (t[-1] - t[0]) for time in times]] if len(times) else times

    def fires(self, t: Array, inputs: Array, is_row: Array | bool = True) -> Array:
        """Mark the events (times, events) that follow each of the times `t`.

        At a time that `is_row` does not mark, only an event that names this time happens. Unless a condition reads one
        of the `own_inputs`, it holds once for rows that share a time, after the last of them.
        """
        found = np.zeros((len(t), len(self)), dtype=bool)
        for event, times in enumerate(self._times):
            exact, condition = t.copy(), self.expressions[event]
            for time in times:
                exact[np.abs(t - time) <= _SAME_TIME * (t[-1] - t[0])] = time
            tape = Tape([condition], self.variables.symbols[len(self.variables.states) :])
            found[:, event] = (np.abs(tape(np.vstack([inputs.T, exact]))[0]) > 0) & (is_row | np.isin(exact, times))
            if not any(symbol.name in self.own_inputs for symbol in condition.free_symbols):
                found[:-1, event] &= np.diff(t) > 0
        return found

    def applied(self, fired: Array, states: Array, forcing: Array, values: Array) -> Array:
        """Return `states` (n, d) after the events that `fired` (events,) or (n, events) marks.

        The inputs and time in `forcing`, and this part's `values`, are each one row or n.
        """
        d = states.shape[1]
        for event in np.flatnonzero(np.atleast_2d(fired).any(axis=0)):
            rows = self.tape.broadcast([*states.T, *forcing.T, *values.T], (len(states),))
            moved = rows[:, len(self) + event * d : len(self) + (event + 1) * d]
            states = np.where(fired[..., event, None], moved, states)
        return states

    def changes(self, run: Run, states: Array) -> Array:
        """Return the `Run.event_changes` of `states` (rows, d) along `run`. Any that takes a free parameter is NaN."""
        inputs, unknown = run.filled_inputs(), np.full(len(self.free), np.nan)
        changes = self.applied(self.fires(run.t, inputs), states, np.column_stack([inputs, run.t]), unknown) - states
        changes[np.searchsorted(run.t, self.missing_times(run.t)) - 1] = np.nan
        return changes

    def marked_in(self, runs: list[Run]) -> list[Run]:
        """Return `runs` with zeros in the `own_inputs`, and with `event_changes` if the columns are the states."""
        if not self.events:
            return runs
        runs = [replace(run, inputs=np.where(self.is_own & np.isnan(run.inputs), 0, run.inputs)) for run in runs]
        if self.variables.columns != self.variables.states:
            return runs
        return [replace(run, event_changes=self.changes(run, run.values)) for run in runs]

    def saved(self) -> Saved:
        rows = [row for event in self.events for row in (event.when, *event.sets.values())]
        states = [list(event.sets) for event in self.events]
        return {"states": states, "own_inputs": self.own_inputs, **saved_rows(rows, self.parameters)}

    @classmethod
    def restored(cls, saved: Saved, surroundings: Surroundings) -> Self:
        rows, parameters = restored_rows(saved, surroundings.variables)
        events = [Event(rows.pop(0), {state: rows.pop(0) for state in states}) for states in saved["states"]]
        return cls(surroundings.variables, events, parameters, saved["own_inputs"])


NO_EVENTS = Events(Variables(()))
