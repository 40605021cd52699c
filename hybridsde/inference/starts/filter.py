"""First guesses for the filter, which diverges from a poor one."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.increments import Increments
from hybridsde.data.run import Run, bridged, median_step
from hybridsde.errors import FitError
from hybridsde.inference.gauss_newton import gauss_newton
from hybridsde.inference.problem import Problem
from hybridsde.inference.regression import Compressor
from hybridsde.inference.scoring import FisherScoring
from hybridsde.inference.starts.physics import starting_values
from hybridsde.model.drift import Drift
from hybridsde.model.model import StateSpaceModel

_WINDOWS = (2, 8, 32, 128)
_LEAST_WINDOWS = 8
# The roughness of the data may be process noise, measurement error, or just a coarse step: the share of each variance.
_NOISE_SHARES = [(1, 1e-3), (0.03, 1e-3), (1e-3, 1e-3), (1, 1), (0.03, 1), (1e-3, 1), (0.03, 0.03), (1e-4, 1e-5)]


def blank_model(problem: Problem, runs: list[Run]) -> StateSpaceModel:
    """Make the model that a fit starts from: kept terms at zero, and the extent and noise read off the raw data.

    Where regressions give the start, every state has process noise until that is found, even if it is to have none.
    """
    observation, variables = problem.observation, problem.known.variables
    hidden = variables.is_hidden

    def rough(run: Run, width: float) -> Array:
        """Guess the states. One that no column shows is taken to be like the first column."""
        states = observation.rough_states(run, width)
        return np.where(hidden, bridged(run.t, run.values[:, :1]) if hidden.all() else states[:, :1], states)

    states = np.concatenate([rough(run, 1) for run in runs])
    distinct = [run.without_replicates() for run in runs]
    rates = np.concatenate([np.diff(rough(run, 0), axis=0) ** 2 / np.diff(run.t)[:, None] for run in distinct])
    noise = problem.constant_noise(problem.noisy if needs_search(problem) else variables.noisy)
    model = StateSpaceModel.of(
        Drift(problem.known, problem.library.chosen(problem.library.kept)),
        noise=noise,
        observation=observation,
        initial=problem.initial,
        events=problem.events,
        extent=np.stack([np.nanmean(states, axis=0), np.nanstd(states, axis=0)]),
        step=median_step(runs),
    ).with_input_curve(problem.first_curves[0])
    variances = np.nanmean(rates, axis=0)
    variances = np.full_like(variances, variances[variables.noisy].mean()) if noise.structure == "scalar" else variances
    model = model.with_values(noise, noise.values_for(np.diag(np.sqrt(variances))))
    first, is_own = observation.first_values(runs), ~observation.space.is_named
    model = model.with_values(observation, np.where(is_own, first, model.values_of(observation)))
    return _with_stated_extent(model, runs)


def _with_stated_extent(model: StateSpaceModel, runs: list[Run]) -> StateSpaceModel:
    """Size each hidden state by its stated start, or by what an event makes of zero, if that is far from zero."""
    if not model.initial.stated and not model.events:
        return model
    forcing = np.array([[*run[:100].filled_inputs()[0], run.t[0]] for run in runs])
    means = model.initial.moments(forcing, model.values_of(model.initial)[None])[0, ..., 0]
    means = np.where(np.abs(means) < np.finfo(float).max, means, np.nan).mean(axis=0)  # a blank value may divide by 0
    if model.events:
        changes = np.vstack([model.events.changes(run, np.zeros((len(run), len(means)))) for run in runs])
        doses = np.ma.median(np.ma.masked_equal(np.nan_to_num(changes), 0), axis=0).filled(0)
        means = np.where(np.abs(means) > np.abs(doses), means, doses)
    is_sized = model.variables.is_hidden & np.isfinite(means)
    is_sized &= np.abs(np.nan_to_num(means)) > 1e-2 * np.abs(model.extent).sum(axis=0)
    return replace(model, extent=np.where(is_sized, [0.75 * means, 0.25 * np.abs(means)], model.extent))


def needs_search(problem: Problem) -> bool:
    """Tell whether no regression can give a start: with hidden states or fitted events, or for physics alone."""
    if problem.start:
        return False
    is_indirect = bool(problem.initial.stated or problem.observation.space.is_named.any() or problem.events)
    return bool(problem.known.variables.hidden or problem.events.free) or (is_indirect and not problem.library.terms)


def regressed_starts(
    scoring: FisherScoring, runs: list[Run], blank: StateSpaceModel
) -> list[tuple[StateSpaceModel, float]]:
    """Find models to start from by weak-form regressions, each with its criterion, and the most promising first."""
    ranked = [
        scoring.best_of(model, np.vstack([noise_options(scoring, model.at(values)) for values in rows]))
        for model, rows in _weak_form_fits(scoring, runs, blank)
    ]
    return sorted((pair for pair in ranked if np.isfinite(pair[1])), key=lambda pair: pair[1])


def noise_options(scoring: FisherScoring, model: StateSpaceModel) -> Array:
    """Return a row of values for each way of sharing the data's roughness between process and sensor."""
    space, rows = model.space, model.repeated(len(_NOISE_SHARES))
    of_process, of_measurement = np.sqrt(_NOISE_SHARES).T[:, :, None]
    rows *= np.where(space.has_role("process_sd"), of_process, 1)
    rows *= np.where(space.has_role("measurement_sd"), of_measurement, 1)
    return np.where(space.is_sd, np.maximum(rows, np.sqrt(scoring.scales.floors(space))), rows)


