"""A model's estimates and their standard errors, as DataFrames."""

import numpy as np
import pandas as pd

from hybridsde.model.equations import Equations
from hybridsde.model.notation import to_text


def terms(equations: Equations) -> pd.DataFrame:
    drift = equations.drift
    return pd.DataFrame(
        {
            "state": pd.Series([drift.variables.states[term.state] for term in drift.terms], dtype=str),
            "term": pd.Series([to_text(term.expression) for term in drift.terms], dtype=str),
            "coefficient": equations.coefficients,
            "stderr": equations.errors[len(drift.known.free) :],
        }
    )


def physics_parameters(equations: Equations) -> pd.DataFrame:
    known = equations.drift.known
    estimates = zip(known.free, equations.values, equations.errors, strict=False)
    rows = {parameter.name: (value, error) for parameter, value, error in estimates}
    return _by_name(rows | {parameter.name: (parameter.mean, 0.0) for parameter in known.fixed})


def noise_parameters(equations: Equations) -> pd.DataFrame:
    states, noise = equations.drift.variables.states, equations.noise
    places = {
        "scalar": {"G": (-1, -1)},
        "diagonal": {f"G[{state}]": (i, i) for i, state in enumerate(states)},
        "full": {f"G[{states[i]},{states[j]}]": (i, j) for i in range(len(states)) for j in range(i + 1)},
    }[noise.kind]
    # Under order=2 the positions have no noise of their own.
    rows = {
        name: (noise.amplitude[at], noise.amplitude_errors[at]) for name, at in places.items() if noise.amplitude[at]
    }
    errors = zip(states, noise.measurement_sd, noise.measurement_errors, strict=True)
    return _by_name(rows | {f"measurement_sd[{state}]": (sd, error) for state, sd, error in errors if sd})


def _by_name(rows: dict[str, tuple[float, float]]) -> pd.DataFrame:
    values = np.array(list(rows.values()), dtype=float).reshape(-1, 2)
    return pd.DataFrame(values, pd.Index(list(rows), name="name", dtype=str), ["value", "stderr"])
