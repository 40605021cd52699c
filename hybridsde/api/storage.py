"""The saved form of a model: its structure in `model.json`, its numbers in `weights.safetensors`."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from hybridsde.api.files import write_together
from hybridsde.api.record import Record
from hybridsde.arrays import Array
from hybridsde.errors import DataError
from hybridsde.model.equations import Drift, Equations, Term
from hybridsde.model.notation import to_text
from hybridsde.model.parser import parse
from hybridsde.model.physics import KnownDrift, Physics
from hybridsde.model.variables import Variables

FORMAT = 1
STRUCTURE, WEIGHTS = "model.json", "weights.safetensors"


def save(folder: Path, equations: Equations, covariance: Array, record: Record) -> None:
    arrays = {"values": equations.values, "noise": equations.noise, "covariance": covariance}
    weights = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
    structure = {"format": FORMAT, **_describe(equations), "record": asdict(record)}
    structure["checksum"] = _checksum(structure, weights)
    write_together({folder / WEIGHTS: weights, folder / STRUCTURE: json.dumps(structure, indent=2) + "\n"})


def load(folder: Path) -> tuple[Equations, Array, Record]:
    structure, weights = _read(folder)
    arrays = safetensors.numpy.load(weights)
    return _rebuild(structure, arrays), arrays["covariance"], Record(**structure["record"])


def _describe(equations: Equations) -> dict[str, Any]:
    drift = equations.drift
    return {
        "states": drift.variables.states,
        "inputs": drift.variables.inputs,
        "physics": drift.known.physics and drift.known.physics._arguments(),
        "terms": [[drift.variables.states[term.state], to_text(term.expression)] for term in drift.terms],
        "noise": equations.noise_kind,
        "step": equations.step,
        "held_inputs": equations.held_inputs,
    }


def _rebuild(structure: dict[str, Any], arrays: dict[str, Array]) -> Equations:
    variables = Variables(tuple(structure["states"]), tuple(structure["inputs"]))
    known = KnownDrift(structure["physics"] and Physics(**structure["physics"]), variables)
    terms = [Term(variables.states.index(state), parse(text, variables.names)) for state, text in structure["terms"]]
    return Equations(
        Drift(known, terms),
        arrays["values"],
        arrays["noise"],
        structure["noise"],
        structure["step"],
        structure["held_inputs"],
    )


def _read(folder: Path) -> tuple[dict[str, Any], bytes]:
    damaged = DataError(f"The model in {folder} is damaged or was edited. Restore it, or fit again.")
    try:
        structure = json.loads((folder / STRUCTURE).read_bytes())
        version, weights = int(structure["format"]), (folder / WEIGHTS).read_bytes()
    except OSError as error:
        raise DataError(
            f"Cannot open {error.filename}: {error.strerror}. Give the folder of a run, or one from Fit.save."
        ) from None
    except (ValueError, KeyError, TypeError):
        raise damaged from None
    if version > FORMAT:
        raise DataError(f"The model in {folder} has format {version}, newer than {FORMAT}. Upgrade hybridsde.")
    if structure.pop("checksum", None) != _checksum(structure, weights):
        raise damaged
    return structure, weights


def _checksum(structure: dict[str, Any], weights: bytes) -> str:
    """Of the content, not the layout, so that changed line ends do no harm."""
    return hashlib.sha256(json.dumps(structure).encode() + weights).hexdigest()
