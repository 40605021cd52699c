"""The prediction for a stiff model, whose fastest rate would force an explicit scheme into tiny steps.

The mean takes steps of Rodas3 (Sandu et al., 1997), an L-stable Rosenbrock method of order 3. A step is halved
until its embedded error is small in every lane. All lanes share the steps, so that their differences are smooth.
The covariance follows the linearised equation exactly: Φ and the noise's integral are found for a tiny step, and
doubled. Arrays end in the lane axis.
"""

import numpy as np

from hybridsde.arrays import Array
from hybridsde.solvers.compiled.dynamics import Dynamics, carry
from hybridsde.solvers.compiled.features import add_residual
from hybridsde.solvers.compiled.kernel import execute, inner

_TOLERANCE = 1e-5  # of a state's size, in the error of the embedded method of order 2
# Of what noise does to a state in a step: or the fast decay of each increment would be followed in detail.
_OF_NOISE = 0.05
_NEGLIGIBLE = 1e-3  # of what a state may change in a whole substep: below this, its size does not matter
_TICKS = 2**24  # in a substep: the shortest step
_INCOME = 4  # halvings that each substep adds to the credit. It bounds the work on a model that is far off.
# Row i: how the stages before it enter its state, and its right side; its share of the step; and that of ∂f/∂t.
_STATES = np.array([[0.0, 0, 0], [0, 0, 0], [2, 0, 0], [2, 0, 1]])
_SIDES = np.array([[0.0, 0, 0], [4, 0, 0], [1, -1, 0], [1, -1, -8 / 3]])
_ALONG, _OF_TIME = np.array([0.0, 0, 1, 1]), np.array([0.5, 1.5, 0, 0])


@inner
def predict_stiff(
    dynamics: Dynamics,
    forcing: Array,
    rates: Array,
    begin: Array,
    length: Array,
    substeps: int,
    mean: Array,
    covariance: Array,
    transition: Array,
    credit: Array,
) -> None:
    """Predict as `prediction.predict` does, but in at least `substeps` implicit steps.

    `credit` holds how many more steps may be halved.
    """
    vectors, jacobian = dynamics.vectors, dynamics.matrices[0]
    stages, slope, by_time, trial, scratch = vectors[:4], vectors[4], vectors[5], vectors[6], vectors[7]
    now, h, later = vectors[8, 0], vectors[9, 0], vectors[10, 0]
    done, ticks, total = 0, _TICKS, substeps * _TICKS
    credit[0] += _INCOME * substeps
    while done < total:
        for lane in range(len(now)):
            now[lane] = begin[lane] + length[lane] * done / total
            later[lane] = now[lane] + 1e-7 * length[lane]
        _evaluate(dynamics, forcing, rates, later, mean, by_time, jacobian[:0])
        _evaluate(dynamics, forcing, rates, now, mean, slope, jacobian)
        for i in range(len(mean)):
            for lane in range(len(now)):
                by_time[i, lane] = (by_time[i, lane] - slope[i, lane]) / max(1e-7 * length[lane], 1e-300)
        while True:
            for lane in range(len(now)):
                h[lane] = max(length[lane] * ticks / total, 1e-300)
            _rosenbrock(dynamics, forcing, rates, now, h, mean, slope, by_time, stages, trial, scratch)
            error = _error(dynamics, h, mean, trial, stages[3], _TICKS / ticks)
            if error <= 1 or ticks == 1 or credit[0] <= 0:
                break
            ticks, credit[0] = ticks // 2, credit[0] - 1
        if not dynamics.is_certain:
            _spread_exactly(dynamics, h, covariance, transition)
        _copy(trial, mean)
        done += ticks
        if ticks < _TICKS:
            credit[0] -= 1
            ticks *= 2 if done % (2 * ticks) == 0 and (error < 0.1 or credit[0] <= 0) else 1


