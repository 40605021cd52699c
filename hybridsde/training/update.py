"""Move a model's means towards further data, at a known cost in KL divergence."""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hybridsde.analysis.states import last_states
from hybridsde.analysis.windows import Window
from hybridsde.arrays import Array
from hybridsde.data.run import with_unmeasured
from hybridsde.inference.robust_loss import robust_squares
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.network_term import NetworkTerm, network_of
from hybridsde.model.sde import HybridSDE
from hybridsde.solvers.torch.rollout import Integrator

_STEPS = 10
_ITERATIONS = 20
_MOST_WINDOWS = 1000


def updated(prior: StateSpaceModel, windows: list[Window], rng: np.random.Generator) -> tuple[StateSpaceModel, float]:
    """Move the means of `prior` to suit the starts of `windows`, and keep its spreads.

    Also returns the KL divergence from `prior`.

    Moving the means by z standard deviations costs ‖z‖²/2, and that is also the penalty here.
    """
    misfit = _Misfit(prior, windows, rng)
    z = torch.zeros(sum(misfit.sizes), dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.LBFGS([z], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        loss = misfit(z) + z @ z / 2
        z.grad = torch.autograd.grad(loss, z)[0].nan_to_num(0, 0, 0)
        return loss.detach()

    if len(z):
        optimiser.step(objective)
    of_values, of_weights = z.detach().nan_to_num().split(misfit.sizes)
    offset = prior.root[: len(of_values), : len(of_values)] @ of_values.numpy()
    values = prior.drift_values + offset
    if np.any(values != np.clip(values, *prior.drift.space.limits)):  # clipped, it would be another distribution
        return prior, 0.0
    moved = _with_moved_residual(prior.with_values(prior.drift, values), offset, of_weights)
    return moved, float(z.detach().square().nansum() / 2)


def _with_moved_residual(model: StateSpaceModel, offset: Array, normal: Tensor) -> StateSpaceModel:
    """Centre the residual's weights on the draw that `normal` gives, once the values have moved by `offset`."""
    if residual := model.drift.feature_residual:
        moved = residual.moved(offset, normal.numpy())
        return replace(model, drift=model.drift.with_residuals(moved, undetected=model.drift.undetected))
    if (network := copy.deepcopy(network_of(model))) is None:
        return model
    network.mean.data += network.deviations(normal).detach()
    (term,) = model.drift.residuals
    assert isinstance(term, NetworkTerm)  # or its kind for a user's module
    return model.with_parts(drift=model.drift.with_residuals(type(term)(network, model.variables)))


class _Misfit:
    """About −ln L of the windows' first steps, for a shift of the values and the weights in standard deviations."""

    def __init__(self, model: StateSpaceModel, windows: list[Window], rng: np.random.Generator) -> None:
        self.sde = sde = HybridSDE(model).requires_grad_(False)
        self.sizes = [len(model.drift.free), sde.network.size if sde.network else 0]
        windows, means = windows[:: -(-len(windows) // _MOST_WINDOWS)], model.repeated(1)
        starts = np.vstack([last_states(model, window.history, means, rng).starts for window in windows])
        futures = [window.future[: _STEPS + 1] for window in windows]
        forcing = np.array([np.column_stack([run.filled_inputs(), run.t]) for run in futures])
        targets = np.array([with_unmeasured(run.values[1:], starts.shape[1]) for run in futures])
        variances = (forcing[:, 1:, -1:] - forcing[:, :1, -1:]) * (model.amplitude**2).sum(axis=1)
        sds = np.sqrt(np.maximum(variances + model.measurement_sd**2, (1e-4 * model.extent[1]) ** 2))
        self.starts, self.forcing, self.targets, self.sds = (
            torch.tensor(x)[None] for x in (starts, forcing, targets, sds)
        )
        scheme, step = model.as_fitted
        self.integrator = Integrator(step, scheme, model.held_inputs, smooth_inputs=model.smooth_inputs)

    def __call__(self, z: Tensor) -> Tensor:
        sde, (of_values, of_weights) = self.sde, z[None].split(self.sizes, dim=1)
        values = sde.values(of_values)
        field = sde.field(values, sde.network.weights(of_weights, values - sde.centre) if sde.network else None)
        paths = self.integrator.rollout(field, self.starts, self.forcing)[:, :, 1:]
        scores = ((self.targets - paths) / self.sds).nan_to_num(0, 0, 0)
        # A window counts each step's evidence about half its length times.
        return robust_squares(scores**2, torch).sum() / (paths.shape[2] + 1)
