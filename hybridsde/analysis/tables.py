"""A model's estimates and their standard errors, as DataFrames."""

import numpy as np
import pandas as pd

from hybridsde.arrays import Array
from hybridsde.model.equations import Equations
from hybridsde.model.notation import to_text
from hybridsde.sparse.noise import amplitude_errors


def terms(equations: Equations, covariance: Array) -> pd.DataFrame:
    drift = equations.drift
    return pd.DataFrame(
        {
            "state": pd.Series([drift.variables.states[term.state] for term in drift.terms], dtype=str),
            "term": pd.Series([to_text(term.expression) for term in drift.terms], dtype=str),
            "coefficient": equations.coefficients,
            "stderr": np.sqrt(covariance.diagonal()[len(drift.known.free) :]),
        }
    )


def physics_parameters(equations: Equations, covariance: Array) -> pd.DataFrame:
    known = equations.drift.known
    estimates = zip(known.free, equations.values, np.sqrt(covariance.diagonal()), strict=False)
    rows = {parameter.name: (value, error) for parameter, value, error in estimates}
    return _by_name(rows | {parameter.name: (parameter.mean, 0.0) for parameter in known.fixed})


def noise_parameters(equations: Equations, count: int) -> pd.DataFrame:
    states, kind = equations.drift.variables.states, equations.noise_kind
    places = {
        "scalar": {"G": (0, 0)},
        "diagonal": {f"G[{state}]": (i, i) for i, state in enumerate(states)},
        "full": {f"G[{states[i]},{states[j]}]": (i, j) for i in range(len(states)) for j in range(i + 1)},
    }[kind]
    errors = amplitude_errors(equations.noise, kind, count)
    return _by_name({name: (equations.noise[place], errors[place]) for name, place in places.items()})


def _by_name(rows: dict[str, tuple[float, float]]) -> pd.DataFrame:
    values = np.array(list(rows.values()), dtype=float).reshape(-1, 2)
    return pd.DataFrame(values, pd.Index(list(rows), name="name", dtype=str), ["value", "stderr"])
