"""Fits by the `euler` and `trapezoid` likelihoods, and the choice between them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.increments import Increments
from hybridsde.data.run import Run
from hybridsde.errors import FitError, listing
from hybridsde.inference.euler_lag import FEWEST_EXPLAINED, likely_lag, minor_terms
from hybridsde.inference.gauss_newton import gauss_newton
from hybridsde.inference.law_fit import fit_law
from hybridsde.inference.problem import Estimate, Problem, name_of_input_curve
from hybridsde.inference.quadrature import EndCorrection, centres, log_volume, noise_increments
from hybridsde.inference.regression import Compressor
from hybridsde.inference.residuals import Residuals
from hybridsde.inference.search.improve import Candidate, Decision, Standing, improve
from hybridsde.inference.search.score import Key, Score
from hybridsde.inference.starts.physics import starting_values
from hybridsde.model.drift import Drift, integration_step
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.noise import amplitude_of, gaussian_deviance

PILOT_STEPS = 50_000
_LAW_STEPS = 200_000
_LAW_ROUNDS = 2  # of fitting the law to the residuals, and the drift under its weights
_COARSE = "The state moves far within one step, so the coefficients may be biased. Use likelihood=filter."
_UNSETTLED = "The estimate of {} did not settle: the data says little about it. Give a prior or bounds."


def fit_closed_form(problem: Problem, runs: list[Run], likelihood: str) -> Estimate:
    """Compare the variants on a pilot sample, then fit the best of them to all increments.

    `likelihood` is `euler`, `trapezoid`, or `auto` for the better of the two.
    """
    increments, is_free = Increments.along(runs), likelihood == "auto"
    problem.require_steps(len(increments), "join two complete rows")
    fitter, pilot = _Fitter(problem, runs), increments.thinned(PILOT_STEPS)
    starts = starting_values(problem, pilot)

    def euler_steps(_: Standing[Estimate]) -> Iterator[Candidate[Estimate]]:
        fit = partial(fitter.best_variant, pilot, "euler", starts)
        yield Candidate("likelihood", name_of_likelihood, fit, "the data looks made by Euler steps", scores)

    def scores(trapezoid: Estimate, euler: Estimate) -> tuple[Score, Score]:
        """Score both, and rule out Euler steps if their residuals are smooth: a simulator's would be white."""
        is_smooth = euler.score - trapezoid.score < 0 and Residuals(euler.model, pilot, "euler", None).smoothness()
        return trapezoid.score, euler.score.with_costs(smooth=np.inf if is_smooth else 0)

    estimate = fitter.best_variant(pilot, "trapezoid" if is_free else likelihood, starts)
    estimate = improve(estimate, [euler_steps] if is_free and "held" in problem.input_curves else [])
    decisions, likelihood = estimate.decisions, estimate.likelihood
    increments = replace(increments, held_inputs=estimate.model.held_inputs)
    pilot = increments.thinned(PILOT_STEPS)
    correction = EndCorrection(estimate.model, pilot.whole()) if likelihood == "trapezoid" else None
    if correction or len(pilot) < len(increments):
        estimate = fitter.fit(increments, likelihood, estimate.model.physics_values, correction)
    if correction and is_free and (lagged := fitter.with_lag(estimate, increments)):
        estimate, correction = lagged
        reason = f"the data looks simulated by about {1 / correction.lag:.0f} Euler steps a sample, which it allows for"
        decisions += (Decision("likelihood", likelihood, reason=reason),)
    check = Residuals(estimate.model, pilot, likelihood, correction)
    if correction and np.any(check.systematic > correction.remainder):
        correction.remainder = np.maximum(correction.remainder, check.systematic)
        estimate = fitter.fit(increments, likelihood, estimate.model.physics_values, correction)
        check = Residuals(estimate.model, pilot, likelihood, correction)
    is_biased = correction and check.is_coarse and not is_free  # `auto` acts on the roughness itself
    return replace(
        estimate,
        decisions=decisions,
        warnings=(*estimate.warnings, _COARSE) if is_biased else estimate.warnings,
        rough=check.roughness(),
        hints_at_error=check.hints_at_error(),
        likelihood_settings={"lag": correction.lag} if correction and correction.lag else {},
    )


def name_of_likelihood(fit: Estimate) -> str:
    """Word a fit's answer to the question of its likelihood."""
    return fit.likelihood


