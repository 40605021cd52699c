"""Move a model's means towards further data, at a known cost in KL divergence."""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hybridsde.analysis.risk import Window
from hybridsde.analysis.states import last_states
from hybridsde.data.run import with_unmeasured
from hybridsde.model.model import Model
from hybridsde.model.unknowns import Unknowns
from hybridsde.solvers.torch.rollout import Integrator

_STEPS = 10
_ITERATIONS = 20
_MOST_WINDOWS = 1000


def updated(prior: Model, windows: list[Window], rng: np.random.Generator) -> tuple[Model, float]:
    """The model with the same spreads whose means suit the starts of `windows`, and its KL divergence from `prior`.

    Moving the means by z standard deviations costs ‖z‖²/2, and that is also the penalty here.
    """
    equations, network, misfit = prior.equations, copy.deepcopy(prior.network), _Misfit(prior, windows, rng)
    z = torch.zeros(sum(misfit.sizes), dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.LBFGS([z], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        loss = misfit(z) + z @ z / 2
        z.grad = torch.autograd.grad(loss, z)[0].nan_to_num(0, 0, 0)
        return loss.detach()

    if len(z):
        optimiser.step(objective)
    of_values, of_weights = z.detach().nan_to_num().split(misfit.sizes)
    if network:
        network.mean.data += network.log_sd.data.exp() * of_weights.to(network.mean)
    values = equations.values + equations.root @ of_values.numpy()
    if np.any(values != np.clip(values, *equations.drift.limits)):  # clipped, it would be another distribution
        return prior, 0.0
    return replace(prior, equations=replace(equations, values=values), network=network), float(
        z.detach().square().nansum() / 2
    )


class _Misfit:
    """About −ln L of the windows' first steps, for a shift of the values and the weights in standard deviations."""

    def __init__(self, model: Model, windows: list[Window], rng: np.random.Generator) -> None:
        equations, self.sde = model.equations, model.sde
        self.sizes = [len(equations.values), len(model.network.mean) if model.network else 0]
        windows, means = windows[:: -(-len(windows) // _MOST_WINDOWS)], Unknowns(equations).at_estimate(1)
        starts = np.vstack([last_states(model, window.history, means, rng)[1] for window in windows])
        futures = [window.future[: _STEPS + 1] for window in windows]
        forcing = np.array([np.column_stack([run.filled_inputs(), run.t]) for run in futures])
        targets = np.array([with_unmeasured(run.values[1:], starts.shape[1]) for run in futures])
        variances = (forcing[:, 1:, -1:] - forcing[:, :1, -1:]) * (equations.noise.amplitude**2).sum(axis=1)
        sds = np.sqrt(np.maximum(variances + equations.noise.measurement_sd**2, (1e-4 * equations.extent[1]) ** 2))
        self.starts, self.forcing, self.targets, self.sds = (
            torch.tensor(x)[None] for x in (starts, forcing, targets, sds)
        )
        scheme, step = equations.as_fitted
        self.integrator = Integrator(step, scheme, equations.held_inputs)

    def __call__(self, z: Tensor) -> Tensor:
        sde, (of_values, of_weights) = self.sde, z[None].split(self.sizes, dim=1)
        field = sde.field(sde.values(of_values), sde.network.weights(of_weights.float()) if sde.network else None)
        paths = self.integrator.rollout(field, self.starts, self.forcing)[:, :, 1:]
        scores = ((self.targets - paths) / self.sds).nan_to_num(0, 0, 0)
        # A window counts each step's evidence about half its length times. The logarithm tames a wild one.
        return 10 * torch.log1p(scores**2 / 10).sum() / (paths.shape[2] + 1)
