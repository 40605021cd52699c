"""The filter's likelihood of runs that differ in some parameters, with their effects integrated out by Laplace."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.inference.least_squares import unit_columns
from hybridsde.inference.likelihoods.filter import FilterLikelihood, information_rows, shifted_values
from hybridsde.inference.optimiser import Quadratic
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.parameters import root_of
from hybridsde.solvers.filters import advance_by_run, filters_by_run
from hybridsde.solvers.run_effects import Effects, own_values, run_effects

if TYPE_CHECKING:
    from hybridsde.solvers.compiled.filter import Filter
    from hybridsde.solvers.torch.chunked_filter import TorchFilter

_DIFFERENCE_STEP = 0.05  # standard errors


class VaryingLikelihood(FilterLikelihood):
    """The gradient is by central differences. The information is that of the mixed model linearised at the modes."""

    @cached_property
    def _modes(self) -> Array:
        """Where each run's search starts: at its modes in the last quadratic."""
        return np.zeros((len(self.runs), len(self.form.variation.varying)))

    def deviances(self, model: StateSpaceModel, values: Array, extents: Array | None = None) -> Array:
        return self._effects(model, values).deviances.sum(axis=0)

    def _effects(self, model: StateSpaceModel, values: Array) -> Effects:
        return run_effects(model, self.inputs, values, self._modes)

    def _filters(self, model: StateSpaceModel) -> "Iterator[Filter | TorchFilter]":
        return filters_by_run(model, own_values(model, self.inputs).values[:, None], self.inputs)

    def log_densities(self, model: StateSpaceModel) -> Array:
        """Return each row's log density at its run's own values.

        A run's last row also bears the cost of its effects, so the sum is exact.
        """
        modes, _, wholes = (each[:, 0] for each in self._effects(model, model.repeated(1)))
        values = model.of_run(model.repeated(len(modes)), modes)
        found = self._log_densities(filters_by_run(model, values[:, None], self.inputs))
        for rows, whole in zip(np.split(found, np.cumsum([len(run) for run in self.runs])), wholes, strict=False):
            rows[np.flatnonzero(~np.isnan(rows))[-1:]] -= whole / 2 + np.nansum(rows)
        return found

    def density(self, model: StateSpaceModel) -> partial[tuple[float, Array]]:
        self._modes[:] = self._effects(model, model.repeated(1)).modes[:, 0]
        return super().density(model)

    def quadratic(self, model: StateSpaceModel, units: Array, moving: Array | slice = slice(None)) -> Quadratic:
        found, size = self._effects(model, model.repeated(1)), len(units[moving])
        deviance, modes = float(found.deviances.sum()), found.modes[:, 0]
        if not (np.isfinite(deviance) and np.isfinite(design := self._design(model, units, modes)).all()):
            return Quadratic(np.inf, np.zeros((size, size)), np.zeros(size))
        self._modes[:] = modes
        gradient = self._gradient(model, np.linalg.norm(design, axis=0), units)[moving]
        unit, lengths = unit_columns(design[:, moving])
        return Quadratic(deviance, design[:, moving], np.linalg.lstsq(unit.T, -gradient / lengths / 2, rcond=1e-7)[0])

    def _rows(self, model: StateSpaceModel, moving: Array, modes: Array, difference_steps: Array) -> Quadratic:
        """Return the rows of the information at the `modes`, run after run and equally many for each measurement."""
        shifted, runs = shifted_values(model, difference_steps, moving), len(self.runs)
        values = model.of_run(np.tile(shifted, (runs, 1)), np.repeat(modes, len(shifted), axis=0))
        errors, variances, _ = advance_by_run(model, values.reshape(runs, *shifted.shape), self.inputs)
        rows = information_rows(model, errors, variances)
        return Quadratic(0.0 if np.isfinite(rows).all() else np.inf, rows[:, :-1], rows[:, -1])

    @np.errstate(all="ignore")
    def _design(self, model: StateSpaceModel, units: Array, modes: Array) -> Array:
        """Return the triangular root of the Fisher information of the medians, the sds and the other values.

        A run with the rows J, and Z for its standardised effects, gives what regressing [J; 0] on [Z; I] leaves.
        """
        variation, space, spread = model.variation, model.space, model.values_of(model.variation)
        is_other, varying = ~np.isin(np.arange(len(space)), model.index(variation)), space.index(variation.varying)
        given = self._by_differences(model, units, is_other, partial(self._rows, model, is_other, modes)).design
        rows = np.zeros((len(given), len(space)))
        rows[:, is_other] = given
        owners = np.repeat(self.inputs.owners[np.nonzero(self.inputs.scored)[0]], len(rows) // self.measurements)

        def products(first: Array, second: Array) -> Array:
            each = [np.bincount(owners, a * b, len(self.runs)) for a in first.T for b in second.T]
            return np.transpose(each).reshape(-1, first.shape[1], second.shape[1])

        by_effect = variation.slopes(space.squared(model.values)[varying]) * (1 + space.is_sd[varying])
        effects = rows[:, varying] * by_effect
        scores = effects @ variation.roots(spread[None])[0]
        if not np.isfinite(information := np.eye(len(varying)) + products(scores, scores)).all():
            return information
        weights = np.linalg.solve(information, products(scores, rows))
        rows -= np.einsum("ne,nev->nv", scores, weights[owners])
        weighted = products(effects, rows[:, varying] * by_effect)[:, None] @ variation.covariance_slopes(spread)
        if not np.isfinite(of_variances := np.einsum("raij,rbji->ab", weighted, weighted) / 2).all():
            return of_variances
        of_spread = np.zeros((len(spread), len(space)))
        of_spread[:, ~is_other] = root_of(of_variances).T
        return np.linalg.qr(np.vstack([rows, *weights, of_spread, np.diag(self._further_roots(model))])).R

    def _gradient(self, model: StateSpaceModel, precisions: Array, units: Array) -> Array:
        """Estimate the gradient by central differences that stop at the bounds.

        Where a bound makes them lopsided, the curvature is taken out.
        """
        space, squared = model.space, model.space.squared(model.values)
        steps = np.minimum(_DIFFERENCE_STEP / np.maximum(precisions, 1e-150), np.where(space.is_sd, np.inf, units))
        steps[precisions == 0] = 0
        low, high = space.squared(space.limits)
        up, down = np.minimum(steps, high - squared), np.minimum(steps, (squared - low) / 2)
        deviances = self.deviances(model, space.unsquared(squared + np.vstack([np.diag(up), -np.diag(down)])))
        with np.errstate(all="ignore"):
            slopes = np.subtract(*np.split(deviances, 2)) / (up + down) - precisions**2 * (up - down)
        return np.nan_to_num(slopes, posinf=0, neginf=0)


def filter_likelihood(model: StateSpaceModel, runs: list[Run]) -> FilterLikelihood:
    """Return the filter's likelihood of the kind that `model` needs."""
    return (VaryingLikelihood if model.variation.varying else FilterLikelihood)(model, runs)
