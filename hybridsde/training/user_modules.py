"""The training of a user's own torch modules, as the residual and as the diffusion."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybridsde.data.held_out import held_out_mask
from hybridsde.data.run import Run
from hybridsde.errors import ConfigError
from hybridsde.inference.likelihoods.likelihood import Method
from hybridsde.inference.problem import Estimate
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.module_parts import ModuleNoise
from hybridsde.model.network_term import network_of
from hybridsde.model.scaled_module import ModuleDiffusion, ModuleResidual
from hybridsde.model.sde import HybridSDE
from hybridsde.training.filter_assessment import FilterAssessor, NoiseGains
from hybridsde.training.laplace import posterior_directions
from hybridsde.training.network_start import Sample, start_by_evidence
from hybridsde.training.task import Task
from hybridsde.training.train import Recipe
from hybridsde.training.windows import Windows, evenly

_POINTS = 10_000
_AVERAGED_STEPS = 10
_MARGIN = 3.0  # nats on held-out time by which a residual must beat a likelihood fit of the whole drift
_MATCHING_STEPS, _MATCHING_RATE = 200, 0.2  # a parameter can then move by a factor of e²⁰
_STARTED_PATIENCE = 3
_ROUGH_WINDOW, _EXACT_WINDOW = 4, 2


def with_modules(
    task: Task, fitted: Estimate, runs: list[Run], recipe: Recipe, keeps_terms: bool, network: Any, noise: Any
) -> Task:
    """Add the user's `network` and `noise` modules to `task`; either may be None.

    A residual on exact data is trained on rollouts. Everything else is trained through the filter.
    """
    windows = task.assessor.windows
    points, is_started = windows.points(evenly(windows.trainable, _POINTS)), False
    if network is not None:
        task.sde.network = residual = ModuleResidual(network, fitted.model.variables)
        residual.scale_to(points, _missing_drift(task.sde, windows))
        likelihood = Method(fitted.likelihood, fitted.likelihood_settings).on(fitted.model, runs)
        steps, base = likelihood.steps(fitted.model), fitted.model if keeps_terms else fitted.model.without_terms()
        is_held_out = held_out_mask(sum(map(len, runs)), recipe.training.held_out)
        is_started = start_by_evidence(residual, base, steps, likelihood.steps, is_held_out, keeps_terms)
    if noise is not None or fitted.likelihood == "filter":
        task = _through_filter(task, fitted, runs, recipe, noise, points)
    else:
        with torch.no_grad():
            task.sde.noise.copy_(task.assessor.amplitude(task.sde))
        # Near the optimum, single steps are the likelihood itself, and longer windows only blur it.
        task = replace(task, length=1 if is_started and recipe.is_likelihood else task.length, finish=None)
    if network is not None and not is_started:
        task = replace(task, finish=partial(_with_error_bars, task.snapshot, Sample.of(steps, base, ~is_held_out)))
    if noise is not None:
        return task
    if is_started:  # training goes on only while held-out rows say that it helps
        return replace(task, margin=0.0, tolerance=0.0, patience=_STARTED_PATIENCE)
    return replace(task, margin=_MARGIN * keeps_terms)


@torch.inference_mode(False)
def _with_error_bars(
    snapshot: Callable[[HybridSDE], StateSpaceModel], sample: Sample, best: HybridSDE, trained: bool
) -> StateSpaceModel:
    """Take the snapshot of `best`, and put its network's weights under Laplace's approximation."""
    model = snapshot(best)
    if trained:
        residual = network_of(model)
        residual.directions = posterior_directions(residual, sample.points, sample.weights)
    return model


def _through_filter(task: Task, fitted: Estimate, runs: list[Run], recipe: Recipe, noise: Any, points: Tensor) -> Task:
    """Change `task` to score by the filter's likelihood, and to train G and the measurement error too."""
    _require_filter_serves(fitted.model, recipe)
    with torch.no_grad():
        model = task.snapshot(task.sde)
    if noise is not None:
        model = _with_noise_module(model, noise, points)
    sde = HybridSDE(model)
    if not isinstance(sde.network, ModuleResidual):  # the likelihood has fitted this drift already, to all the rows
        sde.requires_grad_(False)
        sde.noise_module.requires_grad_(True)  # type: ignore[union-attr]
    sde.gains = NoiseGains(model)
    windows = _filter_windows(model, runs, task.assessor.windows, recipe.training.held_out)
    assessor = FilterAssessor(model, fitted.model, runs, windows)
    assessor.draws = task.assessor.draws
    length = recipe.training.window or (_EXACT_WINDOW if assessor.is_complete else _ROUGH_WINDOW)
    length = min(length, int(windows.remaining[windows.trainable].max()))
    return Task(sde, assessor, assessor.integrator, length, 0.0, assessor.snapshot)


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
    """Measure the RMS of the rates that `sde` leaves, averaged over a few steps.

    It is zero for a state that may have no residual.
    """
    rows = windows.trainable[:_POINTS]
    steps = windows.points(rows + 1) - windows.points(rows)
    rates = steps[:, : len(sde.noise)] / steps[:, -1:] - sde.drift(windows.points(rows))
    means = rates.unfold(0, min(_AVERAGED_STEPS, len(rows)), 1).nanmean(-1)
    least = sde.noise.norm(dim=1) / np.sqrt(_AVERAGED_STEPS * windows.dt)
    return torch.fmax(means.square().nanmean(0).sqrt(), least) * torch.tensor(sde.variables.learned)


def _with_noise_module(model: StateSpaceModel, given: Any, points: Tensor) -> StateSpaceModel:
    """Give `model` the module as its noise, scaled to the size of the noise that it had."""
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
    """Make windows from the same states, whose targets are the columns as the filter reads them."""
    states = np.split(earlier.states.numpy(), np.cumsum([len(run) for run in runs[:-1]], dtype=int))
    windows = Windows(runs, states, held_out_mask(len(earlier.states), held_out), len(model.measured))
    windows.targets = torch.tensor(model.observation.scaled(windows.targets.numpy()))
    return windows
