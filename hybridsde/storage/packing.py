"""A nested description with arrays in it, as JSON's values and a safetensors file."""

from typing import Any

import numpy as np
import safetensors.numpy

from hybridsde.arrays import Array
from hybridsde.model.parameters import linked

_REFERENCE = "$array"


def pack(description: dict[str, Any]) -> tuple[dict[str, Any], bytes]:
    """Split a description into its structure, with each array replaced by its name, and the bytes of the arrays."""
    arrays = {}

    def replaced(value: Any, name: str) -> Any:
        if isinstance(value, np.ndarray):
            arrays[name] = np.ascontiguousarray(value)
            return {_REFERENCE: name}
        if isinstance(value, dict):
            return {key: replaced(item, f"{name}.{key}".lstrip(".")) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [replaced(item, f"{name}.{place}") for place, item in enumerate(value)]
        return value

    return replaced(description, ""), safetensors.numpy.save(arrays)


def unpack(structure: dict[str, Any], weights: bytes) -> dict[str, Any]:
    """Rebuild the description that `pack` split."""
    arrays = safetensors.numpy.load(weights)

    def restored(value: Any) -> Any:
        if isinstance(value, dict):
            is_array = list(value) == [_REFERENCE] and str(value[_REFERENCE]) in arrays
            return arrays[value[_REFERENCE]] if is_array else {key: restored(item) for key, item in value.items()}
        return list(map(restored, value)) if isinstance(value, list) else value

    return restored(structure)


def pack_covariance(covariance: Array) -> dict[str, Array]:
    """Keep only the diagonal, and the block of the values that covary: a full G has very many that do not."""
    joint = linked(covariance)
    return {"variances": covariance.diagonal(), "joint": joint, "block": covariance[np.ix_(joint, joint)]}


def unpack_covariance(packed: dict[str, Array]) -> Array:
    """Rebuild the matrix from the result of `pack_covariance`."""
    covariance = np.diag(packed["variances"])
    covariance[np.ix_(packed["joint"], packed["joint"])] = packed["block"]
    return covariance
