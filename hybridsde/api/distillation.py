"""From a `Fit` to a sparse one whose terms name what it had learned."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from hybridsde.api.diagnosis import context_of
from hybridsde.api.estimation import fit_problem, problem_of
from hybridsde.api.options import Options
from hybridsde.api.pipeline import assemble, finish, issue_warnings
from hybridsde.api.refitting import sparse_options, with_origin
from hybridsde.api.result import FitResult
from hybridsde.data.series import Series
from hybridsde.errors import DataError
from hybridsde.inference.library import build_library
from hybridsde.inference.selection.distillation import Sample, widened
from hybridsde.inference.selection.wide_library import wide_terms
from hybridsde.symbolic.notation import to_text

_MARGIN = 4  # in the criterion: a close call goes to the plain terms
_MOST_ENTRIES = 5_000_000  # of the wide library's table


def distill(result: FitResult, series: Series, terms: Any) -> FitResult:
    """Refit `series` with the further terms that best explain the drift of `result`, if they pay their way."""
    context, variables, options = context_of(result, series), result.variables, sparse_options(result)
    runs, steps, problem = context.runs, context.steps, problem_of(variables, context.runs, options)
    offered = (
        wide_terms(variables, steps.points)
        if terms is None
        else build_library(variables, None, 0, Options(terms=terms).terms).terms
    )
    offered = [term for term in offered if term not in problem.library.terms]
    rows = slice(None, None, len(offered) * len(steps.t) // _MOST_ENTRIES + 1)
    points, weights = steps.points[:, rows], np.nan_to_num(1 / steps.excess_sd[:, rows])
    learned = steps.drift[:, rows] - result.model.drift.known(points, result.model.physics_values)
    # The data also counts: training keeps no network that held-out time cannot show to help.
    library = widened(
        problem.library, offered, Sample(points, weights, learned, learned + steps.excess[:, rows]), result.info.count
    )
    plain = wide = fit_problem(problem, runs, options)
    with suppress(DataError):  # too few rows for any further term
        wide = fit_problem(replace(problem, library=library), runs, options) if library.added else plain
    added = [to_text(term.expression) for term in wide.model.drift.terms if term.expression in offered]
    if improves := bool(added and wide.criterion < plain.criterion - _MARGIN):
        options = replace(options, terms=[*options.terms, *dict.fromkeys(added)])
    found = replace(wide if improves else plain, reason=result.info.reason)
    distilled = finish(assemble(series, runs, options, found))
    issue_warnings(distilled)
    return with_origin(distilled, result, distill={"terms": None if terms is None else Options(terms=terms).terms})
