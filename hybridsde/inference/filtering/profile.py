"""Profile-likelihood intervals for any expression in a model's values."""

from dataclasses import replace
from functools import cache

import numpy as np
from scipy import optimize, special

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.inference.likelihoods.maximum import objective_of
from hybridsde.inference.likelihoods.varying import filter_likelihood
from hybridsde.inference.optimiser import NoiseScales, Quadratic
from hybridsde.inference.particle_fit import penalised_by_particles
from hybridsde.model.model import StateSpaceModel
from hybridsde.symbolic.tape import Tape

_STIFFNESS = 3  # of the pull, in the expression's standard errors; 1 under particles, whose fits suffer from a ridge
_TOLERANCE, _BY_PARTICLES = 2e-3, 0.4  # in −2 ln L, and in standard errors
_REACHES = 1.08 * 3.0 ** np.arange(9)  # times the shift that would give the usual half-width


def profile_interval(
    model: StateSpaceModel, runs: list[Run], tape: Tape, stderr: float, level: float
) -> tuple[float, float, float]:
    """Return an expression's best value, and the two at which −2 ln L has risen as far as `level` allows.

    `tape` gives the expression and its slopes from the model's values. A penalty pulls the expression towards a target
    while all values are fitted again, so each optimum is a point on the profile, whether or not it reaches the target.
    The allowed rise is n ln(1 + t²/(n − p)), which is exact in a linear regression, and χ² for many measurements.
    """
    likelihood, pull = filter_likelihood(model, runs), (1 if model.particles else _STIFFNESS) / stderr
    objective, by_step = objective_of(likelihood, model, NoiseScales.of(model)), model.space.is_sd
    best = model.values if model.particles else objective.minimise(model.values, tolerance=_TOLERANCE / 10).values
    value, freedom = tape(best[:, None])[0, 0], max(likelihood.measurements - int(np.sum(~by_step)), 1)
    allowed = np.sqrt(likelihood.measurements * np.log1p(special.stdtrit(freedom, (1 + level) / 2) ** 2 / freedom))
    visited, precision = {0.0: best}, stderr * (_BY_PARTICLES if model.particles else _TOLERANCE)

    @cache
    def pulled(shift: float) -> tuple[float, float]:
        """Return the expression at the optimum under a pull by `shift`, and how far it is past the end."""

        def quadratic(values: Array) -> Quadratic:
            found, (here, *slopes) = objective.quadratic_of(values), pull * tape(values[:, None])[:, 0]
            row, miss = slopes / np.where(by_step, 2 * values + 1e-300, 1), pull * (value + shift) - here
            return Quadratic(found.deviance + miss**2, np.vstack([found.design, row]), np.append(found.target, miss))

        def penalty(rows: Array) -> Array:
            return (pull * (tape(rows.T)[0] - value - shift)) ** 2

        nearest = visited[min(visited, key=lambda other: abs(other - shift))]
        if model.particles:
            visited[shift], rise = penalised_by_particles(model, runs, penalty, nearest) if shift else (best, 0)
        else:
            both = replace(objective, deviance_of=lambda rows: objective.deviance_of(rows) + penalty(rows))
            visited[shift] = replace(both, quadratic_of=quadratic).minimise(nearest, tolerance=_TOLERANCE).values
            rise = np.diff(objective.deviances(np.array([best, visited[shift]])))[0]
        return tape(visited[shift][:, None])[0, 0], np.sqrt(max(rise, 0)) - allowed

    def end(side: int) -> float:
        for shift in side * allowed * (stderr + 1 / (pull**2 * stderr)) * _REACHES:
            if pulled(shift)[1] > 0:
                reached, excess = pulled(optimize.brentq(lambda s: pulled(s)[1], 0, shift, xtol=precision))
                return value + (reached - value) * allowed / (allowed + excess) if model.particles else reached
        reached = pulled(shift)[0]  # which a bound may have stopped
        return reached if abs(reached - value) < abs(shift) / 2 else side * np.inf

    return float(value), float(end(-1)), float(end(1))
