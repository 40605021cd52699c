"""Selection by a penalty on the coefficients, its strengths tuned by TPE. No penalty depends on the units.

    lasso:        χ² + 2 l1 Σ |cⱼ / ĉⱼ|                    adaptive: ĉ is the unpenalised fit
    elastic_net:  χ² + 2 l1 Σ |cⱼ / ĉⱼ| + l2 Σ (cⱼ / sⱼ)²    sⱼ is the standard error that cⱼ would have alone
    ridge:        χ² + l2 Σ (cⱼ / sⱼ)²

The first two only choose the terms, by the BIC of their unpenalised fit. Ridge keeps every term, shrunk, and is
tuned for the marginal likelihood.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import lsq_linear

from hybridsde.arrays import Array
from hybridsde.inference.least_squares import outside, span, unit_columns
from hybridsde.inference.problem import Problem, Selection
from hybridsde.inference.selection.threshold import Refit, remembered
from hybridsde.inference.selection.tuning import tune

_L1, _L2 = (1e-3, 1e5), (1e-14, 1.0)


class Block(NamedTuple):
    """χ² = ‖triangle @ (lengths * c) − target‖², for terms whose coefficients c are independent of other blocks'."""

    triangle: Array
    target: Array
    lengths: Array

    @classmethod
    def of(cls, columns: Array, given: Array, target: Array) -> Self:
        """Reduce a regression to a triangle, after projecting out `given`, whose share is not penalised."""
        unit, lengths = unit_columns(outside(span(given), columns))
        orthonormal, triangle = np.linalg.qr(unit)
        return cls(triangle, orthonormal.T @ target, lengths)

    def survivors(self, l1: float, l2: float) -> Array:
        """Mark the terms that survive the penalty. It is adapted to the fit of those left until it removes no more."""
        left, block = np.arange(len(self.target)), self
        while len(left) and not (marks := block._nonzero(l1, l2)).all():
            left = left[marks]
            block = self.of(self.triangle[:, left], self.triangle[:, :0], self.target)
        return np.isin(range(len(self.target)), left)

    def _nonzero(self, l1: float, l2: float) -> Array:
        """Mark the terms that the penalised fit keeps.

        It is solved exactly through its dual, a least-squares problem in a box: a term stays where the box binds.
        """
        size = len(self.target)
        weights = l1 / np.maximum(np.abs(solve_triangular(self.triangle, self.target)), 1e-30)
        orthonormal, triangle = np.linalg.qr(np.vstack([self.triangle, np.sqrt(l2) * np.eye(size)]))
        unit, lengths = unit_columns(solve_triangular(triangle, np.diag(weights), trans="T"))
        return lsq_linear(unit, orthonormal[:size].T @ self.target, (-lengths, lengths), "bvls").active_mask != 0

    def ridge_deviance(self, l2: float) -> float:
        """Compute −2 ln of the marginal likelihood, up to a constant."""
        directions, sizes, _ = np.linalg.svd(self.triangle)
        variances = 1 + sizes**2 / l2
        return float(np.sum(np.log(variances) + (directions.T @ self.target) ** 2 / variances))


def select_by_penalty(problem: Problem, full: Array, blocks: list[Block], refit: Refit, count: int) -> Selection:
    """Tune the lasso, elastic net or ridge, and select by it.

    The `blocks` cover the terms of `full` that are not kept, in order.
    """
    optional, fitted, path = full & ~problem.library.kept, remembered(refit), []

    def support_at(l1: float, l2: float = 0.0) -> Array:
        support = full.copy()
        support[optional] = np.concatenate([block.survivors(l1, l2) for block in blocks])
        return support

    def criterion(**strengths: float) -> float:
        if problem.select == "ridge":
            support, score = full, sum(block.ridge_deviance(**strengths) for block in blocks)
        else:
            support = support_at(**strengths)
            score = support.sum() * np.log(count) + fitted(support)[1]
        path.append({**strengths, "terms": float(support.sum()), "criterion": float(score)})
        return float(score)

    ranges = {"lasso": {"l1": _L1}, "elastic_net": {"l1": _L1, "l2": _L2}, "ridge": {"l2": _L2}}[problem.select]
    strengths = tune(criterion, ranges, problem.seed)
    criterion(**strengths)  # the path ends at the choice
    if problem.select != "ridge":
        return Selection(support_at(**strengths), path)
    ridge = np.zeros(full.shape)
    ridge[optional] = np.sqrt(strengths["l2"]) * np.concatenate([block.lengths for block in blocks])
    return Selection(full, path, ridge=ridge)
