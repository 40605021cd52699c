"""Whether the free run of a model with inputs stays bounded."""

import numpy as np

from hybridsde.data.run import Run
from hybridsde.model.model import StateSpaceModel
from hybridsde.solvers.compiled.simulation import Members, TimeGrid
from hybridsde.solvers.ensemble import Ensemble
from hybridsde.solvers.schemes import substep_counts

_ROWS = 3000
_STARTS = 16
_REACH = 5  # ranges of the data, beyond which a free run has left it for good


def stays_bounded(model: StateSpaceModel, runs: list[Run], drawn: bool = False) -> bool:
    """Tell whether free runs stay near the data, from states all over it, under its inputs forward and in reverse.

    A fit is bound to be tame along the one path that it saw, so these pair its states with other inputs. If
    `drawn`, each takes its own draw of the values, as a forecast's paths do.
    """
    run, rng = max(runs, key=len)[:_ROWS], np.random.default_rng(0)
    states = model.observation.rough_states(run, 1)
    states = np.where(np.isnan(states), model.extent[0], states)
    starts = states[np.linspace(0, len(run) - 1, _STARTS).astype(int)]
    reach = _REACH * np.maximum(np.ptp(states, axis=0), 4 * model.extent[1])
    quiet, inputs = model.with_constant_noise(np.zeros_like(model.amplitude)), run.filled_inputs()
    for signals in (inputs, inputs[::-1]):
        grid = TimeGrid(run.t, signals, substep_counts(np.diff(run.t), model.step))
        members = Members(starts, quiet.draw(_STARTS, rng)) if drawn else Members.at_means(quiet, starts)
        paths = Ensemble(quiet).paths(members, grid, rng)
        if not np.all(np.abs(paths - states.mean(axis=0)) <= reach):
            return False
    return True
