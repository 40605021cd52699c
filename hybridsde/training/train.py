"""From a likelihood fit and its data to the task of training it, with the defaults that the data suggests."""

import copy
from collections.abc import Callable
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
from hybridsde.inference.likelihoods.transition import TransitionLikelihood
from hybridsde.inference.problem import Estimate
from hybridsde.model.feature_network import FeatureNetwork
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.sde import HybridSDE
from hybridsde.solvers.schemes import Solver
from hybridsde.solvers.torch.rollout import Integrator
from hybridsde.training.assessment import Assessor
from hybridsde.training.options import NetworkOptions, TrainingOptions
from hybridsde.training.snapshots import with_drift_of
from hybridsde.training.task import Task
from hybridsde.training.windows import Windows

_LONGEST_WINDOW = 10  # solver steps
_SPREAD_IN_WINDOW = 0.15
_EULER_SUBSTEPS = 4
# The built-in residual starts near its optimum: the steps of all windows together, and the epochs to wait for a gain.
_RESIDUAL_BATCH, _RESIDUAL_PATIENCE = 64, 3
_LAW_STEPS = 100_000


Refit = Callable[[StateSpaceModel], StateSpaceModel]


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

    @property
    def is_likelihood(self) -> bool:
        """Whether training aims at the likelihood, and not at sampled paths or windows that the user has chosen."""
        return self.rollout == "marginal" and self.training.window is None

    def is_complete(self, model: StateSpaceModel) -> bool:
        """Tell whether the evidence has switched the residual off, so that the likelihood fit is the result."""
        return bool(self.network.width) and not model.drift.residuals and self.is_likelihood


class Trained(NamedTuple):
    """The best model, facts about its training as plain data, and the rows that were held out."""

    model: StateSpaceModel
    facts: dict[str, Any]
    held_out: list[tuple[Run, slice]]


def task_of(fitted: Estimate, runs: list[Run], recipe: Recipe, keeps_terms: bool, refit: Refit | None = None) -> Task:
    """Set up the training that follows a likelihood fit.

    Any built-in residual is in that fit already. Without `keeps_terms`, any sparse terms are dropped.
    `refit` solves for a trained residual's last layer in closed form.
    """
    model = fitted.model if keeps_terms or not fitted.model.drift.terms else fitted.model.without_terms()
    states, transitions = None, None
    if fitted.likelihood == "filter":
        states = plausible_states(fitted.model, runs, np.random.default_rng(recipe.seed))
    else:
        transitions = TransitionLikelihood(fitted.model, runs, fitted.likelihood, **fitted.likelihood_settings)
    if recipe.rollout == "sampled" and model.euler_step is None and recipe.solver.name == "builtin":
        model = replace(model, euler_step=model.step / _EULER_SUBSTEPS)
    task = build_task(model, runs, recipe, keeps_terms, transitions, states)
    if recipe.network.width:
        figures = model.drift.undetected.figures() if model.drift.undetected else {}
        patience = _RESIDUAL_PATIENCE if recipe.is_likelihood and recipe.network.depth == 1 else None
        task = replace(task, patience=patience, figures=figures | {"log_evidence": -fitted.score.total / 2})
    if not isinstance(task.sde.network, FeatureNetwork):
        return task
    task.sde.network.precision = torch.float32
    if refit is None or not recipe.is_likelihood:
        return task
    # The start has seen the held-out rows, so it cannot be compared there. It returns if its evidence is higher.
    finish = partial(_refitted, fitted.model, task.snapshot, refit)
    return replace(task, margin=-np.inf, tolerance=0.0, batch_size=_RESIDUAL_BATCH // task.length, finish=finish)


def _refitted(
    start: StateSpaceModel,
    snapshot: Callable[[HybridSDE], StateSpaceModel],
    refit: Refit,
    best: HybridSDE,
    trained: bool,
) -> StateSpaceModel:
    """Keep the features and the prior that training has learned, and give them their exact posterior on all rows."""
    return refit(snapshot(best)) if trained else start


def build_task(
    model: StateSpaceModel,
    runs: list[Run],
    recipe: Recipe,
    fitted: bool,
    transitions: TransitionLikelihood | None,
    states: list[Array] | None = None,
) -> Task:
    """Set up the training of `model` and a residual.

    `fitted` says that `model` is the likelihood fit of the whole drift. Without `transitions`, as in `Assessor`,
    estimated `states` replace the measured ones.
    """
    is_held_out = held_out_mask(sum(map(len, runs)), recipe.training.held_out)
    windows = Windows(runs, states or [run.values for run in runs], is_held_out)
    scheme, step = model.as_fitted
    integrator = Integrator(step, scheme, model.held_inputs, smooth_inputs=model.smooth_inputs)
    assessor = Assessor(windows, integrator, model, transitions)
    assessor.draws = recipe.training.draws or assessor.draws
    length = recipe.training.window or _window_length(model, assessor)
    length = min(length, int(windows.remaining[windows.trainable].max()))
    sde = HybridSDE(model)
    with torch.no_grad():
        sde.noise.copy_(assessor.amplitude(sde))
    if recipe.rollout == "sampled":
        assessor.sample_paths(sde)
    snapshot, finish = partial(_snapshot, model, assessor), partial(_finish, model, assessor)
    margin = np.inf if fitted and recipe.is_complete(model) else 0.0
    return Task(sde, assessor, replace(integrator, solver=recipe.solver), length, margin, snapshot, finish)


def _window_length(model: StateSpaceModel, assessor: Assessor) -> int:
    """Choose the steps in a window. A noise-free rollout follows the mean path only while the noise is small."""
    if model.drift.feature_residual and not assessor.smoothed:
        return 1  # single steps are the likelihood itself, and longer windows blur a local force
    variance_per_step = (model.amplitude**2).sum(axis=1) * assessor.windows.dt
    by_noise = np.min(
        (_SPREAD_IN_WINDOW * assessor.windows.spread.numpy()) ** 2 / np.maximum(variance_per_step, 1e-300)
    )
    by_speed = _LONGEST_WINDOW * min(model.step / assessor.windows.dt, 1)
    # A smoothed start has already absorbed what happens next, so only later rows show what the drift lacks.
    return int(max(min(np.inf if assessor.smoothed else by_noise, round(by_speed)), 2))


@torch.no_grad()
def _snapshot(model: StateSpaceModel, assessor: Assessor, sde: HybridSDE) -> StateSpaceModel:
    """Build the `StateSpaceModel` that `sde` now stands for."""
    model = with_drift_of(model, sde)
    if sde.law and not assessor.smoothed:
        points, increments = assessor.noise_increments(model, _LAW_STEPS)
        model = with_fitted_law(model, sde.law, [model.values_of(sde.law)], points, increments, sde.law.floor)
    elif not assessor.smoothed:
        model = model.with_constant_noise(sde.noise.cpu().numpy(), assessor.structure, len(assessor.windows.trainable))
    return model


def _finish(model: StateSpaceModel, assessor: Assessor, best: HybridSDE, trained: bool) -> StateSpaceModel:
    """Take the snapshot, with its noise from more of the data. If training has kept its start, `model` stands."""
    if not trained and (best.network is None or model.drift.residuals):
        return model
    best = copy.deepcopy(best)
    best.noise.copy_(assessor.amplitude(best, most=100_000))
    return _snapshot(model, assessor, best)
