"""The shape of what was learned without a formula: an unknown function, or a built-in residual."""

import numpy as np
from matplotlib.axes import Axes

from hybridsde.analysis.diagnostics.subject import Subject
from hybridsde.analysis.functions import argument_names, function_named, function_values, signature
from hybridsde.analysis.plots import label, plot_in_band
from hybridsde.analysis.uncertainty import Z90, drift_sd
from hybridsde.arrays import Array
from hybridsde.model.model import StateSpaceModel

_MARGIN = 0.05  # of the data's range, on either side
_POINTS, _TICKS = 300, 200


def plot_function(axes: Axes, model: StateSpaceModel, name: str | None, along: int = 0) -> None:
    """Draw a function and its 90% band along one argument, with the others at their medians in the data."""
    function = function_named(model, name)
    seen = np.array(function.seen).T
    line = _line_through(seen, along)
    values = function_values(model, function.name, *line)
    _plot_curve(axes, line[along], values.mean, values.quantile([0.05, 0.95]), seen[along])
    label(axes, argument_names(model, function.name)[along], signature(model, function.name))


def plot_residual(axes: Axes, subject: Subject, state: int, along: int) -> None:
    """Draw one state's residual along one variable, with the others at their medians in the data.

    The band is that of the whole drift, and so holds the true drift less the printed terms.
    """
    model, points = subject.model, subject.steps.points
    residual, names, line = model.drift.feature_residual, model.variables.names, _line_through(points, along)
    assert residual is not None
    mean, sd = residual.nonsymbolic(line, np.empty(0))[state], drift_sd(model, line)[state]
    _plot_curve(axes, line[along], mean, mean + np.outer([-Z90, Z90], sd), points[along])
    label(axes, names[along], f"network_{names[state]}")


def _line_through(points: Array, along: int) -> Array:
    """Vary one row of `points` over its range and a margin, and hold the others at their medians."""
    line = np.tile(np.nanmedian(points, axis=1)[:, None], _POINTS)
    low, high = np.nanmin(points[along]), np.nanmax(points[along])
    line[along] = np.linspace(low - _MARGIN * (high - low), high + _MARGIN * (high - low), _POINTS)
    return line


def _plot_curve(axes: Axes, x: Array, mean: Array, edges: Array, seen: Array) -> None:
    """Draw a curve in its band, with ticks along the foot of the axes where the data lay."""
    plot_in_band(axes, x, mean, edges, "90% band")
    ticks = np.nanquantile(seen, np.linspace(0, 1, min(_TICKS, len(seen))))
    axes.plot(ticks, 0 * ticks + 0.02, "k|", markersize=4, alpha=0.4, transform=axes.get_xaxis_transform())
