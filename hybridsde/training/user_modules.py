"""The training of a user's own torch modules, as the residual and as the diffusion."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybridsde.data.held_out import held_out_mask
from hybridsde.data.run import Run
from hybridsde.errors import ConfigError
from hybridsde.inference.problem import Estimate
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.module_parts import ModuleNoise
from hybridsde.model.scaled_module import ModuleDiffusion, ModuleResidual
from hybridsde.model.sde import HybridSDE
from hybridsde.training.filter_assessment import FilterAssessor, NoiseGains
from hybridsde.training.task import Task
from hybridsde.training.train import Recipe
from hybridsde.training.windows import Windows, evenly

_POINTS = 10_000
_AVERAGED_STEPS = 10
_MARGIN = 3.0  # nats on held-out time by which a residual must beat a likelihood fit of the whole drift
_MATCHING_STEPS, _MATCHING_RATE = 200, 0.2  # a parameter can then move by a factor of e²⁰
_ROUGH_WINDOW, _EXACT_WINDOW = 4, 2


def with_modules(
    task: Task, fitted: Estimate, runs: list[Run], recipe: Recipe, keeps_terms: bool, network: Any, noise: Any
) -> Task:
    """`task` with the user's `network` and `noise` modules; either may be None.

    A residual on exact data is trained on rollouts. Everything else is trained through the filter.
    """
    windows, margin = task.assessor.windows, _MARGIN * (keeps_terms and noise is None)
    points = windows.points(evenly(windows.trainable, _POINTS))
    if network is not None:
        residual = ModuleResidual(network, fitted.model.variables)
        residual.scale_to(points, _missing_drift(task.sde, windows))
        task.sde.network = residual
    if noise is None and fitted.likelihood != "filter":
        return replace(task, margin=margin, finish=None)
    _require_filter_serves(fitted.model, recipe)
    with torch.no_grad():
        model = task.snapshot(task.sde)
    if noise is not None:
        model = _with_noise_module(model, noise, points)
    sde = HybridSDE(model)
    sde.gains = NoiseGains(model)
    windows = _filter_windows(model, runs, windows, recipe.training.held_out)
    assessor = FilterAssessor(model, fitted.model, runs, windows)
    assessor.draws = task.assessor.draws
    length = recipe.training.window or (_EXACT_WINDOW if assessor.is_complete else _ROUGH_WINDOW)
    length = min(length, int(windows.remaining[windows.trainable].max()))
    return Task(sde, assessor, assessor.integrator, length, margin, assessor.snapshot)


def _require_filter_serves(model: StateSpaceModel, recipe: Recipe) -> None:
    if recipe.rollout != "marginal" or recipe.solver.name != "builtin":
        raise ConfigError(
            "A noise module, or a network module on rough data, is trained through the filter, which has its own "
            "solver and integrates the noise out. Leave rollout and solver out."
        )
    if not model.observation.is_normal:
        raise ConfigError("A torch module is trained under normal errors only. Give it as trainable physics instead.")


@torch.no_grad()
def _missing_drift(sde: HybridSDE, windows: Windows) -> Tensor:
    """For each state that may have a residual, the RMS of the rates that `sde` leaves, averaged over a few steps."""
    rows = windows.trainable[:_POINTS]
    steps = windows.points(rows + 1) - windows.points(rows)
    rates = steps[:, : len(sde.noise)] / steps[:, -1:] - sde.drift(windows.points(rows))
    means = rates.unfold(0, min(_AVERAGED_STEPS, len(rows)), 1).nanmean(-1)
    least = sde.noise.norm(dim=1) / np.sqrt(_AVERAGED_STEPS * windows.dt)
    return torch.fmax(means.square().nanmean(0).sqrt(), least) * torch.tensor(sde.variables.learned)


def _with_noise_module(model: StateSpaceModel, given: Any, points: Tensor) -> StateSpaceModel:
    """`model` with the module as its noise, scaled to the size of the noise that it had."""
    sizes, module = np.linalg.norm(model.amplitude, axis=1), ModuleDiffusion(given, model.variables)
    module.scale_to(points, torch.tensor(sizes))
    if module.is_formula and len(module.mean):
        _match(module, points, torch.tensor(np.linalg.norm(model.diffusion_at(points.numpy().T), axis=2)))
    noise = ModuleNoise(module, model.variables, sizes).scaled_to(points.numpy().T, np.empty(0))
    return model.with_parts(noise=noise)


@torch.enable_grad()
def _match(module: ModuleDiffusion, points: Tensor, sizes: Tensor) -> None:
    """Move a formula's parameters until it gives about these `sizes` (n, d) at `points`, however far off it starts."""
    noisy, optimiser = module.floor > 0, torch.optim.Adam([module.mean], _MATCHING_RATE, (0.5, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, _MATCHING_STEPS)
    for _ in range(_MATCHING_STEPS):
        ratios = module(points).hypot(module.floor)[:, noisy] / sizes.hypot(module.floor)[:, noisy]
        loss = ratios.log().abs().nanmean()
        module.mean.grad = torch.autograd.grad(loss, module.mean, materialize_grads=True)[0].nan_to_num(0, 0, 0)
        optimiser.step()
        schedule.step()
    module.mean.grad = None
    module.constrain()


def _filter_windows(model: StateSpaceModel, runs: list[Run], earlier: Windows, held_out: float) -> Windows:
    """Windows from the same states, whose targets are the columns as the filter reads them."""
    states = np.split(earlier.states.numpy(), np.cumsum([len(run) for run in runs[:-1]], dtype=int))
    windows = Windows(runs, states, held_out_mask(len(earlier.states), held_out), len(model.measured))
    windows.targets = torch.tensor(model.observation.scaled(windows.targets.numpy()))
    return windows
