"""A `Fit` beside data: its evidence, and the findings from that."""

import warnings
from typing import TYPE_CHECKING

from threadpoolctl import threadpool_limits

from hybridsde.analysis.diagnostics.context import DiagnosticContext
from hybridsde.analysis.diagnostics.steps import Method
from hybridsde.analysis.finding import Finding
from hybridsde.api.estimation import problem_of
from hybridsde.api.provenance import options_of
from hybridsde.data.run import runs_of
from hybridsde.data.series import Series
from hybridsde.errors import FitError, FitWarning

if TYPE_CHECKING:
    from hybridsde.api.result import Fit


def context_of(fit: "Fit", series: Series) -> DiagnosticContext:
    """That of the fit's own data is kept."""
    if series is fit._series and fit._evidence:
        return fit._evidence
    record, runs = fit._info, runs_of(series, fit._variables.measured, fit._variables.inputs)
    context = DiagnosticContext(
        fit._model, runs, Method(record.likelihood, record.lag), (record.settings or {}).get("seed", 0)
    )
    fit._evidence = context if series is fit._series else fit._evidence
    return context


def findings_of(fit: "Fit", series: Series) -> list[Finding]:
    if fit._model.codec:
        from hybridsde.analysis.latent import findings  # torch is slow to import

        return findings(fit._model.codec, runs_of(series, fit._model.measured, fit._variables.inputs))
    context, library = context_of(fit, series), None
    if fit._equations.drift.terms and (fit._info.settings or {}).get("select") not in ("none", "ridge"):
        with warnings.catch_warnings(action="ignore", category=FitWarning):  # the fit has given these
            library = problem_of(fit._variables, context.runs, options_of(fit)).library
    try:
        with threadpool_limits(1, "blas"):
            return context.findings(library)
    except FitError as failure:
        return [Finding("unstable", str(failure))]
