"""Differentiable paths in torch, for training and for models that the compiled loops cannot run."""

import math
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor

from hybridsde.arrays import Array
from hybridsde.model.vector_field import Diffusion, VectorField
from hybridsde.solvers.compiled.fused.function import can_fuse, fused_rollout
from hybridsde.solvers.schemes import SCHEMES, TORCHSDE_METHODS, Solver, substep_counts

Noise = Tensor | Diffusion | None  # G, as (d, d) or (draws, d, d) or a law; without it paths are noise-free


class Interval(NamedTuple):
    """The inputs and time (draws, n, inputs + 1) at its start, and their change across it."""

    forcing: Tensor
    change: Tensor

    @property
    def dt(self) -> Tensor:
        return self.change[..., -1:]

    def points(self, states: Tensor, along: float | Tensor) -> Tensor:
        return torch.cat([states, self.forcing + along * self.change], dim=-1)


@dataclass(frozen=True)
class Integrator:
    """Attributes:
    step: the longest substep.
    scheme: of the built-in solver, which steps as `solvers.simulation` does.
    fuses: whether to use `solvers.fused` where that can run.
    """

    step: float
    scheme: str = "rk4"
    held_inputs: bool = True
    solver: Solver = Solver()
    fuses: bool = True

    def rollout(
        self,
        field: VectorField,
        starts: Tensor,
        forcing: Tensor,
        noise: Noise = None,
        generator: torch.Generator | None = None,
        substeps: Array | None = None,
    ) -> Tensor:
        """Paths (draws, n, times, d) from `starts` (draws, n, d), with `forcing` (draws, n, times, inputs + 1)."""
        change, states = self._change(forcing), [starts]
        if substeps is None:
            substeps = substep_counts(change[..., -1].amax((0, 1)).cpu().numpy(), self.step)
        if self.solver.name == "torchsde":
            for interval, count in zip(self.intervals(forcing), substeps.tolist(), strict=True):
                states.append(_by_torchsde(self.solver, field, states[-1], interval, count, noise, generator))
            return torch.stack(states, dim=2)
        kicks = _kicks(starts, int(substeps.sum()), noise, generator)
        if self.fuses and not isinstance(noise, Diffusion) and can_fuse(field, starts):
            return fused_rollout(field, starts, forcing[:, :, :-1], change, substeps, SCHEMES[self.scheme], kicks)
        law, each = (
            noise if isinstance(noise, Diffusion) else None,
            repeat(None) if kicks is None else iter(kicks.unbind(1)),
        )
        for interval, count in zip(self.intervals(forcing), substeps.tolist(), strict=True):
            states.append(states[-1])
            for substep in range(count):
                states[-1] = self._step(field, states[-1], interval, substep, count, next(each), law)
        return torch.stack(states, dim=2)

    def intervals(self, forcing: Tensor) -> list[Interval]:
        return list(map(Interval, forcing.unbind(2), self._change(forcing).unbind(2)))

    def _change(self, forcing: Tensor) -> Tensor:
        change = forcing.diff(dim=2)
        if self.held_inputs:
            change[..., :-1] = 0
        return change

    def _step(
        self,
        field: VectorField,
        states: Tensor,
        interval: Interval,
        substep: int,
        count: int,
        kick: Tensor | None,
        law: Diffusion | None,
    ) -> Tensor:
        dt, begun, move = interval.dt / count, states, states
        for along, weight in SCHEMES[self.scheme].tolist():
            trial = torch.add(begun, move, alpha=along) if along else begun
            move = field(interval.points(trial, (substep + along) / count)) * dt
            if kick is not None and not along:
                lead = 0.5 * (self.scheme != "euler")
                kick = (
                    kick
                    * dt.sqrt()
                    * (law(interval.points(begun + lead * move, (substep + lead) / count)) if law else 1)
                )
            move = move if kick is None else move + kick
            states = torch.add(states, move, alpha=weight)
        return states


def _kicks(starts: Tensor, steps: int, noise: Noise, generator: torch.Generator | None) -> Tensor | None:
    """Standard normals (draws, steps, n, d), times G if that is constant."""
    if noise is None:
        return None
    draws, n, d = starts.shape
    normal = torch.randn(draws, steps * n, d, generator=generator).to(starts)  # single precision is far quicker to draw
    return (normal if isinstance(noise, Diffusion) else normal @ noise.mT).view(draws, steps, n, d)


class _UnitInterval(torch.nn.Module):
    """One interval in a time that runs from 0 to 1, so that one call serves steps of any lengths."""

    def __init__(self, field: VectorField, interval: Interval, noise: Tensor | Diffusion, sde_type: str) -> None:
        super().__init__()
        self.field, self.interval, self.noise, self.sde_type = field, interval, noise, sde_type
        self.noise_type = "diagonal" if isinstance(noise, Diffusion) else "additive"

    def f(self, along: Tensor, y: Tensor) -> Tensor:
        points = self._points(along, y)
        drift = self.field(points)
        if isinstance(self.noise, Diffusion) and self.sde_type == "stratonovich":
            drift = drift - self.noise.ito_term(points)
        return (drift * self.interval.dt).flatten(0, 1)

    def g(self, along: Tensor, y: Tensor) -> Tensor:
        if isinstance(self.noise, Diffusion):
            return (self.interval.dt.sqrt() * self.noise(self._points(along, y))).flatten(0, 1)
        return (self.interval.dt.sqrt()[..., None] * self.noise.unsqueeze(-3)).flatten(0, 1)

    def _points(self, along: Tensor, y: Tensor) -> Tensor:
        return self.interval.points(y.unflatten(0, self.interval.dt.shape[:2]), along)


def _by_torchsde(
    solver: Solver,
    field: VectorField,
    states: Tensor,
    interval: Interval,
    substeps: int,
    noise: Noise,
    generator: torch.Generator | None,
) -> Tensor:
    import torchsde

    rows, method = states.flatten(0, 1), str(solver.method)
    noise = states.new_zeros(rows.shape[1], rows.shape[1]) if noise is None else noise
    sde = _UnitInterval(field, interval, noise, TORCHSDE_METHODS[method])
    # A power of two lands on the end exactly; torchsde would otherwise interpolate to it.
    dt = 0.5 ** math.ceil(math.log2(substeps))
    brownian = torchsde.BrownianInterval(
        *(0.0, 1.0, tuple(rows.shape), rows.dtype, rows.device),
        entropy=int(torch.randint(2**31, (), generator=generator or torch.Generator())),  # it ignores torch's seed
        dt=dt,
        levy_area_approximation="space-time" if method == "srk" else "none",
    )
    problem = (sde, rows, rows.new_tensor([0, 1]), brownian, method)
    trained = [tensor for tensor in field.drawn if tensor.requires_grad and tensor.numel()]
    if solver.adjoint and trained:
        return torchsde.sdeint_adjoint(*problem, dt=dt, adjoint_params=trained)[-1].view_as(states)
    return torchsde.sdeint(*problem, dt=dt)[-1].view_as(states)
