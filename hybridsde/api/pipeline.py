"""The stages of a fit, from a series and its options to a `FitResult`.

`prefit` estimates by likelihood; after any training, `assemble` makes the result and `finish` diagnoses it. A stage
that works on a finished model is a function from `FitResult` to `FitResult`, called in `finish`.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from hybridsde.analysis.bands import with_bands_that_hold
from hybridsde.analysis.diagnostics.physics import physics_warnings
from hybridsde.analysis.finding import Finding
from hybridsde.analysis.rivals import data_box, runners_up
from hybridsde.api.comparison import with_own_likelihood
from hybridsde.api.diagnosis import findings_of, subject_of
from hybridsde.api.fit_info import FitInfo, signature
from hybridsde.api.instrument import require_room_for_cells, search_as_read
from hybridsde.api.options import Options
from hybridsde.api.plan import horizon_of, with_network, with_particles
from hybridsde.api.result import FitResult
from hybridsde.api.specification import given_parts, names_in, variables_of
from hybridsde.arrays import Array
from hybridsde.data.checks import require_learnable, warn_of_constant_inputs
from hybridsde.data.conserved import linear_relations
from hybridsde.data.run import Run, median_step, runs_of
from hybridsde.data.series import Series
from hybridsde.errors import ConfigError, warn
from hybridsde.inference.averaging import with_rivals
from hybridsde.inference.library import Library
from hybridsde.inference.particle_fit import scored
from hybridsde.inference.problem import Estimate
from hybridsde.inference.problem import Path as Visits
from hybridsde.progress import stage

if TYPE_CHECKING:
    from hybridsde.training.task import Task
    from hybridsde.training.train import Trained

_LONGEST_PATH = 500
_START_ROWS = 1000
_FEWEST_UNSEEN = 20  # held-out windows, on which bands can be set
_SHORTEST_MEMORY = 0.2  # of a step


class Prefit(NamedTuple):
    """The likelihood fit, the candidates that it chose from, and for a latent model the task that follows it."""

    runs: list[Run]
    estimate: Estimate
    library: Library | None
    task: "Task | None"


def fit_untrained(series: Series, options: Options) -> FitResult:
    """Run all the stages of a fit that needs no training."""
    runs, estimate, library, _ = prefit(series, options)
    return finish(assemble(series, runs, options, estimate), library)


@stage("Fitting")
def prefit(series: Series, options: Options) -> Prefit:
    """Run the stages that come before training."""
    if options.model != "latent":  # whose channels may well be constant, or repeat each other
        require_learnable(series, options.model != "physics")
    variables = variables_of(series.names, list(series.inputs), options)
    runs = runs_of(series, variables.columns, variables.inputs)
    variables = variables.with_memory(_SHORTEST_MEMORY * median_step(runs)) if options.memory else variables
    require_room_for_cells(variables, runs, options)
    if options.events:
        runs = given_parts(variables, options, median_step(runs)).events.marked_in(runs)
    if options.model == "latent":
        from hybridsde.api.latent import start_latent  # torch is slow to import

        estimate, task = start_latent(variables, runs, options)
        return Prefit(runs, estimate, None, task)
    if options.vary and len(runs) < 2:
        raise ConfigError("vary needs several runs, but the data has one. If a column labels them, read it as group.")
    with threadpool_limits(1, "blas"):  # the matrices are small, and threads only slow them down
        estimate = search_as_read(variables, runs, options)
        if options.model != "physics":
            warn_of_constant_inputs(series, names_in(estimate.model.drift.known.rows))
        runs = estimate.model.input_curve.acting_in(estimate.model.as_read(runs))
        library = None if options.learns_hidden else estimate.problem.library
        if options.is_trained and options.network.width and not options.is_for_horizon:
            estimate = with_network(estimate, options)
        return Prefit(runs, with_particles(estimate, options), library, None)


def assemble_trained(series: Series, options: Options, before: Prefit, trained: "Trained") -> FitResult:
    """Gather, as `assemble` does, a model that was trained from the likelihood fit `before`."""
    if before.estimate.likelihood == "particle":
        before = before._replace(estimate=scored(before.estimate, trained.model, trained.model.particles))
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
        reason=_reason(estimate, options),
        count=estimate.count,
        log_likelihood=-estimate.score.deviance / 2,
        log_likelihood_error=estimate.log_likelihood_error,
        criterion=estimate.score.total,
        threshold=estimate.selection.threshold,
        warnings=list(estimate.warnings),
        sampling_step=median_step(runs),
        start_time=float(runs[0].t[0]),
        start=np.where(np.isnan(first), estimate.model.extent[0], first).tolist(),
        training=trained.facts if trained else None,
        findings=[Finding(code, message) for code, message in estimate.findings],
        run_parameters=estimate.run_parameters,
        likelihood_settings=estimate.likelihood_settings,
        settings=options.settings(),
        signature=signature(runs),
        path=_best_visits(estimate),
        conserved=[] if options.model == "latent" else list(map(str, linear_relations(series))),
        adapted=dict(estimate.problem.adapted),
        decisions=list(estimate.decisions),
        runners_up=runners_up(estimate.model, estimate.rivals, runs),
        solver_error=estimate.dispersion > 1,
        held_out=[(places[id(run)], int(rows.start), int(rows.stop)) for run, rows in held_out],
    )
    model = trained.model if trained else estimate.model
    if not (options.is_trained or options.is_for_horizon):  # whose bands come from the residual, or from forecasts
        model = with_rivals(estimate, data_box(model, runs)[:, :-1])
    return FitResult(model, info, series, options)


@stage("Checking the fit")
def finish(result: FitResult, library: Library | None = None) -> FitResult:
    """Run the stages that work on a fitted model. `library` holds the fit's candidates, if they are at hand."""
    if result.options.function_modules:
        from hybridsde.api.function_modules import with_trained_modules  # Lightning is slow to import

        result = with_trained_modules(result)
    result = _with_bands_for_horizon(result)
    return _diagnose(with_own_likelihood(result) if result.options.out else result, library)


