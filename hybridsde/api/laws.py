"""The `library` option: when the search for laws beyond polynomials runs, and what a fit says of it."""

from dataclasses import replace

from threadpoolctl import threadpool_limits

from hybridsde.analysis.writing import drift_as_text
from hybridsde.api.estimation import fit_problem
from hybridsde.api.options import Options
from hybridsde.data.run import Run
from hybridsde.errors import ConfigError
from hybridsde.inference.problem import Estimate, Problem
from hybridsde.inference.selection.wide.contest import CLEAR_WIN, Outcome, search_laws
from hybridsde.inference.selection.wide.rivals import Rival
from hybridsde.model.model import StateSpaceModel


def with_laws(
    problem: Problem,
    runs: list[Run],
    first: Estimate,
    options: Options,
    guide: StateSpaceModel | None = None,
    as_sparse: bool = False,
) -> Estimate:
    """The polynomial fit `first`, or a better one from the library that the options name.

    `guide` is a model whose drift the search should start from. `as_sparse` reads `auto` as `model=sparse` does.
    """
    # Under `auto`, a trained model starts from the polynomial; `api.residual` sets a wider law against its residual.
    is_sparse = as_sparse or options.model == "sparse"
    library = "polynomial" if options.library == "auto" and not is_sparse else options.library
    if library == "polynomial" and not problem.library.with_constants:
        return first
    obstacles = {
        "memory": problem.white,
        "vary": problem.vary,
        "a trainable module as physics": not problem.known.is_symbolic and problem.known.free,
    }
    for obstacle in filter(obstacles.get, obstacles):
        refuse_laws(problem, options, obstacle)
        return first
    if library == "auto" and first.selection.is_abandoned and not problem.library.with_constants:
        return replace(first, library="Library: polynomial, because its search did not settle; library=wide goes on.")

    def fit(finalist: Problem) -> Estimate:
        """Where values are missing, the likelihoods score different rows, and only the first fit's can compare."""
        found = fit_problem(finalist, runs, options)
        if found.count == first.count:
            return found
        same = fit_problem(finalist, runs, replace(options, likelihood=first.likelihood))
        rough = (f"The data may need likelihood=filter, because {same.rough}.",) if same.rough else ()
        return replace(same, reason=first.reason, doubts=same.doubts + rough)

    with threadpool_limits(1, "blas"):
        outcome = search_laws(problem, runs, first, fit, library, guide)
    if library == "auto" and not problem.library.with_constants and _runs_away(outcome.estimate, first, runs):
        return replace(first, library="Library: polynomial, because the best wider law diverges in free runs.")
    runners_up = tuple(_runner_up(outcome.estimate.model, rival) for rival in outcome.rivals)
    return replace(outcome.estimate, library=_verdict(outcome, first, library), runners_up=runners_up)


def _runs_away(wide: Estimate, first: Estimate, runs: list[Run]) -> bool:
    """Whether a model that inputs drive leaves the data in free runs, though the polynomial fit `first` does not."""
    if wide is first or not (first.model.variables.inputs and first.model.is_symbolic):
        return False
    from hybridsde.inference.free_run.bounded import stays_bounded  # Numba is slow to import

    return stays_bounded(first.model, runs) and not stays_bounded(wide.model, runs, drawn=True)


def refuse_laws(problem: Problem, options: Options, obstacle: str) -> None:
    """Raise if the user asked for the search, which cannot go with the `obstacle`. `auto` just does without."""
    if options.library == "wide" or problem.library.with_constants:
        asked = "library=wide" if options.library == "wide" else "A term with constants"
        raise ConfigError(
            f"{asked} cannot go with {obstacle}. Find the law without that first; then give it as physics, or in "
            "terms with numbers for its constants."
        )


def _verdict(outcome: Outcome, first: Estimate, library: str) -> str | None:
    """A sentence on which library the equations come from, and why."""
    if library == "polynomial":
        return None
    if outcome.lead is None or outcome.lead <= 0:
        return "Library: polynomial, because no wider law was found to fit better."
    if outcome.estimate is first:
        return (
            f"Library: polynomial, because a wider law leads by only {outcome.lead:.1f} in the criterion, and needs "
            f"{CLEAR_WIN}; library=wide takes it."
        )
    return f"Library: wide, because it beats the best polynomial (its criterion is lower by {outcome.lead:,.0f})."


def _runner_up(chosen: StateSpaceModel, rival: Rival) -> dict[str, str]:
    """The rival's equation, how it fits, and where to measure, as text."""
    variables, state, point = chosen.variables, rival.state, rival.point[:, None]
    used = set().union(*(model.drift.expressions[state].free_symbols for model in (chosen, rival.model)))
    place = [
        f"{each} = {value:.4g}" for each, value in zip(variables.symbols, rival.point, strict=True) if each in used
    ]
    theirs, ours = (model.drift_at(point)[state, 0] for model in (rival.model, chosen))
    return {
        "state": variables.states[state],
        "drift": drift_as_text(rival.model)[state],
        "criterion": f"{abs(rival.behind):.1f} {'worse' if rival.behind >= 0 else 'better'}",
        "place": ", ".join(place),
        "there": f"{theirs:.3g} against {ours:.3g}",
    }
