"""Fixed points, passage times, spectra and derived parameters from a user's arguments. `Fit` documents those."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import sympy
from threadpoolctl import threadpool_limits

from hybridsde.analysis import tables
from hybridsde.analysis.derived import expression, passage, spectra
from hybridsde.analysis.derived.autonomous import AutonomousModel
from hybridsde.analysis.derived.fixed_points import find_fixed_points, fixed_point_table, usual_box
from hybridsde.api.prediction import Inputs
from hybridsde.api.result import FitResult
from hybridsde.arrays import as_floats
from hybridsde.config import share
from hybridsde.data.series import Series
from hybridsde.errors import (
    ConfigError,
    FitWarning,
    is_number,
    listing,
    require_integer,
    require_known,
    require_positive,
    warn,
)
from hybridsde.inference.filtering.profile import profile_interval
from hybridsde.model.events import NO_EVENTS
from hybridsde.symbolic.parser import parse


def dynamics_of(result: FitResult, t: Any, inputs: Inputs, seed: int = 0) -> AutonomousModel:
    """Return the model with its inputs and its time held still, and without its events."""
    model = result.model
    if t is None and (model.drift.uses_time or model.noise.uses("t")):
        raise ConfigError("This model depends on time. Pass t=, the time at which to hold it still.")
    if not (t is None or is_number(t)):
        raise ConfigError(f"t must be one number, not {t!r}.")
    forcing = np.append(result.variables.input_rows(inputs, 1), t or 0.0)
    return AutonomousModel(
        model.with_parts(events=NO_EVENTS), forcing, np.array(result.info.start), require_integer("seed", seed, 0)
    )


def fixed_points(result: FitResult, within: Mapping[str, Any] | None, t: Any, inputs: Inputs) -> pd.DataFrame:
    """Tabulate the drift's zeros."""
    dynamics, box = dynamics_of(result, t, inputs), None
    if within is not None:
        if not isinstance(within, Mapping):
            raise ConfigError(f"within must map states to ranges, as in {{'x': (0, 10)}}; got {within!r}.")
        require_known("state in within", within, dynamics.names)
        box = usual_box(dynamics)
        for name, given in within.items():
            ends = as_floats(given, f"within[{name!r}]")
            if ends.shape != (2,) or not np.isfinite(ends).all() or ends[0] >= ends[1]:
                raise ConfigError(f"within[{name!r}] must be two finite numbers, low and high; got {given!r}.")
            box[:, dynamics.names.index(name)] = ends
    found = find_fixed_points(dynamics, box)
    if found.has_continuum:
        warn("The drift vanishes along a whole curve or more, as when a sum is conserved. Those points are not listed.")
    return fixed_point_table(dynamics, found.states)


def derive(result: FitResult, text: str) -> expression.Derived:
    """Evaluate an expression in the names of `Fit.parameters` and in the coefficients, named as in `dx: x`."""
    model = result.model
    fixed = tables.parameters(model).value.drop(model.space.names, errors="ignore")
    names, values = [*model.space.names, *fixed.index], np.append(model.values, fixed)
    return expression.derive(text, names, values, np.pad(model.covariance, (0, len(fixed))))


def profile(result: FitResult, text: str, level: float, series: Series | None) -> expression.Profile:
    """Find the profile-likelihood interval of an expression in the names of `derive`."""
    model, info = result.model, result.info
    if (
        result.options.is_for_horizon
        or info.likelihood in ("euler", "particle")
        or model.drift.residuals
        or result.is_latent
    ):
        raise ConfigError("A profile needs a fit by the trapezoid or the filter, without a horizon or a network.")
    with warnings.catch_warnings(action="ignore", category=FitWarning):  # that the standard error is only a guide
        if not (stderr := derive(result, text).stderr):
            raise ConfigError(f"{text!r} does not change with any fitted parameter, so it has no interval.")
    meanings = dict(tables.parameters(model).value.map(sympy.Float)) | {n: sympy.Symbol(n) for n in model.space.names}
    tape = expression.with_slopes(parse(text, meanings), model.space.names)
    runs = result.runs_of(result.own_data(series, "a profile"))
    model = replace(model, step=info.likelihood_settings.get("substep", model.step))
    with threadpool_limits(1, "blas"):
        return expression.Profile(*profile_interval(model, runs, tape, stderr, share("level", level)))


def spectrum(result: FitResult, f: Any, dt: float | None, inputs: Inputs, seed: int) -> pd.DataFrame:
    """Tabulate the measured columns' spectra."""
    result.require_measured_states("a spectrum")
    if result.model.drift.uses_time or result.model.noise.uses("t"):
        raise ConfigError("This model depends on time, so it has no one spectrum. Take that of fit.simulate's paths.")
    frequencies = as_floats(f, "f").reshape(-1)
    step = result.info.sampling_step if dt is None else require_positive("dt", dt, or_zero=True)
    if not len(frequencies) or not np.all(np.isfinite(frequencies) & (frequencies >= 0)):
        raise ConfigError("f must hold finite frequencies that are not negative, in cycles per unit of time.")
    if frequencies.max() * step > 0.5 * (1 + 1e-6):
        raise ConfigError(
            f"Rows {step:.6g} apart show no frequency above {0.5 / step:.6g}, and f reaches {frequencies.max():.6g}. "
            "f is in cycles per unit of time. For the spectrum before sampling, give dt=0."
        )
    found = spectra.model_spectrum(dynamics_of(result, None, inputs, seed), frequencies, step)
    columns = [f"{name}{end}" for name in result.model.measured for end in ("", "_low", "_high")]
    return pd.DataFrame(
        np.stack(found, axis=-1).reshape(len(frequencies), -1), pd.Index(frequencies, name="f"), columns
    )


def passage_time(result: FitResult, start: Any, target: Any, t: Any, inputs: Inputs, seed: int) -> passage.PassageTime:
    """Return the mean time from `start` until a state reaches `target`."""
    if t is None and (result.model.drift.uses_time or result.model.noise.uses("t")):
        raise ConfigError("This model depends on time. Pass t=, the time of the start.")
    states, starts = result.variables.states, result.variables.state_rows(start, "start")
    if len(starts) != 1:
        raise ConfigError(f"start holds {len(starts)} states. Give one.")
    if not isinstance(target, Mapping) and len(result.variables.measured) == 1:
        target = {states[0]: np.squeeze(as_floats(target, "target")).tolist()}
    if not isinstance(target, Mapping) or len(target) != 1 or not all(map(is_number, target.values())):
        raise ConfigError(
            f"target must be one level of one of {listing(states)}, as in {{{states[0]!r}: 1.5}}; got {target!r}."
        )
    require_known("state in target", target, states)
    ((name, level),) = target.items()
    return passage.passage_time(dynamics_of(result, t, inputs, seed), starts[0], states.index(name), float(level))
