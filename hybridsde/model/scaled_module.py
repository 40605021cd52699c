"""A user's torch module that Lightning trains: as the Bayesian residual, or as the diffusion."""

import copy
import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from hybridsde.errors import ConfigError
from hybridsde.model.external import UserModule, is_formula
from hybridsde.model.variables import Variables

_KNEE = 0.1  # of a formula's starting value: above it a step of training multiplies the parameter
_INITIAL_SD = 3e-3
_WEIGHT_DECAY = 0.15  # of a full prior
_LARGEST_SD = 0.03  # of the prior's. Left to widen, independent weights drown the signal in training.
_SLOW = 0.01  # of the usual unit, for a weight on which a fitted start relies
_FLOOR = 1e-3  # of the noise's size over the data
_DIFFERENCE_STEP = 1e-3  # of a state's spread
_SOFTPLUS_OF_ONE = math.log(math.e - 1)


class ScaledModule(nn.Module):
    """A user's module, trained in coordinates in which one learning rate suits all its parameters.

    A *network* reads standardised variables, and its output is scaled to the data and multiplied by a trained `gain`.
    That starts at zero, so training starts from the likelihood fit whatever the network's first weights. Its weights
    are `start + unit * mean`, where `unit` is 1/√fan-in. A *formula* works in the user's units. Its parameters are
    `unit * sinh(start + mean)`, so that they can move by orders of magnitude, and through zero.
    """

    first: Tensor
    start: Tensor
    unit: Tensor
    centre: Tensor
    spread: Tensor
    output_scale: Tensor

    def __init__(self, module: nn.Module, variables: Variables, role: str) -> None:
        super().__init__()
        self.is_formula = is_formula(module)
        self.user = UserModule(module, variables, role, double=self.is_formula)
        values, d = self.user.values(), len(variables.states)
        self.register_buffer("first", values.clone())
        if self.is_formula:
            unit = _KNEE * values.abs().where(values != 0, 1)
            values = (values / unit).asinh()
        else:
            shapes = self.user.shapes.values()
            unit = torch.cat([values.new_full([math.prod(shape)], math.prod(shape[1:]) ** -0.5) for shape in shapes])
        self.mean = nn.Parameter(torch.zeros_like(values), requires_grad=len(values) > 0)
        self.gain = None if self.is_formula else nn.Parameter(torch.zeros(d, dtype=torch.float64))
        ones = torch.ones(len(variables.names), dtype=torch.float64)
        fixed = {"start": values, "unit": unit, "centre": 0 * ones, "spread": ones, "output_scale": ones[:d].clone()}
        for name, tensor in fixed.items():
            self.register_buffer(name, tensor)

    @property
    def module(self) -> nn.Module:
        """The copy of the user's module, which holds the trained means."""
        return self.user.module

    def scale_to(self, points: Tensor, output_scale: Tensor) -> None:
        """Standardise a network by the data's `points` (rows, variables). A zero in `output_scale` mutes a state."""
        self.centre.copy_(points.mean(0))
        self.spread.copy_(points.std(0).where(points.std(0) > 0, 1))
        self.output_scale.copy_(output_scale.sign() if self.is_formula else output_scale)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or free the trained coordinates. The user's module only mirrors them, and stays frozen."""
        for parameter in self.parameters(recurse=False):
            parameter.requires_grad_(requires_grad and parameter.numel() > 0)
        return self

    def untrained(self) -> nn.Module:
        """Copy the user's module with its first weights."""
        user = copy.deepcopy(self.user)
        user.assign(self.first)
        for name in user.shapes:
            user.module.get_parameter(name).requires_grad_()
        return user.module

    @torch.no_grad()
    def probe(self) -> Tensor:
        """Evaluate the module itself at a few points near the data, so that it can be recognised again."""
        offsets = torch.arange(4 * len(self.centre), dtype=torch.float64).view(4, -1).cos()
        points = self.centre + self.spread * offsets / 2 if self.is_formula else offsets
        return self.user.function(self._parameters_at(self.mean[None]))(points[None])[0]

    def log_prior(self) -> Tensor:
        """Compute what training adds to either objective: for a network, a light pull towards its first weights."""
        return -_WEIGHT_DECAY * (not self.is_formula) * self.mean.square().sum() / 2

    def constrain(self) -> None:
        """Write the means into `module`, after a step of training."""
        self.user.assign(self._parameters_at(self.mean))

    def figures(self) -> dict[str, float]:
        """Collect a formula's parameters, by TensorBoard tag."""
        names = [f"{self.user.role}/{name}" for name in self.user.names] if self.is_formula else []
        return dict(zip(names, self._parameters_at(self.mean).tolist(), strict=False))

    def _parameters_at(self, coordinates: Tensor) -> Tensor:
        return (
            self.unit * (self.start + coordinates).sinh() if self.is_formula else self.start + self.unit * coordinates
        )

    def _output(self, parameters: Tensor) -> Callable[[Tensor], Tensor]:
        """Make the function from points (draws, n, variables) to the output before its scale.

        `parameters` is (draws or 1, size).
        """
        function, gain = self.user.function(parameters), self.gain
        return function if gain is None else lambda points: gain * function((points - self.centre) / self.spread)


