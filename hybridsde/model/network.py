"""A perceptron with independent Gaussian weights: the networks of `model=latent`, and formats 1 and 2."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

_FREQUENCIES = (0.3, 3.0)  # per standard deviation of the data
FADING = 0.5
_INITIAL_SD = 3e-3


class Network(nn.Module):
    """Each weight is its prior sd times N(mean, sd²), so the prior of (mean, sd) is (0, 1) throughout.

    Half the first layer is sines, over a decade of frequencies and weaker the higher these are: they find a
    local force in noisy data far sooner than ramps do. Its other units square their input, which carries a
    smooth trend past the edge of the data. Further layers are SiLU, and a linear path joins input and output.
    Both are scaled by the data, so the weights do not depend on units.

    Args:
        sizes: of the layers, from input to output. The input is the first `sizes[0]` variables of a point.
        fades: whether the non-linear path fades far from the data, leaving that region to the other parts.
    """

    centre: Tensor
    spread: Tensor
    output_scale: Tensor
    prior_sd: Tensor
    amplitudes: Tensor
    share_of_sines = 0.5

    def __init__(self, sizes: list[int], fades: bool, seed: int = 0) -> None:
        super().__init__()
        self.sizes, self.fades = sizes, fades
        # The layers, then the linear path. The last row of each is its bias.
        self.shapes = [(inputs + 1, outputs) for inputs, outputs in [*pairwise(sizes), (sizes[0], sizes[-1])]]
        scales = [torch.full(shape, 1 / math.sqrt(shape[0])) for shape in self.shapes]
        sines = math.ceil(self.share_of_sines * sizes[1])
        self.units = [sizes[1] - sines, sines]  # squares, sines
        low, high = map(math.log10, _FREQUENCIES)
        frequencies = torch.cat([torch.ones(self.units[0]), torch.logspace(low, high, self.units[1])])
        scales[0] *= frequencies
        self.register_buffer("amplitudes", 1 / frequencies[:, None], persistent=False)
        self.register_buffer("prior_sd", torch.cat([scale.flatten() for scale in scales]), persistent=False)
        mean = torch.randn(len(self.prior_sd), generator=torch.Generator().manual_seed(seed))
        mean[-sum(map(math.prod, self.shapes[-2:])) :] = 0  # the residual starts at zero
        self.mean = nn.Parameter(mean)
        self.log_sd = nn.Parameter(torch.full_like(mean, math.log(_INITIAL_SD)))
        self.register_buffer("centre", torch.zeros(sizes[0], dtype=torch.float64))
        self.register_buffer("spread", torch.ones(sizes[0], dtype=torch.float64))
        self.register_buffer("output_scale", torch.ones(sizes[-1], dtype=torch.float64))

    def scale_to(self, inputs: Tensor, output_scale: Tensor) -> None:
        """Set the input scaling from `inputs`, which are rows of data, and the size of the output."""
        self.centre.copy_(inputs.mean(0))
        self.spread.copy_(inputs.std(0).where(inputs.std(0) > 0, 1))
        self.output_scale.copy_(output_scale)

    @property
    def size(self) -> int:
        """The standard normals that one draw takes."""
        return len(self.mean)

    def deviations(self, normal: Tensor) -> Tensor:
        """Turn standard normals (..., size) into deviations of the weights from `mean`."""
        return self.log_sd.exp() * normal.to(self.mean)

    def weights(self, normal: Tensor | None = None, offset: Tensor | None = None) -> Tensor:
        """Compute the weights (draws, weights): the mean alone, or one draw for each row of standard normals."""
        return self.prior_sd * (self.mean[None] if normal is None else self.mean + self.deviations(normal))

    def widen(self, factor: float) -> None:
        """Multiply the weights' sds by `factor`."""
        self.log_sd.data += math.log(factor)

    def kl(self) -> Tensor:
        """Compute KL(q(θ) ‖ p(θ))."""
        return ((self.mean**2 + (2 * self.log_sd).exp() - 1) / 2 - self.log_sd).sum()

    def log_prior(self) -> Tensor:
        """Zero: the weights' prior enters training only through `kl`, in the PAC-Bayes penalty."""
        return self.mean.new_zeros(())

    def constrain(self) -> None:
        """Do nothing: every value of the parameters is valid."""

    def figures(self) -> dict[str, float]:
        """Collect the scalars to log, by TensorBoard tag."""
        return {}

    def function(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        """Make the function from points (draws, n, variables) to drifts (draws, n, d)."""
        blocks = weights.split([math.prod(shape) for shape in self.shapes], dim=-1)
        matrices = [block.unflatten(-1, shape) for block, shape in zip(blocks, self.shapes, strict=True)]
        (phases, waves), *layers, (offset, slope) = [(matrix[:, -1:], matrix[:, :-1]) for matrix in matrices]
        layers[0] = (layers[0][0], layers[0][1] * self.amplitudes)

        def residual(points: Tensor) -> Tensor:
            scaled = ((points[..., : self.sizes[0]] - self.centre) / self.spread).to(weights.dtype)
            squared, waved = torch.baddbmm(phases, scaled, waves).split(self.units, dim=-1)
            values = torch.cat([squared * squared, waved.sin()], dim=-1)
            for depth, (bias, matrix) in enumerate(layers):
                values = torch.baddbmm(bias, functional.silu(values) if depth else values, matrix)
            if self.fades:
                values = values / (1 + FADING * scaled.square().mean(-1, keepdim=True))
            return (torch.baddbmm(values + offset, scaled, slope) * self.output_scale).to(points.dtype)

        return residual
