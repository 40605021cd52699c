"""A model's estimate of its states along a track: filtered, and smoothed by Rauch–Tung–Striebel."""

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.errors import FitError
from hybridsde.model.model import Model
from hybridsde.model.unknowns import Draws, Unknowns
from hybridsde.progress import progress
from hybridsde.solvers.compiled.filter import WIDE_PRIOR, Filter, Lanes, Moments
from hybridsde.solvers.compiled.filter_program import FilterProgram
from hybridsde.solvers.compiled.kernel import compiled
from hybridsde.solvers.filter_inputs import FilterInputs, filter_inputs
from hybridsde.solvers.schemes import SCHEMES

_ROWS_AT_A_TIME = 500
_NUDGE = 1e-3  # of a state's spread, which also suits a network in single precision


def _prepared(model: Model, runs: list[Run], draws: Draws) -> tuple[Lanes, FilterInputs]:
    equations = model.equations
    return Lanes.of(equations, draws), filter_inputs(runs, model.variables, equations.step, equations.held_inputs)


def final_states(model: Model, run: Run, draws: Draws) -> tuple[Array, Array]:
    """The filtered mean and covariance at the end of `run`, for each of the `draws`; NaN if that diverged.

    A model that the compiled filter cannot run is filtered once, at its own values.
    """
    if not model.is_symbolic:
        moments = filtered(model, [run])
        return np.tile(moments.mean[-1], (len(draws.values), 1)), moments.covariance[-1]
    lanes, track = _prepared(model, [run], draws)
    running = Filter(FilterProgram.of(*model.equations.forms), lanes, track)
    for first in range(0, len(run), _ROWS_AT_A_TIME):
        running.advance(first, min(first + _ROWS_AT_A_TIME, len(run)))
    mean, covariance = (np.moveaxis(part, -1, 0) for part in running.state)
    lost = ~np.isfinite(covariance.sum(axis=(1, 2)))
    return np.where(lost[:, None], np.nan, mean), np.where(lost[:, None, None], 0, covariance)


def filtered(model: Model, runs: list[Run]) -> Moments:
    equations = model.equations
    lanes, track = _prepared(model, runs, Unknowns(equations).at_estimate(1))
    moments = Moments.empty(len(track.measured), len(model.variables.states))
    if model.is_symbolic:
        Filter(FilterProgram.of(*equations.forms), lanes, track, moments).advance(0, len(track.measured))
    else:
        with np.errstate(all="ignore"):
            plain_filter(model, lanes, track, moments)
    if not np.isfinite(moments.mean).all():
        raise FitError("The model cannot follow this data: its filter diverged. Check the data's units and columns.")
    return moments


def smoothed(moments: Moments) -> tuple[Array, Array]:
    """The means (rows, d) and covariances (rows, d, d), given all rows. A restart has a zero transition."""
    units = np.sqrt(np.einsum("kii->ki", moments.predicted[1:]))[:, :, None]
    crossed = moments.transition[1:] @ moments.covariance[:-1] / units
    gains = (
        np.linalg.solve(moments.predicted[1:] / (units * units.mT) + 1e-12 * np.eye(units.shape[1]), crossed) / units
    )
    mean, covariance = moments.mean.copy(), moments.covariance.copy()
    _backwards(np.ascontiguousarray(gains.mT), moments.predicted_mean, moments.predicted, mean, covariance)
    return mean, covariance


def draw_states(mean: Array, covariance: Array, rng: np.random.Generator) -> Array:
    """One draw for each row of `mean`. The covariances may be singular, and in any units."""
    units = np.sqrt(np.maximum(np.einsum("...ii->...i", covariance), 1e-300))[..., None]
    sizes, directions = np.linalg.eigh(np.clip(covariance / units / units.mT, -1, 1))
    normal = rng.standard_normal(mean.shape) * np.sqrt(np.maximum(sizes, 0))
    return mean + (units * (directions @ normal[..., None]))[..., 0]


@compiled
def _backwards(gains: Array, predicted_mean: Array, predicted: Array, mean: Array, covariance: Array) -> None:
    d = mean.shape[1]
    for k in range(len(gains) - 1, -1, -1):
        for i in range(d):
            for a in range(d):
                mean[k, i] += gains[k, i, a] * (mean[k + 1, a] - predicted_mean[k + 1, a])
                for j in range(d):
                    for b in range(d):
                        change = covariance[k + 1, a, b] - predicted[k + 1, a, b]
                        covariance[k, i, j] += gains[k, i, a] * change * gains[k, j, b]


def plain_filter(model: Model, lanes: Lanes, track: FilterInputs, moments: Moments) -> None:
    """`solvers.filter` in NumPy for a drift that has no tape, with J by central differences and no curvature."""
    measurement, centre, spread = (part[0] for part in lanes[2:])
    d, noise = len(centre), model.equations.noise
    for k in progress(range(len(track.measured)), "Filtering"):
        seen = np.flatnonzero(~np.isnan(track.measured[k]))
        if track.substeps[k] == 0:
            mean = np.where(np.isnan(track.guesses[k]), centre, track.guesses[k])
            covariance = np.diag((np.where(np.isin(range(d), seen), WIDE_PRIOR, 1) * spread) ** 2)
        else:
            moments.transition[k] = np.eye(d)
        for substep in range(track.substeps[k]):
            change = track.change[k - 1] / track.substeps[k]
            forcing, begun = track.forcing[k - 1] + substep * change, mean
            mean, half = _plain_step(model, mean, forcing, change, _NUDGE * spread)
            amplitude = noise.profile(np.append((begun + mean) / 2, forcing + change / 2)[:, None]) * noise.amplitude
            flow, sixth = np.eye(d) + half + half @ half / 2, change[-1] * amplitude @ amplitude.T / 6
            covariance = flow @ (flow @ (covariance + sixth) @ flow.T + 4 * sixth) @ flow.T + sixth
            moments.transition[k] = flow @ flow @ moments.transition[k]
        moments.predicted_mean[k], moments.predicted[k] = mean, covariance
        for i in seen:
            gain = covariance[i] / (covariance[i, i] + measurement[i])
            mean = mean + gain * (track.measured[k, i] - mean[i])
            covariance = covariance - np.outer(gain, gain) * (covariance[i, i] + measurement[i])
            covariance = (covariance + covariance.T) / 2
        moments.mean[k], moments.covariance[k] = mean, covariance


def _plain_step(model: Model, mean: Array, forcing: Array, change: Array, nudges: Array) -> tuple[Array, Array]:
    """The next mean, and J h/2 at the midpoint."""
    d, h = len(mean), change[-1]
    offsets = np.column_stack([np.zeros(d), np.diag(nudges), -np.diag(nudges)])
    slopes = [np.zeros_like(offsets)]
    for along, _ in SCHEMES["rk4"]:
        states = (mean + along * h * slopes[-1][:, 0])[:, None] + offsets
        slopes.append(model.drift(np.vstack([states, np.tile((forcing + along * change)[:, None], 2 * d + 1)])))
    jacobian = (slopes[3][:, 1 : d + 1] - slopes[3][:, d + 1 :]) / (2 * nudges)
    return mean + h * SCHEMES["rk4"][:, 1] @ np.array(slopes[1:])[:, :, 0], jacobian * h / 2
