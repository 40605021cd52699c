from dataclasses import replace

import numpy as np
import pytest
import torch

import hybridsde as hs
from hybridsde.data.run import runs_of
from hybridsde.inference.likelihoods.filter import FilterLikelihood
from hybridsde.training.assessment import Assessor
from hybridsde.training.filter_assessment import FilterAssessor
from hybridsde.training.particle_assessment import ParticleAssessor
from hybridsde.training.windows import Windows
from tests.cases import FINDINGS
from tests.particle_cases import VOLATILITY, measured, model_of, volatile


def relaxing(rows):
    """A linear model with a free rate, and a noisy series of it."""
    model = model_of({"x": "-x"}, {"x": "1"}, physics=hs.Physics({"x": "-k*x"}, {"k": None}), measurement_sd=0.4)
    model = replace(model.with_constant_noise(np.eye(1)), step=0.25).at(np.ones(2))
    series = measured(model, [0], np.arange(rows) * 0.25, 0)[0]
    return replace(model, values=np.array([2.0, 1]), covariance=np.eye(2) / 100), runs_of(series, ["x"], ())


def score_and_slope(assessor, length, seed=0):
    sde = assessor.sde()
    batch = assessor.cut(torch.tensor([[5, 35, 65]]), length)
    score = assessor.scored_paths(sde, sde.field(), batch, assessor.integrator, torch.Generator().manual_seed(seed))[
        1
    ]()
    return score.sum().item(), torch.autograd.grad(score.sum(), sde.shift)[0].item()


def test_particles_in_torch_have_the_kalman_filters_score_and_gradient():
    model, runs = relaxing(120)
    held_out = np.arange(120) > 100
    exact, particles = (kind(model, model, runs, held_out) for kind in (FilterAssessor, ParticleAssessor))
    particles.particles = 300
    found = np.array([score_and_slope(particles, 20, seed) for seed in range(6)])
    assert np.all(np.abs(found.mean(axis=0) - score_and_slope(exact, 20)) < 4 * found.std(axis=0, ddof=1) / np.sqrt(6))
    assert np.all(found.std(axis=0) < [0.5, 0.1])


def test_sampled_paths_need_resampling_on_a_long_window():
    model, runs = relaxing(120)
    assessor = Assessor(Windows(runs, [runs[0].values], np.arange(120) > 100), model)
    assessor.log_observation_sd = torch.nn.Parameter(torch.tensor([0.4]).double().log())
    expected = 0.0
    for first in (5, 35, 65):
        start = model_of(
            {"x": "-2*x"},
            {"x": "1"},
            step=0.25,
            measurement_sd=0.4,
            initial={"x": runs[0].values[first, 0]},
        )
        window = replace(
            runs[0][first : first + 31], values=np.vstack([np.nan, runs[0].values[first + 1 : first + 31]])
        )
        expected -= FilterLikelihood(start, [window]).deviances(start, start.repeated(1))[0] / 2
    single = score_and_slope(assessor, 30)[0]
    assessor.particles = 1000
    assert score_and_slope(assessor, 30)[0] == pytest.approx(expected, abs=1.5)
    assert single < expected - 50


@pytest.mark.filterwarnings(FINDINGS)
def test_lightning_trains_a_network_beside_a_volatility():
    given = VOLATILITY | {"model": "hybrid", "network": {"width": 4}, "penalty": lambda sde: 0 * sde.shift.sum()}
    fit = hs.fit(volatile(0, 60)[0], **given, degree=1, training={"particles": 16}, trainer={"max_steps": 5})
    assert fit.result.info.likelihood == "particle"
    assert fit.result.info.training["steps"] == 5
    assert abs(fit.parameters.value["sigma"] - 0.5) < 3 * fit.parameters.stderr["sigma"] < 3
    assert 0 < fit.log_likelihood_error < 1
