"""The filter's prediction: its mean and covariance carried through time. Arrays end in the lane axis.

In a substep h the mean takes a Runge–Kutta step, plus h/2 ∇²f : P for the polynomial part of the drift f.
With Φ = exp(J h/2) at the midpoint, the covariance follows Simpson's rule for the noise Q = G Gᵀ:

    P ← Φ (Φ (P + hQ/6) Φᵀ + 4hQ/6) Φᵀ + hQ/6

The residual's sinusoids take their expectations at the midpoint.
A noise law raises Q's diagonal to its expected variances at the midpoint, and its sources set the rest of Q.
"""

from typing import NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.solvers.compiled.block_tapes import BlockTapes
from hybridsde.solvers.compiled.dynamics import Dynamics, carry
from hybridsde.solvers.compiled.features import FeatureLayers, add_residual, blur
from hybridsde.solvers.compiled.kernel import Count, execute_block, inlined, inner
from hybridsde.solvers.compiled.simd import WIDTH, Block, Vector, block_at, maximum, on_stack, zeros
from hybridsde.solvers.schemes import SCHEMES

_STAGES = SCHEMES["rk4"]


class Interval(NamedTuple):
    """The `length` of time to move on by, from `begin` after the time of `forcing`, a cubic with `rates` (3, ·)."""

    forcing: Array
    rates: Array
    begin: Array
    length: Array
    substeps: int


@inlined
def predict(
    dynamics: Dynamics, tapes: BlockTapes, interval: Interval, mean: Array, covariance: Array, transition: Array
) -> None:
    """Move `mean` and `covariance` on. `transition` (d, d) is multiplied by the first lane's Φ, unless it is empty."""
    vectors, matrices = dynamics.vectors, dynamics.matrices
    arrays = (mean, covariance, dynamics.process, vectors[0], vectors[1], matrices[0], matrices[1], matrices[2])
    for first in range(0, mean.shape[1], WIDTH):
        _predict_block(len(mean), dynamics.residual, dynamics, tapes, interval, first, arrays, first, transition)


@inlined
def predict_few(
    d: Count,
    dynamics: Dynamics,
    tapes: BlockTapes,
    interval: Interval,
    mean: Array,
    covariance: Array,
    transition: Array,
) -> None:
    """Run `predict` without a residual, for a constant `d` of at most 3.

    In few states, loops and memory cost more than the arithmetic. Here the loops unroll and arrays become registers.
    """
    vector, matrix, own = (d, WIDTH), (d, d, WIDTH), block_at(0)
    own_mean, own_covariance, process = on_stack(vector), on_stack(matrix), on_stack(matrix)
    begun, slope = on_stack(vector), on_stack(vector)
    half, flow, work = on_stack(matrix), on_stack(matrix), on_stack(matrix)
    arrays = (own_mean, own_covariance, process, begun, slope, half, flow, work)
    for first in range(0, mean.shape[1], WIDTH):
        block = block_at(first)
        for i in range(d):
            own_mean[i, own] = mean[i, block]
            for j in range(d):
                own_covariance[i, j, own], process[i, j, own] = covariance[i, j, block], dynamics.process[i, j, block]
        _predict_block(d, None, dynamics, tapes, interval, first, arrays, np.int64(0), transition)
        for i in range(d):
            mean[i, block] = own_mean[i, own]
            for j in range(d):
                covariance[i, j, block], dynamics.process[i, j, block] = own_covariance[i, j, own], process[i, j, own]


