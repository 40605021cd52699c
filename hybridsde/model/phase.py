"""The phase of a rhythm that repeats one cycle, read from all channels at once."""

import torch
from torch import Tensor, nn

HARMONICS = 12
_STEPS = 2
_LONGEST_STEP = 0.3  # radians


class PhaseFinder(nn.Module):
    """Finds the point of the usual cycle that is nearest to a row of cues, in the metric of their scatter.

    The angle in a plane of the cues is a first guess, which Gauss–Newton steps improve. That angle rests on the
    strongest channels, whereas the sharp events in weak ones tell the phase best.

    Attributes:
        plane: the linear map from the cues to that plane, with the offset in its last row.
        cycle: the Fourier coefficients of the usual cues.
        weighted: `cycle` times the inverse of the covariance of the cues about it.
    """

    plane: Tensor
    cycle: Tensor
    weighted: Tensor

    def __init__(self, cues: int) -> None:
        super().__init__()
        shapes = {"plane": [cues + 1, 2], "cycle": [2 * HARMONICS + 1, cues], "weighted": [2 * HARMONICS + 1, cues]}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def forward(self, cues: Tensor) -> Tensor:
        """Estimate the phase of each row."""
        phases = self.guess(cues)
        for _ in range(_STEPS):
            phases = self.improved(phases, cues)
        return phases

    def guess(self, cues: Tensor) -> Tensor:
        """Guess each row's phase from its angle in the plane."""
        return torch.view_as_complex(torch.addmm(self.plane[-1], cues, self.plane[:-1])).angle()

    def improved(self, phases: Tensor, cues: Tensor) -> Tensor:
        """Improve the phases by one Gauss–Newton step."""
        values, slopes = fourier_basis(phases)
        weights = slopes @ self.weighted
        step = torch.linalg.vecdot(weights, cues - values @ self.cycle) / torch.linalg.vecdot(
            weights, slopes @ self.cycle
        )
        return phases + step.clamp(-_LONGEST_STEP, _LONGEST_STEP)


def fourier_basis(phases: Tensor) -> tuple[Tensor, Tensor]:
    """Evaluate the constant, the cosines and the sines, (n, 2 `HARMONICS` + 1), and their derivatives."""
    orders = torch.arange(HARMONICS + 1).to(phases)
    cosines, sines = (phases[:, None] * orders).cos(), (phases[:, None] * orders).sin()
    return torch.hstack([cosines, sines[:, 1:]]), torch.hstack([-orders * sines, (orders * cosines)[:, 1:]])
