"""The filter's likelihood of runs that differ in some parameters, with their effects integrated out by Laplace."""

from functools import cached_property

import numpy as np
from scipy.linalg import solve_triangular

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.inference.least_squares import unit_columns
from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.inference.optimiser import Quadratic
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.parameters import root_of
from hybridsde.solvers.run_effects import Effects, placed, run_effects

_DIFFERENCE_STEP = 0.05  # standard errors


class VaryingLikelihood(FilterLikelihood):
    """The gradient is by central differences. The information is that of the mixed model linearised at the modes."""

    @cached_property
    def _each(self) -> list[FilterLikelihood]:
        return [FilterLikelihood(self.form, [run]) for run in self.runs]

    @cached_property
    def _modes(self) -> Array:
        """Where each run's search starts: at its modes in the last quadratic."""
        return np.zeros((len(self.runs), len(self.form.variation.varying)))

    def deviances(self, model: StateSpaceModel, values: Array, extents: Array | None = None) -> Array:
        return self._effects(model, values).deviances.sum(axis=0)

    def _effects(self, model: StateSpaceModel, values: Array) -> Effects:
        return run_effects(model, [own.inputs for own in self._each], values, self._modes)

    def log_densities(self, model: StateSpaceModel) -> Array:
        """Return each row's log density at its run's own values.

        A run's last row also bears the cost of its effects, so the sum is exact.
        """
        found, wholes = [], self._effects(model, model.repeated(1)).deviances[:, 0]
        for own, alone, whole in zip(self._each, placed(model, self.runs), wholes, strict=True):
            found.append(rows := own.log_densities(alone))
            rows[np.flatnonzero(~np.isnan(rows))[-1:]] -= whole / 2 + np.nansum(rows)
        return np.concatenate(found)

    def standardized_residuals(self, model: StateSpaceModel) -> Array:
        pairs = zip(self._each, placed(model, self.runs), strict=True)
        return np.vstack([own.standardized_residuals(alone) for own, alone in pairs])

    def quadratic(self, model: StateSpaceModel, units: Array, moving: Array | slice = slice(None)) -> Quadratic:
        found = self._effects(model, model.repeated(1))
        size, deviance, modes = len(units[moving]), float(found.deviances.sum()), found.modes[:, 0]
        if not np.isfinite(deviance) or not np.isfinite(design := self._design(model, modes, units)).all():
            return Quadratic(np.inf, np.zeros((size, size)), np.zeros(size))
        self._modes[:] = modes
        gradient = self._gradient(model, np.linalg.norm(design, axis=0), units)[moving]
        unit, lengths = unit_columns(design[:, moving])
        return Quadratic(deviance, design[:, moving], np.linalg.lstsq(unit.T, -gradient / lengths / 2, rcond=1e-7)[0])

    def _design(self, model: StateSpaceModel, modes: Array, units: Array) -> Array:
        """Return the triangular root of the Fisher information of the medians, the sds and the other values."""
        variation, space = model.variation, model.space
        varying, of_spread, rows = space.index(variation.varying), model.index(variation), []
        (root,), slopes = (
            variation.roots(model.values[None, of_spread]),
            variation.covariance_slopes(model.values[of_spread]),
        )
        of_variances, is_other = np.zeros((len(slopes), len(slopes))), ~np.isin(np.arange(len(space)), of_spread)
        for own, values in zip(self._each, model.of_run(model.repeated(len(modes)), modes), strict=True):
            by_median, design = np.ones(len(values)), np.zeros((is_other.sum(), len(space)))
            ratios = space.squared(values)[varying] / np.maximum(space.squared(model.values)[varying], 1e-300)
            by_median[varying] = np.where(variation.is_logarithmic, ratios, 1)
            design[:, is_other] = own.quadratic(model.at(values), units * by_median, is_other).design
            by_effect = variation.slopes(space.squared(values)[varying]) * (1 + space.is_sd[varying])
            effects = design[:, varying] * by_effect
            spread = np.linalg.qr(np.vstack([np.eye(len(design)), (effects @ root).T]), mode="r")
            marginal, effects = (
                solve_triangular(spread, each, trans="T", check_finite=False) for each in (design * by_median, effects)
            )
            rows.append(marginal)
            weighted = effects.T @ effects @ slopes
            of_variances += np.einsum("aij,bji->ab", weighted, weighted) / 2
        if not np.isfinite(of_variances).all():
            return of_variances
        rows.append(np.zeros((len(slopes), len(model.values))))
        rows[-1][:, of_spread] = root_of(of_variances).T
        return np.linalg.qr(np.vstack(rows)).R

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
