"""`model.network` for one draw of its weights, forwards and backwards, on the lanes of one evaluation.

Every evaluation leaves its rows in the *memory*, from `first` on: the scaled inputs and each hidden layer's values,
both with a last column of ones for the bias; those layers' slopes; and the non-linear path's output. Backwards it
leaves the *errors* at each layer's output. A layer's gradient is then a matrix product over many rows.
"""

import numpy as np

from hybridsde.arrays import Array
from hybridsde.solvers.compiled.fused.elementary import add_outer, combine, f, project, sigmoid, sine_and_cosine
from hybridsde.solvers.compiled.kernel import compiled, in_place

_FEWEST_FOR_BLAS = 5  # lanes


@compiled
def layers_of(weights: Array, inputs: int, width: int, depth: int, d: int) -> tuple[Array, Array, Array, Array]:
    """Views of the first layer, the middle ones, the last, and the linear path."""
    a = (inputs + 1) * width
    b = a + (depth - 1) * (width + 1) * width
    c = b + (width + 1) * d
    return (
        weights[:a].reshape(inputs + 1, width),
        weights[a:b].reshape(depth - 1, width + 1, width),
        weights[b:c].reshape(width + 1, d),
        weights[c:].reshape(inputs + 1, d),
    )


@compiled
def add_drift(
    scales: tuple, layers: tuple, memory: tuple, first: int, points: Array, work: tuple, drift: Array
) -> None:
    """From `points` (variables, lanes), onto `drift` (d, lanes). The last layer comes transposed."""
    (centre, spread, output_scale, amplitudes, fading), (entry, middle, last, linear) = scales, layers
    (scaled, hidden, slopes, curved), (sums, outputs), (d, lanes) = memory, work, drift.shape
    for lane in range(lanes):
        for i in range(len(centre)):
            scaled[first + lane, i] = (points[i, lane] - centre[i]) / spread[i]
        scaled[first + lane, -1] = 1
    combine(scaled, first, entry, sums)
    _squares_and_sines(sums, amplitudes, hidden[0], slopes[0], first)
    for depth in range(len(middle)):
        if lanes < _FEWEST_FOR_BLAS:
            combine(hidden[depth], first, middle[depth], sums)
        else:
            np.dot(hidden[depth, first : first + lanes], middle[depth], sums)
        _silu(sums, hidden[depth + 1], slopes[depth + 1], first)
    project(hidden[-1], first, last, outputs)
    for lane in range(lanes):
        fade = _fade(scaled, first + lane, fading)
        for j in range(d):
            total = curved[first + lane, j] = outputs[lane, j] * fade
            for i in range(len(linear)):
                total += scaled[first + lane, i] * linear[i, j]
            drift[j, lane] += total * output_scale[j]


@compiled
def pull_back(
    scales: tuple,
    layers: tuple,
    memory: tuple,
    errors: tuple,
    first: int,
    by_drift: Array,
    work: tuple,
    by_state: Array,
) -> None:
    """From the derivatives `by_drift` (d, lanes), onto `by_state`. The last layer comes transposed."""
    (_, spread, output_scale, _, fading), (entry, middle, last, linear) = scales, layers
    (scaled, _, slopes, curved), (at_hidden, at_last, at_linear), (sums, by_scaled) = memory, errors, work
    d, lanes = by_state.shape
    for lane in range(lanes):
        fade = _fade(scaled, first + lane, fading)
        for j in range(d):
            at_linear[first + lane, j] = by_drift[j, lane] * output_scale[j]
            at_last[first + lane, j] = at_linear[first + lane, j] * fade
    combine(at_last, first, last, sums)
    for depth in range(len(middle), -1, -1):
        _multiply(sums, slopes[depth], at_hidden[depth], first)
        if depth and lanes < _FEWEST_FOR_BLAS:
            project(at_hidden[depth], first, middle[depth - 1], sums)
        elif depth:
            np.dot(at_hidden[depth, first : first + lanes], middle[depth - 1, :-1].T, sums)
    project(at_hidden[0], first, entry, by_scaled)
    for lane in range(lanes):
        row = first + lane
        for i in range(d):
            total = by_scaled[lane, i]
            for j in range(d):
                total += (
                    at_linear[row, j] * linear[i, j] - 2 * fading * scaled[row, i] * at_last[row, j] * curved[row, j]
                )
            by_state[i, lane] += total / spread[i]


@compiled
def add_gradients(memory: tuple, errors: tuple, rows: slice, gradients: tuple) -> None:
    """Those of these `rows`. The last layer's comes transposed."""
    (scaled, hidden, _, _), (at_hidden, at_last, at_linear), (entry, middle, last, linear) = memory, errors, gradients
    add_outer(scaled[rows], at_hidden[0][rows], entry)
    for depth in range(len(middle)):
        middle[depth] += hidden[depth][rows].T @ at_hidden[depth + 1][rows]
    add_outer(at_last[rows], hidden[-1][rows], last)
    add_outer(scaled[rows], at_linear[rows], linear)


@in_place
def _fade(scaled: Array, row: int, fading: float) -> float:
    total = 0.0
    for i in range(scaled.shape[1] - 1):
        total += scaled[row, i] ** 2
    return 1 / (1 + fading * total)


@in_place
def _squares_and_sines(sums: Array, amplitudes: Array, values: Array, slopes: Array, first: int) -> None:
    """Both for every unit, since one long loop beats two short ones. A square's amplitude is zero."""
    for lane in range(len(sums)):
        row = np.uint64(first + lane)
        for j in range(sums.shape[1]):
            x, amplitude = sums[lane, j], amplitudes[j]
            sine, cosine = sine_and_cosine(x)
            values[row, j] = amplitude * sine if amplitude else x * x
            slopes[row, j] = amplitude * cosine if amplitude else x + x
        values[row, -1] = 1


@in_place
def _silu(sums: Array, values: Array, slopes: Array, first: int) -> None:
    for lane in range(len(sums)):
        row = np.uint64(first + lane)
        for j in range(sums.shape[1]):
            x = sums[lane, j]
            share = sigmoid(x)
            values[row, j] = x * share
            slopes[row, j] = share * (f(1) + x * (f(1) - share))
        values[row, -1] = 1


@in_place
def _multiply(sums: Array, slopes: Array, out: Array, first: int) -> None:
    for lane in range(len(sums)):
        row = np.uint64(first + lane)
        for j in range(sums.shape[1]):
            out[row, j] = sums[lane, j] * slopes[row, j]
