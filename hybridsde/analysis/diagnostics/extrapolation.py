"""The check that a network knows the drift where forecasts lead.

A network can fit every step of a short record, and so pass all other checks, and yet be worse than no drift at all a
little further on. Its own posterior shows that.
"""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from hybridsde.analysis.finding import Finding
from hybridsde.analysis.paths import grid_for
from hybridsde.analysis.states import last_states
from hybridsde.analysis.uncertainty import drift_sd
from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.data.sampling import one_in
from hybridsde.model.model import StateSpaceModel
from hybridsde.solvers.ensemble import Ensemble

_PATHS, _POINTS = 24, 1000
_FEWEST_ROWS = 500  # of a continuation; shorter data is gone through several times
_BAND = 1.645  # standard deviations on each side of a 90% band
_SHARE = 0.1


def uncertain_drift(model: StateSpaceModel, runs: list[Run], points: Array, seed: int) -> Iterator[Finding]:
    """Compare the drift's band along continuations of `runs` with its RMS at the data's `points` (variables, n)."""
    if not model.drift.feature_residual:
        return
    states = [layer.state for layer in model.drift.feature_residual.layers]
    sizes = np.sqrt(np.nanmean(model.drift_at(points) ** 2, axis=1, keepdims=True))
    rng, laps = np.random.default_rng(seed), math.ceil(_FEWEST_ROWS / sum(map(len, runs)))
    reached = np.vstack([lap for run in runs for lap in islice(_laps(model, run, rng), laps)])
    is_known = _BAND * drift_sd(model, one_in(len(reached) // _POINTS + 1, reached).T) <= sizes
    share, state = max(zip(1 - is_known[states].mean(axis=1), states, strict=True))
    if share > _SHARE:
        yield Finding(
            "uncertain_drift",
            f"In {share:.0%} of the states that forecasts reach, the 90% band of the drift of "
            f"{model.variables.states[state]!r} is wider than that drift's usual size. Trust the forecasts' bands "
            "there, and not their mean. Record longer or from other starts, or give more of the physics.",
            serious=False,
        )


def _laps(model: StateSpaceModel, run: Run, rng: np.random.Generator) -> Iterator[Array]:
    """Follow paths from the end of `run`, under its times and inputs over again. Yield each lap's points as rows."""
    grid = grid_for(model, run.t, run.filled_inputs(), as_fitted=True)._replace(bends=run.bends)
    forcing = np.tile(np.column_stack([grid.inputs, grid.t]), (_PATHS, 1))
    members = last_states(model, run, model.draw(_PATHS, rng), rng)
    while True:
        paths = Ensemble(model, uncertain=True).paths(members, grid, rng)
        yield np.hstack([paths.reshape(len(forcing), -1), forcing])
        members = members._replace(starts=paths[:, -1])