def _with_bands_for_horizon(result: FitResult) -> FitResult:
    """Set the noise of a fit for a horizon so that its bands hold there. A latent model calibrates itself."""
    if not result.options.is_for_horizon or result.is_latent:
        return result
    runs, horizon = result.runs_of(result.data(None, "a horizon")), horizon_of(result.variables, result.options)
    unseen = [runs[place][first:last] for place, first, last in result.info.held_out]
    # A network suits the rows that it was trained on better than new ones.
    if result.model.drift.residuals and sum(len(run) // horizon for run in unseen) >= _FEWEST_UNSEEN:
        runs = runs if result.model.initial.stated else unseen
    return replace(result, model=with_bands_that_hold(result.model, runs, horizon, result.options.seed))


def _diagnose(result: FitResult, library: Library | None) -> FitResult:
    """Add the findings to the result, and the serious ones to its warnings."""
    subject = subject_of(result, result.data(None, "a diagnosis"))
    findings = [*(result.info.findings or []), *findings_of(result, subject, library)]
    warnings = [
        *result.info.warnings,
        *physics_warnings(result.model, result.options.model == "physics"),
        *(str(each) for each in findings if each.serious),
    ]
    return replace(result, subject=subject, info=replace(result.info, warnings=warnings, findings=findings))


def issue_warnings(result: FitResult) -> None:
    """Raise each reason to doubt the result as a `FitWarning`."""
    for message in result.info.warnings:
        warn(message)


def _reason(estimate: Estimate, options: Options) -> str:
    """Say why the fit has its likelihood."""
    made = [each for each in estimate.decisions if each.question == "likelihood" and each.chosen == estimate.likelihood]
    if reasons := [each.reason for each in made if each.reason]:
        return reasons[-1]
    if made:
        return f"{made[-1].rival} does not fit clearly better"
    return "it suits the data" if options.likelihood == "auto" else "it was asked for"


def _best_visits(estimate: Estimate) -> Visits:
    """Keep the best sets of terms that selection tried, in their order. Each also has the terms of any law."""
    path, law = estimate.selection.path, estimate.problem.shaped
    best = sorted(np.argsort([visit["criterion"] for visit in path])[:_LONGEST_PATH])
    return [path[i] | {"terms": path[i]["terms"] + (len(law.terms) if law else 0)} for i in best]
