"""Moves that take what the residuals call for: another error of the sensors, or noise that depends on the state.

Each first estimates from the residuals what it would gain, so that a fit which needs neither pays next to nothing.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.least_squares import span
from hybridsde.inference.library import variance_library
from hybridsde.inference.likelihoods.steps import Steps
from hybridsde.inference.moves.common_key import under_one_key
from hybridsde.inference.moves.likelihood import fit_problem
from hybridsde.inference.problem import Estimate, Problem
from hybridsde.inference.residuals import are_correlated, are_smooth
from hybridsde.inference.robust_loss import LARGEST_SQUARE
from hybridsde.inference.search import costs
from hybridsde.inference.search.improve import Candidate, Decision, Standing
from hybridsde.model.sensors import Sensors

_UNEVEN = 0.25  # of the variance: the RMS of its changes with the state, below which a constant G serves
_MOST_SHARE = 0.9  # of a residual's variance that is taken to be the sensor's
_UNDONE = 0.25  # the share of a leap that may remain a row later
_MOST_VARIABLES = 6
_FEW_STEPS = 5  # of a run, with which its own level of noise counts as much as that of all
_OUTLIERS = "some readings lie far from the rest; fit.outliers() lists them"
_GROWS = "the error grows with the reading"


def adaptation(standing: Standing[Estimate], options: Collection[str]) -> Iterator[Candidate[Estimate]]:
    """Propose what the residuals call for, of the `options` that the data may overrule: `error` and `noise`.

    Outliers come first, since they hide all else. The largest of proportional errors look like outliers, and noise that
    follows the state can imitate them too. So all are proposed for the same fit, and the last two again for the winner.
    """
    if standing.best.selection.is_abandoned:  # the residuals then show the drift's misfit, and each refit is as slow
        return
    outlying = partial(_other_errors, standing, "contaminated", _gains_of_outliers, _OUTLIERS)
    proportional = partial(_other_errors, standing, "proportional", _gains_of_proportion, _GROWS)
    if "error" in options:
        yield from outlying(first := standing.best)
        if standing.best.model is not first.model:
            yield from proportional(first, standing.best)
    before = None
    while (best := standing.best).model is not before:
        before = best.model
        if "error" in options:
            yield from proportional(best)
        if "noise" in options:
            yield from _state_dependent_noise(best)


def _other_errors(
    standing: Standing[Estimate],
    family: str,
    gains_of: Callable[[Estimate], Array],
    reason: str,
    base: Estimate,
    judge: Estimate | None = None,
) -> Iterator[Candidate[Estimate]]:
    """Propose a `family` of error for those columns of `base` with a normal one of unknown size that would gain by it.

    The gains are estimated from the residuals of `judge`, if that is given.
    If the family wins, it is proposed for the other columns too, since the misfit of `base` may have hidden their gain.
    """
    sensors = base.problem.observation
    if not isinstance(sensors, Sensors) or base.problem.jumps:  # which need a normal error
        return
    if not any(is_open := [each.error == "normal" and each.sd is None for each in sensors.sensors]):
        return
    with np.errstate(all="ignore"):
        gains = gains_of(base if judge is None else judge) * is_open
    for columns in dict.fromkeys([tuple(gains > 0), tuple(is_open)]):
        errors = [family if own else each.error for each, own in zip(sensors.sensors, columns, strict=True)]
        other, before = base.problem.with_errors(errors), standing.best.model
        numbers = len(other.observation.free) - len(sensors.free)
        if gains[gains > 0].sum() > (cost := costs.ADAPTATION + costs.of_numbers(numbers, base.count)):
            fit = partial(_refitted, base, other, {"error": errors}, cost)
            yield Candidate("measurement error", _name_of_errors, fit, reason, under_one_key)
        if standing.best.model is before or numbers:  # a family with a further number must earn it in each column
            return


def _gains_of_outliers(fit: Estimate) -> Array:
    """Estimate for each column what it gains to pass over its far readings, each of which must be named.

    Where the sensor has the share s of the variance, the residual after an outlier is s − 1 times the outlier's, and
    after a jump s times. Jumps count against it. Terms may have been chosen for the way back, so a reading is
    no jump either if the next one undoes it.
    """
    residuals, shares = np.nan_to_num(fit.steps.standardized), fit.steps.measurement_share
    gains = (residuals**2 - costs.of_naming(fit.count)).clip(0)
    gains[:, 1:] *= gains[:, :-1] == 0  # the way back is no further event
    returns = np.roll(residuals, -1, axis=1) * residuals < (shares[:, None] - 0.5) * residuals**2
    if not gains.any():  # which spares long data a copy
        return gains.sum(axis=1)
    readings = fit.runs[0].values if len(fit.runs) == 1 else np.concatenate([run.values for run in fit.runs])
    before, here, after = (readings[np.minimum(fit.steps.rows + lag, len(readings) - 1)].T for lag in (-1, 0, 1))
    returns |= np.abs(after - before) < _UNDONE * np.abs(here - before)
    return np.sum(gains * np.where(returns, 1, -1), axis=1)


def _gains_of_proportion(fit: Estimate) -> Array:
    """Estimate for each column what it gains if the sensor's share of the variance follows the squared signal."""
    steps, gains, runs = fit.steps, np.zeros(len(fit.model.measured)), fit.steps.owners(fit.runs)
    for column, state in fit.model.observation.shown.items():
        if not (is_scored := np.isfinite(steps.standardized[column])).any():
            continue
        squares, signal = steps.standardized[column, is_scored] ** 2, steps.points[state, is_scored] ** 2
        share = min(steps.measurement_share[column], _MOST_SHARE)
        variances = 1 - share + share * signal / signal.mean()
        even, following = (_deviance(each, runs[is_scored]) for each in (squares, squares / variances))
        gains[column] = even - following - np.log(variances).sum()
    return np.nan_to_num(gains)


