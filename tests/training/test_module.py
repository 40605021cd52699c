from dataclasses import replace

import numpy as np
import pytest
import torch

import hybridsde as hs
from hybridsde.data.run import runs_of
from hybridsde.inference.likelihoods.transition import TransitionLikelihood
from hybridsde.solvers.schemes import Solver
from hybridsde.training.assessment import Assessor
from hybridsde.training.module import TrainingModule
from hybridsde.training.options import NetworkOptions, TrainingOptions
from hybridsde.training.runner import run_trainer
from hybridsde.training.train import Recipe, build_task
from hybridsde.training.windows import Windows
from tests.cases import exact_ou, sampled

SERIES = sampled({"x": "y", "y": "-4*sin(x) - y"}, n=3000, dt=0.02)


def module_for(series, model, objective="pac_bayes", rollout="marginal", solver=None, width=8):
    recipe = Recipe(objective, rollout, Solver.of(solver), NetworkOptions(width=width), TrainingOptions(), 0)
    module, runs = TrainingModule(), runs_of(series, series.names, [])
    windows = Windows(runs, [run.values for run in runs])
    module.assign(build_task(Assessor(windows, model, TransitionLikelihood(model, runs, "trapezoid")), recipe), recipe)
    return module


def gradients(module, spoil=None):
    """With the last layer away from zero, as after some training."""
    generator = torch.Generator().manual_seed(0)
    if module.sde.network:
        module.sde.network.mean.data += 0.1 * torch.randn(len(module.sde.network.mean), generator=generator)
    batch = module.assessor.windows.cut(module.assessor.windows.trainable[:400:10].expand(4, -1), 3)
    terms = module.objective(spoil(batch) if spoil else batch, generator)
    terms["objective"].backward()
    return terms, {name: p.grad for name, p in module.named_parameters() if p.requires_grad}


@pytest.fixture(scope="module")
def model():
    return hs.fit(SERIES, physics=hs.Physics({"y": "-g*sin(x)"}, {"g": (4, 1)})).result.model


@pytest.mark.parametrize("objective", ["pac_bayes", "empirical_bayes"])
@pytest.mark.parametrize("rollout", ["marginal", "sampled"])
def test_each_part_receives_gradient(model, objective, rollout):
    _, found = gradients(module_for(SERIES, model, objective, rollout))
    assert len(found["sde.shift"]) == 3  # g, and a term for each state
    assert ("assessor.log_observation_sd" in found) == (rollout == "sampled")
    assert all(gradient.isfinite().all() and (gradient != 0).all() for gradient in found.values())


@pytest.mark.parametrize(
    "solver", ["torchsde", {"method": "reversible_heun", "adjoint": True}, {"method": "srk", "adjoint": True}]
)
def test_torchsde_gives_the_same_gradient(model, solver):
    fine = replace(model, step=0.02 / 16)
    expected, found = (gradients(module_for(SERIES, fine, solver=choice))[1] for choice in (None, solver))
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() < 0.02 * gradient.norm()


@pytest.mark.parametrize("spoiled", [1, 40])
def test_a_diverged_window_does_not_poison_the_step(model, spoiled):
    def spoil(batch):
        starts = batch.starts.clone()
        starts[:, :spoiled] = 1e300
        return batch._replace(starts=starts)

    terms, found = gradients(module_for(SERIES, model), spoil)
    assert terms["diverged"] == pytest.approx(spoiled / 40)
    assert terms["objective"].isfinite()
    assert all(gradient is None or gradient.isfinite().all() for gradient in found.values())


@pytest.mark.parametrize("objective", ["pac_bayes", "empirical_bayes"])
def test_without_a_network_training_returns_to_the_sparse_fit(objective):
    series = exact_ou(n=20_000)
    fitted = hs.fit(series).result.model
    module = module_for(series, replace(fitted, values=fitted.values + 6 * fitted.errors), objective, width=0)
    data = hs.SDEDataModule(series)
    data.serve(module.source)
    run_trainer(module, data, {"max_steps": 400}, None)
    # Holding out 15% of the data moves the estimate by 0.4 standard errors, at one sigma.
    assert abs(module.best.values().item() - fitted.drift_values.item()) < 1.5 * fitted.errors[0]


def test_windows_stay_within_their_run_and_their_side_of_the_split():
    series = hs.Series([SERIES.values[0][:700], SERIES.values[0][1000:1400]], dt=0.02)
    windows = module_for(series, hs.fit(series, degree=1).result.model).assessor.windows
    reached = []
    for rows in (windows.trainable, windows.held_out):
        batch = windows.cut(rows[None], 10)
        assert (batch.forcing.diff(dim=2) >= 0).all()
        values = torch.cat([batch.starts[0, :, 0], batch.targets[..., 0].flatten()])
        reached.append(set(values[~values.isnan()].tolist()))
    assert not reached[0] & reached[1]
    assert len(reached[1]) == pytest.approx(0.15 * 1100, abs=3)
    assert reached[1] == set(np.concatenate([run.values[rows, 0] for run, rows in windows.stretches]))
