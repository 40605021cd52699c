"""A model beside data: what the checks and the plots share, each part computed once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sympy import Expr

from hybridsde.analysis.diagnostics import checks, simulated, terms
from hybridsde.analysis.diagnostics.advice import Advisor
from hybridsde.analysis.diagnostics.doses import dose_as_rate
from hybridsde.analysis.diagnostics.extrapolation import uncertain_drift
from hybridsde.analysis.diagnostics.replicas import Replicas, replicas_of
from hybridsde.analysis.diagnostics.subject import Subject
from hybridsde.analysis.finding import Finding
from hybridsde.analysis.windows import spread_windows, window_paths
from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.data.sampling import one_in
from hybridsde.inference.library import Library
from hybridsde.inference.likelihoods.filter_steps import filter_steps
from hybridsde.inference.likelihoods.likelihood import Method
from hybridsde.inference.likelihoods.steps import Steps
from hybridsde.model.model import StateSpaceModel

_HORIZON = 50
_PATHS = 19  # the data is then outside their range with probability 0.1
_WINDOWS, _WINDOWS_IN_TORCH = 60, 12
_PLOT_EFFORT = 10
_PIECE, _PLOTTED_ROWS, _PLOTTED_RUNS = 100_000, 2_000_000, 2000


@dataclass(frozen=True)
class DiagnosticContext:
    """A fitted `model`, the `runs` to judge it on, and the likelihood `method` that gives its residuals."""

    model: StateSpaceModel
    runs: list[Run]
    method: Method
    seed: int
    advisor: Advisor

    @cached_property
    def subject(self) -> Subject:
        """What the checks examine."""
        return Subject(
            self.model, self.runs, self.steps, self.method.likelihood in ("filter", "particle"), self.advisor
        )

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

    def findings(self, library: Library | None) -> list[Finding]:
        """Run every check. `library` holds the candidates, if terms were selected among them."""
        with np.errstate(all="ignore"):
            return [
                *dose_as_rate(self.subject),
                *(checks.overriding(self.subject) or self._findings(self.subject, library)),
            ]

    def _findings(self, subject: Subject, library: Library | None) -> list[Finding]:
        found = checks.of_residuals(subject)
        has_cause = any(finding.serious for finding in found)
        if library:
            found += terms.confounded_terms(subject, self._selected_terms(), library)
        if not self.replicas.runs:
            return found
        if unstable := [*simulated.unstable(subject, self.replicas)]:
            return found + unstable
        found += simulated.inconsistent(subject, self.replicas, has_cause)
        found += simulated.poor_coverage(subject, self._forecasts(), self.spreads, has_cause)
        return [*found, *uncertain_drift(self.model, self.runs, self.replicas.runs[0], self.steps.points, self.seed)]

    def _forecasts(self) -> list[tuple[Array, Array]]:
        """Return paths (paths, rows, columns) and what was measured, for windows from all over the data."""
        lengths = list(map(len, self.runs))
        horizon = min(_HORIZON, int(np.median(lengths)) - 1, sum(lengths) // 20)
        if horizon < 2 or self.method.settings.get("lag"):  # such data has its simulator's error, and the model not
            return []
        windows = spread_windows(
            self.model,
            self.runs,
            horizon,
            _WINDOWS if self.model.is_compiled and not self.model.particles else _WINDOWS_IN_TORCH,
        )
        forecasts = window_paths(self.model, windows, _PATHS, np.random.default_rng(self.seed))
        return [(paths, windows[k].future.values[1:]) for k, paths in forecasts]

    def _selected_terms(self) -> list[tuple[int, Expr, float]]:
        sizes = self.model.coefficients / self.model.errors[self.model.drift.coefficients]
        return [(*term, size) for term, size in zip(self.model.drift.terms, sizes, strict=True)]
