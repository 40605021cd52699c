"""The stages of a fit, from a series and its options to a `FitResult`.

`prefit` estimates by likelihood; after any training, `assemble` makes the result and `finish` diagnoses it. A stage
that works on a finished model is a function from `FitResult` to `FitResult`, called in `finish`.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hybridsde.analysis.finding import Finding
from hybridsde.api.comparison import with_own_likelihood
from hybridsde.api.estimation import physics_doubts
from hybridsde.api.fit_info import FitInfo, signature
from hybridsde.api.free_run import fit_runs, with_bands_for_horizon
from hybridsde.api.options import Options
from hybridsde.api.result import FitResult
from hybridsde.api.specification import variables_of
from hybridsde.arrays import Array
from hybridsde.data.checks import require_learnable
from hybridsde.data.conserved import linear_relations
from hybridsde.data.run import Run, median_step, runs_of
from hybridsde.data.series import Series
from hybridsde.errors import ConfigError, warn
from hybridsde.inference.library import Library
from hybridsde.inference.problem import Estimate
from hybridsde.inference.problem import Path as Visits
from hybridsde.progress import stage

if TYPE_CHECKING:
    from hybridsde.training.task import Task
    from hybridsde.training.train import Trained

_LONGEST_PATH = 500
_START_ROWS = 1000
_SHORTEST_MEMORY = 0.2  # of a step


class Prefit(NamedTuple):
    """The likelihood fit, the candidates that it chose from, and for a trained model the task that follows it."""

    runs: list[Run]
    estimate: Estimate
    library: Library | None
    task: "Task | None"


@stage("Fitting")
def prefit(series: Series, options: Options) -> Prefit:
    """Run the stages that come before training."""
    if options.model != "latent":  # whose channels may well be constant, or repeat each other
        require_learnable(series)
    variables = variables_of(series.names, list(series.inputs), options)
    runs = runs_of(series, variables.columns, variables.inputs)
    variables = variables.with_memory(_SHORTEST_MEMORY * median_step(runs)) if options.memory else variables
    if options.model == "latent":
        from hybridsde.api.latent import start_latent  # torch is slow to import

        estimate, task = start_latent(variables, runs, options)
        return Prefit(runs, estimate, None, task)
    if options.vary and len(runs) < 2:
        raise ConfigError("vary needs several runs, but the data has one. If a column labels them, read it as group.")
    estimate, library = fit_runs(variables, runs, options)
    runs = estimate.model.input_curve.acting_in(runs)
    if not options.is_trained:
        return Prefit(runs, estimate, library, None)
    from hybridsde.api.residual import (  # Numba and torch are slow to import
        best_for_horizon,
        untrainable,
        with_residual,
    )
    from hybridsde.training.train import Recipe, task_of

    sparse = estimate
    estimate, refit = with_residual(estimate, runs, options) if options.network.width else (estimate, None)
    if options.is_for_horizon and estimate.model.drift.residuals:
        estimate, refit = best_for_horizon(estimate, sparse, runs, options), None
    if untrainable(estimate.model, options):
        return Prefit(runs, estimate, library, None)
    task = task_of(estimate, runs, Recipe.of(options), options.has_terms, refit)
    if options.network_module is not None or options.noise_module is not None:
        from hybridsde.training.user_modules import with_modules

        modules = options.network_module, options.noise_module
        task = with_modules(task, estimate, runs, Recipe.of(options), options.has_terms, *modules)
    return Prefit(runs, estimate, library, task)


def assemble_trained(series: Series, options: Options, before: Prefit, trained: "Trained") -> FitResult:
    """As `assemble`, for a model that was trained from the likelihood fit `before`."""
    if options.model != "latent":
        return assemble(series, before.runs, options, before.estimate, trained)
    from hybridsde.api.latent import describe_latent

    return assemble(series, before.runs, options, *describe_latent(before.estimate, trained, before.runs))


def assemble(
    series: Series,
    runs: list[Run],
    options: Options,
    estimate: Estimate,
    trained: "Trained | None" = None,
    first: Array | None = None,
) -> FitResult:
    """Gather the model and the facts of its fit. `first` is the state at the first row, if the data hides it."""
    places = {id(run): place for place, run in enumerate(runs)}
    first = estimate.model.observation.rough_states(runs[0][:_START_ROWS])[0] if first is None else first
    held_out = trained.held_out if trained else []
    info = FitInfo(
        model=options.model,
        likelihood=estimate.likelihood,
        reason=estimate.reason,
        count=estimate.count,
        log_likelihood=-estimate.deviance / 2,
        criterion=estimate.criterion,
        threshold=estimate.selection.threshold,
        doubts=list(estimate.doubts),
        sampling_step=median_step(runs),
        start_time=float(runs[0].t[0]),
        start=np.where(np.isnan(first), estimate.model.extent[0], first).tolist(),
        training=trained.facts if trained else None,
        findings=[(code, message, True) for code, message in estimate.findings],
        run_parameters=estimate.run_parameters,
        likelihood_settings=estimate.likelihood_settings,
        settings=options.settings(),
        signature=signature(runs),
        path=_best_visits(estimate.selection.path),
        conserved=[] if options.model == "latent" else list(map(str, linear_relations(series))),
        library=estimate.library,
        runners_up=list(estimate.runners_up),
        solver_error=estimate.dispersion > 1,
        held_out=[(places[id(run)], int(rows.start), int(rows.stop)) for run, rows in held_out] or None,
    )
    return FitResult(trained.model if trained else estimate.model, info, series, options)


@stage("Checking the fit")
def finish(result: FitResult, library: Library | None = None) -> FitResult:
    """Run the stages that work on a fitted model. `library` holds the fit's candidates, if they are at hand."""
    result = with_bands_for_horizon(result)
    return _diagnose(with_own_likelihood(result) if result.options.out else result, library)


def _diagnose(result: FitResult, library: Library | None) -> FitResult:
    """Add the findings to the result, and the serious ones to its warnings."""
    from hybridsde.api.diagnosis import findings_of, with_data  # Numba is slow to import

    series = result.data(None, "a diagnosis")
    result = with_data(result, series)
    findings = [*(Finding(*each) for each in result.info.findings or []), *findings_of(result, series, library)]
    doubts = [
        *result.info.doubts,
        *physics_doubts(result.model, result.options),
        *(str(each) for each in findings if each.serious),
    ]
    saved = [(each.code, each.message, each.serious) for each in findings]
    return replace(result, info=replace(result.info, doubts=doubts, findings=saved))


def issue_warnings(result: FitResult) -> None:
    """Raise each reason to doubt the result as a `FitWarning`."""
    for message in result.info.doubts:
        warn(message)


def _best_visits(path: Visits) -> Visits:
    """The best sets of terms that selection tried, in their order."""
    return [path[i] for i in sorted(np.argsort([visit["criterion"] for visit in path])[:_LONGEST_PATH])]
