"""The move beyond polynomials: scout for a reason, search the wide library, and propose its finalists."""

from collections.abc import Iterator

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.increments import Increments
from hybridsde.inference.moves.law_contest import Contest, may_win
from hybridsde.inference.problem import Estimate, name_of_library
from hybridsde.inference.search.improve import Candidate, Decision, Standing
from hybridsde.inference.selection.wide import shapes
from hybridsde.inference.selection.wide.own_terms import shape_of
from hybridsde.inference.selection.wide.pilot import Pilot, Sample
from hybridsde.inference.selection.wide.screening import Catalogue
from hybridsde.inference.selection.wide.system import WideSearch
from hybridsde.model.model import StateSpaceModel

_SCOUTED_STEPS, _SCOUTED_ROUGH_STEPS = 15_000, 5000  # rows that must be whitened cost more
_EXACT = 1e-4  # of the steps
_FEW_STATES = 4


def laws(
    standing: Standing[Estimate], library: str, guide: StateSpaceModel | None = None
) -> Iterator[Candidate[Estimate]]:
    """Propose systems with terms beyond the polynomials.

    Args:
        library: `wide` searches every state. `auto` searches where a quick look finds a reason, and charges a law
            for leaving the polynomials. `polynomial` tries only the user's terms that have constants.
        guide: a model whose drift is better than the best fit's, such as one with a residual. The user did not ask
            for a law then, so it is charged as under `auto`.
    """
    first, candidates = standing.best, standing.best.problem.library
    own = [shape_of(term, candidates.variables.symbols) for term in candidates.with_constants]
    if library == "polynomial" and not own:
        return
    is_cautious = library == "auto" and not own
    if is_cautious and first.selection.is_abandoned:
        standing.record(Decision("library", "polynomial", reason="its search did not settle; library=wide goes on"))
        return
    if is_cautious and first.rough and first.problem.likelihood in ("euler", "trapezoid"):
        reason = f"a wider law would fit the error of {first.likelihood} on this data; library=wide goes on"
        standing.record(Decision("library", "polynomial", reason=reason))
        return
    catalogue = Catalogue((), (), own) if library == "polynomial" else Catalogue(shapes.OF_STATES, shapes.OF_TIME, own)
    if search := _searched(first, catalogue, is_cautious, guide):
        yield from Contest(standing, search, is_cautious or (guide is not None and library == "wide")).candidates()
    if library != "polynomial":
        reason = "it beats the best polynomial" if standing.best.problem.shaped else "no wider law fits clearly better"
        standing.record(Decision("library", name_of_library(standing.best), reason=reason))


@np.errstate(all="ignore")
def _searched(
    first: Estimate, catalogue: Catalogue, is_cautious: bool, guide: StateSpaceModel | None
) -> WideSearch | None:
    """Search the equations of all states on the weak form; if `is_cautious`, only of those that are promising."""
    library, pilot = first.problem.library, Pilot.of(first, guide)
    states = _promising(first, pilot, catalogue) if is_cautious else list(range(len(library.allowed)))
    if not states or not (search := WideSearch(Sample(pilot), catalogue)).beams:
        return None
    search.run([state for state in states if state in search.beams])
    return search


def _promising(first: Estimate, pilot: Pilot, catalogue: Catalogue) -> list[int]:
    """Find the states worth a search. One poor equation misleads the fit of the others, so a few go together."""
    most = _SCOUTED_ROUGH_STEPS if first.likelihood == "filter" else _SCOUTED_STEPS
    search = WideSearch(Sample(pilot, most, is_scouting=True), catalogue)
    scouts = {state: beam.scout() for state, beam in search.beams.items()}
    # Where the polynomial is exact, a further shape can only fit the quadrature, so one must shorten the equation.
    longest = np.where(_is_exact(first, pilot), first.selection.support.sum(axis=1) - 1, np.inf)
    states = [
        state
        for state, found in scouts.items()
        if found and len(found.plain) + len(found.shaped) <= longest[state] and may_win(search, first, state, found)
    ]
    return list(scouts) if states and len(scouts) <= _FEW_STATES else states


def _is_exact(first: Estimate, pilot: Pilot) -> Array:
    """Mark the states whose steps the closed-form fit `first` explains all but entirely."""
    if first.likelihood == "filter":
        return np.zeros(len(first.model.amplitude), dtype=bool)
    steps = Increments.along(pilot.runs).thinned(_SCOUTED_STEPS).whole()
    return np.sum(first.model.amplitude**2, axis=1) < _EXACT**2 * np.mean(steps.rate**2 * steps.dt, axis=1)
