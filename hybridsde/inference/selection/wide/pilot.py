"""From the data and a first fit to one regression for each state whose drift may be learned."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.increments import Increments
from hybridsde.data.run import Run, by_run, end_to_end
from hybridsde.data.sampling import beginnings
from hybridsde.inference.problem import Estimate
from hybridsde.inference.selection.wide.projection import Offer, Regression
from hybridsde.inference.selection.wide.shapes import Extent
from hybridsde.inference.selection.wide.terms import Charges
from hybridsde.inference.selection.wide.weak_form import Mix, WeakForm, inherited_variances, trace_path
from hybridsde.model.model import StateSpaceModel

MOST_STEPS = 40_000
_FILTERED_ROWS, _SHORTEST_BEGINNING = 4 * MOST_STEPS, 1000
_ENOUGH_STEPS = 6000
_STRIDE_MOTION = 0.1  # of a state's spread: rows are skipped only while it moves less than this between them
_PIECES = 20
_MOST_VARIABLES = 6
_FEWEST_ROWS = 12


class Pilot(NamedTuple):
    """The `first` fit, with the `runs` that the search reads of it.

    Attributes:
        states: for each run, the fit's estimate of the states from the rows up to each; NaN where there is none.
        drift: the best drift that is known, from points (variables, n) to (states, n).
    """

    first: Estimate
    runs: list[Run]
    states: list[Array]
    drift: Callable[[Array], Array]

    @classmethod
    def of(cls, first: Estimate, guide: StateSpaceModel | None) -> Self:
        """Estimate the states under the `first` fit. A `guide` has a better drift than that."""
        model, runs, states = first.model, first.runs, [run.values for run in first.runs]
        if first.likelihood == "filter":
            from hybridsde.solvers.smoother import filtered, outlying  # Numba is slow to import

            found = filtered(model, runs := beginnings(runs, _FILTERED_ROWS, _SHORTEST_BEGINNING))
            states = by_run(found.moments.mean[found.inputs.data_rows, : len(model.variables.states)], runs)
            marks = zip(runs, by_run(outlying(model, found), runs), strict=True)  # which would decide least squares
            runs = [replace(run, values=np.where(own, np.nan, run.values)) for run, own in marks]
        for k, run in enumerate(runs if model.events else ()):  # the weak form takes no step across one
            states[k] = np.where(model.events.changes(run, states[k]).any(axis=1, keepdims=True), np.nan, states[k])
        return cls(first, runs, states, (guide or model).drift_at)

    def physics(self, points: Array) -> tuple[Array, Array]:
        """Return the physics (states, n), and its slopes (states, parameters, n) by its free parameters."""
        known, values = self.first.model.drift.known, self.first.model.physics_values
        return known(points, values), known.slopes_at(points, values)


class Sample:
    """The rows of the data that the search reads, and the regressions that they give along any drift."""

    def __init__(self, pilot: Pilot, most: int = MOST_STEPS, is_scouting: bool = False) -> None:
        """Take at most `most` steps of the pilot's runs. `is_scouting` is as in `Charges`."""
        self.pilot, self.is_scouting = pilot, is_scouting
        self.library, self.euler = pilot.first.problem.library, pilot.first.likelihood == "euler"
        data, estimated = _rows(pilot.runs, pilot.states, most)
        self.data = end_to_end(data)
        self.steps = replace(Increments.along(estimated), held_inputs=pilot.first.model.held_inputs)
        self.extents: list[Extent] = []

    def regressions(self, drift: Callable[[Array], Array], mixes: Mapping[int, Mix]) -> dict[int, Regression]:
        """Build each state's regression along the path of `drift`. A state with too few rows has none.

        `mixes` are those of the weak forms of an earlier pass, if there was one.
        """
        library, first, variables = self.library, self.pilot.first, self.library.variables
        columns = {state: column for column, state in first.model.observation.shown.items()}
        if len(self.steps) < _FEWEST_ROWS:
            return {}
        path = trace_path(self.steps, drift, first.model.step, self.euler, variables.order)
        self.euler = not path.shares.any()
        jitters = np.pad(path.jitter, (0, len(variables.inputs) + 1))
        extents = [Extent.of(values, jitter) for values, jitter in zip(path.points, jitters, strict=True)]
        # The constants that have been found refer to the first origins.
        self.extents = [
            replace(new, origin=old.origin) for new, old in zip(extents, self.extents or extents, strict=True)
        ]
        physics, slopes = map(np.nan_to_num, self.pilot.physics(path.points))
        variances, penalties = first.model.noise_profile(path.points) ** 2, library.penalties(first.count)
        support, is_rough = first.selection.support, first.likelihood == "filter"
        errors = inherited_variances(path, drift) if mixes or is_rough else np.zeros((len(path.jitter), 1))
        usable = [j for j, name in enumerate(variables.names[:-1]) if name not in variables.hidden and extents[j].sd]
        uses = np.zeros((len(library.terms), len(variables.names)), dtype=bool)
        for row, term in zip(uses, library.terms, strict=True):
            row[[variables.names.index(symbol.name) for symbol in term.free_symbols]] = True
        table, regressions = np.nan_to_num(library.tape(path.points), copy=False, posinf=0, neginf=0), {}
        for state in np.flatnonzero(variables.learned).tolist():
            seen = state - len(variables.measured) * (variables.order - 1)  # a velocity is seen through its position
            if seen not in columns:
                continue
            measured = self.data.values[:, columns[seen]]
            form = WeakForm.of(path, self.data.t, measured, state, variables.order, variances[state], errors[state])
            if len(form) < _FEWEST_ROWS:
                continue
            form = form.with_mix(mixes[state]) if mixes else form
            chosen = _relevant(usable, [state, seen], uses[support[state]].sum(axis=0))
            foreign = np.delete(uses, [*chosen, -1], axis=1).any(axis=1)
            places = np.flatnonzero(library.allowed[state] & ~library.kept[state] & (support[state] | ~foreign))
            # A shape of a variable could imitate the variable itself, where the user has forbidden that.
            forbidden = {term for term, may in zip(library.terms, library.allowed[state], strict=True) if not may}
            chosen = [j for j in chosen if variables.symbols[j] not in forbidden]
            given, degrees = np.vstack([slopes[state], table[library.kept[state]]]), library.degrees[places]
            offer = Offer(places, table[places], penalties[places], degrees, physics[state], given, chosen)
            dispersion = max(first.dispersion * len(form) / first.count, 1)
            charges = Charges(first.count, len(usable), self.extents, self.is_scouting)
            regressions[state] = Regression(form, offer, self.extents, charges, dispersion)
        return regressions


