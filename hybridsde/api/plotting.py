"""The plots of a `Fit`, by name."""

import warnings
from functools import cached_property
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from hybridsde.analysis.diagnostics.context import DiagnosticContext
from hybridsde.analysis.plots import plot_selection
from hybridsde.analysis.report import panels
from hybridsde.analysis.scores import Trial, split_in_time, trials_within
from hybridsde.api.diagnosis import context_of
from hybridsde.api.estimation import estimate
from hybridsde.api.refitting import options_with_terms
from hybridsde.api.result import FitResult
from hybridsde.data.series import Series
from hybridsde.errors import ConfigError, DataError, FitError, FitWarning, require_choice
from hybridsde.model.model import Model

OF_MEASURED = ("simulation", "density", "autocorrelation", "residuals", "residual_correlation", "forecast")
KINDS = (*OF_MEASURED, "drift", "noise", "shares", "selection")
_TRAINED_ON = 0.85
_SHOWN_FORECASTS = 5


class HeldOut(NamedTuple):
    trials: list[Trial]
    how: str


class Plotter:
    def __init__(self, result: FitResult, series: Series | None) -> None:
        self.result, self.series = result, series

    @cached_property
    def context(self) -> DiagnosticContext:
        self.result.require_measured_states("any plot but 'forecast' and 'selection'")
        return context_of(self.result, self.result.data(self.series, "this plot"))

    def draw(self, kind: str, axes: Axes, state: str | None) -> None:
        variables = self.result.variables
        choices = self.result.model.measured if require_choice("plot", kind, KINDS) in OF_MEASURED else variables.states
        usual = choices[0] if kind in OF_MEASURED else choices[int(np.argmax(variables.noisy))]
        index = choices.index(require_choice("state", usual if state is None else state, choices))
        with np.errstate(all="ignore"):
            if kind == "selection":
                plot_selection(axes, self._path)
            elif kind == "shares":
                panels.shares(
                    axes, self.context, np.flatnonzero(variables.noisy).tolist() if state is None else [index]
                )
            elif kind == "forecast":
                trials = self.held_out.trials
                panels.forecasts(axes, trials[:: -(-len(trials) // _SHOWN_FORECASTS) or 1], index)
            else:
                getattr(panels, kind)(axes, self.context, index)

    @property
    def _path(self) -> list[dict[str, float]]:
        if not self.result.info.path:
            raise ConfigError("This fit selected no terms, so it has no selection to plot.")
        return self.result.info.path

    @cached_property
    def held_out(self) -> HeldOut:
        """Forecasts of rows that the forecasting model was not fitted to, as far as that can be had quickly."""
        result, seed = self.result, self.result.info.seed
        runs = result.runs_of(result.data(self.series, "this plot"))
        whole = [(run, slice(0, len(run))) for run in runs]
        if not result.was_fitted_to(runs):
            return HeldOut(trials_within(result.model, whole, seed), "The model was fitted to other data.")
        if result.info.held_out:
            stretches = [(runs[place], slice(first, last)) for place, first, last in result.info.held_out]
            how = "Training held these rows out, though they chose when to stop, and "
            how += "calibrated any pace." if result.model.codec else "the first sparse fit saw them."
            return HeldOut(trials_within(result.model, stretches, seed), how)
        return self._refitted() or HeldOut(
            trials_within(result.model, whole, seed), "The fit has seen these rows: none could be held out."
        )

    def _refitted(self) -> HeldOut | None:
        result, (earlier, later) = self.result, split_in_time(self.context.runs, _TRAINED_ON)
        if result.variables.hidden or result.model.network or not later:  # such a fit would take as long again
            return None
        try:
            with warnings.catch_warnings(action="ignore", category=FitWarning):
                found = estimate(result.variables, earlier, options_with_terms(result, result.equations.drift.terms))
        except (DataError, FitError):
            return None
        how = f"The same terms were fitted again to the first {_TRAINED_ON:.0%} of the rows, and forecast the rest."
        return HeldOut(trials_within(Model(found.equations), later, self.context.seed), how)
