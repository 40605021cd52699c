"""The compiled loops as one differentiable torch operation."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hybridsde.arrays import Array
from hybridsde.model.drift import Drift
from hybridsde.model.network import FADING, Network
from hybridsde.model.vector_field import VectorField
from hybridsde.solvers.compiled.fused.loops import backwards, forwards
from hybridsde.solvers.compiled.kernel import make_registers
from hybridsde.symbolic.tape import Tape

Schedule = tuple[Array, ...]


def can_fuse(field: VectorField, starts: Tensor) -> bool:
    """Whether the compiled loops can run `field`: it has a compiled form, on the CPU and in their precisions."""
    precisions = zip([starts, *field.drawn], [torch.float64, torch.float64, torch.float32], strict=False)
    return field.form is not None and all(each.is_cpu and each.dtype == dtype for each, dtype in precisions)


def fused_rollout(
    field: VectorField,
    starts: Tensor,
    forcing: Tensor,
    change: Tensor,
    substeps: Array,
    stages: Array,
    kicks: Tensor | None,
) -> Tensor:
    """`forcing` and its `change` are (draws, n, intervals, inputs + 1). `kicks` (draws, substeps, n, d) are G ξ."""
    assert field.form is not None
    draws, lanes, d = starts.shape
    values, weights = (each.expand(draws, -1) for each in (*field.drawn, torch.empty(1, 0))[:2])
    by_lane = [np.ascontiguousarray(each.detach().numpy().transpose(0, 2, 3, 1)) for each in (forcing, change)]
    plan = _Plan(
        field.form,
        field.network,
        [(*own, substeps, stages) for own in zip(*by_lane, strict=True)],
        torch.is_grad_enabled(),
    )
    return _Rollout.apply(
        plan, starts, values, weights, starts.new_empty(draws, 0, lanes, d) if kicks is None else kicks
    )


class _Plan(NamedTuple):
    form: Drift
    network: Network | None
    schedules: list[Schedule]
    recording: bool

    @property
    def scales(self) -> tuple[Array, Array, Array, Array, float]:
        if (network := self.network) is None:
            return np.empty(0), np.empty(0), np.empty(0), np.empty(0, np.float32), 0.0
        amplitudes = network.amplitudes[:, 0].numpy() * (np.arange(network.sizes[1]) >= network.units[0])
        fading = FADING * network.fades / network.sizes[0]
        return network.centre.numpy(), network.spread.numpy(), network.output_scale.numpy(), amplitudes, fading

    def room(self, draws: int, rows: int) -> tuple[list[Array], list[Array]]:
        """The perceptron's memory for these draws, and its errors for one."""
        inputs, *hidden, d = self.network.sizes if self.network else (0, 0, 0)
        depth, width = len(hidden), hidden[0]
        memory = [(rows, inputs + 1), (depth, rows, width + 1), (depth, rows, width), (rows, d)]
        errors = [(depth, rows, width), (rows, d), (rows, d)]
        return [np.empty((draws, *shape), np.float32) for shape in memory], [
            np.empty(shape, np.float32) for shape in errors
        ]

    def machine(self, tape: Tape, values: Array, lanes: int) -> tuple[Array, Array, Array]:
        registers = make_registers(tape, len(self.form.variables.names), values[None].repeat(lanes, 0))
        return tape.code, tape.outputs, registers


class _Rollout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, *given: Tensor) -> Tensor:
        starts, values, weights, kicks = (np.ascontiguousarray(each.detach().numpy()) for each in given)
        (draws, lanes, d), (_, _, substeps, stages), scales = starts.shape, plan.schedules[0], plan.scales
        kept = int(substeps.sum()) * len(stages) * (plan.recording and any(ctx.needs_input_grad))
        memory, errors = plan.room(draws if kept else 1, max(kept, 1) * lanes)
        trials, paths = np.empty((draws, kept, d, lanes)), np.empty((draws, lanes, len(substeps) + 1, d))
        paths[:, :, 0] = starts
        for i, schedule in enumerate(plan.schedules):
            machine, own = (
                plan.machine(plan.form.tape, values[i], lanes),
                tuple(part[i if kept else 0] for part in memory),
            )
            forwards(machine, (scales, weights[i]), schedule, kicks[i], own, trials[i], paths[i])
        ctx.kept = plan, scales, memory, errors, trials, (starts, values, weights, kicks)
        return torch.from_numpy(paths)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_paths: Tensor) -> tuple[Tensor | None, ...]:
        plan, scales, memory, errors, trials, given = ctx.kept
        (starts, values, weights, _), found = given, [np.zeros_like(each) for each in given]
        for i, (schedule, by_own) in enumerate(zip(plan.schedules, by_paths.contiguous().numpy(), strict=True)):
            machine, own = (
                plan.machine(plan.form.pullback_tape, values[i], starts.shape[1]),
                tuple(part[i] for part in memory),
            )
            backwards(
                machine,
                (scales, weights[i]),
                schedule,
                own,
                trials[i],
                tuple(errors),
                by_own,
                tuple(each[i] for each in found),
            )
        return None, *map(torch.from_numpy, found)
