"""Fit and select a model for its forecasts up to a horizon."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run, median_step
from hybridsde.data.sampling import stretches
from hybridsde.errors import FitError
from hybridsde.inference.free_run.uncertainty import rollout_covariance
from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.inference.likelihoods.maximum import Maximisable, Optimum, maximise
from hybridsde.inference.likelihoods.rollout import FEWEST_ERRORS, RolloutLikelihood, shapes_forecasts
from hybridsde.inference.optimiser import NoiseScales
from hybridsde.inference.problem import Estimate, Problem, Selection
from hybridsde.inference.scoring import FisherScoring
from hybridsde.inference.search.improve import Decision
from hybridsde.inference.search.score import Key
from hybridsde.inference.selection.by_likelihood import select_terms
from hybridsde.inference.starts.filter import blank_model
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.variables import Variables
from hybridsde.progress import expecting, progress

_SEARCH_ROWS, _FINAL_ROWS, _NOISE_ROWS = 12_000, 200_000, 3000
MOST_COUNTED = 250  # independent errors, with which a term must lower their RMS by about 3%
_SHORTEST_HORIZON = 8
_MOST_HALVINGS = 5  # of the step between rows
_ROUNDS = 3
_PASSES = 150  # Gauss–Newton steps of the starting model that take as long as a whole fit
_MOST_WORK = 2e10  # errors times the square of the candidates
_DIVERGED = (
    "The model's forecasts diverge, even from a linear start. Lower horizon or degree, or give the physics bounds."
)


def affordable_degree(variables: Variables, runs: list[Run], degree: int) -> int:
    """Lower `degree`, as far as to 1, until a Gauss–Newton step over all its monomials takes about a second."""
    errors = min(sum(map(len, runs)), _SEARCH_ROWS) * len(variables.columns)
    read = len(variables.names) - len(variables.hidden) - 1
    while degree > 1 and errors * (variables.learned.sum() * math.comb(read + degree, degree)) ** 2 > _MOST_WORK:
        degree -= 1
    return degree


def fit_for_horizon(problem: Problem, runs: list[Run], start: StateSpaceModel, horizon: int) -> Estimate:
    """Lengthen the forecasts of a one-step fit by degrees, and select the terms for those of `horizon` rows.

    A long horizon has many poor optima among the sets of terms too, so they are first selected for a shorter one.
    That choice stands if the whole horizon leaves so few independent errors that any terms could match them.
    """
    given, problem, start = problem, problem.folded(), problem.fold(start)
    scales, whole = NoiseScales.of(blank_model(problem, runs)), bool(problem.initial.stated)
    fit, model = HorizonFit(runs, horizon, scales, whole), replace(start, euler_step=None)
    with expecting(fit.expected_seconds(model)):
        if np.any(problem.library.allowed & ~problem.library.kept) and len(fit.horizon_schedule) > 1:
            shorter = HorizonFit(runs, fit.horizon_schedule[-2], scales, whole)
            model, selection = shorter.select(problem, shorter.lengthen(model))
            model = fit.lengthen(model, fit.horizon_schedule[-1:])
            if fit.likelihood(model).count > FEWEST_ERRORS:
                model, selection = fit.select(problem, model)
        else:
            model, selection = fit.select(problem, fit.lengthen(model))
        found = fit.estimate(problem, fit.polish(model) if selection.ridge is None else model, selection)
    return replace(found, problem=given, model=given.unfold(found.model))


class HorizonFit:
    """The stages of a fit by the rollout likelihood. All but the last two work on a sample of the runs.

    That is of `whole` runs if asked, as it must be where initial values are stated.
    """

    def __init__(self, runs: list[Run], horizon: int, scales: NoiseScales, whole: bool = False) -> None:
        self.horizon, self.scales, self.dt = min(horizon, max(map(len, runs)) - 1), scales, median_step(runs)
        length = max(3 * self.horizon, 1500)
        self.sample, self.runs = (stretches(runs, rows, length, whole) for rows in (_SEARCH_ROWS, _FINAL_ROWS))
        self.all_runs = runs
        self._built = lru_cache(maxsize=2)(partial(RolloutLikelihood, runs=self.sample, most=MOST_COUNTED))

    def likelihood(self, model: StateSpaceModel, horizon: int | None = None) -> RolloutLikelihood:
        """Build the rollout likelihood of the sample, with the gains of `model`. That takes a pass of the filter."""
        return self._built(model, horizon=horizon or self.horizon)

    def expected_seconds(self, model: StateSpaceModel) -> float:
        """Reckon the length of the fit by timing one step, whose cost depends on the equations as much as on sizes."""
        with np.errstate(all="ignore"):
            likelihood, began = self.likelihood(model, self.horizon_schedule[0]), time.process_time()
            likelihood.quadratic(model, np.empty(0))
        return _PASSES * (time.process_time() - began)

    def ridge(self, model: StateSpaceModel) -> Array:
        """Give each value the 1/sd of a further prior that shrinks it towards zero. By default there is none."""
        return np.zeros(len(model.space))

    def maximise(
        self, likelihood: Maximisable, model: StateSpaceModel, steps: int = 60, give_up_above: float = np.inf
    ) -> Optimum:
        """Fit the values, in at most so many `steps`. `give_up_above` is as in `Objective.minimise`."""
        return maximise(likelihood, model, self.scales, steps, self.ridge(model), give_up_above=give_up_above)

    def fit_noise(self, model: StateSpaceModel) -> Optimum:
        """Fit the noise and the measurement error by the filter, with the drift held."""
        likelihood = FilterLikelihood(model, stretches(self.runs, _NOISE_ROWS, 500, bool(model.initial.stated)))
        return maximise(likelihood, model, self.scales, 25, free=~shapes_forecasts(model), tolerance=0.5)

    def with_noise(self, model: StateSpaceModel) -> StateSpaceModel:
        """Fit the noise again, since it sets the gains with which a forecast reads its history."""
        found = self.fit_noise(model)
        return found.model if np.isfinite(found.criterion) else model

    @property
    def horizon_schedule(self) -> list[int]:
        """Horizons that grow fourfold up to the whole one."""
        return [self.horizon // 4**k for k in range(11, -1, -1) if k == 0 or self.horizon // 4**k >= _SHORTEST_HORIZON]

    def select(self, problem: Problem, model: StateSpaceModel) -> tuple[StateSpaceModel, Selection]:
        """Choose the terms and the inputs' curve in turn, until both stay.

        The terms come first, since a start may have many. They are sought again only if the likelihood has changed.
        """
        best, selection = None, Selection(problem.library.kept)
        for _ in progress(range(_ROUNDS), "Selecting terms for the horizon"):
            before, model = best, self.choose_step(self.with_noise(model))
            model = self.choose_input_curve(model, problem.input_curves) if before else model
            scoring = FisherScoring(problem, self.likelihood(model), self.scales)
            start = scoring.maximise(model)
            if before and model.input_curve != before.model.input_curve:
                before = None  # which was another likelihood
            if before and abs(start.criterion - before.criterion) < 1:
                return before.model, selection
            best, selection = select_terms(scoring, start)
            model = best.model
            if before and model.drift.terms == before.model.drift.terms:
                break
        return model, selection

    def lengthen(self, model: StateSpaceModel, horizon_schedule: list[int] | None = None) -> StateSpaceModel:
        """Fit for each of the `horizon_schedule` from the last, because a long horizon has many poor optima."""
        for horizon in progress(horizon_schedule or self.horizon_schedule, "Lengthening the forecasts"):
            likelihood = self.likelihood(model, horizon)
            found = self.maximise(likelihood, model, 30)
            if not np.isfinite(found.criterion):
                found = self.maximise(likelihood, self._linearised(model, likelihood), 30)
            if not np.isfinite(found.criterion):
                raise FitError(_DIVERGED)
            model = self.with_noise(found.model) if horizon < self.horizon else found.model
        return model

    def _linearised(self, model: StateSpaceModel, likelihood: RolloutLikelihood) -> StateSpaceModel:
        """Replace the sparse terms by the best fit of their linear ones, which cannot diverge in finite time."""
        drift, points = model.drift, likelihood.typical_points(model)
        columns, coefficients = drift.term_tape(points, model.drift_values), np.zeros(len(drift.terms))
        states = np.array([term.state for term in drift.terms])
        symbols = model.variables.symbols
        is_linear = np.array([term.expression == 1 or term.expression in symbols for term in drift.terms], dtype=bool)
        for state in set(states[is_linear]):
            own, kept = states == state, (states == state) & is_linear
            coefficients[kept] = np.linalg.lstsq(columns[kept].T, model.coefficients[own] @ columns[own])[0]
        values = model.values.copy()
        values[drift.coefficients] = coefficients
        return model.at(values)

    def choose_step(self, model: StateSpaceModel) -> StateSpaceModel:
        """Take the longest substep whose halving changes the forecasts by under a tenth of their error."""
        errors = np.empty(0)
        for step in self.dt / 2.0 ** np.arange(_MOST_HALVINGS + 1):
            finer = replace(model, step=float(step))
            with suppress(FitError), np.errstate(all="ignore"):  # a long step may be unstable
                finer_errors = self.likelihood(finer).errors(finer)
                if errors.size and np.all((finer_errors - errors).std(axis=0) <= 0.1 * finer_errors.std(axis=0)):
                    break
                model, errors = finer, finer_errors
        return model

    def choose_input_curve(self, model: StateSpaceModel, curves: Mapping[str, float]) -> StateSpaceModel:
        """Take that of the inputs' `curves` which forecasts best, given their costs."""
        if not model.variables.inputs or model.delays:  # a delay was found under the present curve
            return model
        count, criteria = self.likelihood(model).count, dict[StateSpaceModel, float]()
        for curve in sorted(curves, key=lambda name: name != model.input_curve.name):
            with suppress(FitError):
                trial = model if curve == model.input_curve.name else model.with_input_curve(curve)
                likelihood = self.likelihood(trial)
                likelihood.count = count
                found = self.maximise(likelihood, trial, 6, min(criteria.values(), default=np.inf) - curves[curve])
                criteria[found.model] = found.criterion + curves[curve]
        return min(criteria, key=criteria.__getitem__)

    def polish(self, model: StateSpaceModel, steps: int = 30) -> StateSpaceModel:
        """Fit the values to all the runs."""
        model = self.choose_step(self.with_noise(model))
        found = self.maximise(RolloutLikelihood(model, self.runs, self.horizon), model, steps)
        if not np.isfinite(found.criterion):
            raise FitError(_DIVERGED)
        return found.model

    def estimate(self, problem: Problem, model: StateSpaceModel, selection: Selection) -> Estimate:
        """Finish the fit: find the model's noise and its covariance."""
        noise = self.fit_noise(model)
        model = rollout_covariance(noise, RolloutLikelihood(noise.model, self.runs, self.horizon), self.ridge(model))
        reason = f"it starts the forecasts of up to {self.horizon:,} rows for which the drift was fitted"
        return self.scored_by_filter(problem, model, selection, reason)

    def scored_by_filter(self, problem: Problem, model: StateSpaceModel, selection: Selection, reason: str) -> Estimate:
        """Give a finished model the filter's likelihood, which compares with that of any other fit."""
        likelihood = FilterLikelihood(model, self.all_runs)
        deviance = float(likelihood.deviances(model, model.repeated(1))[0])
        return Estimate(
            problem=problem,
            runs=self.all_runs,
            model=model,
            selection=selection,
            likelihood="filter",
            likelihood_settings={"substep": model.step},
            score=problem.score(model, Key("filter", likelihood.count), deviance),
            decisions=(Decision("likelihood", "filter", reason=reason),),
        )
