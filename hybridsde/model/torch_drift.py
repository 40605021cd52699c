"""The physics and the sparse terms as torch modules. Each maps points (..., variables) to (..., d)."""

import torch
from torch import Tensor, nn

from hybridsde.model.equations import Equations
from hybridsde.model.tape import Tape


def run_tape(tape: Tape, points: Tensor, parameters: Tensor | None = None) -> Tensor:
    """Outputs along the last axis. Leading axes of `parameters` broadcast against those of `points`."""
    arguments = points.unbind(-1) + (() if parameters is None else parameters.to(points.dtype).unbind(-1))
    outputs = tape.run(arguments, torch, points.new_tensor)
    return torch.stack([output.expand(points.shape[:-1]) for output in outputs], dim=-1)


class PhysicsDrift(nn.Module):
    """γ ∘ r(h, u, t; ξ)."""

    def __init__(self, equations: Equations) -> None:
        super().__init__()
        self.tape = equations.drift.known.tape
        self.values = nn.Parameter(torch.tensor(equations.physics_values))

    def forward(self, points: Tensor) -> Tensor:
        return run_tape(self.tape, points, self.values)


class SparseDrift(nn.Module):
    """C Θ(h, u, t), holding only the coefficients that are not zero."""

    placement: Tensor

    def __init__(self, equations: Equations) -> None:
        super().__init__()
        drift = equations.drift
        self.tape = Tape([term.expression for term in drift.terms], drift.variables.symbols)
        self.coefficients = nn.Parameter(torch.tensor(equations.coefficients))
        states = torch.eye(len(drift.variables.states), dtype=torch.float64)
        self.register_buffer("placement", states[[term.state for term in drift.terms]], persistent=False)

    def forward(self, points: Tensor) -> Tensor:
        return (run_tape(self.tape, points) * self.coefficients.to(points)) @ self.placement.to(points)
