"""Selection by a threshold λ on the coefficients, after Wand (2020), with λ tuned for BIC by TPE."""

from collections.abc import Callable

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.problem import Problem, Selection
from hybridsde.inference.selection.tuning import tune

Refit = Callable[[Array], tuple[Array, float]]  # a support's coefficients (states, terms), and −2 ln L


def select_by_threshold(problem: Problem, full: Array, refit: Refit, count: int) -> Selection:
    """Fit the `full` support, zero what lies below λ, refit, and threshold once more."""
    fitted, path = remembered(refit), []

    def thresholded(level: float) -> Array:
        support = full
        for _ in range(2):
            support = support & ((np.abs(fitted(support)[0]) >= level) | problem.library.kept)
        return support

    def bic(level: float) -> float:
        support = thresholded(level)
        criterion = float(support.sum() * np.log(count) + fitted(support)[1])
        path.append({"threshold": level, "terms": float(support.sum()), "criterion": criterion})
        return criterion

    sizes = np.abs(fitted(full)[0])[full]
    level = problem.threshold
    if level is None and sizes.any():
        level = tune(bic, {"level": (sizes[sizes > 0].min() / 2, sizes.max() * 2)}, problem.seed)["level"]
    bic(level or 0.0)
    return Selection(thresholded(level or 0.0), path, level)


def remembered(refit: Refit) -> Refit:
    """Cache `refit`, since many trials of a tuner lead to the same support."""
    fits: dict[bytes, tuple[Array, float]] = {}

    def fitted(support: Array) -> tuple[Array, float]:
        if support.tobytes() not in fits:
            fits[support.tobytes()] = refit(support)
        return fits[support.tobytes()]

    return fitted
