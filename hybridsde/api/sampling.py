"""From a `Fit` and its data to posterior draws."""

from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from hybridsde.api.estimation import estimate, problem_of
from hybridsde.api.refitting import sparse_options
from hybridsde.api.result import FitResult
from hybridsde.api.sampled import Sampled
from hybridsde.data.increments import Increments
from hybridsde.data.run import Run
from hybridsde.errors import ConfigError, FitError, warn
from hybridsde.inference.posterior.filter_density import FilterDensity
from hybridsde.inference.posterior.nuts import sample
from hybridsde.inference.posterior.potential import Density, Potential
from hybridsde.inference.posterior.step_density import StepDensity
from hybridsde.inference.posterior.terms import inclusion_probabilities
from hybridsde.model.unknowns import Unknowns
from hybridsde.progress import stage

MAX_UNKNOWNS = 1000
_MAX_NUMBERS = 10**8
_DEPENDENT = 1e-7
_NARROWER = 2


@stage("Drawing the posterior")
def draw_posterior(result: FitResult, runs: list[Run], draws: int, chains: int, terms: str, seed: int) -> Sampled:
    """Draw by NUTS the unknowns of the `selected` terms, or of `all` the candidates."""
    if result.model.network:
        raise ConfigError("The posterior is for models without a network. Fit with model=sparse or physics.")
    equations, info, options = result.equations, result.info, sparse_options(result, select="none")
    substep, library = info.substep, problem_of(result.variables, runs, options).library if terms == "all" else None
    if library:
        _require_size(int(library.allowed.sum()), draws * chains)
        whole = estimate(result.variables, runs, options)
        equations, substep = whole.equations, whole.substep
    unknowns = Unknowns(equations)
    _require_size(len(unknowns.estimate), draws * chains)
    _require_distinct(unknowns)
    with threadpool_limits(1, "blas"):
        density: Density
        if info.likelihood == "filter":
            density = FilterDensity(unknowns, runs, substep or equations.step)
        else:
            increments = replace(Increments.along(runs), held_inputs=equations.held_inputs)
            density = StepDensity(unknowns, increments, info.likelihood, info.lag)
        samples, diverging = sample(Potential(unknowns, density), draws, chains, seed)
    of_values = samples[..., : len(equations.values)].reshape(draws * chains, -1)
    if (
        info.likelihood != "filter"
        and len(equations.errors)
        and np.all(equations.errors > _NARROWER * of_values.std(axis=0))
    ):
        warn(
            "The posterior is far narrower than the fit's standard errors. Trust those: they allow for a noise law "
            "that is too small, and for the error of integration where there is hardly any noise."
        )
    means = of_values.mean(axis=0)[len(equations.physics_values) :]
    inclusion = inclusion_probabilities(equations, means, library, info.count) if library else np.empty(0)
    return Sampled(equations, terms, seed, samples, diverging, inclusion)


def _require_size(unknowns: int, draws: int) -> None:
    if not 0 < unknowns <= MAX_UNKNOWNS:
        raise ConfigError(
            f"The posterior would have {unknowns:,} unknowns, and takes from 1 to {MAX_UNKNOWNS:,}. "
            "Lower degree, or sample the selected terms."
        )
    if unknowns * draws > _MAX_NUMBERS:
        raise ConfigError(
            f"{draws:,} draws of {unknowns} unknowns are over {_MAX_NUMBERS:,} numbers. Lower draws or chains."
        )


def _require_distinct(unknowns: Unknowns) -> None:
    root = unknowns.root
    if np.any(np.abs(root.diagonal()) <= _DEPENDENT * np.linalg.norm(root, axis=1)):
        raise FitError(
            "Some terms are too nearly dependent to sample, as powers of a state far from zero are. "
            "Subtract the states' means, or lower degree."
        )
