"""A noise law under the filter, starting from the fit with a constant G."""

from dataclasses import dataclass, replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.inference.law_fit import floor_of, law_starts, matched_to_moments, with_fitted_law
from hybridsde.inference.library import Library
from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.inference.likelihoods.maximum import Optimum
from hybridsde.inference.scoring import FisherScoring
from hybridsde.inference.selection.variance_terms import Trial, dispersion, select_variance
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.noise_law import StateDependentDiffusion

_SAMPLE = 5000


def with_law(
    scoring: FisherScoring, likelihood: FilterLikelihood, constant: StateSpaceModel, states: Array
) -> Optimum | None:
    """Fit the problem's noise law, starting from the smoothed `states`.

    Returns None if no variance depends on anything.
    """
    points, increments = _rough_increments(likelihood, constant, states)
    floor, wanted = floor_of(increments), scoring.problem.law
    if isinstance(wanted, StateDependentDiffusion) and (starts := scoring.problem.known_law):
        return scoring.maximise(constant.with_parts(noise=wanted).with_values(wanted, starts[0]))
    if isinstance(wanted, StateDependentDiffusion):
        # Parameters that the law shares with other parts start where those put them.
        known = dict(zip(constant.space.parameters, constant.values, strict=True))
        held = [replace(each, mean=known[each], sd=0) if each in known else each for each in wanted.parameters]
        law = StateDependentDiffusion(wanted.rows, held, wanted.variables)
        starts = law_starts(law, points, increments, scoring.problem.seed)
        if law.sources:
            model = constant.with_parts(noise=law).with_values(
                law, matched_to_moments(law, starts[-1], points, increments)
            )
        else:
            model = with_fitted_law(constant, law, starts, points, increments, floor)
        model = model.with_parts(noise=wanted)
        return scoring.maximise(replace(model, noise=wanted.scaled_to(points, model.values_of(wanted), floor)))
    assert isinstance(wanted, Library)
    coefficients, points = np.zeros(wanted.allowed.shape), points[:, :: points.shape[1] // _SAMPLE + 1]
    coefficients[:, 0] = np.mean(increments**2, axis=1)
    columns, best = np.nan_to_num(wanted.tape(points)).T, constant
    for state in np.flatnonzero(floor).tolist():
        polynomial = _Polynomial(scoring, likelihood, wanted, points, floor, coefficients, state)
        start = Trial(coefficients[state], 0, 1, best)
        first = polynomial.refit(start, coefficients[state] != 0, coefficients[[state], :1])
        coefficients[state], _, _, best = select_variance(polynomial, first, wanted, columns, likelihood.count)
        coefficients[coefficients != 0] = best.values_of(best.noise)
    return scoring.maximise(best) if coefficients[:, 1:].any() else None


def _rough_increments(likelihood: FilterLikelihood, model: StateSpaceModel, states: Array) -> tuple[Array, Array]:
    """Estimate noise increments, and the points at which they act, from the smoothed states.

    Smoothing shrinks the increments, so they are scaled up to G.
    """
    inputs = likelihood.inputs
    rows = np.flatnonzero((inputs.substeps[inputs.data_rows[1:]] > 0) & (np.diff(inputs.data_rows) == 1))
    start, end = (np.column_stack([states, inputs.forcing[inputs.data_rows]])[rows + offset].T for offset in (0, 1))
    dt, points = end[-1] - start[-1], (start + end) / 2
    left = np.nan_to_num((end - start)[: states.shape[1]] - model.drift_at(points) * dt) / np.sqrt(dt)
    return points, left * (model.amplitude.diagonal() / np.sqrt(np.maximum(np.mean(left**2, axis=1), 1e-300)))[:, None]


@dataclass(frozen=True)
class _Polynomial:
    """The `Variance` of one state, beside the terms that `coefficients` give the others. Its trials keep a model."""

    scoring: FisherScoring
    likelihood: FilterLikelihood
    library: Library
    points: Array
    floor: Array
    coefficients: Array
    state: int

    def linearised(self, trial: Trial) -> tuple[Array, Array, Array]:
        model, rows, own = self._model(trial, np.ones(len(trial.coefficients), dtype=bool), trial.coefficients[None])
        quadratic = self.scoring.objective(model).quadratic(rows[0])
        design = np.nan_to_num(quadratic.design)
        return design[:, own], design[:, ~own], np.nan_to_num(quadratic.target) + design[:, own] @ trial.coefficients

    def refit(self, trial: Trial, support: Array, starts: Array) -> Trial:
        model, rows, own = self._model(trial, support, starts)
        best, coefficients = self.scoring.maximise(self.scoring.best_of(model, rows)[0]), np.zeros(len(support))
        values = best.model.values[own]
        coefficients[support] = np.where(values == 0, np.finfo(float).tiny, values)  # a zero would leave the support
        spread = dispersion(self.likelihood.standardized_residuals(best.model)) if np.isfinite(best.criterion) else 1.0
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
