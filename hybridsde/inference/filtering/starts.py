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
from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.inference.optimiser import NoiseScales
from hybridsde.inference.physics_start import starting_values
from hybridsde.inference.problem import Problem
from hybridsde.inference.regression import Compressor
from hybridsde.inference.scoring import FisherScoring
from hybridsde.model.drift import Drift
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.noise import ConstantNoise, amplitude_of
from hybridsde.model.parameters import Parameter

_WINDOWS = (2, 8, 32, 128)
_LEAST_WINDOWS = 8
_DRAWS = 384
_DRAWS_KEPT = 12
# The roughness of the data may be process noise, measurement error, or just a coarse step: the share of each variance.
_NOISE_SHARES = [(1, 1e-3), (0.03, 1e-3), (1e-3, 1e-3), (1, 1), (0.03, 1), (1e-3, 1), (0.03, 0.03), (1e-4, 1e-5)]


def blank_model(problem: Problem, runs: list[Run]) -> tuple[StateSpaceModel, NoiseScales]:
    """The kept terms at zero, with the extent and the noise that the data shows on its face."""
    observation, variables = problem.observation, problem.known.variables

    def rough(run: Run, width: float) -> Array:
        """A state that no column shows is taken to be like the first column, until a fit says otherwise."""
        states = observation.rough_states(run, width)
        hidden = np.isin(variables.states, variables.hidden)
        return np.where(hidden, bridged(run.t, run.values[:, :1]) if hidden.all() else states[:, :1], states)

    states = np.concatenate([rough(run, 1) for run in runs])
    rates = np.concatenate([np.diff(rough(run, 0), axis=0) ** 2 / np.diff(run.t)[:, None] for run in runs])
    noise = ConstantNoise(variables, problem.noise_kind)
    model = StateSpaceModel.of(
        Drift(problem.known, problem.library.chosen(problem.library.kept)),
        noise=noise,
        observation=observation,
        initial=problem.initial,
        extent=np.stack([np.nanmean(states, axis=0), np.nanstd(states, axis=0)]),
        step=median_step(runs),
    )
    amplitude, noisy = np.zeros_like(model.amplitude), np.ix_(variables.noisy, variables.noisy)
    amplitude[noisy] = amplitude_of(np.diag(np.nanmean(rates, axis=0))[noisy], problem.noise_kind)
    model = model.with_values(observation, observation.first_values(runs))
    model = model.with_values(noise, noise.values_for(amplitude))
    sds = np.flatnonzero(model.space.is_sd)
    return model, NoiseScales({model.space.symbols[j]: model.values[j] ** 2 for j in sds})


def first_guesses(
    scoring: FisherScoring, likelihood: FilterLikelihood, blank: StateSpaceModel
) -> list[StateSpaceModel]:
    """Models to start from, the most promising first."""
    if blank.variables.hidden:
        return _drawn(scoring, likelihood, blank)
    ranked = [
        scoring.best_of(model, np.vstack([_noise_options(scoring, model.at(values)) for values in rows]))
        for model, rows in _weak_form_fits(scoring, likelihood.runs, blank)
    ]
    return [model for model, criterion in sorted(ranked, key=lambda pair: pair[1]) if np.isfinite(criterion)]


def _noise_options(scoring: FisherScoring, model: StateSpaceModel) -> Array:
    """A row of values for each of the `_NOISE_SHARES`."""
    space, rows = model.space, model.repeated(len(_NOISE_SHARES))
    of_process, of_measurement = np.sqrt(_NOISE_SHARES).T[:, :, None]
    rows *= np.where(space.has_role("process_sd"), of_process, 1)
    rows *= np.where(space.has_role("measurement_sd"), of_measurement, 1)
    return np.where(space.is_sd, np.maximum(rows, np.sqrt(scoring.scales.floors(space))), rows)