class ModuleResidual(ScaledModule):
    """f_θ for a user's module, with independent Gaussian weights: N(`mean`, sd²) in the trained coordinates.

    Their prior is N(0, 1) there, unless the evidence has chosen one.

    Attributes:
        directions: (k, weights). If there are any, which is only after training, the weights vary along these instead.
    """

    directions: Tensor
    prior_mean: Tensor
    prior_sd: Tensor
    has_chosen_prior: Tensor

    def __init__(self, module: nn.Module, variables: Variables) -> None:
        super().__init__(module, variables, "network")
        if not len(self.mean):
            raise ConfigError("The network module has nothing to train. Unfreeze it, or give it as physics.")
        self.log_sd = nn.Parameter(torch.full_like(self.mean, math.log(_INITIAL_SD)))
        self.register_buffer("prior_mean", torch.zeros_like(self.start))
        self.register_buffer("prior_sd", torch.ones_like(self.start))
        self.register_buffer("has_chosen_prior", torch.tensor(False))
        self.register_buffer("directions", self.start.new_zeros(0, len(self.start)))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        """Take as many `directions` as were saved."""
        self.directions = state_dict.setdefault(f"{prefix}directions", self.directions[:0]).to(self.start, copy=True)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    @torch.no_grad()
    def started_at(self, is_fitted: Tensor, weights: Tensor, sds: Tensor, prior_sds: Tensor) -> Self:
        """Make a copy whose weights that `is_fitted` marks are N(`weights`, `sds`²), with the prior N(0, `prior_sds`²).

        Those sds become the units of training. The other weights keep their prior, and move slowly.
        """
        other = copy.deepcopy(self)
        other.unit *= _SLOW
        other.prior_sd /= _SLOW
        other.log_sd.sub_(math.log(_SLOW))
        fitted = {"start": weights, "unit": sds, "prior_mean": -weights / sds, "prior_sd": prior_sds / sds}
        for name, values in (fitted | {"log_sd": 0 * sds}).items():
            getattr(other, name)[is_fitted] = values.to(self.start)
        other.has_chosen_prior.fill_(True)
        other.gain.fill_(1)  # type: ignore[union-attr]
        other.constrain()
        return other

    @property
    def size(self) -> int:
        """The standard normals that one draw takes."""
        return len(self.directions) or len(self.mean)

    def deviations(self, normal: Tensor) -> Tensor:
        """Turn standard normals (..., size) into deviations of the weights from `mean`."""
        normal = normal.to(self.mean)
        return normal @ self.directions if len(self.directions) else self.log_sd.exp() * normal

    def weights(self, normal: Tensor | None = None, offset: Tensor | None = None) -> Tensor:
        """Compute the weights (draws, weights): the mean alone, or one draw for each row of standard normals."""
        return self._parameters_at(self.mean[None] if normal is None else self.mean + self.deviations(normal))

    def function(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        """Make the function from points (draws, n, variables) to drifts (draws, n, d)."""
        output = self._output(weights)
        return lambda points: (self.output_scale * output(points)).to(points.dtype)

    def drift_if_moved(self, step: Tensor, points: Tensor) -> Tensor:
        """Evaluate the drift (n, d) at points (n, variables), as if `step` were added to `mean`."""
        return self.function(self._parameters_at(self.mean[None] + step.to(self.mean)))(points[None])[0]

    def kl(self) -> Tensor:
        """Compute KL(q(θ) ‖ p(θ)).

        Across any `directions` the data has taught nothing, so q has the prior's spread there.
        """
        if len(self.directions):
            variances = torch.linalg.svdvals(self.directions) ** 2
            return (self.mean @ self.mean + (variances - 1 - variances.log()).sum()) / 2
        return kl_divergence(
            Normal(self.mean, self.log_sd.exp(), False), Normal(self.prior_mean, self.prior_sd, False)
        ).sum()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze the weights.

        The gain only serves to start from zero, so after a fitted start it stays at 1.
        """
        super().requires_grad_(requires_grad)
        if self.gain is not None and self.has_chosen_prior:
            self.gain.requires_grad_(False)
        return self

    def log_prior(self) -> Tensor:
        """Use −KL as the log prior if the evidence chose the prior. The objective is then a bound on that evidence."""
        return -self.kl() if self.has_chosen_prior else super().log_prior()

    def constrain(self) -> None:
        """Apply the usual constraints, and cap the weights' spread unless the evidence chose their prior."""
        super().constrain()
        if not self.has_chosen_prior:
            self.log_sd.detach().clamp_(max=math.log(_LARGEST_SD))


class ModuleDiffusion(ScaledModule):
    """G's diagonal for a user's module. A network's output passes through a softplus, so G starts as a constant.

    Attributes:
        floor: for each state, the least G that a likelihood assumes: where G vanishes, it still has to divide.
    """

    floor: Tensor

    def __init__(self, module: nn.Module, variables: Variables) -> None:
        super().__init__(module, variables, "noise")
        self.offset = None if self.gain is None else nn.Parameter(torch.full_like(self.gain, _SOFTPLUS_OF_ONE))
        self.register_buffer("floor", torch.zeros_like(self.output_scale))

    def scale_to(self, points: Tensor, output_scale: Tensor) -> None:
        """Set the scales and the floor. `output_scale` is the size of the noise that the likelihood fit found."""
        super().scale_to(points, output_scale)
        self.floor.copy_(_FLOOR * output_scale)

    def ito_term(self, points: Tensor) -> Tensor:
        """Compute G ∂G/∂h / 2 by central differences: what a Stratonovich solver adds to the drift."""
        d = len(self.floor)
        steps = (_DIFFERENCE_STEP * self.spread).diag()[:d]
        above, below = (self(points[..., None, :] + each).diagonal(dim1=-2, dim2=-1) for each in (steps, -steps))
        return (above**2 - below**2) / (8 * steps.diagonal())

    @property
    def couples_states(self) -> bool:
        """Whether one state's noise may depend on another state."""
        return len(self.floor) > 1

    @property
    def tensors(self) -> list[Tensor]:
        """Those that G depends on, which an adjoint solver must be told."""
        return list(self.parameters(recurse=False))

    def forward(self, points: Tensor) -> Tensor:
        """Evaluate G's diagonal (..., d) at points (..., variables)."""
        output = self._output(self._parameters_at(self.mean[None]))(points)
        sizes = output.abs() if self.offset is None else nn.functional.softplus(self.offset + output)
        return (self.output_scale * sizes).to(points.dtype)
