"""`hybridsde tune`."""

import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import optuna
import pandas as pd
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from optuna.distributions import CategoricalDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import URL

from hybridsde.api.options import Options
from hybridsde.api.run_folder import fingerprint
from hybridsde.api.study import REPEAT, Space, open_study, score, tune
from hybridsde.cli.arguments import rewrite
from hybridsde.cli.config import configs
from hybridsde.cli.escape import unescaped
from hybridsde.cli.fit import Job, jobs_of
from hybridsde.cli.sources import load_source
from hybridsde.errors import ConfigError, FitError, require_integer, require_known
from hybridsde.files import as_csv, as_yaml, write_together

_USUAL = {"trials": 20, "horizon": 5}
_OF_TERMS = ["degree=1,2,3,4", "noise=diagonal,state"]
_OF_NETWORK = ["network.width=16,32,64,128", "network.depth=1,2", "objective=pac_bayes,empirical_bayes"]


def main(arguments: list[str]) -> None:
    paths, overrides, _ = rewrite([*arguments, "--multirun"])
    own = [override for override in overrides if override.startswith("++tune.")]
    keys = configs("saved_run", own)[0].get("tune", {})
    require_known("key of tune", keys, ["trials", "storage", "horizon"])
    trials, horizon = (require_integer(f"tune.{key}", keys.get(key, usual), 1) for key, usual in _USUAL.items())
    fixed, space = _split([override for override in overrides if override not in own])
    if not space:
        space = _usual_space(jobs_of(paths, fixed)[0][1], fixed)

    def job_at(chosen: dict[str, Any]) -> Job:
        return jobs_of(paths, fixed + [f"{key}={value}" for key, value in chosen.items()])[0]

    data, options = _checked(space, job_at)
    source = load_source(data, options.seed)
    print(f"Data: {source.series.describe()}", flush=True)
    name = hashlib.sha256(f"{fingerprint(source.series, options)}{space}{horizon}".encode()).hexdigest()[:16]
    folder = Path(options.out or source.folder(name)).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = open_study(str(keys.get("storage") or _sqlite(folder / "study.db")), name)
    for trial in tune(
        study, space, lambda trial: score(trial, source.series, job_at(trial.params)[1], horizon), trials, options.seed
    ):
        print(f"Trial {trial.number}: {_options(trial)}: {_result(trial)}", flush=True)
    best = _write_trials(study, folder)
    write_together({folder / "best.yaml": as_yaml({"data": source.keys} | job_at(best.params)[1].settings())})
    print(f"\nBest: {_options(best)}: {_result(best)}")
    print(f"Fit it to all rows with: hybridsde fit experiment={folder / 'best.yaml'}")


def _split(overrides: list[str]) -> tuple[list[str], Space]:
    """Into those with one value, and the space that the others span."""
    fixed, space = [], Space()
    try:
        for text, override in zip(overrides, OverridesParser.create().parse_overrides(overrides), strict=True):
            key = text.partition("=")[0]
            if not override.is_sweep_override():
                fixed.append(text)
            elif key.lstrip("+").split(".")[0] in ("data", "out"):
                raise ConfigError(f"{key.lstrip('+')} cannot be tuned, since trials are compared on the same data.")
            elif override.is_interval_sweep():
                ends: Any = override.value()
                space[key] = FloatDistribution(ends.start, ends.end, "log" in ends.tags)
            else:
                space[key] = CategoricalDistribution(list(override.sweep_string_iterator()))
    except (HydraException, ValueError) as error:
        raise ConfigError(f"Cannot tune over that: {str(error).strip().splitlines()[0]}") from None
    return fixed, space


def _usual_space(options: Options, fixed: list[str]) -> Space:
    usual = _OF_NETWORK if options.is_trained else _OF_TERMS if options.has_terms else []
    given = [override.partition("=")[0] for override in fixed]
    space = _split(rewrite([*usual, "--multirun"]).overrides)[1]
    if not (
        space := {
            key: among
            for key, among in space.items()
            if not any(name.lstrip("+").startswith(key.lstrip("+")) for name in given)
        }
    ):
        raise ConfigError("There is nothing to tune. Give an option several values, as in degree=1,2,3.")
    return space


def _checked(space: Space, job_at: Callable[[dict[str, Any]], Job]) -> Job:
    """The job at the first value of each option, after every value has been found valid."""
    values = {key: getattr(among, "choices", None) or (among.low, among.high) for key, among in space.items()}  # type: ignore[attr-defined]
    first = {key: each[0] for key, each in values.items()}
    for key, each in values.items():
        for value in each[1:]:
            job_at(first | {key: value})
    return job_at(first)


def _sqlite(path: Path) -> str:
    return URL.create("sqlite", database=str(path)).render_as_string()


def _write_trials(study: optuna.Study, folder: Path) -> FrozenTrial:
    """And return the best."""
    trials = [trial for trial in study.trials if REPEAT not in trial.user_attrs]
    rows = [
        {"trial": each.number, "state": each.state.name.lower(), "score": each.value, **_chosen(each)}
        for each in trials
    ]
    write_together({folder / "trials.csv": as_csv(pd.DataFrame(rows))})
    if not (scored := [trial for trial in trials if trial.state == TrialState.COMPLETE and math.isfinite(trial.value)]):  # type: ignore[arg-type]
        raise FitError("No trial has a score yet. Wait for the other workers, or see why the trials failed.")
    return min(scored, key=lambda trial: trial.values[0])


def _chosen(trial: FrozenTrial) -> dict[str, str]:
    return {unescaped(key.lstrip("+")): unescaped(str(value)) for key, value in trial.params.items()}


def _options(trial: FrozenTrial) -> str:
    return " ".join(f"{key}={value}" for key, value in _chosen(trial).items())


def _result(trial: FrozenTrial) -> str:
    if trial.state == TrialState.PRUNED:
        return "pruned"
    return trial.user_attrs.get("failure") or f"held-out −ln p {trial.value:.4f}"
