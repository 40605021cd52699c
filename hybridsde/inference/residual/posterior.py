"""The joint Gaussian posterior of the residual's last layer and the drift's other unknowns, given the features."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, cholesky
from scipy.sparse.csgraph import connected_components

from hybridsde.arrays import Array
from hybridsde.inference.least_squares import bounded_least_squares
from hybridsde.inference.residual.linearisation import Coefficients, Linearisation
from hybridsde.model.features import Features

_JITTER = 1e-14


class Weights(NamedTuple):
    """The weights of one state's features: mean + coupling @ (values − their mean) + root @ standard normals."""

    mean: Array
    root: Array
    coupling: Array


class Posterior(NamedTuple):
    """The result of one Gauss–Newton step.

    Attributes:
        values, covariance: of the active coefficients, with the weights integrated out.
        layers: one for each state.
        complexity: what integrating out the weights adds to −2 ln L: ‖w‖² and the log determinant of their precision.
        changes: for each state, the response (rows,) to this step.
    """

    values: Array
    covariance: Array
    layers: list[Weights]
    complexity: float
    changes: list[Array]


def solve_posterior(
    linearisation: Linearisation, coefficients: Coefficients, residual: Array, features: list[Features]
) -> Posterior:
    """Replace the `residual` (d, n) of the linearised model by a weighted sum of each state's `features`."""
    active = np.flatnonzero(coefficients.active)
    weights = 1 / coefficients.prior_sd[active] ** 2
    precision, gradient = np.diag(weights), weights * (coefficients.prior_mean - coefficients.values)[active]
    count, labels = connected_components(np.abs(linearisation.coupling) > 1e-9)
    groups = [
        _Group(np.flatnonzero(labels == label), linearisation, coefficients, residual, features)
        for label in range(count)
    ]
    for group in groups:
        precision, gradient = precision + group.precision, gradient + group.gradient
    step, covariance = _bounded_step(precision, gradient, coefficients)
    found = {state: result for group in groups for state, result in group.results(step).items()}
    layers, changes = map(list, zip(*(found[state] for state in range(len(features))), strict=True))
    complexity = sum(group.log_det for group in groups) + sum(layer.mean @ layer.mean for layer in layers)
    return Posterior(coefficients.values[active] + step, covariance, layers, float(complexity), changes)


def _bounded_step(precision: Array, gradient: Array, coefficients: Coefficients) -> tuple[Array, Array]:
    active = np.flatnonzero(coefficients.active)
    if not len(active):
        return gradient, precision
    lengths = np.sqrt(np.maximum(precision.diagonal(), 1e-300))
    sizes, directions = np.linalg.eigh(precision / np.outer(lengths, lengths))
    roots = np.sqrt(np.maximum(sizes, _JITTER))
    design, target = (directions * roots).T * lengths, directions.T @ (gradient / lengths) / roots
    limits = (coefficients.limits - coefficients.values)[:, active]
    return bounded_least_squares(design, target, limits, [coefficients.names[i] for i in active])


class _Group:
    """States whose data is coupled. `precision` and `gradient` are theirs in the coefficients, without the weights."""

    def __init__(
        self,
        states: Array,
        linearisation: Linearisation,
        coefficients: Coefficients,
        residual: Array,
        features: list[Features],
    ) -> None:
        self._states, self._free = states, int(coefficients.active.sum())
        self._linearisation, self._coefficients = linearisation, coefficients
        self._residual, self._features = residual, features
        edges = self._free + np.cumsum([0, *(len(features[state]) for state in states)])
        places = np.cumsum(coefficients.active) - 1
        self._columns, designs, removed = [], [], []
        for state, first, last in zip(states, edges[:-1], edges[1:], strict=True):
            self._columns.append(np.append(places[self._active(state)], np.arange(first, last)))
            rows = linearisation.design(state, self._active(state), self._changes(state))
            designs.append(rows[:, :-1])
            removed.append(rows[:, -1])
        coupling = linearisation.coupling[np.ix_(states, states)]
        targets = linearisation.residuals[states] + coupling @ np.array(removed)
        gram, gradient = np.zeros((edges[-1], edges[-1])), np.zeros(edges[-1])
        for i, (own, design) in enumerate(zip(self._columns, designs, strict=True)):
            gradient[own] += design.T @ targets[i]
            gram[np.ix_(own, own)] += design.T @ design
            for j, other in enumerate(self._columns[:i]):
                block = coupling[i, j] * (design.T @ designs[j])
                gram[np.ix_(own, other)] += block
                gram[np.ix_(other, own)] += block.T
        self._eliminate_weights(gram, gradient)

    def _active(self, state: int) -> Array:
        unknowns = self._coefficients.slopes[state][0]
        return unknowns[self._coefficients.active[unknowns]]

    def _changes(self, state: int) -> Array:
        """Tabulate the active slopes, the features, and last what is removed from the drift, as (n, columns)."""
        unknowns, slopes = self._coefficients.slopes[state]
        active = self._coefficients.active[unknowns]
        removed = self._residual[state] + slopes[:, ~active] @ self._coefficients.values[unknowns[~active]]
        return np.column_stack([slopes[:, active], self._linearisation.expected(self._features[state]), removed])

    def _eliminate_weights(self, gram: Array, gradient: Array) -> None:
        values, weights = slice(self._free), slice(self._free, None)
        identity = np.eye(len(gram) - self._free)
        factor = cholesky(gram[weights, weights] + identity, lower=True)
        self._covariance = cho_solve((factor, True), identity)
        self._mean = cho_solve((factor, True), gradient[weights])
        self._coupling = -cho_solve((factor, True), gram[weights, values])
        self.log_det = float(2 * np.log(factor.diagonal()).sum())
        self.precision = gram[values, values] + gram[values, weights] @ self._coupling
        self.gradient = gradient[values] - gram[values, weights] @ self._mean

    def results(self, step: Array) -> dict[int, tuple[Weights, Array]]:
        """Give each state's layer after this `step` of the coefficients, and the response to both."""
        solution, found = np.append(step, self._mean + self._coupling @ step), {}
        for state, columns in zip(self._states.tolist(), self._columns, strict=True):
            own = columns[columns >= self._free] - self._free
            root = _root(self._covariance[np.ix_(own, own)])
            unknowns, changes, step = self._active(state), self._changes(state), np.append(solution[columns], -1)
            count = len(unknowns)  # the other columns are summed first, since each response costs a pass
            changes = np.column_stack([changes[:, :count], changes[:, count:] @ step[count:]])
            response = self._linearisation.design(state, unknowns, changes) @ np.append(step[:count], 1)
            found[state] = Weights(solution[self._free + own], root, self._coupling[own]), response
        return found


def _root(covariance: Array) -> Array:
    """Return a triangular root. The covariance is at most the prior's, so an absolute jitter suits it."""
    return cholesky((covariance + covariance.T) / 2 + _JITTER * np.eye(len(covariance)), lower=True)
