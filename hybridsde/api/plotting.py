"""The plots of a `Fit`, by name."""

from functools import cached_property

import numpy as np
from matplotlib.axes import Axes

from hybridsde.analysis.diagnostics.context import DiagnosticContext
from hybridsde.analysis.plots import plot_selection
from hybridsde.analysis.report import panels
from hybridsde.api.diagnosis import context_of
from hybridsde.api.result import FitResult
from hybridsde.api.scoring import HeldOut, held_out_forecasts
from hybridsde.data.series import Series
from hybridsde.errors import ConfigError, require_choice

OF_MEASURED = ("simulation", "density", "autocorrelation", "residuals", "residual_correlation", "forecast")
KINDS = (*OF_MEASURED, "drift", "noise", "shares", "selection")
_SHOWN_FORECASTS = 5


class Plotter:
    """Draws plots of a fit against `series` or its own data. `held_out` are its forecasts, if they are at hand."""

    def __init__(self, result: FitResult, series: Series | None, held_out: HeldOut | None = None) -> None:
        self.result, self.series, self._held_out = result, series, held_out

    @cached_property
    def context(self) -> DiagnosticContext:
        """The residuals and simulations that the plots share."""
        self.result.require_measured_states("any plot but 'forecast' and 'selection'")
        return context_of(self.result, self.result.data(self.series, "this plot"))

    def draw(self, kind: str, axes: Axes, state: str | None) -> None:
        """Draw the plot `kind` of one state, by default the first that it applies to."""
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
        """Forecasts of rows that the forecasting model was not fitted to."""
        return self._held_out or held_out_forecasts(self.result, self.result.data(self.series, "this plot"))
