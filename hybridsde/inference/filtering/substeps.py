"""The filter's substep, and whether its steps are explicit or implicit."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.model.drift import fastest_rate
from hybridsde.model.model import StateSpaceModel

MOST_SUBSTEPS = 32  # explicit ones in the median step. A model that needs more is stiff.
_CONVERGED = 1.0  # the χ² by which halving the substep may change the innovations
_ACCURACY = 0.02, 1e-4  # of −2 ln L where no terms are selected: in all, and for each measurement


def first_step(blank: StateSpaceModel, likelihood: FilterLikelihood, dt: float) -> float:
    """Choose a first substep from how far the states move between rows, since there is no drift yet."""
    inputs, measured = likelihood.inputs, slice(len(blank.variables.measured))
    moves = np.diff(inputs.guesses[:, measured], axis=0)[inputs.substeps[1:] > 0] / blank.extent[1, measured]
    return dt / int(np.clip(np.ceil(3 * np.sqrt(np.nanmean(moves**2, axis=0)).max(initial=0)), 1, 4))


def with_stable_step(model: StateSpaceModel, likelihood: FilterLikelihood, dt: float) -> StateSpaceModel:
    """Give `model` explicit steps that are short enough for its fastest rate, or implicit ones if it is stiff.

    Only physics makes a model stiff. Rows cannot show a rate that is far faster than they are, so selected terms with
    such a rate are an artefact, which is not worth the cost of implicit steps.
    """
    points, physics_alone = likelihood.typical_points(model), model.drift_values.copy()
    physics_alone[model.drift.coefficients] = 0
    whole, given = (1.5 * dt * fastest_rate(model.drift, each, points) for each in (model.drift_values, physics_alone))
    if min(whole, given) > MOST_SUBSTEPS:
        return replace(model, step=dt, stiff=True)
    return replace(model, step=float(dt / np.clip(np.ceil(whole), 1, MOST_SUBSTEPS)), stiff=False)


def refined(
    model: StateSpaceModel, likelihood_of: Callable[[StateSpaceModel], FilterLikelihood], dt: float, exacting: bool
) -> StateSpaceModel:
    """Halve the substep of `model` until it no longer matters; if `exacting`, not even to the likelihood's value."""
    errors, variances = likelihood_of(model).innovations(model)
    tolerance = _ACCURACY[0] + _ACCURACY[1] * len(errors) if exacting else np.inf
    while model.step > 1.5 * dt / MOST_SUBSTEPS:
        finer = replace(model, step=model.step / 2)
        finer_errors, finer_variances = likelihood_of(finer).innovations(finer)
        with np.errstate(all="ignore"):
            moved = np.sum((finer_errors - errors) ** 2 / finer_variances)
            change = np.sum(
                finer_errors**2 / finer_variances - errors**2 / variances + np.log(finer_variances / variances)
            )
        if not np.isfinite(finer_errors).all() or (moved <= _CONVERGED and not abs(change) > tolerance):
            break
        model, errors, variances = finer, finer_errors, finer_variances
    return model
