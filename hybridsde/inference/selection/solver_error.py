"""Keep terms from fitting the error of the ODE solver that made the data.

A solver at a loose tolerance leaves a smooth error of about 1% of the rates. Its rows are no independent evidence, and
part of it is a function of the state, so a stack of small terms would be significant.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.increments import Increments
from hybridsde.data.run import Run
from hybridsde.errors import FitError
from hybridsde.inference.least_squares import unit_columns
from hybridsde.inference.likelihoods.likelihood import Method
from hybridsde.inference.problem import Estimate, Problem
from hybridsde.inference.robust_loss import robust_weights
from hybridsde.model.model import StateSpaceModel

_SMALL = 0.03  # of the rates
_GAIN = 0.7  # in −2 ln L for each row: a term must halve the residuals' variance
_STACK = 3  # terms that must become unnecessary
_LAGS = 4
_SAMPLE = 2000
_REWEIGHTINGS = 30
_MEDIAN_SQUARE = 0.455  # of a standard normal
_NOTE = "The residuals are small and smooth, like an ODE solver's error, so each term had to halve their variance"


def without_solver_error(
    problem: Problem, runs: list[Run], found: Estimate, fit: Callable[[Problem], Estimate]
) -> Estimate:
    """`found`, or a much shorter fit if its residuals are small and smooth and it has a stack of weak terms."""
    model, penalties = found.model, problem.library.penalties(found.count)
    if problem.select != "search" or model.variables.hidden or model.variables.order == 2 or model.variables.inputs:
        return found
    gains = (model.coefficients / model.errors[model.drift.coefficients]) ** 2
    dispersion = _GAIN * found.count / np.median(penalties) if len(penalties) else 0
    if dispersion <= 1 or np.sum(gains < found.count) < _STACK or not _is_systematic(found, runs):
        return found
    with suppress(FitError):
        short = fit(replace(problem, library=replace(problem.library, dispersion=dispersion)))
        if len(short.model.drift.terms) <= len(model.drift.terms) - _STACK and _is_systematic(short, runs):
            surcharge = (dispersion - 1) * np.sum(short.selection.support * penalties)
            short = replace(short, model=_without_bursts(short, runs), reason=f"{short.reason}. {_NOTE}")
            return replace(short, criterion=short.criterion - surcharge, dispersion=dispersion)
    return found


def _without_bursts(found: Estimate, runs: list[Run]) -> StateSpaceModel:
    """The model with its coefficients fitted again under the robust loss.

    Most of an adaptive solver's error lies in its few longest steps, which would bias least squares by several percent.
    """
    model, values = found.model, found.model.values.copy()
    steps = Method(found.likelihood, found.likelihood_settings).on(model, runs).steps(model)
    terms, states = model.drift.term_tape(steps.points, model.drift_values), [t.state for t in model.drift.terms]
    for state, excess in enumerate(steps.excess):
        own = np.flatnonzero(np.equal(states, state))
        is_known = np.isfinite(excess + terms[own].sum(axis=0))
        if len(own) and is_known.any():
            values[model.drift.coefficients.start + own] += _robust_fit(terms[own].T[is_known], excess[is_known])
    return model.at(values)


def _robust_fit(design: Array, target: Array) -> Array:
    """Reweighted least squares, with the residuals' scale taken from their median."""
    (unit, lengths), weights = unit_columns(design), np.ones(len(target))
    for _ in range(_REWEIGHTINGS):
        solution = np.linalg.lstsq(unit * weights[:, None], target * weights)[0]
        squares = (target - unit @ solution) ** 2
        weights = np.sqrt(robust_weights(squares * _MEDIAN_SQUARE / (np.median(squares) + 1e-300)))
    return solution / lengths


def _is_systematic(found: Estimate, runs: list[Run]) -> bool:
    """Whether every state's residuals are small beside its rate, and far from white."""
    model, sample = found.model, Increments.along(runs).thinned(_SAMPLE).whole()
    if not len(sample.dt) or len(sample.rate) != len(model.amplitude):
        return False
    variances = np.sum(model.amplitude**2, axis=1) + 2 * model.measurement_sd**2 / sample.dt.mean()
    if np.any(variances > _SMALL**2 * np.mean(sample.rate**2 * sample.dt, axis=1)):
        return False
    steps = Method(found.likelihood, found.likelihood_settings).on(model, runs).steps(model)
    return all(map(_is_coloured, np.nan_to_num(steps.standardized)))


def _is_coloured(residuals: Array) -> bool:
    """Residuals that are too small to mean anything are all zero here, and count too."""
    products = [abs(residuals[lag:] @ residuals[:-lag]) for lag in range(1, _LAGS + 1)]
    return bool(max(products) >= max(0.2, 4 / np.sqrt(len(residuals))) * (residuals @ residuals))