def _weak_form_fits(
    scoring: FisherScoring, runs: list[Run], blank: StateSpaceModel
) -> list[tuple[StateSpaceModel, list[Array]]]:
    """Regressions with both sides averaged over windows, at each degree cap: for each support, a model and values."""
    problem, library = scoring.problem, scoring.problem.library
    compress, groups = Compressor(problem), {library.kept.tobytes(): (blank, [blank.values])}
    caps = np.unique(np.append(library.degrees, 1).clip(1))
    capped = [replace(library, allowed=library.allowed & (library.degrees <= cap) | library.kept) for cap in caps]
    for window, increments in _smoothed_increments(problem, runs):
        linearise, sample = partial(compress, increments, "trapezoid", window=window), increments.whole()
        for anchor, candidates in product(starting_values(problem, increments), capped):
            with suppress(FitError):  # the final fit names parameters that cannot be determined
                found = gauss_newton(
                    replace(problem, library=candidates, select="search"), linearise, sample, anchor, 12
                )
                if (key := found.selection.support.tobytes()) not in groups:
                    groups[key] = scoring.with_support(blank, found.selection.support), []
                model, rows = groups[key]
                rows.append(model.with_values(model.drift, found.solution.values).values)
    return list(groups.values())


def _smoothed_increments(problem: Problem, runs: list[Run]) -> Iterator[tuple[int, Increments]]:
    """For each window that the data is long enough for, the steps of states smoothed to suit it."""
    for window in _WINDOWS:
        states = [problem.observation.rough_states(run, window / 8 if window > 2 else 0) for run in runs]
        increments = Increments.along([Run(run.t, h, run.filled_inputs()) for run, h in zip(runs, states, strict=True)])
        if len(increments) > (window * max(_LEAST_WINDOWS, len(problem.library.terms)) if window > 2 else window):
            yield window, increments


def _drawn(scoring: FisherScoring, likelihood: FilterLikelihood, blank: StateSpaceModel) -> list[StateSpaceModel]:
    """With a hidden state nothing can be regressed, so draw parameters at every time scale of the data."""
    known, rng = blank.drift.known, np.random.default_rng(scoring.problem.seed)
    hidden = np.isin(known.variables.states, known.variables.hidden)
    typical = np.where(np.isfinite(known.space.sd), known.space.mean, blank.extent[1, 0])
    sensitivities = likelihood.sensitivities(blank.with_values(known, typical))[: len(typical)]
    options, rows, extents = _noise_options(scoring, blank), [], []
    for _ in range(_DRAWS):
        pace = np.exp(rng.uniform(-np.log(len(likelihood.inputs.scored)), 0))  # the spreads covered in a step
        sizes = np.where(known.linear, pace / np.where(sensitivities > 0, sensitivities, pace), typical)
        sizes *= np.exp(rng.normal(size=len(sizes)) * np.where(known.linear, rng.choice([0.3, 1]), 2))
        physics = [_draw(parameter, size, rng) for parameter, size in zip(known.free, sizes, strict=True)]
        extents.append(blank.extent * np.where(hidden, np.exp(rng.normal(size=len(hidden)) * rng.choice([0, 2])), 1))
        rows.append(np.append(physics, options[rng.integers(6), len(physics) :]))
    deviances = likelihood.deviances(blank, np.array(rows), np.array(extents)) + blank.space.prior_deviance(
        np.array(rows)
    )
    best = [i for i in np.argsort(deviances)[:_DRAWS_KEPT] if np.isfinite(deviances[i])]
    return [replace(blank, values=rows[i], extent=extents[i]) for i in best]


def _draw(parameter: Parameter, size: float, rng: np.random.Generator) -> float:
    """From the prior if there is one. Otherwise of the given size, and mostly positive, as parameters are written."""
    low, high = parameter.low, parameter.high
    if np.isfinite(parameter.sd):
        return float(np.clip(rng.normal(parameter.mean, parameter.sd), low, high))
    value = -size if high <= 0 or (low < 0 and rng.random() < 0.15) else size
    return (
        rng.uniform(low, high)
        if np.isfinite(high - low) and not low < value < high
        else float(np.clip(value, low, high))
    )
