"""A fit by the filter likelihood, from first guesses to an `Estimate`."""

from dataclasses import replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run, median_step
from hybridsde.errors import FitError
from hybridsde.inference.filtering.guess import Guess, NoiseForm
from hybridsde.inference.filtering.law import with_law
from hybridsde.inference.filtering.likelihood import Likelihood
from hybridsde.inference.filtering.scoring import Optimum, Scorer
from hybridsde.inference.filtering.starts import blank_guess, first_guesses
from hybridsde.inference.filtering.uncertainty import error_root, noise_of, require_determined
from hybridsde.inference.law_fit import law_cost
from hybridsde.inference.problem import Estimate, Problem, Selection
from hybridsde.inference.selection.by_likelihood import select_terms
from hybridsde.inference.selection.variance_terms import dispersion
from hybridsde.inference.zero_order_hold import zero_order_hold_cost
from hybridsde.model.equations import Equations, integration_step
from hybridsde.model.model import Model
from hybridsde.progress import progress
from hybridsde.solvers.filter_inputs import filter_inputs
from hybridsde.solvers.smoother import filtered, smoothed

_PILOT_ROWS = 3000
_STARTS_TRIED = 3
_TRIAL_ITERATIONS = 8
_MOST_SUBSTEPS = 32
_CONVERGED = 1.0  # the χ² by which halving the substep may change the innovations
_PROCESS_FLOOR = 1e-9  # of the variance of the data's steps: below it lies the solver's own error
_MEASUREMENT_FLOOR = 1e-12
_DIVERGED = (
    "The filter diverged. Remove outliers, give the physics priors or bounds, guard its roots as in "
    "sqrt(max(x, 0)), or lower degree."
)
_UNSETTLED = "The filter's fit did not settle, so the data may not determine this model. Give priors or bounds."


def fit_by_filter(problem: Problem, runs: list[Run], measurement_sd: Array) -> Estimate:
    """`measurement_sd` has an entry for each measured state: NaN where it is to be estimated."""
    variables = problem.known.variables
    blank = blank_guess(problem, runs, NoiseForm(problem.noise_kind, variables.noisy, measurement_sd**2))
    pilot = _first_rows(runs, _PILOT_ROWS)
    trials = [_Setting(problem, pilot, blank, held).start() for held in ([True, False] if variables.inputs else [True])]
    inputs = np.concatenate([run.inputs for run in runs])
    setting, start = min(
        trials, key=lambda trial: trial[1].criterion + zero_order_hold_cost(inputs, trial[0].held_inputs)
    )
    setting = _Setting(problem, runs, blank, setting.held_inputs, setting.step)
    best = setting.scorer.maximise(start.guess)
    if not np.isfinite(best.criterion):  # a start that suits the first rows may not suit the rest
        setting, best = setting.start()
    setting, best, selection = _selected(setting, best)
    if problem.law and (lawful := with_law(setting.scorer, best.guess, setting.smoothed(best)[0])):
        setting = _Setting(problem, runs, lawful.guess, setting.held_inputs, setting.step)
        setting, best, selection = _selected(setting, lawful)
    require_determined(best)
    return setting.estimate(best, selection)


def _selected(setting: "_Setting", best: Optimum) -> tuple["_Setting", Optimum, Selection]:
    """The terms, under a substep that is short enough for them."""
    best, selection = select_terms(setting.scorer, best)
    while (finer := setting.refined(best.guess)) is not setting:
        setting = finer
        best, selection = select_terms(setting.scorer, setting.scorer.maximise(best.guess))
    if not np.isfinite(best.criterion):
        raise FitError(_DIVERGED)
    return setting, best, selection


