"""A fit by the particle likelihood. It keeps the terms of an earlier fit, and starts from its values."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run, median_step
from hybridsde.errors import FitError
from hybridsde.inference.likelihoods.particle import REPLICATES, MonteCarlo, ParticleLikelihood
from hybridsde.inference.problem import Estimate
from hybridsde.inference.response_surface import Iterate, iterates, pairs_for
from hybridsde.inference.search.score import Key
from hybridsde.inference.volatility import volatility_states
from hybridsde.model.drift import integration_step
from hybridsde.model.model import StateSpaceModel
from hybridsde.progress import progress
from hybridsde.solvers.particle_filter import particle_filter, smoothed_moments

FEWEST, _MOST = 104, 20_000
_SCATTER = 0.5  # the sd of one filter's ln L that the fit aims at
_WORK = (1e6, 1.5e7)  # substeps of all the particles in one iteration: a moment, and some seconds
_ITERATIONS, _WIDENINGS, _SETTLED = 25, 5, 3
_PER_TIME_SCALE = 6  # substeps: twice a simulation's, since the optimiser would seek out their error
_HALVINGS, _MOST_SUBSTEPS = 3, 64
_COLLAPSED, _POOR = 10, 1.0  # effective particles in all the filters, and the error of ln L


def best_start(starts: list[Estimate]) -> Estimate:
    """Choose the fit whose values the particles like best, and mark it as a start for them."""

    def deviance(start: Estimate) -> float:
        model = replace(start.model, particles=4 * FEWEST)
        return _likelihood(start, model).deviances(model, model.repeated(1))[0] + model.space.prior_deviance(
            model.values
        )

    best = min(starts, key=deviance)
    return replace(best, likelihood="filter", likelihood_settings={"substep": best.model.step})


def fit_by_particles(start: Estimate, particles: int | None) -> Estimate:
    """Get near the optimum with few particles, choose their number and the substep there, and finish."""
    model = _with_states(start, replace(start.model, euler_step=None, particles=particles or FEWEST))
    model, _ = _maximised(start, model if particles else _with_enough(start, model, 2 * _SCATTER), 1, _WIDENINGS)
    model = _with_states(start, model)
    model = _with_short_step(start, model if particles else _with_enough(start, model, _SCATTER))
    model, is_settled = _maximised(start, model, _SETTLED, 0)
    model = _with_states(start, model)
    found = replace(scored(start, model if particles else _with_enough(start, model, _SCATTER / 2.5)), model=model)
    unsettled = "The fit by particles did not settle. Give priors or bounds, or raise training.particles."
    return found if is_settled else replace(found, warnings=(*found.warnings, unsettled))


def scored(start: Estimate, model: StateSpaceModel) -> Estimate:
    """Return the `start` with another model, which the particles have scored."""
    likelihood = _likelihood(start, model)
    found = likelihood.replicated(model)
    return replace(
        start,
        model=model,
        likelihood="particle",
        likelihood_settings={"substep": model.step, "particles": model.particles, "seed": start.problem.seed},
        score=start.problem.score(model, Key("particle", likelihood.count), found.deviance),
        log_likelihood_error=found.error,
        warnings=tuple(_collapse(found, likelihood, start.runs)),
        findings=tuple(each for each in start.findings if each[0] != "several_optima"),
    )


def steps_from(start: Estimate, model: StateSpaceModel, widenings: int = 0) -> Iterator[Iterate]:
    """Yield the optimiser's iterations from the values of `model`, under its priors and any shrinkage of its terms."""
    likelihood, ridge = _likelihood(start, model), np.zeros(len(model.values))
    if start.selection.ridge is not None:
        ridge[model.drift.coefficients] = start.selection.ridge[start.selection.support]

    def deviances(rows: Array) -> Array:
        return (
            likelihood.deviances(model, rows) + model.space.prior_deviance(rows) + np.sum((ridge * rows) ** 2, axis=1)
        )

    return iterates(deviances, model.space, model.values, model.covariance, likelihood.rng, widenings)


def work_of(start: Estimate, model: StateSpaceModel) -> float:
    """Count the substeps that one particle takes in an iteration."""
    substeps = sum(max(np.ptp(run.t) / model.step, len(run)) for run in start.runs)
    return float(substeps * (2 * pairs_for(len(model.values)) + 4))


