"""The built-in residual for the compiled filter and simulation. Loops run over a layer's features, and vectorise."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.model.drift import Drift
from hybridsde.model.residual import FeatureResidual, Layer
from hybridsde.solvers.compiled.kernel import Count, dot, inner, summing

_FLAT = 2.0**-24  # sin(εθ) / ε is θ to rounding error, so the linear path needs no branch
_PI_LOW = 1.2246467991473532e-16  # π less its double


class FeatureLayers(NamedTuple):
    """The layers of a drift's residual, laid end to end. A drift without one has no layers.

    Attributes:
        layers: for each, its state, its first feature and the one after its last.
        used, centres: (layers, variables): which variables a layer reads, and their centres.
        frequencies: (variables, features).
        weights: (lanes, features), times the amplitudes.
        expected: likewise, once `blur` has averaged the features over the state's uncertainty.
        work: room for two numbers a feature.
    """

    states: int
    layers: Array
    used: Array
    centres: Array
    frequencies: Array
    phases: Array
    weights: Array
    expected: Array
    work: Array


def feature_layers(drift: Drift, lanes: int, weights: Array | None = None) -> FeatureLayers:
    """Lay out the residual of `drift`, with `weights` (lanes, features) or else with their mean in every lane."""
    layers = [layer for part in drift.residuals if isinstance(part, FeatureResidual) for layer in part.layers]
    if layers:
        return _laid_out(layers, len(drift.expressions), len(drift.variables.names), lanes, weights)
    return _absent(len(drift.expressions), len(drift.variables.names), lanes)


@lru_cache(maxsize=64)
def _absent(states: int, count: int, lanes: int) -> FeatureLayers:
    return _laid_out([], states, count, lanes, None)


def _laid_out(layers: list[Layer], states: int, count: int, lanes: int, weights: Array | None) -> FeatureLayers:
    edges = np.cumsum([0, *(len(layer.mean) for layer in layers)])

    def joined(name: str, *shape: int) -> Array:
        return np.concatenate([np.empty((0, *shape)), *(getattr(layer.features, name) for layer in layers)])

    flattening = np.where(joined("linear") > 0, _FLAT, 1)
    means = np.concatenate([np.empty(0), *(layer.mean for layer in layers)])
    scaled = (np.tile(means, (lanes, 1)) if weights is None else weights) * (joined("amplitudes") / flattening)
    return FeatureLayers(
        states,
        np.column_stack([[layer.state for layer in layers], edges[:-1], edges[1:]]).astype(np.int64),
        np.array([layer.features.frequencies.any(axis=0) for layer in layers], dtype=bool).reshape(-1, count),
        np.array([layer.features.centre for layer in layers], dtype=float).reshape(-1, count),
        np.array(joined("frequencies", count).T * flattening, order="C"),
        joined("phases") * flattening,
        *(scaled, scaled.copy(), np.zeros((2, edges[-1]))),
    )


@inner
def blur(residual: FeatureLayers, covariance: Array, process: Array, h: Array, lanes: tuple[int, int]) -> None:
    """Set `expected` for states of the covariance P + Q h / 2. A sinusoid's mean shrinks by exp(−ωᵀ P ω / 2)."""
    d, layers, used, _, frequencies, _, weights, expected, work = residual
    for layer in range(len(layers)):
        own = slice(layers[layer, 1], layers[layer, 2])
        variances = work[0, own]
        for lane in range(*lanes):
            variances.fill(0)
            for a in range(d):
                for b in range(a + 1 if used[layer, a] else 0):
                    entry = (2 - (a == b)) * (covariance[a, b, lane] + h[lane] / 2 * process[a, b, lane])
                    first, second = frequencies[a, own], frequencies[b, own]
                    for j in range(len(variances) if used[layer, b] else 0):
                        variances[j] += entry * first[j] * second[j]
            given, found = weights[lane, own], expected[lane, own]
            for j in range(len(variances)):
                x = variances[j] / 32  # exp(−16 x), by a few terms and four squarings
                factor = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24))))
                factor *= factor
                factor *= factor
                factor *= factor
                found[j] = given[j] / (factor * factor)


@inner
def add_residual(
    residual: FeatureLayers,
    points: Array,
    first_forcing: Count,
    rates: Array,
    half: Array,
    h: Array,
    lanes: tuple[int, int],
) -> None:
    """Add the residual to `rates` (states, lanes), and its Jacobian times h / 2 to `half`, unless that is empty.

    `lanes` is the first to do and the one after the last. `points` (·, lanes) begins with the states, and
    holds the inputs and time from row `first_forcing` on.
    """
    d, layers, used, centres, frequencies, phases, _, expected, work = residual
    for layer in range(len(layers)):
        state, own = layers[layer, 0], slice(layers[layer, 1], layers[layer, 2])
        sines, cosines, shifts = work[0, own], work[1, own], phases[own]
        for lane in range(*lanes):
            for j in range(len(sines)):
                sines[j] = shifts[j]
            for v in range(len(frequencies)):
                if used[layer, v]:
                    x = points[v if v < d else v - d + first_forcing, lane] - centres[layer, v]
                    row = frequencies[v, own]
                    for j in range(len(sines)):
                        sines[j] += x * row[j]
            _sines_and_cosines(sines, cosines, expected[lane, own])
            rates[state, lane] += _sum(sines)
            for v in range(d if len(half) else 0):
                if used[layer, v]:
                    half[state, v, lane] += h[lane] / 2 * dot(cosines, frequencies[v, own])


@inner
def _sines_and_cosines(angles: Array, cosines: Array, weights: Array) -> None:
    """Replace the angles by their weighted sines. Taylor's series about a multiple of π vectorise, unlike libm."""
    for j in range(len(angles)):
        turns = np.rint(angles[j] * (1 / np.pi))
        r = angles[j] - turns * np.pi - turns * _PI_LOW
        weight, s = weights[j] * (1 - 2 * turns + 4 * np.floor(turns / 2)), r * r
        odd = 1 / 362880 + s * (
            -1 / 39916800 + s * (1 / 6227020800 + s * (-1 / 1307674368000 + s * (1 / 355687428096000)))
        )
        even = 1 / 40320 + s * (-1 / 3628800 + s * (1 / 479001600 + s * (-1 / 87178291200 + s * (1 / 20922789888000))))
        angles[j] = weight * r * (1 + s * (-1 / 6 + s * (1 / 120 + s * (-1 / 5040 + s * odd))))
        cosines[j] = weight * (1 + s * (-1 / 2 + s * (1 / 24 + s * (-1 / 720 + s * even))))


@summing
def _sum(values: Array) -> float:
    total = 0.0
    for j in range(len(values)):
        total += values[j]
    return total
