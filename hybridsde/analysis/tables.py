"""A model's estimates and their standard errors, as DataFrames."""

import numpy as np
import pandas as pd

from hybridsde.arrays import Array
from hybridsde.model.equations import Equations
from hybridsde.model.formulas import Formulas
from hybridsde.model.unknowns import amplitude_places
from hybridsde.symbolic.notation import to_text

IN_EQUATIONS = r"G$|G\[|variance\["  # the parameters that the printed equations show as mere numbers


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
    return _by_name(_estimates(equations.drift.known, equations.values, equations.errors))


def noise_parameters(equations: Equations) -> pd.DataFrame:
    states, noise = equations.drift.variables.states, equations.noise
    rows = _estimates(noise.law.form, noise.law.values, noise.law.errors) if noise.law else {}
    for name, at in amplitude_places(noise, states).items():
        rows[name] = (noise.amplitude[at][0], noise.amplitude_errors[at][0])
    errors = zip(states, noise.measurement_sd, noise.measurement_errors, strict=True)
    return _by_name(rows | {f"measurement_sd[{state}]": (sd, error) for state, sd, error in errors if sd})


def _estimates(formulas: Formulas, values: Array, errors: Array) -> dict[str, tuple[float, float]]:
    rows = {
        parameter.name: (value, error) for parameter, value, error in zip(formulas.free, values, errors, strict=False)
    }
    return rows | {parameter.name: (parameter.mean, 0.0) for parameter in formulas.fixed}


def _by_name(rows: dict[str, tuple[float, float]]) -> pd.DataFrame:
    values = np.array(list(rows.values()), dtype=float).reshape(-1, 2)
    return pd.DataFrame(values, pd.Index(list(rows), name="name", dtype=str), ["value", "stderr"])


def parameters(equations: Equations) -> pd.DataFrame:
    """The physics and noise parameters by name: `value, stderr`."""
    return pd.concat([physics_parameters(equations), noise_parameters(equations)])
