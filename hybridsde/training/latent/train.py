"""From a `Start` and a likelihood fit in its coordinates to the task of training a latent model."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from hybridsde.data.run import Run
from hybridsde.errors import ConfigError
from hybridsde.model.codec import LatentSDE
from hybridsde.model.decoder import Decoder
from hybridsde.model.drift import integration_step
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.network import Network
from hybridsde.model.network_term import with_network
from hybridsde.model.noise import ConstantNoise
from hybridsde.model.sde import HybridSDE
from hybridsde.training.latent.assessment import LatentAssessor
from hybridsde.training.latent.start import Start
from hybridsde.training.task import Task
from hybridsde.training.train import Recipe

_STEPS = (12, 36)  # the fewest and the most in a window, unless latent.horizon is given
_SLACK = 1.5  # so that a faster run does not double the substeps of all
_RATE_STEPS = 4


def latent_task(fitted: StateSpaceModel, start: Start, recipe: Recipe, keeps_terms: bool, horizon: int | None) -> Task:
    """Set up the training of a latent model.

    Without `keeps_terms`, the likelihood fit only sets the step, the physics and the first G.
    """
    runs, dt = start.encoded_runs(), start.windows.dt
    points = torch.tensor(np.vstack([np.column_stack([run.values, run.inputs, run.t]) for run in runs]))
    step = integration_step(fitted.drift, fitted.drift_values, points.numpy().T, max(start.memory / 2, 1) * dt, 1)
    stride = max(int(step / dt + 0.01), 1)  # a window is scored once a solver step
    model = replace(fitted if keeps_terms else fitted.without_terms(), step=_SLACK * step, euler_step=None)
    longest = int(start.windows.remaining[start.windows.trainable].max())
    steps = recipe.training.window or int(np.clip(start.period // stride, *_STEPS))
    length = max(min(horizon or steps * stride, longest) // stride, 1)
    model = model.with_parts(observation=Decoder(start.codec, model.variables))
    sde = LatentSDE(model)
    sde.codec.log_sd.requires_grad_(recipe.rollout == "sampled")
    if recipe.network.width:
        sde.network = _perceptron(recipe, points, _unexplained(sde, runs, points))
    assessor = LatentAssessor(start, model, recipe.rollout, stride)
    assessor.draws = recipe.training.draws or assessor.draws
    if assessor.draws < 2:
        raise ConfigError("model=latent scores the spread of its draws. Set training.draws to at least 2.")
    snapshot = cast(Callable[[HybridSDE], StateSpaceModel], partial(_snapshot, model))
    return Task(sde, assessor, replace(assessor.integrator, solver=recipe.solver), length, 0.0, snapshot, snapshot)


def _perceptron(recipe: Recipe, points: Tensor, output_scale: Tensor) -> Network:
    """Make the residual, with its inputs scaled to the data's `points` (rows, variables)."""
    inputs, hidden = points[:, : None if recipe.network.time else -1], [recipe.network.width] * recipe.network.depth
    network = Network([inputs.shape[1], *hidden, len(output_scale)], True, recipe.seed)
    network.scale_to(inputs, output_scale)
    return network


@torch.no_grad()
def _unexplained(sde: LatentSDE, runs: list[Run], points: Tensor) -> Tensor:
    """Measure for each state the RMS of the rates that `sde` leaves, averaged over a few steps."""
    rates = torch.tensor(np.vstack([np.gradient(run.values, run.t, axis=0) for run in runs]))
    return (rates - sde.drift(points)).unfold(0, _RATE_STEPS, 1).mean(-1).square().nanmean(0).sqrt()


@torch.no_grad()
def _snapshot(model: StateSpaceModel, sde: LatentSDE) -> StateSpaceModel:
    """Build the model that `sde` now stands for. G keeps the relative error of the likelihood fit."""
    noise, gain = model.noise, sde.log_gain.exp().cpu().numpy()
    assert isinstance(noise, ConstantNoise)
    factors = noise.values_for(gain * np.ones_like(model.amplitude))
    model = model.with_values(noise, factors * model.values_of(noise), factors**2 * model.covariance_of(noise))
    model = model.with_values(model.drift, sde.values().cpu().numpy())
    model = model.with_parts(observation=Decoder(copy.deepcopy(sde.codec).cpu(), model.variables))
    return with_network(model, copy.deepcopy(sde.network).cpu().requires_grad_(True) if sde.network else None)
