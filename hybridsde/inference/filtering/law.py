"""A noise law under the filter, starting from the fit with a constant G."""

from dataclasses import dataclass, replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.filtering.fitter import FilterFit
from hybridsde.inference.law_fit import floor_of, law_starts, matched_to_moments, with_fitted_law
from hybridsde.inference.library import Library
from hybridsde.inference.likelihoods.maximum import Optimum
from hybridsde.inference.selection.by_likelihood import TRIAL_ITERATIONS
from hybridsde.inference.selection.variance_terms import Trial, dispersion, select_variance
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.noise_law import StateDependentDiffusion
from hybridsde.solvers.smoother import filtered, smoothed

_SAMPLE = 5000


def with_law(fit: FilterFit, constant: StateSpaceModel) -> Optimum | None:
    """Fit the problem's noise law, from a `constant` G. Returns None if no variance depends on anything."""
    problem, wanted = fit.problem, fit.problem.law
    if isinstance(wanted, StateDependentDiffusion) and problem.known_law:
        return fit.maximise(constant.with_parts(noise=wanted).with_values(wanted, problem.known_law[0]))
    points, increments = _rough_increments(fit, constant)
    floor = floor_of(increments)
    if isinstance(wanted, StateDependentDiffusion):
        # Parameters that the law shares with other parts start where those put them.
        known = dict(zip(constant.space.parameters, constant.values, strict=True))
        held = [replace(each, mean=known[each], sd=0) if each in known else each for each in wanted.parameters]
        law = StateDependentDiffusion(wanted.rows, held, wanted.variables)
        starts = law_starts(law, points, increments, problem.seed)
        if law.sources:
            values = matched_to_moments(law, starts[-1], points, increments)
            model = constant.with_parts(noise=law).with_values(law, values).with_parts(noise=wanted)
        else:
            model = with_fitted_law(constant, law, starts, points, increments, floor).with_parts(noise=wanted)
        return fit.maximise(replace(model, noise=wanted.scaled_to(points, model.values_of(wanted), floor)))
    assert isinstance(wanted, Library)
    coefficients, points = np.zeros(wanted.allowed.shape), points[:, :: points.shape[1] // _SAMPLE + 1]
    coefficients[:, 0] = np.mean(increments**2, axis=1)
    columns, best, count = np.nan_to_num(wanted.tape(points)).T, constant, fit.likelihood(constant).count
    for state in np.flatnonzero(floor).tolist():
        polynomial = _Polynomial(fit, wanted, points, floor, coefficients, state)
        start = Trial(coefficients[state], 0, 1, best)
        first = polynomial.refit(start, coefficients[state] != 0, coefficients[[state], :1])
        coefficients[state], _, _, best = select_variance(polynomial, first, wanted, columns, count)
        coefficients[coefficients != 0] = best.values_of(best.noise)
    return fit.maximise(best) if coefficients[:, 1:].any() else None


def _rough_increments(fit: FilterFit, model: StateSpaceModel) -> tuple[Array, Array]:
    """Estimate noise increments, and the points at which they act, from the smoothed states.

    Smoothing shrinks the increments, so they are scaled up to G.
    """
    inputs, states = fit.likelihood(model).inputs, smoothed(filtered(model, fit.runs))[0]
    rows = np.flatnonzero((inputs.substeps[inputs.data_rows[1:]] > 0) & (np.diff(inputs.data_rows) == 1))
    start, end = (np.column_stack([states, inputs.forcing[inputs.data_rows]])[rows + offset].T for offset in (0, 1))
    dt, points = end[-1] - start[-1], (start + end) / 2
    left = np.nan_to_num((end - start)[: states.shape[1]] - model.drift_at(points) * dt) / np.sqrt(dt)
    return points, left * (model.amplitude.diagonal() / np.sqrt(np.maximum(np.mean(left**2, axis=1), 1e-300)))[:, None]


@dataclass(frozen=True)
class _Polynomial:
    """The `Variance` of one state, beside the terms that `coefficients` give the others. Its trials keep a model."""

    fit: FilterFit
    library: Library
    points: Array
    floor: Array
    coefficients: Array
    state: int

    def linearised(self, trial: Trial) -> tuple[Array, Array, Array]:
        model, rows, own = self._model(trial, np.ones(len(trial.coefficients), dtype=bool), trial.coefficients[None])
        quadratic = self.fit.scoring(model).objective(model).quadratic(rows[0])
        design = np.nan_to_num(quadratic.design)
        return design[:, own], design[:, ~own], np.nan_to_num(quadratic.target) + design[:, own] @ trial.coefficients

    def refit(self, trial: Trial, support: Array, starts: Array) -> Trial:
        model, rows, own = self._model(trial, support, starts)
        scoring, coefficients = self.fit.scoring(model), np.zeros(len(support))
        best = scoring.maximise(scoring.best_of(model, rows)[0], TRIAL_ITERATIONS)
        values = best.model.values[own]
        coefficients[support] = np.where(values == 0, np.finfo(float).tiny, values)  # a zero would leave the support
        likelihood = self.fit.likelihood(model)
        spread = dispersion(likelihood.standardized_residuals(best.model)) if np.isfinite(best.criterion) else 1.0
        return Trial(coefficients, best.quadratic.deviance, spread, best.model)

    def _model(self, trial: Trial, support: Array, rows: Array) -> tuple[StateSpaceModel, Array, Array]:
        """Build the model whose variance has this `support`.

        Also returns its values for each of the `rows` of coefficients, and marks for those coefficients among them.
        """
        whole, tables = self.coefficients != 0, np.tile(self.coefficients, (len(rows), 1, 1))
        whole[self.state], tables[:, self.state, support] = support, rows
        law = StateDependentDiffusion.of_variances(self.library.terms, whole, self.library.variables)
        model = trial.fitted.with_parts(noise=law.scaled_to(self.points, tables[0, whole], self.floor))
        values, own, places = model.repeated(len(rows)), np.zeros(len(model.values), dtype=bool), model.index(law)
        values[:, places], own[places] = tables[:, whole], np.nonzero(whole)[0] == self.state
        return model, values, own
