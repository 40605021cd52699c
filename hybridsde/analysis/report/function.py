"""The shape of an unknown function."""

import numpy as np
from matplotlib.axes import Axes

from hybridsde.analysis.functions import argument_names, function_named, function_values, signature
from hybridsde.analysis.plots import MODEL, label, plot_rug
from hybridsde.model.model import StateSpaceModel

_MARGIN = 1.1  # times the data's range


def plot_function(axes: Axes, model: StateSpaceModel, name: str | None, along: int = 0) -> None:
    """Draw a function and its 90% band along one argument, with the others at their medians in the data."""
    function = function_named(model, name)
    seen = np.array(function.seen).T
    line, (low, high) = np.tile(np.median(seen, axis=1)[:, None], 200), (seen[along].min(), seen[along].max())
    line[along] = (low + high) / 2 + _MARGIN * (high - low) / 2 * np.linspace(-1, 1, line.shape[1])
    values = function_values(model, function.name, *line)
    axes.fill_between(line[along], *values.quantile([0.05, 0.95]), alpha=0.25, linewidth=0, label="90% band")
    axes.plot(line[along], values.mean, **MODEL)
    plot_rug(axes, seen[along])
    label(axes, argument_names(model, function.name)[along], signature(model, function.name))
