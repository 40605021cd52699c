"""Figures. They are drawn without pyplot, so that no window opens and no global state changes."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hybridsde.analysis.forecast import Forecast
from hybridsde.arrays import Array

_MOST_STATES = 6


def plot_band(axes: Axes, forecast: Forecast, state: int) -> None:
    low, high = forecast.quantile([0.05, 0.95])[..., state]
    axes.fill_between(forecast.t, low, high, color="C0", alpha=0.25, linewidth=0, label="90% band")
    axes.plot(forecast.t, forecast.mean[:, state], color="C0", linewidth=1.2, label="mean forecast")


def forecast_figure(panels: list[tuple[Forecast, Array, Array]]) -> Figure:
    """A column for each forecast, shown with measured times and values; a row for each of the first states."""
    names = panels[0][0].names[:_MOST_STATES]
    figure = Figure(figsize=(max(7, 3.2 * len(panels)), 0.9 + 1.8 * len(names)), layout="constrained")
    grid = figure.subplots(len(names), len(panels), sharex="col", squeeze=False)
    for column, (forecast, t, measured) in zip(grid.T, panels, strict=True):
        for state, axes in enumerate(column):
            plot_band(axes, forecast, state)
            if state < measured.shape[1]:
                axes.plot(t, measured[:, state], "k.", markersize=2.5, label="measured")
        column[-1].set_xlabel("t")
    for axes, name in zip(grid[:, 0], names, strict=True):
        axes.set_ylabel(name, parse_math=False)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure
