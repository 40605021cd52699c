"""From a `Fit` to a sparse one: with terms that name what it had learned, or that were chosen from it."""

from dataclasses import replace
from functools import partial
from typing import Any

from threadpoolctl import threadpool_limits

from hybridsde.api.function_formulas import with_formulas
from hybridsde.api.pipeline import assemble, finish, fit_untrained, issue_warnings
from hybridsde.api.plan import estimate, problem_again, search, with_particles
from hybridsde.api.refitting import options_with_terms, sparse_options
from hybridsde.api.result import FitResult
from hybridsde.config import texts
from hybridsde.data.series import Series
from hybridsde.inference.moves.laws import laws
from hybridsde.inference.moves.likelihood import fit_problem
from hybridsde.inference.search.improve import improve
from hybridsde.inference.volatility import volatility_states
from hybridsde.model.drift_terms import Term

_CHOSEN_BY_DATA = ("degree", "terms", "keep", "forbid", "library", "likelihood")


def distill(result: FitResult, series: Series, terms: Any) -> FitResult:
    """Fit `series` with `library="wide"`, or else with these further `terms`, starting from the drift of `result`.

    Unknown functions become formulas first. Physics that is the whole drift gets no terms unless they are given.
    """
    terms = None if terms is None else texts("terms", terms)
    own = list(dict.fromkeys([*result.options.terms, *(terms or [])]))
    # The likelihood is chosen anew if it was not asked for, since a poor drift misleads that choice.
    library = "wide" if terms is None else "polynomial"
    options = sparse_options(result, terms=own, library=library, likelihood=result.options.likelihood)
    runs = result.runs_of(series)
    with threadpool_limits(1, "blas"):
        if result.model.functions:
            is_whole = result.info.model == "physics" and terms is None
            options = replace(options, model="physics", library="polynomial") if is_whole else options
            model, options, _, decisions = with_formulas(result.model, options, runs, result.substep)
            if is_whole and not decisions:
                return result
            problem = problem_again(result.variables, runs, options).with_functions(model.functions.values())
            first = fit_problem(replace(problem, start=model), runs)
            first = replace(first, decisions=(*decisions, *first.decisions))
        else:
            first = (search if result.model.particles else estimate)(result.variables, runs, options)
        # The Kalman filter, by which laws compete, cannot see a volatility.
        moves = [] if volatility_states(first.model) else [partial(laws, library=options.library, guide=result.model)]
        found = with_particles(improve(first, moves), options)
    distilled = finish(assemble(series, runs, options, found), first.problem.library)
    issue_warnings(distilled)
    return _with_origin(distilled, result, distill={"terms": terms})


def refit_with_terms(result: FitResult, series: Series, terms: list[Term], **facts: Any) -> FitResult:
    """Make a sparse fit like `result`, with exactly these terms. `facts` go into its `FitInfo`."""
    found = fit_untrained(series.on_clock(result.clock), options_with_terms(result, terms))
    issue_warnings(found)
    return _with_origin(replace(found, info=replace(found.info, reason=result.info.reason, **facts)), result)


def _with_origin(derived: FitResult, parent: FitResult, **how: Any) -> FitResult:
    """Record the options from before the data chose the terms of `derived`, so that a certificate can choose again."""
    settings = parent.options.settings()
    origin = parent.info.origin or {"options": {key: settings[key] for key in _CHOSEN_BY_DATA if key in settings}}
    return replace(derived, info=replace(derived.info, origin=origin | how))
