"""A fit by the filter likelihood, from first guesses to an `Estimate`."""

from dataclasses import replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.inputs import InputCurve
from hybridsde.data.run import Run, median_step
from hybridsde.errors import FitError
from hybridsde.inference.filtering.jumps import add_jumps, prune_jumps, require_plain_sensors
from hybridsde.inference.filtering.law import with_law
from hybridsde.inference.filtering.memory import fit_memory, stationary, with_memory
from hybridsde.inference.filtering.starts import blank_model, first_guesses
from hybridsde.inference.filtering.uncertainty import require_determined, with_covariance
from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.inference.optimiser import NoiseScales
from hybridsde.inference.problem import Estimate, Problem, Selection
from hybridsde.inference.scoring import FisherScoring, Optimum
from hybridsde.inference.selection.by_likelihood import select_terms
from hybridsde.inference.selection.variance_terms import dispersion
from hybridsde.inference.zero_order_hold import SMOOTH_COST, zero_order_hold_cost
from hybridsde.model.drift import integration_step
from hybridsde.model.model import StateSpaceModel
from hybridsde.progress import progress
from hybridsde.solvers.smoother import filtered, smoothed

_PILOT_ROWS, _MEMORY_ROWS = 3000, 20_000
_CLEARLY_BETTER = 100  # in the criterion
_STARTS_TRIED = 3
_TRIAL_ITERATIONS = 8
_MOST_SUBSTEPS = 32
_CONVERGED = 1.0  # the χ² by which halving the substep may change the innovations
_DIVERGED = (
    "The filter diverged. Remove outliers, give the physics priors or bounds, guard its roots as in "
    "sqrt(max(x, 0)), or lower degree."
)
_UNSETTLED = "The filter's fit did not settle, so the data may not determine this model. Give priors or bounds."


def fit_by_filter(problem: Problem, runs: list[Run]) -> Estimate:
    """Start on the first rows, then fit all of them with any memory and jumps, select terms, and add any noise law."""
    if problem.jumps:
        require_plain_sensors(problem.observation)
    whole, best = _started(problem.white or problem, runs)
    whole, best, doubts = _with_memory(problem, whole, best) if problem.white else (whole, best, [])
    if problem.jumps:
        best = add_jumps(whole.scoring(best.model), whole.likelihood(best.model), best)
    best, selection = whole.select(best)
    if runs[0].inputs.size and not best.model.held_inputs:
        smooth = whole.maximise(replace(best.model, smooth_inputs=True))
        if smooth.criterion + SMOOTH_COST < best.criterion:
            best, selection = whole.select(smooth)
    if problem.law and (lawful := whole.with_law(best)):
        best, selection = whole.select(lawful)
    if problem.jumps:
        best = prune_jumps(whole.scoring(best.model), whole.likelihood(best.model), best)
    require_determined(best)
    found = whole.estimate(best, selection)
    return replace(found, doubts=(*found.doubts, *doubts))


def _started(problem: Problem, runs: list[Run]) -> tuple["FilterFit", Optimum]:
    blank, scales = blank_model(problem, runs)
    pilot, inputs = FilterFit(problem, _first_rows(runs, _PILOT_ROWS), scales), np.concatenate([r.inputs for r in runs])
    trials = [pilot.start(replace(blank, held_inputs=held)) for held in ([True, False] if inputs.size else [True])]
    start = min(trials, key=lambda trial: trial.criterion + zero_order_hold_cost(inputs, trial.model.held_inputs))
    whole = FilterFit(problem, runs, scales)
    best = whole.maximise(start.model)
    if not np.isfinite(best.criterion):  # a start that suits the first rows may not suit the rest
        best = whole.maximise(whole.start(replace(blank, held_inputs=start.model.held_inputs)).model)
    return whole, best


def _with_memory(problem: Problem, white: "FilterFit", best: Optimum) -> tuple["FilterFit", Optimum, list[str]]:
    """Go on from the fit with white noise, or stay with it if memory does not pay for its parameters."""
    start = with_memory(problem, best.model, white.dt)
    pilot, whole = (
        FilterFit(problem, each, white.scales) for each in (_first_rows(white.runs, _MEMORY_ROWS), white.runs)
    )
    found, doubts = fit_memory(pilot.scoring, pilot.likelihood(start), start)
    found = whole.maximise(stationary(found.model))
    cost = len(start.variables.remembering) * np.log(white.likelihood(best.model).count)
    if not found.criterion + cost + _CLEARLY_BETTER < best.criterion:
        best = white.select(best)[0]
    return (whole, found, doubts) if found.criterion + cost < best.criterion else (white, best, [])