def _likelihood(start: Estimate, model: StateSpaceModel) -> ParticleLikelihood:
    return ParticleLikelihood(model, start.runs, model.particles, start.problem.seed)


def _maximised(start: Estimate, model: StateSpaceModel, settled: int, widenings: int) -> tuple[StateSpaceModel, bool]:
    """Iterate until so many steps in a row have been small, and tell whether that came about."""
    if not len(model.values):
        return model, True
    for found in progress(
        islice(steps_from(start, model, widenings), _ITERATIONS), "Fitting by particles", _ITERATIONS
    ):
        model = replace(model, values=found.values, covariance=found.covariance)
        if found.settled >= settled:
            return model, True
    return model, False


def _with_enough(start: Estimate, model: StateSpaceModel, scatter: float) -> StateSpaceModel:
    """Take as many particles as give one filter's ln L this `scatter`, as far as the work allows."""
    found = _likelihood(start, model).replicated(model).error * np.sqrt(REPLICATES)
    least, most = np.multiply(_WORK, min(_SCATTER / scatter, 1)) / work_of(start, model)
    wanted = np.clip(model.particles * (found / scatter) ** 2, least, most)
    return replace(model, particles=int(np.clip(wanted, FEWEST, _MOST)))


def _with_short_step(start: Estimate, model: StateSpaceModel) -> StateSpaceModel:
    """Halve the substep while that changes ln L by more than chance does."""
    found = _likelihood(start, model).replicated(model)
    for _ in range(_HALVINGS):
        finer = replace(model, step=model.step / 2)
        other = _likelihood(start, finer).replicated(finer)
        if not abs(other.deviance - found.deviance) / 2 > 0.1 + 3 * np.hypot(found.error, other.error):
            break
        model, found = finer, other
    return model


def _with_states(start: Estimate, model: StateSpaceModel) -> StateSpaceModel:
    """Size each volatility, the noise law and the substep by the smoothed states."""
    inputs, rng = _likelihood(start, model).inputs, np.random.default_rng(start.problem.seed)
    rows = particle_filter(model, model.repeated(1), inputs, 4 * FEWEST, rng)
    means, variances = smoothed_moments(rows, 1)[0][:, :, 0]
    if not np.isfinite(means).all():
        return model
    extent = np.array([means.mean(axis=0), np.sqrt(means.var(axis=0) + variances.mean(axis=0))])
    is_volatile = np.isin(model.variables.states, list(volatility_states(model))) & (extent[1] > 0)
    points, values, dt = np.hstack([means, inputs.forcing]).T, model.values_of(model.noise), median_step(start.runs)
    # Implicit steps would hide how the noise changes within them, so explicit ones are taken as far as they can be.
    step = integration_step(model.drift, model.drift_values, points, dt, _PER_TIME_SCALE)
    is_stiff = model.stiff and step <= dt / _MOST_SUBSTEPS
    step = min(model.step, model.noise.shortened(dt, points, values), np.inf if is_stiff else step)
    extent = np.where(is_volatile, extent, model.extent)
    return replace(model, noise=model.noise.scaled_to(points, values), extent=extent, step=step, stiff=is_stiff)


def _collapse(found: MonteCarlo, likelihood: ParticleLikelihood, runs: list[Run]) -> Iterator[str]:
    """Word a warning if the particles are too few, and name the row at which they are fewest."""
    effective = found.effective[likelihood.inputs.data_rows]
    if effective.min() >= _COLLAPSED and found.error <= _POOR:
        return
    row, firsts = int(effective.argmin()), np.cumsum([0, *map(len, runs)])
    run = int(np.searchsorted(firsts, row, side="right")) - 1
    place = f"row {row - firsts[run] + 1} (t = {runs[run].t[row - firsts[run]]:.6g})" + f" of run {run + 1}" * (
        len(runs) > 1
    )
    message = (
        f"The particles collapse at {place}, where {effective.min():.2g} of them count, so ln L may be too low by more "
        f"than its error of {found.error:.2g}. Check that row, allow a wider error, or raise training.particles."
    )
    if not np.isfinite(found.deviance):
        raise FitError(
            f"No particle can explain {place}. Check that row, allow a wider error, or bound the parameters."
        )
    yield message
