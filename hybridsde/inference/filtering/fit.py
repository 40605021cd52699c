"""A fit by the filter likelihood, from first guesses to an `Estimate`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from hybridsde.data.run import Run
from hybridsde.data.sampling import beginnings
from hybridsde.inference.filter_cost import takes_adjoint
from hybridsde.inference.filtering import optima, uncertainty
from hybridsde.inference.filtering.fitter import FilterFit, FilterOptimum
from hybridsde.inference.filtering.jumps import with_jumps, without_needless_jumps
from hybridsde.inference.filtering.law import with_law
from hybridsde.inference.filtering.memory import fit_memory
from hybridsde.inference.filtering.start import best_starts
from hybridsde.inference.likelihoods.adjoint import AdjointLikelihood
from hybridsde.inference.likelihoods.maximum import Optimum
from hybridsde.inference.optimiser import NoiseScales
from hybridsde.inference.problem import Estimate, Problem, name_of_input_curve
from hybridsde.inference.search import costs
from hybridsde.inference.search.improve import Candidate, Standing, improve
from hybridsde.inference.selection.variance_terms import dispersion
from hybridsde.inference.starts.filter import blank_model
from hybridsde.model.drift import integration_step

_PILOT_ROWS = 3000
_PRECISION = 1e-7  # of −2 ln L for each measurement, which fixes the estimates' digits however few those are
_UNSETTLED = (
    "The filter's fit did not settle, so the data may not determine this model. Give priors, bounds or fewer "
    "candidate terms, or sample more finely."
)


def fit_by_filter(problem: Problem, runs: list[Run], lanes_allowed: bool = True) -> Estimate:
    """Find starts on the first rows, complete the fit from each of those that rival the best, and compare them.

    `lanes_allowed` is as in `AdjointLikelihood`.
    """
    blank = blank_model(white := problem.without_memory(), runs)
    fit = FilterFit(white, runs, NoiseScales.of(blank))
    if takes_adjoint(problem, runs):
        fit.kind = partial(AdjointLikelihood, lanes_allowed=lanes_allowed)
    starts = best_starts(replace(fit, runs=beginnings(runs, _PILOT_ROWS)), blank)
    found = [best for start in starts if np.isfinite((best := fit.before_search(start.model)).criterion)]
    # A start that suits the first rows may not suit the rest.
    found = found or [fit.maximise(best_starts(fit, blank, thorough=True)[0].model)]
    if problem.white:
        return _memory_or_white(replace(fit, problem=problem), fit, min(found, key=optima.preference))
    finalists = [completed(fit, each) for each in found]
    chosen, *rivals = sorted(finalists, key=lambda each: optima.preference(each.optimum))
    estimate = estimate_of(fit, _polished(fit, chosen))
    message = optima.several_optima(estimate.model, [(each.model, each.score - chosen.score) for each in rivals])
    return replace(estimate, findings=(("several_optima", message),)) if message else estimate


def _memory_or_white(coloured: FilterFit, white: FilterFit, best: Optimum) -> Estimate:
    """Fit Ornstein–Uhlenbeck noise, from the `best` fit with white noise, and keep it if the score improves."""
    remembering, warnings = fit_memory(coloured, best.model)

    def white_noise(_: Standing[FilterOptimum]) -> Iterator[Candidate[FilterOptimum]]:
        is_hopeless = white.scored(best).score - remembering.score > costs.CLEARLY_BETTER
        fit = partial(white.scored, best if is_hopeless else white.select(best).optimum)
        yield Candidate("memory", lambda each: "memory" if each.model.variables.remembering else "white noise", fit)

    chosen = improve(remembering, [white_noise])
    fit, warnings = (coloured, warnings) if chosen.model.variables.remembering else (white, [])
    estimate = estimate_of(fit, _polished(fit, completed(fit, chosen.optimum)))
    return replace(estimate, decisions=chosen.decisions + estimate.decisions, warnings=(*estimate.warnings, *warnings))


def completed(fit: FilterFit, start: Optimum) -> FilterOptimum:
    """Select the terms, and bring in the problem's noise and variation. `start` is an optimum with a constant G."""
    problem, best = fit.problem, with_jumps(fit, start) if fit.problem.jumps else fit.scored(start)

    def selected(optimum: Optimum) -> FilterOptimum:
        return replace(fit.select(optimum), decisions=best.decisions)

    if problem.vary and not problem.noisy.any():  # with no noise to take up the runs' differences, terms would
        best = fit.scored(fit.with_variation(fit.without_extra_noise(best.model)))
    best = improve(first := selected(best.optimum), [partial(_smoother_inputs, fit)])
    if best.model is not first.model:
        best = selected(best.optimum)
    if best.model.amplitude[~problem.noisy].any():
        best = selected(fit.without_extra_noise(best.model))
    if problem.law and (lawful := with_law(fit, best.model)):
        best = selected(lawful)
    if problem.vary and not best.model.variation.varying:
        best = without_needless_jumps(fit, best) if problem.jumps else best  # each slows what follows
        best = selected(fit.with_variation(best.optimum))
    if problem.jumps and not any(each in best.model.jumps.space for each in best.model.variation.varying):
        best = without_needless_jumps(fit, best)
    return improve(best, [partial(_no_readout_noise, fit)])


