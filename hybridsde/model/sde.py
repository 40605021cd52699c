"""The model as a torch module."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from hybridsde.errors import ConfigError
from hybridsde.model.equations import Equations
from hybridsde.model.network import Network
from hybridsde.model.variables import time_grid
from hybridsde.model.vector_field import Diffusion, Part, VectorField, lazily, physics_part, sparse_part
from hybridsde.symbolic.notation import to_text
from hybridsde.symbolic.tape import Tape


class HybridSDE(nn.Module):
    """dh = [γ ∘ r + C Θ + f_θ] dt + G dW, in the user's units, with the interface that torchsde expects.

    The physics parameters and coefficients are `centre + root @ shift`, where `root` is a square root of
    their covariance. So the parameter `shift` is in standard errors, and one learning rate suits all units.
    `noise` is G, or under a law its RMS over the data, by which training rescales the law.
    """

    sde_type = "ito"
    centre: Tensor
    root: Tensor
    limits: Tensor
    placement: Tensor
    noise: Tensor
    law_values: Tensor
    law_floor: Tensor
    law_sizes: Tensor

    def __init__(self, equations: Equations, network: Network | None = None) -> None:
        super().__init__()
        drift, known = equations.drift, equations.drift.known
        self.form, self.variables, self.held_inputs = drift, drift.variables, equations.held_inputs
        self.noise_type = "additive" if equations.noise.kind == "full" else "diagonal"
        law = equations.noise.law
        self.law = law.form if law else None
        self.terms = Tape([term.expression for term in drift.terms], drift.variables.symbols)
        self.external, self.network = copy.deepcopy(known.external), copy.deepcopy(network)
        self.shift = nn.Parameter(torch.zeros(len(equations.values), dtype=torch.float64))
        self.register_buffer("noise", torch.tensor(equations.noise.amplitude))
        fixed = {
            "centre": equations.values,
            "root": equations.root,
            "limits": drift.limits,
            "law_values": law.values if law else np.empty(0),
            "law_floor": law.floor if law else np.empty(0),
            "law_sizes": np.where(equations.noise.amplitude.diagonal() > 0, equations.noise.amplitude.diagonal(), 1),
            "placement": np.eye(len(drift.expressions))[[term.state for term in drift.terms]],
        }
        for name, array in fixed.items():
            self.register_buffer(name, torch.tensor(array), persistent=False)
        self._signal: tuple[Tensor, Tensor] | None = None

    def values(self, normal: Tensor | float = 0.0) -> Tensor:
        """The physics parameters and coefficients; with rows of standard normals, draws of them."""
        return (self.centre + (self.shift + normal) @ self.root.T).clamp(*self.limits)

    def field(self, values: Tensor | None = None, weights: Tensor | None = None) -> VectorField:
        """The drift for rows of values and of network weights; by default for one row of the means."""
        known, free = self.form.known, len(self.form.known.free)
        values = self.values()[None] if values is None else values
        parts: dict[str, Part] = {}
        if self.external is not None:
            parts["physics"] = self.external
        elif any(row != 0 for row in known.expressions) or not (self.form.terms or self.network):
            parts["physics"] = lazily(lambda: physics_part(known.tape, values[:, :free]))
        if self.form.terms:
            parts["sparse"] = lazily(lambda: sparse_part(self.terms, values[:, free:], self.placement))
        if self.network is not None:
            weights = self.network.weights().expand(len(values), -1) if weights is None else weights
            parts["network"] = lazily(partial(self.network.function, weights))
        drawn = (values,) if weights is None else (values, weights)
        return VectorField(parts, drawn, self.form if self.external is None else None, self.network)

    def draw_weights(self, count: int, generator: torch.Generator) -> Tensor | None:
        if self.network is None:
            return None
        return self.network.weights(
            torch.randn(count, len(self.network.mean), generator=generator).to(self.network.mean)
        )

    def drift(self, points: Tensor) -> Tensor:
        """From points (n, variables) to (n, d), at the means."""
        return self.field()(points[None])[0]

    def diffusion(self) -> Tensor | Diffusion:
        """G as the solvers take it."""
        if self.law is None:
            return self.noise
        return Diffusion(self.law, self.law_values[None], self.noise.diagonal() / self.law_sizes)

    def profile(self, points: Tensor) -> Tensor:
        """`Noise.profile` for points (draws, ..., variables). It is a weight, so no gradient passes through it."""
        if self.law is None:
            return points.new_ones(()).expand(*points.shape[:-1], len(self.noise))
        sizes = Diffusion(self.law, self.law_values[None])(points.detach().flatten(1, -2)).fmax(self.law_floor)
        return (sizes / self.law_sizes).where(self.law_floor > 0, 1).view(*points.shape[:-1], -1)

    def f(self, t: Tensor | float, y: Tensor) -> Tensor:
        return self.drift(self._points(t, y))

    def g(self, t: Tensor | float, y: Tensor) -> Tensor:
        noise = self.diffusion()
        if isinstance(noise, Diffusion):
            return noise(self._points(t, y)[None])[0]
        return (
            noise.to(y).diagonal().expand_as(y) if self.noise_type == "diagonal" else noise.to(y).expand(len(y), -1, -1)
        )

    def driven(self, t: Any, inputs: Mapping[str, Any] | None) -> Self:
        """This module, sharing its parameters, with its inputs following `inputs` at the times `t`."""
        times = time_grid(t)
        driven = copy.copy(self)
        driven._signal = torch.tensor(times), torch.tensor(self.variables.input_rows(inputs, len(times)))
        return driven

    def written(self) -> dict[str, str] | None:
        """The drift of each state as text, unless a network or a module is part of it."""
        if self.network is not None or self.external is not None:
            return None
        rows = self.form.written(self.values().detach().cpu().numpy())
        return dict(zip(self.variables.states, map(to_text, rows), strict=True))

    def _points(self, t: Tensor | float, y: Tensor) -> Tensor:
        time = torch.as_tensor(t, dtype=torch.float64).cpu()
        forcing = torch.cat([self._inputs_at(time), time.reshape(1)]).to(y)
        return torch.cat([y, forcing.expand(len(y), -1)], dim=-1)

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
