"""The finalists of the wide search, as candidates under the true likelihood."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.errors import FitError
from hybridsde.inference.least_squares import span
from hybridsde.inference.library import Library
from hybridsde.inference.moves.common_key import under_one_key
from hybridsde.inference.moves.free_runs import unless_diverging
from hybridsde.inference.moves.likelihood import fit_problem
from hybridsde.inference.optimiser import NoiseScales
from hybridsde.inference.problem import Estimate, Problem, name_of_library
from hybridsde.inference.residuals import are_smooth, lag_correlations
from hybridsde.inference.search import costs
from hybridsde.inference.search.improve import Candidate, Standing
from hybridsde.inference.search.score import Score
from hybridsde.inference.selection.wide import finalists
from hybridsde.inference.selection.wide.finalists import Choice, Finalist
from hybridsde.inference.selection.wide.projection import Equation
from hybridsde.inference.selection.wide.system import WideSearch
from hybridsde.model.drift_terms import SparseTerms, Term
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.noise_law import StateDependentDiffusion
from hybridsde.model.parameters import Parameter
from hybridsde.progress import progress

_REFITS = (2, 6)  # of alternatives: the fewest and the most
_REFIT_WORK = 60_000  # refits times rows
_REFIT_BUDGET = 50  # of (1 + constants)², summed over refits, which is about how their time grows
_TIE = 1
_FLAWED = 5  # the dispersion


@np.errstate(all="ignore")
def may_win(search: WideSearch, first: Estimate, state: int, equation: Equation) -> bool:
    """Tell whether the filter leaves an equation a chance against the polynomial, without the cost of a fit.

    On coarse data the weak form has errors of its own, which shapes can fit. The bound is generous: it counts the gain
    of adding the shapes to the polynomial, and also the costs of the terms that they replace.
    """
    if not equation.shaped or first.likelihood != "filter":
        return True
    regression, library = search.beams[state].regression, search.sample.library
    terms = [Term(state, search.expression(term, {})) for term in equation.shaped]
    gain = _gain_of_adding(first, search.sample.pilot.runs, terms)
    penalties = library.penalties(first.count) * ~library.kept[state]
    saved = penalties @ first.selection.support[state] - regression.offer.penalties[list(equation.plain)].sum()
    return gain > first.count / 10 or 1.5 * gain + saved + costs.CLOSE > regression.charges.of_terms(equation.shaped)


def _gain_of_adding(first: Estimate, runs: list[Run], terms: list[Term]) -> float:
    """Estimate by the score statistic what further `terms`, without constants, would gain in the filter's −2 ln L."""
    from hybridsde.inference.likelihoods.filter import FilterLikelihood  # Numba is slow to import

    drift = first.model.drift.with_terms(list(dict.fromkeys([*first.model.drift.terms, *terms])))
    model = replace(first.model.with_parts(drift=drift), step=first.likelihood_settings["substep"])
    quadratic = FilterLikelihood(model, runs).quadratic(model, NoiseScales().units(model.space, model.values))
    if not np.isfinite(quadratic.deviance):
        return np.inf
    old = quadratic.design[:, model.space.index(first.model.space.parameters)]
    return float(np.sum((quadratic.target @ span(quadratic.design)) ** 2) - np.sum((quadratic.target @ span(old)) ** 2))


