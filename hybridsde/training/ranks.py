"""Training in several processes. Each runs the whole fit, but only the first one writes or speaks."""

import os
from collections.abc import Mapping
from typing import Any

_RANKS = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")


def is_distributed(trainer: Mapping[str, Any]) -> bool:
    """Tell whether these arguments of the Trainer spread a fit over several processes."""
    devices = trainer.get("devices", 1)
    return (len(devices) if isinstance(devices, list) else devices) not in (1, "1") or trainer.get("num_nodes", 1) != 1


def is_follower(trainer: Mapping[str, Any]) -> bool:
    """Tell whether this process only helps the first. Unless the trainer spreads, ranks number independent fits."""
    return is_distributed(trainer) and any(os.environ.get(name, "0") != "0" for name in _RANKS)


def in_slurm_job() -> bool:
    """Tell whether Slurm has started this process as a task."""
    return "SLURM_NTASKS" in os.environ
