"""The filter in NumPy, for a drift that has no tape: with J by central differences, and no curvature."""

import numpy as np

from hybridsde.arrays import Array
from hybridsde.errors import ConfigError
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.observation import Innovations
from hybridsde.progress import progress
from hybridsde.solvers.compiled.filter import WIDE_PRIOR, Moments
from hybridsde.solvers.filter_inputs import FilterInputs
from hybridsde.solvers.schemes import SCHEMES

_NUDGE = 1e-3  # of a state's spread, which also suits a network in single precision


def numpy_filter(model: StateSpaceModel, inputs: FilterInputs) -> tuple[Moments, Innovations]:
    """Filter at the model's own values. Each column must be a state with a normal error."""
    (centre, spread), (rows, columns), d = model.extent, inputs.measured.shape, len(model.variables.states)
    if list(model.observation.signals) != model.variables.symbols[:columns] or model.initial.stated:
        raise ConfigError("A drift with a network or a module cannot yet be filtered through this observation.")
    moments, found, noise = Moments.empty(rows, d), np.zeros((3, rows, columns, 1)), model.measurement_sd**2
    for k in progress(range(rows), "Filtering"):
        seen = np.flatnonzero(~np.isnan(inputs.measured[k]))
        if inputs.substeps[k] == 0:
            mean = np.where(np.isnan(inputs.guesses[k]), centre, inputs.guesses[k])
            covariance = np.diag((np.where(np.isin(range(d), seen), WIDE_PRIOR, 1) * spread) ** 2)
        else:
            moments.transition[k] = np.eye(d)
        for substep in range(inputs.substeps[k]):
            change = inputs.change[k - 1] / inputs.substeps[k]
            forcing, begun = inputs.forcing[k - 1] + substep * change, mean
            mean, half = _step(model, mean, forcing, change, _NUDGE * spread)
            middle = np.append((begun + mean) / 2, forcing + change / 2)[:, None]
            amplitude = model.noise_profile(middle) * model.amplitude
            flow, sixth = np.eye(d) + half + half @ half / 2, change[-1] * amplitude @ amplitude.T / 6
            covariance = flow @ (flow @ (covariance + sixth) @ flow.T + 4 * sixth) @ flow.T + sixth
            moments.transition[k] = flow @ flow @ moments.transition[k]
        moments.predicted_mean[k], moments.predicted[k], found[1, k] = mean, covariance, 1
        for i in seen:
            error, variance = inputs.measured[k, i] - mean[i], covariance[i, i] + noise[i]
            found[:, k, i, 0], gain = (error, variance, covariance[i, i]), covariance[i] / variance
            mean, covariance = mean + gain * error, covariance - np.outer(gain, gain) * variance
            covariance = (covariance + covariance.T) / 2
        moments.mean[k], moments.covariance[k] = mean, covariance
    return moments, Innovations(*found)


def _step(model: StateSpaceModel, mean: Array, forcing: Array, change: Array, nudges: Array) -> tuple[Array, Array]:
    """The next mean, and J h/2 at the midpoint."""
    d, h = len(mean), change[-1]
    offsets = np.column_stack([np.zeros(d), np.diag(nudges), -np.diag(nudges)])
    slopes = [np.zeros_like(offsets)]
    for along, _ in SCHEMES["rk4"]:
        states = (mean + along * h * slopes[-1][:, 0])[:, None] + offsets
        slopes.append(model.drift_at(np.vstack([states, np.tile((forcing + along * change)[:, None], 2 * d + 1)])))
    jacobian = (slopes[3][:, 1 : d + 1] - slopes[3][:, d + 1 :]) / (2 * nudges)
    return mean + h * SCHEMES["rk4"][:, 1] @ np.array(slopes[1:])[:, :, 0], jacobian * h / 2
