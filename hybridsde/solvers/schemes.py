"""What the solvers share: their Runge–Kutta schemes, and the user's choice of solver."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hybridsde.arrays import Array
from hybridsde.errors import ConfigError, require_choice, require_flag, require_known

# For each stage: how far along the step it is evaluated, from the previous stage's slope, and its weight.
SCHEMES = {
    "euler": np.array([[0.0, 1.0]]),
    "rk4": np.array([[0.0, 1 / 6], [0.5, 1 / 3], [0.5, 1 / 3], [1.0, 1 / 6]]),
}
# The calculus of each method. The drift is converted for it.
TORCHSDE_METHODS = {
    **dict.fromkeys(["srk", "euler", "milstein"], "ito"),
    **dict.fromkeys(["heun", "midpoint", "euler_heun", "reversible_heun"], "stratonovich"),
}


def substep_counts(dt: Array | float, step: float) -> Array:
    """Count the substeps, each at most `step` long, in intervals of the lengths `dt`."""
    return np.maximum(np.ceil(dt / step - 1e-3), 1).astype(np.int64)


@dataclass(frozen=True)
class Solver:
    """The option `solver`: the built-in one, or torchsde with its `method` and `adjoint`."""

    name: str = "builtin"
    method: str | None = None
    adjoint: bool = False

    @classmethod
    def of(cls, given: Any) -> Self:
        """Read the option: `builtin`, `torchsde`, or a mapping with torchsde's `method` and `adjoint`."""
        if isinstance(given, cls):
            return given
        named = given if isinstance(given, np.ndarray) else given or "builtin"
        keys = {"name": "torchsde", **given} if isinstance(given, Mapping) else {"name": named}
        require_known("key of solver", keys, ["name", "method", "adjoint"])
        name, adjoint = require_choice("solver", keys["name"], ["builtin", "torchsde"]), keys.get("adjoint", False)
        if name == "torchsde":
            method = require_choice("solver.method", keys.get("method") or "heun", TORCHSDE_METHODS)
            return cls(name, method, require_flag("solver.adjoint", adjoint))
        if keys.get("method") or adjoint:
            raise ConfigError("solver.method and solver.adjoint belong to torchsde. Add solver=torchsde.")
        return cls()
