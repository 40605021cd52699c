"""Physics given as a torch module."""

import copy
import inspect

import torch
from torch import Tensor, nn

from hybridsde.arrays import Array
from hybridsde.errors import ConfigError, listing
from hybridsde.model.variables import Variables


class ExternalDrift(nn.Module):
    """γ ∘ r for a frozen copy of a user's module, from points (..., variables) to (..., d).

    The module is called as `f(t, h)` if it has that method, and else as `module(h)`, `module(t, h)` or
    `module(t, h, u)`, by the arguments that it needs. `t` is (n, 1), `h` is (n, d), `u` is (n, inputs).
    """

    gamma: Tensor

    def __init__(self, module: nn.Module, variables: Variables, gamma: list[float]) -> None:
        super().__init__()
        self.variables = variables
        self.is_fitted = isinstance(getattr(module, "variables", None), Variables)
        if self.is_fitted and module.variables != variables:
            raise ConfigError(
                f"The physics was fitted to {listing(module.variables.names[:-1])}, but the data has "  # type: ignore[union-attr,index]
                f"{listing(variables.names[:-1])}. Give the states and inputs the same names and order."
            )
        self.module = copy.deepcopy(module).requires_grad_(False).eval().cpu()
        tensors = [*self.module.parameters(), *self.module.buffers(), *vars(self.module).values()]
        dtypes = [tensor.dtype for tensor in tensors if isinstance(tensor, Tensor) and tensor.is_floating_point()]
        self.precision = dtypes[0] if dtypes else torch.get_default_dtype()
        self.register_buffer("gamma", torch.tensor(gamma, dtype=torch.float64), persistent=False)
        arguments = inspect.signature(self.module.forward).parameters.values()
        self.arity = sum(argument.default is argument.empty for argument in arguments)

    def train(self, mode: bool = True) -> "ExternalDrift":
        return super().train(False)  # dropout must stay off

    def forward(self, points: Tensor) -> Tensor:
        rows = points.reshape(-1, points.shape[-1])
        drift = self.module.drift(rows) if self.is_fitted else self._call(rows.to(self.precision))  # type: ignore[operator]
        return (drift.to(points.dtype) * self.gamma.to(points.dtype)).reshape(*points.shape[:-1], -1)

    def _call(self, rows: Tensor) -> Tensor:
        d = len(self.variables.states)
        h, u, t = rows[:, :d], rows[:, d:-1], rows[:, -1:]
        try:
            if callable(f := getattr(self.module, "f", None)) and not isinstance(f, nn.Module):
                drift = f(t, h)
            else:
                drift = self.module(*{1: (h,), 2: (t, h)}.get(self.arity, (t, h, u)))
        except (RuntimeError, TypeError, IndexError) as error:
            raise ConfigError(f"The physics module failed on states of shape {tuple(h.shape)}: {error}") from error
        if getattr(drift, "shape", None) != h.shape:
            raise ConfigError(
                f"The physics module returned {getattr(drift, 'shape', type(drift))} for states of shape "
                f"{tuple(h.shape)}. Return one drift for each state."
            )
        return drift

    def at(self, points: Array) -> Array:
        """Array (d, n) from points (variables, n)."""
        with torch.no_grad():
            return self(torch.tensor(points.T)).numpy().T
