"""Standard errors at the filter's optimum, from the Fisher information."""

from dataclasses import replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.least_squares import undetermined, unit_columns
from hybridsde.inference.scoring import Optimum
from hybridsde.model.model import StateSpaceModel

_ABSENT = 0.3  # of its standard error: a smaller measurement sd was on its way to zero
_DEPENDENT = 1e-6  # finite differences cannot show a closer dependence


def with_covariance(best: Optimum, measurements: int, dispersion: float) -> StateSpaceModel:
    """The model with its covariance, and without the measurement errors that it turned out not to have.

    `dispersion` is that of the residuals, which makes a noise law less certain.
    """
    model, root = best.model, _error_root(best, measurements)
    sds = model.space.is_sd
    of_squares = np.linalg.norm(root[sds], axis=1)
    # Near zero a root's slope is no guide, and its error is the root of its square's.
    root[sds] /= np.maximum(2 * model.values[sds], np.sqrt(of_squares))[:, None]
    if not model.noise.is_constant:
        root[model.index(model.noise)] *= np.sqrt(dispersion)
    model = replace(model, covariance=root @ root.T)
    is_absent = model.space.has_role("measurement_sd") & (model.values <= _ABSENT * model.errors)
    absent = [model.space.parameters[j] for j in np.flatnonzero(is_absent)]
    return model.with_parts(observation=model.observation.without(absent))


def _error_root(best: Optimum, measurements: int) -> Array:
    """A square root of the covariance of a step, allowing for the degrees of freedom lost to the fit."""
    unit, lengths = unit_columns(best.quadratic.design)
    _, sizes, directions = np.linalg.svd(unit, full_matrices=False)
    unbiased = measurements / max(measurements - len(sizes), 1)
    return directions.T / np.maximum(sizes, 1e-10) / lengths[:, None] * np.sqrt(unbiased)


def require_determined(best: Optimum) -> None:
    """Refuse a fit in which some change of the parameters that the user named leaves the likelihood the same."""
    named = [parameter for parameter in best.model.space.parameters if not parameter.generated]
    unit = unit_columns(best.quadratic.design[:, best.model.space.index(named)])[0]
    if named and np.linalg.svd(unit, compute_uv=False)[-1] < _DEPENDENT:
        raise undetermined(unit, [parameter.name for parameter in named])