class _Fitter:
    """Fits one problem under each rule, reading of the inputs and correction, with one `Compressor`."""

    def __init__(self, problem: Problem, runs: list[Run]) -> None:
        self.problem, self.runs = problem, runs
        self.compress = Compressor(problem)

    def best_variant(self, increments: Increments, likelihood: str, starts: list[Array]) -> Estimate:
        """Fit from each of the `starts`, under each of the problem's first curves of the inputs."""

        def fit(curve: str) -> Estimate:
            estimates, failures = [], []
            for start in starts:
                try:
                    estimates.append(self.fit(replace(increments, held_inputs=curve == "held"), likelihood, start))
                except FitError as failure:
                    failures.append(failure)
            if not estimates:
                raise failures[0]
            return min(estimates, key=lambda found: found.score.total)

        def moving_inputs(_: Standing[Estimate]) -> Iterator[Candidate[Estimate]]:
            for curve in others if self.problem.known.variables.inputs and likelihood != "euler" else ():
                yield Candidate("inputs", name_of_input_curve, partial(fit, curve))

        first, *others = self.problem.first_curves
        return improve(fit(first), [moving_inputs])

    def fit(
        self, increments: Increments, likelihood: str, anchor: Array, correction: EndCorrection | None = None
    ) -> Estimate:
        """Fit from the physics values `anchor`. A noise law and the drift under its weights take turns."""
        estimate = self._weighted(increments, likelihood, anchor, correction, None)
        for _ in range(_LAW_ROUNDS if self.problem.law else 0):
            found, sample = estimate.model, increments.thinned(_LAW_STEPS).whole()
            left = noise_increments(found, sample, likelihood, correction)
            left *= np.sqrt(_unbiased(increments, found.drift_values))
            if not (guide := fit_law(self.problem, found, centres(found, sample, likelihood), left)):
                break
            estimate = self._weighted(increments, likelihood, found.physics_values, correction, guide)
        return estimate

    def _weighted(
        self,
        increments: Increments,
        likelihood: str,
        anchor: Array,
        correction: EndCorrection | None,
        guide: StateSpaceModel | None,
    ) -> Estimate:
        """Fit with the rows weighted by the noise law of `guide`, or with a constant G."""
        problem, known, sample = self.problem, self.problem.known, increments.thinned(2000).whole()
        linearise = partial(self.compress, increments, likelihood, correction=correction, guide=guide)
        selection, solution, unsettled = gauss_newton(problem, linearise, sample, anchor)
        values = solution.values
        drift = Drift(known, problem.library.chosen(selection.support))
        unbiased = _unbiased(increments, values)
        dt = float(np.median(sample.dt))
        model = StateSpaceModel.of(
            drift,
            extent=np.stack([sample.start.mean(axis=1), sample.start.std(axis=1)])[:, : increments.states],
            step=integration_step(drift, values, sample.start, dt),
            events=problem.events,
            held_inputs=increments.held_inputs,
            euler_step=dt if likelihood == "euler" else None,
        ).with_values(drift, values, solution.covariance * unbiased)
        if guide:
            law, of_law = guide.noise, guide.values_of(guide.noise)
            model = model.with_parts(noise=law).with_values(law, of_law, guide.covariance_of(law))
            model = replace(model, step=law.shortened(model.step, sample.start, of_law))
        else:
            amplitude = amplitude_of(solution.scatter * unbiased, problem.noise_kind)
            model = model.with_constant_noise(amplitude, problem.noise_kind, len(increments))
        deviance = gaussian_deviance(solution.scatter, problem.noise_kind, len(increments))
        deviance -= 2 * len(increments) * log_volume(model, increments.thinned(PILOT_STEPS), likelihood)
        return Estimate(
            problem=problem,
            runs=self.runs,
            model=model,
            selection=selection,
            likelihood=likelihood,
            score=problem.score(model, Key("transition", len(increments)), deviance),
            warnings=(_UNSETTLED.format(listing(compress(known.space.names, unsettled))),) if unsettled.any() else (),
        )

    def with_lag(self, estimate: Estimate, increments: Increments) -> tuple[Estimate, EndCorrection] | None:
        """Return the fit that allows for a simulator's Euler steps, if that makes several terms unnecessary."""
        sample, anchor = increments.thinned(PILOT_STEPS).whole(), estimate.model.physics_values
        minor, major = minor_terms(estimate.model, sample), estimate.selection.support.copy()
        if self.problem.select != "search" or minor.sum() < FEWEST_EXPLAINED:
            return None
        major[estimate.selection.support] = ~minor
        lagged = partial(EndCorrection, estimate.model, sample)
        guide = None if estimate.model.noise.is_constant else estimate.model
        plain, whole = (self.compress(increments, "trapezoid", anchor, lagged(lag), guide=guide) for lag in (0, 1))
        if (lag := likely_lag(plain, whole, major)) is None:
            return None
        found = self.fit(increments, "trapezoid", anchor, lagged(lag))
        explained = estimate.selection.support.sum() - found.selection.support.sum()
        return (found, lagged(lag)) if explained >= FEWEST_EXPLAINED else None


def _unbiased(increments: Increments, values: Array) -> float:
    """Return the factor on a variance that restores the degree of freedom lost to each fitted value."""
    return len(increments) / (len(increments) - len(values) / increments.states)
