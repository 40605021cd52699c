"""The closed-form likelihoods as a function of all unknowns, with its gradient.

Each step is a regression on one point that owes nothing to its noise: its start for `euler`, and its expected
midpoint for `trapezoid`, which is the first stage of two-stage least squares. The residuals are those of the fit, less
what a change of the values adds to the drift there. Where that is linear and G is constant, the steps are folded into
a triangle once, and an evaluation costs the same for any number of them.
"""

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.increments import Chunk, Increments
from hybridsde.inference.law_fit import LARGEST_SQUARE, capped_deviance
from hybridsde.inference.quadrature import EndCorrection, centres, kicks
from hybridsde.inference.regression import qr_update
from hybridsde.model.unknowns import Unknowns
from hybridsde.symbolic.tape import Tape


class StepDensity:
    def __init__(self, unknowns: Unknowns, increments: Increments, likelihood: str, lag: float) -> None:
        equations, drift = unknowns.equations, unknowns.equations.drift
        self.unknowns, self.equations, self.known, self.count = unknowns, equations, drift.known, len(increments)
        self.likelihood = likelihood
        sample = increments.thinned(50_000).whole()
        self.correction = EndCorrection(equations, sample, lag) if likelihood == "trapezoid" else None
        self.curved = not self.known.linear.all()
        # What each value multiplies in each state's drift, as (state, value, expression).
        parts = [(term.state, len(self.known.free) + j, term.expression) for j, term in enumerate(drift.terms)]
        if not self.curved:
            parts += [
                (i, j, slope) for i, row in enumerate(self.known.slopes) for j, slope in enumerate(row) if slope != 0
            ]
        columns = {expression: k for k, expression in enumerate(dict.fromkeys(part[2] for part in parts))}
        self.states, self.owners, self.columns = (
            np.array([(i, j, columns[e]) for i, j, e in parts], int).reshape(-1, 3).T
        )
        self.tape = Tape(list(columns), drift.variables.symbols)
        if self.curved or equations.noise.law:
            steps = increments.whole()
            self.points, self.root_dt, rows = (
                centres(equations, steps, likelihood),
                np.sqrt(steps.dt),
                self._rows(steps),
            )
            self.physics = self.known(self.points, equations.physics_values)
        else:
            triangle = np.zeros((len(columns) + increments.states,) * 2, order="F")
            for chunk in increments.chunks():
                triangle = qr_update(triangle, self._rows(chunk).T)
            rows = triangle.T
        self.features, self.kicks = np.split(rows, [len(columns)])

    def _rows(self, chunk: Chunk) -> Array:
        features = self.tape(centres(self.equations, chunk, self.likelihood)) * np.sqrt(chunk.dt)
        return np.vstack([features, kicks(self.equations, chunk, self.likelihood, self.correction)])

    def __call__(self, vector: Array, directions: Array) -> tuple[float, Array]:
        """−2 ln L, and its slope along each column of `directions`."""
        values, of_noise = np.split(vector, [len(self.equations.values)])
        weights, free = np.zeros((len(self.kicks), len(self.features))), len(self.known.free)
        np.add.at(weights, (self.states, self.columns), (values - self.equations.values)[self.owners])
        errors = self.kicks - weights @ self.features
        if self.curved:
            errors -= (self.known(self.points, values[:free]) - self.physics) * self.root_dt
        deviance, by_errors, by_noise = (self._lawful if self.equations.noise.law else self._constant)(errors, of_noise)
        by_values = -np.bincount(self.owners, (by_errors @ self.features.T)[self.states, self.columns], len(values))
        if self.curved:
            by_physics = np.einsum(
                "in,ijn->j", by_errors * self.root_dt, self.known.slopes_at(self.points, values[:free])
            )
            by_values = by_values - np.pad(by_physics, (0, len(values) - free))
        return deviance, np.append(by_values, by_noise) @ directions

    def _constant(self, errors: Array, numbers: Array) -> tuple[float, Array, Array]:
        """−2 ln L, and its derivatives by the errors and by the numbers of G."""
        amplitude = np.einsum("k,kij->ij", numbers, self.unknowns.places)
        if not amplitude.diagonal().all():
            return np.inf, errors, numbers
        inverse = np.linalg.inv(amplitude)
        whitened = inverse @ errors
        scatter = whitened @ whitened.T
        by_amplitude = 2 * (np.diag(self.count / amplitude.diagonal()) - inverse.T @ scatter)
        deviance = scatter.trace() + 2 * self.count * np.log(amplitude.diagonal()).sum()
        return deviance, 2 * inverse.T @ whitened, np.einsum("ij,kij->k", by_amplitude, self.unknowns.places)

    def _lawful(self, errors: Array, values: Array) -> tuple[float, Array, Array]:
        law = self.equations.noise.law
        assert law is not None
        sizes, floor = law.form.tape(self.points, values), law.floor[:, None]
        variances = np.maximum(sizes**2, floor**2)
        squares = errors**2 / variances
        counted = LARGEST_SQUARE / np.maximum(squares, LARGEST_SQUARE)
        by_sizes = 2 * (1 - counted * squares) * (variances > floor**2) * sizes / variances
        by_values = np.einsum("in,ijn->j", by_sizes, law.form.slopes_at(self.points, values))
        return float(np.sum(capped_deviance(squares) + np.log(variances))), 2 * counted * errors / variances, by_values
