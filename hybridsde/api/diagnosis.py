"""Check a fitted model against data."""

from dataclasses import replace
from functools import partial

from threadpoolctl import threadpool_limits

from hybridsde.analysis.diagnostics.advice import Advisor, Changes
from hybridsde.analysis.diagnostics.context import DiagnosticContext
from hybridsde.analysis.diagnostics.free_run import poor_free_run
from hybridsde.analysis.finding import Finding
from hybridsde.api.plan import problem_again, require_possible
from hybridsde.api.refitting import sparse_options
from hybridsde.api.result import FitResult
from hybridsde.api.specification import variables_of
from hybridsde.data.run import Run
from hybridsde.data.series import Series
from hybridsde.errors import ConfigError, DataError, FitError
from hybridsde.inference.library import Library
from hybridsde.inference.likelihoods.likelihood import Method

_OF_FORECASTS = ("unstable",)


def context_of(result: FitResult, series: Series) -> DiagnosticContext:
    """Return the residuals and simulations for `series`, which `result` already holds for its own data."""
    if series is result.series and result.context and result.context.model is result.model:
        return result.context
    method = Method(result.info.likelihood, result.info.likelihood_settings)
    runs, settings = result.runs_of(series), result.info.settings_used
    is_polynomial = all(term.expression.is_polynomial() for term in result.model.drift.terms)
    has_laws = settings.get("library") in ("auto", "wide") and not is_polynomial
    advisor = Advisor(settings, partial(_accepts, result, runs), has_laws)
    return DiagnosticContext(result.model, runs, method, result.info.seed, advisor)


def _accepts(result: FitResult, runs: list[Run], changes: Changes) -> bool:
    """Return whether a fit of `runs` with these `changes` to the options would pass the checks that precede fitting."""
    model = result.model
    try:
        options = replace(result.options, **changes)
        variables = variables_of(model.measured, model.variables.inputs, options)
        problem = problem_again(variables.with_memory(model.step) if options.memory else variables, runs, options)
        for run in runs if "error" in changes else ():
            problem.observation.scaled(run.values)
        require_possible(problem, options)
    except (ConfigError, DataError):
        return False
    return not ("delay" in changes and not model.drift.known.is_symbolic) and not (
        options.is_for_horizon and model.stiff
    )


def with_data(result: FitResult, series: Series) -> FitResult:
    """Return a copy of `result` that holds `series` as its own data, and computes the residuals on it only once."""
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
            return [*found, *poor_free_run(result.model, context.runs, context.advisor)]
    except FitError as failure:
        return [Finding("unstable", str(failure))]
