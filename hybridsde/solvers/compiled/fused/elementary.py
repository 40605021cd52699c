"""Single-precision building blocks that vectorise, which calls into the maths library would not."""

import numpy as np
from numba import njit

from hybridsde.arrays import Array
from hybridsde.solvers.compiled.kernel import in_place, summing

_inlined = njit(inline="always", error_model="numpy", fastmath={"contract"})


f = np.float32
_PI_HIGH, _PI_LOW = f(3.140625), f(np.pi - 3.140625)


@_inlined
def sine_and_cosine(x: f) -> tuple[f, f]:
    """By Taylor's series, within a quarter turn of a multiple of π."""
    turns = np.rint(x * f(1 / np.pi))
    r = x - turns * _PI_HIGH - turns * _PI_LOW
    sign, s = f(1) - f(2) * turns + f(4) * np.floor(turns * f(0.5)), r * r
    odd = f(1) + s * (f(-1 / 6) + s * (f(1 / 120) + s * (f(-1 / 5040) + s * (f(1 / 362880) - s * f(1 / 39916800)))))
    even = f(1) + s * (f(-1 / 2) + s * (f(1 / 24) + s * (f(-1 / 720) + s * (f(1 / 40320) - s * f(1 / 3628800)))))
    return sign * r * odd, sign * even


@_inlined
def sigmoid(x: f) -> f:
    """From exp(−x/32) − 1 by Taylor's series, and five doublings of its argument."""
    y = np.minimum(np.maximum(x, f(-20)), f(20)) * f(-1 / 32)
    e = y * (f(1) + y * (f(1 / 2) + y * (f(1 / 6) + y * (f(1 / 24) + y * (f(1 / 120) + y * f(1 / 720))))))
    e *= f(2) + e
    e *= f(2) + e
    e *= f(2) + e
    e *= f(2) + e
    return f(1) / (f(2) + e * (f(2) + e))


@in_place
def combine(x: Array, first: int, matrix: Array, out: Array) -> None:
    """out = x[first:] @ matrix, as far as `out` reaches: quick where `out` is wide."""
    for lane in range(out.shape[0]):
        row = np.uint64(first + lane)
        for j in range(out.shape[1]):
            out[lane, j] = x[row, 0] * matrix[0, j]
        for k in range(1, len(matrix)):
            factor = x[row, k]
            for j in range(out.shape[1]):
                out[lane, j] += factor * matrix[k, j]


@summing
def project(x: Array, first: int, matrix: Array, out: Array) -> None:
    """out = x[first:] @ matrix.T, as far as `out` reaches: quick where `x` is wide."""
    for lane in range(out.shape[0]):
        row = np.uint64(first + lane)
        for j in range(out.shape[1]):
            total = f(0)
            for k in range(x.shape[1]):
                total += x[row, k] * matrix[j, k]
            out[lane, j] = total


@in_place
def add_outer(x: Array, y: Array, out: Array) -> None:
    """out += x.T @ y: quick where `x` is narrow."""
    for row in range(len(x)):
        for k in range(x.shape[1]):
            factor = x[row, k]
            for j in range(y.shape[1]):
                out[k, j] += factor * y[row, j]
