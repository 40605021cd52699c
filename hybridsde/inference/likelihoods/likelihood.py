"""What every likelihood offers, and the way from a fit's record back to its likelihood."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, Protocol

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.inference.likelihoods.steps import Steps
from hybridsde.inference.likelihoods.transition import TransitionLikelihood
from hybridsde.model.model import StateSpaceModel

Density = Callable[[Array, Array], tuple[float, Array]]


class Likelihood(Protocol):
    """The likelihood of some runs, for models of one form."""

    @property
    def count(self) -> int:
        """How many rows it scores: the n of a criterion."""

    def deviances(self, model: StateSpaceModel, values: Array) -> Array:
        """Compute −2 ln L for each row of `values`; infinite where it is undefined."""

    def log_densities(self, model: StateSpaceModel) -> Array:
        """Compute ln p of each row given the rows before it.

        The runs are laid end to end, and a row that is not scored gets NaN.
        """

    def steps(self, model: StateSpaceModel) -> Steps:
        """Compute the residuals in as many of the steps as diagnostics need."""

    def density(self, model: StateSpaceModel) -> Density:
        """Make a sampler's function, which maps values and directions (size, k) to −2 ln L and its slope along each."""


class Method(NamedTuple):
    """A likelihood as a fit records it: its name, and its settings."""

    likelihood: str
    settings: Mapping[str, float]

    def on(self, model: StateSpaceModel, runs: list[Run]) -> Likelihood:
        """Build the recorded likelihood on `runs`, for models like `model`."""
        if self.likelihood == "particle":
            from hybridsde.inference.likelihoods.particle import ParticleLikelihood  # Numba is slow to import

            return ParticleLikelihood(model, runs, int(self.settings["particles"]), int(self.settings["seed"]))
        if self.likelihood != "filter":
            return TransitionLikelihood(model, runs, self.likelihood, **self.settings)
        from hybridsde.inference.likelihoods.varying import filter_likelihood  # Numba is slow to import

        return filter_likelihood(replace(model, step=self.settings.get("substep", model.step)), runs)
