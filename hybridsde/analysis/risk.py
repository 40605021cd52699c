"""The share of forecast steps that miss a tolerance, on windows of data, and bounds on its expectation."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import rel_entr

from hybridsde.analysis.windows import Window, window_paths
from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.model.model import StateSpaceModel


def miss_rate(predicted: Array, future: Run, tolerance: float) -> Array:
    """Return the share of a window's measured rows that forecasts (..., horizon, states) miss. NaN is a miss."""
    truth = future.values[1:]
    with np.errstate(all="ignore"):
        errors = np.where(np.isnan(truth), 0, predicted[..., : truth.shape[1]] - truth)
        return np.mean(~(np.linalg.norm(errors, axis=-1) <= tolerance)[..., ~np.isnan(truth).all(axis=1)], axis=-1)


def forecast_miss_rates(
    model: StateSpaceModel, windows: list[Window], tolerance: float, paths: int, rng: np.random.Generator
) -> Array:
    """Return each window's miss rate, averaged over `paths` independent paths; and that of their mean."""
    found = np.empty((len(windows), 2))
    for i, own in window_paths(model, windows, paths, rng):
        found[i] = [miss_rate(each, windows[i].future, tolerance).mean() for each in (own, own.mean(axis=0))]
    return found


def kl_inverse(share: float, budget: float) -> float:
    """Return the largest p for which the divergence kl(share ‖ p) between two coins is within `budget`."""

    def excess(p: float) -> float:
        return float(rel_entr(share, p) + rel_entr(1 - share, 1 - p)) - budget

    top = 1 - 1e-12
    return float(brentq(excess, share, top)) if share < top and excess(top) > 0 else 1.0