def _weak_form_fits(
    scoring: FisherScoring, runs: list[Run], blank: StateSpaceModel
) -> list[tuple[StateSpaceModel, list[Array]]]:
    """Regress the weak form at each window and degree cap. Return a model and rows of values for each support."""
    problem, library = scoring.problem, scoring.problem.library
    if start := problem.start:
        support = library.support_of(start.drift.terms) & library.allowed | library.kept
        model = scoring.with_support(replace(blank, extent=start.extent[:, : len(support)]), support)
        earlier = model.with_values_from(start).values
        return [(model, [earlier, np.where(model.space.is_sd, model.values, earlier)])]
    compress, groups = Compressor(problem), {library.kept.tobytes(): (blank, [blank.values])}
    caps = np.unique(np.append(library.degrees, 1).clip(1))
    capped = [replace(library, allowed=library.allowed & (library.degrees <= cap) | library.kept) for cap in caps]
    for window, increments in _smoothed_increments(problem, runs):
        linearise, sample = partial(compress, increments, "trapezoid", window=window), increments.whole()
        for anchor, candidates in product(starting_values(problem, increments), capped):
            with suppress(FitError):  # the final fit names parameters that cannot be determined
                narrow = replace(problem, library=candidates, select="search")
                found = gauss_newton(narrow, linearise, sample, anchor, iterations=12)
                if (key := found.selection.support.tobytes()) not in groups:
                    groups[key] = scoring.with_support(blank, found.selection.support), []
                model, rows = groups[key]
                rows.append(model.with_values(model.drift, found.solution.values).values)
    if len(groups) > 1 or not blank.is_compiled:  # in torch, each further guess would take seconds
        return list(groups.values())
    # With no terms to choose, each window's values are a guess of their own: a weak signal has several optima.
    ((model, rows),) = groups.values()
    return [(model, [row]) for row in rows]


def _smoothed_increments(problem: Problem, runs: list[Run]) -> Iterator[tuple[int, Increments]]:
    """Yield each window that the data is long enough for, with the steps of states smoothed to suit it."""
    for window in _WINDOWS:
        increments = Increments.along([_rough_run(problem, run, window / 8 if window > 2 else 0) for run in runs])
        if len(increments) > (window * max(_LEAST_WINDOWS, len(problem.library.terms)) if window > 2 else window):
            yield window, increments


def _rough_run(problem: Problem, run: Run, width: float) -> Run:
    """Return a run of guessed states. Events keep it from being smoothed, and without them replicates are merged."""
    run = run if problem.events else run.without_replicates()
    states = problem.observation.rough_states(run, 0 if problem.events else width)
    changes = problem.events.changes(run, states) if problem.events else None
    return Run(run.t, states, run.filled_inputs(), event_changes=changes)
