"""Posterior draws as they are kept and saved."""

from typing import NamedTuple

from hybridsde.arrays import Array
from hybridsde.model.equations import Equations


class Sampled(NamedTuple):
    """The draws of NUTS.

    Attributes:
        equations: the model whose `Unknowns` were drawn: the fit's own, or that of the whole library.
        samples, diverging: (chains, draws, unknowns) and (chains, draws).
        inclusion: for each term if the library is whole; else empty.
    """

    equations: Equations
    terms: str
    seed: int
    samples: Array
    diverging: Array
    inclusion: Array
