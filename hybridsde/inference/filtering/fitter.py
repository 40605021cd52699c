"""Fit the values and the terms of a model by the filter, from a given start."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run, median_step
from hybridsde.errors import ConfigError, FitError, unknown
from hybridsde.inference.filtering import substeps
from hybridsde.inference.filtering.uncertainty import standard_errors
from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.inference.likelihoods.maximum import Optimum
from hybridsde.inference.likelihoods.varying import filter_likelihood
from hybridsde.inference.optimiser import NoiseScales
from hybridsde.inference.problem import Problem, Selection
from hybridsde.inference.scoring import FisherScoring
from hybridsde.inference.search.improve import Scored
from hybridsde.inference.search.score import Key
from hybridsde.inference.selection.by_likelihood import TRIAL_ITERATIONS, Patience
from hybridsde.inference.selection.screening import select_screened
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.variation import RunVariation

_SEARCH_WORK = 1e7  # rows times substeps times values, in fits of terms that gain little
_SEARCH_PASSES = 150
_FIRST_EFFECT = 0.3  # of a parameter's size
DIVERGED = (
    "The filter diverged. Remove outliers or try error=contaminated, give the physics priors or bounds, guard its "
    "roots as in sqrt(max(x, 0)), or lower degree."
)


@dataclass(frozen=True, kw_only=True)
class FilterOptimum(Scored):
    """An `optimum` of the filter's likelihood with its score, before its covariance is found."""

    optimum: Optimum
    selection: Selection


@dataclass
class FilterFit:
    """Fits models of a `problem` to some `runs`. Each model brings its own substep and its treatment of the inputs.

    Attributes:
        kind: makes the likelihood of the runs, for models like a given one.
    """

    problem: Problem
    runs: list[Run]
    scales: NoiseScales
    kind: Callable[[StateSpaceModel, list[Run]], FilterLikelihood] = filter_likelihood

    def __post_init__(self) -> None:
        self.dt = median_step(self.runs)
        self._likelihoods: dict[tuple[object, ...], FilterLikelihood] = {}

    def likelihood(self, model: StateSpaceModel) -> FilterLikelihood:
        """Build the likelihood under the model's substep.

        Only the last two are cached, since each holds a copy of the data.
        """
        if (key := (model.step, model.input_curve, model.variation, model.amplitude.any())) not in self._likelihoods:
            self._likelihoods = dict([*self._likelihoods.items()][-1:]) | {key: self.kind(model, self.runs)}
        return self._likelihoods[key]

    def scoring(self, model: StateSpaceModel, ridge: Array | None = None) -> FisherScoring:
        """Set up Fisher scoring under the model's substep. `ridge` is as in a `Selection`."""
        return FisherScoring(self.problem, self.likelihood(model), self.scales, ridge)

    def deviance(self, model: StateSpaceModel) -> float:
        """Return −2 ln L at the model's values."""
        return float(self.likelihood(model).deviances(model, model.repeated(1))[0])

    def maximise(self, model: StateSpaceModel) -> Optimum:
        """Find the best values near those of `model`."""
        return self.scoring(model).maximise(model)

    def before_search(self, model: StateSpaceModel) -> Optimum:
        """Fit the values, but by only a few steps if a search among terms follows, since that goes on fitting them."""
        library = self.problem.library
        if np.any(library.allowed & ~library.kept):
            return self.scoring(model).maximise(model, TRIAL_ITERATIONS)
        return self.maximise(model)

    def inputs_move(self) -> bool:
        """Tell whether an input changes between two times, and the drift or the noise may read it."""
        problem, library, known = self.problem, self.problem.library, self.problem.known
        moves = np.vstack([np.diff(run.filled_inputs(), axis=0)[np.diff(run.t) > 0] for run in self.runs]).any(axis=0)
        terms = compress(library.terms, np.ravel(library.allowed.any(axis=0)))
        rows = [*known.expressions, *terms, *problem.observation.averaged]
        names = {symbol.name for row in rows for symbol in row.free_symbols}
        reads_any = problem.law or library.with_constants or not known.is_symbolic
        return any(reads_any or name in names for name in compress(known.variables.inputs, np.ravel(moves)))

    def scored(self, best: Optimum, selection: Selection | None = None) -> FilterOptimum:
        """Give an optimum its score. By default its terms are the selection."""
        model, selection = best.model, selection or Selection(self.problem.library.support_of(best.model.drift.terms))
        scoring = self.scoring(model, selection.ridge)
        deviance = best.quadratic.deviance - scoring.objective(model).prior_deviance(model.values)
        score = self.problem.score(model, Key("filter", scoring.likelihood.count), float(deviance))
        return FilterOptimum(model=model, score=score, optimum=best, selection=selection)

    def refitted(self, best: FilterOptimum, model: StateSpaceModel, give_up_above: float = np.inf) -> FilterOptimum:
        """Fit `model`, which differs from `best` in something other than its terms."""
        found = self.scoring(model, best.selection.ridge).maximise(model, give_up_above=give_up_above)
        return self.scored(found, best.selection)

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
            raise FitError(DIVERGED)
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

    def without_extra_noise(self, model: StateSpaceModel) -> Optimum:
        """Take away the process noise that only served the start."""
        return self.maximise(model.with_parts(noise=self.problem.constant_noise(self.problem.noisy)))

    def with_variation(self, best: Optimum) -> Optimum:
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
        errors = standard_errors(best)[own] * np.sqrt(len(self.runs))
        sds = np.where(variation.is_logarithmic, _FIRST_EFFECT, np.hypot(_FIRST_EFFECT * model.values[own], errors))
        of_effects = dict(zip(variation.symbols, sds**2, strict=False))
        self.scales = replace(self.scales, variances={**self.scales.variances, **of_effects})
        values = model.values.copy()  # a median of zero has no logarithm for the effects to act on
        values[own] = np.where(variation.is_logarithmic & (values[own] == 0), errors, values[own])
        model = model.at(values).with_parts(variation=variation)
        return self.maximise(model.with_values(variation, np.pad(sds, (0, len(pairs)))))
