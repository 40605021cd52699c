"""The transition likelihoods as a function of all values, with the gradient that a sampler needs.

Each step is a regression on one point that owes nothing to its noise: its start for `euler`, and its expected
midpoint for `trapezoid`, which is the first stage of two-stage least squares. The residuals are those of the fit, less
what a change of the values adds to the drift there. Where that is linear and G is constant, the steps are folded into
a triangle once, and an evaluation costs the same for any number of them.
"""

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.increments import Chunk, Increments
from hybridsde.inference.least_squares import qr_update
from hybridsde.inference.quadrature import EndCorrection, centres, noise_increments
from hybridsde.inference.robust_loss import robust_squares, robust_weights
from hybridsde.model.drift_terms import DriftTerm
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.noise import ConstantNoise
from hybridsde.model.noise_law import StateDependentDiffusion
from hybridsde.symbolic.tape import Tape


class TransitionDensity:
    """−2 ln L near the values of `model`."""

    def __init__(
        self, model: StateSpaceModel, increments: Increments, rule: str, correction: EndCorrection | None
    ) -> None:
        self.model, self.rule, self.correction, self.count = model, rule, correction, len(increments)
        drift, known = model.drift, model.drift.known
        self.curved: list[DriftTerm] = [] if known.linear.all() else [known]
        if drift.constants:
            self.curved.append(drift.sparse)
        # What each of the other values multiplies in each state's drift, as (state, value, expression).
        parts = []
        if not drift.constants:
            parts += [(term.state, drift.coefficients.start + j, term.expression) for j, term in enumerate(drift.terms)]
        if known.linear.all():
            parts += [(i, j, slope) for i, row in enumerate(known.slopes) for j, slope in enumerate(row) if slope != 0]
        columns = {expression: k for k, expression in enumerate(dict.fromkeys(part[2] for part in parts))}
        self.states, self.owners, self.columns = (
            np.array([(i, j, columns[e]) for i, j, e in parts], int).reshape(-1, 3).T
        )
        self.tape = Tape(list(columns), drift.variables.symbols)
        if self.curved or not model.noise.is_constant:
            steps = increments.whole()
            self.points, self.root_dt, rows = centres(model, steps, rule), np.sqrt(steps.dt), self._rows(steps)
            self.fitted = [part(self.points, model.values_of(part)) for part in self.curved]
        else:
            triangle = np.zeros((len(columns) + increments.states,) * 2, order="F")
            for chunk in increments.chunks():
                triangle = qr_update(triangle, self._rows(chunk).T)
            rows, self.fitted = triangle.T, []
        self.features, self.residuals = np.split(rows, [len(columns)])

    def _rows(self, chunk: Chunk) -> Array:
        features = self.tape(centres(self.model, chunk, self.rule)) * np.sqrt(chunk.dt)
        return np.vstack([features, noise_increments(self.model, chunk, self.rule, self.correction)])

    def __call__(self, values: Array, directions: Array) -> tuple[float, Array]:
        """Compute −2 ln L, and its slope along each column of `directions`."""
        model, weights = self.model, np.zeros((len(self.residuals), len(self.features)))
        np.add.at(weights, (self.states, self.columns), (values - model.values)[self.owners])
        errors = self.residuals - weights @ self.features
        for part, fitted in zip(self.curved, self.fitted, strict=True):
            errors -= (part(self.points, model.values_of(part, values)) - fitted) * self.root_dt
        of_noise = model.values_of(model.noise, values)
        if isinstance(model.noise, ConstantNoise):
            deviance, by_errors, by_noise = _under_constant(model.noise, of_noise, errors, self.count)
        else:
            assert isinstance(model.noise, StateDependentDiffusion)
            deviance, by_errors, by_noise = _under_law(model.noise, of_noise, errors, self.points)
        gradient = np.zeros(len(values))
        np.subtract.at(gradient, self.owners, (by_errors @ self.features.T)[self.states, self.columns])
        gradient[model.index(model.noise)] += by_noise
        for part in self.curved:
            slopes = part.slopes_at(self.points, model.values_of(part, values))
            gradient[model.index(part)] -= np.einsum("in,ijn->j", by_errors * self.root_dt, slopes)
        return deviance, gradient @ directions


def _under_constant(noise: ConstantNoise, values: Array, errors: Array, count: int) -> tuple[float, Array, Array]:
    """Compute −2 ln L under a constant G, and its derivatives by the errors and by the noise's values."""
    amplitude = noise.amplitude(values)
    if not amplitude.diagonal().all():
        return np.inf, errors, values
    inverse = np.linalg.inv(amplitude)
    whitened = inverse @ errors
    scatter = whitened @ whitened.T
    by_amplitude = 2 * (np.diag(count / amplitude.diagonal()) - inverse.T @ scatter)
    deviance = scatter.trace() + 2 * count * np.log(amplitude.diagonal()).sum()
    return deviance, 2 * inverse.T @ whitened, noise.pull_back(by_amplitude)


def _under_law(law: StateDependentDiffusion, values: Array, errors: Array, points: Array) -> tuple[float, Array, Array]:
    sizes, floor = law.tape(points, values), law.floor[:, None]
    variances = np.maximum(sizes**2, floor**2)
    squares = errors**2 / variances
    counted = robust_weights(squares)
    by_sizes = 2 * (1 - counted * squares) * (variances > floor**2) * sizes / variances
    by_values = np.einsum("in,ijn->j", by_sizes, law.slopes_at(points, values))
    return float(np.sum(robust_squares(squares) + np.log(variances))), 2 * counted * errors / variances, by_values
