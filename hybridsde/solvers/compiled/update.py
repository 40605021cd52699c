"""The filter's update: one scalar measurement at a time. Arrays end in the lane axis.

The signals are linearised once a row, at the predicted mean. An error that is a mixture of normals gives a mixture
of states, which is replaced by the normal with the same mean and covariance.
"""

from typing import NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.solvers.compiled.kernel import compiled, execute


class Sensing(NamedTuple):
    """A `FilterProgram`'s tape with its registers, the errors as the `Observation` gives them, and room to work in."""

    code: Array
    outputs: Array
    registers: Array
    direct: Array
    variance_function: Array
    mixture: Array
    cross: Array
    scalars: Array
    is_indirect: bool


@compiled
def update(sensing: Sensing, measured: Array, forcing: Array, mean: Array, covariance: Array, found: Array) -> None:
    """Take in one row. `found` (3, columns, lanes) gets the fields of `Innovations`: 0, 1, 0 for a missing value."""
    code, outputs, registers, direct, variance_function, mixture, cross, scalars, is_indirect = sensing
    (d, lanes), columns = mean.shape, len(measured)
    signal, pull, precision, kept = scalars[0], scalars[1], scalars[2], scalars[3]
    if is_indirect:
        for i in range(d + len(forcing)):
            for lane in range(lanes):
                registers[i, lane] = mean[i, lane] if i < d else forcing[i - d]
        execute(code, registers)
    for i in range(columns):
        state = direct[i]
        if np.isnan(measured[i]):
            for lane in range(lanes):
                found[0, i, lane], found[1, i, lane], found[2, i, lane] = 0, 1, 0
            continue
        if state < 0:
            slopes = outputs[columns + i * d : columns + (i + 1) * d]
            _project(registers, outputs[i], slopes, mean, covariance, signal, cross, found[2, i])
        else:
            for lane in range(lanes):
                signal[lane], found[2, i, lane] = mean[state, lane], covariance[state, state, lane]
            for j in range(d):
                for lane in range(lanes):
                    cross[j, lane] = covariance[state, j, lane]
        for lane in range(lanes):
            s, v = signal[lane], found[2, i, lane]
            # A count whose mean may be anywhere near zero is still uncertain.
            noise = variance_function[0, i, lane] + variance_function[1, i, lane] * max(s, min(v, 1.0))
            noise += variance_function[2, i, lane] * s * s + variance_function[2, i, lane] * v
            found[0, i, lane], found[1, i, lane] = measured[i] - s, v + noise
            precision[lane] = 1 / (v + noise)
            pull[lane], kept[lane] = (measured[i] - s) * precision[lane], noise * precision[lane]
        if mixture.shape[1] > 1 and mixture[0, 1, i, 0] > 0:
            _mix(mixture[:, :, i], found[0, i], found[2, i], variance_function[0, i], pull, precision, kept)
        for j in range(d):
            for lane in range(lanes):
                mean[j, lane] += cross[j, lane] * pull[lane]
            for k in range(j + 1):
                for lane in range(lanes):
                    covariance[j, k, lane] -= cross[j, lane] * precision[lane] * cross[k, lane]
                for lane in range(lanes if k < j else 0):
                    covariance[k, j, lane] = covariance[j, k, lane]
        # As a product, this row does not cancel to rounding error when the measurement is nearly exact.
        for j in range(d if state >= 0 else 0):
            for lane in range(lanes):
                covariance[state, j, lane] = covariance[j, state, lane] = cross[j, lane] * kept[lane]


@compiled
def _project(
    registers: Array, value: int, slopes: Array, mean: Array, covariance: Array, signal: Array, cross: Array, v: Array
) -> None:
    """The signal's mean, its covariance with the states, and its variance `v`, from the registers of its tangent."""
    d, lanes = mean.shape
    for lane in range(lanes):
        signal[lane], v[lane] = registers[value, lane], 0
    for j in range(d):
        for lane in range(lanes):
            signal[lane] += registers[slopes[j], lane] * (mean[j, lane] - registers[j, lane])
            cross[j, lane] = 0
        for k in range(d):
            for lane in range(lanes):
                cross[j, lane] += covariance[j, k, lane] * registers[slopes[k], lane]
        for lane in range(lanes):
            v[lane] += cross[j, lane] * registers[slopes[j], lane]
    for lane in range(lanes):
        v[lane] = max(v[lane], 0.0)


@compiled
def _mix(mixture: Array, errors: Array, v: Array, noise: Array, pull: Array, precision: Array, kept: Array) -> None:
    """Average the update over the components, each weighted by how well it explains the error."""
    for lane in range(len(errors)):
        error, total, first, second, rest = errors[lane], 0.0, 0.0, 0.0, 0.0
        widest = 1 / (v[lane] + noise[lane] * mixture[1, -1, lane])
        for k in range(mixture.shape[1]):
            own = noise[lane] * mixture[1, k, lane]
            inverse = 1 / (v[lane] + own)
            weight = mixture[0, k, lane] * np.sqrt(inverse / widest) * np.exp(error * (widest - inverse) * error / 2)
            total += weight
            first += weight * inverse
            second += weight * (error * inverse) ** 2
            rest += weight * own * inverse
        pull[lane] = error * first / total
        scatter = second / total - pull[lane] ** 2
        precision[lane], kept[lane] = first / total - scatter, rest / total + v[lane] * scatter
