"""Run Lightning's Trainer: quietly, resumably, and so that an interruption is seen as one."""

import inspect
import logging
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException
from torch.utils.data import DataLoader

from hybridsde.errors import ConfigError, require_integer, require_known
from hybridsde.training import CHECKPOINT
from hybridsde.training.callbacks import AtomicCheckpoints, Progress
from hybridsde.training.module import SDEModule
from hybridsde.training.ranks import is_distributed, is_follower

_STEPS_PER_EPOCH = 50
_DEFAULTS: dict[str, Any] = {
    "max_steps": 1000,
    "accelerator": "cpu",
    "devices": 1,
    "gradient_clip_val": 1.0,
    "logger": False,
    "enable_model_summary": False,
    "use_distributed_sampler": False,
}


def planned_steps(given: dict[str, Any]) -> int:
    require_known("key of trainer", given, list(inspect.signature(Trainer.__init__).parameters)[1:])
    limits = [
        require_integer(f"trainer.{key}", given[key], 1) * steps
        for key, steps in {"max_steps": 1, "max_epochs": _STEPS_PER_EPOCH}.items()
        if given.get(key) not in (None, -1)
    ]
    return min(limits, default=_DEFAULTS["max_steps"])


def run_trainer(module: SDEModule, given: dict[str, Any], folder: Path | None, callbacks: list[Callback]) -> None:
    """With a folder, each epoch is saved there, and a checkpoint found there is resumed."""
    arguments: dict[str, Any] = _DEFAULTS | given | {"max_steps": module.plan.steps, "enable_progress_bar": False}
    arguments["callbacks"] = [*callbacks, *given.get("callbacks", [])]
    if given.get("enable_progress_bar", True):
        arguments["callbacks"].append(Progress())
    arguments["enable_checkpointing"] = folder is not None and given.get("enable_checkpointing", True)
    if arguments["enable_checkpointing"]:
        arguments["callbacks"].append(ModelCheckpoint(folder, Path(CHECKPOINT).stem, enable_version_counter=False))
        arguments["plugins"] = [AtomicCheckpoints(), *given.get("plugins", [])]
    if is_distributed(given) and "strategy" not in given:
        # The buffers hold the data, which every process has; and a step whose windows all diverge uses no weights.
        arguments["strategy"] = DDPStrategy(broadcast_buffers=False, find_unused_parameters=True)
    saved = folder / CHECKPOINT if folder and (folder / CHECKPOINT).exists() else None
    if saved and not is_follower(given):
        print(f"Resuming from {saved}", file=sys.stderr)
    with _quiet(), _interruptible():
        try:
            trainer = Trainer(**arguments)
        except (MisconfigurationException, ValueError, TypeError) as error:
            raise ConfigError(f"Lightning refuses the trainer options: {error}") from None
        steps: Any = range(_STEPS_PER_EPOCH)  # the module draws its own batches
        trainer.fit(
            module, DataLoader(steps, batch_size=None, generator=torch.Generator()), ckpt_path=saved, weights_only=True
        )


@contextmanager
def _quiet() -> Iterator[None]:
    """Lightning's advice is about its defaults, not about anything that the user chose."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning")
        try:
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


@contextmanager
def _interruptible() -> Iterator[None]:
    """Lightning exits with 0 on SIGTERM, and on Ctrl-C exits with further ones ignored, even in a notebook."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as stop:
        if not isinstance(stop.__context__, KeyboardInterrupt):
            raise
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)
        raise KeyboardInterrupt from None