@inner
def _evaluate(
    dynamics: Dynamics, forcing: Array, rates: Array, elapsed: Array, states: Array, slope: Array, jacobian: Array
) -> None:
    """Evaluate the drift. Unless `jacobian` is empty, also evaluate that and any noise law."""
    registers, outputs, (d, lanes) = dynamics.registers, dynamics.outputs, states.shape
    _copy(states, registers)
    for j in range(len(forcing)):
        for lane in range(lanes):
            late = elapsed[lane]
            registers[d + j, lane] = forcing[j] + late * (rates[0, j] + late * (rates[1, j] + late * rates[2, j]))
    execute(dynamics.code if len(jacobian) else dynamics.code[: dynamics.rate_length], registers)
    for i in range(d):
        for lane in range(lanes):
            slope[i, lane] = registers[outputs[i], lane]
        for j in range(len(jacobian)):
            for lane in range(lanes):
                jacobian[i, j, lane] = registers[outputs[d + i * d + j], lane]
    for i in range(min(len(outputs) - d * (d + 2), d) if len(jacobian) else 0):
        for lane in range(lanes):
            dynamics.process[i, i, lane] = max(dynamics.least[i, i, lane], registers[outputs[d * (d + 2) + i], lane])
            for j in range(i if len(outputs) > d * (d + 3) else 0):
                entry = registers[outputs[d * (d + 3) + i * (i - 1) // 2 + j], lane]
                dynamics.process[i, j, lane] = dynamics.process[j, i, lane] = entry
    if len(dynamics.residual.layers):
        dynamics.vectors[12, 0].fill(2)
        add_residual(dynamics.residual, registers, d, slope, jacobian, dynamics.vectors[12, 0], (0, lanes))


@inner
def _rosenbrock(
    dynamics: Dynamics,
    forcing: Array,
    rates: Array,
    now: Array,
    h: Array,
    mean: Array,
    slope: Array,
    by_time: Array,
    stages: Array,
    trial: Array,
    scratch: Array,
) -> None:
    """Take one Rosenbrock step. The new state is left in `trial`, and its error in the last of the `stages`."""
    jacobian, factors, (d, lanes) = dynamics.matrices[0], dynamics.matrices[1], mean.shape
    for i in range(d):
        for j in range(d):
            for lane in range(lanes):
                factors[i, j, lane] = (i == j) * 2 / h[lane] - jacobian[i, j, lane]
    _factorise(factors)
    end = dynamics.vectors[11, 0]
    for lane in range(lanes):
        end[lane] = now[lane] + h[lane]
    for stage in range(4):
        if _ALONG[stage]:
            for i in range(d):
                for lane in range(lanes):
                    trial[i, lane] = mean[i, lane] + _STATES[stage, 0] * stages[0, i, lane]
                    trial[i, lane] += stages[2, i, lane] if _STATES[stage, 2] else 0
            _evaluate(dynamics, forcing, rates, end, trial, scratch, jacobian[:0])
        side, drift = stages[stage], scratch if _ALONG[stage] else slope
        for i in range(d):
            for lane in range(lanes):
                side[i, lane] = drift[i, lane] + h[lane] * _OF_TIME[stage] * by_time[i, lane]
            for before in range(stage):
                for lane in range(lanes):
                    side[i, lane] += _SIDES[stage, before] / h[lane] * stages[before, i, lane]
        _solve(factors, side)
    for i in range(d):
        for lane in range(lanes):
            trial[i, lane] += stages[3, i, lane]


@inner
def _factorise(matrix: Array) -> None:
    """Factorise by LU in place. There is no pivoting, since a short enough step makes the diagonal dominant."""
    d, _, lanes = matrix.shape
    for k in range(d):
        for i in range(k + 1, d):
            for lane in range(lanes):
                matrix[i, k, lane] /= matrix[k, k, lane]
            for j in range(k + 1, d):
                for lane in range(lanes):
                    matrix[i, j, lane] -= matrix[i, k, lane] * matrix[k, j, lane]


@inner
def _solve(factors: Array, side: Array) -> None:
    d, lanes = side.shape
    for i in range(d):
        for j in range(i):
            for lane in range(lanes):
                side[i, lane] -= factors[i, j, lane] * side[j, lane]
    for i in range(d - 1, -1, -1):
        for j in range(i + 1, d):
            for lane in range(lanes):
                side[i, lane] -= factors[i, j, lane] * side[j, lane]
        for lane in range(lanes):
            side[i, lane] /= factors[i, i, lane]


@inner
def _error(dynamics: Dynamics, h: Array, before: Array, after: Array, error: Array, steps: float) -> float:
    """Return the largest error over its tolerance, in the lanes that had not diverged.

    `steps` such steps make a substep.
    """
    worst = 0.0
    for i in range(len(before)):
        for lane in range(before.shape[1]):
            size = abs(before[i, lane]) + abs(after[i, lane] - before[i, lane]) * (1 + _NEGLIGIBLE * steps)
            rate = 1 / h[lane] + abs(dynamics.matrices[0, i, i, lane])
            noise = np.sqrt(dynamics.process[i, i, lane] / rate)
            ratio = abs(error[i, lane]) / (_TOLERANCE * size + _OF_NOISE * noise + 1e-300)
            if np.isfinite(before[i, lane]):
                worst = max(worst, ratio if np.isfinite(ratio) else 2.0)
    return worst


@inner
def _spread_exactly(dynamics: Dynamics, h: Array, covariance: Array, transition: Array) -> None:
    """Propagate the covariance over the step: P ← Φ P Φᵀ + ∫ Φ(s) Q Φ(s)ᵀ ds, for Φ(s) = exp(J s)."""
    jacobian, flow, noise, work = dynamics.matrices[0], dynamics.matrices[1], dynamics.matrices[2], dynamics.matrices[3]
    process, (d, _, lanes), fastest = dynamics.process, covariance.shape, 0.0
    for i in range(d):
        for j in range(d):
            for lane in range(lanes):
                rate = h[lane] * np.sqrt(abs(jacobian[i, j, lane] * jacobian[j, i, lane]))  # in any units
                fastest = max(fastest, rate if np.isfinite(rate) else 0.0)
    doublings = int(min(np.ceil(np.log2(1 + d * fastest)), 50)) + 6
    small = dynamics.matrices[4]
    for i in range(d):
        for j in range(d):
            for lane in range(lanes):
                small[i, j, lane] = jacobian[i, j, lane] * h[lane] / 2.0**doublings
    _multiply(small, small, flow)
    _multiply(small, process, work)
    for i in range(d):
        for j in range(d):
            for lane in range(lanes):
                flow[i, j, lane] = (i == j) + small[i, j, lane] + flow[i, j, lane] / 2
                noise[i, j, lane] = process[i, j, lane] + (work[i, j, lane] + work[j, i, lane]) / 2
                noise[i, j, lane] *= h[lane] / 2.0**doublings
    for _ in range(doublings):
        _transform(flow, noise, noise, work)
        _multiply(flow, flow, work)
        flow, work = work, flow
    _transform(flow, covariance, noise, work)
    for i in range(d):
        _copy(noise[i], covariance[i])
    carry(flow, transition, work)


@inner
def _multiply(first: Array, second: Array, product: Array) -> None:
    d, _, lanes = first.shape
    product.fill(0)
    for i in range(d):
        for j in range(d):
            for k in range(d):
                for lane in range(lanes):
                    product[i, j, lane] += first[i, k, lane] * second[k, j, lane]


@inner
def _transform(flow: Array, covariance: Array, total: Array, work: Array) -> None:
    """Add Φ covariance Φᵀ to `total`. One triangle is computed and mirrored."""
    d, _, lanes = flow.shape
    _multiply(flow, covariance, work)
    for i in range(d):
        for j in range(i + 1):
            for k in range(d):
                for lane in range(lanes):
                    total[i, j, lane] += work[i, k, lane] * flow[j, k, lane]
            for lane in range(lanes):
                total[j, i, lane] = total[i, j, lane]


@inner
def _copy(source: Array, target: Array) -> None:
    """Copy an array in a loop, since Numba takes seconds to compile an assignment of slices."""
    for i in range(len(source)):
        for lane in range(source.shape[1]):
            target[i, lane] = source[i, lane]
