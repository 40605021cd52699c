"""Check a fitted model against data."""

from dataclasses import replace

from threadpoolctl import threadpool_limits

from hybridsde.analysis.diagnostics.context import DiagnosticContext
from hybridsde.analysis.diagnostics.free_run import poor_free_run
from hybridsde.analysis.finding import Finding
from hybridsde.api.plan import problem_again
from hybridsde.api.refitting import sparse_options
from hybridsde.api.result import FitResult
from hybridsde.data.series import Series
from hybridsde.errors import FitError
from hybridsde.inference.library import Library
from hybridsde.inference.likelihoods.likelihood import Method

_OF_FORECASTS = ("unstable", "wrapped_angle")


def context_of(result: FitResult, series: Series) -> DiagnosticContext:
    """The residuals and replicate simulations for `series`; those that `result` keeps, if it is the fit's data."""
    if series is result.series and result.context and result.context.model is result.model:
        return result.context
    method = Method(result.info.likelihood, result.info.likelihood_settings)
    return DiagnosticContext(result.model, result.runs_of(series), method, result.info.seed, result.info.settings or {})


def with_data(result: FitResult, series: Series) -> FitResult:
    """A copy of `result` that holds `series` as its own data, and computes the residuals on it only once."""
    return replace(result, series=series, context=None if result.is_latent else context_of(result, series))


def findings_of(result: FitResult, series: Series, library: Library | None = None) -> list[Finding]:
    """Run every check of the model on `series`. `library` holds the fit's candidates, if they are at hand."""
    if result.is_latent:
        from hybridsde.analysis.latent import findings

        return findings(result.model.observation, result.runs_of(series))
    context = context_of(result, series)
    if not result.model.drift.terms or result.options.learns_hidden or result.options.select in ("none", "ridge"):
        library = None  # no term was preferred to another
    elif library is None:
        library = problem_again(result.variables, context.runs, sparse_options(result)).library
    try:
        with threadpool_limits(1, "blas"):
            found = context.findings(library)
            # A horizon gives up a good fit to single steps on purpose, and a solver's error is known to be no noise.
            if result.options.is_for_horizon or result.info.solver_error:
                return [each._replace(serious=each.serious and each.code in _OF_FORECASTS) for each in found]
            return [*found, *poor_free_run(result.model, context.runs)]
    except FitError as failure:
        return [Finding("unstable", str(failure))]
