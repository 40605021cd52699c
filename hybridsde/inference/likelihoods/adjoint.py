"""The filter's likelihood for many states, with its exact gradient from one backward pass.

The information is the *average information* of variance components. With the gains held, each value has a column c,
the standardised change that it makes in the mean, and a column w, the standardised working variate dV V⁻¹ r of its
change in the data's covariance V. The expectation of cᵀc + cᵀw + wᵀc + ½ wᵀw is Fisher's information.
"""

from functools import cached_property

import numpy as np
import sympy

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.errors import FitError
from hybridsde.inference.library import Library
from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.inference.optimiser import Quadratic
from hybridsde.model.model import StateSpaceModel
from hybridsde.solvers.compiled.adjoint import MIDPOINT, Changes, whiten
from hybridsde.solvers.sweeps import Block, Sweep, blocks_of, can_sweep, program_of
from hybridsde.symbolic.expansion import Expansion, polynomial_part

_FLAT = 1e-14  # of the information with a unit diagonal: a smaller eigenvalue is rounding
_POINTS = 4000


class AdjointLikelihood(FilterLikelihood):
    """The same likelihood as its parent's.

    Args:
        lanes_allowed: whether the parent's finite differences may serve for a model that turns out to be stiff.
    """

    def __init__(self, model: StateSpaceModel, runs: list[Run], lanes_allowed: bool = True) -> None:
        super().__init__(model, runs)
        if model.stiff and not lanes_allowed:
            raise FitError("The drift is stiff, which is very slow in so many states. Insist with likelihood=filter.")

    @cached_property
    def _blocks(self) -> list[Block]:
        return blocks_of(self.form, self.inputs)

    def sweeps(self, model: StateSpaceModel) -> bool:
        """Return whether the backward pass serves for `model`."""
        return can_sweep(model) and np.array_equal(model.extent, self.form.extent)

    def deviances(self, model: StateSpaceModel, values: Array, extents: Array | None = None) -> Array:
        if extents is not None or not self.sweeps(model):
            return super().deviances(model, values, extents)
        return np.array([self._deviance(Sweep(model.at(row), self._blocks)) for row in values])

    def innovations(self, model: StateSpaceModel) -> Array:
        if not self.sweeps(model):
            return super().innovations(model)
        sweep = Sweep(model, self._blocks)
        return np.array([sweep.errors, sweep.variances])

    def _deviance(self, sweep: Sweep) -> float:
        with np.errstate(all="ignore"):
            return float(self._total(np.sum(sweep.errors**2 / sweep.variances + np.log(sweep.variances))))

    def quadratic(self, model: StateSpaceModel, units: Array, moving: Array | slice = slice(None)) -> Quadratic:
        if not self.sweeps(model):
            return super().quadratic(model, units, moving)
        sweep, own = Sweep(model, self._blocks), np.arange(len(model.values))[moving]
        if np.isfinite(deviance := self._deviance(sweep)):
            with np.errstate(all="ignore"):
                gradient, adjoints = _gradient(model, sweep)
                information = _information(model, sweep, adjoints)
            if np.isfinite(information).all() and np.isfinite(gradient).all():
                return _as_least_squares(deviance, gradient[own], information[np.ix_(own, own)])
        return Quadratic(np.inf, np.zeros((len(own), len(own))), np.zeros(len(own)))

    def scores(self, model: StateSpaceModel, library: Library) -> tuple[Array, Array]:
        """Return the derivative of −2 ln L by each coefficient (states, terms), whether or not `model` has the term.

        Also some points (variables, n) of the filter's path.
        """
        states, factor = model.variables.symbols[: len(model.variables.states)], sympy.Dummy()
        smooth = [polynomial_part(factor * term, states).xreplace({factor: sympy.S.One}) for term in library.terms]
        expansion, sweep = Expansion(library.terms, smooth, states), Sweep(model, self._blocks)
        tape, stride = expansion.tape(model.variables.symbols), int(self.inputs.substeps.sum()) // _POINTS + 1
        scores, points = np.zeros(library.allowed.shape), []
        for block in sweep.backwards():
            with np.errstate(all="ignore"):
                scores += sweep.term_scores(expansion, tape, np.empty(0), block).T
            points.append(block[1].points[::stride, MIDPOINT].copy())
        return scores, np.vstack(points).T


def _variance_places(model: StateSpaceModel) -> tuple[Array, Array]:
    """Return the value and the state, (2, ·), of each free process variance; and likewise for each error."""
    noise, observation = model.noise, model.observation
    process = np.array(np.nonzero(np.einsum("vii->vi", noise.amplitude(np.eye(len(noise.free))))))
    probes = observation.variance_function(np.eye(len(observation.free) + 1)[:, :-1])[0].T
    errors = np.array(np.nonzero(probes[:-1] != probes[-1]))
    process[0], errors[0] = model.index(noise)[process[0]], model.index(observation)[errors[0]]
    return process.copy(), errors.copy()


def _gradient(model: StateSpaceModel, sweep: Sweep) -> tuple[Array, list[tuple[Array, Array]]]:
    """Return the derivative of −2 ln L by the values, with variances for sds; and each block's adjoints."""
    (states, values), expansion, tape = program_of(model.drift).by_values
    (process, errors), gradient, adjoints = _variance_places(model), np.zeros(len(model.values)), []
    for block in sweep.backwards():
        scores, by = sweep.term_scores(expansion, tape, model.drift_values, block), block[2]
        np.add.at(gradient, values, scores[np.arange(len(states)), states])
        np.add.at(gradient, process[0], by.process[process[1]])
        np.add.at(gradient, errors[0], by.noise[errors[1]])
        adjoints.append((-by.rates.sum(axis=1) / 2, by.measured / 2))
    return gradient, adjoints[::-1]


def _information(model: StateSpaceModel, sweep: Sweep, adjoints: list[tuple[Array, Array]]) -> Array:
    (states, values), expansion, tape = program_of(model.drift).by_values
    size, (row, by) = len(model.values), expansion.slopes
    places = (np.array([values, states]), np.array([values[row], states[row], by]), *_variance_places(model))
    # Far from the optimum the residuals are not of the size that the model expects, and nor would w be.
    scale = np.sqrt(np.mean(sweep.errors**2 / sweep.variances))
    shifts, information = np.zeros((len(model.variables.states), 2 * size)), np.zeros((size, size))
    for (rows, trace), (process_adjoints, measurement_adjoints) in zip(sweep.forwards(), adjoints, strict=True):
        outputs = expansion.split(tape(np.ascontiguousarray(trace.points[:, MIDPOINT].T), model.drift_values))
        changes = Changes(
            outputs[0].T.copy(), outputs[1].T.copy(), *places, process_adjoints / scale, measurement_adjoints / scale
        )
        found = np.zeros((*rows.measured.shape, 2 * size))
        whiten(sweep.system.shown, rows, trace, changes, shifts, found)
        of_mean, of_covariance = np.hsplit(found[rows.scored > 0], 2)
        of_mean += of_covariance
        information += of_mean.T @ of_mean - of_covariance.T @ of_covariance / 2
    return information


def _as_least_squares(deviance: float, gradient: Array, information: Array) -> Quadratic:
    lengths = np.sqrt(np.abs(information.diagonal()))
    units = np.where(lengths > 0, lengths, 1)
    sizes, axes = np.linalg.eigh(information / np.outer(units, units))
    roots = np.sqrt(np.maximum(np.abs(sizes), _FLAT))  # by chance, a direction that is nearly flat may be negative
    return Quadratic(deviance, roots[:, None] * axes.T * lengths, -axes.T @ (gradient / units) / roots / 2)
