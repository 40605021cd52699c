"""Measurements that are known only to lie in an interval: rounded ones, and those past a limit.

Arrays are the normal scores of the `lower` and the `upper` edge, Φ⁻¹ of the probability of a measurement below it.
"""

import numpy as np
from scipy.special import erf, log_ndtr, ndtri_exp

from hybridsde.arrays import Array
from hybridsde.model.error_families import equivalent_normal

_NARROWEST = 1e-12  # where both scores were clipped, far out in a tail


def _in_lower_tail(lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """Mirror the intervals that lie mostly above zero. Return −1 for those, ln Φ at the upper edge, and Z over that."""
    signs = np.where(lower + upper > 0, -1, 1)
    below, above = (log_ndtr(end(signs * lower, signs * upper)) for end in (np.minimum, np.maximum))
    return signs, above, np.maximum(-np.expm1(below - above), _NARROWEST)


def interval_as_normal(lower: Array, upper: Array, steps: Array) -> tuple[Array, Array]:
    """Return the error and the variance of a normal whose density is the interval's probability Z.

    A rounded reading has the density Z over its step, which compares with that of a fit that ignores the rounding.
    """
    signs, above, share = _in_lower_tail(lower, upper)
    centred = np.log(erf(np.maximum(upper - lower, _NARROWEST) / np.sqrt(8)))
    units = np.log(np.where(np.isfinite(upper - lower), steps, 1))
    return equivalent_normal(-signs, above + np.log(share) - units, centred - units)


def interval_residuals(lower: Array, upper: Array) -> Array:
    """Draw a normal score within each interval, which is standard normal if the model is right."""
    signs, above, share = _in_lower_tail(lower, upper)
    return signs * ndtri_exp(above + np.log1p(-share * np.random.default_rng(0).random((*share.shape[:-1], 1))))
