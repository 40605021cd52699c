"""The filter's prediction: its mean and covariance carried through time. Arrays end in the lane axis.

In a substep h the mean takes a Runge–Kutta step, plus h/2 ∇²f : P for the polynomial part of the drift f.
With Φ = exp(J h/2) at the midpoint, the covariance follows Simpson's rule for the noise Q = G Gᵀ:

    P ← Φ (Φ (P + hQ/6) Φᵀ + 4hQ/6) Φᵀ + hQ/6

The residual's sinusoids take their expectations at the midpoint.
A noise law raises Q's diagonal to its expected variances at the midpoint.
"""

from hybridsde.arrays import Array
from hybridsde.solvers.compiled.dynamics import Dynamics, carry
from hybridsde.solvers.compiled.features import add_residual, blur
from hybridsde.solvers.compiled.kernel import execute_block, in_place
from hybridsde.solvers.compiled.simd import WIDTH, Block, block_at, maximum
from hybridsde.solvers.schemes import SCHEMES

_STAGES = SCHEMES["rk4"]


@in_place
def predict(
    dynamics: Dynamics,
    forcing: Array,
    rates: Array,
    begin: Array,
    length: Array,
    substeps: int,
    mean: Array,
    covariance: Array,
    transition: Array,
) -> None:
    """Move on by `length`, from `begin` after the time of `forcing`, which is a cubic with these `rates` (3, ·).

    `transition` (d, d) is multiplied by the first lane's Φ, unless it is empty.
    """
    code, outputs, registers, rate_length, first_covariance = dynamics[:5]
    least, process, is_certain, vectors, matrices = dynamics[5:10]
    residual, has_residual = dynamics.residual, len(dynamics.residual.layers) > 0
    begun, slope, steps = vectors[0], vectors[1], vectors[2, 0]
    half, flow, work = matrices[0], matrices[1], matrices[2]
    d, rate_code = len(mean), code[:rate_length]
    for first in range(0, mean.shape[1], WIDTH):
        block, lanes = block_at(first), (first, min(first + WIDTH, len(residual.weights)))
        h = steps[block,] = length[block,] / substeps
        for substep in range(substeps):
            for i in range(d):
                begun[i, block], slope[i, block] = mean[i, block], 0
                for j in range(0 if is_certain else i + 1):
                    midway = covariance[i, j, block] + h * 0.5 * process[i, j, block]
                    registers[first_covariance + i * d + j, block] = midway
            if has_residual and not is_certain:
                blur(residual, covariance, process, steps, lanes)
            for stage in range(4):
                along, weight = _STAGES[stage, 0], _STAGES[stage, 1]
                late = begin[block,] + (substep + along) * h
                for j in range(len(forcing)):
                    change = late * (rates[0, j] + late * (rates[1, j] + late * rates[2, j]))
                    registers[d + j, block] = forcing[j] + change
                for i in range(d):
                    registers[i, block] = begun[i, block] + along * h * slope[i, block]
                is_midpoint = stage == 2 and not is_certain
                execute_block(code if is_midpoint else rate_code, registers, first)
                for i in range(d):
                    slope[i, block] = registers[outputs[i], block]
                for i in range(d if is_midpoint else 0):
                    mean[i, block] += h * registers[outputs[d + d * d + i], block]
                    for j in range(d):
                        half[i, j, block] = h * 0.5 * registers[outputs[d + i * d + j], block]
                if has_residual:
                    add_residual(residual, registers, d, slope, half[: d if is_midpoint else 0], steps, lanes)
                for i in range(d):
                    mean[i, block] += weight * h * slope[i, block]
            if is_certain:
                continue
            for i in range(len(outputs) - d * (d + 2)):
                process[i, i, block] = maximum(least[i, i, block], registers[outputs[d * (d + 2) + i], block])
            _exponential(half, flow, block)
            for i in range(d):
                for j in range(d):
                    covariance[i, j, block] += 1 / 6 * h * process[i, j, block]
            _spread(flow, process, steps, 4 / 6, covariance, work, block)
            _spread(flow, process, steps, 1 / 6, covariance, work, block)
            for _ in range(2 if len(transition) and first == 0 else 0):
                carry(flow, transition, work)


@in_place
def rescale(first: int, factors: Array, mean: Array, covariance: Array, transition: Array) -> None:
    """Multiply the states from `first` on by a factor for each lane."""
    d, lanes = mean.shape
    for i in range(first, d):
        for lane in range(lanes):
            mean[i, lane] *= factors[lane]
        for j in range(d):
            for lane in range(lanes):
                covariance[i, j, lane] *= factors[lane]
                covariance[j, i, lane] *= factors[lane]
        for j in range(len(transition)):
            transition[i, j] *= factors[0]


@in_place
def _exponential(matrix: Array, result: Array, block: Block) -> None:
    """To second order."""
    d = len(matrix)
    for i in range(d):
        for j in range(d):
            square = matrix[i, 0, block] * matrix[0, j, block]
            for k in range(1, d):
                square += matrix[i, k, block] * matrix[k, j, block]
            result[i, j, block] = (i == j) + matrix[i, j, block] + 0.5 * square


@in_place
def _spread(flow: Array, process: Array, h: Array, share: float, covariance: Array, work: Array, block: Block) -> None:
    """P ← Φ P Φᵀ + share h Q. One triangle is computed and mirrored, so P stays symmetric."""
    d, span = len(flow), share * h[block,]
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
