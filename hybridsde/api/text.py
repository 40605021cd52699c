"""A fit as text."""

import pandas as pd

from hybridsde.analysis import tables, writing
from hybridsde.api.result import FitResult


def describe(result: FitResult) -> str:
    """The equations, the parameters that they do not show, and how they were fitted."""
    noise = tables.noise_parameters(result.equations).filter(regex=f"^(?!{tables.IN_EQUATIONS})", axis=0)
    shown = pd.concat([tables.physics_parameters(result.equations), noise])
    estimates = [f"{name} = {writing.with_error(*row)}" for name, row in shown.iterrows()]
    return "\n".join([*writing.as_text(result.model), *estimates, *result.info.method()])
