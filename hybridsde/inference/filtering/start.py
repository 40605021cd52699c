"""The optima that a fit by the filter starts from: refined first guesses, or the best of many random ones."""

from dataclasses import replace

import numpy as np

from hybridsde.data.sampling import one_in, stretches
from hybridsde.errors import FitError
from hybridsde.inference.filtering import optima, substeps
from hybridsde.inference.filtering.fitter import DIVERGED, FilterFit
from hybridsde.inference.likelihoods.maximum import Optimum
from hybridsde.inference.search import costs
from hybridsde.inference.starts.drawn import drawn_starts
from hybridsde.inference.starts.filter import needs_search, noise_options, regressed_starts
from hybridsde.model.model import StateSpaceModel
from hybridsde.progress import progress
from hybridsde.solvers.smoother import filtered, smoothed

_STARTS_TRIED = 3
_TRIAL_ITERATIONS = 8
_TRIAL_ROWS, _TRIAL_STRETCHES = 1000, 4  # measured rows, on which first guesses are compared
_DRAWS = 384
_SEARCH_RUNS = 20  # or up to twice as many, of a study with more
_SEARCH_ROWS = 20_000  # the starts of a search, times the rows that each reads
_MOST_RIVALS = 3


def best_starts(fit: FilterFit, blank: StateSpaceModel, thorough: bool = False) -> list[Optimum]:
    """Find the best start and any that rival it, each with its treatment of the inputs and a stable substep.

    First guesses are compared on a sample of the rows, unless `thorough`, or the inputs' treatment is to be chosen.
    """
    longest = fit.problem.start.step if fit.problem.start else np.inf
    first, *others = fit.problem.first_curves[: 1 + fit.inputs_move()]
    blank = replace(blank, step=min(substeps.first_step(blank, fit.likelihood(blank), fit.dt), longest))
    if needs_search(fit.problem):
        by_curve = [_searched(fit, blank)]
        by_curve += [[fit.maximise(each.model.with_input_curve(curve)) for each in by_curve[0]] for curve in others]
    else:
        judge = fit if thorough or others else _on_sample(fit, blank)
        by_curve = [[_regressed(fit, blank.with_input_curve(curve), judge)] for curve in (first, *others)]

    def score(own: list[Optimum]) -> float:
        return min(each.criterion for each in own) + fit.problem.input_curves[own[0].model.input_curve.name]

    def with_stable_step(start: Optimum) -> Optimum:
        model = substeps.with_stable_step(start.model, fit.likelihood(start.model), fit.dt)
        return start._replace(model=replace(model, step=min(model.step, longest)))

    if not (found := optima.without_repeats(min(by_curve, key=score))):
        raise FitError(DIVERGED)
    return [with_stable_step(each) for each in found if each.criterion < found[0].criterion + 2 * costs.CLOSE]


def _on_sample(fit: FilterFit, blank: StateSpaceModel) -> FilterFit:
    """Set up the fit to a few stretches of the runs. If those would miss a column, keep all the rows."""
    rows = _TRIAL_ROWS * sum(map(len, fit.runs)) // fit.likelihood(blank).count
    runs = stretches(fit.runs, rows, rows // _TRIAL_STRETCHES, bool(blank.initial.stated))
    measured, sampled = (np.isfinite(np.vstack([run.values for run in own])).any(axis=0) for own in (fit.runs, runs))
    return replace(fit, runs=runs) if runs is not fit.runs and np.array_equal(measured, sampled) else fit


def _regressed(fit: FilterFit, blank: StateSpaceModel, judge: FilterFit) -> Optimum:
    """Take a few steps by `judge` from each of a few first guesses, and keep the best.

    The guesses' order says little where those steps gain far more than lies between them, so more are then tried.
    If all diverge, the physics may be stiff, so they are tried again with implicit steps.
    """
    scoring, best = judge.scoring(blank), None
    guesses = regressed_starts(scoring, fit.runs, blank)
    for place, (guess, criterion) in enumerate(progress(guesses, "Trying first guesses")):
        if best and place >= _STARTS_TRIED and criterion - guesses[0][1] > (guesses[0][1] - best.criterion) / 2:
            break
        found = scoring.maximise(guess, _TRIAL_ITERATIONS, best.criterion if best else np.inf)
        best = found if best is None or found.criterion < best.criterion else best
    if best is None and blank.stiff:
        raise FitError(DIVERGED)
    return best or _regressed(fit, replace(blank, stiff=True, step=fit.dt), judge)


def _searched(fit: FilterFit, blank: StateSpaceModel) -> list[Optimum]:
    """Search for the best optima from random starts. An ODE takes implicit steps, since a start may be stiff.

    So does an SDE, if every start diverges without them.
    """
    blank = replace(blank, stiff=blank.stiff or not fit.problem.noisy.any())
    places = one_in(max(len(fit.runs) // _SEARCH_RUNS, 1), np.arange(len(fit.runs)))
    some = FilterFit(fit.problem, [fit.runs[place] for place in places], fit.scales, fit.kind)
    scoring, likelihood = some.scoring(blank), some.likelihood(blank)
    options = noise_options(scoring, blank)[:6] if fit.problem.noisy.any() else blank.repeated(1)
    starts = drawn_starts(likelihood, blank, options, _DRAWS, np.random.default_rng(fit.problem.seed))
    found = optima.distinct_optima(scoring, starts, min(_SEARCH_ROWS // len(likelihood.inputs.measured), _DRAWS))
    if not found and blank.stiff:
        raise FitError(DIVERGED)
    if not found:
        return _searched(fit, replace(blank, stiff=True, step=fit.dt))
    found = [with_hidden_extent(some, each) for each in found[: 1 + _MOST_RIVALS]]
    if len(some.runs) == len(fit.runs):
        return found
    hopeless = min(each.criterion for each in found) + costs.CLEARLY_BETTER
    return [with_hidden_extent(fit, fit.maximise(each.model)) for each in found if each.criterion < hopeless]


def with_hidden_extent(fit: FilterFit, best: Optimum) -> Optimum:
    """Size each hidden state by its estimates, and centre a vague prior where the runs are estimated to start."""
    model, inputs = best.model, fit.likelihood(best.model).inputs
    means, covariances = smoothed(filtered(model, fit.runs))
    starts = np.diff(np.cumsum(inputs.substeps == 0)[inputs.data_rows], prepend=0) > 0
    centre = np.where(model.initial.is_stated, means.mean(axis=0), means[starts].mean(axis=0))
    spread = np.sqrt(means.var(axis=0) + np.median(np.einsum("kii->ki", covariances), axis=0))
    extent = np.where(model.variables.is_hidden & (spread > 0), [centre, spread], model.extent)
    found = fit.maximise(replace(model, extent=extent))
    return found if np.isfinite(found.criterion) else best
