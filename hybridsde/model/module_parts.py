"""A user's trained torch module as a part of the model: its residual, or its diffusion.

Its weights are saved, and its code is not. torch is slow to import, so only the methods here do.
"""

import copy
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import sympy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.errors import ConfigError
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.network_term import NetworkTerm, given_again, weights_of, with_weights
from hybridsde.model.noise import ProcessNoise
from hybridsde.model.part import Saved, Surroundings
from hybridsde.model.variables import Variables

if TYPE_CHECKING:
    from hybridsde.model.scaled_module import ModuleDiffusion

_OWN = "user.module."  # where a ScaledModule's state holds that of the user's module


class ModuleTerm(NetworkTerm, saved_as="module_residual"):
    """f_θ as a `ModuleResidual`."""

    @property
    def uses_time(self) -> bool:
        return self.module.user.uses_time

    def saved(self) -> Saved:
        return _saved(self.module)

    @classmethod
    def restored(cls, saved: Saved, surroundings: Surroundings) -> Self:
        from hybridsde.model.scaled_module import ModuleResidual

        return cls(_restored(ModuleResidual, "network", saved, surroundings), surroundings.variables)


class ModuleNoise(ProcessNoise, saved_as="module_noise"):
    """G's diagonal as a `ModuleDiffusion`. Its weights are not among the model's values.

    Attributes:
        floor, typical: for each state, the least G that a likelihood assumes, and the RMS of G over the data.
    """

    is_symbolic = False

    def __init__(self, module: "ModuleDiffusion", variables: Variables, typical: Array) -> None:
        self.module, self.variables, self.typical, self.floor = module, variables, typical, module.floor.numpy()

    def sizes(self, points: Array, values: Array) -> Array:
        import torch

        with torch.no_grad():
            return self.module(torch.tensor(points.T, dtype=torch.float64)).numpy().T

    def amplitude(self, values: Array) -> Array:
        return np.tile(np.diag(self.typical), (*values.shape[:-1], 1, 1))

    def least_covariance(self, values: Array) -> Array:
        return np.tile(np.diag(self.floor**2), (*values.shape[:-1], 1, 1))

    def at(self, points: Array, values: Array) -> Array:
        return self.sizes(points, values).T[:, :, None] * np.eye(len(self.typical))

    def profile(self, points: Array, values: Array) -> Array:
        typical, sizes = self.typical[:, None], np.fmax(self.sizes(points, values), self.floor[:, None])
        return np.divide(sizes, typical, out=np.ones_like(sizes), where=typical > 0)

    def scaled_to(self, points: Array, values: Array, floor: Array | None = None) -> Self:
        noise = copy.copy(self)
        noise.typical = np.sqrt(np.mean(np.fmax(self.sizes(points, values), self.floor[:, None]) ** 2, axis=1))
        return noise

    def entries(self) -> list[list[Expr]]:
        rows = zip(self.variables.states, self.typical, strict=True)
        return sympy.diag(*(sympy.Symbol(f"noise_{state}") if size else 0 for state, size in rows)).tolist()

    def uses(self, *names: str) -> bool:
        return bool(set(names) & set(self.module.user.reads))

    def extra_parameters(self) -> int:
        return len(self.module.mean)

    def saved(self) -> Saved:
        return _saved(self.module) | {"typical": self.typical}

    @classmethod
    def restored(cls, saved: Saved, surroundings: Surroundings) -> Self:
        from hybridsde.model.scaled_module import ModuleDiffusion

        return cls(_restored(ModuleDiffusion, "noise", saved, surroundings), surroundings.variables, saved["typical"])


def untrained_modules(model: StateSpaceModel) -> dict[str, Any]:
    """Copy the user's residual and noise modules as they were before training, by their option's name."""
    parts = [part for part in (*model.drift.residuals, model.noise) if isinstance(part, ModuleTerm | ModuleNoise)]
    return {part.module.user.role: part.module.untrained() for part in parts}


def _saved(module: Any) -> Saved:
    return {"weights": weights_of(module), "trained": list(module.user.shapes), "probe": module.probe().numpy()}


def _restored(kind: type, option: str, saved: Saved, surroundings: Surroundings) -> Any:
    """Load the saved weights into the module that the user passed again, and check that it computes what it did."""
    from hybridsde.model.external import filled_copy

    own = {name.removeprefix(_OWN): array for name, array in saved["weights"].items() if name.startswith(_OWN)}
    given = filled_copy(given_again(option, surroundings), own, saved["trained"], option)
    weights = saved["weights"]
    module = kind(given, surroundings.variables, weights["start"].dtype == np.float64, "gain" in weights)
    module = with_weights(module, weights, strict=False).requires_grad_(True)  # format 3 has other buffers
    tolerance = 1e-4 * np.nanmax(np.abs(saved["probe"]), initial=0)
    if not np.allclose(module.probe().numpy(), saved["probe"], 0, tolerance, equal_nan=True):
        raise ConfigError(
            f"With the saved weights, this {option} module computes something else than the one that the model was "
            "fitted with. Pass that one, with the same activations and constants."
        )
    return module
