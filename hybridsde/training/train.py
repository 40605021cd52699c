"""From a likelihood fit and its data to the task of training it, with the defaults that the data suggests."""

import copy
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from hybridsde.analysis.states import plausible_states
from hybridsde.arrays import Array
from hybridsde.data.held_out import held_out_mask
from hybridsde.data.run import Run
from hybridsde.inference.law_fit import with_fitted_law
from hybridsde.inference.problem import Estimate
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.network import Network
from hybridsde.model.sde import HybridSDE
from hybridsde.solvers.schemes import Solver
from hybridsde.solvers.torch.rollout import Integrator
from hybridsde.training.assessment import Assessor
from hybridsde.training.calibration import calibrated
from hybridsde.training.options import NetworkOptions, TrainingOptions
from hybridsde.training.snapshots import with_drift_of
from hybridsde.training.task import Task
from hybridsde.training.windows import Windows, evenly

_LONGEST_WINDOW = 10  # solver steps
_SPREAD_IN_WINDOW = 0.15
_EULER_SUBSTEPS = 4
_FAINT = 1.25
_LAW_STEPS = 100_000
_MARGIN = 3.0  # nats on held-out time by which training must beat a likelihood fit of the whole drift


@dataclass(frozen=True)
class Recipe:
    """The options of `hs.fit` that concern training."""

    objective: str
    rollout: str
    solver: Solver
    network: NetworkOptions
    training: TrainingOptions
    seed: int

    @classmethod
    def of(cls, options: Any) -> Self:
        """Take them from all the options."""
        return cls(**{field.name: getattr(options, field.name) for field in fields(cls)})

    def scaled_network(self, points: torch.Tensor, output_scale: torch.Tensor, fades: bool) -> Network:
        """The residual, with its inputs scaled to the data's `points` (rows, variables)."""
        inputs = points[:, : None if self.network.time else -1]
        hidden = [self.network.width] * self.network.depth
        network = Network([inputs.shape[1], *hidden, len(output_scale)], fades, self.seed)
        network.scale_to(inputs, output_scale)
        return network


class Trained(NamedTuple):
    """The best model, facts about its training as plain data, and the rows that were held out."""

    model: StateSpaceModel
    facts: dict[str, Any]
    held_out: list[tuple[Run, slice]]


def task_of(fitted: Estimate, runs: list[Run], recipe: Recipe, keeps_terms: bool) -> Task:
    """The training that follows a likelihood fit.

    Without `keeps_terms`, that fit only sets the step, the physics and the states to start from.
    """
    model = fitted.model if keeps_terms else fitted.model.without_terms()
    states = None
    if fitted.likelihood == "filter":
        states = plausible_states(fitted.model, runs, np.random.default_rng(recipe.seed))
    if recipe.rollout == "sampled" and model.euler_step is None and recipe.solver.name == "builtin":
        model = replace(model, euler_step=model.step / _EULER_SUBSTEPS)
    return build_task(model, runs, recipe, keeps_terms, states)


def build_task(
    model: StateSpaceModel, runs: list[Run], recipe: Recipe, fitted: bool, states: list[Array] | None = None
) -> Task:
    """The training of `model` and a residual.

    `fitted` says that `model` is the likelihood fit of the whole drift. `states` replace the measured ones.
    """
    is_held_out = held_out_mask(sum(map(len, runs)), recipe.training.held_out)
    windows = Windows(runs, states or [run.values for run in runs], is_held_out)
    scheme, step = model.as_fitted
    integrator = Integrator(step, scheme, model.held_inputs, smooth_inputs=model.smooth_inputs)
    assessor = Assessor(windows, integrator, model, states is not None)
    assessor.draws = recipe.training.draws or assessor.draws
    length = recipe.training.window or _window_length(model, assessor)
    length = min(length, int(windows.remaining[windows.trainable].max()))
    sde = HybridSDE(model)
    with torch.no_grad():
        sde.noise.copy_(assessor.amplitude(sde))
        if recipe.network.width:
            sde.network = _scaled_network(sde, windows, recipe, fitted)
    if recipe.rollout == "sampled":
        assessor.sample_paths(sde)
    snapshot, finish = partial(_snapshot, model, assessor), partial(_finish, model, assessor, recipe.seed)
    return Task(sde, assessor, replace(integrator, solver=recipe.solver), length, _MARGIN * fitted, snapshot, finish)


def _window_length(model: StateSpaceModel, assessor: Assessor) -> int:
    """The steps in a window. A noise-free rollout follows the mean path only while the noise is small."""
    variance_per_step = (model.amplitude**2).sum(axis=1) * assessor.windows.dt
    by_noise = np.min(
        (_SPREAD_IN_WINDOW * assessor.windows.spread.numpy()) ** 2 / np.maximum(variance_per_step, 1e-300)
    )
    by_speed = _LONGEST_WINDOW * min(model.step / assessor.windows.dt, 1)
    # A smoothed start has already absorbed what happens next, so only later rows show what the drift lacks.
    return int(max(min(np.inf if assessor.smoothed else by_noise, round(by_speed)), 2))


def _scaled_network(sde: HybridSDE, windows: Windows, recipe: Recipe, fitted: bool) -> Network:
    """Inputs scaled to the data, and outputs to the drift that the other parts may have left."""
    points, (left, noise) = windows.points(evenly(windows.trainable, 10_000)), _unexplained(sde, windows)
    # A faint residual cannot be learned where data is thin, and is better left to the equations there.
    fades = fitted and bool((left <= _FAINT * noise).all())
    return recipe.scaled_network(points, left, fades)


def _unexplained(sde: HybridSDE, windows: Windows) -> tuple[torch.Tensor, torch.Tensor]:
    """For each state, the RMS of the rates that `sde` leaves, averaged over a few steps; and the noise's part in it."""
    rows = windows.trainable[:10_000]
    steps = windows.points(rows + 1) - windows.points(rows)
    rates = steps[:, : len(sde.noise)] / steps[:, -1:] - sde.drift(windows.points(rows))
    means = rates.unfold(0, min(_LONGEST_WINDOW, len(rows)), 1).nanmean(-1)
    noise = sde.noise.norm(dim=1) / np.sqrt(_LONGEST_WINDOW * windows.dt)
    return torch.fmax((means**2).nanmean(0).sqrt(), noise) * torch.tensor(sde.variables.learned), noise


@torch.no_grad()
def _snapshot(model: StateSpaceModel, assessor: Assessor, sde: HybridSDE) -> StateSpaceModel:
    """The `StateSpaceModel` that `sde` now stands for."""
    model = with_drift_of(model, sde)
    if sde.law and not assessor.smoothed:
        steps = assessor.noise_increments(sde, evenly(assessor.windows.trainable, _LAW_STEPS))
        points, increments = (rows[steps[1].isfinite().all(1)].cpu().numpy().T for rows in steps)
        model = with_fitted_law(model, sde.law, [model.values_of(sde.law)], points, increments, sde.law.floor)
    elif not assessor.smoothed:
        model = model.with_constant_noise(sde.noise.cpu().numpy(), assessor.structure, len(assessor.windows.trainable))
    return model


def _finish(model: StateSpaceModel, assessor: Assessor, seed: int, best: HybridSDE, trained: bool) -> StateSpaceModel:
    """The snapshot, with its noise from more of the data and its weights' spread calibrated."""
    best = copy.deepcopy(best)
    best.noise.copy_(assessor.amplitude(best, most=100_000))
    model = _snapshot(model, assessor, best)
    return calibrated(model, assessor.windows.stretches, seed) if model.drift.residuals and trained else model
