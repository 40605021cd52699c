"""The two files of a saved model: written together, and checked when read."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, deserialize

from hybridsde.errors import ConfigError, DataError
from hybridsde.files import drafts_of, write_together
from hybridsde.storage.migration import migrate

STRUCTURE, WEIGHTS = "model.json", "weights.safetensors"
# What a structure raises whose fields are missing, or of the wrong kind.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError, SafetensorError)


def write_files(folder: Path, structure: dict[str, Any], weights: bytes, overwrite: bool = False) -> None:
    """Write both files. Without `overwrite`, what the folder holds is replaced only if nothing of it is lost."""
    if (folder / STRUCTURE).exists() or (folder / WEIGHTS).exists():
        old, new = _stored_parts(folder), _parts(structure, weights)
        if old and old != new and _includes(old, new):
            return  # the same model, which has gained something since
        if not overwrite and not (old and _includes(new, old)):
            raise ConfigError(f"{folder} holds another model. Choose another folder, or pass overwrite=True.")
    structure = structure | {"checksum": _checksum(structure, weights)}
    # The structure goes first. From then on it names its weights, which `read_files` finds even as a draft.
    write_together({folder / STRUCTURE: json.dumps(structure, indent=2) + "\n", folder / WEIGHTS: weights})


def read_files(folder: Path, newest_format: float) -> tuple[dict[str, Any], bytes]:
    """Return the structure and the weights, after checking their format and their checksum."""
    try:
        structure = json.loads((folder / STRUCTURE).read_bytes())
        version, checksum = int(structure["format"]), structure.pop("checksum", None)
        candidates = (path.read_bytes() for path in [*drafts_of(folder / WEIGHTS), folder / WEIGHTS])
        weights = next((content for content in candidates if _checksum(structure, content) == checksum), None)
    except OSError as error:
        raise DataError(
            f"Cannot open {error.filename}: {error.strerror}. Give the folder of a run, or one from Fit.save."
        ) from None
    except MALFORMED:
        raise damaged(folder) from None
    if version > newest_format:
        raise DataError(f"The model in {folder} has format {version}, newer than {newest_format}. Upgrade hybridsde.")
    if weights is None:
        raise damaged(folder)
    return structure, weights


def damaged(folder: Path) -> DataError:
    """Return the error for a saved model that cannot be understood."""
    return DataError(f"The model in {folder} is damaged or was edited. Restore it, or fit again.")


def _checksum(structure: dict[str, Any], weights: bytes) -> str:
    """Hash the content and not the layout, so that changed line ends do no harm."""
    return hashlib.sha256(json.dumps(structure).encode() + weights).hexdigest()


def _parts(structure: dict[str, Any], weights: bytes) -> dict[str, Any]:
    return {
        "structure": json.loads(json.dumps(structure | {"version": None})),  # whichever wrote it
        "arrays": dict(deserialize(weights)),
    }


def _stored_parts(folder: Path) -> dict[str, Any] | None:
    try:
        return _parts(*migrate(*read_files(folder, math.inf)))
    except MALFORMED:
        return None


def _includes(whole: dict[str, Any], part: dict[str, Any]) -> bool:
    """Tell whether `whole` has all of the structure and the arrays of `part`."""

    def has(outer: Any, inner: Any) -> bool:
        if isinstance(outer, dict) and isinstance(inner, dict):
            return all(has(outer.get(key), value) for key, value in inner.items())
        if isinstance(outer, list) and isinstance(inner, list):
            return len(outer) == len(inner) and all(map(has, outer, inner))
        return inner is None or repr(outer) == repr(inner)  # so that NaN equals itself

    return has(whole["structure"], part["structure"]) and all(
        whole["arrays"].get(name) == array for name, array in part["arrays"].items()
    )
