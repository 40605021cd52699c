"""Selection by a threshold λ on the coefficients, after Wand (2020), with λ tuned for BIC by TPE."""

from collections.abc import Callable

import numpy as np

from hybridsde.arrays import Array
from hybridsde.progress import progress
from hybridsde.sparse.problem import Problem, Selection

_GRID_TRIALS = 24
_TRIALS = 64

Refit = Callable[[Array], tuple[Array, float]]  # a support's coefficients (states, terms), and −2 ln L


def select_by_threshold(problem: Problem, full: Array, refit: Refit, count: int) -> Selection:
    """Fit the `full` support, zero what lies below λ, refit, and threshold once more."""
    fits: dict[bytes, tuple[Array, float]] = {}
    path = []

    def fitted(support: Array) -> tuple[Array, float]:
        if support.tobytes() not in fits:
            fits[support.tobytes()] = refit(support)
        return fits[support.tobytes()]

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
        level = _tune(bic, sizes[sizes > 0].min() / 2, sizes.max() * 2, problem.seed)
    bic(level or 0.0)
    return Selection(thresholded(level or 0.0), path, level)


def _tune(criterion: Callable[[float], float], low: float, high: float, seed: int) -> float:
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed % 2**32))
        # BIC is a staircase in λ. A grid shows TPE where the low steps are.
        for level in np.geomspace(low, high, _GRID_TRIALS):
            study.enqueue_trial({"threshold": float(level)})
        for _ in progress(range(_TRIALS), "Tuning the threshold"):
            trial = study.ask()
            study.tell(trial, criterion(trial.suggest_float("threshold", low, high, log=True)))
    finally:
        optuna.logging.set_verbosity(verbosity)
    lowest_step = sorted(trial.params["threshold"] for trial in study.trials if trial.value == study.best_value)
    return float(lowest_step[len(lowest_step) // 2])
