"""The measurements that a heavy-tailed error let a fit pass over."""

import numpy as np
import pandas as pd

from hybridsde.data.run import Run
from hybridsde.model.model import StateSpaceModel
from hybridsde.solvers.smoother import filtered, outlying, smoothed


def outliers(model: StateSpaceModel, runs: list[Run]) -> pd.DataFrame:
    """List the measurements with a heavy-tailed error that lie far from their prediction and the smoothed state."""
    found, observation = filtered(model, runs), model.observation
    rows, measured = found.inputs.data_rows, np.concatenate([run.values for run in runs])
    points = np.hstack([smoothed(found)[0], found.inputs.forcing[rows]])
    expected = observation.mean(points, model.values_of(observation))
    row, column = np.nonzero(outlying(model, found, np.abs(measured - expected)))
    table = {
        "run": np.repeat(np.arange(len(runs)), list(map(len, runs)))[row],
        "t": points[row, -1],
        "column": pd.Series(np.array(model.measured)[column], dtype=str),
        "value": measured[row, column],
        "expected": expected[row, column],
    }
    return pd.DataFrame(table)
