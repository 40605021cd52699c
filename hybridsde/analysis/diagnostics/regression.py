"""One state's residuals as a regression, in which checks try what the drift may lack."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hybridsde.analysis.diagnostics.statistics import earlier_sums, variance_ratio
from hybridsde.analysis.diagnostics.subject import Subject
from hybridsde.analysis.finding import Finding
from hybridsde.arrays import Array
from hybridsde.data.grid import typical_step
from hybridsde.inference.least_squares import outside, span

HARMFUL = 0.05  # a change of the drift, as a share of its RMS
_GROSS, _TELLING = 0.15, 0.01  # such a share; and the gain in −2 ln L a step that moves a forecast of 50 by 0.7 sd
FEW_VARIABLES = 8


def is_harmful(share: float, gain_per_step: float) -> bool:
    """Return whether a change of the drift by this `share` matters: a small one does only where the noise is weak."""
    return share > _GROSS or (share > HARMFUL and gain_per_step > _TELLING)


class Explanation(NamedTuple):
    """A cause for what a drift leaves: the −2 ln L that it would gain, and its weighted regressors (n, k)."""

    finding: Finding
    gain: float
    columns: Array


@dataclass(frozen=True)
class DriftRegression:
    """Every row is divided by its residual's standard deviation, so a sum of squares is a gain in −2 ln L."""

    subject: Subject
    state: int

    @property
    def name(self) -> str:
        """The state's name."""
        return self.subject.variables.states[self.state]

    @cached_property
    def weights(self) -> Array:
        """One over each residual's standard deviation, and zero where there is no residual."""
        steps = self.subject.steps
        return np.nan_to_num(1 / steps.excess_sd[self.state], posinf=0) * np.isfinite(steps.excess[self.state])

    @cached_property
    def residuals(self) -> Array:
        """The standardised residuals, clipped since an outlier is another finding."""
        return np.clip(np.nan_to_num(self.subject.steps.excess[self.state]) * self.weights, -5, 5)

    @cached_property
    def drift(self) -> Array:
        """The fitted drift, weighted."""
        return np.nan_to_num(self.subject.steps.drift[self.state]) * self.weights

    @cached_property
    def sensitivities(self) -> dict[str, Array]:
        """The weighted slope of the drift by each fitted value that it depends on."""
        slopes = self.subject.sensitivities(self.state, self.subject.steps.points)
        return {name: slope * self.weights for name, slope in slopes.items() if slope.any()}

    @cached_property
    def present(self) -> Array:
        """An orthonormal basis (n, k) of what a refit of the same terms could change."""
        return span(np.reshape(list(self.sensitivities.values()), (-1, len(self.weights))).T)

    @cached_property
    def base(self) -> Array:
        """`present` with a constant and the linear terms, which the fit may have lost through the very fault."""
        points = self.subject.steps.points[:-1]
        linear = np.nan_to_num(points if len(points) <= FEW_VARIABLES else points[[self.state]])
        rows = np.vstack([np.ones(len(self.weights)), linear - linear.mean(axis=1, keepdims=True)])
        return span(np.hstack([self.present, (rows * self.weights).T]))

    @cached_property
    def relaxations(self) -> float:
        """About how often the state forgets its past within the data: 3 for a random walk, however long."""
        steps, used = self.subject.steps, self.weights > 0
        values, dt = steps.points[self.state, used], typical_step(np.diff(steps.t))
        return float(np.sum((dt / self.weights[used]) ** 2) / max(2 * np.nanvar(values), 1e-300))

    def evidence(self, columns: Array, beside: Array) -> float:
        """Return the score statistic of `columns` (n, k) beside an orthonormal basis.

        It is robust to heteroscedastic and autocorrelated noise.
        """
        added, residuals = span(outside(beside, columns)), outside(beside, self.residuals)
        if not added.size or np.linalg.norm(outside(beside, columns)) < 1e-8 * np.linalg.norm(columns):
            return 0.0
        moments, left = added.T @ residuals, outside(added, residuals)
        scaled, seen = added * left[:, None], left[self.weights > 0]
        inflation = max(1, variance_ratio(seen), variance_ratio(seen, max(len(seen) // 40, 1)))
        return float(moments @ np.linalg.lstsq(scaled.T @ scaled, moments, rcond=1e-9)[0] / inflation)

    def is_mimicked_by_memory(self, columns: Array) -> bool:
        """Return whether earlier residuals explain more than `columns` do, and leave them little to add.

        A resonance has lines in its spectrum, and a slow hidden state has trends and steps.
        """
        past = earlier_sums(self.residuals, self.subject.steps.rows) * (self.weights > 0)[:, None]
        neither, with_columns, with_past, with_both = (
            np.sum(outside(span(np.hstack([self.base, *added])), self.residuals) ** 2)
            for added in ([], [columns], [past], [columns, past])
        )
        gain = np.count_nonzero(self.weights) * np.log(with_past / with_both)
        return bool(with_past < with_columns > 0.1 * neither and gain < 15 + 10 * columns.shape[1])

    def effect(self, columns: Array) -> tuple[float, float]:
        """Return the −2 ln L that a refit with `columns` would gain, and by what share it would move the drift."""
        basis = span(np.hstack([self.base, columns]))
        change = basis @ (basis.T @ self.residuals)
        gain = float(change @ change)
        return gain, float(np.sqrt(gain / max(np.sum((self.drift + change) ** 2), gain, 1e-300)))
