"""Know a user's torch module by what it computes: activations and plain attributes are not among its numbers."""

from contextlib import suppress

import numpy as np
import torch
from torch import nn

from hybridsde.arrays import Array
from hybridsde.data.series import Series
from hybridsde.model.external import UserModule
from hybridsde.model.variables import Variables

_POINTS = 64


@torch.no_grad()
def behaviour(module: nn.Module, choices: list[Variables], series: Series) -> list[str]:
    """Return the module's outputs at fixed points, to five digits, for each of the `choices` that it can take.

    The points are rows of `series`, and standard normal ones as a network sees them. The parameters are shifted too,
    since a last layer that starts at zero would hide everything before it.
    """
    if isinstance(getattr(module, "variables", None), Variables):  # an earlier fit, whose numbers say it all
        return []
    rng, outputs = np.random.default_rng(0), []
    for variables in choices:
        normal = rng.normal(size=(_POINTS, len(variables.names)))
        with suppress(Exception):  # a module need not work at these points; the fit reports what matters
            user = UserModule(module, variables, "given", double=True)
            own = user.values().double()[None]
            for points in (_rows_of(series, variables, np.abs(normal)), normal):
                for values in (own, own + torch.tensor(rng.uniform(0, 0.1, own.shape))):
                    outputs += user.function(values)(torch.tensor(points)[None]).flatten().tolist()
    return [f"{output:.4e}" for output in outputs]


def _rows_of(series: Series, variables: Variables, others: Array) -> Array:
    """Pick points (n, variables) from all over the first run. What it does not hold is taken from `others`."""
    columns = dict(zip(series.names, series.values[0].T, strict=True)) | {"t": series.t[0]}
    columns |= {name: runs[0] for name, runs in series.inputs.items()}
    rows = np.linspace(0, len(series.t[0]) - 1, len(others)).astype(int)
    pairs = zip(variables.names, others.T, strict=True)
    return np.nan_to_num(np.column_stack([columns[name][rows] if name in columns else other for name, other in pairs]))
