"""Figures. They are drawn without pyplot, so that no window opens and no global state changes."""

from textwrap import fill, shorten
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure

from hybridsde.analysis.forecast import Forecast
from hybridsde.arrays import Array
from hybridsde.errors import ConfigError

DATA: dict[str, Any] = {"color": "k", "label": "data"}
MODEL: dict[str, Any] = {"color": "C0", "label": "model"}
_MOST_STATES = 6
_TICKS = 5  # intervals on an axis, at most. Ticks take most of the time that a figure needs.
_ACROSS, _UP = 22, 24  # characters in a line of a label


def label(axes: Axes, x: str, y: str, of: str = "") -> None:
    """Label the axes with a user's names as plain text, wrapped to fit: `y` is a quantity `of` a state."""
    text = " of ".join(filter(None, [y, of]))
    size = 10 if len(text) <= 2 * _UP else 8
    is_long = len(x) > _ACROSS  # it then goes below any power of ten at the axis' end
    axes.set_xlabel(fill(x, 2 * _ACROSS), parse_math=False, size=8 if is_long else 10, labelpad=13 if is_long else 4)
    axes.set_ylabel(fill(text, _UP * 10 // size), parse_math=False, fontsize=size)
    if axes.get_xscale() == axes.get_yscale() == "linear":
        axes.ticklabel_format(scilimits=(-3, 4))  # long numbers would push a label off the figure
        axes.locator_params(nbins=_TICKS)


def mark_events(axes: Axes, places: Array, labelled: bool = True) -> None:
    """Mark the times of events, by triangles along the top of the axes."""
    if len(places):
        top = axes.get_xaxis_transform()
        axes.margins(y=0.12)
        axes.plot(places, np.full(len(places), 0.97), "C3v", markersize=4, transform=top, label="event" * labelled)


def plot_in_band(axes: Axes, x: Array, curve: Array, edges: Array, name: str = "") -> None:
    """Draw the model's `curve` within the `edges` (2, n) of a band, which has this `name` in the legend."""
    axes.fill_between(x, *edges, color=MODEL["color"], alpha=0.25, linewidth=0, label=name)
    axes.plot(x, curve, **MODEL)


def plot_band(axes: Axes, forecast: Forecast, state: int, x: Array, labelled: bool = True) -> None:
    """Draw a forecast's mean and 90% band against `x`."""
    low, high = forecast.quantile([0.05, 0.95])[..., state]
    axes.fill_between(x, low, high, color="C0", alpha=0.25, linewidth=0, label="90% band" if labelled else None)
    axes.plot(x, forecast.mean[:, state], color="C0", linewidth=1.2, label="mean forecast" if labelled else None)
    mark_events(axes, x[list(forecast.event_rows)], labelled)
    if len(x) == 1:  # which neither a band nor a line would show
        axes.vlines(x, low, high, color="C0", alpha=0.25, linewidth=8)
        axes.plot(x, forecast.mean[:, state], "C0_", markersize=8)


def forecast_figure(panels: list[tuple[Forecast, Array, Array]]) -> Figure:
    """Draw each forecast in a column, with the measured values, and each of the first states in a row."""
    names = panels[0][0].names[:_MOST_STATES]
    figure = Figure(figsize=(max(7, 3.2 * len(panels)), 0.9 + 1.8 * len(names)), layout="constrained")
    grid = figure.subplots(len(names), len(panels), sharex="col", squeeze=False)
    for column, (forecast, t, measured) in zip(grid.T, panels, strict=True):
        clock = forecast.clock if forecast.dates is not None else None
        ahead, t = (clock.dates(each).tz_localize(None).to_numpy() if clock else each for each in (forecast.t, t))
        for state, axes in enumerate(column):
            plot_band(axes, forecast, state, ahead)
            if state < measured.shape[1]:
                axes.plot(t, measured[:, state], "k.", markersize=2.5, label="measured")
        if clock:
            column[-1].xaxis.set_major_formatter(ConciseDateFormatter(column[-1].xaxis.get_major_locator()))
        column[-1].set_xlabel("date" if clock else "t")
    for axes, name in zip(grid[:, 0], names, strict=True):
        axes.set_ylabel(fill(name, 18), parse_math=False)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def plot_selection(axes: Axes, path: list[dict[str, Any]]) -> None:
    """Draw how much worse than the best each set of terms was, against its size or the tuned setting."""
    if not path:
        raise ConfigError("This fit selected no terms, so it has no selection to plot.")
    setting = next((name for name in ("threshold", "l1", "l2") if name in path[0]), "terms")
    x, terms, criterion = np.array(sorted((visit[setting], visit["terms"], visit["criterion"]) for visit in path)).T
    axes.plot(x, criterion - criterion.min(), "o" if setting == "terms" else ".-", markersize=4, alpha=0.7)
    axes.set_yscale("symlog", linthresh=10)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel=setting, ylabel="criterion above the best", ylim=(-1, None))
    if setting == "terms":
        axes.locator_params("x", integer=True)
        _name_rivals(axes, path)
        return
    axes.set_xscale("log" if x.min() > 0 else "linear")
    counts = axes.twinx()
    counts.step(x, terms, "C1", where="mid")
    counts.set_ylabel("terms", color="C1")
    counts.locator_params("y", integer=True)


def _name_rivals(axes: Axes, path: list[dict[str, Any]]) -> None:
    """Mark the closest rivals, and say in the legend how each differs from the choice, and by how much it lost."""
    best = min(path, key=lambda visit: visit["criterion"])
    axes.plot(best["terms"], 0, "k*", markersize=10, label="chosen", clip_on=False)
    rivals = sorted((visit for visit in path if "rival" in visit), key=lambda visit: visit["criterion"])
    for number, visit in enumerate(rivals):
        behind = visit["criterion"] - best["criterion"]
        text = f"+{behind:.1f}  {shorten(visit['rival'], 60, placeholder=' …')}".replace("$", r"\$")
        axes.plot(visit["terms"], behind, "sD^vP"[number % 5], color=f"C{number + 1}", markersize=6, label=text)
