"""From a `Start` and a likelihood fit to its first states, to the task of training a latent model."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from hybridsde.errors import ConfigError
from hybridsde.inference.problem import Estimate
from hybridsde.model.codec import LatentSDE
from hybridsde.model.decoder import Decoder
from hybridsde.model.drift import Drift, integration_step
from hybridsde.model.latent_network import LatentNetwork
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.module_parts import ModuleNoise
from hybridsde.model.network_term import network_of, with_network
from hybridsde.model.physics import KnownDrift, Physics
from hybridsde.symbolic.notation import to_text
from hybridsde.training.latent.assessment import LatentAssessor
from hybridsde.training.latent.start import Start
from hybridsde.training.snapshots import with_drift_of
from hybridsde.training.task import Task
from hybridsde.training.train import Recipe
from hybridsde.training.user_modules import with_network_module, with_noise_module
from hybridsde.training.windows import evenly

_STEPS, _MEMORIES = (12, 36), 6  # the range of steps in a window, and its usual span
_SLACK = 1.5  # so that a faster run does not double the substeps of all
# The start's G is too large, so training replaces it unless the held-out rows clearly say otherwise.
_RULES: Any = {"batch_size": 16, "grows": False, "patience": 3, "margin": -3.0, "tolerance": 0.0}
_SAMPLE, _RATE_STEPS = 1500, 4
_SHIFT, _PULL = 0.3, 2.0  # in spreads of a state, and in inverse memories


def latent_task(fitted: Estimate, start: Start, options: Any) -> Task:
    """Set up the training of a latent model. Without terms, the likelihood fit only sets the step, physics and G."""
    (codec, windows, _, memory), model, recipe = start, fitted.model, Recipe.of(options)
    horizon = options.latent.horizon or (options.horizon if options.is_for_horizon else None)
    points = windows.points(evenly(windows.trainable, _SAMPLE)).numpy().T
    step = integration_step(model.drift, model.drift_values, points, max(memory / 2, 1) * windows.dt, 1)
    stride = max(int(step / windows.dt + 0.01), 1)  # a window is scored once a solver step
    steps = recipe.training.window or int(np.clip(_MEMORIES * memory // stride, *_STEPS))
    length = max(min(horizon or steps * stride, int(windows.remaining[windows.trainable].max())) // stride, 1)
    model = model if recipe.has_terms else model.without_terms()
    if recipe.network_module is None:
        model = _with_perceptron(_with_own_source(model), start, recipe)
    else:
        model = with_network_module(recipe.network_module, model, fitted, is_raw=True)
    if recipe.noise_module is not None:
        model = with_noise_module(recipe.noise_module, model, fitted)
    model = replace(model, step=_SLACK * step, euler_step=None).with_parts(observation=Decoder(codec, model.variables))
    sde, assessor = LatentSDE(model), LatentAssessor(windows, model)
    assessor.stride, assessor.is_sampled = stride, recipe.rollout == "sampled"
    assessor.draws, assessor.frames = recipe.training.draws or assessor.draws, options.latent.frames or assessor.frames
    if assessor.draws < 2:
        raise ConfigError("model=latent scores the spread of its draws. Set training.draws to at least 2.")
    assessor.refit_noise(sde, sde)
    if options.noise == "none":  # the first fit's G has set the network's covariance, and goes only now
        model = model.with_constant_noise(sde.noise.zero_().numpy())
    snapshot: Any = partial(_snapshot, model, points)
    solver = replace(assessor.integrator, solver=recipe.solver)
    return Task(sde, assessor, solver, length, snapshot=snapshot, finish=snapshot, slow=sde.codec.weights(), **_RULES)


@torch.no_grad()
def _with_own_source(model: StateSpaceModel) -> StateSpaceModel:
    """Take an earlier latent fit that is the physics into the model, which can then be compiled and saved whole.

    Its formulas become equations, and its network, times γ, the prior's mean. A user's module cannot be taken in.
    """
    drift, source = model.drift, getattr(model.drift.known.module, "source", None)
    if not isinstance(source, LatentSDE) or source.external or not isinstance(source.network, LatentNetwork | None):
        return model
    rows, gamma = source.form.written(source.values().numpy()), drift.known.module.gamma
    physics = Physics(dict(zip(model.variables.states, map(to_text, rows), strict=True)), gamma=gamma.tolist())
    if network := copy.deepcopy(source.network):
        network.mean[network.last] *= gamma.float()
        network.prior_mean.copy_(network.mean)
    own = Drift(KnownDrift(physics, model.variables), drift.terms, drift.constants)
    return with_network(model.with_parts(drift=own), network)


@torch.no_grad()
def _with_perceptron(model: StateSpaceModel, start: Start, recipe: Recipe) -> StateSpaceModel:
    """Give `model` the built-in residual, and fit its last layer to the first states. A source's is left as it is."""
    if (network := network_of(model)) is not None or not recipe.network.width:
        return with_network(model, network and network.requires_grad_(recipe.network.width > 0))
    tables = [torch.tensor(np.column_stack([run.values, run.inputs, run.t])) for run in start.encoded]
    points = torch.cat([(table[1:] + table[:-1]) / 2 for table in tables])
    changes, d = torch.cat([table.diff(dim=0) for table in tables]), start.codec.size
    rates = changes[:, :d] / changes[:, -1:] - torch.tensor(model.drift_at(points.numpy().T).T)
    inputs = points[:, : None if recipe.network.time else -1]
    network = LatentNetwork([inputs.shape[1], *[recipe.network.width] * recipe.network.depth, d], True, recipe.seed)
    network.scale_to(inputs, rates.unfold(0, _RATE_STEPS, 1).mean(-1).square().mean(0).sqrt())
    # The data says nothing of states beside its own. There the drift starts with a pull to the nearest of them.
    points, rates, pull = evenly(points, _SAMPLE), evenly(rates, _SAMPLE), _PULL / (start.memory * start.windows.dt)
    shifted = points[torch.arange(_SAMPLE) % len(points)]
    shifted[:, :d] += _SHIFT * torch.randn(_SAMPLE, d, generator=torch.Generator().manual_seed(recipe.seed))
    apart, own = (each[:, : inputs.shape[1]] / network.spread for each in (shifted, points))
    nearest = torch.cdist(apart, own).argmin(1)
    wanted = torch.cat([rates, rates[nearest] + pull * (points[nearest] - shifted)[:, :d]])
    precisions = changes[:, -1].sum() / len(wanted) / torch.tensor(np.linalg.norm(model.amplitude, axis=1)) ** 2
    network.mean[network.last] += network.regression(torch.cat([points, shifted]), precisions[None], wanted)[0]
    return with_network(model, network)


@torch.no_grad()
def _snapshot(start: StateSpaceModel, points: Any, sde: LatentSDE) -> StateSpaceModel:
    """Build the model that `sde` now stands for. The noise keeps the relative errors of the likelihood fit."""
    model, gain = with_drift_of(start, sde), sde.log_gain.exp().cpu().numpy()
    noise: Any = model.noise
    if sde.noise_module is not None:
        noise = ModuleNoise(copy.deepcopy(sde.noise_module).cpu(), model.variables, noise.typical)
        noise.module.constrain()
    else:
        gain = gain if sde.law else noise.values_for(gain[:, None] * np.ones_like(model.amplitude))
        covariance = np.outer(gain, gain) * model.covariance_of(noise)
        model = model.with_values(noise, gain * model.values_of(noise), covariance)
    decoder = Decoder(copy.deepcopy(sde.codec).cpu(), model.variables)
    return model.with_parts(noise=noise.scaled_to(points, model.values_of(noise)), observation=decoder)
