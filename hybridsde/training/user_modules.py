"""Start a user's own torch modules, as the residual and as the diffusion."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.errors import ConfigError, FitError
from hybridsde.inference.likelihoods.likelihood import Method
from hybridsde.inference.likelihoods.steps import Steps
from hybridsde.inference.problem import Estimate
from hybridsde.inference.search import costs
from hybridsde.model.external import is_formula
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.module_parts import ModuleNoise, ModuleTerm
from hybridsde.model.scaled_module import ModuleDiffusion, ModuleResidual
from hybridsde.progress import progress
from hybridsde.solvers.capabilities import needs_of, obstacle
from hybridsde.training.conditioning import condition
from hybridsde.training.filter_assessment import with_slack
from hybridsde.training.network_start import EvidenceFit, Sample

_ITERATIONS = 16
_MOST_PRUNED = 700  # weights, up to which each ends with a prior of its own
_SHARPNESS, _TRIAL_ITERATIONS = (1, 5), 10  # torch's first weights make a network nearly linear over the data
_MATCHING_STEPS, _MATCHING_RATE = 200, 0.2  # a parameter can then move by a factor of e²⁰
_POINTS = 10_000


def with_network_module(
    given: Any, base: StateSpaceModel, fitted: Estimate, runs: list[Run], is_held_out: Array, is_optional: bool
) -> tuple[StateSpaceModel, bool]:
    """Add the module to `base`, fitted to the training rows. Also tell whether the evidence has switched it off.

    Under the filter the steps are its corrections of the state. They are unbiased once the drift is right, so they
    are taken anew between rounds. A module that `is_optional`, and can be zero, must be more probable than none.
    """

    def steps_of(model: StateSpaceModel) -> Steps:
        model = with_slack(model, runs)
        return Method(fitted.likelihood, fitted.likelihood_settings).on(model, runs).steps(model)

    sample = Sample.of(steps_of(fitted.model), base, ~is_held_out)
    trials = [_started(given, base, sample, True, each) for each in _SHARPNESS[: 1 if is_formula(given) else None]]
    can_be_zero = not trials[0][0].drift.residuals[0].nonsymbolic(sample.points.numpy().T, np.empty(0)).any()
    is_last = (trials[0][1].mean == 0) & (trials[0][1].groups > 0)  # as only the last layers start
    if not is_optional and len(is_last) <= _MOST_PRUNED:
        del trials[1:]  # a weight's own prior finds its scale
        trials[0][1].ungroup()
    for _, trial in progress(trials, "Starting the network"):
        trial.improve(sample, _TRIAL_ITERATIONS)
    model, fit = max(trials, key=lambda each: each[1].log_bayes_factor)

    def improve() -> None:
        with suppress(FitError):  # the filter may not yet follow the data under this drift
            fit.improve(Sample.of(steps_of(model), base, ~is_held_out), _ITERATIONS)

    improve()
    if is_optional and can_be_zero and 2 * fit.log_bayes_factor < costs.NETWORK_LAYER:
        fit.residual.start_at(fit.mean * ~is_last, fit.residual.directions)
        return model, True
    if len(fit.mean) <= _MOST_PRUNED:  # so many priors flatter the evidence, so an optional module is judged first
        fit.ungroup()
        improve()
    improve()
    return model, False


def imitating(given: Any, base: StateSpaceModel, sample: Sample) -> StateSpaceModel:
    """Add the module to `base`, fitted to a `sample` that has no noise."""
    model, fit = _started(given, base, sample, adapts=False)
    fit.improve(sample, _ITERATIONS)
    return model


def _started(
    given: Any, base: StateSpaceModel, sample: Sample, adapts: bool, sharpness: float = 1
) -> tuple[StateSpaceModel, EvidenceFit]:
    variables, residual = base.variables, ModuleResidual(given, base.variables, _takes_differences(base))
    # Steps cannot size a stack's outputs for hidden states, but an author's formula says what they are.
    is_moved = (
        variables.learned
        if residual.is_stack and variables.measured
        else variables.learned | np.isin(variables.states, variables.without_memory().hidden)
    )
    residual.scale_to(sample.points, sample.sizes, is_moved)
    groups = (
        torch.full(residual.mean.shape, -1)
        if residual.is_formula
        else condition(residual, sample.points, sample.sizes, sharpness=sharpness)
    )
    if adapts:  # a layer's prior is about zero, so that the evidence can smooth or prune it
        residual.start_at((residual.start / residual.unit).where(groups >= 0, 0), residual.directions)
        residual.start[groups >= 0] = 0
    if not residual.function(residual.weights())(sample.points[None]).isfinite().all():
        raise ConfigError("The network module is undefined at some of the data's states. Change its first weights.")
    model = base.with_parts(drift=base.drift.with_residuals(ModuleTerm(residual, variables)))
    return model, EvidenceFit(residual, groups, adapts)


def _takes_differences(model: StateSpaceModel) -> bool:
    """Tell whether some values are fitted by finite differences, which single precision would drown."""
    return obstacle("paths", needs_of(model)) is not None


def with_noise_module(given: Any, model: StateSpaceModel, points: Array) -> StateSpaceModel:
    """Give `model` the module as its noise, at the size of the noise that it had at `points` (variables, n)."""
    sizes, module = (
        np.linalg.norm(model.amplitude, axis=1),
        ModuleDiffusion(given, model.variables, _takes_differences(model)),
    )
    rows = torch.tensor(points.T[:: points.shape[1] // _POINTS + 1])
    module.scale_to(rows, torch.tensor(sizes), sizes > 0)
    if not (module.is_stack or module.is_formula):
        condition(module, rows, torch.tensor(sizes), lead=1.0)
    if not module.is_stack and len(module.mean):
        _match(module, rows, torch.tensor(np.linalg.norm(model.diffusion_at(rows.numpy().T), axis=2)))
    return model.with_parts(noise=ModuleNoise(module, model.variables, sizes).scaled_to(rows.numpy().T, np.empty(0)))


@torch.enable_grad()
def _match(module: ModuleDiffusion, points: Tensor, sizes: Tensor) -> None:
    """Move the module's parameters until it gives about these `sizes` (n, d) at `points`, however far off it starts."""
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
