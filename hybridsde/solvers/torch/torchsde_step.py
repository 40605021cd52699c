"""One interval of a path by torchsde, with a step and a method that suit the model."""

import math

import torch
from torch import Tensor

from hybridsde.model.vector_field import VaryingNoise, VectorField, count_sources, matrix_of
from hybridsde.solvers.schemes import TORCHSDE_METHODS, Solver
from hybridsde.solvers.torch.interval import Interval

FIRST_ORDER = ("euler", "milstein", "euler_heun")  # in the drift
# These two take each state's noise to depend on that state alone. Else they would need Lévy areas.
_FOR_COUPLED_NOISE = {"milstein": "euler", "srk": "heun"}
_RATE_ERROR = 0.05  # of a mode's rate of decay or growth, which makes half that in its stationary sd
_LEAST_DAMPING = 0.025  # of a mode's frequency: without a floor, an undamped mode would need infinitely many steps
_MOST_SUBSTEPS = 256
_PROBES = 16
_DIFFERENCE_STEP = 1e-3


class _UnitInterval(torch.nn.Module):
    """One interval in a time that runs from 0 to 1, so that one call serves steps of any lengths."""

    def __init__(self, field: VectorField, interval: Interval, noise: Tensor | VaryingNoise, sde_type: str) -> None:
        super().__init__()
        self.field, self.interval, self.noise, self.sde_type = field, interval, noise, sde_type
        self.noise_type = "additive" if isinstance(noise, Tensor) else "general" if noise.couples_states else "diagonal"

    def f(self, along: Tensor, y: Tensor) -> Tensor:
        points = self._points(along, y)
        drift = self.field(points)
        if not isinstance(self.noise, Tensor) and self.sde_type == "stratonovich":
            drift = drift - self.noise.ito_term(points)
        return (drift * self.interval.dt).flatten(0, 1)

    def g(self, along: Tensor, y: Tensor) -> Tensor:
        if isinstance(self.noise, Tensor):
            return (self.interval.dt.sqrt()[..., None] * self.noise.unsqueeze(-3)).flatten(0, 1)
        if self.noise_type == "diagonal":
            return (self.interval.dt.sqrt() * self.noise(self._points(along, y))).flatten(0, 1)
        return (self.interval.dt.sqrt()[..., None] * matrix_of(self.noise, self._points(along, y))).flatten(0, 1)

    def _points(self, along: Tensor, y: Tensor) -> Tensor:
        return self.interval.points(y.unflatten(0, self.interval.dt.shape[:2]), along)


def torchsde_step(
    solver: Solver,
    field: VectorField,
    states: Tensor,
    interval: Interval,
    substeps: int,
    noise: Tensor | VaryingNoise | None,
    generator: torch.Generator | None,
) -> Tensor:
    """Return the states (draws, n, d) at the end of `interval`, after at least `substeps` steps."""
    import torchsde

    rows, method = states.flatten(0, 1), str(solver.method)
    noise = states.new_zeros(rows.shape[1], rows.shape[1]) if noise is None else noise
    if not isinstance(noise, Tensor) and noise.couples_states:
        method = _FOR_COUPLED_NOISE.get(method, method)
    sde = _UnitInterval(field, interval, noise, TORCHSDE_METHODS[method])
    # A power of two lands on the end exactly; torchsde would otherwise interpolate to it.
    dt = 0.5 ** math.ceil(math.log2(substeps))
    brownian = torchsde.BrownianInterval(
        *(0.0, 1.0, (len(rows), count_sources(noise) or rows.shape[1]), rows.dtype, rows.device),
        entropy=int(torch.randint(2**31, (), generator=generator or torch.Generator())),  # it ignores torch's seed
        dt=dt,
        levy_area_approximation="space-time" if method == "srk" else "none",
    )
    problem = (sde, rows, rows.new_tensor([0, 1]), brownian, method)
    used = [*field.drawn, *([noise] if isinstance(noise, Tensor) else noise.tensors)]
    trained = [tensor for tensor in used if tensor.requires_grad and tensor.numel()]
    if solver.adjoint and trained:
        return torchsde.sdeint_adjoint(*problem, dt=dt, adjoint_params=trained)[-1].view_as(states)
    return torchsde.sdeint(*problem, dt=dt)[-1].view_as(states)


@torch.no_grad()
def first_order_substeps(field: VectorField, states: Tensor, interval: Interval) -> int:
    """Return the Euler steps that `interval` needs, by the drift's Jacobian at a few of `states` (draws, n, d).

    An Euler step h adds up to |λ|² h / 2 to the rate of a mode λ. A lightly damped oscillation thus needs far
    shorter steps than under a Runge–Kutta scheme.
    """
    d = states.shape[-1]
    points = interval.points(states, 0)[:, :_PROBES, None]
    reach = states.abs().nanmean((0, 1)) + (field(points[:, :, 0]) * interval.dt[:, :_PROBES]).abs().nanmean((0, 1))
    steps = _DIFFERENCE_STEP * reach.where(reach > 0, 1)
    offsets = torch.nn.functional.pad(torch.cat([steps.diag(), -steps.diag()]), (0, points.shape[-1] - d))
    above, below = field((points + offsets).flatten(1, 2)).unflatten(1, (-1, 2, d))[:_PROBES].unbind(2)
    modes = torch.linalg.eigvals(((above - below) / (2 * steps[:, None])).nan_to_num(0, 0, 0).cpu())
    damping = torch.maximum(modes.real.abs(), _LEAST_DAMPING * modes.abs())
    per_time = (modes.abs() ** 2 / (2 * _RATE_ERROR * damping)).nan_to_num(0).amax(-1).median()
    return math.ceil(min(float(per_time) * float(interval.dt.max()), _MOST_SUBSTEPS))
