"""The whole wide search: scout, search, refit the finalists by the true likelihood, and name a winner."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.increments import Increments
from hybridsde.data.run import Run
from hybridsde.errors import ConfigError, DataError, FitError
from hybridsde.inference.problem import Estimate, Problem
from hybridsde.inference.selection.wide import finalists, shapes
from hybridsde.inference.selection.wide.finalists import Choice, Finalist
from hybridsde.inference.selection.wide.own_terms import shape_of
from hybridsde.inference.selection.wide.pilot import MOST_STEPS, Pilot, Sample
from hybridsde.inference.selection.wide.projection import Equation
from hybridsde.inference.selection.wide.refit import (
    Fitter,
    coefficient_table,
    fit_again,
    fit_terms,
    gain_of_adding,
    pilot_of,
)
from hybridsde.inference.selection.wide.rivals import Rival, greatest_difference, surroundings
from hybridsde.inference.selection.wide.screening import Catalogue
from hybridsde.inference.selection.wide.system import WideSearch
from hybridsde.model.drift_terms import SparseTerms, Term
from hybridsde.model.model import StateSpaceModel
from hybridsde.progress import progress

CLEAR_WIN = 6  # in the criterion: odds of 20 to 1
_SCOUTED_STEPS, _SCOUTED_ROUGH_STEPS = 15_000, 5000  # rows that must be whitened cost more
_EXACT = 1e-4  # of the steps
_FEW_STATES = 4
_REFITS = (2, 6)  # of alternatives: the fewest and the most
_REFIT_WORK = 60_000  # refits times rows
_REFIT_BUDGET = 50  # of (1 + constants)², summed over refits, which is about how their time grows
_RIVALS = 3
_FLAWED = 5  # the dispersion


class Outcome(NamedTuple):
    """The winner of the search.

    Attributes:
        lead: by how much the best system with shapes beats the polynomial; None if none came near.
    """

    estimate: Estimate
    lead: float | None = None
    rivals: tuple[Rival, ...] = ()


class _Entry(NamedTuple):
    """A system under the true likelihood. The estimate's criterion includes the charges of its shapes."""

    choice: Choice
    estimate: Estimate


def search_laws(
    problem: Problem, runs: list[Run], first: Estimate, fit: Fitter, library: str, guide: StateSpaceModel | None = None
) -> Outcome:
    """Look for a better system than the polynomial fit `first`.

    Args:
        fit: fits a problem to `runs` by the true likelihood.
        library: `wide` searches every state. `auto` searches where a quick look finds a reason, and keeps `first`
            unless it clearly loses. `polynomial` tries only the user's terms that have constants.
        guide: a model whose drift is better than that of `first`, such as one with a residual. The user did
            not ask for a wide law then, so one must win clearly.
    """
    own = [shape_of(term, problem.library.variables.symbols) for term in problem.library.with_constants]
    catalogue = Catalogue((), (), own) if library == "polynomial" else Catalogue(shapes.OF_STATES, shapes.OF_TIME, own)
    pilot = pilot_of(problem, runs, first, 4 * MOST_STEPS)
    pilot = pilot._replace(drift=guide.drift_at) if guide else pilot
    is_cautious = library == "auto" and not own
    with np.errstate(all="ignore"):
        states = (
            _promising(problem, first, pilot, catalogue) if is_cautious else list(range(len(problem.library.allowed)))
        )
        if not states or not (search := WideSearch(Sample(problem.library, pilot), catalogue)).beams:
            return Outcome(first)
        search.run([state for state in states if state in search.beams])
        must_be_clear = is_cautious or (guide is not None and library == "wide")
        return _Contest(problem, fit, first, search).decide(CLEAR_WIN if must_be_clear else 0)


def _promising(problem: Problem, first: Estimate, pilot: Pilot, catalogue: Catalogue) -> list[int]:
    """The states worth a search. One poor equation misleads the fit of the others, so a few are searched together."""
    most = _SCOUTED_ROUGH_STEPS if pilot.is_rough else _SCOUTED_STEPS
    search = WideSearch(Sample(problem.library, pilot, most, is_scouting=True), catalogue)
    scouts = {state: beam.scout() for state, beam in search.beams.items()}
    # Where the polynomial is exact, a further shape can only fit the quadrature, so one must shorten the equation.
    longest = np.where(_is_exact(first, pilot), first.selection.support.sum(axis=1) - 1, np.inf)
    states = [
        state
        for state, found in scouts.items()
        if found and len(found.plain) + len(found.shaped) <= longest[state] and _may_win(search, first, state, found)
    ]
    return list(scouts) if states and len(scouts) <= _FEW_STATES else states


