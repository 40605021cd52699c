"""The saved form of a model: its structure in `model.json`, its numbers in `weights.safetensors`."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np

from hybridsde.api.fit_info import FitInfo
from hybridsde.api.result import FitResult
from hybridsde.api.sampled import Sampled
from hybridsde.api.text import describe
from hybridsde.arrays import Array
from hybridsde.data.clock import Clock
from hybridsde.errors import ConfigError, DataError
from hybridsde.model import chain, decoder, module_parts, module_physics, network_term, noise_law  # noqa: F401  (they register their kinds)
from hybridsde.model.model import PARTS, StateSpaceModel
from hybridsde.model.part import Saved, Surroundings, restore_part, save_part
from hybridsde.model.variables import Variables
from hybridsde.storage.migration import FORMAT, migrate
from hybridsde.storage.packing import pack, pack_covariance, unpack, unpack_covariance
from hybridsde.storage.saved_files import MALFORMED, damaged, read_files, write_files
from hybridsde.version import __version__

_VARIABLES = ("measured", "inputs", "order", "hidden", "shortest_memory", "observed", "nonnegative")


def save(folder: Path, result: FitResult, overwrite: bool) -> None:
    """Write the model, the facts of its fit, and any posterior draws."""
    described = {
        "format": FORMAT,
        "version": __version__,
        "clock": result.clock and result.clock.saved(),
        "variables": {key: getattr(result.variables, key) for key in _VARIABLES},
        "model": _saved(result.model),
        "record": asdict(result.info),
        "probe": _probe(result.model, result.info),
    }
    if result.draws:
        described["posterior"] = result.draws._asdict() | {"model": _saved(result.draws.model)}
    write_files(folder, *pack(described), overwrite)


def load(folder: Path, modules: Mapping[str, Any]) -> FitResult:
    """Open a model of any format. `modules` are the user's torch modules that it was fitted with, by option."""
    try:
        result = _result(unpack(*migrate(*read_files(folder, FORMAT))), modules)
        describe(result)  # which reads most fields, so that a wrong one shows now
    except (ConfigError, DataError):
        raise
    except MALFORMED as error:
        raise damaged(folder) from error
    return result


def _result(described: Saved, modules: Mapping[str, Any]) -> FitResult:
    surroundings = Surroundings(Variables.of(**described["variables"]), modules)
    model, info = _restored(described["model"], surroundings), FitInfo(**described["record"])
    probe = _probe(model, info)
    if probe is not None and not np.allclose(probe, described["probe"], 1e-4, 0, equal_nan=True):
        raise ConfigError(
            "This physics gives another drift than the one that the model was fitted with. Pass that one."
        )
    draws, clock = described.get("posterior"), described.get("clock")
    draws = draws and Sampled(**draws | {"model": _restored(draws["model"], surroundings)})
    return FitResult(model, info, draws=draws, clock=clock and Clock.restored(**clock))


def _saved(model: StateSpaceModel) -> Saved:
    plain = {field.name: getattr(model, field.name) for field in fields(model)}
    parts = {name: save_part(plain[name]) for name in PARTS}
    return plain | parts | {"covariance": pack_covariance(model.covariance)}


def _restored(saved: Saved, surroundings: Surroundings) -> StateSpaceModel:
    arguments = saved | {name: restore_part(saved[name], surroundings) for name in PARTS if name in saved}
    arguments["covariance"] = unpack_covariance(saved["covariance"])
    return StateSpaceModel(**arguments)


def _probe(model: StateSpaceModel, info: FitInfo) -> Array | None:
    """Evaluate a physics module's drift near the data's first row, so that the module can be recognised again."""
    if model.drift.known.is_symbolic:
        return None
    point = np.array([*info.start, *[1.0] * len(model.variables.inputs), info.start_time])
    points = np.column_stack([point, point * np.linspace(0.9, 0.7, len(point)) + 0.1])
    return model.drift.known.nonsymbolic(points, model.physics_values)
