"""The filter for many states: one lane that keeps a trace, the backward pass over it, and the whitening of changes.

`forward` takes the steps of `prediction` and `update` for states that are shown directly, with normal errors and a
constant diagonal G. It reads only the derivatives that are not always zero, and leaves the matrix products to BLAS.
"""

from typing import NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.solvers.compiled.kernel import allocating, compiled, execute
from hybridsde.solvers.schemes import SCHEMES

_STAGES = SCHEMES["rk4"]
MIDPOINT = 2  # the stage at which the Jacobian and the curvature are read


class System(NamedTuple):
    """A model at one vector of values.

    Attributes:
        code, outputs, registers: a tape of the drift's `Expansion`, followed by the derivatives in `further`.
        slopes, hessian_entries: as in that `Expansion`.
        further: (2, ·), the slope or Hessian entry (as an output) and the state of each derivative of those.
        process, noise: the variances of each state's process noise and of each column's error.
        shown: the state that each column shows.
    """

    code: Array
    outputs: Array
    registers: Array
    slopes: Array
    hessian_entries: Array
    further: Array
    process: Array
    noise: Array
    shown: Array


class Rows(NamedTuple):
    """Consecutive rows of the `FilterInputs`, with each one's substep `h` and its `prior` (rows, 2, d) in a restart."""

    measured: Array
    scored: Array
    substeps: Array
    h: Array
    prior: Array


class Trace(NamedTuple):
    """What `forward` leaves for each substep, and then for each row and column.

    Attributes:
        points: (substeps, 4, variables) of the Runge–Kutta stages. The caller fills in the inputs and time.
        outputs: the tape's, at those points.
        flow: Φ, over half of the substep.
        spread: (substeps, 2, d, d), the covariances that Φ carries through the first half and through the second.
        cross: the covariance of the states with the measurement.
        errors, variances: the innovations; 0 and 1 for a missing value.
    """

    points: Array
    outputs: Array
    flow: Array
    spread: Array
    cross: Array
    errors: Array
    variances: Array


class Adjoints(NamedTuple):
    """The derivatives of −2 ln L by what a `Trace` was made from.

    Attributes:
        rates: (substeps, 4, d), by the drift at each stage.
        jacobian: (substeps, d, d), by every entry, so also by those that a new term would fill.
        curvature: (substeps, d).
        measured: (rows, columns).
        process, noise: by the variances, summed over the rows.
    """

    rates: Array
    jacobian: Array
    curvature: Array
    measured: Array
    process: Array
    noise: Array


@compiled
def forward(system: System, rows: Rows, mean: Array, covariance: Array, trace: Trace) -> None:
    """Move the `mean` and the `covariance` through the rows, and fill the `trace`."""
    d, n = len(mean), 0
    half, work = np.zeros((d, d)), np.zeros((d, d))
    for k in range(len(rows.measured)):
        if rows.substeps[k] == 0:
            covariance.fill(0)
            for i in range(d):
                mean[i], covariance[i, i] = rows.prior[k, 0, i], rows.prior[k, 1, i]
        for _ in range(rows.substeps[k]):
            h, flow = rows.h[k], trace.flow[n]
            _move_mean(system, h, mean, covariance, trace.points[n], trace.outputs[n])
            _half_step(system, h, trace.outputs[n, MIDPOINT], half)
            np.dot(half, half, flow)
            for i in range(d):
                for j in range(d):
                    flow[i, j] = (i == j) + half[i, j] + flow[i, j] / 2
            for part in range(2):
                spread = trace.spread[n, part]
                for i in range(d):
                    covariance[i, i] += (1 + 3 * part) / 6 * h * system.process[i]
                    for j in range(d):
                        spread[i, j] = covariance[i, j]
                np.dot(flow, spread, work)
                np.dot(work, flow.T, covariance)
            for i in range(d):
                covariance[i, i] += h / 6 * system.process[i]
                for j in range(i):
                    covariance[j, i] = covariance[i, j]
            n += 1
        for column in range(len(system.shown)):
            state, cross, error, variance = system.shown[column], trace.cross[k, column], 0.0, 1.0
            if not np.isnan(rows.measured[k, column]):
                error = rows.measured[k, column] - mean[state]
                variance = covariance[state, state] + system.noise[column]
                for i in range(d):
                    cross[i] = covariance[state, i]
                for i in range(d):
                    gain = cross[i] / variance
                    mean[i] += gain * error
                    for j in range(d):
                        covariance[i, j] -= gain * cross[j]
                for i in range(d):  # as a product, this does not cancel when the measurement is nearly exact
                    covariance[state, i] = covariance[i, state] = cross[i] * (system.noise[column] / variance)
            trace.errors[k, column], trace.variances[k, column] = error, variance


