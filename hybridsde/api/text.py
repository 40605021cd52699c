"""A fit as text."""

from hybridsde.analysis import tables, writing
from hybridsde.api.result import FitResult


def describe(result: FitResult) -> str:
    """The equations, the parameters that they do not show, and how they were fitted."""
    shown = tables.unprinted_parameters(result.model)
    estimates = [f"{name} = {writing.with_error(*row)}" for name, row in shown.iterrows()]
    return "\n".join([*writing.as_text(result.model), *estimates, *result.info.method()])