def _relevant(usable: list[int], own: list[int], uses: Array) -> list[int]:
    """Choose the variables of a state's shapes.

    These are all if they are few, and else its own and those that its polynomial uses most.
    """
    if len(usable) <= _MOST_VARIABLES:
        return usable
    ranked = sorted((j for j in usable if j in own or uses[j]), key=lambda j: (j not in own, -uses[j]))
    return sorted(ranked[:_MOST_VARIABLES])


def _rows(runs: list[Run], states: list[Array], most: int) -> tuple[list[Run], list[Run]]:
    """Take the same rows of the data and of the estimated states: thinned if finely sampled, and cut to `most`."""
    rows, head = sum(map(len, runs)), max(states, key=len)[:MOST_STEPS]
    stride = 1
    with np.errstate(all="ignore"):
        while rows // (2 * stride) >= _ENOUGH_STEPS and len(head) > 100 * stride and not runs[0].inputs.shape[1]:
            moves = np.nanmean((head[2 * stride :] - head[: -2 * stride]) ** 2, axis=0) / np.nanvar(head, axis=0)
            if not moves.max() < _STRIDE_MOTION**2:
                break
            stride *= 2
    length = max(map(len, runs)) if rows // stride <= most else most // _PIECES * stride
    pieces = [(i, slice(at, at + length, stride)) for i, run in enumerate(runs) for at in range(0, len(run), length)]
    pieces = pieces[:: -(-rows // stride // most)]
    data = [runs[i][part] for i, part in pieces]
    return data, [replace(run, values=states[i][part]) for run, (i, part) in zip(data, pieces, strict=True)]
