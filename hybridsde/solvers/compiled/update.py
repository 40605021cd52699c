"""The filter's update: one scalar measurement at a time. Arrays end in the lane axis.

The signals are linearised once a row, at the predicted mean. An error that is a mixture of normals gives a mixture
of states, which is replaced by the normal with the same mean and covariance.
"""

from typing import NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.solvers.compiled.kernel import Count, execute_block, in_place, inlined
from hybridsde.solvers.compiled.simd import WIDTH, Block, block_at, maximum, minimum, zeros


class Sensing(NamedTuple):
    """A `FilterProgram`'s tape with its registers, the errors as the `Observation` gives them, and room to work in."""

    code: Array
    outputs: Array
    registers: Array
    direct: Array
    variance_function: Array
    zero_variances: Array
    mixture: Array
    cross: Array
    scalars: Array
    is_indirect: bool


@inlined
def update(
    d: Count, sensing: Sensing, measured: Array, forcing: Array, mean: Array, covariance: Array, found: Array
) -> None:
    """Take in one row. `found` (columns, 3, lanes) gets the fields of `Innovations`: 0, 1, 0 for a missing value."""
    code, outputs, registers, direct, variance_function, zero_variances, mixture, cross, scalars, is_indirect = sensing
    columns = len(measured)
    for first in range(0, mean.shape[1], WIDTH):
        block = block_at(first)
        if is_indirect:
            for i in range(d):
                registers[i, block] = mean[i, block]
            for j in range(len(forcing)):
                registers[d + j, block] = forcing[j]
            execute_block(code, 0, len(code), registers, first)
        for i in range(columns):
            state = direct[i]
            if np.isnan(measured[i]):
                found[i, 0, block], found[i, 1, block], found[i, 2, block] = 0, 1, 0
                continue
            if state < 0:
                slopes = outputs[columns + i * d : columns + (i + 1) * d]
                signal, v = _project(registers, outputs[i], slopes, mean, covariance, cross, block)
            else:
                signal, v = mean[state, block], covariance[state, state, block]
                for j in range(d):
                    cross[j, block] = covariance[state, j, block]
            # A count whose mean may be anywhere near zero is still uncertain.
            noise = variance_function[0, i, block] + variance_function[1, i, block] * maximum(signal, minimum(v, 1))
            noise += variance_function[2, i, block] * signal * signal + variance_function[2, i, block] * v
            if zero_variances[i] > 0 and measured[i] == 0:
                noise = zero_variances[i] + variance_function[2, i, block] * signal * signal
            elif zero_variances[i] > 0:  # vectors cannot branch: the floor is there only if the signal is surely zero
                noise = maximum(noise, zero_variances[i] - 1e200 * (signal * signal + v))
            error, precision = measured[i] - signal, 1 / (v + noise)
            found[i, 0, block], found[i, 1, block], found[i, 2, block] = error, v + noise, v
            score, kept = error * precision, noise * precision
            if mixture.shape[1] > 1 and mixture[0, 1, i, 0] > 0:
                _mix(mixture[:, :, i], found[i, 0], found[i, 2], variance_function[0, i], scalars, first)
                score, precision, kept = scalars[0, block], scalars[1, block], scalars[2, block]
            for j in range(d):
                mean[j, block] += cross[j, block] * score
                for k in range(j + 1):
                    less = covariance[j, k, block] - cross[j, block] * precision * cross[k, block]
                    covariance[j, k, block] = covariance[k, j, block] = less
            # As a product, this row does not cancel to rounding error when the measurement is nearly exact.
            if state >= 0:
                for j in range(d):
                    covariance[state, j, block] = covariance[j, state, block] = cross[j, block] * kept


@in_place
def _project(
    registers: Array, value: int, slopes: Array, mean: Array, covariance: Array, cross: Array, block: Block
) -> tuple[Array, Array]:
    """Return the signal's mean and variance, from its tangent's registers.

    `cross` gets its covariance with the states.
    """
    signal, variance = registers[value, block], zeros()
    for j in range(len(mean)):
        signal += registers[slopes[j], block] * (mean[j, block] - registers[j, block])
        cross[j, block] = 0
        for k in range(len(mean)):
            cross[j, block] += covariance[j, k, block] * registers[slopes[k], block]
        variance += cross[j, block] * registers[slopes[j], block]
    return signal, maximum(variance, 0)


@in_place
def _mix(mixture: Array, errors: Array, v: Array, noise: Array, averages: Array, first_lane: int) -> None:
    """Average the update of a block over the components, each weighted by how well it explains the error."""
    score, precision, kept = averages[0], averages[1], averages[2]
    for lane in range(first_lane, first_lane + WIDTH):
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
        score[lane] = error * first / total
        scatter = second / total - score[lane] ** 2
        precision[lane], kept[lane] = first / total - scatter, rest / total + v[lane] * scatter