@inlined
def _predict_block(
    d: Count,
    residual: FeatureLayers | None,
    dynamics: Dynamics,
    tapes: BlockTapes,
    interval: Interval,
    first: int,
    arrays: tuple,
    first_own: Count,
    transition: Array,
) -> None:
    """Predict the block of lanes from `first` on, which in `arrays` begins at `first_own`."""
    mean, covariance, process, begun, slope, half, flow, work = arrays
    forcing, rates, begin, length, substeps = interval
    registers, is_certain = dynamics.registers, dynamics.is_certain
    lanes = (first, min(first + WIDTH, len(dynamics.residual.weights)))
    block, own, steps = block_at(first), block_at(first_own), dynamics.vectors[2, 0]
    edges, outputs = tapes.edges[first // WIDTH], tapes.outputs[first // WIDTH]
    h = steps[block,] = length[block,] * (1 / substeps)
    for substep in range(substeps):
        for i in range(d):
            begun[i, own], slope[i, own] = mean[i, own], 0
            for j in range(i + 1):
                midway = covariance[i, j, own] + h * 0.5 * process[i, j, own]
                registers[dynamics.first_covariance + i * d + j, block] = midway
        if residual is not None and len(residual.layers) and not is_certain:
            blur(residual, covariance, process, steps, lanes)
        for stage in range(4):
            along, weight = _STAGES[stage, 0], _STAGES[stage, 1]
            late = begin[block,] + (substep + along) * h
            for j in range(len(forcing)):
                change = late * (rates[0, j] + late * (rates[1, j] + late * rates[2, j]))
                registers[d + j, block] = forcing[j] + change
            for i in range(d):
                registers[i, block] = begun[i, own] + along * h * slope[i, own]
            is_midpoint = stage == 2 and not is_certain
            execute_block(tapes.code, edges[0], edges[2] if is_midpoint else edges[1], registers, first)
            for i in range(d):
                slope[i, own] = registers[outputs[i], block]
            if is_midpoint:
                for i in range(d):
                    mean[i, own] += h * registers[outputs[d + d * d + i], block]
                    for j in range(d):
                        half[i, j, own] = h * 0.5 * registers[outputs[d + i * d + j], block]
            if residual is not None and len(residual.layers):
                add_residual(residual, registers, d, slope, half[: d if is_midpoint else 0], steps, lanes)
            for i in range(d):
                mean[i, own] += weight * h * slope[i, own]
        if is_certain:
            continue
        for i in range(d):
            place = d * (d + 2) + i
            if place < len(outputs):
                process[i, i, own] = maximum(dynamics.least[i, i, block], registers[outputs[place], block])
            if len(outputs) > d * (d + 3):
                for j in range(i):
                    place = d * (d + 3) + i * (i - 1) // 2 + j
                    process[i, j, own] = process[j, i, own] = registers[outputs[place], block]
        _exponential(d, half, flow, own)
        for i in range(d):
            for j in range(d):
                covariance[i, j, own] += 1 / 6 * h * process[i, j, own]
        _spread(d, flow, process, 4 / 6 * h, covariance, work, own)
        _spread(d, flow, process, 1 / 6 * h, covariance, work, own)
        if len(transition) and first == 0:
            copy = dynamics.matrices[1]  # passing `flow` itself would keep it out of the registers
            for i in range(d):
                for j in range(d):
                    copy[i, j, block] = flow[i, j, own]
            for _ in range(2):
                carry(copy, transition, dynamics.matrices[2])


@inlined
def apply_event(
    dynamics: Dynamics, events: tuple, event: int, forcing: Array, mean: Array, covariance: Array, transition: Array
) -> None:
    """Map the state by an `event`, linearised at the mean. `events` is their tape's code, outputs and registers."""
    (code, outputs, registers), d, flow, work = events, len(mean), dynamics.matrices[0], dynamics.matrices[1]
    for first in range(0, mean.shape[1], WIDTH):
        block, own = block_at(first), outputs[event * d * (d + 1) :]
        for i in range(d + len(forcing)):
            registers[i, block] = mean[i, block] if i < d else zeros() + forcing[i - d]
        execute_block(code, 0, len(code), registers, first)
        for i in range(d):
            mean[i, block] = registers[own[i], block]
            for j in range(d):
                flow[i, j, block] = registers[own[d + i * d + j], block]
        _spread(d, flow, dynamics.least, zeros(), covariance, work, block)
    carry(flow, transition, work)


@inner
def rescale(state: int, factors: Array, mean: Array, covariance: Array, transition: Array) -> None:
    """Multiply a `state` by a factor for each lane."""
    for lane in range(len(factors)):
        mean[state, lane] *= factors[lane]
        for j in range(len(mean)):
            covariance[state, j, lane] *= factors[lane]
            covariance[j, state, lane] *= factors[lane]
    for j in range(len(transition)):
        transition[state, j] *= factors[0]


@inlined
def _exponential(d: Count, matrix: Array, result: Array, block: Block) -> None:
    """Compute the matrix exponential to second order."""
    for i in range(d):
        for j in range(d):
            square = matrix[i, 0, block] * matrix[0, j, block]
            for k in range(1, d):
                square += matrix[i, k, block] * matrix[k, j, block]
            result[i, j, block] = (i == j) + matrix[i, j, block] + 0.5 * square


@inlined
def _spread(d: Count, flow: Array, process: Array, span: Vector, covariance: Array, work: Array, block: Block) -> None:
    """Propagate the covariance: P ← Φ P Φᵀ + span Q. One triangle is computed and mirrored, so P stays symmetric."""
    for i in range(d):
        for j in range(d):
            total = flow[i, 0, block] * covariance[j, 0, block]
            for k in range(1, d):
                total += flow[i, k, block] * covariance[j, k, block]
            work[i, j, block] = total
    for i in range(d):
        for j in range(i + 1):
            total = span * process[i, j, block]
            for k in range(d):
                total += work[i, k, block] * flow[j, k, block]
            covariance[i, j, block] = covariance[j, i, block] = total