def _smoother_inputs(fit: FilterFit, standing: Standing[FilterOptimum]) -> Iterator[Candidate[FilterOptimum]]:
    """Propose a spline for inputs that move between their samples."""
    if len(fit.problem.input_curves) == 1:
        return
    model = standing.best.model
    if model.variation.varying and model.held_inputs and fit.inputs_move():  # unlike runs may have hidden that
        linear = partial(fit.refitted, standing.best, model.with_input_curve("linear"))
        yield Candidate("inputs", name_of_input_curve, linear)
    if (model := standing.best.model).variables.inputs and not model.held_inputs:
        spline = partial(fit.refitted, standing.best, model.with_input_curve("spline"))
        yield Candidate("inputs", name_of_input_curve, spline)


def _no_readout_noise(fit: FilterFit, standing: Standing[FilterOptimum]) -> Iterator[Candidate[FilterOptimum]]:
    """Propose a sensor without error, since a longer exposure with more readout error can look the same."""
    model = standing.best.model
    errors = [each for each in model.observation.free if each.role == "measurement_sd"]
    if "exposure" in model.observation.space.names and errors and fit.problem.noisy.any():
        exact = partial(fit.refitted, standing.best, model.with_parts(observation=model.observation.without(errors)))
        yield Candidate("readout error", lambda each: "some" if each.model.measurement_sd.any() else "none", exact)


def _polished(fit: FilterFit, found: FilterOptimum) -> FilterOptimum:
    """Go on where little data makes the likelihood so flat that the usual tolerance leaves the values open."""
    model, quadratic, scoring = found.model, found.optimum.quadratic, fit.scoring(found.model, found.selection.ridge)
    tolerance = _PRECISION * fit.likelihood(model).measurements
    left = quadratic.promise(scoring.objective(model).step(model.values, quadratic))
    if found.selection.is_abandoned or left < tolerance:
        return found
    best = scoring.maximise(model, 20, tolerance=tolerance)._replace(settled=found.optimum.settled)
    return replace(found, optimum=best, model=best.model)


def estimate_of(fit: FilterFit, found: FilterOptimum) -> Estimate:
    """Finish the fit: find its covariance, the step at which to simulate it, and what speaks against it."""
    uncertainty.require_determined(best := found.optimum)
    model, noise, likelihood = best.model, best.model.noise, fit.likelihood(best.model)
    points, values = likelihood.typical_points(model), model.values_of(noise)
    step = model.step if model.stiff else integration_step(model.drift, model.drift_values, points, fit.dt)
    step = noise.shortened(min(step, model.step), points, values)
    spread = 1.0 if noise.is_constant else dispersion(likelihood.standardized_residuals(model))
    if model.functions and noise.is_constant:
        duration = max(run.t[-1] - run.t[0] for run in fit.runs)
        best = uncertainty.with_open_noise(fit.scoring(model).objective(model), best, duration)
    is_normal = model.observation.is_normal and not len(likelihood.inputs.edges)
    if best is found.optimum and not is_normal:  # the curvature says nothing away from the peak
        best = uncertainty.with_observed_information(fit.scoring(model).objective(model), best)
    model = uncertainty.with_covariance(best, likelihood.measurements, spread)
    model = replace(model, noise=noise.scaled_to(points, values), step=step)
    warnings = uncertainty.undetermined_directions(found.optimum, model)
    if not best.settled:
        warnings.append(_UNSETTLED)
    return Estimate(
        problem=fit.problem,
        runs=fit.runs,
        model=model,
        selection=found.selection,
        likelihood="filter",
        likelihood_settings={"substep": likelihood.step},
        score=fit.problem.score(model, found.score.key, fit.deviance(found.optimum.model)),
        decisions=found.decisions,
        warnings=tuple(warnings),
        run_parameters=uncertainty.run_parameters(model, fit.runs),
    )
