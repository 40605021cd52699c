"""The methods of a `Fit` that derive quantities from its model, with their uncertainty."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import sympy
from threadpoolctl import threadpool_limits

from hybridsde.analysis import tables
from hybridsde.analysis.derived.autonomous import AutonomousModel
from hybridsde.analysis.derived.expression import Derived, derive, with_slopes
from hybridsde.analysis.derived.fixed_points import find_fixed_points, fixed_point_table, usual_box
from hybridsde.analysis.derived.intervals import Interval
from hybridsde.analysis.derived.passage import passage_time
from hybridsde.analysis.derived.spectra import model_spectrum
from hybridsde.api.prediction import Inputs
from hybridsde.api.result import FitResult
from hybridsde.arrays import as_floats
from hybridsde.config import share
from hybridsde.data.series import Series
from hybridsde.errors import ConfigError, FitWarning, is_number, require_integer, require_known, require_positive, warn
from hybridsde.inference.filtering.profile import profile_interval
from hybridsde.model.events import NO_EVENTS
from hybridsde.symbolic.parser import parse


class DerivedQuantities:
    """The part of `Fit` that gives the numbers for a paper."""

    result: FitResult

    def derive(self, expression: str) -> Derived:
        """The `value` and `stderr` of an expression in the `parameters` and coefficients, such as `beta/gamma`.

        A coefficient is named by its state and term, between backticks: ``"-1/`dx: x`"``.
        """
        model = self.result.model
        fixed = tables.parameters(model).value.drop(model.space.names, errors="ignore")
        names, values = [*model.space.names, *fixed.index], np.append(model.values, fixed)
        return derive(expression, names, values, np.pad(model.covariance, (0, len(fixed))))

    def profile(self, expression: str, level: float = 0.95, *, series: Series | None = None) -> Interval:
        """The profile-likelihood interval of a parameter, or of an expression as in `derive`: `value`, `low`, `high`.

        It holds where a small study makes the likelihood lopsided, and the standard error misleads.
        """
        result, model = self.result, self.result.model
        is_trained = result.options.is_for_horizon or model.drift.residuals or result.is_latent
        if is_trained or result.info.likelihood == "euler":
            raise ConfigError("A profile needs a fit by the trapezoid or a filter, without a horizon or a network.")
        with warnings.catch_warnings(action="ignore", category=FitWarning):  # that the standard error is only a guide
            if not (stderr := self.derive(expression).stderr):
                raise ConfigError(f"{expression!r} does not change with any fitted parameter, so it has no interval.")
        meanings = dict(tables.parameters(model).value.map(sympy.Float)) | {
            n: sympy.Symbol(n) for n in model.space.names
        }
        tape = with_slopes(parse(expression, meanings), model.space.names)
        runs = result.runs_of(result.own_data(series, "a profile"))
        model = replace(model, step=result.substep)
        with threadpool_limits(1, "blas"):
            return Interval(*profile_interval(model, runs, tape, stderr, share("level", level)))

    def fixed_points(
        self, within: Mapping[str, Any] | None = None, *, t: float | None = None, inputs: Inputs = None
    ) -> pd.DataFrame:
        """The zeros of the drift: the states, as `x_stderr` their standard errors, `stability` and `eigenvalues`.

        With one state, `barrier` is the least rise of the potential −∫ drift dx on the way out of a stable point.

        Args:
            within: `{state: (low, high)}`, where to look; by default within five spreads of the data's mean.
            t, inputs: the time and the constant inputs, if the drift depends on them.
        """
        dynamics, box = self._dynamics(t, inputs), None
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
            warn("The drift vanishes along a whole curve or more, as when a sum is conserved. That is not listed.")
        return fixed_point_table(dynamics, found.states)

    def spectrum(self, f: Any, *, dt: float | None = None, inputs: Inputs = None, seed: int = 0) -> pd.DataFrame:
        """The one-sided power spectral density of each column `x`, with its 95% interval `x_low` to `x_high`.

        It is what `scipy.signal.welch` would find in rows `dt` apart, with aliasing and measurement error.

        Args:
            f: frequencies, in cycles per unit of time.
            dt: by default the data's step. 0 gives the spectrum before sampling and measurement.
            inputs: a constant for each.
        """
        self.result.require_measured_states("a spectrum")
        if self.result.model.uses_time:
            raise ConfigError("This model depends on time, so it has no one spectrum. Take that of simulated paths.")
        frequencies = as_floats(f, "f").reshape(-1)
        step = self.result.info.sampling_step if dt is None else require_positive("dt", dt, or_zero=True)
        if not len(frequencies) or not np.all(np.isfinite(frequencies) & (frequencies >= 0)):
            raise ConfigError("f must hold finite frequencies that are not negative, in cycles per unit of time.")
        if frequencies.max() * step > 0.5 * (1 + 1e-6):
            raise ConfigError(
                f"Rows {step:.6g} apart show no frequency above {0.5 / step:.6g}, but f has {frequencies.max():.6g}. "
                "f is in cycles per unit of time. For the spectrum before sampling, give dt=0."
            )
        found = model_spectrum(self._dynamics(None, inputs, seed), frequencies, step)
        columns = [f"{name}{end}" for name in self.result.model.measured for end in ("", "_low", "_high")]
        table = np.stack(found, axis=-1).reshape(len(frequencies), -1)
        return pd.DataFrame(table, pd.Index(frequencies, name="f"), columns)

    def passage_time(
        self, start: Any, target: Any, *, t: float | None = None, inputs: Inputs = None, seed: int = 0
    ) -> Interval:
        """The mean time from the state `start` until `target` is first reached: `value`, and `low` to `high` at 95%.

        Args:
            target: a level of the one measured state, or `{state: level}`.
            t, inputs: the time of the start, and the constant inputs, if the model depends on them.
        """
        states, starts = self.result.variables.states, self.result.variables.state_rows(start, "start")
        if len(starts) != 1:
            raise ConfigError(f"start holds {len(starts)} states. Give one.")
        if not isinstance(target, Mapping) and len(self.result.variables.measured) == 1:
            target = {states[0]: np.squeeze(as_floats(target, "target")).tolist()}
        if not isinstance(target, Mapping) or len(target) != 1 or not all(map(is_number, target.values())):
            raise ConfigError(f"target must be one level of one state, as in {{{states[0]!r}: 1.5}}; got {target!r}.")
        require_known("state in target", target, states)
        ((name, level),) = target.items()
        return passage_time(self._dynamics(t, inputs, seed), starts[0], states.index(name), float(level))

    def _dynamics(self, t: Any, inputs: Inputs, seed: int = 0) -> AutonomousModel:
        """Return the model with its inputs and its time held still, and without its events."""
        model = self.result.model.with_parts(events=NO_EVENTS)
        if t is None and model.uses_time:
            raise ConfigError("This model depends on time. Pass t=, the time at which to hold it still or to start.")
        if not (t is None or is_number(t)):
            raise ConfigError(f"t must be one number, not {t!r}.")
        forcing = np.append(model.variables.input_rows(inputs, 1), t or 0.0)
        return AutonomousModel(model, forcing, np.array(self.result.info.start), require_integer("seed", seed, 0))
