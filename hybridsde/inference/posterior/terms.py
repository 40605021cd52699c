"""What a posterior over the whole library says of which terms belong, by its Gaussian approximation."""

import numpy as np
from scipy.linalg import solve_triangular

from hybridsde.arrays import Array
from hybridsde.inference.least_squares import unit_columns
from hybridsde.inference.library import Library
from hybridsde.inference.problem import Problem, Selection
from hybridsde.inference.selection.threshold import select_by_threshold
from hybridsde.inference.subsets import Candidates, inclusion
from hybridsde.model.model import StateSpaceModel


def inclusion_probabilities(model: StateSpaceModel, coefficients: Array, library: Library, count: int) -> Array:
    """Estimate the probability that each term belongs in the drift.

    A set of terms has a probability proportional to exp(−criterion/2), with the criterion of `search`.
    """
    states, columns = np.nonzero(library.support_of(model.drift.terms))
    optional, probabilities = ~library.kept[states, columns], np.ones(len(states))
    for state in np.unique(states[optional]):
        own = np.flatnonzero(optional & (states == state))
        design, penalties = _design(model, own), library.penalties(count)[columns[own]]
        candidates = Candidates(design, penalties, library.degrees[columns[own]], design[:, :0])
        probabilities[own] = inclusion(candidates, design @ coefficients[own])
    return probabilities


def thresholded(model: StateSpaceModel, coefficients: Array, problem: Problem, count: int) -> Selection:
    """Select terms as `select=threshold` does, starting from `coefficients`."""
    full = problem.library.support_of(model.drift.terms)
    design = _design(model, np.arange(full.sum()))
    (unit, lengths), target = unit_columns(design), design @ coefficients

    def refit(support: Array) -> tuple[Array, float]:
        kept, table = support[full], np.zeros(full.shape)
        solution = np.linalg.lstsq(unit[:, kept], target)[0]
        table[support] = solution / lengths[kept]
        return table, float(np.sum((unit[:, kept] @ solution - target) ** 2))

    return select_by_threshold(problem, full, refit, count)


def _design(model: StateSpaceModel, terms: Array) -> Array:
    """Build a design such that ‖design @ change‖² is the χ² of a change in these terms' coefficients.

    All other values are free to follow.
    """
    triangle = np.linalg.qr(model.root[model.drift.coefficients][terms].T, mode="r")
    return solve_triangular(triangle, np.eye(len(terms)), trans="T")
