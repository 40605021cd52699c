"""A fit by the filter likelihood, from first guesses to an `Estimate`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run, median_step
from hybridsde.data.sampling import beginnings, stretches
from hybridsde.errors import ConfigError, FitError, unknown
from hybridsde.inference.filter_cost import takes_adjoint
from hybridsde.inference.filtering import jumps, optima, substeps, uncertainty
from hybridsde.inference.filtering.law import with_law
from hybridsde.inference.filtering.memory import fit_memory, stationary, with_memory
from hybridsde.inference.likelihoods.adjoint import AdjointLikelihood
from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.inference.likelihoods.maximum import Optimum
from hybridsde.inference.likelihoods.varying import filter_likelihood
from hybridsde.inference.optimiser import NoiseScales
from hybridsde.inference.problem import Estimate, Problem, Selection, name_of_input_curve
from hybridsde.inference.scoring import FisherScoring
from hybridsde.inference.search import costs
from hybridsde.inference.search.improve import Candidate, Scored, Standing, improve
from hybridsde.inference.search.score import Key
from hybridsde.inference.selection.by_likelihood import TRIAL_ITERATIONS, Patience
from hybridsde.inference.selection.screening import select_screened
from hybridsde.inference.selection.variance_terms import dispersion
from hybridsde.inference.starts.drawn import drawn_starts
from hybridsde.inference.starts.filter import (
    blank_model,
    constant_noise,
    needs_search,
    noise_options,
    regressed_starts,
)
from hybridsde.model.drift import integration_step
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.variation import RunVariation
from hybridsde.progress import progress
from hybridsde.solvers.smoother import filtered, smoothed

_PILOT_ROWS, _MEMORY_ROWS, _JUMP_ROWS = 3000, 20_000, 40_000
_CLEARLY_BETTER = 100  # in the score: more than a search for terms would make up
_STARTS_TRIED = 3
_TRIAL_ITERATIONS = 8
_TRIAL_ROWS, _TRIAL_STRETCHES = 1000, 4  # measured rows, on which first guesses are compared
_DRAWS = 384
_SEARCH_ROWS = 20_000  # the starts of a search, times the rows that each reads
_SEARCH_WORK = 1e7  # rows times substeps times values, in fits of terms that gain little
_SEARCH_PASSES = 150
_MOST_RIVALS = 3
_PRECISION = 1e-7  # of −2 ln L for each measurement, which fixes the estimates' digits however few those are
_FIRST_EFFECT = 0.3  # of a parameter's size
_DIVERGED = (
    "The filter diverged. Remove outliers or try error=student, give the physics priors or bounds, guard its roots as "
    "in sqrt(max(x, 0)), or lower degree."
)
_UNSETTLED = (
    "The filter's fit did not settle, so the data may not determine this model. Give priors, bounds or fewer "
    "candidate terms, or sample more finely."
)

LikelihoodOf = Callable[[StateSpaceModel, list[Run]], FilterLikelihood]


@dataclass(frozen=True, kw_only=True)
class FilterOptimum(Scored):
    """An `optimum` of the filter's likelihood with its score, before its covariance is found."""

    optimum: Optimum
    selection: Selection


def fit_by_filter(problem: Problem, runs: list[Run], lanes_allowed: bool = True) -> Estimate:
    """Find starts on the first rows, complete the fit from each of those that rival the best, and compare them.

    `lanes_allowed` is as in `AdjointLikelihood`.
    """
    white = problem.white or problem
    blank, scales = blank_model(white, runs)
    adjoint = partial(AdjointLikelihood, lanes_allowed=lanes_allowed)
    kind: LikelihoodOf = adjoint if takes_adjoint(problem, runs) else filter_likelihood
    whole = FilterFit(white, runs, scales, kind)
    starts = FilterFit(white, beginnings(runs, _PILOT_ROWS), scales, kind).starts(blank)
    found = [best for start in starts if np.isfinite((best := whole.before_search(start.model)).criterion)]
    # A start that suits the first rows may not suit the rest.
    found = found or [whole.maximise(whole.starts(blank, thorough=True)[0].model)]
    if problem.white:
        return _with_memory(problem, whole, min(found, key=optima.preference))
    chosen, *rivals = sorted(map(whole.completed, found), key=lambda each: optima.preference(each.optimum))
    estimate = whole.estimate(chosen)
    message = optima.several_optima(estimate.model, [(each.model, each.score - chosen.score) for each in rivals])
    return replace(estimate, findings=(("several_optima", message),)) if message else estimate


