"""Standard errors at the filter's optimum, and the directions that the data does not determine."""

from dataclasses import replace
from itertools import compress

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import softmax

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.errors import listing
from hybridsde.inference.least_squares import covariance_from, outside, span, undetermined, unit_columns
from hybridsde.inference.likelihoods.maximum import Optimum
from hybridsde.inference.optimiser import Objective, Quadratic
from hybridsde.inference.search import costs
from hybridsde.model.model import StateSpaceModel
from hybridsde.solvers.filter_inputs import filter_inputs
from hybridsde.solvers.run_effects import own_values

_ABSENT = 0.3  # of its standard error: a smaller measurement sd was on its way to zero
_DEPENDENT = 1e-6  # finite differences cannot show a closer dependence
_DEPENDENT_NOISE = 3e-4  # likewise for variances, whose differences are coarser
_NEARLY_DEPENDENT = 0.15  # a hidden state's first rows tell a little about what is otherwise undetermined
_PROBE = 0.3  # standard errors
_MOST_PROBED = 60
_CLEAR = 3  # standard errors
_MULTIPLES = 2.0 ** np.arange(-1, 10)  # of the least noise that the likelihood could show


def with_covariance(best: Optimum, measurements: int, dispersion: float) -> StateSpaceModel:
    """Add the covariance to the model, and remove the measurement errors that were found to be absent.

    `dispersion` is that of the residuals, which makes a noise law less certain. A combination of the noise's sizes
    that the data does not determine is held where it is, so that forecasts do not draw along it.
    """
    model = best.model
    root = _error_root(np.vstack([best.quadratic.design, _bound_rows(model), _flat_noise(best)[0]]))
    fitted = len(root) - np.sum((root / model.space.sd[:, None])[model.space.is_weight] ** 2)  # priors hold the rest
    root *= np.sqrt(measurements / max(measurements - fitted, 1))  # for the degrees of freedom lost to the fit
    sds = model.space.is_sd
    of_squares = np.linalg.norm(root[sds], axis=1)
    # Near zero a root's slope is no guide, and its error is the root of its square's.
    root[sds] /= np.maximum(2 * model.values[sds], np.sqrt(of_squares))[:, None]
    if not model.noise.is_constant:
        root[model.index(model.noise)] *= np.sqrt(dispersion)
    model = replace(model, covariance=covariance_from(root, model.space.names))
    is_absent = model.space.has_role("measurement_sd") & (model.values <= _ABSENT * model.errors)
    absent = [model.space.parameters[j] for j in np.flatnonzero(is_absent)]
    is_needed = not model.amplitude.any()  # without process noise, some error has to remain
    kept = [each for each in absent if each not in model.variation.varying and not is_needed]
    return model.with_parts(observation=model.observation.without(kept))


def with_open_noise(objective: Objective, best: Optimum, duration: float) -> Optimum:
    """Give `best` the noise that its unknown functions may have taken up, and the curvature under that noise.

    Fitted together with their weights, G can peak sharply at zero, where the evidence, which integrates the weights
    out, is flat. An entry whose posterior reaches far past its standard error is therefore set to its root mean
    square. Its prior is that it moves a state by about the state's spread in a run's `duration`.
    """
    model, errors, probable = best.model, standard_errors(best), best.model.values.copy()

    def score(place: int, sd: float) -> float:
        noisier = model.at(np.where(np.arange(len(errors)) == place, sd, model.values))
        deviance, design, target = objective.quadratic(noisier.values)
        _, design, target = Quadratic.of_rows(deviance, design[:, ~model.space.is_sd], target)
        prior = duration * np.sum((noisier.amplitude.T / model.extent[1]) ** 2)
        return np.nan_to_num(deviance + prior - target @ target + np.log(design.diagonal() ** 2).sum(), nan=np.inf)

    for j in np.flatnonzero(model.space.has_role("process_sd") & (model.values**2 < _CLEAR * errors)).tolist():
        sds, scores = np.sqrt(errors[j]) * _MULTIPLES, list[float]()
        while len(scores) < len(sds) and (not scores or scores[-1] < min(scores) + costs.CLOSE):
            scores.append(score(j, sds[len(scores)]))
        square = softmax(np.log(sds := sds[: len(scores)]) - np.array(scores) / 2) @ sds**2
        probable[j] = np.sqrt(square) if square > probable[j] ** 2 + _CLEAR * errors[j] else probable[j]
    is_same = np.array_equal(probable, model.values)
    return best if is_same else best._replace(model=model.at(probable), quadratic=objective.quadratic(probable))


def standard_errors(best: Optimum) -> Array:
    """Return the standard error of each value, or of its square for a standard deviation."""
    return np.linalg.norm(_error_root(best.quadratic.design), axis=1)


def run_parameters(model: StateSpaceModel, runs: list[Run]) -> dict[str, list[list[float]]] | None:
    """Tabulate each varying parameter's value in each run, and then its errors. None if no parameter varies."""
    if not (varying := model.variation.varying):
        return None
    own = model.space.index(varying)
    values, roots = own_values(model, filter_inputs(model, runs))
    table = np.stack([values[:, own], np.linalg.norm(roots, axis=2)], axis=1)
    return {parameter.name: rows.tolist() for parameter, rows in zip(varying, table.T, strict=True)}


