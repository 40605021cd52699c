"""The shape of a built-in residual."""

import numpy as np
from matplotlib.axes import Axes

from hybridsde.analysis.plots import MODEL, label, plot_rug
from hybridsde.analysis.uncertainty import Z90, drift_sd
from hybridsde.arrays import Array
from hybridsde.model.model import StateSpaceModel

_MARGIN = 0.1  # of the data's range, on either side
_TICKS = 200


def plot_residual(axes: Axes, model: StateSpaceModel, points: Array, state: int, along: int) -> None:
    """Draw one state's residual along one variable, with the others at their medians in `points`.

    The band is that of the whole drift, and so holds the true drift less the printed terms.
    """
    residual, names, seen = model.drift.feature_residual, model.variables.names, points[along]
    assert residual is not None
    line = np.tile(np.nanmedian(points, axis=1)[:, None], 300)
    low, high = np.nanmin(seen), np.nanmax(seen)
    line[along] = np.linspace(low - _MARGIN * (high - low), high + _MARGIN * (high - low), line.shape[1])
    mean, sd = residual.nonsymbolic(line, np.empty(0))[state], drift_sd(model, line)[state]
    axes.fill_between(line[along], mean - Z90 * sd, mean + Z90 * sd, alpha=0.25, linewidth=0, label="90% band")
    axes.plot(line[along], mean, **MODEL)
    plot_rug(axes, np.nanquantile(seen, np.linspace(0, 1, min(_TICKS, len(seen)))))
    label(axes, names[along], f"network_{names[state]}")
