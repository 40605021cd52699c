"""Differentiable paths in torch, for training and for models that the compiled loops cannot run."""

from dataclasses import dataclass
from itertools import repeat
from typing import Self

import numpy as np
import torch
from torch import Tensor

from hybridsde.arrays import Array
from hybridsde.data.inputs import cubic_coefficients
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.vector_field import VaryingNoise, VectorField, count_sources, matrix_of
from hybridsde.solvers.compiled.fused.function import can_fuse, fused_rollout
from hybridsde.solvers.schemes import SCHEMES, Solver, substep_counts
from hybridsde.solvers.torch.exponential import exponential_step
from hybridsde.solvers.torch.interval import Interval
from hybridsde.solvers.torch.jumps import drawn_jumps
from hybridsde.solvers.torch.torchsde_step import FIRST_ORDER, first_order_substeps, torchsde_step

_RESIDUE = 1e-30  # a law stops just short of zero, and what that leaves must not revive a state
_DIFFERENCE_STEP = 1e-4  # of a state's spread

Noise = Tensor | VaryingNoise | None  # G, as (d, d) or (draws, d, d) or a law; without it paths are noise-free


@dataclass(frozen=True)
class Integrator:
    """Integrates a vector field across the intervals between rows.

    Attributes:
        step: the longest substep.
        scheme: of the built-in solver, which steps as `solvers.compiled.simulation` does.
        fuses: whether to use `solvers.compiled.fused` where that can run.
        nonnegative: marks the states that are set to zero after a step that takes them below it.
        stiff_spread: for a stiff model, which takes exponential steps, the spread of each state.
        jumps: the rates, means and sds (3, draws, n, d) of any jumps, which the built-in solver draws.
    """

    step: float
    scheme: str = "rk4"
    held_inputs: bool = True
    solver: Solver = Solver()
    fuses: bool = True
    smooth_inputs: bool = False
    nonnegative: Array | None = None
    stiff_spread: Array | None = None
    jumps: Tensor | None = None

    @classmethod
    def of(cls, model: StateSpaceModel) -> Self:
        """Make the integrator under which `model` predicts its data."""
        (scheme, step), spread = model.as_fitted, model.extent[1] if model.stiff else None
        return cls(step, scheme, model.held_inputs, smooth_inputs=model.smooth_inputs, stiff_spread=spread)

    def rollout(
        self,
        field: VectorField,
        starts: Tensor,
        forcing: Tensor,
        noise: Noise = None,
        generator: torch.Generator | None = None,
        substeps: Array | None = None,
    ) -> Tensor:
        """Integrate paths (draws, n, times, d) from `starts` (draws, n, d).

        `forcing` is (draws, n, times, inputs + 1).
        """
        change, states = self.changes(forcing), [starts]
        if substeps is None:
            substeps = substep_counts(change[..., -1].amax((0, 1)).cpu().numpy(), self.step)
        if self.solver.name == "torchsde":
            for interval, count in zip(self.intervals(forcing), substeps.tolist(), strict=True):
                if self.solver.method in FIRST_ORDER and self.scheme != "euler":
                    count = max(count, first_order_substeps(field, states[-1], interval))
                found = torchsde_step(self.solver, field, states[-1], interval, count, noise, generator)
                states.append(self._bounded(found))
            return torch.stack(states, dim=2)
        increments = _noise_increments(starts, int(substeps.sum()), noise, generator)
        is_plain = not self.smooth_inputs and not isinstance(noise, VaryingNoise) and self.nonnegative is None
        if self.fuses and is_plain and self.stiff_spread is None and self.jumps is None and can_fuse(field, starts):
            return fused_rollout(field, starts, forcing[:, :, :-1], change, substeps, SCHEMES[self.scheme], increments)
        law = noise if isinstance(noise, VaryingNoise) else None
        each = repeat(None) if increments is None else iter(increments.unbind(1))
        for interval, count in zip(self.intervals(forcing), substeps.tolist(), strict=True):
            states.append(states[-1])
            for substep in range(count):
                begun = self._jumped(states[-1], interval, count, generator)
                moved = self._step(field, begun, interval, substep, count, next(each), law)
                states[-1] = self._jumped(moved, interval, count, generator)
        return torch.stack(states, dim=2)

    def intervals(self, forcing: Tensor) -> list[Interval]:
        """Return the intervals between the times of `forcing`."""
        parts = [forcing, self.changes(forcing), *([window_splines(forcing)] if self.smooth_inputs else [])]
        return [Interval(*each) for each in zip(*(part.unbind(2) for part in parts), strict=False)]

    def changes(self, forcing: Tensor) -> Tensor:
        """Return the change of the inputs and time across each interval."""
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
        increment: Tensor | None,
        law: VaryingNoise | None,
    ) -> Tensor:
        dt, begun, move = interval.dt / count, states, states
        if self.stiff_spread is not None:
            points = interval.points(states, (substep + 0.5) / count)
            rates, jacobian = _linearised(field, points, states.new_tensor(_DIFFERENCE_STEP * self.stiff_spread))
            if increment is not None:  # as a force that lasts the step
                push = increment if law is None else _under_law(law, points, increment)
                rates = rates + push / dt.sqrt().where(dt > 0, 1)
            return self._bounded(states + exponential_step(rates, jacobian, 0 * jacobian, dt)[0])
        for along, weight in SCHEMES[self.scheme].tolist():
            trial = torch.add(begun, move, alpha=along) if along else begun
            move = field(interval.points(trial, (substep + along) / count)) * dt
            if increment is not None and not along:
                lead = 0.5 * (self.scheme != "euler")
                increment = increment * dt.sqrt()
                if law is not None:
                    points = interval.points(begun + lead * move, (substep + lead) / count)
                    increment = _under_law(law, points, increment)
            move = move if increment is None else move + increment
            states = torch.add(states, move, alpha=weight)
        return self._bounded(states)

    def _jumped(self, states: Tensor, interval: Interval, count: int, generator: torch.Generator | None) -> Tensor:
        """Add the jumps in half of one of `count` substeps."""
        if self.jumps is None:
            return states
        return self._bounded(states + drawn_jumps(self.jumps, interval.dt / (2 * count), generator))

    def _bounded(self, states: Tensor) -> Tensor:
        if self.nonnegative is None:
            return states
        return states.masked_fill((states < _RESIDUE) & torch.as_tensor(self.nonnegative, device=states.device), 0)


