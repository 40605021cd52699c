"""Fit terms that own constants by the true likelihood, whichever that is.

For the time of the fit such terms join the physics, whose parameters every likelihood can estimate. The plain terms
are selected beside them as usual.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.data.sampling import beginnings
from hybridsde.inference.least_squares import span
from hybridsde.inference.library import Library
from hybridsde.inference.optimiser import NoiseScales
from hybridsde.inference.problem import Estimate, Problem, Start
from hybridsde.inference.selection.wide.pilot import Pilot
from hybridsde.model.drift import Drift
from hybridsde.model.drift_terms import DriftTerm, SparseTerms, Term
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.physics import KnownDrift

Fitter = Callable[[Problem], Estimate]
_SHORTEST_BEGINNING = 1000  # rows


class PhysicsWithTerms(KnownDrift):
    """The physics plus sparse terms, as one part whose parameters are those of both. It is never saved."""

    def __init__(self, known: KnownDrift, terms: SparseTerms) -> None:
        rows = [own + added for own, added in zip(known.rows, terms.rows, strict=True)]
        DriftTerm.__init__(self, rows, [*known.parameters, *terms.parameters], known.variables)
        self.known, self.physics, self.is_symbolic, self.module = known, known.physics, known.is_symbolic, known.module

    def nonsymbolic(self, points: Array, values: Array) -> Array:
        return self.known.nonsymbolic(points, values[: len(self.known.free)])


def fit_terms(
    problem: Problem, fit: Fitter, shaped: SparseTerms, start: Array, plain: Array, like: StateSpaceModel
) -> Estimate:
    """Fit the problem with the `shaped` terms in it. Its criterion has no charge for them.

    Args:
        start: the values of the physics' parameters, then those of `shaped`.
        plain: (states, the library's terms): coefficients to start from.
        like: a fit of the same data, for the noise and all else to start from.
    """
    known = PhysicsWithTerms(problem.known, shaped) if shaped.terms else problem.known
    support = (plain != 0) & problem.library.allowed | problem.library.kept
    found = fit(
        replace(problem, known=known, start=Start(np.clip(start, *known.space.limits), support, plain[support], like))
    )
    terms = sorted([*found.model.drift.terms, *shaped.terms], key=lambda term: term.state)
    return replace(found, model=found.model.with_parts(drift=Drift(problem.known, terms, shaped.constants)))


def fit_again(problem: Problem, fit: Fitter, model: StateSpaceModel) -> Estimate:
    """Fit the terms of `model` that the problem's library lacks, beside those that it has, from the model's values."""
    terms = [term for term in model.drift.terms if term.expression not in problem.library.terms]
    shaped = SparseTerms(model.variables, terms, model.drift.constants)
    start = np.append(model.physics_values, model.values_of(shaped))
    return fit_terms(problem, fit, shaped, start, coefficient_table(model, problem.library), model)


def gain_of_adding(first: Estimate, runs: list[Run], terms: list[Term]) -> float:
    """The score statistic of further `terms` without constants: what they would gain in the filter's −2 ln L."""
    from hybridsde.inference.likelihoods.filter import FilterLikelihood  # Numba is slow to import

    drift = first.model.drift.with_terms(list(dict.fromkeys([*first.model.drift.terms, *terms])))
    model = replace(first.model.with_parts(drift=drift), step=first.likelihood_settings["substep"])
    quadratic = FilterLikelihood(model, runs).quadratic(model, NoiseScales().units(model.space, model.values))
    if not np.isfinite(quadratic.deviance):
        return np.inf
    old = quadratic.design[:, model.space.index(first.model.space.parameters)]
    return float(np.sum((quadratic.target @ span(quadratic.design)) ** 2) - np.sum((quadratic.target @ span(old)) ** 2))


def owns_constants(term: Term, model: StateSpaceModel) -> bool:
    """Whether one of the model's terms has a constant inside."""
    return any(term.expression.has_free(constant.symbol) for constant in model.drift.constants)


def coefficient_table(model: StateSpaceModel, library: Library) -> Array:
    """(states, the library's terms): the model's coefficients, and zero for a term that it lacks."""
    table, places = np.zeros(library.allowed.shape), {term: j for j, term in enumerate(library.terms)}
    for (state, expression), coefficient in zip(model.drift.terms, model.coefficients, strict=True):
        if expression in places:
            table[state, places[expression]] = coefficient
    return table


def pilot_of(problem: Problem, runs: list[Run], first: Estimate, most_rows: int) -> Pilot:
    """What the search needs of the first fit. The filter reads about `most_rows` rows at most."""
    model, known, d = first.model, problem.known, len(problem.known.variables.states)
    columns = {state: column for column, state in model.observation.shown.items()}
    if first.likelihood == "filter":
        from hybridsde.solvers.smoother import filtered  # Numba is slow to import

        runs = beginnings(runs, most_rows, _SHORTEST_BEGINNING)
        found = filtered(model, runs)
        states = np.split(found.moments.mean[found.inputs.data_rows, :d], np.cumsum([len(run) for run in runs])[:-1])
    else:
        states = [run.values for run in runs]
    return Pilot(
        *(runs, states, columns, first.selection.support, model.drift_at),
        physics=lambda points: known(points, model.physics_values),
        physics_slopes=lambda points: known.slopes_at(points, model.physics_values),
        variances=lambda points: model.noise_profile(points) ** 2,
        step=model.step,
        euler=first.likelihood == "euler",
        held_inputs=model.held_inputs,
        is_rough=first.likelihood == "filter",
        steps=first.count,
        dispersion=first.dispersion,
    )
