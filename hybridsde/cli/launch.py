"""Hand the jobs of a sweep to one of Hydra's launchers."""

import io
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from hydra import initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from hybridsde.cli.config import PACKAGE
from hybridsde.cli.outcome import exit_code
from hybridsde.errors import ConfigError


def launch(jobs: Sequence[Callable[[], None]], settings: list[str], folder: Path) -> int:
    """`settings` are the `hydra/…` and `hydra.…` overrides. A job that fails does not stop the others."""
    quoted = str(folder.expanduser()).replace("'", "\\'").replace("${", "\\${")
    overrides = [f"hydra.sweep.dir='{quoted}'", *settings, f"job=range({len(jobs)})"]
    try:
        with initialize_config_module(PACKAGE, version_base="1.3"):
            hydra = GlobalHydra.instance().hydra
            assert hydra is not None
            batches = hydra.multirun("launch", partial(_run, jobs), overrides, with_log_configuration=False)
    except (HydraException, OmegaConfBaseException, RuntimeError) as error:
        raise ConfigError(
            f"Cannot launch the jobs: {str(error).strip().splitlines()[0]} The launchers are joblib and, "
            "after pip install hydra-submitit-launcher, slurm."
        ) from None
    codes = [result.return_value for batch in batches for result in batch]
    print(f"\n{codes.count(0)} of {len(codes)} jobs succeeded.")
    return max(codes)


def _run(jobs: Sequence[Callable[[], None]], config: Any) -> int:
    """A job's output comes in one piece, so that it does not mix with the others'."""
    with redirect_stdout(output := io.StringIO()), redirect_stderr(output):
        code = exit_code(jobs[config.job])
    print(output.getvalue(), end="", flush=True)
    return code
