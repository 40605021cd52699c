"""One trial of `hybridsde tune` in a process of its own, for a training that spreads over several devices.

Lightning starts each further process by repeating the command. Were that `hybridsde tune`, each would draw another
trial from the study. So the study's process writes the trial into a file, and the command that is repeated reads it.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from hybridsde.api.study import held_out_score
from hybridsde.cli.jobs import Job, check_jobs
from hybridsde.cli.sources import load_source
from hybridsde.errors import ConfigError, DataError, FitError
from hybridsde.training.ranks import is_follower

_ERRORS = {kind.__name__: kind for kind in (ConfigError, DataError, FitError)}
_TRIAL, _OUTCOME = "trial.json", "outcome.json"


def score_apart(job: Job, horizon: int, folder: Path) -> float:
    """Return `held_out_score` of `job`, or raise its error. The trial's files are kept in `folder` while it runs."""
    with tempfile.TemporaryDirectory(prefix=".trial-", dir=folder) as name:
        own = Path(name).absolute()
        (own / _TRIAL).write_text(json.dumps({"config": job.keys | {"data": job.data}, "horizon": horizon}))
        code = subprocess.run([sys.executable, "-m", __name__, str(own)], stdout=subprocess.DEVNULL).returncode
        if not (own / _OUTCOME).exists():
            raise FitError(f"Its processes ended with the exit code {code}.")
        outcome = json.loads((own / _OUTCOME).read_bytes())
    if "error" in outcome:
        raise _ERRORS[outcome["error"]](outcome["message"])
    return float(outcome["score"])


def _run(folder: Path) -> None:
    trial = json.loads((folder / _TRIAL).read_bytes())
    (job,) = check_jobs([trial["config"]])
    outcome: dict[str, float | str]
    try:
        series = load_source(job.data, job.options.seed).series
        outcome = {"score": held_out_score(series, job.options, trial["horizon"])}
    except tuple(_ERRORS.values()) as error:
        kind = next(name for name, kind in _ERRORS.items() if isinstance(error, kind))
        outcome = {"error": kind, "message": str(error)}
    if not is_follower(job.options.trainer):
        (folder / _OUTCOME).write_text(json.dumps(outcome))


if __name__ == "__main__":
    _run(Path(sys.argv[1]))
