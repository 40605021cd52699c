"""The wide search over all states' equations."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import sympy
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.inference.selection.wide.beam import Beam
from hybridsde.inference.selection.wide.pilot import Sample
from hybridsde.inference.selection.wide.projection import Equation
from hybridsde.inference.selection.wide.screening import Catalogue
from hybridsde.inference.selection.wide.terms import Factor, Term
from hybridsde.progress import progress
from hybridsde.symbolic.tape import Tape

_PASSES = 3
_NEW_PATH = 100  # the gain in −2 ln L past which the first fit's path may have misled the search


class WideSearch:
    """A beam for each state, along a path that improves with the equations."""

    def __init__(self, sample: Sample, catalogue: Catalogue) -> None:
        self.sample, self.beams = sample, dict[int, Beam]()
        for state, regression in sample.regressions(sample.pilot.drift, {}).items():
            plain = np.flatnonzero(sample.pilot.first.selection.support[state, regression.offer.places])
            self.beams[state] = Beam(regression, tuple(plain.tolist()), catalogue)

    def run(self, states: Sequence[int]) -> None:
        """Search these states' equations. The others keep their polynomials."""
        traced = {state: beam.ranked[0] for state, beam in self.beams.items()}
        for number in range(_PASSES):
            for state in progress(states, "Searching for laws"):
                self.beams[state].run(is_first=number == 0)
            self._exchange_terms(states)
            best = {state: beam.ranked[0] for state, beam in self.beams.items()}
            if not any(self._gain(state, traced[state]) > _NEW_PATH for state in states):
                break
            mixes = {state: beam.regression.form.mix for state, beam in self.beams.items()}
            for state, regression in self.sample.regressions(self.drift(best), mixes).items():
                self.beams[state].move_to(regression)
            traced = best
        for state in states:
            self.beams[state].discount_smooth_residuals()

    def _gain(self, state: int, before: Equation) -> float:
        beam = self.beams[state]
        return beam.regression.fit(before.plain, before.shaped).deviance - beam.ranked[0].deviance

    def _exchange_terms(self, states: Sequence[int]) -> None:
        """Offer each state the others' terms: what one state loses, another often gains."""
        best = {state: beam.ranked[0] for state, beam in self.beams.items()}
        for state in states:
            others = [equation.shaped for other, equation in best.items() if other != state]
            for shaped in dict.fromkeys([*others, *((term,) for terms in others for term in terms)]):
                self.beams[state].borrow(shaped)

    def expression(self, term: Term, constants: Mapping[Factor, Mapping[int, Expr]]) -> Expr:
        """Write the term in the variables' symbols, with `constants` standing for those of its factors."""
        symbols, extents = self.sample.library.variables.symbols, self.sample.extents
        factors = [factor.expression(symbols, extents, constants.get(factor, {})) for factor in term.factors]
        return sympy.Mul(*(symbols[j] for j in term.monomial), *factors)

    def drift(self, equations: Mapping[int, Equation]) -> Callable[[Array], Array]:
        """Make the function from points to the drift (states, n), with these equations in place of the first fit's."""
        library, pilot, parts = self.sample.library, self.sample.pilot, {}
        for state, equation in equations.items():
            regression = self.beams[state].regression
            places = [*np.flatnonzero(library.kept[state]), *regression.offer.places[list(equation.plain)]]
            terms = [library.terms[j] for j in places] + [self.expression(term, {}) for term in equation.shaped]
            multiples = np.append(regression.drift(equation)[1], equation.coefficients)
            parts[state] = Tape(terms, library.variables.symbols), multiples

        def drift(points: Array) -> Array:
            rates, (physics, slopes) = pilot.drift(points), pilot.physics(points)
            for state, (tape, multiples) in parts.items():
                rates[state] = physics[state] + multiples @ np.vstack([slopes[state], tape(points)])
            return rates

        return drift
