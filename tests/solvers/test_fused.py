from dataclasses import replace

import numpy as np
import pytest
import torch

import hybridsde as hs
from hybridsde.model.drift import Drift
from hybridsde.model.drift_terms import Term
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.network import Network
from hybridsde.model.network_term import with_network
from hybridsde.model.physics import KnownDrift
from hybridsde.model.sde import HybridSDE
from hybridsde.model.variables import Variables
from hybridsde.solvers.torch.rollout import Integrator
from hybridsde.symbolic.parser import parse


def model(sizes, fades):
    variables = Variables(("x", "y"), ("u",))
    known = KnownDrift(hs.Physics({"x": "y*cos(w*t)", "y": "-k*sin(x) + u"}, {"w": None, "k": None}), variables)
    drift = Drift(known, [Term(1, parse("x**2*y", "xy")), Term(0, parse("1", ""))])
    written = StateSpaceModel.of(drift).with_values(drift, np.array([2, 3, -0.5, 0.2]), 0.01 * np.eye(4))
    network = sizes and Network(sizes, fades)
    if network:
        network.mean.data = torch.randn(len(network.mean), generator=torch.Generator().manual_seed(0))
        for buffer in (network.centre, network.spread, network.output_scale):
            buffer.copy_(torch.linspace(0.4, 1.3, len(buffer)))
    return HybridSDE(with_network(written.with_constant_noise(np.eye(2)), network or None))


@pytest.mark.parametrize(
    ("sizes", "fades", "scheme", "windows", "noisy", "held"),
    [
        (None, False, "rk4", 3, True, False),
        ([3, 21, 2], True, "rk4", 9, False, True),
        ([4, 16, 16, 16, 2], False, "euler", 2, True, False),
        ([3, 16, 16, 2], True, "rk4", 12, True, True),
        ([2, 9, 9, 2], True, "euler", 150, False, True),  # more lanes than a batch or a product takes
    ],
)
def test_values_and_gradients_equal_the_torch_loops(sizes, fades, scheme, windows, noisy, held):
    sde, rng = model(sizes, fades), np.random.default_rng(0)
    starts = torch.tensor(rng.normal(size=(3, windows, 2)), requires_grad=True)
    times = rng.uniform(0, 0.08, (3, windows, 7)).cumsum(-1)
    forcing, weights = (
        torch.tensor(np.stack([rng.normal(size=times.shape), times], -1)),
        rng.normal(size=(3, windows, 7, 2)),
    )
    noise = torch.tensor([[0.3, 0], [0.1, 0.2]], dtype=torch.float64, requires_grad=True)
    leaves, found = [starts, *sde.parameters(), *[noise] * noisy], []
    for fuses in (True, False):
        generator = torch.Generator().manual_seed(1)
        field = sde.field(sde.values(torch.randn(3, 4, generator=generator)), sde.draw_weights(3, generator))
        integrator = replace(Integrator(0.03, scheme, held), fuses=fuses)
        paths = integrator.rollout(field, starts, forcing, noise if noisy else None, generator)
        assert ("_Rollout" in type(paths.grad_fn).__name__) == fuses
        found.append([paths, *torch.autograd.grad((paths * torch.tensor(weights)).sum(), leaves)])
    for fused, reference in zip(*found, strict=True):
        assert (fused - reference).abs().max() < (2e-5 if sizes else 1e-12) * reference.abs().max()


def test_a_rollout_without_gradients_gives_the_same_paths():
    sde, forcing = model([3, 16, 16, 2], True), torch.linspace(0, 1, 11, dtype=torch.float64).expand(1, 6, 2, 11).mT
    arguments = (torch.ones(1, 6, 2, dtype=torch.float64), forcing)
    recorded = Integrator(0.05).rollout(sde.field(), *arguments)
    with torch.no_grad():
        assert torch.equal(Integrator(0.05).rollout(sde.field(), *arguments), recorded)
