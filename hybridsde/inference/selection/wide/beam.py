"""The search over one state's equations: a beam that adds, swaps, drops and simplifies terms."""

from collections.abc import Iterator, Sequence

import numpy as np

from hybridsde.inference.selection.wide import shapes
from hybridsde.inference.selection.wide.projection import Equation, Regression
from hybridsde.inference.selection.wide.screening import Catalogue, Screen, grid_factors
from hybridsde.inference.selection.wide.terms import Factor, Term, distinct_factors
from hybridsde.inference.subsets import Candidates, search

_ROUNDS = 6
_WIDTH = 3
_PROPOSALS = (7, 10)  # the fewest and the most for each equation in the beam
_WORK = 60_000  # proposals times points
_MOST_SHAPED = 4
_ROWS_EACH = 12  # for each coefficient and constant of the terms with shapes
_REACH = 25  # above the best score: a worse equation is followed only while the beam still gains
_RETUNE = 10  # the gain in −2 ln L for which the rows are whitened anew
_RESCORED = 12
_FEWEST_INDEPENDENT = 30
_SCOUTED = 3
_SCOUT_SLACK = 2
_LONG = 7

Terms = tuple[tuple[int, ...], tuple[Term, ...]]


class Beam:
    """The equations tried for one state.

    Attributes:
        found: the best equation for each set of forms of terms with shapes. The empty set has the best polynomial.
    """

    def __init__(self, regression: Regression, plain: tuple[int, ...], catalogue: Catalogue) -> None:
        """Start the beam from `plain`, the terms of the first fit."""
        self.regression, self.catalogue = regression, catalogue
        self.found: dict[frozenset[object], Equation] = {}
        self._tried: set[object] = set()
        self._expanded: set[object] = set()
        self._screen: Screen | None = None
        self.consider(plain, ())
        self._retune()

    @property
    def ranked(self) -> list[Equation]:
        """The best first."""
        return sorted(self.found.values(), key=lambda equation: equation.score)

    @property
    def polynomial(self) -> Equation:
        """The best equation without shapes."""
        return self.found[frozenset()]

    @property
    def screen(self) -> Screen:
        """The candidates, under the present whitening."""
        if self._screen is None:
            self._screen = self._screen_of(self.catalogue)
        return self._screen

    def _screen_of(self, catalogue: Catalogue) -> Screen:
        factors = grid_factors(self.regression, self.regression.residuals(self.ranked[0]), catalogue)
        return Screen(self.regression, factors, 1 if catalogue.coarse else 2)

    def scout(self) -> Equation | None:
        """Look for an equation with one of a few common shapes that about matches the polynomial or beats it.

        This takes a small fraction of the search's time.
        """
        plain, bar = self.polynomial.plain, self.polynomial.score
        screen = self._screen_of(self.catalogue._replace(of_states=shapes.SCOUTS, coarse=True))
        proposals = screen.proposals(plain, (), _SCOUTED, drops=3 if len(plain) < _LONG else 1)
        fits = [self.regression.fit(each.plain, each.shaped, bar=bar) for each in proposals if each.score < bar]
        # A scout only stands in for the right shape, so one that replaces several terms need not quite win.
        slacks = [_SCOUT_SLACK if len(each.plain) + 1 < len(plain) else -_SCOUT_SLACK for each in fits]
        found = [each for each, slack in zip(fits, slacks, strict=True) if each.score < bar + slack]
        return min(found, key=lambda each: each.score, default=None)

    def consider(self, plain: Sequence[int], shaped: Sequence[Term]) -> None:
        """Fit these terms, unless that has been done, and keep the result if it is the best of its form."""
        starts = tuple(factor.values for factor in distinct_factors(shaped) if factor.shape.is_own)
        key = tuple(plain), frozenset(term.form for term in shaped), starts
        unknowns = len(shaped) + sum(len(factor.free) for factor in distinct_factors(shaped))
        is_carried = len(shaped) <= _MOST_SHAPED and unknowns <= max(len(self.regression.form) // _ROWS_EACH, 2)
        if key not in self._tried and len(key[1]) == len(shaped) and is_carried:
            self._tried.add(key)
            bar = min((equation.score for equation in self.found.values()), default=np.inf)
            self._keep(equation := self.regression.fit(plain, shaped, bar=bar + _REACH))
            for factor in distinct_factors(equation.shaped) if equation.score < bar + _REACH else ():
                for rounded in _rounded(factor):
                    self.consider(equation.plain, [term.replaced({factor: rounded}) for term in equation.shaped])

    def borrow(self, shaped: tuple[Term, ...]) -> None:
        """Try another state's terms: alone, beside the low monomials, and beside or for the best equation's terms."""
        used = {j for term in shaped for factor in term.factors for j in (*factor.variables, *term.monomial)}
        if shaped and used <= {*self.regression.offer.variables, len(self.regression.extents) - 1}:
            best = self.ranked[0]
            for cap in (-1, 1, 2):
                self.consider(np.flatnonzero(self.regression.offer.degrees <= cap).tolist(), shaped)
            for place in range(len(best.shaped) + 1):
                self.consider(best.plain, (*best.shaped[:place], *best.shaped[place + 1 :], *shaped))

    def _keep(self, equation: Equation) -> None:
        known = self.found.get(equation.shapes)
        if np.isfinite(equation.score) and (known is None or equation.score < known.score):
            self.found[equation.shapes] = equation

    def run(self, is_first: bool = True) -> None:
        """Search until no equation near the best is left to follow. A later pass is shorter."""
        self._retune()
        self._best_polynomial()
        degrees = self.regression.offer.degrees
        # A polynomial that stands in for a shape hides it, so the search also starts from low degrees alone.
        for start in dict.fromkeys(tuple(np.flatnonzero(degrees <= cap).tolist()) for cap in (-1, 0, 1, 2)):
            self._add_to(start, (), 2 * self._breadth if is_first else self._breadth // 2)
        self.follow(_ROUNDS if is_first else _ROUNDS // 2)

    def follow(self, rounds: int) -> None:
        """Expand the best equations that have not been expanded, for some rounds."""
        gained = True
        for _ in range(rounds):
            self._retune()
            best = self.ranked[0].score
            waiting = [each for each in self.ranked if (each.plain, each.shapes) not in self._expanded]
            waiting = [each for each in waiting if gained or each.score < best + _REACH]
            # The simplest goes along, so that a stack of stand-ins does not crowd out the beginning of the truth.
            beam = waiting[: _WIDTH - 1]
            beam += sorted(waiting[_WIDTH - 1 : 5 * _WIDTH], key=lambda each: each.score - each.deviance)[:1]
            for equation in beam:
                self._expanded.add((equation.plain, equation.shapes))
                self._add_to(equation.plain, equation.shaped, self._breadth)
            for equation in self.ranked[:_WIDTH]:
                for terms in self._variants(equation):
                    self.consider(*terms)
            if self.ranked[0].score > best - 1:
                self._reshape(self.ranked[0])
            if not gained and self.ranked[0].score > best - 1:
                break
            gained = self.ranked[0].score < best - 1
        for equation in self.ranked[:_WIDTH]:
            self._keep(self.regression.fit(equation.plain, equation.shaped, iterations=30))

    def discount_smooth_residuals(self) -> None:
        """Judge the equations again if even the best leaves smooth residuals, as the solver of simulated data does.

        Such rows are not independent evidence. Done any earlier, this would hide the gains that lead to the best.
        """
        old, residuals = self.regression, self.regression.residuals(self.ranked[0])
        correlation = residuals[1:] @ residuals[:-1] / max(residuals @ residuals, 1e-300)
        repeats = min((1 + correlation) / (1 - correlation), len(residuals) / _FEWEST_INDEPENDENT)
        if (dispersion := old.dispersion_at(self.ranked[0]) * repeats) > 2 * old.dispersion:
            self.move_to(Regression(old.form, old.offer, old.extents, old.charges, dispersion))
            self.follow(1)

    @property
    def _breadth(self) -> int:
        """The proposals to fit for each equation: more on short data, where a fit is cheap."""
        return int(np.clip(_WORK // len(self.regression.offer.known), *_PROPOSALS))

    def _add_to(self, plain: tuple[int, ...], shaped: tuple[Term, ...], count: int) -> None:
        for proposal in self.screen.proposals(plain, shaped, count):
            self.consider(proposal.plain, proposal.shaped)

    def _reshape(self, equation: Equation) -> None:
        """Try every other shape of the same variables in each term's place.

        On precise data a coarse grid ranks the shapes badly, and only fitting their constants tells them apart.
        """
        if ("reshaped", equation.shapes) not in self._expanded:
            self._expanded.add(("reshaped", equation.shapes))
            for place, term in enumerate(equation.shaped):
                rest = equation.shaped[:place] + equation.shaped[place + 1 :]
                for proposal in self.screen.proposals(equation.plain, rest, 2 * self._breadth, like=term):
                    self.consider(proposal.plain, proposal.shaped)

    def _best_polynomial(self) -> None:
        regression, offer = self.regression, self.regression.offer
        if linear := regression.linearised(()):
            candidates = Candidates(linear.plain, offer.penalties, offer.degrees, linear.shaped)
            scores = search(candidates, linear.target, regression.deviance)
            self.consider(sorted(min(scores, key=scores.__getitem__)), ())

    def _retune(self) -> None:
        """Whiten anew if the best equation's residuals call for it: a poor one hides the measurement error."""
        old = self.regression
        form, gain = old.form.tuned(old.drift(self.ranked[0])[0])
        if gain > _RETUNE:
            self.move_to(Regression(form, old.offer, old.extents, old.charges, old.dispersion))
        old = self.regression
        if (dispersion := old.dispersion_at(self.ranked[0])) > 1.3 * old.dispersion:
            self.move_to(Regression(old.form, old.offer, old.extents, old.charges, dispersion))

    def move_to(self, regression: Regression) -> None:
        """Carry over to another regression of the same state the best equations, and the best for each charge."""
        kept, lowest = [self.polynomial, *self.ranked[:_RESCORED]], np.inf
        for equation in sorted(self.ranked, key=lambda each: each.score - each.deviance):
            if equation.deviance < lowest:
                kept.append(equation)
                lowest = equation.deviance
        self.regression, self.found, self._tried, self._expanded, self._screen = regression, {}, set(), set(), None
        for equation in kept:
            self.consider(equation.plain, equation.shaped)

    def _variants(self, equation: Equation) -> Iterator[Terms]:
        """Yield variants of the equation: with a term or a factor less, a shared factor, or a looser factor."""
        plain, shaped, factors = equation.plain, equation.shaped, distinct_factors(equation.shaped)
        for place, term in enumerate(shaped):
            rest = shaped[:place] + shaped[place + 1 :]
            yield plain, rest
            for factor in term.factors if len(term.factors) > 1 else ():
                yield plain, (*rest, Term(term.monomial, (factor,)))
        if shaped and plain:
            yield (), shaped
        for factor in factors:
            twins = [other for other in factors if other != factor and other.form == factor.form]
            for other in [*twins, *self._loosened(factor)]:
                yield plain, tuple(term.replaced({factor: other}) for term in shaped)

    def _loosened(self, factor: Factor) -> Iterator[Factor]:
        """Yield variants of a logistic factor, whose argument takes in a second variable or loses it."""
        for single, double in shapes.LOGISTICS.items():
            if factor.shape is double:
                yield Factor(single, factor.variables[:1], factor.values[:2], factor.bounds[:2])
        for other in self.regression.offer.variables if factor.shape in shapes.LOGISTICS else ():
            if other not in factor.variables:
                own, second = (self.regression.extents[j] for j in (*factor.variables, other))
                anywhere = (-np.inf, np.inf)
                bounds = (factor.bounds[0], anywhere, (-30 * own.sd / second.sd, 30 * own.sd / second.sd))
                yield Factor(shapes.LOGISTICS[factor.shape], (*factor.variables, other), (*factor.values, 0.0), bounds)


def _rounded(factor: Factor) -> Iterator[Factor]:
    for j in factor.free:
        near = factor.shape.round_values.get(factor.shape.constants[j])
        for value in near(factor.values[j]) if near else ():
            if factor.bounds[j][0] < value < factor.bounds[j][1]:
                yield factor.fixed(j, value)
