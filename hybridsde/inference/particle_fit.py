"""A fit by the particle likelihood. It keeps the terms of an earlier fit, and starts from its values."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run, median_step
from hybridsde.errors import FitError
from hybridsde.inference.likelihoods.particle import IMPOSSIBLE, REPLICATES, ParticleLikelihood
from hybridsde.inference.problem import Estimate
from hybridsde.inference.response_surface import Deviances, minimised, pairs_for
from hybridsde.inference.search.improve import Decision
from hybridsde.inference.search.score import Key
from hybridsde.inference.volatility import volatility_states
from hybridsde.model.drift import integration_step
from hybridsde.model.model import StateSpaceModel
from hybridsde.solvers.particle_filter import particle_filter, smoothed_moments
from hybridsde.solvers.schedule import schedule_of

FEWEST, _MOST = 104, 20_000
_ERRORS = (0.25, 0.125, 0.06)  # of ln L from all the `REPLICATES`: on the way, at the optimum, and as it is reported
_WORK = (1e6, 1.5e7)  # substeps of all the particles in one iteration: a moment, and some seconds
_PER_TIME_SCALE = 6  # substeps: twice a simulation's, since the optimiser would seek out their error
_HALVINGS, _MOST_SUBSTEPS = 3, 64
_COLLAPSED, _POOR = 10, 1.0  # effective particles in all the filters, and the error of ln L
_UNSETTLED = "The fit by particles did not settle. Give priors or bounds, or raise training.particles."


def best_start(starts: list[Estimate]) -> Estimate:
    """Choose the fit whose values the particles like best, and mark it as a start for them."""
    best = min(starts, key=lambda each: _objective(each, each.model, 4 * FEWEST)(each.model.repeated(1))[0])
    return replace(best, likelihood="filter", likelihood_settings={"substep": best.model.step})


def fit_by_particles(start: Estimate, particles: int | None, reason: str) -> Estimate:
    """Get near the optimum with few particles, choose their number and the substep there, and finish."""
    start = replace(start, decisions=(*start.decisions, Decision("likelihood", "particle", reason=reason)))
    model = replace(start.model, euler_step=None, particles=particles or FEWEST)
    for is_last, aim in enumerate(_ERRORS[:2]):
        model = _with_states(start, model)
        model = replace(model, particles=particles or _enough(start, model, _samples(start, model).std(), aim))
        if is_last:
            model, error = _with_short_step(start, model)
        model, is_settled = maximised(start, model, is_rough=not is_last)
    found = scored(start, model, particles or _enough(start, model, error, _ERRORS[2]))
    return found if is_settled else replace(found, warnings=(*found.warnings, _UNSETTLED))


def maximised(start: Estimate, model: StateSpaceModel, is_rough: bool = False) -> tuple[StateSpaceModel, bool]:
    """Fit the values of `model` to the runs of the `start`, and tell whether they settled."""
    return minimised(_objective(start, model, model.particles), model, start.problem.seed, is_rough)


def scored(start: Estimate, model: StateSpaceModel, particles: int) -> Estimate:
    """Return the `start` with another model, which filters of so many `particles` have scored."""
    likelihood = ParticleLikelihood(model, start.runs, particles, start.problem.seed)
    found = likelihood.replicated(model, model.repeated(1))
    total, error = float(np.nansum(found.log_densities)), float(found.samples.std())
    return replace(
        start,
        model=model,
        likelihood="particle",
        likelihood_settings={"substep": model.step, "particles": particles, "seed": likelihood.seed},
        score=start.problem.score(model, Key("particle", likelihood.count), -2 * total),
        log_likelihood_error=error,
        warnings=tuple(_collapse(found.effective, total, error, start.runs)),
        findings=tuple(each for each in start.findings if each[0] != "several_optima"),
        run_parameters=_run_parameters(model, start.runs) if model.variation.varying else None,
    )


def penalised_by_particles(
    model: StateSpaceModel, runs: list[Run], penalty: Deviances, first: Array
) -> tuple[Array, float]:
    """Fit again from the `first` values, under a `penalty`. Return the values, and the rise of −2 ln L without it."""
    rough, exact = (ParticleLikelihood(model, runs, max(model.particles // k, FEWEST), 0) for k in (4, 1))
    prior, start = model.space.prior_deviance, model.at(first)
    found, _ = minimised(lambda rows: rough.deviances(model, rows) + prior(rows) + penalty(rows), start, 0, True)
    both = np.array([model.values, found.values])
    return found.values, np.diff(prior(both) - 2 * exact.replicated(model, both, 8).samples.mean(axis=1))[0]


def _objective(start: Estimate, model: StateSpaceModel, particles: int) -> Deviances:
    """Make the function that gives −2 ln L for rows of values, with the priors and any shrinkage of the terms."""
    likelihood, ridge = ParticleLikelihood(model, start.runs, particles, start.problem.seed), 0 * model.values
    if start.selection.ridge is not None:
        ridge[model.drift.coefficients] = start.selection.ridge[start.selection.support]
    return lambda rows: likelihood.deviances(model, rows) + model.space.prior_deviance(rows) + rows**2 @ ridge**2


def work_of(runs: list[Run], model: StateSpaceModel) -> float:
    """Count the substeps that one particle takes in an iteration."""
    return float(sum(max(np.ptp(run.t) / model.step, len(run)) for run in runs) * (2 * pairs_for(len(model.space)) + 4))


def _samples(start: Estimate, model: StateSpaceModel) -> Array:
    likelihood = ParticleLikelihood(model, start.runs, model.particles, start.problem.seed)
    return likelihood.replicated(model, model.repeated(1)).samples


def _enough(start: Estimate, model: StateSpaceModel, error: float, aim: float) -> int:
    """Count the particles that would bring the `error` of ln L to an `aim`, as far as their work allows."""
    limits = np.multiply(_WORK, min(_ERRORS[1] / aim, 1)) / work_of(start.runs, model)
    return int(np.clip(np.clip(model.particles * (error / aim) ** 2, *limits), FEWEST, _MOST))


def _with_short_step(start: Estimate, model: StateSpaceModel) -> tuple[StateSpaceModel, float]:
    """Halve the substep while that changes ln L by more than chance does. Also return the error of ln L."""
    found = _samples(start, model)
    for _ in range(_HALVINGS):
        other = _samples(start, finer := replace(model, step=model.step / 2))
        if abs(other.mean() - found.mean()) < 0.1 + 3 * np.hypot(found.std(), other.std()):
            break
        model, found = finer, other
    return model, found.std()


def _with_states(start: Estimate, model: StateSpaceModel) -> StateSpaceModel:
    """Size each volatility, the noise law and the substep by the smoothed states."""
    rows = particle_filter(model, model.repeated(1), start.runs, 4 * FEWEST, np.random.default_rng(start.problem.seed))
    means, variances = smoothed_moments(rows, 1)[0][:, :, 0]
    if not np.isfinite(means).all():
        return model
    extent = np.array([means.mean(axis=0), np.sqrt(means.var(axis=0) + variances.mean(axis=0))])
    is_volatile = np.isin(model.variables.states, list(volatility_states(model))) & (extent[1] > 0)
    points = np.hstack([means, schedule_of(model, start.runs).forcing]).T
    noise = model.noise.scaled_to(points, model.values_of(model.noise))
    model = replace(model, noise=noise, extent=np.where(is_volatile, extent, model.extent))
    return with_own_step(model, start.runs, points, _PER_TIME_SCALE)


def with_own_step(model: StateSpaceModel, runs: list[Run], points: Array, per_time_scale: float) -> StateSpaceModel:
    """Choose the particles' substep by the drift and the noise at these `points`.

    The Kalman filter's may be far shorter, since a wide Gaussian moves faster than a point. It is kept only where it
    may follow a function of time, or where no explicit steps will do. Implicit ones hide how the noise changes.
    """
    step = integration_step(model.drift, model.drift_values, points, dt := median_step(runs), per_time_scale)
    is_stiff = model.stiff and step <= dt / _MOST_SUBSTEPS
    step = min(dt if is_stiff else step, model.noise.shortened(dt, points, model.values_of(model.noise)))
    return replace(model, step=min(step, model.step) if is_stiff or model.uses_time else step, stiff=is_stiff)


def _run_parameters(model: StateSpaceModel, runs: list[Run]) -> dict[str, list[list[float]]]:
    """Tabulate the mean and the sd of each varying parameter over the particles that reach the end of each run."""
    rng, varying = np.random.default_rng(0), model.variation.varying
    passes = (particle_filter(model, model.repeated(1), [run], REPLICATES * model.particles, rng) for run in runs)
    ends = np.array([deque(rows, 1)[0].values[:, model.space.index(varying)] for rows in passes]).T
    return {each.name: [own.mean(0).tolist(), own.std(0).tolist()] for each, own in zip(varying, ends, strict=True)}


def _collapse(effective: Array, log_likelihood: float, error: float, runs: list[Run]) -> Iterator[str]:
    """Word a warning if the particles are too few, and name the row at which they are fewest."""
    if effective.min() >= _COLLAPSED and error <= _POOR:
        return
    run, row = [(run, row) for run, own in enumerate(runs) for row in range(len(own))][effective.argmin()]
    place = f"row {row + 1} (t = {runs[run].t[row]:.6g})" + f" of run {run + 1}" * (len(runs) > 1)
    if log_likelihood <= IMPOSSIBLE:
        raise FitError(f"No particle can explain {place}. Check that row, allow a wider error, or bound the values.")
    yield (
        f"The particles collapse at {place}, where {effective.min():.2g} of them count, so ln L may be too low "
        f"by more than its error of {error:.2g}. Check that row, widen the error, or raise training.particles."
    )
