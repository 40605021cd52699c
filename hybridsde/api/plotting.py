"""The plots of a `Fit`, by name."""

from functools import cached_property
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from hybridsde.analysis.dependence import Dependence, dependences
from hybridsde.analysis.derived import plots
from hybridsde.analysis.derived.autonomous import AutonomousModel
from hybridsde.analysis.derived.spectra import Spectrum, model_spectrum
from hybridsde.analysis.diagnostics.context import DiagnosticContext
from hybridsde.analysis.plots import plot_selection
from hybridsde.analysis.report import panels
from hybridsde.analysis.report.curves import plot_function, plot_residual
from hybridsde.analysis.report.runs import quantiles, run_fit
from hybridsde.api.diagnosis import context_of
from hybridsde.api.result import FitResult
from hybridsde.api.scoring import HeldOut, held_out_forecasts
from hybridsde.arrays import Array
from hybridsde.data.run import median_step
from hybridsde.data.series import Series
from hybridsde.errors import ConfigError, DataError, require_choice

OF_MEASURED = (
    "simulation",
    "density",
    "autocorrelation",
    "spectrum",
    "residuals",
    "residual_correlation",
    "forecast",
    "run",
    "quantiles",
)
KINDS = (*OF_MEASURED, "drift", "noise", "shares", "selection", "phase", "potential", "network", "function")
_SHOWN_FORECASTS = 5
_FEWEST_ROWS = 16  # for a spectrum


def plot(result: FitResult, kind: str, axes: Axes | None, state: str | None, series: Series | None) -> Axes:
    """Draw one plot with its legend, on `axes` or on a new pyplot figure's."""
    require_choice("plot", kind, KINDS)
    if axes is None:
        from matplotlib import pyplot  # which chooses a back end

        axes = pyplot.subplots(layout="constrained")[1]
    Plotter(result, series).draw(kind, axes, state)
    if kind != "shares" and axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=kind == "phase")
    return axes


