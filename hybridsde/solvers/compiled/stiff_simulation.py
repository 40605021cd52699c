"""Sample paths of a stiff model, by local linearisation.

In each substep the filter's prediction gives the mean and the covariance of the next state, from which it is drawn.
That is exact for a linear equation, however long the step is beside its fastest time scale.
"""

import numpy as np

from hybridsde.arrays import Array
from hybridsde.model.model import StateSpaceModel
from hybridsde.progress import progress
from hybridsde.solvers.compiled.draws import draw_in_turn
from hybridsde.solvers.compiled.dynamics import Dynamics, dynamics_of
from hybridsde.solvers.compiled.features import feature_layers
from hybridsde.solvers.compiled.filter_program import FilterProgram
from hybridsde.solvers.compiled.jumps import draw_jumps
from hybridsde.solvers.compiled.kernel import compiled
from hybridsde.solvers.compiled.simulation import Members, TimeGrid, bounds_along, forcing_along, spans
from hybridsde.solvers.compiled.stiff import predict_stiff

_COST = 50  # of a step, against an explicit one
_CREDIT = 20_000  # halvings in a substep


def simulate_stiff(model: StateSpaceModel, members: Members, grid: TimeGrid, rng: np.random.Generator) -> Array:
    """Simulate the states (paths, times, d) in implicit steps. A path that overflows is NaN from there on."""
    program = FilterProgram.of(model, observed=False)
    residual = feature_layers(model.drift, len(members.values), members.weights)
    dynamics = dynamics_of(model, program, members.values, True, residual)
    forcing, changes = forcing_along(model, grid)
    (change, a, b), dt = changes.swapaxes(0, 1), np.diff(grid.t)[:, None]
    rates = np.stack([(change + a) / dt, (b - a) / dt**2, -b / dt**3], axis=1)
    paths = np.empty((len(grid.t), *members.starts.T.shape))
    paths[0] = members.starts.T
    jumps = (model.jumps.places, model.jumps.table(model.values_of(model.jumps, members.values)))
    jumping, bounds = jumps if model.jumps.states else None, bounds_along(model, members, grid)
    if not model.noise.is_constant:
        dynamics.least.fill(0)  # only a likelihood needs the floor
    for first, last in progress(spans(grid.substeps, _COST * len(members.starts)), "Simulating"):
        _advance(dynamics, jumping, bounds, forcing, rates, grid.substeps, first, last, rng, paths)
    is_finite = np.logical_and.accumulate(np.isfinite(paths).all(axis=1, keepdims=True))
    return np.moveaxis(np.where(is_finite, paths, np.nan), -1, 0)


@compiled
def _advance(
    dynamics: Dynamics,
    jumps: tuple[Array, Array] | None,
    bounds: Array,
    forcing: Array,
    rates: Array,
    substeps: Array,
    first: int,
    last: int,
    rng: np.random.Generator,
    paths: Array,
) -> None:
    d, lanes = paths.shape[1:]
    covariance, unkept = np.zeros((d, d, lanes)), np.zeros((0, 0))
    states, roots, normals = np.arange(d), np.full(d, 0.5), np.zeros((d, lanes))
    for k in range(first, last):
        h = (forcing[k + 1, -1] - forcing[k, -1]) / substeps[k]
        for i in range(d):
            for lane in range(lanes):
                paths[k + 1, i, lane] = paths[k, i, lane]
        for substep in range(substeps[k]):
            if jumps is not None:  # half of them at each end of the substep
                draw_jumps(jumps[0], jumps[1], h / 2, rng, paths[k + 1])
            covariance.fill(0)
            begin, length, credit = np.full(lanes, substep * h), np.full(lanes, h), np.full(1, _CREDIT)
            predict_stiff(dynamics, forcing[k], rates[k], begin, length, 1, paths[k + 1], covariance, unkept, credit)
            for lane in range(0 if dynamics.is_certain else lanes):
                for i in range(d):
                    normals[i, lane] = rng.standard_normal()
            if jumps is not None:
                draw_jumps(jumps[0], jumps[1], h / 2, rng, paths[k + 1])
            draw_in_turn(states, bounds, roots, normals, paths[k + 1], covariance)
