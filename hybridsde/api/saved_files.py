"""The two files of a saved model: written together, and checked when read."""

import hashlib
import json
from pathlib import Path
from typing import Any

from hybridsde.errors import DataError
from hybridsde.files import write_together

STRUCTURE, WEIGHTS = "model.json", "weights.safetensors"


def write_files(folder: Path, structure: dict[str, Any], weights: bytes) -> None:
    structure = structure | {"checksum": _checksum(structure, weights)}
    write_together({folder / WEIGHTS: weights, folder / STRUCTURE: json.dumps(structure, indent=2) + "\n"})


def read_files(folder: Path, newest_format: int) -> tuple[dict[str, Any], bytes]:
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
    if version > newest_format:
        raise DataError(f"The model in {folder} has format {version}, newer than {newest_format}. Upgrade hybridsde.")
    if structure.pop("checksum", None) != _checksum(structure, weights):
        raise damaged
    return structure, weights


def _checksum(structure: dict[str, Any], weights: bytes) -> str:
    """Of the content, not the layout, so that changed line ends do no harm."""
    return hashlib.sha256(json.dumps(structure).encode() + weights).hexdigest()
