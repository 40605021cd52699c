"""Among fits that are about equally good, prefer one whose free run stays bounded."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from hybridsde.data.run import Run
from hybridsde.errors import FitError
from hybridsde.inference.problem import Estimate, Problem
from hybridsde.model.model import StateSpaceModel
from hybridsde.solvers.compiled.simulation import Members, TimeGrid, simulate
from hybridsde.solvers.schemes import substep_counts

_ROWS = 3000
_STARTS = 16
_REACH = 5  # ranges of the data, beyond which a free run has left it for good
_TOLERANCE = 1.1  # the factor on the residuals' sd within which two fits are about equally good
_TRIES = 4


def stays_bounded(model: StateSpaceModel, runs: list[Run], drawn: bool = False) -> bool:
    """Whether free runs stay near the data, from states all over it, under its inputs forward and in reverse.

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
        paths = simulate(quiet, members, grid, rng)
        if not np.all(np.abs(paths - states.mean(axis=0)) <= reach):
            return False
    return True


def prefer_bounded(
    estimate: Estimate, problem: Problem, runs: list[Run], fit: Callable[[Problem], Estimate]
) -> Estimate:
    """Return `estimate`; or, if its free run diverges, a fit with fewer candidates that is nearly as good and does not.

    The selected terms of the highest degree are withdrawn in turn, and last all that are not linear.
    """
    library, found = problem.library, estimate
    allowed, margin = library.allowed.copy(), 2 * np.log(_TOLERANCE) * estimate.count * len(estimate.model.measured)
    for attempt in range(_TRIES + 1):
        if stays_bounded(found.model, runs):
            note = "; a fit that was hardly better diverges when it runs free" * (found is not estimate)
            return replace(found, reason=found.reason + note)
        degrees = np.where(found.selection.support & ~library.kept, library.degrees, 0)
        if attempt == _TRIES or degrees.max(initial=0) < 2:
            break
        allowed &= ~(degrees == degrees.max()) & ((library.degrees < 2) | library.kept | (attempt < _TRIES - 1))
        with suppress(FitError):
            found = fit(replace(problem, library=replace(library, allowed=allowed.copy())))
        if found.criterion > estimate.criterion + margin:
            break
    return estimate
