"""An Optuna study of a fit's options, which several workers may share and any of them resume."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace

import optuna
from optuna.distributions import FloatDistribution
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import OperationalError, SQLAlchemyError

from hybridsde.analysis.metrics import forecast_windows, split_in_time, summary
from hybridsde.api.entry import fit_with
from hybridsde.api.options import Options
from hybridsde.data.run import as_series, runs_of
from hybridsde.data.series import Series
from hybridsde.errors import ConfigError, FitError, FitWarning

_FITTED_ON = 0.8
_FORECASTS = 150
_MOST_DIVERGED = 0.05
_HEARTBEAT, _GRACE = 20, 60  # seconds; a trial that is silent for longer was left by a worker that died
_ATTEMPTS = 5
_PATIENCE = 20  # proposals for each trial wanted, since those that repeat one are skipped
REPEAT, FAILURE = "repeats an earlier trial", "failure"
_TAKEN = (TrialState.COMPLETE, TrialState.PRUNED, TrialState.RUNNING)

Space = dict[str, list[str] | FloatDistribution]
"""For each option its values, or its interval."""


def open_study(url: str, name: str) -> optuna.Study:
    """Open the study `name` in the database at `url`, or create it."""
    engine = {"connect_args": {"timeout": 60}} if url.startswith("sqlite") else {}
    pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=4)
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            storage = optuna.storages.RDBStorage(url, engine, heartbeat_interval=_HEARTBEAT, grace_period=_GRACE)
            return optuna.create_study(storage=storage, study_name=name, pruner=pruner, load_if_exists=True)
        except (SQLAlchemyError, ImportError, optuna.exceptions.StorageInternalError) as error:
            cause = str(error).splitlines()[0]
            if not (isinstance(error, OperationalError) or "UNIQUE" in str(error).upper()):
                break
            time.sleep(attempt / 2)  # workers that start together race to make the tables
    raise ConfigError(f"Cannot open the study's storage: {cause}. Check tune.storage and its driver.")


def tune(
    study: optuna.Study, space: Space, scored: Callable[[optuna.Trial], float], trials: int, seed: int
) -> Iterator[FrozenTrial]:
    """Run trials until the study has `trials`, its other workers' included, or has tried all of a finite space."""
    size = math.prod(len(among) if isinstance(among, list) else math.inf for among in space.values())
    finished: list[FrozenTrial] = []

    def objective(trial: optuna.Trial) -> float:
        # Seeded by the trial's number, workers propose different things, and a resumed study repeats nothing.
        study.sampler = optuna.samplers.TPESampler(n_startup_trials=5, seed=hash((seed, trial.number)) % 2**32)
        for name, among in space.items():
            if isinstance(among, list):
                trial.suggest_categorical(name, among)
            else:
                trial.suggest_float(name, among.low, among.high, log=among.log)
        if any(other.params == trial.params and other.number < trial.number for other in _distinct(study)):
            trial.set_user_attr(REPEAT, True)
            raise optuna.TrialPruned
        try:
            return scored(trial)
        except FitError as failure:
            trial.set_user_attr(FAILURE, str(failure))
            return math.inf

    while len(_distinct(study)) < min(trials, size) and len(study.trials) < _PATIENCE * trials:
        study.optimize(objective, n_trials=1, callbacks=[lambda _, trial: finished.append(trial)])
        if REPEAT not in finished[-1].user_attrs:
            yield finished[-1]


def _distinct(study: optuna.Study) -> list[FrozenTrial]:
    optuna.storages.fail_stale_trials(study)
    return [trial for trial in study.get_trials(False, _TAKEN) if REPEAT not in trial.user_attrs]


def held_out_score(series: Series, options: Options, horizon: int, trial: optuna.Trial | None = None) -> float:
    """Fit the earlier rows, and score forecasts of the last ones by their mean −ln p.

    The training of a `trial` is pruned if it lags behind the others.
    """
    if trial and options.is_trained:
        from hybridsde.training.pruning import Pruning  # Lightning is slow to import

        own = options.trainer.get("callbacks") or []
        callbacks = [*(own if isinstance(own, list | tuple) else [own]), Pruning(trial)]
        options = replace(options, trainer=options.trainer | {"callbacks": callbacks})
    names, inputs = series.names, list(series.inputs)
    earlier, later = split_in_time(runs_of(series, names, inputs), _FITTED_ON)
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        result = fit_with(as_series(earlier, names, inputs), replace(options, out=None)).result
    scores = summary(forecast_windows(result.model, later, _FORECASTS, horizon)) if later else {}
    if "nll" not in scores or scores["diverged"] > _MOST_DIVERGED:
        raise FitError("Its forecasts diverged, or there was nothing to forecast.")
    return scores["nll"]