def _is_exact(first: Estimate, pilot: Pilot) -> Array:
    """Marks the states whose steps the closed-form fit `first` explains all but entirely."""
    if first.likelihood == "filter":
        return np.zeros(len(first.model.amplitude), dtype=bool)
    steps = Increments.along(pilot.runs).thinned(_SCOUTED_STEPS).whole()
    return np.sum(first.model.amplitude**2, axis=1) < _EXACT**2 * np.mean(steps.rate**2 * steps.dt, axis=1)


def _may_win(search: WideSearch, first: Estimate, state: int, equation: Equation) -> bool:
    """Whether the filter leaves an equation a chance against the polynomial, without the cost of a fit.

    On coarse data the weak form has errors of its own, which shapes can fit. The bound is generous: it counts the gain
    of adding the shapes to the polynomial, and also the charges of the terms that they replace.
    """
    if not equation.shaped or first.likelihood != "filter":
        return True
    regression, library = search.beams[state].regression, search.sample.library
    terms = [Term(state, search.expression(term, {})) for term in equation.shaped]
    gain = gain_of_adding(first, search.sample.pilot.runs, terms)
    penalties = library.penalties(first.count) * ~library.kept[state]
    saved = penalties @ first.selection.support[state] - regression.offer.penalties[list(equation.plain)].sum()
    return gain > first.count / 10 or 1.5 * gain + saved + CLEAR_WIN > regression.charges.of_terms(equation.shaped)


