"""The part of the drift that fixes the coordinates of learned hidden states."""

from collections.abc import Sequence
from typing import Self

import sympy

from hybridsde.model.drift_terms import DriftTerm
from hybridsde.model.part import Saved, Surroundings
from hybridsde.model.physics import KnownDrift
from hybridsde.model.variables import Variables


class StateChain(KnownDrift, saved_as="state_chain"):
    """Hidden state i drives state i, by the factor `links[i]`. It stands where physics would.

    Any invertible change of the hidden states leaves a model the same, so these entries are given and not fitted.
    """

    def __init__(self, links: Sequence[float], variables: Variables) -> None:
        self.physics, self.links, size = None, list(links), len(variables.states)
        rows = [link * hidden for link, hidden in zip(links, variables.symbols[size - len(links) :], strict=False)]
        DriftTerm.__init__(self, rows + [sympy.S.Zero] * (size - len(links)), [], variables)

    def as_written(self) -> tuple[list[sympy.Expr], dict[str, sympy.Expr]]:
        return list(self.expressions), {}

    def saved(self) -> Saved:
        return {"links": self.links}

    @classmethod
    def restored(cls, saved: Saved, surroundings: Surroundings) -> Self:
        return cls(saved["links"], surroundings.variables)
