"""The noise amplitude G as a torch module."""

import torch
from torch import Tensor, nn

from hybridsde.arrays import Array


class ConstantNoise(nn.Module):
    """G as one number, a diagonal or a lower triangle. A gradient step keeps that form."""

    identity: Tensor

    def __init__(self, amplitude: Array, kind: str) -> None:
        super().__init__()
        self.kind = kind
        entries = {"scalar": amplitude[0, 0], "diagonal": amplitude.diagonal(), "full": amplitude}[kind]
        self.entries = nn.Parameter(torch.tensor(entries))
        self.register_buffer("identity", torch.eye(len(amplitude), dtype=torch.float64), persistent=False)

    def forward(self) -> Tensor:
        return self.entries.tril() if self.kind == "full" else self.entries * self.identity
