"""A model beside data: what the checks and the plots share, each part computed once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hybridsde.analysis.diagnostics import replicas, residuals, terms
from hybridsde.analysis.diagnostics.replicas import Replicas, replicas_of
from hybridsde.analysis.diagnostics.steps import Method, Steps, steps_of
from hybridsde.analysis.finding import Finding
from hybridsde.data.run import Run
from hybridsde.model.model import Model
from hybridsde.sparse.library import Library

_SMOOTH = 5  # a variance ratio past which the residuals are mostly the model's error, not noise


@dataclass(frozen=True)
class Evidence:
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
        model, steps = self.model, self.steps
        with np.errstate(all="ignore"):
            jumps = [*residuals.heavy_tails(model, steps)]
            if jumps and residuals.is_dominated(steps):
                return jumps
            found = [*terms.missing_drift(model, steps)]
            found += residuals.correlated(model, steps, self.method.likelihood == "filter")
            if max(map(residuals.variance_ratio, steps.scores)) < _SMOOTH:
                found += [*residuals.uneven_noise(model, steps), *jumps]
            if library:
                found += terms.confounded_terms(model, steps, library)
            if self.replicas.runs:
                found += [*replicas.unstable(model, self.replicas, self.runs)] or replicas.inconsistent(
                    model, self.replicas
                )
        return found
