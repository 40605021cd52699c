"""Jumps under the filter: where they may be, and the values that they start from."""

from itertools import product

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.filtering.uncertainty import standard_errors
from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.inference.likelihoods.maximum import Optimum
from hybridsde.inference.scoring import FisherScoring
from hybridsde.model.jumps import Jumps
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.noise import ConstantNoise

NUMBERS = 3  # of the jumps in a state: their rate, their mean and their sd
_MOST_A_STEP = 0.7
_EVIDENT = 8  # standard errors of a rate
_CHANCES = (0.002, 0.02, 0.15)  # of a jump in a step
_SHARES = (0.15, 0.6, 0.95)  # of the variance of the steps
_LEANINGS = (-0.9, 0.05, 0.9)  # a jump's mean, in its RMS


def still_smooth(model: StateSpaceModel) -> list[str]:
    """Name the measured states that have no jumps."""
    return [name for name in _candidates(model) if name not in model.jumps.states]


def start_with(
    scoring: FisherScoring, likelihood: FilterLikelihood, model: StateSpaceModel, name: str
) -> StateSpaceModel:
    """Add jumps in one state to a model with a constant G, at the likeliest of several first guesses."""
    model = in_states(likelihood, model, [*model.jumps.states, name])
    return scoring.best_of(model, _starts(model, name, likelihood.dt))[0]


def in_doubt(best: Optimum) -> list[str]:
    """Name the states whose rate of jumps is not evidently above zero."""
    jumps = best.model.jumps
    is_evident = best.model.values_of(jumps) > _EVIDENT * standard_errors(best)[best.model.index(jumps)]
    return [name for name, evident in zip(jumps.states, is_evident[::NUMBERS], strict=True) if not evident]


def _candidates(model: StateSpaceModel) -> list[str]:
    return [model.variables.states[state] for state in dict.fromkeys(model.observation.shown.values())]


def in_states(likelihood: FilterLikelihood, model: StateSpaceModel, names: list[str]) -> StateSpaceModel:
    """Return `model` with jumps in these states. Those that it had keep their values."""
    states = {name: model.variables.states.index(name) for name in names}
    jacobians = model.drift.jacobian(likelihood.typical_points(model), model.drift_values)
    slopes = [float(np.nan_to_num(jacobians[:, i, i], posinf=0, neginf=0).mean()) for i in states.values()]
    absent = [name for name in _candidates(model) if name not in names]
    return model.with_parts(jumps=Jumps(states, slopes, _MOST_A_STEP / likelihood.dt, absent))


def _starts(model: StateSpaceModel, name: str, dt: float) -> Array:
    """Make rows of starting values that give the newest jumps a share of their state's variance, and G the rest."""
    state, noise, rows = model.jumps.states[name], model.noise, []
    assert isinstance(noise, ConstantNoise)
    is_own = np.arange(len(model.amplitude)) == state
    # Under memory the state has no G, and its steps are then smaller than its spread by an unknown factor.
    variance = np.sum(model.amplitude[state] ** 2) * dt or model.extent[1, state] ** 2 / 100
    for chance, share, leaning in product(_CHANCES, _SHARES, _LEANINGS):
        size = np.sqrt(share * variance / chance)
        amplitude = model.amplitude * np.where(is_own, np.sqrt(1 - share), 1)[:, None]
        row = model.with_values(noise, noise.values_for(amplitude)).values
        row[model.index(model.jumps)[-NUMBERS:]] = chance / dt, leaning * size, np.sqrt(1 - leaning**2) * size
        rows.append(row)
    return np.array(rows)
