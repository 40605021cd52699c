"""A model beside data: what the checks and the plots share, each part computed once."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from hybridsde.analysis.derived.autonomous import AutonomousModel
from hybridsde.analysis.diagnostics.advice import Advisor, Changes
from hybridsde.analysis.diagnostics.replicas import Replicas, replicas_of
from hybridsde.arrays import Array
from hybridsde.data.readings import may_be_counts
from hybridsde.data.run import Run
from hybridsde.data.sampling import one_in
from hybridsde.inference.likelihoods.filter_steps import filter_steps
from hybridsde.inference.likelihoods.likelihood import Method
from hybridsde.inference.likelihoods.steps import Steps
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.variables import Variables
from hybridsde.symbolic.notation import to_text

_PLOT_EFFORT = 10
_PIECE, _PLOTTED_ROWS, _PLOTTED_RUNS = 100_000, 2_000_000, 2000


@dataclass(frozen=True)
class Subject:
    """A fitted `model` under examination, and the `runs` to judge it on.

    Attributes:
        method: the likelihood that gives the residuals.
        start: a state that the data visited.
        advisor: words the advice that the fit's options allow.
    """

    model: StateSpaceModel
    runs: list[Run]
    method: Method
    start: Array
    seed: int
    advisor: Advisor

    @cached_property
    def steps(self) -> Steps:
        """The residuals of a sample of the steps.

        Random effects are drawn, since at their modes they take up each run's mean residual, and the rest correlate.
        """
        with np.errstate(all="ignore"):
            if self.model.variation.varying:
                return filter_steps(self.model, self.runs, np.random.default_rng(self.seed))
            return self.method.on(self.model, self.runs).steps(self.model)

    @cached_property
    def replicas(self) -> Replicas:
        """Simulations of the experiment, as many as the checks can afford."""
        return replicas_of(self.model, self.runs, self.seed)

    @cached_property
    def plotted_replicas(self) -> Replicas:
        """Simulations of more of the experiment, where they are cheap."""
        is_whole = sum(map(len, self.replicas.runs)) > 0.9 * sum(map(len, self.runs))
        if is_whole or not self.model.is_compiled:
            return self.replicas
        return replicas_of(self.model, self.runs, self.seed, _PLOT_EFFORT)

    @cached_property
    def plotted_runs(self) -> list[Run]:
        """All runs; or of very long data, pieces from all over it."""
        pieces = [run[first : first + _PIECE] for run in self.runs for first in range(0, len(run), _PIECE)]
        return pieces[:: max(sum(map(len, self.runs)) // _PLOTTED_ROWS, len(pieces) // _PLOTTED_RUNS) + 1]

    @cached_property
    def spreads(self) -> Array:
        """Each measured column's standard deviation."""
        return np.nanstd(np.vstack([one_in(len(run) // 5000 + 1, run.values) for run in self.runs[:1000]]), axis=0)

    @cached_property
    def dynamics(self) -> AutonomousModel:
        """The model with its inputs and its time at their medians in the data."""
        forcing = np.nanmedian(self.steps.points[len(self.variables.states) :], axis=1)
        return AutonomousModel(self.model, forcing, self.start, self.seed)

    @property
    def is_filtered(self) -> bool:
        """Whether the residuals come from a filter."""
        return self.method.likelihood in ("filter", "particle")

    @property
    def variables(self) -> Variables:
        """The names of the model's states and inputs."""
        return self.model.variables

    @property
    def measured(self) -> tuple[str, ...]:
        """The names of the columns of `runs`."""
        return self.model.measured

    @property
    def options(self) -> Mapping[str, Any]:
        """The options that the fit was given."""
        return self.advisor.options

    def sensitivities(self, state: int, points: Array) -> dict[str, Array]:
        """Return the slope of a state's drift by each fitted value, by name, at `points` (variables, n)."""
        model, drift = self.model, self.model.drift
        own = [j for j, term in enumerate(drift.terms) if term.state == state]
        is_shown = ~drift.known.space.is_weight
        slopes = drift.known.slopes_at(points, model.physics_values)[state, is_shown]
        rows = np.nan_to_num(np.vstack([drift.term_tape(points, model.drift_values)[own], slopes]), posinf=0, neginf=0)
        names = [*(to_text(drift.terms[j].expression) for j in own), *compress(drift.known.space.names, is_shown)]
        return dict(zip(names, rows, strict=True))

    def summands(self, state: int) -> list[Expr]:
        """Return the summands of a state's drift without their coefficients, and with numbers for its parameters."""
        drift, symbols = self.model.drift, self.variables.symbols
        numbers = dict(zip(drift.symbols, map(sympy.Float, self.model.drift_values), strict=True))
        weights = [each.symbol for each in drift.known.free if each.is_weight]
        summands = [each for each in sympy.Add.make_args(drift.expressions[state]) if not each.has_free(*weights)]
        bare = [each.as_independent(*symbols, as_Add=False)[1].xreplace(numbers) for each in summands]
        return [each.xreplace({n: sympy.Float(f"{n:.4g}") for n in each.atoms(sympy.Float)}) for each in bare]

    def other_errors(self, column: int, *families: str) -> list[Changes]:
        """Return the option that gives a column each of the `families` in place of a normal error.

        The other columns keep theirs. There is none if the column's error is not normal, since that was chosen.
        """
        errors = {sensor.column: sensor.error for sensor in getattr(self.model.observation, "sensors", [])}
        if errors.get(name := self.measured[column]) != "normal":
            return []
        others = {key: error for key, error in errors.items() if error != "normal"}
        return [{"error": others | {name: family} if len(errors) > 1 else family} for family in families]

    @cached_property
    def run_starts(self) -> Array:
        """The row at which each run begins, counted through all runs."""
        return np.cumsum([0, *map(len, self.runs[:-1])])

    @cached_property
    def run_of_step(self) -> Array:
        """The run in which each step lies."""
        return self.steps.owners(self.runs)

    def column(self, column: int) -> Array:
        """Return a measured column through all runs, as far as the steps reach."""
        last = self.run_of_step.max(initial=0)
        parts = [run.values[:, column] for run in self.runs[: last + 1]]
        return np.concatenate(parts) if last else parts[0]  # a long run is not copied

    def values_near(self, step: int, column: int, offsets: list[int]) -> Array:
        """Return a column's values at `offsets` rows from the end of a step; NaN beyond its run."""
        run = self.run_of_step[step]
        rows, values = self.steps.rows[step] - self.run_starts[run] + np.array(offsets), self.runs[run].values
        return np.where((rows >= 0) & (rows < len(values)), values[np.clip(rows, 0, len(values) - 1), column], np.nan)

    def driven_state(self, column: int) -> int | None:
        """Return the state whose noise a measured column shows first: itself, or under order 2 its velocity."""
        if (name := self.measured[column]) not in self.variables.states:
            return None
        return self.variables.states.index(f"{name}_dot" if self.variables.order == 2 else name)

    def is_counts(self, column: int) -> bool:
        """Return whether a column may hold counts."""
        values = self.column(column)
        return may_be_counts([values[~np.isnan(values)]])
