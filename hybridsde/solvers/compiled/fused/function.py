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
from hybridsde.solvers.compiled.fused.perceptron import Batch, Layers, Memory, Scales
from hybridsde.solvers.compiled.kernel import make_registers
from hybridsde.symbolic.tape import Tape

Schedule = tuple[Array, ...]

_BATCH_ROWS = 128


def can_fuse(field: VectorField, starts: Tensor) -> bool:
    """Return whether the compiled loops can run `field`: it has a compiled form, on the CPU and in their precisions."""
    precisions = zip([starts, *field.drawn], [torch.float64, torch.float64, torch.float32], strict=False)
    return field.form is not None and all(each.is_cpu and each.dtype == dtype for each, dtype in precisions)


def fused_rollout(
    field: VectorField,
    starts: Tensor,
    forcing: Tensor,
    change: Tensor,
    substeps: Array,
    stages: Array,
    noise_increments: Tensor | None,
) -> Tensor:
    """Integrate paths in the compiled loops, as one differentiable operation.

    `forcing` and its `change` are (draws, n, intervals, inputs + 1). `noise_increments` (draws, substeps, n, d) are G
    ξ.
    """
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
        plan,
        starts,
        values,
        weights,
        starts.new_empty(draws, 0, lanes, d) if noise_increments is None else noise_increments,
    )


class _Plan(NamedTuple):
    form: Drift
    network: Network | None
    schedules: list[Schedule]
    recording: bool

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The network's inputs, hidden layers, their width, and its outputs."""
        inputs, *hidden, d = self.network.sizes if self.network else (0, 0, 0)
        return inputs, len(hidden), hidden[0], d

    def scales(self, rows: int) -> Scales:
        if (network := self.network) is None:
            return Scales(np.empty(0), np.empty(0), np.empty(0), np.empty(0, np.float32), 0.0)
        amplitudes = np.zeros((rows, network.sizes[1]), np.float32)
        amplitudes[:, network.units[0] :] = network.amplitudes.numpy()[network.units[0] :, 0]
        fixed = network.centre.numpy(), network.spread.numpy(), network.output_scale.numpy()
        return Scales(*fixed, amplitudes.ravel(), FADING * network.fades / network.sizes[0])

    def layers(self, weights: Array) -> Layers:
        """Return views of one draw's `weights`."""
        inputs, depth, width, d = self.sizes
        middle = (inputs + 1) * width
        last = middle + (depth - 1) * (width + 1) * width
        linear = last + (width + 1) * d
        return Layers(
            weights[:middle].reshape(inputs + 1, width),
            weights[middle:last].reshape(depth - 1, width + 1, width),
            weights[last:linear].reshape(width + 1, d),
            weights[linear:].reshape(inputs + 1, d),
        )

    def memories(self, draws: int, rows: int) -> list[Memory]:
        """Allocate each draw's memory for the backward pass.

        One array serves all draws, since large ones get their pages faster.
        """
        inputs, depth, width, d = self.sizes
        shapes = [(rows, inputs + 1), (depth - 1, rows, width), (rows, d)]
        return list(map(Memory, *(np.empty((draws, *shape), np.float32) for shape in shapes)))

    def batch(self, rows: int) -> Batch:
        _, depth, width, d = self.sizes
        return Batch(*np.empty((2, depth, rows, width), np.float32), *np.empty((2, rows, d), np.float32))

    def machine(self, tape: Tape, values: Array, lanes: int) -> tuple[Array, Array, Array]:
        registers = make_registers(tape, len(self.form.variables.names), values[None].repeat(lanes, 0))
        return tape.code, tape.outputs, registers


class _Rollout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, *given: Tensor) -> Tensor:
        starts, values, weights, noise_increments = (np.ascontiguousarray(each.detach().numpy()) for each in given)
        (draws, lanes, d), (_, _, substeps, stages) = starts.shape, plan.schedules[0]
        kept = int(substeps.sum()) * len(stages) * (plan.recording and any(ctx.needs_input_grad))
        batch_rows = max(_BATCH_ROWS // lanes, 1) * lanes
        scales = plan.scales(batch_rows)
        networks = [(scales, plan.layers(own)) for own in weights]
        memories = plan.memories(draws, max(kept, 1) * lanes)
        trials, paths = np.empty((draws, kept, d, lanes)), np.empty((draws, lanes, len(substeps) + 1, d))
        paths[:, :, 0] = starts
        for i, schedule in enumerate(plan.schedules):
            machine = plan.machine(plan.form.tape, values[i], lanes)
            forwards(machine, networks[i], schedule, noise_increments[i], memories[i], trials[i], paths[i])
        ctx.kept = plan, networks, memories, trials, batch_rows, (starts, values, weights, noise_increments)
        return torch.from_numpy(paths)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_paths: Tensor) -> tuple[Tensor | None, ...]:
        plan, networks, memories, trials, batch_rows, given = ctx.kept
        (starts, values, _, _), batch = given, plan.batch(batch_rows)
        found = by_starts, by_values, by_weights, by_kicks = [np.zeros(each.shape, each.dtype) for each in given]
        for i, (schedule, by_own) in enumerate(zip(plan.schedules, by_paths.contiguous().numpy(), strict=True)):
            machine = plan.machine(plan.form.pullback_tape, values[i], starts.shape[1])
            own = by_starts[i], by_values[i], plan.layers(by_weights[i]), by_kicks[i]
            backwards(machine, networks[i], schedule, memories[i], trials[i], batch, by_own, own)
        return None, *map(torch.from_numpy, found)
