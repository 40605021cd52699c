"""From a likelihood fit and its data to the task of training it, with the defaults that the data suggests."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from hybridsde.analysis.bands import forecast_error
from hybridsde.analysis.states import plausible_states
from hybridsde.arrays import Array
from hybridsde.data.held_out import held_out_mask
from hybridsde.data.run import Run
from hybridsde.inference.likelihoods.transition import TransitionLikelihood
from hybridsde.inference.particle_fit import maximised
from hybridsde.inference.problem import Estimate
from hybridsde.model.feature_network import FeatureNetwork
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.sde import HybridSDE
from hybridsde.solvers.capabilities import first_serving, needs_of
from hybridsde.solvers.schemes import Solver
from hybridsde.training.assessment import Assessor
from hybridsde.training.filter_assessment import FilterAssessor
from hybridsde.training.horizon import HorizonAssessor, with_sine_network
from hybridsde.training.options import NetworkOptions, TrainingOptions
from hybridsde.training.particle_assessment import ParticleAssessor
from hybridsde.training.task import Task
from hybridsde.training.user_modules import imitating, with_network_module, with_noise_module
from hybridsde.training.windows import Windows

_EULER_SUBSTEPS = 4
_PAPERS_WINDOW, _PARTICLES = 10, 16  # the steps up to which single paths serve, and the paths beyond
# A residual that starts at its posterior: the steps of all windows together, and the epochs to wait for a gain.
_RESIDUAL_BATCH, _RESIDUAL_PATIENCE = 64, 3
_HORIZON_BATCH, _HORIZON_WINDOWS = 6400, (4, 128)  # the steps of all windows, and the fewest and most windows
_HORIZON_RATE = 0.02
_HORIZON_GAIN = 0.03  # of the forecasts' RMS error, which a network must save, as a term must
_HELD_OUT_HORIZONS = 2  # in a held-out stretch

# The torch form of each likelihood that does not take a row for the state, made from the model to train, the
# likelihood fit, the runs, and marks for the held-out rows.
ASSESSORS: dict[str, Callable[..., Assessor]] = {"filter": FilterAssessor, "particle": ParticleAssessor}

Refit = Callable[[StateSpaceModel], StateSpaceModel]


@dataclass(frozen=True)
class Recipe:
    """The options of `hs.fit` that concern training.

    Attributes:
        horizon: the rows ahead for which the drift is fitted; None if it is fitted by the likelihood.
        has_own_loss: whether a subclass of the LightningModule computes the loss.
    """

    objective: str
    rollout: str
    solver: Solver
    network: NetworkOptions
    training: TrainingOptions
    seed: int
    has_terms: bool = True
    penalty: Callable[[HybridSDE], Any] | None = None
    network_module: Any = None
    noise_module: Any = None
    horizon: int | None = None
    has_own_loss: bool = False

    @classmethod
    def of(cls, options: Any, horizon: int | None = None, has_own_loss: bool = False) -> Self:
        """Take them from all the options."""
        given = {field.name: getattr(options, field.name) for field in fields(cls)[:-2]}
        return cls(**given, horizon=horizon, has_own_loss=has_own_loss)

    @property
    def has_own_aim(self) -> bool:
        """Whether the user adds to the loss."""
        return self.has_own_loss or self.penalty is not None

    @property
    def is_likelihood(self) -> bool:
        """Whether training aims at the likelihood, and at nothing that the user has chosen in its place."""
        return self.rollout == "marginal" and not (self.training.window or self.horizon or self.has_own_aim)

    def is_complete(self, model: StateSpaceModel) -> bool:
        """Tell whether the evidence has switched the residual off, so that the likelihood fit is the result."""
        has_module = self.network_module is not None or self.noise_module is not None
        return bool(self.network.width) and not model.drift.residuals and self.is_likelihood and not has_module


class Trained(NamedTuple):
    """The best model, facts about its training as plain data, and the rows that were held out."""

    model: StateSpaceModel
    facts: dict[str, Any]
    held_out: list[tuple[Run, slice]]


def task_of(fitted: Estimate, runs: list[Run], recipe: Recipe, refit: Refit) -> Task:
    """Set up the training that follows a likelihood fit, which has any built-in residual unless it is for a horizon.

    `refit` solves for a trained residual's last layer in closed form.
    """
    model = fitted.model if recipe.has_terms or not fitted.model.drift.terms else fitted.model.without_terms()
    block = int(_HELD_OUT_HORIZONS * (recipe.horizon or 0) / recipe.training.held_out)
    is_held_out = held_out_mask(sum(map(len, runs)), recipe.training.held_out, block)
    if recipe.horizon:
        return _horizon_task(model, HorizonAssessor(model, fitted.model, runs, is_held_out), fitted.model, recipe)
    is_idle = recipe.is_complete(model)
    if recipe.has_own_aim and not model.drift.residuals:  # the user may want a force that the data does not show
        model = replace(model, drift=model.drift.with_undetected)
    if recipe.network_module is not None:
        model = with_network_module(recipe.network_module, replace(model, drift=model.drift.with_residuals()), fitted)
        is_idle = not model.drift.residuals[0].nonsymbolic(fitted.steps.points, np.empty(0)).any()
    if recipe.noise_module is not None:
        model, is_idle = with_noise_module(recipe.noise_module, model, fitted), False
    task = build_task(_assessor(model, fitted, runs, is_held_out, recipe), recipe)
    if recipe.rollout == "sampled" or task.assessor.particles > 1:
        usual = _PARTICLES if task.length > _PAPERS_WINDOW else task.assessor.particles
        task.assessor.particles = recipe.training.particles or usual
    if recipe.network.width:
        figures = fitted.model.drift.undetected.figures() if fitted.model.drift.undetected else {}
        task = replace(task, figures=figures | {"log_evidence": -fitted.score.total / 2})
    if isinstance(task.sde.network, FeatureNetwork):
        task.sde.network.precision = torch.float32
    if not recipe.is_likelihood:
        return task
    # The start is at or near the optimum already, so training need not wait long for a gain.
    is_filtered, patience = fitted.likelihood in ASSESSORS, _RESIDUAL_PATIENCE if recipe.network.depth == 1 else None
    task = replace(task, tolerance=0.0, patience=patience, margin=np.inf if is_idle else 0.0)
    if recipe.noise_module is not None:
        if recipe.network_module is None:  # the likelihood has fitted this drift already, to all the rows
            task.assessor.draws = recipe.training.draws or 1
            for part in (each for each in (task.sde.shift, task.sde.network) if each is not None):
                part.requires_grad_(False)
        return replace(task, patience=None if is_filtered else 1)
    if fitted.model.particles:
        return replace(task, finish=lambda best: maximised(fitted, task.snapshot(best))[0])
    if not isinstance(task.sde.network, FeatureNetwork):  # no closed form serves it
        return task
    # The start has seen the held-out rows, so it cannot be compared there. It returns if its evidence is higher.
    if patience and is_filtered:
        task = replace(task, patience=1)  # an epoch through the filter is dear, and only tunes the features
    finish = partial(_solved_again, task.snapshot, refit)
    return replace(task, margin=-np.inf, batch_size=_RESIDUAL_BATCH // task.length, finish=finish, is_solved=True)


def _solved_again(snapshot: Callable[[HybridSDE], StateSpaceModel], refit: Refit, best: HybridSDE) -> StateSpaceModel:
    """Keep the features and the prior that training has learned, and give them their exact posterior on all rows."""
    return refit(snapshot(best))


def _assessor(
    model: StateSpaceModel, fitted: Estimate, runs: list[Run], is_held_out: Array, recipe: Recipe
) -> Assessor:
    """Choose the torch form of the fit's likelihood, or the paths that `rollout` and `solver` ask for."""
    takes_paths = recipe.rollout == "sampled" or recipe.solver.name != "builtin"
    if takes_paths:
        first_serving(["paths"], needs_of(model), "rollout or solver", "Leave them out, to train through the filter.")
    elif fitted.likelihood in ASSESSORS or recipe.noise_module is not None:
        return ASSESSORS.get(fitted.likelihood, FilterAssessor)(model, fitted.model, runs, is_held_out)
    states, transitions = [run.values for run in runs], None
    if fitted.likelihood in ASSESSORS:
        states = plausible_states(fitted.model, runs, np.random.default_rng(recipe.seed))
    else:
        transitions = TransitionLikelihood(fitted.model, runs, fitted.likelihood, **fitted.likelihood_settings)
    if recipe.rollout == "sampled" and model.euler_step is None and recipe.solver.name == "builtin":
        model = replace(model, euler_step=model.step / _EULER_SUBSTEPS)
    return Assessor(Windows(runs, states, is_held_out, events=model.events), model, transitions)


