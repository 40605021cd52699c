"""Posterior draws as they are kept and saved."""

from typing import NamedTuple

from hybridsde.arrays import Array
from hybridsde.model.model import StateSpaceModel


class Sampled(NamedTuple):
    """The draws of NUTS.

    Attributes:
        model: the model whose values were drawn: the fit's own, or that of the whole library.
        samples, diverging: (chains, draws, unknowns) and (chains, draws).
        inclusion: for each term if the library is whole; else empty.
    """

    model: StateSpaceModel
    terms: str
    seed: int
    samples: Array
    diverging: Array
    inclusion: Array