def _linearised(field: VectorField, points: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the drift at `points` (draws, n, variables), and its Jacobian by central differences of `steps` (d,)."""
    d = len(steps)
    offsets = torch.nn.functional.pad(torch.cat([steps.diag(), -steps.diag()]), (0, points.shape[-1] - d, 1, 0))
    at = field((points[:, :, None] + offsets).flatten(1, 2)).unflatten(1, (-1, 2 * d + 1))
    return at[:, :, 0], (at[:, :, 1 : d + 1] - at[:, :, d + 1 :]).mT / (2 * steps)


def window_splines(forcing: Tensor) -> Tensor:
    """Return the `cubic_coefficients` (1, n, times, 2, inputs + 1) of each window. All draws share their inputs."""
    windows = forcing[0].detach().cpu().double().numpy()
    spline = np.stack([cubic_coefficients(window[:, -1], window[:, :-1]) for window in windows])
    return torch.nn.functional.pad(torch.tensor(spline[None]), (0, 1)).to(forcing)


def _under_law(law: VaryingNoise, points: Tensor, increments: Tensor) -> Tensor:
    """Multiply the increments of the sources by G at the `points`."""
    return (matrix_of(law, points) @ increments[..., None])[..., 0] if count_sources(law) else increments * law(points)


def _noise_increments(starts: Tensor, steps: int, noise: Noise, generator: torch.Generator | None) -> Tensor | None:
    """Draw standard normals (draws, steps, n, sources), times G if that is constant."""
    if noise is None:
        return None
    (draws, n), d = starts.shape[:2], count_sources(noise) or starts.shape[2]
    normal = torch.randn(draws, steps * n, d, generator=generator).to(starts)  # single precision is far quicker to draw
    return (normal if isinstance(noise, VaryingNoise) else normal @ noise.mT).view(draws, steps, n, d)
