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
from hybridsde.inference.law_fit import fitted_law
from hybridsde.inference.problem import Estimate
from hybridsde.model.equations import Equations
from hybridsde.model.model import Model
from hybridsde.model.network import Network
from hybridsde.model.noise import Noise
from hybridsde.model.sde import HybridSDE
from hybridsde.solvers.schemes import Solver
from hybridsde.solvers.torch.rollout import Integrator
from hybridsde.training.assessment import Assessor
from hybridsde.training.calibration import calibrated
from hybridsde.training.options import NetworkOptions, TrainingOptions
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

    model: Model
    facts: dict[str, Any]
    held_out: list[tuple[Run, slice]]


def task_of(fitted: Estimate, runs: list[Run], recipe: Recipe, keeps_terms: bool) -> Task:
    """The training that follows a likelihood fit.

    Without `keeps_terms`, that fit only sets the step, the physics and the states to start from.
    """
    equations = fitted.equations if keeps_terms else fitted.equations.without_terms()
    states = None
    if fitted.likelihood == "filter":
        states = plausible_states(Model(fitted.equations), runs, np.random.default_rng(recipe.seed))
    if recipe.rollout == "sampled" and equations.euler_step is None and recipe.solver.name == "builtin":
        equations = replace(equations, euler_step=equations.step / _EULER_SUBSTEPS)
    return build_task(equations, runs, recipe, keeps_terms, states)


def build_task(
    equations: Equations, runs: list[Run], recipe: Recipe, fitted: bool, states: list[Array] | None = None
) -> Task:
    """The training of `equations` and a residual.

    `fitted` says that `equations` are the likelihood fit of the whole drift. `states` replace the measured ones.
    """
    is_held_out = held_out_mask(sum(map(len, runs)), recipe.training.held_out)
    windows = Windows(runs, states or [run.values for run in runs], is_held_out)
    scheme, step = equations.as_fitted
    integrator = Integrator(step, scheme, equations.held_inputs)
    assessor = Assessor(windows, integrator, equations, states is not None)
    assessor.draws = recipe.training.draws or assessor.draws
    length = recipe.training.window or _window_length(equations, assessor)
    length = min(length, int(windows.remaining[windows.trainable].max()))
    sde = HybridSDE(equations)
    with torch.no_grad():
        sde.noise.copy_(assessor.amplitude(sde))
        if recipe.network.width:
            sde.network = _scaled_network(sde, windows, recipe, fitted)
    if recipe.rollout == "sampled":
        assessor.sample_paths(sde)
    snapshot, finish = partial(_snapshot, equations, assessor), partial(_finish, equations, assessor, recipe.seed)
    return Task(sde, assessor, replace(integrator, solver=recipe.solver), length, _MARGIN * fitted, snapshot, finish)


def _window_length(equations: Equations, assessor: Assessor) -> int:
    """The steps in a window. A noise-free rollout follows the mean path only while the noise is small."""
    variance_per_step = (equations.noise.amplitude**2).sum(axis=1) * assessor.windows.dt
    by_noise = np.min(
        (_SPREAD_IN_WINDOW * assessor.windows.spread.numpy()) ** 2 / np.maximum(variance_per_step, 1e-300)
    )
    by_speed = _LONGEST_WINDOW * min(equations.step / assessor.windows.dt, 1)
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
def _snapshot(equations: Equations, assessor: Assessor, sde: HybridSDE) -> Model:
    """The `Model` that `sde` now stands for."""
    noise = equations.noise
    if noise.law and not assessor.smoothed:
        steps = assessor.noise_increments(sde, evenly(assessor.windows.trainable, _LAW_STEPS))
        points, increments = (rows[steps[1].isfinite().all(1)].cpu().numpy().T for rows in steps)
        noise = noise.with_law(
            fitted_law(noise.law.form, [noise.law.values], points, increments, noise.law.floor), points
        )
    elif not assessor.smoothed:
        noise = Noise.of(sde.noise.cpu().numpy().copy(), noise.kind, len(assessor.windows.trainable))
    network = copy.deepcopy(sde.network).cpu().requires_grad_(True) if sde.network else None
    return Model(replace(equations, values=sde.values().cpu().numpy(), noise=noise), network)


def _finish(equations: Equations, assessor: Assessor, seed: int, best: HybridSDE, trained: bool) -> Model:
    """The snapshot, with its noise from more of the data and its weights' spread calibrated."""
    best = copy.deepcopy(best)
    best.noise.copy_(assessor.amplitude(best, most=100_000))
    model = _snapshot(equations, assessor, best)
    return calibrated(model, assessor.windows.stretches, seed) if model.network and trained else model