def build_task(assessor: Assessor, recipe: Recipe) -> Task:
    """Set up the training of the assessor's model."""
    windows, sde = assessor.windows, assessor.sde()
    assessor.draws = recipe.training.draws or assessor.draws
    length = recipe.training.window or recipe.horizon or assessor.usual_length()
    length = min(length, int(windows.remaining[windows.trainable].max()))
    if recipe.rollout == "sampled":
        assessor.sample_paths(sde)
    integrator = replace(assessor.integrator, solver=recipe.solver)
    return Task(sde, assessor, integrator, length, 0.0, assessor.snapshot, assessor.finished, assessor.start)


def _horizon_task(model: StateSpaceModel, assessor: HorizonAssessor, fitted: StateSpaceModel, recipe: Recipe) -> Task:
    """Add a network to `model` that is zero, or that imitates the terms of `fitted` if those are to go."""
    assert recipe.horizon
    sample = assessor.sample(fitted, recipe.horizon)
    if recipe.network_module is not None:
        assessor.start = imitating(recipe.network_module, model, sample)
    elif recipe.network.width:
        assessor.start = with_sine_network(model, sample, recipe.network, recipe.seed)
    task = build_task(assessor, recipe)
    assessor.refit_noise(task.sde, task.sde)
    windows = int(np.clip(_HORIZON_BATCH // task.length, *_HORIZON_WINDOWS)) // assessor.draws
    task = replace(task, batch_size=max(windows, 1), tolerance=0.0, grows=False, lr=_HORIZON_RATE)
    if model.drift.terms != fitted.drift.terms:
        return replace(task, start=task.snapshot(task.sde))
    task = replace(task, start=assessor.start if recipe.network_module else model)
    if recipe.has_own_aim:
        return task
    finish = partial(_if_forecasts_improve, assessor, task.start, recipe.seed)
    return replace(task, margin=_HORIZON_GAIN * len(assessor.windows.held_out), finish=finish)


def _if_forecasts_improve(assessor: HorizonAssessor, start: Any, seed: int, best: HybridSDE) -> StateSpaceModel:
    """Return the trained model, unless noise spreads its paths so widely that their mean forecasts worse."""
    trained, unseen = assessor.snapshot(best), [run[rows] for run, rows in assessor.windows.stretches]
    runs = assessor.runs if start.initial.stated else unseen  # initial values hold only where a run begins
    return min(trained, start, key=lambda model: forecast_error(model, runs, assessor.length, seed))
