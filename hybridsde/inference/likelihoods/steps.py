"""What a model leaves unexplained in single steps of the data, in one form for every likelihood."""

from dataclasses import dataclass

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.run import Run


@dataclass(frozen=True)
class Steps:
    """A model's residuals in a sample of the data's steps.

    Arrays end in the axis of the steps. NaN marks what was not measured, or is too small to mean anything.

    Attributes:
        standardized: for each measured column, the residual over its standard deviation.
        whitened: the same, less the correlation between columns that the model expects.
        excess, excess_sd: for each state, the rate by which the data moved it beyond the drift, and that rate's sd.
        points: the model's variables, as far as they were known before the step's noise.
        drift: the model's, there.
        rows, t: the row at which the step ends, counted through all runs, and the time there.
        measurement_share: for each measured column, the share of a residual's variance that is measurement error.
    """

    standardized: Array
    whitened: Array
    excess: Array
    excess_sd: Array
    points: Array
    drift: Array
    rows: Array
    t: Array
    measurement_share: Array

    def owners(self, runs: list[Run]) -> Array:
        """Return the place among `runs` of the run in which each step lies."""
        return np.searchsorted(np.cumsum([len(run) for run in runs]), self.rows, side="right")
