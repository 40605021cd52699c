"""From the beams' equations to whole systems, written as expressions with named constants."""

import math
from collections.abc import Collection, Iterator, Mapping
from itertools import count
from typing import NamedTuple

import numpy as np
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.inference.selection.wide.projection import Equation, refine
from hybridsde.inference.selection.wide.system import WideSearch
from hybridsde.inference.selection.wide.terms import Factor, distinct_factors
from hybridsde.model.drift_terms import Term
from hybridsde.model.parameters import Parameter

_LOOKED_AT = 10  # of each state's equations, for shapes that another state has too
_NEAR = 12  # above the best score: such an equation may still win under the true likelihood
_FAR = 40

Choice = Mapping[int, Equation]  # an equation for each state that was searched


class Finalist(NamedTuple):
    """A system of equations, with the values from which to fit it.

    Attributes:
        terms, coefficients: the terms with shapes.
        origins: for each, its state and the search's term.
        constants: the parameters inside them. The mean of each is its starting value, and not a prior.
        plain: (states, the library's terms): the coefficients of the other terms; zero where a term is absent.
        physics: (states, free parameters): each state's estimate of the change in the physics' parameters.
        charge: what the terms with shapes add to the criterion.
    """

    terms: list[Term]
    coefficients: list[float]
    origins: list[tuple[int, object]]
    constants: list[Parameter]
    plain: Array
    physics: Array
    charge: float


def best_choice(search: WideSearch) -> Choice:
    """Choose each state's best equation, unless others do better together by sharing a factor."""
    ranked = {state: [each for each in beam.ranked if is_sound(each)] for state, beam in search.beams.items()}
    best = {state: equations[0] for state, equations in ranked.items()}
    having: dict[object, dict[int, Equation]] = {}
    for state, equations in ranked.items():
        for equation in reversed(equations[:_LOOKED_AT]):
            for factor in distinct_factors(equation.shaped) if equation.score < best[state].score + _FAR else ():
                having.setdefault(factor.form, {})[state] = equation
    choices = [best, *(best | changed for changed in having.values() if len(changed) > 1)]
    return min((shared(search, choice) for choice in choices), key=lambda choice: score(search, choice))


def is_sound(equation: Equation) -> bool:
    """Tell whether all constants are off their bounds, where a shape would really be another."""
    return not any(factor.on_bound for factor in distinct_factors(equation.shaped))


def alternatives(search: WideSearch, state: int, chosen: Equation) -> Iterator[Equation]:
    """Yield a state's other equations that come near the best, and are not just a better one with a term added."""
    beam, before = search.beams[state], [chosen.shapes]
    for equation in beam.ranked:
        is_simpler = len(equation.shaped) < len(chosen.shaped)
        is_near = equation.score < beam.ranked[0].score + (_FAR if is_simpler else _NEAR)
        is_new = not any(shapes == equation.shapes or (shapes and shapes < equation.shapes) for shapes in before)
        if is_near and is_new and is_sound(equation):
            before.append(equation.shapes)
            yield equation


def charge_of(search: WideSearch, choice: Choice) -> float:
    """Sum the charges of all terms with shapes. A factor that several states share is paid for once."""
    terms = [term for equation in choice.values() for term in equation.shaped]
    return next(iter(search.beams.values())).regression.charges.of_terms(terms)


def score(search: WideSearch, choice: Choice) -> float:
    """Compute the criterion on the weak form, up to a constant."""
    plain = sum(search.beams[s].regression.offer.penalties[list(each.plain)].sum() for s, each in choice.items())
    return sum(equation.deviance for equation in choice.values()) + plain + charge_of(search, choice)


def shared(search: WideSearch, choice: Choice) -> Choice:
    """Tie the constants of factors that have the same form in several equations, where that lowers the score."""
    factors = distinct_factors(term for equation in choice.values() for term in equation.shaped)
    for form in dict.fromkeys(factor.form for factor in factors):
        alike = {s: [f for f in distinct_factors(each.shaped) if f.form == form] for s, each in choice.items()}
        group = list(dict.fromkeys(factor for own in alike.values() for factor in own))
        if len(group) > 1:
            trials = [_tied(search, choice, dict.fromkeys(group, one)) for one in group[:3]]
            choice = min([choice, *trials], key=lambda each: score(search, each))
    return choice


def _tied(search: WideSearch, choice: Choice, changes: Mapping[Factor, Factor]) -> Choice:
    states = [state for state, equation in choice.items() if equation.shaped]
    regressions, fits = [search.beams[state].regression for state in states], []
    for state, regression in zip(states, regressions, strict=True):
        shaped = list(dict.fromkeys(term.replaced(changes) for term in choice[state].shaped))
        fits.append((regression.equation(choice[state].plain, shaped, linear := regression.linearised(shaped)), linear))
    tied = {state: equation for state, (equation, _) in zip(states, refine(regressions, fits, 15), strict=True)}
    return {**choice, **tied} if all(map(is_sound, tied.values())) else choice


def finalist_of(search: WideSearch, choice: Choice, first: Array, taken: Collection[str]) -> Finalist:
    """Write `choice` out. `first` is the first fit as a `Finalist.plain`, and the names in `taken` are avoided."""
    library, names = search.sample.library, set(taken)
    constants: dict[Factor, dict[int, Parameter]] = {}
    by_own_name: dict[str, Parameter] = {}
    for factor in distinct_factors(term for equation in choice.values() for term in equation.shaped):
        constants[factor] = {}
        for j in factor.free:
            stem, value = factor.shape.constants[j], factor.values[j]
            # A name that the user wrote in several terms is one constant, unless the data plainly says otherwise.
            if factor.shape.is_own and stem in by_own_name and math.isclose(value, by_own_name[stem].mean, rel_tol=0.2):
                constants[factor][j] = by_own_name[stem]
                continue
            name = next(name for n in count(1) if (name := stem + str(n) * (n > 1)) not in names)
            value = math.remainder(value, 2 * math.pi) if stem == "phase" and not factor.shape.is_own else value
            low, high = map(float, factor.bounds[j])
            constants[factor][j] = Parameter(name, value, low=low, high=high)
            names.add(name)
            if factor.shape.is_own:
                by_own_name.setdefault(stem, constants[factor][j])
    symbols: dict[Factor, dict[int, Expr]] = {f: {j: p.symbol for j, p in own.items()} for f, own in constants.items()}
    terms, origins, plain = dict[Term, float](), dict[Term, tuple[int, object]](), first.copy()
    physics = np.zeros((len(plain), len(search.sample.pilot.first.model.physics_values)))
    for state, equation in choice.items():
        regression, plain[state] = search.beams[state].regression, 0
        physics[state], plain[state, library.kept[state]] = np.split(regression.drift(equation)[1], [physics.shape[1]])
        plain[state, regression.offer.places[list(equation.plain)]] = equation.coefficients[: len(equation.plain)]
        for term, coefficient in zip(equation.shaped, equation.coefficients[len(equation.plain) :], strict=True):
            key = Term(state, search.expression(term, symbols))
            terms[key], origins[key] = terms.get(key, 0) + float(coefficient), (state, term)
    parameters = list(dict.fromkeys(parameter for own in constants.values() for parameter in own.values()))
    charge = charge_of(search, choice)
    return Finalist(list(terms), list(terms.values()), list(origins.values()), parameters, plain, physics, charge)
