"""From a `Fit` to a sparse one whose terms name what it had learned."""

from typing import Any

from hybridsde.api.estimation import fit_problem, problem_of
from hybridsde.api.laws import with_laws
from hybridsde.api.options import Options
from hybridsde.api.pipeline import assemble, finish, issue_warnings
from hybridsde.api.refitting import sparse_options, with_origin
from hybridsde.api.result import FitResult
from hybridsde.data.series import Series


def distill(result: FitResult, series: Series, terms: Any) -> FitResult:
    """Fit `series` with `library="wide"`, or else with these further `terms`, starting from the drift of `result`."""
    own = list(dict.fromkeys([*result.options.terms, *Options(terms=terms).terms]))
    # The likelihood is chosen anew if it was not asked for, since a poor drift misleads that choice.
    options = sparse_options(
        result, terms=own, library="wide" if terms is None else "polynomial", likelihood=result.options.likelihood
    )
    runs = result.runs_of(series)
    problem = problem_of(result.variables, runs, options)
    estimate = with_laws(problem, runs, fit_problem(problem, runs, options), options, guide=result.model)
    distilled = finish(assemble(series, runs, options, estimate), problem.library)
    issue_warnings(distilled)
    return with_origin(distilled, result, distill={"terms": None if terms is None else Options(terms=terms).terms})
