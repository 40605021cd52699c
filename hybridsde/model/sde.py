"""The model as a torch module."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from hybridsde.errors import ConfigError
from hybridsde.model.equations import Equations
from hybridsde.model.torch_drift import PhysicsDrift, SparseDrift
from hybridsde.model.torch_noise import ConstantNoise
from hybridsde.model.variables import time_grid


class HybridSDE(nn.Module):
    """dh = Σ parts(h, u, t) dt + G dW, in the user's units, with the interface that torchsde expects."""

    sde_type = "ito"

    def __init__(self, equations: Equations) -> None:
        super().__init__()
        self.variables = equations.drift.variables
        self.held_inputs = equations.held_inputs
        self.parts = nn.ModuleDict({"physics": PhysicsDrift(equations)})
        if equations.drift.terms:
            self.parts["sparse"] = SparseDrift(equations)
        self.noise = ConstantNoise(equations.noise, equations.noise_kind)
        self.noise_type = "additive" if equations.noise_kind == "full" else "diagonal"
        self._signal: tuple[Tensor, Tensor] | None = None

    def drift(self, points: Tensor) -> Tensor:
        return torch.stack([part(points) for part in self.parts.values()]).sum(0)

    def f(self, t: Tensor | float, y: Tensor) -> Tensor:
        time = torch.as_tensor(t, dtype=torch.float64)
        forcing = torch.cat([self._inputs_at(time.cpu()), time.cpu().reshape(1)]).to(y)
        return self.drift(torch.cat([y, forcing.expand(len(y), -1)], dim=-1))

    def g(self, t: Tensor | float, y: Tensor) -> Tensor:
        noise = self.noise().to(y)
        return noise.diagonal().expand_as(y) if self.noise_type == "diagonal" else noise.expand(len(y), -1, -1)

    def driven(self, t: Any, inputs: Mapping[str, Any] | None) -> Self:
        """This module, sharing its parameters, with its inputs following `inputs` at the times `t`."""
        times = time_grid(t)
        driven = copy.copy(self)
        driven._signal = torch.tensor(times), torch.tensor(self.variables.input_rows(inputs, len(times)))
        return driven

    def _inputs_at(self, t: Tensor) -> Tensor:
        if not self.variables.inputs:
            return t.new_empty(0)
        if self._signal is None:
            raise ConfigError("This model has inputs. Integrate sde.driven(t, inputs) in place of sde.")
        times, values = self._signal
        before = (torch.searchsorted(times, t, right=True) - 1).clamp(0)
        if self.held_inputs or before == len(times) - 1:
            return values[before]
        share = (t - times[before]) / (times[before + 1] - times[before])
        return torch.lerp(values[before], values[before + 1], share.clamp(0))
