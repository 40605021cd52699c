"""The filter's likelihood as a function of all unknowns, with its gradient by finite differences."""

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.inference.filtering.likelihood import Likelihood
from hybridsde.model.unknowns import Unknowns
from hybridsde.solvers.compiled.filter import Lanes
from hybridsde.solvers.compiled.filter_program import FilterProgram
from hybridsde.solvers.filter_inputs import filter_inputs

_NUDGE = 1e-3  # standard errors. The sampler is exact whatever the gradient's error.


class FilterDensity:
    def __init__(self, unknowns: Unknowns, runs: list[Run], step: float) -> None:
        equations = unknowns.equations
        self.unknowns, self.program = unknowns, FilterProgram.of(*equations.forms)
        self.likelihood = Likelihood(filter_inputs(runs, equations.drift.variables, step, equations.held_inputs))

    def __call__(self, vector: Array, directions: Array) -> tuple[float, Array]:
        """−2 ln L, and its slope along each column of `directions`."""
        draws = self.unknowns.split(np.vstack([vector, vector + _NUDGE * directions.T]))
        deviances = self.likelihood.of_lanes(self.program, Lanes.of(self.unknowns.equations, draws))
        return float(deviances[0]), (deviances[1:] - deviances[0]) / _NUDGE
