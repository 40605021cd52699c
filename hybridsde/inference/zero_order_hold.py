"""Whether inputs are held between samples, move linearly, or follow a smooth curve."""

import numpy as np

from hybridsde.arrays import Array

_SMOOTH = 0.5  # the correlation between an input's consecutive changes
_MARGIN = 20  # in the criterion
SMOOTH_COST = 10  # of a spline against straight lines, which never overshoot


def zero_order_hold_cost(inputs: Array, held: bool) -> float:
    """What the look of `inputs` (rows, inputs) adds to a fit's criterion.

    The two differ by a lag of half a step, which a time constant can absorb. So the likelihood alone may be
    unable to tell, and must clearly overrule the reading that a smooth signal moves and a jumping one is held.
    """
    changes = np.nan_to_num(np.diff(inputs, axis=0))
    smooth = np.sum(changes[1:] * changes[:-1], axis=0) > _SMOOTH * np.sum(changes**2, axis=0)
    return _MARGIN * float(held == smooth.any())
