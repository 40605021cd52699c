"""A model as the torch filter sees it: the compiled filter's tapes, plus the parts that have no formula."""

from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hybridsde.arrays import Array
from hybridsde.model.drift_terms import DriftTerm
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.network_term import NetworkTerm
from hybridsde.model.vector_field import Part, run_tape
from hybridsde.solvers.compiled.filter_program import FilterProgram

_DIFFERENCE_STEP = 1e-3  # of a state's spread: central differences that also work in single precision
_JITTER = 1e-10  # of a state's variance over the data, so that a singular covariance has a root


@dataclass(frozen=True)
class FilterModel:
    """Gradients pass through every tensor and function here. Points are (lanes, n, size + inputs + 1).

    A part without a formula gets its Jacobian from central differences. Its curvature ½ ∇²f : P comes from second
    differences across one sd of the state, which is exact up to cubics and stays bounded at a kink.

    Attributes:
        values: all of the model's, (lanes, values).
        nonsymbolic: the drift's parts without a formula, each from the model's points (lanes, n, variables).
        diffusion: likewise G's diagonal, if that has no formula.
        least: G Gᵀ (lanes, 1, d, d), whose diagonal a law or `diffusion` raises.
        variance_function, scale_mixture, exposure: as the `Observation` gives them; (..., lanes, 1) or (lanes, 1, 1).
        spread: of each state over the data, (d,).
        takes_euler_steps: for training a model that was fitted by Euler steps.
        zero_variances: those of the `FilterInputs`, if there are any.
        fills_intervals, count_steps: as the `Observation` gives them.
        stiff: whether to take exponential steps.
    """

    program: FilterProgram
    values: Tensor
    nonsymbolic: list[Part]
    diffusion: Part | None
    least: Tensor
    variance_function: Tensor
    scale_mixture: Tensor
    exposure: Tensor
    spread: Tensor
    takes_euler_steps: bool = False
    zero_variances: Array | None = None
    fills_intervals: bool = False
    count_steps: tuple[float, ...] = ()
    stiff: bool = False

    @classmethod
    def of(cls, model: StateSpaceModel, values: Array) -> Self:
        """Convert `model` to tensors, with a lane for each row of `values`."""
        tensor = partial(torch.tensor, dtype=torch.float64)
        observation, noise, of_observation = model.observation, model.noise, model.values_of(model.observation, values)
        parts = [part for part in model.drift.parts if not part.is_symbolic]
        variance_function = np.array(observation.variance_function(of_observation))
        for column, step in observation.resolution.items():  # beside a jump, rounding is a further normal error
            variance_function[0, column] += (observation.shown.get(column) in model.jumps.places) * step**2 / 12
        return cls(
            FilterProgram.of(model),
            tensor(values),
            [_in_torch(part, tensor(model.values_of(part, values))) for part in parts],
            noise.module,
            tensor(noise.least_covariance(model.values_of(noise, values)))[:, None],
            tensor(variance_function)[..., None],
            tensor(np.array(observation.scale_mixture(of_observation)))[..., None],
            tensor(np.array(observation.exposure_time(of_observation)))[:, None, None],
            tensor(model.extent[1]),
            fills_intervals=observation.fills_intervals,
            count_steps=tuple(observation.count_steps().tolist()),
            stiff=model.stiff,
        )

    def to(self, device: torch.device) -> Self:
        """Return this model with its tensors on `device`."""
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: each.to(device) for name, each in own.items() if isinstance(each, Tensor)})  # type: ignore[arg-type]

    @property
    def states(self) -> int:
        """How many states the model has."""
        return len(self.spread)

    @property
    def size(self) -> int:
        """The number of the filter's states: the model's, and the averages over an exposure."""
        return self.program.size

    @cached_property
    def direct(self) -> list[int]:
        """For each column the state that it shows, or −1."""
        return self.program.direct.tolist()

    @property
    def has_constant_noise(self) -> bool:
        """Whether `least` is G Gᵀ everywhere."""
        return self.diffusion is None and len(self.program.dynamics.outputs) == self.size * (self.size + 2)

    @cached_property
    def process(self) -> Tensor:
        """`least` for all of the filter's states, (lanes, 1, size, size)."""
        return pad(self.least, (0, self.size - self.states) * 2)

    def rates(self, points: Tensor, covariance: Tensor) -> Tensor:
        """Return the drift, (lanes, n, size)."""
        rates = run_tape(self.program.rates, points, self._arguments(covariance))
        return sum((self._padded(part(self._own(points))) for part in self.nonsymbolic), rates)

    def linearised(self, points: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the drift, its Jacobian, its curvature, and the expected G Gᵀ, for states with this `covariance`."""
        size, d = self.size, self.states
        found = run_tape(self.program.dynamics, points, self._arguments(covariance))
        rates, jacobian, curvature, variances = found.tensor_split([size, size * (size + 1), size * (size + 2)], -1)
        jacobian = jacobian.unflatten(-1, (size, size))
        if self.nonsymbolic or self.diffusion is not None:
            around = self._around(self._own(points), covariance[..., :d, :d])
        for part in self.nonsymbolic:
            at = part(around.flatten(1, 2)).unflatten(1, (-1, 4 * d + 1))
            slopes = (at[:, :, -2 * d : -d] - at[:, :, -d:]).mT / (2 * _DIFFERENCE_STEP * self.spread)
            rates, jacobian = rates + self._padded(at[:, :, 0]), jacobian + pad(slopes, (0, size - d) * 2)
            curvature = curvature + self._padded(_curvature(at, d))
        if self.diffusion is not None:
            squares = self.diffusion(around[:, :, : 2 * d + 1].flatten(1, 2)).unflatten(1, (-1, 2 * d + 1)) ** 2
            variances = squares[:, :, 0] + _curvature(squares, d)
        if self.has_constant_noise:
            return rates, jacobian, curvature, self.process
        variances, covariances = variances[..., :d], variances[..., size:]
        raised = (self._padded(variances) - self.process.diagonal(dim1=-2, dim2=-1)).clamp(0).diag_embed()
        if covariances.shape[-1]:  # of a law's sources
            below = torch.zeros_like(raised)
            below[..., *torch.tril_indices(size, size, -1)] = covariances
            raised = raised + below + below.mT
        return rates, jacobian, curvature, self.process + raised

    def sensed(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the signals (lanes, n, columns), and their Jacobian (lanes, n, columns, size)."""
        found, columns = run_tape(self.program.sensing, points, self._columns), len(self.direct)
        return found[..., :columns], found[..., columns:].unflatten(-1, (columns, self.size))

    def after_event(self, event: int, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the states (lanes, n, size) after an event, and their Jacobian (lanes, n, size, size)."""
        found = run_tape(self.program.events, points, self._columns).unflatten(-1, (-1, self.size + 1, self.size))
        return found[..., event, 0, :], found[..., event, 1:, :]

    def error_variance(self, column: int, measured: Tensor, signal: Tensor, variance: Tensor) -> Tensor:
        """Return the expected variance (lanes, n) of a column's error, for a signal with this mean and variance."""
        constant, linear, square = self.variance_function[:, column]
        if not self._errors_vary:
            return constant.expand_as(signal)
        if self.zero_variances is not None and (floor := float(self.zero_variances[column])):
            is_zero = (measured == 0) | (signal**2 + variance == 0)
            return (floor + square * signal**2).where(is_zero, square * (signal**2 + variance))
        # A count whose mean may be anywhere near zero is still uncertain.
        return constant + linear * torch.maximum(signal, variance.clamp(max=1)) + square * (signal**2 + variance)

    def mixture(self, column: int) -> Tensor | None:
        """Return the weights and the variance factors (2, components, lanes, 1) of a heavy-tailed error; else None."""
        mixture = self.scale_mixture[:, :, column]
        return mixture if mixture.shape[1] > 1 and mixture[0, 1, 0] > 0 else None

    @cached_property
    def _errors_vary(self) -> bool:
        return bool(self.variance_function[1:].any())

    @cached_property
    def _columns(self) -> tuple[Tensor, ...]:
        return self.values[:, None].unbind(-1)

    def _arguments(self, covariance: Tensor) -> list[Tensor]:
        return [*self._columns, *covariance.flatten(-2).unbind(-1)]

    def _own(self, points: Tensor) -> Tensor:
        """Drop the averages over an exposure from the points."""
        if self.size == self.states:
            return points
        return torch.cat([points[..., : self.states], points[..., self.size :]], dim=-1)

    def _padded(self, rows: Tensor) -> Tensor:
        return rows if self.size == self.states else pad(rows, (0, self.size - self.states))

    def _around(self, points: Tensor, covariance: Tensor) -> Tensor:
        """Return the points of the finite differences, (lanes, n, 4d + 1, variables).

        They are each point, ± the columns of the covariance's root, and ± the difference steps.
        """
        root = torch.linalg.cholesky_ex(covariance + (_JITTER * self.spread**2).diag()).L.mT
        steps = (_DIFFERENCE_STEP * self.spread).diag().expand_as(root)
        offsets = torch.cat([root, -root, steps, -steps], dim=-2)
        return points[:, :, None] + pad(offsets, (0, points.shape[-1] - self.states, 1, 0))


def _curvature(at: Tensor, d: int) -> Tensor:
    """Estimate ½ ∇²f : P from f at the points of `_around`. It is zero where those leave f's domain."""
    return ((at[:, :, 1 : 2 * d + 1] - at[:, :, :1]).sum(2) / 2).nan_to_num(0, 0, 0)


def _in_torch(part: DriftTerm, values: Tensor) -> Part:
    """Wrap the nonsymbolic share of `part` as a torch function, for rows of its `values`.

    If it has no values, all lanes are one call of NumPy's.
    """
    if isinstance(part, NetworkTerm):
        function = part.module.function(part.module.weights().detach())
        return lambda points: function(points.flatten(0, 1)[None])[0].unflatten(0, points.shape[:2])
    return part.module.function(values) if part.free else partial(_by_numpy, part)


def _by_numpy(part: DriftTerm, points: Tensor) -> Tensor:
    found = part.nonsymbolic(points.flatten(0, 1).numpy().T, np.empty(0))
    return torch.from_numpy(found.T).unflatten(0, points.shape[:2])
