"""What the residuals of a closed-form fit say about it."""

import numpy as np

from hybridsde.arrays import Array
from hybridsde.model.equations import Equations
from hybridsde.sparse.increments import Increments
from hybridsde.sparse.quadrature import EndCorrection, residuals
from hybridsde.sparse.whiteness import correlation_doubts, lag_correlations, outlier_doubts

_COARSE = 0.03
_MEASURED = 0.02  # a negative correlation from step to step biases rates by twice its size
_RULE_ERROR = 0.1  # of the noise's variance
_SMOOTH = 0.3  # the correlation from step to step above which residuals are not noise
_SOLVER_ERROR = 5e-3  # of the rates: what an ODE solver at a loose tolerance leaves in simulated data


class Residuals:
    """Attributes:
    systematic: for each state, the variance of residuals that are both tiny and smooth. They are the error of
        whatever computed the data, so no term should be chosen to fit them.
    negligible: for each state, a variance that says nothing about the model.
    """

    def __init__(
        self, equations: Equations, sample: Increments, likelihood: str, correction: EndCorrection | None
    ) -> None:
        self.equations, self.rows, self.likelihood, self.correction = equations, sample.first, likelihood, correction
        steps = sample.whole()
        self.values = residuals(equations, steps, likelihood, correction)
        variances, rates = np.mean(self.values**2, axis=1), steps.rate**2 @ steps.dt / len(sample)
        smooth = lag_correlations(self.values, self.rows)[0] > _SMOOTH
        self.systematic = np.where(smooth & (variances < _SOLVER_ERROR**2 * rates), variances, 0)
        self.negligible: Array = 1e-18 * rates + 100 * (self.systematic + (correction.remainder if correction else 0))
        self.variances = variances
        self.coarseness = (correction or EndCorrection(equations, steps)).coarseness

    def roughness(self) -> str | None:
        """Why the filter would do better, if it would."""
        correlations, error = lag_correlations(self.values, self.rows, self.negligible)
        if correlations.min() < -max(_MEASURED, 3.5 * error):
            state = self.equations.drift.variables.states[int(np.argmin(correlations))]
            return f"the steps of {state!r} correlate by {correlations.min():.2f}, as measurement error makes them"
        # The filter knows nothing of a simulator's Euler steps, so with those it would do no better.
        correction = self.correction
        rule_error = correction.remainder * (self.systematic == 0) if correction and not correction.lag else 0
        if self.coarseness > _COARSE or np.any(rule_error > _RULE_ERROR * self.variances):
            return "the step is too coarse for the closed forms"
        return None

    def misfits(self) -> tuple[str, ...]:
        found = correlation_doubts(self.equations.drift.variables.states, self.values, self.rows, self.negligible)
        if self.correction and self.coarseness > _COARSE:
            found += ("The state moves far within one step, so the coefficients may be biased. Use likelihood=filter.",)
        return found

    def outliers(self, increments: Increments) -> tuple[str, ...]:
        sd = np.sqrt(np.sum(self.equations.noise.amplitude**2, axis=1) + self.negligible)[:, None]
        for chunk in increments.chunks():
            scores = residuals(self.equations, chunk, self.likelihood, self.correction) / sd
            if found := outlier_doubts(self.equations.drift.variables.states, scores, chunk.end[-1]):
                return found
        return ()
