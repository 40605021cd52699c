"""A model beside data: what the checks and the plots share, each part computed once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hybridsde.analysis.diagnostics import replicas, residuals, terms
from hybridsde.analysis.diagnostics.replicas import Replicas, replicas_of
from hybridsde.analysis.diagnostics.steps import Method, Steps, steps_of
from hybridsde.analysis.finding import Finding
from hybridsde.data.run import Run
from hybridsde.inference.selection.library import Library
from hybridsde.model.model import Model

_SMOOTH = 5  # a variance ratio past which the residuals are mostly the model's error, not noise


@dataclass(frozen=True)
class DiagnosticContext:
    model: Model
    runs: list[Run]
    method: Method
    seed: int

    @cached_property
    def steps(self) -> Steps:
        with np.errstate(all="ignore"):
            return steps_of(self.model, self.runs, self.method)

    @cached_property
    def replicas(self) -> Replicas:
        return replicas_of(self.model, self.runs, self.seed)

    def findings(self, library: Library | None) -> list[Finding]:
        """`library` holds the candidates, if terms were selected among them."""
        model, steps, is_filtered = self.model, self.steps, self.method.likelihood == "filter"
        with np.errstate(all="ignore"):
            jumps = [*residuals.heavy_tails(model, steps)]
            if jumps and residuals.is_dominated(steps):
                return jumps
            found = [*terms.missing_drift(model, steps)]
            found += residuals.correlated(model, steps, is_filtered)
            if max(map(residuals.variance_ratio, steps.scores)) < _SMOOTH:
                found += [
                    *residuals.noise_level(model, steps, is_filtered),
                    *residuals.uneven_noise(model, steps),
                    *jumps,
                ]
            if library:
                found += terms.confounded_terms(model, steps, library)
            if self.replicas.runs:
                found += [*replicas.unstable(model, self.replicas, self.runs)] or replicas.inconsistent(
                    model, self.replicas
                )
        return [self._beside_counts(finding) for finding in found]

    def _beside_counts(self, finding: Finding) -> Finding:
        values = self.runs[0].values[:1000]
        if finding.code not in ("heavy_tails", "poor_self_consistency") or np.nan_to_num(values % 1).any():
            return finding
        note = "The data are whole numbers, and if they are small, that alone may be the cause."
        return finding._replace(message=f"{finding.message} {note}")
