"""Draws of the next state from its mean and covariance, which keep to the states' bounds; and draws of particles."""

import math

import numpy as np

from hybridsde.arrays import Array
from hybridsde.model.bounds import REFLECTED, VANISHING
from hybridsde.solvers.compiled.kernel import in_place, inlined

_SWITCH = 1.5


@inlined
def nonnegative_draw(mean: float, variance: float, normal: float) -> float:
    """Turn a standard `normal` into a draw that has this mean and variance, and is not negative.

    Near zero it is a squared normal, and nearer still an exponential with an atom at zero: the quadratic-exponential
    scheme of Andersen (2008). Cutting off a normal draw would create mass, and make extinction too rare.
    """
    if not variance > 1e-12 * mean * mean:
        return np.maximum(mean + np.sqrt(variance) * normal, 0.0)
    if mean <= 0:
        return 0.0
    ratio = variance / (mean * mean)
    if ratio <= _SWITCH:
        square = 2 / ratio - 1 + np.sqrt(2 / ratio * (2 / ratio - 1))
        return mean / (1 + square) * (np.sqrt(square) + normal) ** 2
    alive, tail = 2 / (ratio + 1), math.erfc(normal / np.sqrt(2)) / 2
    return mean / alive * np.log(alive / tail) if tail < alive else 0.0


@in_place
def draw_in_turn(states: Array, bounds: Array, powers: Array, normals: Array, mean: Array, covariance: Array) -> None:
    """Draw some `states` one after the other, and condition the rest of the Gaussian on each.

    `mean` (d, lanes) and `covariance` (d, d, lanes) are changed in place. Lanes take the columns of `normals`
    (states, ·) in turn, and start over at their end.

    Noise that grows as one of the `powers` of its state skews a step, as in Milstein's scheme. `nonnegative_draw` has
    the skew of a square root, and gets more if zero is taken to be nearer.
    """
    d, lanes = mean.shape
    for place in range(len(states)):
        i, column = states[place], 0
        for lane in range(lanes):
            variance, normal = np.maximum(covariance[i, i, lane], 0.0), normals[place, column]
            column = column + 1 if column + 1 < normals.shape[1] else 0
            if bounds[i] == VANISHING:
                room = mean[i, lane] / (2 * powers[i])
                room = room if 4 * variance < room * room and room > 0 else mean[i, lane]
                drawn = mean[i, lane] - room + nonnegative_draw(room, variance, normal)
            else:
                drawn = mean[i, lane] + np.sqrt(variance) * normal
                drawn = abs(drawn) if bounds[i] == REFLECTED else drawn
            for j in range(d):
                if j != i and variance > 0:
                    gain = covariance[j, i, lane] / variance
                    mean[j, lane] += gain * (drawn - mean[i, lane])
                    whole = covariance[j, j, lane]
                    for k in range(d):
                        covariance[j, k, lane] -= gain * covariance[i, k, lane]
                    if covariance[j, j, lane] < 1e-12 * whole:  # what is left is rounding error
                        covariance[j, j, lane] = 0
            mean[i, lane] = drawn
            for j in range(d):
                covariance[i, j, lane] = covariance[j, i, lane] = 0


@in_place
def resample(weights: Array, order: Array, offsets: Array, parents: Array) -> None:
    """Resample each row of `weights` (groups, n) systematically, along its `order`. A row's weights have the mean 1.

    `offsets` (groups,) are uniform draws, and `parents` gets the chosen places in the flattened weights.
    """
    groups, count = weights.shape
    for group in range(groups):
        place, reached = 0, weights[group, order[group, 0]]
        for child in range(count):
            while reached <= child + offsets[group] and place < count - 1:
                place += 1
                reached += weights[group, order[group, place]]
            parents[group * count + child] = group * count + order[group, place]