def _with_memory(problem: Problem, white: "FilterFit", best: Optimum) -> Estimate:
    """Fit Ornstein–Uhlenbeck noise, and keep it if the score improves."""
    start, whole = with_memory(problem, best.model, white.dt), FilterFit(problem, white.runs, white.scales)
    pilot = FilterFit(problem, beginnings(white.runs, _MEMORY_ROWS), white.scales)
    found, warnings = fit_memory(pilot.scoring, pilot.likelihood(start), start)
    remembering = whole.scored(whole.maximise(stationary(found.model)))

    def white_noise(_: Standing[FilterOptimum]) -> Iterator[Candidate[FilterOptimum]]:
        is_hopeless = white.scored(best).score - remembering.score > _CLEARLY_BETTER
        fit = partial(white.scored, best if is_hopeless else white.select(best).optimum)
        yield Candidate("memory", lambda each: "memory" if each.model.variables.remembering else "white noise", fit)

    chosen = improve(remembering, [white_noise])
    fitter, warnings = (whole, warnings) if chosen.model.variables.remembering else (white, [])
    estimate = fitter.estimate(fitter.completed(chosen.optimum))
    return replace(estimate, decisions=chosen.decisions + estimate.decisions, warnings=(*estimate.warnings, *warnings))


class FilterFit:
    """The stages of a fit to some runs. Each model brings its own substep and its treatment of the inputs."""

    def __init__(
        self, problem: Problem, runs: list[Run], scales: NoiseScales, kind: LikelihoodOf = filter_likelihood
    ) -> None:
        self._kind = kind
        self.problem, self.runs, self.scales, self.dt = problem, runs, scales, median_step(runs)
        self._likelihoods: dict[tuple[object, ...], FilterLikelihood] = {}

    def likelihood(self, model: StateSpaceModel) -> FilterLikelihood:
        """Build the likelihood under the model's substep.

        Only the last two are cached, since each holds a copy of the data.
        """
        if (key := (model.step, model.input_curve, model.variation, model.amplitude.any())) not in self._likelihoods:
            self._likelihoods = dict([*self._likelihoods.items()][-1:]) | {key: self._kind(model, self.runs)}
        return self._likelihoods[key]

    def scoring(self, model: StateSpaceModel) -> FisherScoring:
        """Set up Fisher scoring under the model's substep."""
        return FisherScoring(self.problem, self.likelihood(model), self.scales)

    def maximise(self, model: StateSpaceModel) -> Optimum:
        """Find the best values near those of `model`."""
        return self.scoring(model).maximise(model)

    def before_search(self, model: StateSpaceModel) -> Optimum:
        """Fit the values, but by only a few steps if a search among terms follows, since that goes on fitting them."""
        library = self.problem.library
        if np.any(library.allowed & ~library.kept):
            return self.scoring(model).maximise(model, TRIAL_ITERATIONS)
        return self.maximise(model)

    def starts(self, blank: StateSpaceModel, thorough: bool = False) -> list[Optimum]:
        """Find the best start and any that rival it, each with its treatment of the inputs and a stable substep.

        First guesses are compared on a sample of the rows, unless `thorough`, or the inputs' treatment is to be chosen.
        """
        blank = replace(blank, step=substeps.first_step(blank, self.likelihood(blank), self.dt))
        longest = self.problem.start.like.step if self.problem.start else np.inf
        blank = replace(blank, step=min(blank.step, longest))
        moving = self._inputs_move
        if needs_search(self.problem):
            found = self._searched(blank)
            others = [self.maximise(replace(each.model, held_inputs=False)) for each in found if moving]
        else:
            judge = self if thorough or moving else self._sample(blank)
            found = [self._regressed(blank, judge)]
            others = [self._regressed(replace(blank, held_inputs=False), judge)] if moving else []

        def score(own: list[Optimum]) -> float:
            curve = costs.of_input_curve(self.problem.inputs_look_smooth, own[0].model.held_inputs)
            return min(each.criterion for each in own) + curve

        found = min(filter(None, [found, others]), key=score)
        found = [each for each in optima.without_repeats(found) if np.isfinite(each.criterion)]
        if not found:
            raise FitError(_DIVERGED)
        stable = [substeps.with_stable_step(each.model, self.likelihood(each.model), self.dt) for each in found]
        return [
            each._replace(model=replace(model, step=min(model.step, longest)))
            for each, model in zip(found, stable, strict=True)
            if each.criterion < found[0].criterion + 2 * costs.CLOSE
        ]

    @property
    def _inputs_move(self) -> bool:
        """Whether an input changes between two times, and the drift or the noise may read it."""
        problem, variables = self.problem, self.problem.known.variables
        moves = np.vstack([np.diff(run.filled_inputs(), axis=0)[np.diff(run.t) > 0] for run in self.runs]).any(axis=0)
        rows = [
            *problem.known.expressions,
            *compress(problem.library.terms, np.ravel(problem.library.allowed.any(axis=0))),
        ]
        names = {symbol.name for row in [*rows, *problem.observation.averaged] for symbol in row.free_symbols}
        reads_any = problem.law or problem.library.with_constants or not problem.known.is_symbolic
        return any(reads_any or name in names for name in compress(variables.inputs, np.ravel(moves)))

    def _sample(self, blank: StateSpaceModel) -> "FilterFit":
        """Set up the fit to a few stretches of the runs. If those would miss a column, keep all the rows."""
        rows = _TRIAL_ROWS * sum(map(len, self.runs)) // self.likelihood(blank).count
        runs = stretches(self.runs, rows, rows // _TRIAL_STRETCHES, bool(blank.initial.stated))
        measured, sampled = (
            np.isfinite(np.vstack([run.values for run in own])).any(axis=0) for own in (self.runs, runs)
        )
        is_fair = runs is not self.runs and np.array_equal(measured, sampled)
        return FilterFit(self.problem, runs, self.scales, self._kind) if is_fair else self

    def _regressed(self, blank: StateSpaceModel, judge: "FilterFit") -> Optimum:
        """Take a few steps by `judge` from each of a few first guesses, and keep the best.

        If all diverge, the physics may be stiff, so they are tried again with implicit steps.
        """
        scoring, best = judge.scoring(blank), None
        for guess in progress(regressed_starts(scoring, self.runs, blank)[:_STARTS_TRIED], "Trying first guesses"):
            found = scoring.maximise(guess, _TRIAL_ITERATIONS, best.criterion if best else np.inf)
            best = found if best is None or found.criterion < best.criterion else best
        if best is None and blank.stiff:
            raise FitError(_DIVERGED)
        return best or self._regressed(replace(blank, stiff=True, step=self.dt), judge)

    def _searched(self, blank: StateSpaceModel) -> list[Optimum]:
        """Search for the best optima from random starts. An ODE takes implicit steps, since a start may be stiff."""
        blank, rng = replace(blank, stiff=not self.problem.noisy.any()), np.random.default_rng(self.problem.seed)
        scoring, likelihood = self.scoring(blank), self.likelihood(blank)
        options = noise_options(scoring, blank)[:6] if self.problem.noisy.any() else blank.repeated(1)
        starts = drawn_starts(likelihood, blank, options, _DRAWS, rng)
        found = optima.distinct_optima(scoring, starts, min(_SEARCH_ROWS // len(likelihood.inputs.measured), _DRAWS))
        if not found:
            raise FitError(_DIVERGED)
        return list(map(self._with_hidden_extent, found[: 1 + _MOST_RIVALS]))

    def _with_hidden_extent(self, best: Optimum) -> Optimum:
        """Size each hidden state by its estimates, and centre a vague prior where the runs are estimated to start."""
        model, inputs = best.model, self.likelihood(best.model).inputs
        means, covariances = smoothed(filtered(model, self.runs))
        starts = np.diff(np.cumsum(inputs.substeps == 0)[inputs.data_rows], prepend=0) > 0
        centre = np.where(model.initial.is_stated, means.mean(axis=0), means[starts].mean(axis=0))
        spread = np.sqrt(means.var(axis=0) + np.median(np.einsum("kii->ki", covariances), axis=0))
        is_hidden = np.isin(model.variables.states, model.variables.hidden) & (spread > 0)
        found = self.maximise(replace(model, extent=np.where(is_hidden, [centre, spread], model.extent)))
        return found if np.isfinite(found.criterion) else best

    def scored(self, best: Optimum, selection: Selection | None = None) -> FilterOptimum:
        """Give an optimum its score. By default its terms are the selection."""
        model, scoring = best.model, self.scoring(best.model)
        selection = selection or Selection(scoring.support(model))
        deviance = best.quadratic.deviance - replace(scoring, ridge=selection.ridge).objective(model).prior_deviance(
            model.values
        )
        score = self.problem.score(model, Key("filter", scoring.likelihood.count), float(deviance))
        return FilterOptimum(model=model, score=score, optimum=best, selection=selection)

    def completed(self, start: Optimum) -> FilterOptimum:
        """Select the terms, and bring in the problem's noise and variation. `start` is an optimum with a constant G."""
        problem, best = self.problem, self._with_jumps(start) if self.problem.jumps else self.scored(start)

        def selected(optimum: Optimum) -> FilterOptimum:
            return replace(self.select(optimum), decisions=best.decisions)

        if problem.vary and not problem.noisy.any():  # with no noise to take up the runs' differences, terms would
            best = self.scored(self._with_variation(self._without_extra_noise(best.model)))
        best = improve(first := selected(best.optimum), [self._spline_inputs])
        if best.model is not first.model:
            best = selected(best.optimum)
        if best.model.amplitude[~problem.noisy].any():
            best = selected(self._without_extra_noise(best.model))
        if problem.law and (lawful := self.with_law(best.optimum)):
            best = selected(lawful)
        if problem.vary and not best.model.variation.varying:
            best = self._without_needless_jumps(best) if problem.jumps else best  # each slows what follows
            best = selected(self._with_variation(best.optimum))
        if problem.jumps and not any(each in best.model.jumps.space for each in best.model.variation.varying):
            best = self._without_needless_jumps(best)
        best = improve(best, [self._no_readout_noise])
        return replace(best, optimum=(polished := self._polished(best.optimum, best.selection)), model=polished.model)

    def _refitted(self, best: FilterOptimum, model: StateSpaceModel, give_up_above: float = np.inf) -> FilterOptimum:
        """Fit `model`, which differs from `best` in something other than its terms."""
        scoring = replace(self.scoring(model), ridge=best.selection.ridge)
        return self.scored(scoring.maximise(model, give_up_above=give_up_above), best.selection)

    def _spline_inputs(self, standing: Standing[FilterOptimum]) -> Iterator[Candidate[FilterOptimum]]:
        model = standing.best.model
        if model.variation.varying and model.held_inputs and self._inputs_move:  # unlike runs may have hidden that
            yield Candidate(
                "inputs", name_of_input_curve, partial(self._refitted, standing.best, replace(model, held_inputs=False))
            )
        if (model := standing.best.model).variables.inputs and not model.held_inputs:
            fit = partial(self._refitted, standing.best, replace(model, smooth_inputs=True))
            yield Candidate("inputs", name_of_input_curve, fit)

    def _with_jumps(self, best: Optimum) -> FilterOptimum:
        """Search long data for jumps in its first rows, and as a whole only in the states that show none there."""
        if sum(map(len, self.runs)) > 2 * _JUMP_ROWS:
            pilot = FilterFit(self.problem, beginnings(self.runs, _JUMP_ROWS), self.scales)
            found = improve(pilot.scored(pilot.maximise(best.model)), [pilot.more_jumps])
            best = self.maximise(found.model) if found.model.jumps.states else best
        return improve(self.scored(best), [self.more_jumps])

    def more_jumps(self, standing: Standing[FilterOptimum]) -> Iterator[Candidate[FilterOptimum]]:
        """Propose jumps in each measured state in turn."""
        for name in progress(jumps.still_smooth(standing.best.model), "Looking for jumps"):
            model = standing.best.model
            yield self._other_jumps(
                standing.best, jumps.start_with(self.scoring(model), self.likelihood(model), model, name)
            )

    def _without_needless_jumps(self, best: FilterOptimum) -> FilterOptimum:
        """Drop the jumps that only stood in for what has been found since: terms, a noise law, or unlike runs."""

        def fewer_jumps(standing: Standing[FilterOptimum]) -> Iterator[Candidate[FilterOptimum]]:
            for name in jumps.in_doubt(standing.best.optimum):
                others = [other for other in standing.best.model.jumps.states if other != name]
                yield self._other_jumps(standing.best, jumps.in_states(likelihood, standing.best.model, others))

        likelihood = self.likelihood(best.model)
        found = self._refitted(best, jumps.in_states(likelihood, best.model, list(best.model.jumps.states)))
        return improve(replace(found, decisions=best.decisions), [fewer_jumps])

    def _other_jumps(self, best: FilterOptimum, model: StateSpaceModel) -> Candidate[FilterOptimum]:
        hopeless = best.optimum.criterion + costs.of_numbers(jumps.NUMBERS, best.score.key.rows)
        fit = partial(self._refitted, best, model, hopeless)
        return Candidate("jumps", lambda each: ", ".join(each.model.jumps.states) or "none", fit)

    def _polished(self, best: Optimum, selection: Selection) -> Optimum:
        """Go on where little data makes the likelihood so flat that the usual tolerance leaves the values open."""
        model, scoring = best.model, replace(self.scoring(best.model), ridge=selection.ridge)
        tolerance = _PRECISION * self.likelihood(model).measurements
        if selection.is_abandoned:
            return best
        if best.quadratic.promise(scoring.objective(model).step(model.values, best.quadratic)) < tolerance:
            return best
        return scoring.maximise(model, 20, tolerance=tolerance)._replace(settled=best.settled)

    def select(self, best: Optimum) -> FilterOptimum:
        """Choose the terms, under a substep that is short enough for them.

        The substep is checked first too, since under one that is too long the search fits the solver's error.
        """
        patience, selection = self._patience(), None
        while selection is None or not patience.is_spent:
            finer = self._refined(best.model)
            start = best if finer is best.model else self.before_search(finer)
            if not np.isfinite(start.criterion):
                start = best
            if selection is not None and start is best:
                break
            checked = best.model
            best, selection = select_screened(self.scoring(start.model), start, patience)
            if best.model is checked:
                break
        if patience.is_spent:
            best, selection = best._replace(settled=False), replace(selection, is_abandoned=True)
        if not np.isfinite(best.criterion):
            raise FitError(_DIVERGED)
        return self.scored(best, selection)

    def _patience(self) -> Patience:
        """Allow the search some seconds of work, or a number of passes over the whole library if that is more."""
        passes = _SEARCH_PASSES * (self.problem.library.allowed.sum() + len(self.problem.known.free))
        return Patience(max(_SEARCH_WORK / sum(map(len, self.runs)), passes) / self.dt)

    def _refined(self, model: StateSpaceModel) -> StateSpaceModel:
        """Shorten the substep of `model` if that matters, or switch to implicit steps if it has become stiff."""
        if not model.stiff and (stable := substeps.with_stable_step(model, self.likelihood(model), self.dt)).stiff:
            return stable
        return substeps.refined(model, self.likelihood, self.dt, exacting=not self.problem.library.terms)

    def _without_extra_noise(self, model: StateSpaceModel) -> Optimum:
        """Take away the process noise that only served the start."""
        return self.maximise(model.with_parts(noise=constant_noise(self.problem, self.problem.noisy)))

    def with_law(self, best: Optimum) -> Optimum | None:
        """Fit the problem's noise law. Returns None if no variance is found to depend on anything."""
        return with_law(self.scoring(best.model), self.likelihood(best.model), best.model, self.smoothed(best)[0])

    def _with_variation(self, best: Optimum) -> Optimum:
        """Let the problem's parameters differ among the runs, starting from the fit in which they do not."""
        model = best.model
        coefficients = model.drift.free[model.drift.coefficients]
        by_name = {each.name: each for each in reversed(model.space.parameters) if each not in coefficients}
        for name in set(self.problem.vary) - set(by_name):
            raise ConfigError(f"In vary: {unknown('free parameter', name, sorted(by_name))}")
        names = list(dict.fromkeys(self.problem.vary))
        pairs = [list(map(names.index, pair)) for pair in self.problem.correlated]
        variation = RunVariation([by_name[name] for name in names], pairs)
        own = model.space.index(variation.varying)
        errors = uncertainty.standard_errors(best)[own] * np.sqrt(len(self.runs))
        sds = np.where(variation.is_logarithmic, _FIRST_EFFECT, np.hypot(_FIRST_EFFECT * model.values[own], errors))
        self.scales = NoiseScales({**self.scales.variances, **dict(zip(variation.symbols, sds**2, strict=False))})
        values = model.values.copy()  # a median of zero has no logarithm for the effects to act on
        values[own] = np.where(variation.is_logarithmic & (values[own] == 0), errors, values[own])
        model = model.at(values).with_parts(variation=variation)
        return self.maximise(model.with_values(variation, np.pad(sds, (0, len(pairs)))))

    def _no_readout_noise(self, standing: Standing[FilterOptimum]) -> Iterator[Candidate[FilterOptimum]]:
        """Propose a sensor without error, since a longer exposure with more readout error can look the same."""
        model = standing.best.model
        errors = [each for each in model.observation.free if each.role == "measurement_sd"]
        if "exposure" in model.observation.space.names and errors and self.problem.noisy.any():
            fit = partial(
                self._refitted, standing.best, model.with_parts(observation=model.observation.without(errors))
            )
            yield Candidate("readout error", lambda each: "some" if each.model.measurement_sd.any() else "none", fit)

    def smoothed(self, best: Optimum) -> tuple[Array, Array]:
        """Smooth the states, and return their means and covariances."""
        return smoothed(filtered(best.model, self.runs))

    def finished(self, best: Optimum) -> StateSpaceModel:
        """Give the model its covariance, and the step at which to simulate it."""
        model, noise, likelihood = best.model, best.model.noise, self.likelihood(best.model)
        points, values = likelihood.typical_points(model), model.values_of(noise)
        step = model.step if model.stiff else integration_step(model.drift, model.drift_values, points, self.dt)
        spread = 1.0 if noise.is_constant else dispersion(likelihood.standardized_residuals(model))
        if not model.observation.is_normal or len(likelihood.inputs.edges):
            best = uncertainty.with_observed_information(self.scoring(model).objective(model), best)
        model = uncertainty.with_covariance(best, likelihood.measurements, spread)
        step = noise.shortened(min(step, model.step), points, values)
        return replace(model, noise=noise.scaled_to(points, values), step=step)

    def estimate(self, found: FilterOptimum) -> Estimate:
        """Finish the fit: find its covariance, and what speaks against it."""
        uncertainty.require_determined(best := found.optimum)
        likelihood, model = self.likelihood(best.model), self.finished(best)
        deviance = float(likelihood.deviances(best.model, best.model.repeated(1))[0])
        warnings = uncertainty.undetermined_directions(best, model)
        if not best.settled:
            warnings.append(_UNSETTLED)
        return Estimate(
            problem=self.problem,
            runs=self.runs,
            model=model,
            selection=found.selection,
            likelihood="filter",
            likelihood_settings={"substep": likelihood.step},
            score=self.problem.score(model, found.score.key, deviance),
            decisions=found.decisions,
            warnings=tuple(warnings),
            run_parameters=uncertainty.run_parameters(model, self.runs),
        )
