"""Pictures of posterior draws."""

from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import gaussian_kde

from hybridsde.arrays import Array

_KERNELS = 1000
_GRID = 40
_LABEL = 18  # characters in a line


def corner_figure(names: list[str], samples: Array) -> Figure:
    """Draw kernel densities of `samples` (chains, draws, names): of each, and of pairs with 68% and 95% lines."""
    rows = samples.reshape(-1, len(names))
    rows = rows[:: -(-len(rows) // _KERNELS)]
    figure = Figure(figsize=(1.2 + 1.45 * len(names),) * 2, layout="constrained")
    grid = figure.subplots(len(names), len(names), sharex="col", squeeze=False)
    for (i, j), axes in np.ndenumerate(grid):
        if j > i:
            axes.set_visible(False)
            continue
        _density(axes, rows[:, i]) if i == j else _joint_density(axes, rows[:, j], rows[:, i])
        axes.locator_params(nbins=3)
        axes.tick_params(labelsize=7, labelleft=j == 0 < i, left=j < i)
        axes.tick_params("x", labelrotation=40)
        axes.ticklabel_format(useOffset=False)
        axes.set_xlabel(fill(names[j], _LABEL) * (i == len(names) - 1), parse_math=False, fontsize=9)
        axes.set_ylabel(fill(names[i], _LABEL) * (j == 0 < i), parse_math=False, fontsize=9)
    return figure


def trace_figure(names: list[str], samples: Array) -> Figure:
    """Draw, for each name, every chain's draws in their order, and beside them each chain's density."""
    figure = Figure(figsize=(9, 0.6 + 1.1 * len(names)), layout="constrained")
    grid = figure.subplots(len(names), 2, sharey="row", width_ratios=[5, 1], squeeze=False)
    for (trace, side), name, chains in zip(grid, names, np.moveaxis(samples, -1, 0), strict=True):
        trace.plot(chains.T, linewidth=0.4, alpha=0.7)
        trace.set_ylabel(fill(name, _LABEL - 3), parse_math=False, fontsize=9)
        trace.margins(x=0)
        side.hist(chains.T, bins=25, histtype="step", orientation="horizontal", density=True)
        side.set_xticks([])
    grid[-1, 0].set_xlabel("draw")
    return figure


def _span(values: Array) -> Array:
    return np.linspace(values.min(), values.max(), _GRID)


def _density(axes: Axes, values: Array) -> None:
    if np.ptp(values) > 0:
        axes.fill_between(_span(values), gaussian_kde(values)(_span(values)), color="C0", alpha=0.5, linewidth=0)
        axes.set_ylim(bottom=0)


def _joint_density(axes: Axes, x: Array, y: Array) -> None:
    axes.plot(x, y, ".", color="C0", markersize=1.5, alpha=0.25)
    if len(np.unique(x)) > 10:  # a chain that is stuck has no density
        kernel, mesh = gaussian_kde([x, y]), np.meshgrid(_span(x), _span(y))
        heights = kernel(np.reshape(mesh, (2, -1))).reshape(_GRID, _GRID)
        axes.contour(*mesh, heights, np.quantile(kernel([x[:300], y[:300]]), [0.05, 0.32]), colors="k", linewidths=0.8)
