"""The choice between the two filters, which have one interface."""

from typing import TYPE_CHECKING

from hybridsde.arrays import Array
from hybridsde.model.model import StateSpaceModel
from hybridsde.solvers.compiled.filter import Filter
from hybridsde.solvers.filter_inputs import FilterInputs

if TYPE_CHECKING:
    from hybridsde.solvers.torch.chunked_filter import TorchFilter

_BATCH = 64  # runs


def filter_for(model: StateSpaceModel) -> "type[Filter | TorchFilter]":
    """Return the compiled filter if it can run `model`, and else the one in torch."""
    if model.is_compiled:
        return Filter
    from hybridsde.solvers.torch.chunked_filter import TorchFilter  # torch is slow to import

    return TorchFilter


def along_each(model: StateSpaceModel, values: Array, each: list[FilterInputs]) -> list[tuple[Array, Array]]:
    """Return what `Filter.advance` finds in each of the inputs, with its own lanes of `values` (inputs, lanes, ·)."""
    if model.is_compiled and not model.jumps.states and len(each) > 2:
        batches = (slice(first, first + _BATCH) for first in range(0, len(each), _BATCH))
        return [found for batch in batches for found in Filter.along_each(model, values[batch], each[batch])]
    pairs = zip(values, each, strict=True)
    return [filter_for(model)(model, own, inputs).advance(0, len(inputs.measured)) for own, inputs in pairs]
