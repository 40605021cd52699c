import numpy as np
import pytest
import torch
import torchsde
from scipy import stats
from torch.distributions import Normal, kl_divergence

from hybridsde.datasets.system import System
from hybridsde.model.network import Network
from hybridsde.model.network_term import with_network
from hybridsde.model.sde import HybridSDE
from hybridsde.solvers.torch.rollout import Integrator
from hybridsde.training import objectives

G = np.array([[0.8, 0], [0.3, 0.5]])


def clock(t, draws, count):
    return torch.tensor(t)[:, None].expand(draws, count, -1, -1)


def test_weight_kl_matches_torch_distributions():
    network = Network([2, 8, 8, 2], fades=False)
    network.log_sd.data = torch.randn(len(network.mean), generator=torch.Generator().manual_seed(0)) - 2
    posterior = Normal(network.weights()[0], network.prior_sd * network.log_sd.exp())
    torch.testing.assert_close(network.kl(), kl_divergence(posterior, Normal(0, network.prior_sd)).sum())
    assert torch.allclose(network.weights(torch.ones(1, 1)), posterior.mean + posterior.stddev, atol=1e-6)


@torch.no_grad()
def test_path_kl_matches_logqp():
    model = System({"x": "y", "y": "-x - y"}).model.with_constant_noise(G, "full")
    network = Network([2, 16, 2], fades=True)
    network.mean.normal_(generator=torch.Generator().manual_seed(0))
    sde, count = HybridSDE(with_network(model, network)), 3000
    sde.h = HybridSDE(model).f
    start = torch.tensor([1.0, 0], dtype=torch.float64).expand(count, 2)
    brownian = torchsde.BrownianInterval(0.0, 1.0, (count, 2), torch.float64, entropy=0, dt=1 / 128)
    expected = torchsde.sdeint(sde, start, [0.0, 1.0], brownian, "euler", dt=1 / 128, logqp=True)[1][0]
    field, forcing = sde.field(), clock(np.linspace(0, 1, 33), 1, count)
    paths = Integrator(1).rollout(field, start[None], forcing, sde.noise, torch.Generator().manual_seed(0))
    found = objectives.path_kl(field.parts["network"], paths, forcing, sde.noise)
    assert abs(found - expected.mean()) < 4 * expected.std() * np.sqrt(2 / count)


@torch.no_grad()
def test_empirical_bayes_estimates_the_exact_likelihood_of_a_linear_sde():
    t, y, variance, draws = np.array([0, 0.2, 0.5, 0.6]), np.array([0.9, 0.3, 0.6]), 0.3**2, 50_000
    later, sde = t[1:], HybridSDE(System({"x": "-x"}).model)
    covariance = (np.exp(-np.abs(later[:, None] - later)) - np.exp(-later[:, None] - later)) / 2
    exact = stats.multivariate_normal(np.exp(-later), covariance + variance * np.eye(3)).logpdf(y)
    field, starts = sde.field(sde.values().expand(draws, -1)), torch.ones(draws, 1, 1, dtype=torch.float64)
    paths = Integrator(0.05).rollout(field, starts, clock(t, draws, 1), sde.noise, torch.Generator().manual_seed(0))
    scores = objectives.log_likelihood(paths[:, :, 1:], torch.tensor(y)[:, None], torch.tensor([variance]))
    error = scores.exp().std() / scores.exp().mean() / np.sqrt(draws)
    assert abs(objectives.empirical_bayes(scores) - exact) < 4 * error
    assert scores.mean() < exact - 1  # PAC-Bayes's mean of logarithms is only a bound


def test_missing_values_are_integrated_out():
    targets = torch.tensor([[[[0.3, -0.2], [np.nan, 0.4], [np.nan, np.nan]]]], dtype=torch.float64)
    covariance, paths = G @ G.T, torch.zeros_like(targets)
    second = stats.norm(0, np.sqrt(covariance[1, 1])).logpdf(0.4)
    for given, matrix in [
        (covariance[None, None, None], covariance),
        (covariance.diagonal(), np.diag(covariance.diagonal())),
    ]:
        expected = stats.multivariate_normal([0, 0], matrix).logpdf([0.3, -0.2]) + second
        assert objectives.log_likelihood(paths, targets, torch.tensor(given)).item() == pytest.approx(expected)


def test_the_penalty():
    assert objectives.pac_penalty(torch.tensor(30.0), 100).item() == pytest.approx(np.sqrt((30 + np.log(800)) / 200))