def _error_root(design: Array) -> Array:
    """Return a square root of the covariance of a step."""
    unit, lengths = unit_columns(design)
    _, sizes, directions = np.linalg.svd(unit, full_matrices=False)
    return directions.T / np.maximum(sizes, 1e-10) / lengths[:, None]


def _bound_widths(model: StateSpaceModel) -> Array:
    """Return the uniform sd between each value's bounds, on its own scale; infinite if a side is open."""
    low, high = model.space.limits
    with np.errstate(all="ignore"):
        return np.where(low > 0, np.abs(model.values) * np.log(high / low), high - low) / np.sqrt(12)


def _bound_rows(model: StateSpaceModel) -> Array:
    """Make a prior row, as wide as the bounds, for each value with two. It matters where the data says nothing."""
    weights = np.nan_to_num(1 / _bound_widths(model))
    return np.diag(weights)[weights > 0]


def _flat_noise(best: Optimum) -> tuple[Array, Array]:
    """Find the combinations of the noise's sizes that have no effect. Return rows that fix them, and their marks.

    With hidden states, a combination is also marked if it is so weak that its error exceeds each of its sizes.
    """
    space, design = best.model.space, best.quadratic.design[: len(best.model.values)]  # without the priors' rows
    is_noise = ~space.has_role("value") | np.isin(space.names, ["exposure"])
    unit, lengths = unit_columns(design[:, is_noise])
    _, sizes, directions = np.linalg.svd(outside(span(design[:, ~is_noise]), unit), full_matrices=False)
    rows = np.zeros((int(np.sum(sizes < _DEPENDENT_NOISE)), len(space)))
    rows[:, is_noise] = directions[sizes < _DEPENDENT_NOISE]
    involved = np.abs(rows).max(axis=0, initial=0) > 0.01
    if best.model.variables.hidden and len(sizes) and sizes[-1] < _NEARLY_DEPENDENT:
        weakest, values = np.abs(directions[-1]), np.abs(space.squared(best.model.values))[is_noise]
        is_open = (weakest > 0.3) & (weakest > sizes[-1] * lengths * values)
        # Two sds that are both about zero are open too, but harmlessly.
        involved[is_noise] |= is_open & (is_open.sum() > 1) & (is_open & ~space.is_sd[is_noise]).any()
    rows[:, is_noise] *= lengths
    return rows, involved


def undetermined_directions(best: Optimum, model: StateSpaceModel) -> list[str]:
    """Word warnings that name what the data leaves open. `model` is `best` with its covariance."""
    warnings, involved = [], _flat_noise(best)[1]
    if involved.sum() > 1:
        hidden = ", and so may the estimates of the hidden states" if model.variables.hidden else ""
        names = np.array(best.model.space.names)[involved].tolist()
        warnings.append(
            f"The data determines only a combination of {listing(names)}. Each may be further off than its standard "
            f"error says{hidden}. Use a simpler noise, or give measurement_sd."
        )
    if names := list(compress(model.space.names, model.space.is_named & (model.errors > _bound_widths(model) / 2))):
        warnings.append(f"The data says hardly more about {listing(names)} than the bounds do. Consider fixing them.")
    return warnings


def require_determined(best: Optimum) -> None:
    """Refuse a fit in which some change of the parameters that the user named leaves the likelihood the same."""
    space, design = best.model.space, np.vstack([best.quadratic.design, _bound_rows(best.model)])
    unit = unit_columns(design[:, space.is_named])[0]
    if space.is_named.any() and np.linalg.svd(unit, compute_uv=False)[-1] < _DEPENDENT:
        raise undetermined(unit, list(compress(space.names, space.is_named)))


def with_observed_information(objective: Objective, best: Optimum) -> Optimum:
    """Replace the Fisher information of `best` by the observed information, from second differences.

    Where the errors are not normal, the scoring's information is only near it. Values at a bound are left as they are.
    """
    space, design = best.model.space, best.quadratic.design
    squared, (low, high) = space.squared(best.model.values), space.squared(space.limits)
    reach = 2 * _PROBE * standard_errors(best)
    is_inside = (squared - reach > low) & (squared + reach < high)
    order, size = np.argsort(~is_inside, kind="stable"), int(is_inside.sum())
    if not 0 < size <= _MOST_PROBED:
        return best
    triangle, directions = np.linalg.qr(design[:, order]).R, np.zeros((size, len(space)))
    directions[:, order[:size]] = _PROBE * solve_triangular(triangle[:size, :size], np.eye(size)).T
    first, second = np.triu_indices(size)
    steps = (directions[first] + directions[second]) / np.where(first == second, 2, 1)[:, None]
    deviances = objective.deviances(space.unsquared(squared + np.vstack([steps, -steps, 0 * steps[:1]])))
    rises = np.zeros((size, size))
    rises[first, second] = rises[second, first] = sum(np.split(deviances[:-1], 2)) / 2 - deviances[-1]
    if not np.isfinite(rises).all():
        return best
    own = rises.diagonal()
    curvature = np.where(np.eye(size), rises, (rises - own - own[:, None]) / 2) / _PROBE**2
    sizes, axes = np.linalg.eigh(curvature)
    triangle[:size] = np.sqrt(np.clip(sizes, 0.1, 10))[:, None] * axes.T @ triangle[:size]
    return best._replace(quadratic=best.quadratic._replace(design=triangle[:, np.argsort(order)], target=0 * squared))
