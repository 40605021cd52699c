"""How a Kalman filter's innovations respond to a change of the drift, with its gains held fixed.

A change g of state i's drift over a step moves the predicted mean by about Δt (I + Φ)/2 eᵢ g. The update keeps the
share I − K H of any such move, and the next step carries that on. This is the augmented Kalman filter.
"""

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.residual.linearisation import Linearisation
from hybridsde.model.model import StateSpaceModel
from hybridsde.solvers.compiled.filter_program import FilterProgram
from hybridsde.solvers.compiled.kernel import compiled
from hybridsde.solvers.smoother import FilterPass


def filter_linearisation(model: StateSpaceModel, found: FilterPass) -> Linearisation:
    """Linearise the likelihood of one pass of the filter."""
    (inputs, moments, innovations), d = found, len(model.variables.states)
    errors, variances = inputs.as_linear(model.observation, innovations, model.values_of(model.observation)[None])
    seen, identity = inputs.scored, np.eye(moments.mean.shape[1])
    variances = np.where(seen, variances[..., 0], 1)
    slopes = _signal_slopes(model, found) * np.where(seen, model.observation.unscaling(inputs.measured), 0)[..., None]
    whitening, kept = _updates(slopes, moments.predicted, variances)
    dt = np.where(inputs.substeps > 0, np.roll(inputs.change[:, -1], 1), 0)
    carried = np.ascontiguousarray(moments.transition @ np.roll(kept, 1, axis=0))
    input_matrices = (moments.transition + identity) * (dt / 2)[:, None, None]

    def respond(state: int, changes: Array) -> Array:
        rows = np.empty((int(seen.sum()), changes.shape[1]))
        _respond(carried, input_matrices[:, :, state].copy(), whitening, seen, np.ascontiguousarray(changes), rows)
        return rows

    return Linearisation(
        _midpoints(model, found, dt),
        respond,
        residuals=np.tile(errors[..., 0][seen] / np.sqrt(variances[seen]), (d, 1)),
        coupling=np.ones((d, d)),
        count=int(seen.sum()),
        negligible=np.zeros(d),
        start_covariance=_typical(np.roll(moments.covariance, 1, axis=0)[dt > 0, :d, :d]),
        step_covariance=model.amplitude @ model.amplitude.T * np.median(dt[dt > 0]),
    )


def _signal_slopes(model: StateSpaceModel, found: FilterPass) -> Array:
    """Return H (rows, columns, states), at the predicted means."""
    (rows, size), columns = found.moments.mean.shape, found.inputs.scored.shape[1]
    points = np.hstack([found.moments.predicted_mean, found.inputs.forcing]).T
    slopes = FilterProgram.of(model).sensing(points, model.values)[columns:]
    return np.nan_to_num(slopes.T.reshape(rows, columns, size), posinf=0, neginf=0)


def _updates(slopes: Array, covariance: Array, variances: Array) -> tuple[Array, Array]:
    """Follow a move of the predicted mean through each row's scalar updates, whose innovations have `variances`.

    Returns the matrices that give the move of each standardised prediction, and of the filtered mean.
    """
    kept, whitening = np.tile(np.eye(covariance.shape[1]), (len(covariance), 1, 1)), np.empty_like(slopes)
    for column in range(slopes.shape[1]):
        row, sd = slopes[:, column : column + 1], np.sqrt(variances[:, column])[:, None, None]
        gain, whitening[:, column : column + 1] = covariance @ row.mT / sd, row @ kept / sd
        kept, covariance = kept - gain @ whitening[:, column : column + 1], covariance - gain @ gain.mT
    return whitening, kept


def _midpoints(model: StateSpaceModel, found: FilterPass, dt: Array) -> Array:
    """Return the expected midpoint (variables, rows) of the step that leads to each row; any other at a restart."""
    (inputs, moments, _), own = found, slice(len(model.variables.states))
    forcing, change = (np.roll(rows, 1, axis=0) for rows in (inputs.forcing, inputs.change))
    starts = np.hstack([np.roll(moments.mean[:, own], 1, axis=0), forcing]).T
    ends = np.hstack([moments.predicted_mean[:, own], forcing + change]).T
    middles = (starts + ends) / 2
    with np.errstate(all="ignore"):  # a path bends away from its chord
        sagittas = (model.drift_at(starts) - model.drift_at(ends)) * dt / 8
    middles[own] += np.nan_to_num(sagittas, posinf=0, neginf=0)
    return np.where(dt > 0, middles, middles[:, [np.argmax(dt > 0)]])


def _typical(covariances: Array) -> Array:
    """Average the smaller half, which leaves out the rows after restarts and gaps."""
    variances = np.einsum("kii->ki", covariances)
    sizes = (variances / np.maximum(np.median(variances, axis=0), 1e-300)).sum(axis=1)
    return covariances[sizes <= np.median(sizes)].mean(axis=0)


@compiled
def _respond(carried: Array, input_matrices: Array, whitening: Array, seen: Array, changes: Array, rows: Array) -> None:
    """Fill `rows` (scored measurements, columns) for `changes` (filter's rows, columns)."""
    size, columns, row = carried.shape[1], changes.shape[1], 0
    moved, before = np.zeros((size, columns)), np.zeros((size, columns))
    for k in range(len(changes)):
        moved, before = before, moved
        for i in range(size):
            for column in range(columns):
                moved[i, column] = input_matrices[k, i] * changes[k, column]
            for j in range(size):
                factor = carried[k, i, j]
                for column in range(columns):
                    moved[i, column] += factor * before[j, column]
        for i in range(seen.shape[1]):
            if seen[k, i]:
                rows[row] = 0
                for j in range(size):
                    factor = whitening[k, i, j]
                    for column in range(columns):
                        rows[row, column] += factor * moved[j, column]
                row += 1
