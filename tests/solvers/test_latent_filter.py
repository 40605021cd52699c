import numpy as np
import pytest
import torch
from scipy import stats
from scipy.linalg import expm
from torch import nn

import hybridsde as hs
from hybridsde.analysis.latent import last_draws, smoothed_states
from hybridsde.data.run import Run
from hybridsde.model.channel_errors import ChannelErrors
from hybridsde.model.codec import Codec, LatentSDE
from hybridsde.model.decoder import Decoder
from hybridsde.model.drift import Drift
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.physics import KnownDrift
from hybridsde.model.variables import Variables
from hybridsde.solvers.torch.latent_filter import Belief, paths_of, with_usual_pace
from hybridsde.solvers.torch.rollout import Integrator

RATES, G, SD = np.array([[-0.1, 2], [-2, -0.1]]), np.diag([0.4, 0.2]), 0.3
MIXING = np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32)


def linear_model(paced=False, error="normal", noise=G):
    """An oscillator behind three channels, whose encoder knows nothing: the first state is standard normal."""
    variables, decoder = Variables(("h1", "h2"), ()), nn.Linear(2, 3, bias=False)
    decoder.weight.data = torch.tensor(MIXING)
    codec = Codec(dict.fromkeys("abc", error), 2, paced, {"decoder": decoder}).requires_grad_(False)
    for tensor, value in [(codec.centre, 0), (codec.networks.encoder.last.bias, 0), (codec.log_memory, -20)]:
        tensor.fill_(value)
    codec.errors.first[:] = torch.tensor([[SD], [0.01], [10]] if error == "contaminated" else [[SD], [3]], dtype=float)
    known = KnownDrift(hs.Physics({"h1": "-0.1*h1 + 2*h2", "h2": "-2*h1 - 0.1*h2"}), variables)
    model = StateSpaceModel.of(Drift(known), observation=Decoder(codec, variables), step=0.05)
    return model.with_constant_noise(noise)


def run_of(t, values):
    return Run(t, values, np.empty((len(t), 0)))


def test_filter_and_smoother_equal_a_dense_gaussian_under_gaps_and_uneven_times():
    rng = np.random.default_rng(0)
    t = np.cumsum(rng.choice([0, 0.05, 0.1, 0.3], 12))
    values = rng.normal(size=(12, 3))
    values[1:][rng.random((11, 3)) < 0.3] = values[5:7] = np.nan
    # The states are a linear map of independent normals: the first state, and each interval's noise.
    loadings = np.zeros((12, 2, 24))
    loadings[0, :, :2] = np.eye(2)
    for k, dt in enumerate(np.diff(t), 1):
        loadings[k] = expm(RATES * dt) @ loadings[k - 1]
        loadings[k, :, 2 * k : 2 * k + 2] = G * np.sqrt(dt)
    seen = (MIXING @ loadings)[~np.isnan(values)]
    covariance = np.linalg.inv(np.eye(24) + seen.T @ seen / SD**2)
    mean = loadings @ covariance @ seen.T @ values[~np.isnan(values)] / SD**2
    sd = np.sqrt(np.einsum("kij,jl,kil->ki", loadings, covariance, loadings))
    np.testing.assert_allclose(smoothed_states(linear_model(), run_of(t, values)), [mean, sd], atol=1e-4)
    draws = last_draws(linear_model(), run_of(t, values), 2000, rng)[0]
    np.testing.assert_allclose([draws.mean(0), draws.std(0)], [mean[-1], sd[-1]], atol=3 * sd[-1].max() / np.sqrt(2000))


def test_a_history_tells_the_pace_the_better_the_longer_it_is():
    t = 0.1 * np.arange(40)
    values = np.array([MIXING @ expm(RATES * 1.12 * each) @ [2, 0] for each in t])
    model, rng = linear_model(True, noise=G / 10), np.random.default_rng(0)
    paces = [last_draws(model, run_of(t[:n], values[:n]), 500, rng)[1] for n in (2, 10, 40)]
    assert paces[0].std() > paces[1].std() > 2 * paces[2].std()
    assert paces[2].mean() == pytest.approx(1.12, abs=paces[2].std())


