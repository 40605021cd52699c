"""Widen the weights' spread until held-out forecasts say that it is enough."""

import copy
import math

from hybridsde.analysis.metrics import summary, trials_within
from hybridsde.data.run import Run
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.network_term import network_of, with_network

_FACTORS = (1, 2, 3, 4)
_FORECASTS = 6


def calibrated(model: StateSpaceModel, held_out: list[tuple[Run, slice]], seed: int) -> StateSpaceModel:
    """Independent weights understate the uncertainty of a drift, most of all where data is scarce."""
    options = [_widened(model, factor) for factor in _FACTORS]
    return min(
        options, key=lambda option: summary(trials_within(option, held_out, seed, _FORECASTS)).get("nll", math.inf)
    )


def _widened(model: StateSpaceModel, factor: float) -> StateSpaceModel:
    network = copy.deepcopy(network_of(model))
    if network is not None:
        network.log_sd.data += math.log(factor)
    return with_network(model, network)