@allocating
def _move_mean(system: System, h: float, mean: Array, covariance: Array, points: Array, outputs: Array) -> None:
    d, registers, first_bend = len(mean), system.registers, len(mean) + system.slopes.shape[1]
    for stage in range(4):
        for i in range(d):
            points[stage, i] = mean[i] + (_STAGES[stage, 0] * h * outputs[stage - 1, i] if stage else 0.0)
        for i in range(points.shape[1]):
            registers[i, 0] = points[stage, i]
        execute(system.code, registers)
        for i in range(len(system.outputs)):
            outputs[stage, i] = registers[system.outputs[i], 0]
    for stage in range(4):
        for i in range(d):
            mean[i] += _STAGES[stage, 1] * h * outputs[stage, i]
    for n in range(system.hessian_entries.shape[1]):
        i, j, k = system.hessian_entries[0, n], system.hessian_entries[1, n], system.hessian_entries[2, n]
        mean[i] += h * outputs[MIDPOINT, first_bend + n] * (covariance[j, k] + (j == k) * h / 2 * system.process[j])


@allocating
def _half_step(system: System, h: float, outputs: Array, half: Array) -> None:
    """Fill in J h/2. The entries outside the Jacobian's pattern stay zero."""
    for n in range(system.slopes.shape[1]):
        half[system.slopes[0, n], system.slopes[1, n]] = h / 2 * outputs[len(half) + n]


@compiled
def backward(system: System, rows: Rows, trace: Trace, by_mean: Array, by_covariance: Array, found: Adjoints) -> None:
    """Carry the derivatives of −2 ln L by the mean and the covariance from after the rows to before them."""
    d, n = len(by_mean), len(trace.flow)
    half, by_flow, work, other = np.zeros((d, d)), np.zeros((d, d)), np.zeros((d, d)), np.zeros((d, d))
    by_cross, by_outputs = np.zeros(d), np.zeros(trace.outputs.shape[2])
    for k in range(len(rows.measured) - 1, -1, -1):
        for column in range(len(system.shown) - 1, -1, -1):
            if np.isnan(rows.measured[k, column]):
                continue
            state, cross, precision = system.shown[column], trace.cross[k, column], 1 / trace.variances[k, column]
            score, along, square = trace.errors[k, column] * precision, 0.0, 0.0
            np.dot(by_covariance, cross, by_cross)
            for i in range(d):
                along += by_mean[i] * cross[i] * precision
                square += by_cross[i] * cross[i] * precision**2
            by_error = along + 2 * score * rows.scored[k, column]
            by_variance = square - along * score + (precision - score**2) * rows.scored[k, column]
            for i in range(d):
                shared = by_mean[i] * score / 2 - by_cross[i] * precision
                by_covariance[i, state] += shared
                by_covariance[state, i] += shared
            by_covariance[state, state] += by_variance
            by_mean[state] -= by_error
            found.noise[column] += by_variance
            found.measured[k, column] = by_error
        if rows.substeps[k] == 0:
            by_mean.fill(0)
            by_covariance.fill(0)
        for _ in range(rows.substeps[k]):
            n -= 1
            h, flow, by_jacobian = rows.h[k], trace.flow[n], found.jacobian[n]
            by_flow.fill(0)
            for part in range(1, -1, -1):
                for i in range(d):
                    found.process[i] += (4 - 3 * part) / 6 * h * by_covariance[i, i]
                np.dot(by_covariance, flow, work)
                np.dot(work, trace.spread[n, part], other)
                np.dot(flow.T, work, by_covariance)
                for i in range(d):
                    for j in range(d):
                        by_flow[i, j] += 2 * other[i, j]
            _half_step(system, h, trace.outputs[n, MIDPOINT], half)
            np.dot(by_flow, half.T, work)
            np.dot(half.T, by_flow, other)
            for i in range(d):
                found.process[i] += h / 6 * by_covariance[i, i]
                found.curvature[n, i] = h * by_mean[i]
                for j in range(d):
                    by_jacobian[i, j] = h / 2 * (by_flow[i, j] + (work[i, j] + other[i, j]) / 2)
                for j in range(i):
                    by_covariance[j, i] = by_covariance[i, j]
            _through_midpoint(system, h, trace, n, found, by_outputs, by_covariance)
            _through_stages(system, h, trace.outputs[n], by_outputs, by_mean, found.rates[n])


