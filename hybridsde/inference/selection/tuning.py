"""Tune positive settings for the lowest criterion, by Optuna's TPE."""

from collections.abc import Callable

import numpy as np

from hybridsde.progress import progress

_GRID_TRIALS = 24
_TRIALS = 64


def tune(criterion: Callable[..., float], ranges: dict[str, tuple[float, float]], seed: int) -> dict[str, float]:
    """Find the settings within `ranges` that minimise `criterion`, which takes them by name.

    Of equally good ones, it returns the middle in the first setting.
    """
    import optuna

    first, verbosity = next(iter(ranges)), optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed % 2**32))
        # BIC is a staircase. A grid shows TPE where the low steps are.
        for value in np.geomspace(*ranges[first], _GRID_TRIALS):
            study.enqueue_trial({first: float(value)})
        for _ in progress(range(_TRIALS), "Tuning the selection"):
            trial = study.ask()
            settings = {name: trial.suggest_float(name, *ends, log=True) for name, ends in ranges.items()}
            study.tell(trial, criterion(**settings))
    finally:
        optuna.logging.set_verbosity(verbosity)
    best = sorted((trial.params for trial in study.trials if trial.value == study.best_value), key=lambda at: at[first])
    return best[len(best) // 2]