class Plotter:
    """Draws plots of a fit against `series` or its own data.

    Args:
        held_out: its forecasts, if they are at hand.
        quick: whether to take a spectrum from the simulations that the checks have made, where it has no closed form.
    """

    def __init__(
        self, result: FitResult, series: Series | None, held_out: HeldOut | None = None, quick: bool = False
    ) -> None:
        self.result, self.series, self._held_out, self._quick = result, series, held_out, quick

    @cached_property
    def context(self) -> DiagnosticContext:
        """The residuals and simulations that the plots share."""
        self.result.require_measured_states("any plot but 'forecast' and 'selection'")
        return context_of(self.result, self.result.data(self.series, "this plot"))

    @cached_property
    def dynamics(self) -> AutonomousModel:
        """The model with its inputs and its time at their medians in the data."""
        forcing = np.nanmedian(self.context.steps.points[len(self.result.variables.states) :], axis=1)
        return AutonomousModel(self.result.model, forcing, np.array(self.result.info.start), self.context.seed)

    @property
    def has_potential(self) -> bool:
        """Whether there is one state, or one position under a force."""
        variables = self.result.variables.without_memory()
        return len(variables.states) == variables.order

    def states_of(self, kind: str) -> list[str]:
        """The states that the plot `kind` says something about."""
        if kind in OF_MEASURED:
            return list(self.result.model.measured)
        variables = self.result.variables if kind == "noise" else self.result.variables.without_memory()
        return [state for state, is_noisy in zip(variables.states, variables.noisy, strict=True) if is_noisy]

    def draw(self, kind: str, axes: Axes, state: str | None) -> None:
        """Draw the plot `kind` of one state, by default the first that it applies to."""
        if kind == "network":
            self.draw_network(axes, state)
            return
        if kind == "function":
            plot_function(axes, self.result.model, state)
            return
        names = self.result.variables.states
        choices = self.result.model.measured if require_choice("plot", kind, KINDS) in OF_MEASURED else names
        usual = choices[0] if kind == "phase" else self.states_of(kind)[0]
        index = choices.index(require_choice("state", usual if state is None else state, choices))
        with np.errstate(all="ignore"):
            if kind == "selection":
                plot_selection(axes, self._path)
            elif kind == "shares":
                panels.shares(
                    axes, self.context, [*map(names.index, self.states_of(kind))] if state is None else [index]
                )
            elif kind == "forecast":
                trials = self.held_out.trials
                panels.forecasts(axes, trials[:: -(-len(trials) // _SHOWN_FORECASTS) or 1], index)
            elif kind in ("run", "quantiles"):
                (run_fit if kind == "run" else quantiles)(axes, self.context, index)
            elif kind == "phase":
                self._phase(axes, index)
            elif kind == "potential":
                self._potential(axes)
            elif kind == "spectrum":
                self._spectrum(axes, index)
            else:
                getattr(panels, kind)(axes, self.context, index)

    def _phase(self, axes: Axes, state: int) -> None:
        variables = self.result.variables.without_memory()
        if len(variables.states) == 1:
            plots.phase_line(axes, self.dynamics, self.context.steps)
            return
        # A position is drawn against its velocity.
        other = (state + (len(variables.measured) if variables.order == 2 else 1)) % len(variables.states)
        plots.phase_portrait(axes, self.dynamics, self.context.steps, (state, other))

    def _potential(self, axes: Axes) -> None:
        if not self.has_potential:
            raise ConfigError("A drift of several states has in general no potential. Plot 'phase'.")
        plots.potential(axes, self.dynamics, self.context.steps, self.result.variables.order - 1)

    def draw_network(self, axes: Axes, state: str | None, rank: int = 0) -> None:
        """Draw one state's residual along the variable of this `rank` among those that it depends on."""
        states = [self.result.variables.states[each.state] for each in self.dependences]
        if not states:
            raise ConfigError("This fit has no built-in residual network to plot. See what print(fit) shows.")
        own = self.dependences[states.index(require_choice("state", states[0] if state is None else state, states))]
        plot_residual(axes, self.result.model, self.context.steps.points, own.state, own.variables[rank])

    @cached_property
    def dependences(self) -> list[Dependence]:
        """What each state's built-in residual depends on."""
        return dependences(self.result.model)

    @property
    def has_spectrum(self) -> bool:
        """Whether a run is long enough for one."""
        return max(map(len, self.context.runs)) >= _FEWEST_ROWS

    def _spectrum(self, axes: Axes, column: int) -> None:
        """Inputs and time shape a spectrum too, so a model that has them is simulated under the data's."""
        if not self.has_spectrum:
            raise DataError(f"A spectrum needs a run of at least {_FEWEST_ROWS} rows.")
        model, runs = self.result.model, self.context.plotted_runs
        dt = median_step(runs)
        measured = plots.banded_power([(run, run.values[None, :, column]) for run in runs], dt)
        is_driven = model.variables.inputs or model.drift.uses_time or model.noise.uses("t")
        frequencies, found = (
            self._replicas_spectrum(column, dt)
            if is_driven or self._quick
            else self._own_spectrum(measured[0], column, dt)
        )
        plots.spectrum(axes, model.measured[column], (measured[0], measured[1][0]), frequencies, found)

    def _own_spectrum(self, bands: Array, column: int, dt: float) -> tuple[Array, Spectrum]:
        frequencies = np.geomspace(bands[0], 0.5 / dt, 200)
        return frequencies, Spectrum(*(each[:, column] for each in model_spectrum(self.dynamics, frequencies, dt)))

    def _replicas_spectrum(self, column: int, dt: float) -> tuple[Array, Spectrum]:
        replicas = self.context.plotted_replicas
        stretches = list(zip(replicas.runs, replicas.measured(column), strict=True))
        if not stretches or len(stretches[0][1]) < 3:
            return np.empty(0), Spectrum(*np.empty((3, 0)))
        frequencies, powers = plots.banded_power(stretches, dt)
        return frequencies, Spectrum(powers[1:].mean(axis=0), *np.quantile(powers[1:], [0.05, 0.95], axis=0))

    @property
    def _path(self) -> list[dict[str, Any]]:
        if not self.result.info.path:
            raise ConfigError("This fit selected no terms, so it has no selection to plot.")
        return self.result.info.path

    @cached_property
    def held_out(self) -> HeldOut:
        """Forecasts of rows that the forecasting model was not fitted to."""
        return self._held_out or held_out_forecasts(self.result, self.result.data(self.series, "this plot"))
