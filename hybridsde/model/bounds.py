"""The states that cannot be negative: those that are declared so, and those that their own equations keep so."""

import numpy as np

from hybridsde.arrays import Array
from hybridsde.model.model import StateSpaceModel

FREE, REFLECTED, VANISHING = range(3)
_PROBES = 24
_STRAY = 0.1  # the share of estimates that may lie well below zero by error
_NOTHING = 1e-12  # of the same quantity away from zero


def bounds_of(model: StateSpaceModel, forcing: Array, seen: Array | None = None) -> Array:
    """Say for each state what happens at zero, under the inputs and times in the rows of `forcing`.

    A state is `VANISHING` if its noise vanishes at zero and its drift does not push through, wherever the other states
    are. Zero then absorbs it if the drift vanishes too. A state in `nonnegative` is `VANISHING` if its noise ends once
    all bounded states are zero, as that of reactions does. Otherwise it is `REFLECTED`.

    Noise that vanishes at zero holds a state on either side. So one that has been `seen` (n, d) well below is `FREE`.
    """
    (centre, spread), d = model.extent, len(model.variables.states)
    is_declared = np.isin(model.variables.states, model.variables.nonnegative)
    is_below = (centre < 0) | (seen is not None and np.mean(seen < -spread / 2, axis=0) > _STRAY)
    is_bounded = is_declared | ~is_below & (not model.noise.is_constant)
    if not is_bounded.any():
        return np.full(d, FREE)
    rng, own = np.random.default_rng(0), np.arange(d)
    scattered = (np.abs(centre) + spread) * rng.uniform(-1, 1, (_PROBES, d))
    forcing = forcing[np.linspace(0, len(forcing) - 1, _PROBES).astype(int)]

    def probed(kept: Array) -> tuple[Array, Array]:
        """Return the drift and the size of the noise (d, cases, probes), with only the states `kept` in each case."""
        states = np.where(is_bounded, np.abs(scattered), scattered) * kept[:, None]
        points = np.hstack([states.reshape(-1, d), np.tile(forcing, (len(kept), 1))]).T
        sizes = model.noise.sizes(points, model.values_of(model.noise))
        return model.drift_at(points).reshape(d, -1, _PROBES), sizes.reshape(d, -1, _PROBES)

    while True:  # a state that may be negative can push others through zero
        drifts, sizes = probed(np.vstack([1 - np.eye(d), np.ones(d), ~is_bounded]))
        least_drift, least_size = (_NOTHING * np.nan_to_num(np.abs(each[:, d])).max(axis=1) for each in (drifts, sizes))
        holds = (sizes[own, own].max(axis=1) <= least_size) & (drifts[own, own].min(axis=1) >= -least_drift)
        if np.all(holds | is_declared | ~is_bounded):
            return is_bounded * np.where(holds | (sizes[:, -1].max(axis=1) <= least_size), VANISHING, REFLECTED)
        is_bounded &= holds | is_declared
