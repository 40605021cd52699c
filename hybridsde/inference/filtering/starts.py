"""First guesses for the filter, which diverges from a poor one."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.increments import Increments
from hybridsde.data.run import Run, bridged
from hybridsde.errors import FitError
from hybridsde.inference.filtering.guess import Guess, NoiseForm
from hybridsde.inference.filtering.scoring import Scorer
from hybridsde.inference.gauss_newton import gauss_newton
from hybridsde.inference.physics_start import starting_values
from hybridsde.inference.problem import Problem
from hybridsde.inference.regression import Compressor
from hybridsde.model.equations import Drift
from hybridsde.model.formulas import Parameter
from hybridsde.solvers.filter_inputs import rough_states

_WINDOWS = (2, 8, 32, 128)
_LEAST_WINDOWS = 8
_DRAWS = 384
_DRAWS_KEPT = 12


def blank_guess(problem: Problem, runs: list[Run], form: NoiseForm) -> Guess:
    """The kept terms at zero, with the extent and the noise that the data shows on its face."""
    known, variables = problem.known, problem.known.variables
    states = np.concatenate([rough_states(run, variables, width=1) for run in runs])
    measured = np.concatenate([run.values for run in runs])
    rates = np.concatenate(
        [np.diff(rough_states(run, variables), axis=0) ** 2 / np.diff(run.t)[:, None] for run in runs]
    )
    # A hidden state is taken to be like the first measured one, until a fit says otherwise.
    like = [i if name not in variables.hidden else 0 for i, name in enumerate(variables.states)]
    extent = np.stack([np.nanmean(states[:, like], axis=0), np.nanstd(states[:, like], axis=0)])
    roughness = np.concatenate([np.diff(bridged(run.t, run.values), 2, axis=0) ** 2 / 6 for run in runs])
    error = np.nanmean(roughness, axis=0) if len(roughness) else np.nanvar(measured, axis=0) / 100
    noise = form.pack(np.nanmean(rates[:, like], axis=0), error + 1e-12 * np.nanvar(measured, axis=0))
    physics = np.clip(known.field("mean"), *known.limits)
    kept = problem.library.kept
    return Guess(
        Drift(known, problem.library.chosen(kept)), kept, np.pad(physics, (0, kept.sum())), form, noise, extent, noise
    )


def first_guesses(scorer: Scorer, runs: list[Run], blank: Guess) -> list[Guess]:
    """The most promising first."""
    if scorer.problem.known.variables.hidden:
        return _drawn(scorer, blank)
    ranked = []
    for group in _weak_form_fits(scorer, runs, blank):
        options = [option for guess in group for option in _noise_options(guess, scorer.floors)]
        deviances = scorer.deviances(options)
        ranked.append((deviances.min() + scorer.penalty(group[0].support), options[int(np.argmin(deviances))]))
    return [guess for score, guess in sorted(ranked, key=lambda pair: pair[0]) if np.isfinite(score)]


def _noise_options(guess: Guess, floors: Array) -> list[Guess]:
    """The roughness of the data may be process noise, measurement error, or just a coarse step."""
    options = []
    for process, measurement in [
        (1, 1e-3),
        (0.03, 1e-3),
        (1e-3, 1e-3),
        (1, 1),
        (0.03, 1),
        (1e-3, 1),
        (0.03, 0.03),
        (1e-4, 1e-5),
    ]:
        noise = guess.noise.copy()
        noise[guess.form.process] *= process
        noise[guess.form.measurement] *= measurement
        noise[: len(floors)] = np.maximum(noise[: len(floors)], floors)
        options.append(replace(guess, noise=noise))
    return options


def _weak_form_fits(scorer: Scorer, runs: list[Run], blank: Guess) -> list[list[Guess]]:
    """Regressions with both sides averaged over windows, at each degree cap; grouped by their support."""
    problem, library = scorer.problem, scorer.problem.library
    compress, groups = Compressor(problem), {blank.support.tobytes(): [blank]}
    caps = np.unique(np.append(library.degrees, 1).clip(1))
    capped = [replace(library, allowed=library.allowed & (library.degrees <= cap) | library.kept) for cap in caps]
    for window, increments in _smoothed_increments(problem, runs):
        linearise, sample = partial(compress, increments, "trapezoid", window=window), increments.whole()
        for anchor, candidates in product(starting_values(problem, increments), capped):
            with suppress(FitError):  # the final fit names parameters that cannot be determined
                found = gauss_newton(
                    replace(problem, library=candidates, select="search"), linearise, sample, anchor, 12
                )
                group = groups.setdefault(found.selection.support.tobytes(), [])
                like = group[0] if group else scorer.with_support(blank, found.selection.support)
                group.append(replace(like, values=found.solution.values))
    return list(groups.values())


def _smoothed_increments(problem: Problem, runs: list[Run]) -> Iterator[tuple[int, Increments]]:
    """For each window that the data is long enough for, the steps of states smoothed to suit it."""
    for window in _WINDOWS:
        states = [rough_states(run, problem.known.variables, window / 8 if window > 2 else 0) for run in runs]
        increments = Increments.along([Run(run.t, h, run.filled_inputs()) for run, h in zip(runs, states, strict=True)])
        if len(increments) > (window * max(_LEAST_WINDOWS, len(problem.library.terms)) if window > 2 else window):
            yield window, increments


def _drawn(scorer: Scorer, blank: Guess) -> list[Guess]:
    """With a hidden state nothing can be regressed, so draw parameters at every time scale of the data."""
    known, rng = scorer.problem.known, np.random.default_rng(scorer.problem.seed)
    hidden, terms = np.isin(known.variables.states, known.variables.hidden), (0, blank.support.sum())
    typical = np.where(np.isfinite(known.field("sd")), known.field("mean"), blank.extent[1, 0])
    sensitivities = scorer.likelihood.sensitivities(replace(blank, values=np.pad(typical, terms)))[: len(typical)]
    guesses = []
    for _ in range(_DRAWS):
        pace = np.exp(
            rng.uniform(-np.log(len(scorer.likelihood.scored)), 0)
        )  # of its spread that a state covers in a step
        sizes = np.where(known.linear, pace / np.where(sensitivities > 0, sensitivities, pace), typical)
        sizes *= np.exp(rng.normal(size=len(sizes)) * np.where(known.linear, rng.choice([0.3, 1]), 2))
        physics = [_draw(parameter, size, rng) for parameter, size in zip(known.free, sizes, strict=True)]
        extent = blank.extent * np.where(hidden, np.exp(rng.normal(size=len(hidden)) * rng.choice([0, 2])), 1)
        guess = replace(blank, values=np.pad(np.array(physics), terms), extent=extent)
        guesses.append(_noise_options(guess, scorer.floors)[rng.integers(6)])
    deviances = scorer.deviances(guesses)
    return [guesses[i] for i in np.argsort(deviances)[:_DRAWS_KEPT] if np.isfinite(deviances[i])]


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
