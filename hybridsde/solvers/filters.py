"""The choice between the two filters, which have one interface."""

from typing import TYPE_CHECKING

from hybridsde.model.model import StateSpaceModel
from hybridsde.solvers.compiled.filter import Filter

if TYPE_CHECKING:
    from hybridsde.solvers.torch.chunked_filter import TorchFilter


def filter_for(model: StateSpaceModel) -> "type[Filter | TorchFilter]":
    """Return the compiled filter if it can run `model`, and else the one in torch."""
    if model.is_compiled:
        return Filter
    from hybridsde.solvers.torch.chunked_filter import TorchFilter  # torch is slow to import

    return TorchFilter
