"""The part of the drift that fixes the coordinates of learned hidden states."""

from collections.abc import Sequence
from typing import Self

import sympy

from hybridsde.model.drift_terms import DriftTerm
from hybridsde.model.part import Saved, Surroundings
from hybridsde.model.physics import KnownDrift, Physics
from hybridsde.model.variables import Variables


class StateChain(KnownDrift, saved_as="state_chain"):
    """Hidden state i drives state i, by the factor `links[i]`, beside any physics of the measured states.

    Any invertible change of the hidden states leaves a model the same, so these entries are given and not fitted.
    """

    def __init__(self, links: Sequence[float], variables: Variables, physics: Physics | None = None) -> None:
        given, size = KnownDrift(physics, Variables(variables.measured, variables.inputs)), len(variables.states)
        self.physics, self.links = physics, list(links)
        rows = [link * hidden for link, hidden in zip(links, variables.symbols[size - len(links) :], strict=False)]
        rows = [sympy.Add(*rows[i : i + 1], *given.rows[i : i + 1]) for i in range(size)]
        DriftTerm.__init__(self, rows, given.parameters, variables)

    def as_written(self) -> tuple[list[sympy.Expr], dict[str, sympy.Expr]]:
        return list(self.rows), {}

    def saved(self) -> Saved:
        return {"links": self.links, "physics": self.physics and self.physics.arguments()}

    @classmethod
    def restored(cls, saved: Saved, surroundings: Surroundings) -> Self:
        return cls(saved["links"], surroundings.variables, saved.get("physics") and Physics(**saved["physics"]))
