"""`model=latent`: first states, then a likelihood fit to them, and then everything is trained together."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from hybridsde.analysis.latent import smoothed_states
from hybridsde.api.options import OF_THE_EXPERIMENT, Options
from hybridsde.api.plan import estimate
from hybridsde.api.specification import given_parts
from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.errors import ConfigError, DataError, FitWarning, listing
from hybridsde.inference.problem import Estimate
from hybridsde.inference.search.improve import Decision
from hybridsde.model.variables import Variables
from hybridsde.training.latent.start import start_from
from hybridsde.training.latent.train import latent_task
from hybridsde.training.task import Task
from hybridsde.training.train import Trained

_FEWEST_ROWS, _START_ROWS = 100, 50
_PACE_SD = 0.4  # in `PACE_UNIT`: the least scale of the log paces, after one training run
_UNHELPED = "Training only made held-out forecasts worse, so its start was kept. Lower latent.size."


def start_latent(measured: Variables, runs: list[Run], options: Options) -> tuple[Estimate, Task]:
    """Make the likelihood fit that the latent drift starts from, and set up the training that follows."""
    for name in ("likelihood", "order", "hidden", "delay", "jumps", "memory", "nonnegative", *OF_THE_EXPERIMENT):
        if name != "error" and not options.is_default(name) and getattr(options, name) != "filter":
            raise ConfigError(f"{name} cannot go with model=latent, which finds its own states. Leave it out.")
    if (rows := sum(len(run) - 1 for run in runs)) < _FEWEST_ROWS:
        raise DataError(
            f"Too few rows: {rows} follow the first of each run, and model=latent needs {_FEWEST_ROWS}. "
            "Record more. If time runs along the columns, transpose the array."
        )
    if empty := np.array(measured.states)[np.all([np.isnan(run.values).all(axis=0) for run in runs], axis=0)].tolist():
        raise DataError(f"There are no values of {listing(empty)}. Leave out what is empty.")
    sensors: Any = given_parts(measured, replace(options, physics=None, noise="diagonal"), 1).observation
    start = start_from(runs, sensors, options, _source(sensors, options))
    names = [f"h{i + 1}" for i in range(start.codec.size)]
    variables = replace(Variables.of([], measured.inputs, 1, names), hidden=())  # the first fit is given their values
    # Terms of a higher degree mean nothing in learned coordinates, and diverge beside the data.
    degree = 1 if options.library == "auto" else options.degree
    plain = replace(options, likelihood="trapezoid", error="normal", measurement_sd=None, degree=degree)
    with warnings.catch_warnings(action="ignore", category=FitWarning):  # they concern a start, not the result
        found = estimate(variables, start.encoded, replace(plain, noise="diagonal") if plain.noise == "none" else plain)
    # Time does not run faster for an input, or for a term in t.
    has_clock = measured.inputs or options.network.time or found.model.drift.uses_time
    start.codec.paced = len(runs) > 1 and not has_clock if options.latent.pace is None else options.latent.pace
    start.codec.least_pace_sd.fill_(_PACE_SD / np.sqrt(len(runs) * (1 - options.training.held_out)))
    decision = Decision("likelihood", "trapezoid", reason="it gives the latent drift its start")
    return replace(found, decisions=(decision,)), latent_task(found, start, options)


def describe_latent(found: Estimate, trained: Trained, runs: list[Run]) -> tuple[Estimate, Trained, Array]:
    """Add what a latent fit records of itself, and return with it the state at the first row."""
    codec = trained.model.observation.encoder
    found = replace(found, warnings=() if trained.facts["best_step"] else (_UNHELPED,))
    pace = ", and a pace" * codec.paced
    trained.facts["latent"] = f"A latent state of size {codec.size} for {len(codec.error)} channels{pace}."
    return found, trained, smoothed_states(trained.model, runs[0][:_START_ROWS])[0][0]


def _source(sensors: Any, options: Any) -> Any:
    """Find the module of any latent fit that serves as the physics."""
    if (codec := getattr(source := options.physics and options.physics.module, "codec", None)) is None:
        return None
    if isinstance(codec, dict):
        raise ConfigError("The physics is a latent model that an earlier version saved. Fit it again.")
    ours = [(each.column, each.error) for each in sensors.sensors], sensors.variables.inputs
    if ours != ([*codec.error.items()], source.variables.inputs):
        names = listing([*codec.error], 8)
        raise ConfigError(f"The physics was fitted to the channels {names}. Give the same, with its errors and inputs.")
    for key in [*options.latent.modules, *["size"] * (options.latent.size not in (None, codec.size))]:
        raise ConfigError(f"The physics brings its own coordinates, and its own latent.{key}. Leave that key out.")
    return source
