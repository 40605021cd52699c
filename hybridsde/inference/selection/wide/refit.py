"""What the wide search asks of a fit by the true likelihood: where to look, and what further terms would gain."""

from dataclasses import replace

import numpy as np

from hybridsde.data.run import Run
from hybridsde.data.sampling import beginnings
from hybridsde.inference.least_squares import span
from hybridsde.inference.optimiser import NoiseScales
from hybridsde.inference.problem import Estimate
from hybridsde.inference.selection.wide.pilot import Pilot
from hybridsde.model.drift_terms import Term

_SHORTEST_BEGINNING = 1000  # rows


def gain_of_adding(first: Estimate, runs: list[Run], terms: list[Term]) -> float:
    """Estimate by the score statistic what further `terms`, without constants, would gain in the filter's −2 ln L."""
    from hybridsde.inference.likelihoods.filter import FilterLikelihood  # Numba is slow to import

    drift = first.model.drift.with_terms(list(dict.fromkeys([*first.model.drift.terms, *terms])))
    model = replace(first.model.with_parts(drift=drift), step=first.likelihood_settings["substep"])
    quadratic = FilterLikelihood(model, runs).quadratic(model, NoiseScales().units(model.space, model.values))
    if not np.isfinite(quadratic.deviance):
        return np.inf
    old = quadratic.design[:, model.space.index(first.model.space.parameters)]
    return float(np.sum((quadratic.target @ span(quadratic.design)) ** 2) - np.sum((quadratic.target @ span(old)) ** 2))


def pilot_of(first: Estimate, most_rows: int) -> Pilot:
    """Gather what the search needs of the first fit. The filter reads about `most_rows` rows at most."""
    model, runs, known, d = first.model, first.runs, first.model.drift.known, len(first.model.variables.states)
    columns = {state: column for column, state in model.observation.shown.items()}
    if first.likelihood == "filter":
        from hybridsde.solvers.smoother import filtered  # Numba is slow to import

        runs = beginnings(runs, most_rows, _SHORTEST_BEGINNING)
        found = filtered(model, runs)
        states = np.split(found.moments.mean[found.inputs.data_rows, :d], np.cumsum([len(run) for run in runs])[:-1])
    else:
        states = [run.values for run in runs]
    if model.events:  # the weak form takes no step across one
        changes = [model.events.changes(run, own) for run, own in zip(runs, states, strict=True)]
        states = [
            np.where(np.any(each, axis=1)[:, None], np.nan, own) for each, own in zip(changes, states, strict=True)
        ]
    return Pilot(
        *(runs, states, columns, first.selection.support, model.drift_at),
        physics=lambda points: known(points, model.physics_values),
        physics_slopes=lambda points: known.slopes_at(points, model.physics_values),
        variances=lambda points: model.noise_profile(points) ** 2,
        step=model.step,
        euler=first.likelihood == "euler",
        held_inputs=model.held_inputs,
        is_rough=first.likelihood == "filter",
        steps=first.count,
        dispersion=first.dispersion,
    )