def _first_rows(runs: list[Run], most: int) -> list[Run]:
    """Up to `most` rows, from the beginnings of runs spread over the data."""
    length = min(max(most // len(runs), 500), max(map(len, runs)))
    return [run[:length] for run in runs[:: max(len(runs) * length // most, 1)]]


class _Setting:
    """The data as a track, with a substep and a treatment of the inputs."""

    def __init__(
        self, problem: Problem, runs: list[Run], blank: Guess, held_inputs: bool, step: float | None = None
    ) -> None:
        self.problem, self.runs, self.blank, self.held_inputs = problem, runs, blank, held_inputs
        self.dt = median_step(runs)
        self.step = step or self.dt
        self.likelihood = Likelihood(filter_inputs(runs, problem.known.variables, self.step, held_inputs))
        floors = blank.roughness[: blank.form.measurement.stop] * _MEASUREMENT_FLOOR
        floors[blank.form.process] = blank.roughness[blank.form.process] * _PROCESS_FLOOR
        self.scorer = Scorer(problem, self.likelihood, floors)

    def _with_step(self, step: float) -> "_Setting":
        return _Setting(self.problem, self.runs, self.blank, self.held_inputs, step)

    def start(self) -> tuple["_Setting", Optimum]:
        """The best of a few first guesses after a few steps each, and a setting that can integrate it."""
        hidden = bool(self.problem.known.variables.hidden)
        setting = self._with_step(self.dt / self._first_substeps())
        guesses = first_guesses(setting.scorer, self.runs, self.blank)[: None if hidden else _STARTS_TRIED]
        best: Optimum | None = None
        for guess in progress(guesses, "Trying first guesses"):
            bar = best.criterion if best and not hidden else np.inf
            found = setting.scorer.maximise(guess, _TRIAL_ITERATIONS * (4 if hidden else 1), bar)
            best = found if best is None or found.criterion < best.criterion else best
        if best is None or not np.isfinite(best.criterion):
            raise FitError(_DIVERGED)
        if hidden:
            best = setting._with_hidden_extent(best)
        return self._with_step(setting._stable_step(best.guess)), best

    def _first_substeps(self) -> int:
        """From how far the states move in a step, before there is any drift to ask."""
        track, measured = self.likelihood.track, slice(len(self.blank.form.given))
        moves = np.diff(track.guesses[:, measured], axis=0)[track.substeps[1:] > 0] / self.blank.extent[1, measured]
        return int(np.clip(np.ceil(3 * np.sqrt(np.nanmean(moves**2, axis=0)).max()), 1, 4))

    def _stable_step(self, guess: Guess) -> float:
        return max(
            integration_step(guess.drift, guess.values, self.likelihood.typical_points(guess), self.dt, 1.5),
            self.dt / _MOST_SUBSTEPS,
        )

    def _with_hidden_extent(self, best: Optimum) -> Optimum:
        """Centre a hidden state's prior where the runs are estimated to start."""
        variables = self.problem.known.variables
        means, covariances = self.smoothed(best)
        starts = self.likelihood.track.substeps == 0
        spread = np.sqrt(means.var(axis=0) + np.median(np.einsum("kii->ki", covariances), axis=0))
        hidden = np.isin(variables.states, variables.hidden)
        extent = np.where(hidden, [means[starts].mean(axis=0), spread], best.guess.extent)
        found = self.scorer.maximise(replace(best.guess, extent=extent))
        return found if np.isfinite(found.criterion) else best

    def refined(self, guess: Guess) -> "_Setting":
        """A setting whose substep is short enough not to matter for `guess`."""
        setting, (errors, _) = self, self.likelihood.innovations(guess)
        while setting.step > 1.5 * self.dt / _MOST_SUBSTEPS:
            finer = setting._with_step(setting.step / 2)
            finer_errors, variances = finer.likelihood.innovations(guess)
            if not np.sum((finer_errors - errors) ** 2 / variances) > _CONVERGED:
                break
            setting, errors = finer, finer_errors
        return setting

    def smoothed(self, best: Optimum) -> tuple[Array, Array]:
        return smoothed(filtered(Model(self.equations(best)), self.runs))

    def equations(self, best: Optimum) -> Equations:
        guess, points = best.guess, self.likelihood.typical_points(best.guess)
        of_values, of_noise = np.split(error_root(best, self.likelihood.scored.sum()), [len(guess.values)])
        step = min(self.step, integration_step(guess.drift, guess.values, points, self.dt))
        noise = noise_of(guess, of_noise, dispersion(self.likelihood.scores(guess)))
        found = Equations(
            guess.drift, guess.values, of_values @ of_values.T, noise, guess.extent, step, self.held_inputs
        )
        return found.with_law(noise.law, points) if noise.law else found

    def estimate(self, best: Optimum, selection: Selection) -> Estimate:
        equations, count = self.equations(best), self.scorer.count
        deviance = float(self.likelihood.deviances([best.guess])[0])
        cost = self.problem.known.prior_deviance(equations.physics_values) + law_cost(equations.noise.law, count)
        return Estimate(
            *(
                equations,
                selection,
                "filter",
                count,
                deviance,
                deviance + cost + self.scorer.penalty(selection.support),
            ),
            doubts=() if best.settled else (_UNSETTLED,),
            substep=self.step,
        )