class _Contest:
    """Refits the search's best system, and then alternatives for one state at a time."""

    def __init__(self, problem: Problem, fit: Fitter, first: Estimate, search: WideSearch) -> None:
        self.problem, self.fit, self.search = problem, fit, search
        self.polynomial = _Entry({state: beam.polynomial for state, beam in search.beams.items()}, first)
        self.first, self.entries = first, [self.polynomial]
        self.spent = 0
        self.points = surroundings(search.sample.points)

    def decide(self, margin: float) -> Outcome:
        """The winner, which must beat the polynomial by `margin` to have any shape."""
        search, choice = self.search, finalists.best_choice(self.search)
        choice = {s: each if self._may_win(s, each) else self.polynomial.choice[s] for s, each in choice.items()}
        if margin and finalists.score(search, choice) >= finalists.score(search, self.polynomial.choice):
            return Outcome(self.first)
        best = self._better(self.polynomial, choice)
        is_lost = bool(margin) and best is self.polynomial  # then lesser finalists will not win clearly
        for state, equation in progress([] if is_lost else self._alternatives(choice), "Refitting the finalists"):
            if self.spent > _REFIT_BUDGET:
                break
            base = choice if best is self.polynomial else best.choice
            if not (base[state].shaped and base[state].shapes < equation.shapes):  # not the best with a term added
                best = self._better(best, finalists.shared(search, {**base, state: equation}))
        shaped = [entry for entry in self.entries if any(each.shaped for each in entry.choice.values())]
        lead = max((-self._behind(entry, self.polynomial) for entry in shaped), default=None)
        winner = best if lead is not None and lead > margin else self.polynomial
        rivals = tuple(self._rivals(winner)[:_RIVALS])
        return Outcome(self.first if winner is self.polynomial else self._completed(winner), lead, rivals)

    def _completed(self, winner: _Entry) -> Estimate:
        """The winner with its plain terms selected among all. In the contest it could only lose those it came with."""
        library, found = self.problem.library, winner.estimate
        # Where gains are discounted, the true likelihood would add terms for the sensor's flaws.
        closed = [state for state, each in winner.choice.items() if each.shaped and self._dispersion(state) > _FLAWED]
        allowed = library.allowed.copy()
        allowed[closed] &= found.selection.support[closed]
        problem = replace(self.problem, library=replace(library, allowed=allowed))
        with suppress(FitError, DataError, ConfigError):
            whole = fit_again(problem, self.fit, found.model)
            whole = replace(whole, criterion=whole.criterion + finalists.charge_of(self.search, winner.choice))
            if self._is_valid(whole) and (whole.criterion < found.criterion + 1 or problem.select != "search"):
                return whole
        return found

    def _is_valid(self, estimate: Estimate) -> bool:
        """Whether it is comparable with the first fit, and no constant has run to its bound."""
        model = estimate.model
        own = model.space.index(model.drift.constants)
        at_bound = np.isclose(model.values[own], model.space.limits[:, own], rtol=1e-9, atol=0)
        return estimate.count == self.first.count and not at_bound.any()

    def _may_win(self, state: int, equation: Equation) -> bool:
        return _may_win(self.search, self.first, state, equation)

    def _alternatives(self, choice: Choice) -> list[tuple[int, Equation]]:
        """The nearest to the best on the weak form, as many as the size of the data allows."""
        found = [(s, each) for s, chosen in choice.items() for each in finalists.alternatives(self.search, s, chosen)]
        found.sort(key=lambda pair: pair[1].score - choice[pair[0]].score)
        most = int(np.clip(_REFIT_WORK // self.first.count, *_REFITS))
        return [pair for pair in found[: 2 * most] if self._may_win(*pair)][:most]

    def _better(self, best: _Entry, choice: Choice) -> _Entry:
        """Refit `choice`, unless that has been done, and return it if it beats `best`."""
        if any(not self._differing(choice, entry.choice) for entry in self.entries):
            return best
        try:
            estimate, finalist = self._refit(choice)
        except (FitError, DataError, ConfigError):  # the data cannot determine its constants, or it overflows there
            return best
        if self._is_valid(estimate):
            self.entries.append(entry := _Entry(choice, estimate))
            best = entry if self._behind(entry, best) < 0 else best
        pruned = self._pruned(choice, finalist, estimate.model)
        return self._better(best, pruned) if self._differing(pruned, choice) else best

    def _pruned(self, choice: Choice, finalist: Finalist, model: StateSpaceModel) -> Choice:
        """Without the terms that the true likelihood finds too weak for their charges, by Wald's test."""
        places = [model.drift.terms.index(term) for term in finalist.terms]
        gains = (model.coefficients / model.errors[model.drift.coefficients])[places] ** 2
        gain_of, pruned = dict(zip(finalist.origins, gains, strict=True)), dict(choice)
        for state, equation in choice.items():
            regression = self.search.beams[state].regression
            charges = {term: regression.charges.of_terms([term]) for term in equation.shaped}
            strong = [term for term, charge in charges.items() if gain_of.get((state, term), np.inf) > charge]
            if 0 < len(strong) < len(charges):
                pruned[state] = regression.fit(equation.plain, strong)
            elif charges and not strong:
                pruned[state] = self.polynomial.choice[state]
        return pruned

    def _refit(self, choice: Choice) -> tuple[Estimate, Finalist]:
        problem, model, library = self.problem, self.first.model, self.problem.library
        taken = [*model.variables.names, *model.measured, *(p.name for part in model.parts for p in part.parameters)]
        finalist = finalists.finalist_of(self.search, choice, coefficient_table(model, library), taken)
        if any(term.expression in library.terms for term in finalist.terms):
            raise FitError("A shape has turned into a plain term.")
        self.spent += (1 + len(finalist.constants)) ** 2
        allowed = library.allowed & ((finalist.plain != 0) | library.kept)
        constants = [replace(constant, mean=0.0) for constant in finalist.constants]
        changes = finalist.physics.sum(axis=0) / np.maximum(np.count_nonzero(finalist.physics, axis=0), 1)
        start = [*(model.physics_values + changes), *(each.mean for each in finalist.constants), *finalist.coefficients]
        found = fit_terms(
            replace(problem, library=replace(library, allowed=allowed)),
            self.fit,
            SparseTerms(model.variables, finalist.terms, constants),
            np.array(start),
            finalist.plain,
            model,
        )
        return replace(found, criterion=found.criterion + finalist.charge), finalist

    def _dispersion(self, state: int) -> float:
        """That of the weak form, scaled from its rows to all."""
        regression = self.search.beams[state].regression
        return 1 + (regression.dispersion - 1) * max(self.first.count / len(regression.form), 1)

    @staticmethod
    def _differing(first: Choice, second: Choice) -> list[int]:
        return [state for state in first if first[state].shapes != second[state].shapes]

    def _behind(self, entry: _Entry, other: _Entry) -> float:
        """By how much the criterion of `entry` exceeds that of `other`, with −2 ln L discounted as in the search."""
        dispersion = min(map(self._dispersion, self._differing(entry.choice, other.choice)), default=1)
        deviance = entry.estimate.deviance - other.estimate.deviance
        return entry.estimate.criterion - other.estimate.criterion - deviance * (1 - 1 / dispersion)

    def _rivals(self, winner: _Entry) -> list[Rival]:
        """The close entries whose drift is unlike the winner's, and unlike those before. The polynomial leads."""
        rivals: list[Rival] = []
        drift = winner.estimate.model.drift_at(self.points)
        shown = {state: [drift[state]] for state in winner.choice}
        for entry in [self.polynomial, *sorted(self.entries[1:], key=lambda entry: self._behind(entry, winner))]:
            model, behind = entry.estimate.model, self._behind(entry, winner)
            other = model.drift_at(self.points)
            for state in self._differing(entry.choice, winner.choice) if behind < CLEAR_WIN else ():
                places = [greatest_difference(known, other[state]) for known in shown[state]]
                if None not in places:
                    rivals.append(Rival(model, state, behind, self.points[:, places[0]]))
                    shown[state].append(other[state])
        return rivals
