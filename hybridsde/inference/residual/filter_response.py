"""How a Kalman filter's innovations respond to a change of the drift, with its gains held fixed.

A change g of state i's drift over a step moves the predicted mean by about Δt (I + Φ)/2 eᵢ g. The update keeps the
share P⁺ (P⁻)⁻¹ of any such move, and the next step carries that on. This is the augmented filter of de Jong (1991).
Everything is read from the recorded moments, so it holds for any observation.
"""

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.residual.linearisation import Linearisation
from hybridsde.solvers.compiled.filter import Moments
from hybridsde.solvers.compiled.kernel import compiled

_LEAST_VARIANCE = 1e-12  # of a direction of the predicted state, with each state in its own standard deviations
_LEAST_SHARE = 1e-9  # of a direction's variance that an update removes, below which it has measured nothing


def filter_linearisation(
    moments: Moments, points: Array, dt: Array, measurements: Array, process: Array
) -> Linearisation:
    """Linearise a filter's likelihood.

    Args:
        points, dt: (variables, rows) the midpoint of the step that leads to each row, and its length; 0 at a restart.
        measurements: for each row, how many are scored.
        process: G Gᵀ, (d, d).
    """
    d, most = len(process), max(min(int(measurements.max()), moments.mean.shape[1]), 1)
    root, inverse_root = _roots(moments.predicted)
    remaining = inverse_root @ moments.covariance @ inverse_root.mT
    shares, directions = np.linalg.eigh(np.eye(root.shape[1]) - remaining)
    shares, directions = shares[:, : -most - 1 : -1], directions[:, :, : -most - 1 : -1].mT @ inverse_root
    seen = (np.arange(most) < measurements[:, None]) & (shares > _LEAST_SHARE)
    roots = np.sqrt(np.where(seen, shares, 1))
    whitening = np.ascontiguousarray(directions * (roots * seen)[..., None])
    innovations = (directions @ (moments.mean - moments.predicted_mean)[..., None])[..., 0] / roots
    kept = np.eye(root.shape[1]) - moments.predicted @ whitening.mT @ whitening
    carried = np.ascontiguousarray(moments.transition @ np.roll(kept, 1, axis=0))
    pushes = (moments.transition + np.eye(root.shape[1])) * (dt / 2)[:, None, None]

    def respond(state: int, changes: Array) -> Array:
        rows = np.empty((int(seen.sum()), changes.shape[1]))
        _respond(carried, pushes[:, :, state].copy(), whitening, seen, np.ascontiguousarray(changes), rows)
        return rows

    stepped = dt > 0
    return Linearisation(
        points,
        respond,
        residuals=np.tile(innovations[seen], (d, 1)),
        coupling=np.ones((d, d)),
        count=int(seen.sum()),
        negligible=np.zeros(d),
        start_covariance=_typical(np.roll(moments.covariance, 1, axis=0)[stepped, :d, :d]),
        step_covariance=process * np.median(dt[stepped]),
    )


def _roots(covariances: Array) -> tuple[Array, Array]:
    """Return L with L Lᵀ = P, and its inverse, for covariances that may be singular and in any units."""
    units = np.sqrt(np.einsum("kii->ki", covariances).clip(1e-300))[..., None]
    sizes, directions = np.linalg.eigh(np.clip(covariances / units / units.mT, -1, 1))
    roots = np.sqrt(np.maximum(sizes, _LEAST_VARIANCE))[:, None]
    return units * directions * roots, (directions / roots / units).mT


def _typical(covariances: Array) -> Array:
    """Average the smaller half, which leaves out the rows after restarts and gaps."""
    variances = np.einsum("kii->ki", covariances)
    sizes = (variances / np.maximum(np.median(variances, axis=0), 1e-300)).sum(axis=1)
    return covariances[sizes <= np.median(sizes)].mean(axis=0)


@compiled
def _respond(carried: Array, pushes: Array, whitening: Array, seen: Array, changes: Array, rows: Array) -> None:
    """Fill `rows` (scored measurements, columns) for `changes` (filter's rows, columns)."""
    size, columns, row = carried.shape[1], changes.shape[1], 0
    moved, before = np.zeros((size, columns)), np.zeros((size, columns))
    for k in range(len(changes)):
        moved, before = before, moved
        for i in range(size):
            for column in range(columns):
                moved[i, column] = pushes[k, i] * changes[k, column]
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
