"""From a likelihood fit and its data to a trained model, with the defaults that the data suggests."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from hybridsde.analysis.states import plausible_states
from hybridsde.arrays import Array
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
from hybridsde.training.callbacks import Board
from hybridsde.training.module import Plan, SDEModule
from hybridsde.training.options import NetworkOptions
from hybridsde.training.runner import planned_steps, run_trainer
from hybridsde.training.windows import Windows, evenly

_LONGEST_WINDOW = 10  # solver steps
_SPREAD_IN_WINDOW = 0.15
_EULER_SUBSTEPS = 4
_FAINT = 1.25
_LAW_STEPS = 100_000


@dataclass(frozen=True)
class Recipe:
    """The options of `hs.fit` that concern training."""

    objective: str
    rollout: str
    solver: Solver
    network: NetworkOptions
    trainer: dict[str, Any]
    seed: int

    @classmethod
    def of(cls, options: Any) -> Self:
        return cls(**{field.name: getattr(options, field.name) for field in fields(cls)})

    def scaled_network(self, points: torch.Tensor, output_scale: torch.Tensor, fades: bool) -> Network:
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


def train(fitted: Estimate, runs: list[Run], recipe: Recipe, keeps_terms: bool, folder: Path | None) -> Trained:
    """Without `keeps_terms`, the likelihood fit only sets the step, the physics and the states to start from."""
    equations = fitted.equations if keeps_terms else fitted.equations.without_terms()
    states = None
    if fitted.likelihood == "filter":
        states = plausible_states(Model(fitted.equations), runs, np.random.default_rng(recipe.seed))
    if recipe.rollout == "sampled" and equations.euler_step is None and recipe.solver.name == "builtin":
        equations = replace(equations, euler_step=equations.step / _EULER_SUBSTEPS)
    with threads_for(recipe.network.width):
        module = build_module(equations, runs, recipe, keeps_terms, states)
        snapshot = partial(_snapshot, equations, module.assessor)
        run_trainer(module, recipe.trainer, folder, [Board(folder, snapshot)] if folder else [])
        best = module.cpu().best
        best.noise.copy_(module.assessor.amplitude(best, most=100_000))
        facts = {"objective": recipe.objective, "rollout": recipe.rollout} | module.facts()
        model, held_out = snapshot(best), module.windows.stretches
        if model.network and module.best_step:
            model = calibrated(model, held_out, recipe.seed)
        return Trained(model, facts, held_out)


def build_module(
    equations: Equations, runs: list[Run], recipe: Recipe, fitted: bool, states: list[Array] | None = None
) -> SDEModule:
    """`fitted` says that `equations` are the likelihood fit of the whole drift. `states` replace the measured ones."""
    windows = Windows(runs, states or [run.values for run in runs])
    scheme, step = equations.as_fitted
    integrator = Integrator(step, scheme, equations.held_inputs)
    assessor = Assessor(windows, integrator, equations, states is not None)
    length = _window_length(equations, assessor)
    sde = HybridSDE(equations)
    with torch.no_grad():
        sde.noise.copy_(assessor.amplitude(sde))
        if recipe.network.width:
            sde.network = _scaled_network(sde, windows, recipe, fitted)
    if recipe.rollout == "sampled":
        assessor.sample_paths(sde)
    plan = Plan(recipe.objective, length, planned_steps(recipe.trainer), recipe.seed, fitted)
    return SDEModule(sde, assessor, replace(integrator, solver=recipe.solver), plan)


def _window_length(equations: Equations, assessor: Assessor) -> int:
    """A noise-free rollout follows the mean path only while the noise has spread little."""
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


def _snapshot(equations: Equations, assessor: Assessor, sde: HybridSDE) -> Model:
    noise = equations.noise
    if noise.law and not assessor.smoothed:
        steps = assessor.kicks(sde, evenly(assessor.windows.trainable, _LAW_STEPS))
        points, kicks = (rows[steps[1].isfinite().all(1)].cpu().numpy().T for rows in steps)
        noise = noise.with_law(fitted_law(noise.law.form, [noise.law.values], points, kicks, noise.law.floor), points)
    elif not assessor.smoothed:
        noise = Noise.of(sde.noise.cpu().numpy().copy(), noise.kind, len(assessor.windows.trainable))
    network = copy.deepcopy(sde.network).cpu().requires_grad_(True) if sde.network else None
    return Model(replace(equations, values=sde.values().cpu().numpy(), noise=noise), network)


@contextmanager
def threads_for(width: int) -> Iterator[None]:
    """Small tensors are quicker on one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if width <= 128 else threads)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