def _first_rows(runs: list[Run], most: int) -> list[Run]:
    """Up to `most` rows, from the beginnings of runs spread over the data."""
    length = min(max(most // len(runs), 500), max(map(len, runs)))
    return [run[:length] for run in runs[:: max(len(runs) * length // most, 1)]]


class FilterFit:
    """The stages of a fit to some runs. Each model brings its own substep and its treatment of the inputs."""

    def __init__(self, problem: Problem, runs: list[Run], scales: NoiseScales) -> None:
        self.problem, self.runs, self.scales, self.dt = problem, runs, scales, median_step(runs)
        self._likelihoods: dict[tuple[float, InputCurve], FilterLikelihood] = {}

    def likelihood(self, model: StateSpaceModel) -> FilterLikelihood:
        """The likelihood under the model's substep. The last two are kept, since each holds a copy of the data."""
        if (key := (model.step, model.input_curve)) not in self._likelihoods:
            self._likelihoods = dict([*self._likelihoods.items()][-1:]) | {key: FilterLikelihood(model, self.runs)}
        return self._likelihoods[key]

    def scoring(self, model: StateSpaceModel) -> FisherScoring:
        """Fisher scoring under the model's substep."""
        return FisherScoring(self.problem, self.likelihood(model), self.scales)

    def maximise(self, model: StateSpaceModel) -> Optimum:
        """The best values near those of `model`."""
        return self.scoring(model).maximise(model)

    def start(self, blank: StateSpaceModel) -> Optimum:
        """The best of a few first guesses after a few steps each, with a substep that can integrate it."""
        hidden = bool(blank.variables.hidden)
        blank = replace(blank, step=self.dt / self._first_substeps(blank))
        scoring, best = self.scoring(blank), None
        guesses = first_guesses(scoring, self.likelihood(blank), blank)[: None if hidden else _STARTS_TRIED]
        for guess in progress(guesses, "Trying first guesses"):
            bar = best.criterion if best and not hidden else np.inf
            found = scoring.maximise(guess, _TRIAL_ITERATIONS * (4 if hidden else 1), bar)
            best = found if best is None or found.criterion < best.criterion else best
        if best is None or not np.isfinite(best.criterion):
            raise FitError(_DIVERGED)
        if hidden:
            best = self._with_hidden_extent(best)
        step = max(self._integration_step(best.model, 1.5), self.dt / _MOST_SUBSTEPS)
        return best._replace(model=replace(best.model, step=step))

    def _first_substeps(self, blank: StateSpaceModel) -> int:
        """From how far the states move in a step, before there is any drift to ask."""
        inputs, measured = self.likelihood(blank).inputs, slice(len(blank.variables.measured))
        moves = np.diff(inputs.guesses[:, measured], axis=0)[inputs.substeps[1:] > 0] / blank.extent[1, measured]
        return int(np.clip(np.ceil(3 * np.sqrt(np.nanmean(moves**2, axis=0)).max(initial=0)), 1, 4))

    def _integration_step(self, model: StateSpaceModel, per_time_scale: float) -> float:
        points = self.likelihood(model).typical_points(model)
        return integration_step(model.drift, model.drift_values, points, self.dt, per_time_scale)

    def _with_hidden_extent(self, best: Optimum) -> Optimum:
        """Centre a hidden state's prior where the runs are estimated to start."""
        model, inputs = best.model, self.likelihood(best.model).inputs
        means, covariances = self.smoothed(best)
        starts = inputs.substeps[inputs.data_rows] == 0
        spread = np.sqrt(means.var(axis=0) + np.median(np.einsum("kii->ki", covariances), axis=0))
        hidden = np.isin(model.variables.states, model.variables.hidden)
        extent = np.where(hidden, [means[starts].mean(axis=0), spread], model.extent)
        found = self.maximise(replace(model, extent=extent))
        return found if np.isfinite(found.criterion) else best

    def select(self, best: Optimum) -> tuple[Optimum, Selection]:
        """Choose the terms, under a substep that is short enough for them."""
        best, selection = select_terms(self.scoring(best.model), best)
        while (finer := self._refined(best.model)) is not best.model:
            best, selection = select_terms(self.scoring(finer), self.maximise(finer))
        if not np.isfinite(best.criterion):
            raise FitError(_DIVERGED)
        return best, selection

    def _refined(self, model: StateSpaceModel) -> StateSpaceModel:
        """`model` with a substep that is short enough not to matter."""
        errors, _ = self.likelihood(model).innovations(model)
        while model.step > 1.5 * self.dt / _MOST_SUBSTEPS:
            finer = replace(model, step=model.step / 2)
            finer_errors, variances = self.likelihood(finer).innovations(finer)
            if not np.sum((finer_errors - errors) ** 2 / variances) > _CONVERGED:
                break
            model, errors = finer, finer_errors
        return model

    def with_law(self, best: Optimum) -> Optimum | None:
        """The fit with the problem's noise law. None if no variance is found to depend on anything."""
        return with_law(self.scoring(best.model), self.likelihood(best.model), best.model, self.smoothed(best)[0])

    def smoothed(self, best: Optimum) -> tuple[Array, Array]:
        """The means and the covariances of the states."""
        return smoothed(filtered(self.finished(best), self.runs))

    def finished(self, best: Optimum) -> StateSpaceModel:
        """The model with its covariance, and with the step at which to simulate it."""
        likelihood, noise = self.likelihood(best.model), best.model.noise
        spread = 1.0 if noise.is_constant else dispersion(likelihood.standardized_residuals(best.model))
        model, points = with_covariance(best, likelihood.measurements, spread), likelihood.typical_points(best.model)
        values, step = model.values_of(noise), min(model.step, self._integration_step(best.model, 3))
        return replace(model, noise=noise.scaled_to(points, values), step=noise.shortened(step, points, values))

    def estimate(self, best: Optimum, selection: Selection) -> Estimate:
        """The result of the fit."""
        likelihood, model = self.likelihood(best.model), self.finished(best)
        deviance = float(likelihood.deviances(best.model, best.model.repeated(1))[0])
        return Estimate(
            *(model, selection, "filter", likelihood.count, deviance),
            criterion=deviance + self.problem.penalty(model, selection.support, likelihood.count),
            doubts=() if best.settled else (_UNSETTLED,),
            likelihood_settings={"substep": likelihood.step},
        )