@pytest.mark.parametrize("error", ["student", "contaminated"])
def test_heavy_tails_discount_an_outlier(error):
    t = 0.1 * np.arange(12)
    states = np.array([expm(RATES * each) @ [1, 0] for each in t])
    values = states @ MIXING.T
    values[6, 1] += 30
    normal, robust = (smoothed_states(linear_model(error=each), run_of(t, values))[0] for each in ("normal", error))
    assert np.abs(robust - states).max() < 0.2 < 1 < np.abs(normal - states).max()


def test_the_gradient_by_the_pace_is_that_of_finite_differences():
    field, forcing = LatentSDE(linear_model()).field(), torch.linspace(1, 2, 5, dtype=torch.float64).view(1, 1, 5, 1)
    starts = torch.tensor([[[1.0, 0.5, 0.7]]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda given: paths_of(Integrator(0.02, fuses=False), field, 2, given, forcing), starts, atol=1e-4
    )


def test_the_densities_are_scipys():
    errors = ChannelErrors(
        ["normal", "proportional", "combined", "lognormal", "student", "poisson", "negative_binomial"]
    )
    errors.first[:] = torch.tensor([[0.5], [2]], dtype=torch.float64)
    measured, signals = torch.full((2, 7), 3.0, dtype=torch.float64), torch.full((7,), 2.0, dtype=torch.float64)
    measured[0, 3], measured[1] = np.log(3), np.nan
    expected = [stats.norm(2, sd).logpdf(y) for y, sd in [(3, 0.5), (3, 1), (3, np.hypot(0.5, 4)), (np.log(3), 0.5)]]
    expected += [stats.t(2, 2, 0.5).logpdf(3), stats.poisson(2).logpmf(3), stats.nbinom(2, 0.5).logpmf(3)]
    found = errors.log_density(measured, signals).numpy(force=True)
    np.testing.assert_allclose(found, [expected, np.zeros(7)], atol=1e-5)


def test_a_contaminated_density_is_the_mixture_of_two_normals():
    errors, measured = ChannelErrors(["contaminated", "normal"]), torch.tensor([[0.3, 0.3], [4, 4]], dtype=float)
    errors.first[:] = torch.tensor([[0.5], [0.1], [3]], dtype=float)
    usual, wide = (stats.norm(0, sd).pdf([0.3, 4]) for sd in (0.5, np.hypot(0.5, 3)))
    found = errors.log_density(measured, 0 * measured).numpy(force=True)
    np.testing.assert_allclose(found.T, np.log([0.9 * usual + 0.1 * wide, usual]))


def test_the_usual_pace_is_that_of_bayes_rule():
    codec = linear_model(True).observation.encoder
    prior, log_paces = stats.t(3, scale=np.hypot(0.3, 1)), np.linspace(-10, 10, 4001)
    for reading, sd in [(-1.7, 0.2), (0.5, 2.0)]:
        variance = 1 / (1 + 1 / sd**2)  # under the filter's standard normal prior
        mean, gain = variance * reading / sd**2, np.array([0.5, 0, 1])
        covariance = variance * np.outer(gain, gain) + np.diag([1.0, 1, 0])
        found = with_usual_pace(Belief(torch.tensor(mean * gain)[None], torch.tensor(covariance)[None]), codec)
        weights = prior.pdf(log_paces) * stats.norm(reading, sd).pdf(log_paces)
        np.testing.assert_allclose(found.mean[0], np.average(log_paces, weights=weights) * gain, atol=0.02)
        added = (np.cov(log_paces, aweights=weights, ddof=0) - variance) * np.outer(gain, gain)
        np.testing.assert_allclose(found.covariance[0], covariance + added, atol=0.06)


def test_forecast_errors_are_an_ornstein_uhlenbeck_process_from_the_last_one():
    decoder, t, rng = linear_model().observation, np.array([0, 0.1, 0.5, 9]), np.random.default_rng(0)
    decoder.encoder.log_memory.fill_(0), decoder.encoder.widening.fill_(2)
    means = np.ones((4000, 4, 3))
    errors = decoder.persisting(decoder.sample(means, None, rng), means, t, np.array([2, np.nan, 1]))[:, 1:] - 1
    kept, sd = np.exp(-t[1:]), SD * np.sqrt(2)
    np.testing.assert_allclose(errors.mean(0), np.outer(kept, [1, 0, 0]), atol=4 * sd / np.sqrt(4000))
    np.testing.assert_allclose(errors.std(0).T[:2], [sd * np.sqrt(1 - kept**2), [sd] * 3], rtol=4 / np.sqrt(8000))