def _deviance(squares: Array, runs: Array) -> float:
    """Score squared residuals under one variance, or under one for each run if that pays.

    A noisier run also strays further, which would pass for an error that grows with the reading.
    """
    counts, sums = np.bincount(runs), np.bincount(runs, squares)
    counts, sums = counts[sums > 0], sums[sums > 0]
    by_run = counts @ np.log(sums / counts) + costs.of_numbers(len(counts) - 1, len(squares))
    return float(min(len(squares) * np.log(squares.mean()), by_run))


def _name_of_errors(fit: Estimate) -> str:
    sensors = fit.problem.observation
    assert isinstance(sensors, Sensors)
    errors = [each.error for each in sensors.sensors]
    pairs = (f"{error} in {column}" for error, column in zip(errors, fit.model.measured, strict=True))
    return errors[0] if len(set(errors)) == 1 else ", ".join(pairs)


def _state_dependent_noise(best: Estimate) -> Iterator[Candidate[Estimate]]:
    """Propose a polynomial for each variance, if the residuals are white and their size follows the state."""
    problem = best.problem
    if problem.law or problem.noise_kind != "diagonal" or problem.white or problem.jumps or best.dispersion > 1:
        return
    steps = best.steps
    if best.rough or are_smooth(steps.standardized, steps.rows):
        return
    cost = costs.ADAPTATION + costs.of_numbers(1, best.count)
    runs = steps.owners(best.runs)
    if any(_is_uneven(steps, runs, column, state, cost) for column, state in best.model.observation.shown.items()):
        law = variance_library(best.model.variables, best.count)

        def fit() -> Estimate | None:
            found = _refitted(best, replace(problem, law=law), {"noise": "state"}, costs.ADAPTATION)
            # Noise that leaves correlated residuals stands in for a missing force, and would hide it from the search.
            is_misfit = are_correlated(found.steps.standardized, found.steps.rows)
            return None if found.model.noise.is_constant or is_misfit else found

        yield Candidate("noise", _name_of_noise, fit, "the residuals' size follows the state", under_one_key)


def _is_uneven(steps: Steps, runs: Array, column: int, state: int, cost: float) -> bool:
    """Tell whether a parabola in each of a few variables explains enough of a column's squared residuals.

    `runs` numbers each step's run. A noisier run also strays further, so only what varies within the runs counts.
    The outer rows decide the drift's terms, so a row counts towards the size of the change by its leverage.
    """
    is_scored = np.isfinite(steps.standardized[column]) & np.isfinite(steps.points).all(axis=0)
    squares = np.minimum(steps.standardized[column, is_scored] ** 2, LARGEST_SQUARE)
    points = np.roll(steps.points[:-1], -state, axis=0)[:_MOST_VARIABLES, is_scored]
    if len(squares) <= 4 * len(points) or not squares.any() or steps.measurement_share[column] > _MOST_SHARE:
        return False
    own = runs[is_scored]
    levels = (np.bincount(own, squares) + _FEW_STEPS * squares.mean()) / (np.bincount(own) + _FEW_STEPS)
    squares = squares / levels[own]
    points, squares = points - points.mean(axis=1, keepdims=True), squares / squares.mean() - 1
    basis = span(np.vstack([np.ones(len(squares)), points, points**2]).T)
    fitted = (basis @ (squares @ basis)) ** 2
    explained = fitted.sum() - (basis.shape[1] - 1) * squares.var()
    change = np.average(fitted, weights=np.sum(basis**2, axis=1)) * explained / fitted.sum()
    return bool(explained > cost * squares.var() and change > _UNEVEN**2)


def _name_of_noise(fit: Estimate) -> str:
    return "constant" if fit.model.noise.is_constant else "dependent on the state"


def _refitted(best: Estimate, problem: Problem, options: dict[str, Any], cost: float) -> Estimate:
    """Fit another `problem`, which these `options` would have given.

    The terms are sought anew, since the wrong weights chose them. Only what is slow to find starts from `best`, and
    a noise law under the filter, which sets out from the fit with constant noise in any case.
    """
    adapted = {**problem.adapted, **options}
    problem = replace(problem, adapted=adapted, adaptation_cost=problem.adaptation_cost + cost)
    is_filtered_law = "noise" in options and best.likelihood == "filter"
    is_slow = problem.shaped or best.model.variables.hidden or problem.initial.stated or is_filtered_law
    found = fit_problem(replace(problem, start=best.model if is_slow else None), best.runs)
    return _without_noise_law(found) if "noise" in best.problem.adapted and found.model.noise.is_constant else found


def _without_noise_law(found: Estimate) -> Estimate:
    """Take back an earlier move to noise that follows the state, of which the new error has left nothing."""
    adapted = {name: value for name, value in found.problem.adapted.items() if name != "noise"}
    cost = found.problem.adaptation_cost - costs.ADAPTATION
    return replace(
        found,
        problem=replace(found.problem, law=None, adapted=adapted, adaptation_cost=cost),
        score=found.score.with_costs(adaptation=cost),
        decisions=(*found.decisions, Decision("noise", _name_of_noise(found))),
    )
