"""First guesses for the filter, which diverges from a poor one."""

from dataclasses import replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run, bridged
from hybridsde.errors import ConfigError, FitError
from hybridsde.model.equations import Drift
from hybridsde.solvers.track import rough_states
from hybridsde.sparse.filtering.guess import Guess, NoiseForm
from hybridsde.sparse.filtering.scoring import Scorer
from hybridsde.sparse.increments import Increments
from hybridsde.sparse.physics_start import starting_values
from hybridsde.sparse.problem import Problem
from hybridsde.sparse.regression import Compressor
from hybridsde.sparse.selection import select
from hybridsde.sparse.solution import solve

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
    physics = np.clip(known.field("mean"), known.field("low"), known.field("high"))
    kept = problem.library.kept
    return Guess(
        Drift(known, problem.library.chosen(kept)), kept, np.pad(physics, (0, kept.sum())), form, noise, extent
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
    problem, library, variables = scorer.problem, scorer.problem.library, scorer.problem.known.variables
    compress, groups, failure = Compressor(problem), {blank.support.tobytes(): [blank]}, None
    for window in _WINDOWS:
        rough = [rough_states(run, variables, window / 8 if window > 2 else 0) for run in runs]
        increments = Increments.along(
            [replace(run, values=states, inputs=run.filled_inputs()) for run, states in zip(runs, rough, strict=True)]
        )
        if window > 2 and len(increments) < window * max(_LEAST_WINDOWS, len(library.terms)):
            break
        for anchor in starting_values(problem, increments):
            regression = compress(increments, "trapezoid", anchor, window=window)
            for cap in np.unique(np.append(library.degrees, 1)):
                capped = replace(library, allowed=library.allowed & (library.degrees <= cap) | library.kept)
                try:
                    support = select(replace(problem, library=capped, select="search"), regression).support
                    values = solve(problem, regression, support).values
                except FitError as error:
                    failure = error
                    continue
                known = groups.setdefault(support.tobytes(), [])
                known.append(replace(known[0] if known else scorer.with_support(blank, support), values=values))
    if failure and sum(map(len, groups.values())) == 1:
        raise failure
    return list(groups.values())


def _drawn(scorer: Scorer, blank: Guess) -> list[Guess]:
    """With a hidden state nothing can be regressed, so draw parameters at every time scale of the data."""
    known, likelihood = scorer.problem.known, scorer.likelihood
    rng, free = np.random.default_rng(scorer.problem.seed), len(known.free)
    hidden = np.isin(known.variables.states, known.variables.hidden)
    mean, sd, low, high = map(known.field, ("mean", "sd", "low", "high"))
    ones = replace(
        blank,
        values=np.pad(
            np.where(np.isfinite(sd), mean, np.clip(blank.extent[1, 0], low, high)), (0, blank.support.sum())
        ),
    )
    sensitivities = likelihood.sensitivities(ones)[:free]
    if not np.all(sensitivities[known.linear] > 0):
        raise ConfigError(
            "A parameter has no effect where the hidden states are like the measured ones. Give it a prior."
        )
    guesses = []
    for _ in range(_DRAWS):
        # How much of its spread a state covers in a step, and each parameter's share of that.
        pace = np.exp(rng.uniform(-np.log(len(likelihood.track.measured)), 0) + rng.normal(size=free) / 2)
        sizes = np.where(
            known.linear,
            pace / np.maximum(sensitivities, 1e-300),
            blank.extent[1, 0] * np.exp(2 * rng.normal(size=free)),
        )
        physics = sizes * np.where((rng.random(free) < 0.15) & (low < 0) | (high <= 0), -1, 1)
        between = rng.uniform(
            np.nan_to_num(low, neginf=0), np.maximum(np.nan_to_num(high, posinf=0), np.nan_to_num(low, neginf=0))
        )
        physics = np.where(np.isfinite(high - low) & ((physics < low) | (physics > high)), between, physics)
        physics = np.where(np.isfinite(sd), mean + np.nan_to_num(sd, posinf=0) * rng.normal(size=free), physics)
        extent = blank.extent * np.where(hidden, np.exp(rng.normal(size=len(hidden)) * rng.choice([0, 2])), 1)
        guess = replace(blank, values=np.pad(np.clip(physics, low, high), (0, blank.support.sum())), extent=extent)
        guesses.append(_noise_options(guess, scorer.floors)[rng.integers(6)])
    deviances = scorer.deviances(guesses)
    return [guesses[i] for i in np.argsort(deviances)[:_DRAWS_KEPT] if np.isfinite(deviances[i])]
