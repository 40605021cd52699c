"""The warning that a fitted function may have made up for a hidden state's start."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hybridsde.errors import listing
from hybridsde.inference.filtering.fitter import FilterFit
from hybridsde.inference.likelihoods.maximum import Optimum

_FAR = 4  # spreads of a hidden state


def open_starts(fit: FilterFit, best: Optimum) -> Iterator[str]:
    """Warn of each hidden state whose start the functions can stand in for.

    Its vague prior is moved far away. If the data determines the start, the estimates stay where they are.
    """
    model = best.model
    for i in np.flatnonzero(model.variables.is_hidden & ~model.initial.is_stated):
        if any(signal.free_symbols == {model.variables.symbols[i]} for signal in model.observation.signals):
            continue  # a column shows it, on a known scale
        moved = best
        for _ in range(_FAR):  # by small steps, which the functions can follow
            extent = moved.model.extent.copy()
            extent[0, i] += np.copysign(extent[1, i], model.extent[0, i])
            moved = fit.scoring(model).maximise(replace(moved.model, extent=extent), 8, tolerance=0.2)
        change = np.where(model.space.is_sd, 0, moved.model.values - model.values)
        if np.linalg.norm(best.quadratic.design @ change) > _FAR / 2:
            yield (
                f"The data hardly determines where the hidden state {model.variables.states[i]!r} starts, since "
                f"{listing(model.functions)} can make up for that, and may be far outside its band. Give the start "
                "under initial."
            )
