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
from hybridsde.solvers.compiled.kernel import compiled, execute
from hybridsde.solvers.compiled.stiff import predict_stiff
from hybridsde.solvers.schemes import SCHEMES

_STAGES = SCHEMES["rk4"]


@compiled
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
    credit: Array | None,
) -> None:
    """Move on by `length`, from `begin` after the time of `forcing`, which is a cubic with these `rates` (3, ·).

    `transition` (d, d) is multiplied by the first lane's Φ, unless it is empty. A stiff model gives a `credit`;
    with None, Numba does not even compile the implicit steps.
    """
    if credit is not None:
        predict_stiff(dynamics, forcing, rates, begin, length, substeps, mean, covariance, transition, credit)
        return
    code, outputs, registers, rate_length, first_covariance = dynamics[:5]
    least, process, is_certain, vectors, matrices = dynamics[5:10]
    residual, has_residual = dynamics.residual, len(dynamics.residual.layers) > 0
    d, lanes = mean.shape
    begun, slope, h = vectors[0], vectors[1], vectors[2, 0]
    half, flow, work = matrices[0], matrices[1], matrices[2]
    rate_code = code[:rate_length]
    for lane in range(lanes):
        h[lane] = length[lane] / substeps
    for substep in range(substeps):
        for i in range(d):
            for lane in range(lanes):
                begun[i, lane], slope[i, lane] = mean[i, lane], 0
            for j in range(0 if is_certain else i + 1):
                register = first_covariance + i * d + j
                for lane in range(lanes):
                    registers[register, lane] = covariance[i, j, lane] + h[lane] / 2 * process[i, j, lane]
        if has_residual and not is_certain:
            blur(residual, covariance, process, h)
        for stage in range(4):
            along, weight = _STAGES[stage, 0], _STAGES[stage, 1]
            for j in range(len(forcing)):
                for lane in range(lanes):
                    late = begin[lane] + (substep + along) * h[lane]
                    registers[d + j, lane] = forcing[j] + late * (
                        rates[0, j] + late * (rates[1, j] + late * rates[2, j])
                    )
            for i in range(d):
                for lane in range(lanes):
                    registers[i, lane] = begun[i, lane] + along * h[lane] * slope[i, lane]
            is_midpoint = stage == 2 and not is_certain
            execute(code if is_midpoint else rate_code, registers)
            for i in range(d):
                for lane in range(lanes):
                    slope[i, lane] = registers[outputs[i], lane]
            for i in range(d if is_midpoint else 0):
                for lane in range(lanes):
                    mean[i, lane] += h[lane] * registers[outputs[d + d * d + i], lane]
                for j in range(d):
                    for lane in range(lanes):
                        half[i, j, lane] = h[lane] / 2 * registers[outputs[d + i * d + j], lane]
            if has_residual:
                add_residual(residual, registers, d, slope, half[: d if is_midpoint else 0], h)
            for i in range(d):
                for lane in range(lanes):
                    mean[i, lane] += weight * h[lane] * slope[i, lane]
        if is_certain:
            continue
        for i in range(len(outputs) - d * (d + 2)):
            for lane in range(lanes):
                process[i, i, lane] = max(least[i, i, lane], registers[outputs[d * (d + 2) + i], lane])
        _exponential(half, flow)
        _spread(flow, process, h, 1 / 6, 4 / 6, covariance, work)
        _spread(flow, process, h, 0.0, 1 / 6, covariance, work)
        for _ in range(2 if len(transition) else 0):
            carry(flow, transition)


@compiled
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


@compiled
def _exponential(matrix: Array, result: Array) -> None:
    """To second order."""
    d, _, lanes = matrix.shape
    for i in range(d):
        for j in range(d):
            for lane in range(lanes):
                result[i, j, lane] = (i == j) + matrix[i, j, lane]
            for k in range(d):
                for lane in range(lanes):
                    result[i, j, lane] += matrix[i, k, lane] * matrix[k, j, lane] / 2


@compiled
def _spread(flow: Array, process: Array, h: Array, before: float, after: float, covariance: Array, work: Array) -> None:
    """P ← Φ (P + before h Q) Φᵀ + after h Q. One triangle is computed and mirrored, so P stays symmetric."""
    d, _, lanes = flow.shape
    for i in range(d if before else 0):
        for j in range(d):
            for lane in range(lanes):
                covariance[i, j, lane] += before * h[lane] * process[i, j, lane]
    for i in range(d):
        for j in range(d):
            for lane in range(lanes):
                work[i, j, lane] = flow[i, 0, lane] * covariance[0, j, lane]
            for k in range(1, d):
                for lane in range(lanes):
                    work[i, j, lane] += flow[i, k, lane] * covariance[k, j, lane]
    for i in range(d):
        for j in range(i + 1):
            for lane in range(lanes):
                covariance[i, j, lane] = after * h[lane] * process[i, j, lane] + work[i, 0, lane] * flow[j, 0, lane]
            for k in range(1, d):
                for lane in range(lanes):
                    covariance[i, j, lane] += work[i, k, lane] * flow[j, k, lane]
            for lane in range(lanes if j < i else 0):
                covariance[j, i, lane] = covariance[i, j, lane]
