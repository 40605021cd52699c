"""Standard errors at the filter's optimum, from the Fisher information."""

from dataclasses import replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.filtering.guess import Guess
from hybridsde.inference.filtering.scoring import Optimum
from hybridsde.inference.selection.search import unit_columns
from hybridsde.inference.solution import undetermined
from hybridsde.model.noise import Noise

_ABSENT = 0.3  # of its standard error: a smaller measurement sd was on its way to zero
_DEPENDENT = 1e-6  # finite differences cannot show a closer dependence


def error_root(best: Optimum, measurements: int) -> Array:
    """A square root of the covariance of a step, allowing for the degrees of freedom lost to the fit."""
    unit, lengths = unit_columns(best.quadratic.design)
    _, sizes, directions = np.linalg.svd(unit, full_matrices=False)
    unbiased = measurements / max(measurements - best.guess.size, 1)
    return directions.T / np.maximum(sizes, 1e-10) / lengths[:, None] * np.sqrt(unbiased)


def noise_of(guess: Guess, root: Array, spread: float) -> Noise:
    """`root` holds the rows of `error_root` that belong to the noise numbers. `spread` is their `dispersion`."""
    form, changes = guess.form, root.T * guess.noise_units
    # G and the sds after a small step along each independent direction of the error.
    scales = np.where(np.arange(len(guess.noise)) < form.measurement.stop, guess.noise, guess.noise_units)
    shrink = 1e-4 / np.maximum(np.abs(changes / scales).max(axis=1, initial=0), 1)
    numbers = np.vstack([guess.noise, guess.noise + shrink[:, None] * changes])
    amplitude, errors = _with_errors(form.amplitudes(numbers), shrink)
    np.fill_diagonal(errors, _near_zero(amplitude.diagonal(), errors.diagonal()))
    sd, sd_errors = _with_errors(np.sqrt(form.variances(numbers)), shrink)
    sd_errors = _near_zero(sd, sd_errors)
    measurement = np.pad(
        np.stack([sd, sd_errors]) * (sd > _ABSENT * sd_errors), [(0, 0), (0, len(amplitude) - len(sd))]
    )
    of_law = form.law_values(changes)
    law = form.law and replace(form.law, values=form.law_values(guess.noise), covariance=of_law.T @ of_law * spread)
    return Noise(form.kind, amplitude, errors, measurement[0], measurement[1], law)


def _with_errors(estimates: Array, shrink: Array) -> tuple[Array, Array]:
    return estimates[0], np.linalg.norm((estimates[1:] - estimates[0]).T / shrink, axis=-1).T


def _near_zero(roots: Array, errors: Array) -> Array:
    """There a root's slope is no guide, and its error is the root of its square's."""
    return np.minimum(errors, np.sqrt(2 * roots * errors))


def require_determined(best: Optimum) -> None:
    known, law, design = best.guess.drift.known, best.guess.form.law, best.quadratic.design
    groups = [(known.free, design[:, : len(known.free)])]
    groups += [(law.form.free, design[:, design.shape[1] - len(law.values) :])] if law else []
    for free, columns in groups:
        unit = unit_columns(columns)[0]
        if free and np.linalg.svd(unit, compute_uv=False)[-1] < _DEPENDENT:
            raise undetermined(unit, [parameter.name for parameter in free])