@allocating
def _through_midpoint(
    system: System, h: float, trace: Trace, n: int, found: Adjoints, by_outputs: Array, by_covariance: Array
) -> None:
    """Backpropagate through the midpoint's Jacobian and curvature, to the tape's outputs and to P and Q."""
    d, first_bend = len(by_covariance), len(by_covariance) + system.slopes.shape[1]
    for entry in range(system.slopes.shape[1]):
        by_outputs[d + entry] = found.jacobian[n, system.slopes[0, entry], system.slopes[1, entry]]
    for entry in range(system.hessian_entries.shape[1]):
        weight = found.curvature[n, system.hessian_entries[0, entry]]
        j, k = system.hessian_entries[1, entry], system.hessian_entries[2, entry]
        by_outputs[first_bend + entry] = weight * (trace.spread[n, 0, j, k] + (j == k) * h / 3 * system.process[j])
        weight *= trace.outputs[n, MIDPOINT, first_bend + entry] / 2
        by_covariance[j, k] += weight
        by_covariance[k, j] += weight
        found.process[j] += (j == k) * h * weight


@allocating
def _through_stages(
    system: System, h: float, outputs: Array, by_outputs: Array, by_mean: Array, by_rates: Array
) -> None:
    """Backpropagate through the stages of one Runge–Kutta step."""
    d, first_further = len(by_mean), outputs.shape[1] - system.further.shape[1]
    by_point = np.zeros(d)
    for stage in range(4):
        for i in range(d):
            by_rates[stage, i] = _STAGES[stage, 1] * h * by_mean[i]
    for stage in range(3, -1, -1):
        by_point.fill(0)
        for n in range(system.slopes.shape[1]):
            by_point[system.slopes[1, n]] += by_rates[stage, system.slopes[0, n]] * outputs[stage, d + n]
        for n in range(system.further.shape[1] if stage == MIDPOINT else 0):
            by_point[system.further[1, n]] += by_outputs[system.further[0, n]] * outputs[stage, first_further + n]
        for i in range(d):
            by_mean[i] += by_point[i]
            if stage:
                by_rates[stage - 1, i] += _STAGES[stage, 0] * h * by_point[i]


class Changes(NamedTuple):
    """What a unit more of each value does to the model, as columns that `whiten` runs through the filter.

    Column j is the change in the mean path, and column `values + j` the working variate of the change in covariance.

    Attributes:
        rates, slopes: (substeps, ·), the changes in the drift and in its Jacobian at the midpoints.
        of_rates, of_slopes, of_process, of_noise: for each change the value, and then the indices of what changes.
        process_adjoints: half the derivative of −2 ln L by each substep's process noise, negated.
        measurement_adjoints: half that by each measurement.
    """

    rates: Array
    slopes: Array
    of_rates: Array
    of_slopes: Array
    of_process: Array
    of_noise: Array
    process_adjoints: Array
    measurement_adjoints: Array


@compiled
def whiten(shown: Array, rows: Rows, trace: Trace, changes: Changes, shifts: Array, found: Array) -> None:
    """Filter the `changes` with the gains of the `trace`. `shifts` (d, 2 values) is their state from row to row.

    `found` (rows, columns, 2 values) comes as zeros, and gets their standardised innovations.
    """
    (d, width), n = shifts.shape, 0
    work, moved, count = np.zeros((d, width)), np.zeros(d), width // 2
    for k in range(len(rows.measured)):
        if rows.substeps[k] == 0:
            shifts.fill(0)
        for _ in range(rows.substeps[k]):
            adjoint, covariance = changes.process_adjoints[n], trace.spread[n, 1]
            np.dot(trace.flow[n], shifts, work)
            np.dot(covariance, adjoint, moved)
            for entry in range(changes.of_rates.shape[1]):
                work[changes.of_rates[1, entry], changes.of_rates[0, entry]] += rows.h[k] * changes.rates[n, entry]
            for entry in range(changes.of_slopes.shape[1]):  # a change dJ acts like dQ = dJ P + P dJᵀ
                value, i, j = changes.of_slopes[0, entry], changes.of_slopes[1, entry], changes.of_slopes[2, entry]
                work[i, count + value] += changes.slopes[n, entry] * moved[j]
                weight = changes.slopes[n, entry] * adjoint[i]
                for state in range(d):
                    work[state, count + value] += weight * covariance[j, state]
            for entry in range(changes.of_process.shape[1]):
                value, state = changes.of_process[0, entry], changes.of_process[1, entry]
                work[state, count + value] += adjoint[state]
            np.dot(trace.flow[n], work, shifts)
            n += 1
        for entry in range(changes.of_noise.shape[1]):
            column = changes.of_noise[1, entry]
            found[k, column, count + changes.of_noise[0, entry]] = changes.measurement_adjoints[k, column]
        for column in range(len(shown)):
            if np.isnan(rows.measured[k, column]):
                continue
            own, variance = found[k, column], trace.variances[k, column]
            for j in range(width):
                own[j] += shifts[shown[column], j]
            for i in range(d):
                gain = trace.cross[k, column, i] / variance
                for j in range(width):
                    shifts[i, j] -= gain * own[j]
            scale = rows.scored[k, column] / np.sqrt(variance)
            for j in range(width):
                own[j] *= scale