class Contest:
    """Proposes the search's best system, and then alternatives for one state at a time.

    Args:
        is_unasked: whether the user left the library to the fit. A law then pays for leaving the polynomials, and
            must stay bounded in free runs if the polynomial does.
    """

    def __init__(self, standing: Standing[Estimate], search: WideSearch, is_unasked: bool) -> None:
        self.standing, self.first, self.search, self.is_unasked = standing, standing.best, search, is_unasked
        self.polynomial: Choice = {state: beam.polynomial for state, beam in search.beams.items()}
        self.tried: list[Choice] = [self.polynomial]
        self.choices: dict[StateSpaceModel, Choice] = {self.first.model: self.polynomial}
        self.spent = 0

    def candidates(self) -> Iterator[Candidate[Estimate]]:
        """Yield the systems in their order, each chosen in view of those before."""
        search, standing = self.search, self.standing
        with np.errstate(all="ignore"):
            choice = {
                state: each if may_win(search, self.first, state, each) else self.polynomial[state]
                for state, each in finalists.best_choice(search).items()
            }
        if self.is_unasked and finalists.score(search, choice) >= finalists.score(search, self.polynomial):
            return
        yield from self._with_its_strong_terms(choice)
        has_led = any(rival.behind < costs.LAW for rival in standing.best.rivals if rival.model in self.choices)
        if self.is_unasked and standing.best.model is self.first.model and not has_led:
            return  # lesser finalists will not win clearly
        for state, equation in progress(self._alternatives(choice), "Refitting the finalists"):
            base = choice if standing.best.model is self.first.model else self.choices[standing.best.model]
            is_extension = base[state].shaped and base[state].shapes < equation.shapes
            if self.spent <= _REFIT_BUDGET and not is_extension:
                with np.errstate(all="ignore"):
                    other = finalists.shared(search, {**base, state: equation})
                yield from self._with_its_strong_terms(other)
        if standing.best.model is not self.first.model:
            yield Candidate("terms beside the law", _name_of_selection, self._completed, scores=self._scores_of_whole)

    def _with_its_strong_terms(self, choice: Choice) -> Iterator[Candidate[Estimate]]:
        """Propose `choice`, unless that has been done; and then the same without any terms that prove too weak."""
        if any(not _differing(choice, other) for other in self.tried):
            return
        self.tried.append(choice)
        model, library = self.first.model, self.first.problem.library
        taken = [*model.variables.names, *model.measured, *(p.name for part in model.parts for p in part.parameters)]
        with np.errstate(all="ignore"):
            table = library.table_of(model.drift.terms, model.coefficients)
            finalist, fitted = finalists.finalist_of(self.search, choice, table, taken), []

        def fit() -> Estimate:
            self.spent += (1 + len(finalist.constants)) ** 2
            fitted.append(fit_problem(self._problem_of(finalist), self.first.runs))
            return self._entered(fitted[0], choice)

        yield Candidate("library", name_of_library, fit, scores=self._scores)
        for found in fitted:
            yield from self._with_its_strong_terms(self._pruned(choice, finalist, found.model))

    def _problem_of(self, finalist: Finalist) -> Problem:
        """State the fit of a finalist. Its plain terms may only be lost, which makes the fit quick."""
        problem, model, library = self.first.problem, self.first.model, self.first.problem.library
        if isinstance(model.noise, StateDependentDiffusion) and not problem.white:  # only the winner selects it again
            problem = replace(problem, law=model.noise)
        if any(term.expression in library for term in finalist.terms):
            raise FitError("A shape has turned into a plain term.")
        if (table := _multiplied_out(finalist, library)) is not None:
            # It stands as the monomials that it is, at the price of its shorter form.
            support, tied = (finalist.plain != 0) | library.kept | (table != 0), (table != 0) & (finalist.plain == 0)
            saving = library.cost(support, self.first.count) - library.cost(support & ~tied, self.first.count)
            start = _with_terms(model, library.chosen(support), [], (finalist.plain + table)[support])
            narrow = replace(library, allowed=support, kept=library.kept | (table != 0))
            return replace(problem, library=narrow, shaped_cost=finalist.charge - saving, start=start)
        constants = [replace(constant, mean=0.0) for constant in finalist.constants]
        support = library.allowed & ((finalist.plain != 0) | library.kept)
        values = [*(each.mean for each in finalist.constants), *finalist.plain[support], *finalist.coefficients]
        start = _with_terms(model, [*library.chosen(support), *finalist.terms], constants, np.array(values))
        changes = finalist.physics.sum(axis=0) / np.maximum(np.count_nonzero(finalist.physics, axis=0), 1)
        return replace(
            problem,
            library=replace(library, allowed=support),
            shaped=SparseTerms(model.variables, finalist.terms, constants) if finalist.terms else None,
            shaped_cost=finalist.charge,
            start=start.with_values(start.drift.known, model.physics_values + changes),
        )

    def _entered(self, found: Estimate, choice: Choice) -> Estimate:
        """Note which `choice` a fit is of. Refuse one whose constant has run to where its shape is another."""
        own = found.model.space.index(found.model.drift.constants)
        if np.isclose(found.model.values[own], found.model.space.limits[:, own], rtol=1e-9, atol=0).any():
            raise FitError("A constant has run to its bound.")
        self.choices[found.model] = choice
        return found

    def _completed(self) -> Estimate:
        """Fit the best system with its plain terms selected among all.

        Whichever of the two fits stays, its bands must allow for the terms that this selection passes over.
        """
        best, library = self.standing.best, self.first.problem.library
        # Where gains are discounted, the true likelihood would add terms for the sensor's flaws.
        choice, allowed = self.choices[best.model], library.allowed[: len(best.selection.support)].copy()
        closed = [state for state, each in choice.items() if each.shaped and self._dispersion(state) > _FLAWED]
        allowed[closed] &= best.selection.support[closed]
        asked, wider = self.first.problem, replace(best.problem.library, allowed=allowed)
        problem = replace(best.problem, library=wider, likelihood=asked.likelihood, start=best.model)
        whole = fit_problem(problem if asked.white else replace(problem, law=asked.law), best.runs)
        if whole.model.variables == best.model.variables:
            self.standing.best = replace(
                best, selection=replace(best.selection, regressions=whole.selection.regressions)
            )
        return self._entered(whole, choice)

    def _pruned(self, choice: Choice, finalist: Finalist, model: StateSpaceModel) -> Choice:
        """Drop the terms that the true likelihood finds too weak for their costs, by Wald's test."""
        if not set(finalist.terms) <= set(model.drift.terms):
            return choice
        places = [model.drift.terms.index(term) for term in finalist.terms]
        gains = (model.coefficients / model.errors[model.drift.coefficients])[places] ** 2
        gain_of, pruned = dict(zip(finalist.origins, gains, strict=True)), dict(choice)
        for state, equation in choice.items():
            regression = self.search.beams[state].regression
            charges = {term: regression.charges.of_terms([term]) for term in equation.shaped}
            strong = [term for term, charge in charges.items() if gain_of.get((state, term), np.inf) > charge]
            if 0 < len(strong) < len(charges):
                with np.errstate(all="ignore"):
                    pruned[state] = regression.fit(equation.plain, strong)
            elif charges and not strong:
                pruned[state] = self.polynomial[state]
        return pruned

    def _alternatives(self, choice: Choice) -> list[tuple[int, Equation]]:
        """List the equations nearest to the best on the weak form, as many as the size of the data allows."""
        found = [(s, each) for s, chosen in choice.items() for each in finalists.alternatives(self.search, s, chosen)]
        found.sort(key=lambda pair: pair[1].score - choice[pair[0]].score)
        most = int(np.clip(_REFIT_WORK // self.first.count, *_REFITS))
        return [pair for pair in found[: 2 * most] if may_win(self.search, self.first, *pair)][:most]

    def _dispersion(self, state: int) -> float:
        """Return the dispersion of a state's weak form, scaled from its rows to all."""
        regression = self.search.beams[state].regression
        return 1 + (regression.dispersion - 1) * max(self.first.count / len(regression.form), 1)

    def _scores(self, best: Estimate, found: Estimate) -> tuple[Score, Score]:
        """Score both with their deviances discounted as in the search, and with what an unasked law pays."""
        states = _differing(self.choices[best.model], self.choices[found.model])
        dispersion = min(map(self._dispersion, states), default=1)
        if found.model.drift.uses_time and not best.model.drift.uses_time:  # smooth residuals have waves of their own
            correlation = np.clip(lag_correlations(found.steps.standardized, found.steps.rows)[0].max(), 0, 0.9)
            dispersion = max(dispersion, (1 + correlation) / (1 - correlation))
            # A missing state answers an input late, and a wave in time can imitate that for this one input alone.
            if found.model.variables.inputs and are_smooth(found.steps.standardized, found.steps.rows):
                dispersion = np.inf
        old, new = (replace(each, deviance=each.deviance / dispersion) for each in under_one_key(best, found))
        if not self.is_unasked:
            return old, new
        # A shape that multiplies out pays as a law to displace the polynomial, but not to displace another law.
        is_law = bool(found.problem.shaped) or (bool(states) and best.model is self.first.model)
        old, new = old.with_costs(law=costs.LAW * bool(best.problem.shaped)), new.with_costs(law=costs.LAW * is_law)
        return unless_diverging(best, found, old, new)

    def _scores_of_whole(self, best: Estimate, whole: Estimate) -> tuple[Score, Score]:
        """Score as usual, but let a tie go to the whole selection. One by another method than the search stands."""
        old, new = self._scores(best, whole)
        return old.with_costs(unselected=_TIE if best.problem.select == "search" else np.inf), new


def _with_terms(
    model: StateSpaceModel, terms: list[Term], constants: list[Parameter], values: Array
) -> StateSpaceModel:
    """Give `model` other terms. `values` are those of the constants, and then the coefficients."""
    drift = model.drift.with_terms(terms, constants)
    return model.with_parts(drift=drift).with_values(drift.sparse, values)


def _multiplied_out(finalist: Finalist, library: Library) -> Array | None:
    """Return the coefficients (states, terms) of the finalist's shaped terms, if they are sums of allowed monomials."""
    table = np.zeros(library.allowed.shape)
    for (state, expression), coefficient in zip(finalist.terms, finalist.coefficients, strict=True):
        if not expression.is_polynomial():
            return None
        for monomial, factor in expression.expand().as_coefficients_dict().items():
            if monomial not in library or not library.allowed[state, library.terms.index(monomial)]:
                return None
            table[state, library.terms.index(monomial)] += coefficient * float(factor)
    return table if table.any() else None


def _name_of_selection(fit: Estimate) -> str:
    """Word how many plain terms a fit has, and among how many candidates it chose them."""
    return f"{fit.selection.support.sum()} of {fit.problem.library.allowed.sum()} candidates"


def _differing(first: Choice, second: Choice) -> list[int]:
    return [state for state in first if first[state].shapes != second[state].shapes]
