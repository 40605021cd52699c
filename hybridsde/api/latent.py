"""`model=latent`: coordinates first, then a likelihood fit in them, and then everything is trained together."""

import warnings
from dataclasses import replace

import numpy as np

from hybridsde.analysis.states import smooth
from hybridsde.api.options import OF_THE_EXPERIMENT, Options
from hybridsde.api.plan import estimate
from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.errors import ConfigError, DataError, FitWarning, listing
from hybridsde.inference.problem import Estimate
from hybridsde.inference.search.improve import Decision
from hybridsde.model.codec import Codec
from hybridsde.model.variables import Variables
from hybridsde.training.latent.start import start_from
from hybridsde.training.latent.train import latent_task
from hybridsde.training.task import Task
from hybridsde.training.train import Recipe, Trained

_FRAMES = 3
_FEWEST_ROWS = 100
_UNHELPED = "Training only made held-out forecasts worse, so its start was kept. Lower latent.size."


def start_latent(measured: Variables, runs: list[Run], options: Options) -> tuple[Estimate, Task]:
    """Make the likelihood fit that the latent drift starts from, and set up the training that follows."""
    _check_options(options)
    source = _source(measured.states, options)
    frames = source.frames if source else options.latent.frames or _FRAMES
    shape = replace(options.latent, frames=frames)
    runs = _usable(runs, measured.states, frames)
    start = start_from(runs, measured.states, shape, source, options.seed, options.training.held_out)
    variables = Variables(tuple(f"h{i + 1}" for i in range(start.codec.size)), measured.inputs)
    for name in set(variables.states) & set(variables.inputs):
        raise DataError(f"The input {name!r} has the name of a latent state. Rename it.")
    with warnings.catch_warnings(action="ignore", category=FitWarning):  # they concern a start, not the result
        found = estimate(variables, start.encoded_runs(), replace(options, likelihood="trapezoid"))
    task = latent_task(found.model, start, Recipe.of(options), options.has_terms, shape.horizon)
    return replace(
        found, decisions=(Decision("likelihood", "trapezoid", reason="it gives the latent drift its start"),)
    ), task


def describe_latent(found: Estimate, trained: Trained, runs: list[Run]) -> tuple[Estimate, Trained, Array]:
    """Add what a latent fit records of itself, and return with it the state at the first row."""
    codec = trained.model.observation.encoder
    assert codec is not None
    found = replace(found, warnings=() if trained.facts["best_step"] else (_UNHELPED,))
    first = next(run for run in runs if len(run) > codec.frames)
    trained = trained._replace(facts=trained.facts | {"latent": _description(codec)})
    return found, trained, smooth(trained.model, [first]).mean[0][0]


def _check_options(options: Options) -> None:
    for name in ("likelihood", "measurement_sd", "order", "hidden", "delay", *OF_THE_EXPERIMENT):
        if not options.is_default(name):
            raise ConfigError(f"{name} has no effect on model=latent, which finds its own states. Leave it out.")
    if options.noise not in ("diagonal", "scalar", "full"):
        raise ConfigError("model=latent has a constant G. Set noise to diagonal, scalar or full.")
    if options.latent.pace and options.latent.size == 1:
        raise ConfigError("latent.pace measures how fast two states turn. Raise latent.size, or leave the pace out.")


def _source(channels: tuple[str, ...], options: Options) -> Codec | None:
    """Find the codec of the latent fit that serves as the physics, if one does."""
    source = getattr(options.physics and options.physics.module, "codec", None)
    if not isinstance(source, Codec):
        return None
    if source.channels != channels:
        raise ConfigError(
            f"The physics was fitted to the channels {listing(source.channels, 8)}, but the data has "
            f"{listing(channels, 8)}. Give them the same names and order."
        )
    for key in ("size", "frames"):
        if getattr(options.latent, key) not in (None, getattr(source, key)):
            raise ConfigError(
                f"The physics brings its own coordinates, with latent.{key}={getattr(source, key)}. Leave that key out."
            )
    return source


def _usable(runs: list[Run], channels: tuple[str, ...], frames: int) -> list[Run]:
    """Return the runs that are longer than the `frames` that the encoder reads; raise if they hold too little."""
    runs = [run for run in runs if len(run) > frames]
    if (rows := sum(len(run) - frames for run in runs)) < _FEWEST_ROWS:
        raise DataError(
            f"Too few rows: {rows} follow the {frames} that the encoder reads of each run, and model=latent needs "
            f"{_FEWEST_ROWS}. Record more. If time runs along the columns, transpose the array."
        )
    empty = np.all([np.isnan(run.values).all(axis=0) for run in runs], axis=0)
    if empty.any():
        raise DataError(
            f"There are no values of {listing(np.array(channels)[empty].tolist())}. Leave out what is empty."
        )
    return runs


def _description(codec: Codec) -> str:
    pace = f", with a pace known to {codec.pace.uncertainty:.1%}" if codec.pace else ""
    return (
        f"A latent state of size {codec.size} for {len(codec.channels)} channels, read from {codec.frames} rows{pace}."
    )
