"""Checks of the parameters of the user's physics."""

import numpy as np

from hybridsde.errors import listing
from hybridsde.model.model import StateSpaceModel


def physics_warnings(model: StateSpaceModel, is_whole_drift: bool) -> tuple[str, ...]:
    """Warn of physics parameters that sit on a bound, defy their prior or are confounded, and of missing equations."""
    known, warnings = model.drift.known, []
    for parameter, value, error in zip(known.free, model.values, model.errors, strict=False):
        if min(value - parameter.low, parameter.high - value) <= 1e-6 * error:
            warnings.append(f"{parameter.name!r} sits on its bound, {value:.4g}. Check the bound and the physics.")
        elif abs(value - parameter.mean) > 5 * parameter.sd and not parameter.is_weight:
            warnings.append(
                f"{parameter.name!r} came out as {value:.4g}, far outside its prior of {parameter.mean:.4g} ± "
                f"{parameter.sd:.4g}. Check the prior's units and the physics."
            )
    free = len(known.free)
    errors = model.errors[:free]
    vague = (errors > np.abs(model.physics_values) / 2) & ~known.space.is_weight
    tied = (np.abs(model.covariance[:free, :free]) > 0.99 * np.outer(errors, errors)) & np.outer(vague, vague)
    if names := [parameter.name for parameter, row in zip(known.free, tied, strict=True) if row.sum() > 1]:
        warnings.append(f"The data determines only a combination of {listing(names)}. Fix one, or give it a prior.")
    bare = [state for state, row in zip(known.variables.states, known.expressions, strict=True) if row == 0]
    bare = [state for state in bare if str(known.physics and known.physics.equations.get(state)).strip() != "0"]
    if is_whole_drift and bare and known.is_symbolic:
        warnings.append(f"The physics gives {listing(bare)} no drift. Add equations, or let model=sparse find them.")
    return tuple(warnings)
