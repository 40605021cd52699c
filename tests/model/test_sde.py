"""`Fit.sde` as an ordinary torch module, and torchsde's methods on it."""

import copy

import numpy as np
import pytest
import torch
import torchsde

import hybridsde as hs
from hybridsde.datasets.system import System
from hybridsde.model.drift import Drift
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.physics import KnownDrift
from hybridsde.model.sde import HybridSDE
from hybridsde.model.variables import Variables
from hybridsde.model.vector_field import Diffusion
from hybridsde.solvers.schemes import Solver
from hybridsde.solvers.torch.interval import Interval
from hybridsde.solvers.torch.rollout import Integrator
from hybridsde.solvers.torch.torchsde_step import first_order_substeps
from tests.cases import FINDINGS, exact_ou

STATES = torch.tensor([[0.5], [-1.0]], dtype=torch.float64)


def clock(t, count):
    return torch.tensor(t, dtype=torch.float64)[:, None].expand(1, count, -1, -1)


def paths(sde, method, starts, t, noise=None, adjoint=False):
    integrator = Integrator(t[1] - t[0], solver=Solver("torchsde", method, adjoint))
    noise = sde.diffusion() if noise is None else noise
    return integrator.rollout(sde.field(), starts[None], clock(t, len(starts)), noise, torch.Generator().manual_seed(0))


def test_the_state_dict_holds_the_whole_model():
    slow, fast = hs.fit(exact_ou(rate=1)).sde, hs.fit(exact_ou(rate=3, noise=2)).sde
    slow.load_state_dict(copy.deepcopy(fast.state_dict()))
    assert torch.equal(slow(0, STATES), fast.f(0, STATES)) and torch.equal(slow.g(0, STATES), fast.g(0, STATES))


@pytest.mark.filterwarnings(FINDINGS)
def test_the_state_dict_of_other_terms_is_refused():
    linear, cubic = hs.fit(exact_ou()).sde, hs.fit(exact_ou(), degree=0, keep={"x": ["x**3"]}, forbid={"x": ["1"]}).sde
    with pytest.raises(RuntimeError, match="other variables, physics or terms"):
        linear.load_state_dict(cubic.state_dict())


@pytest.mark.filterwarnings(FINDINGS)
def test_the_adjoint_differentiates_a_neural_model_without_physics():
    sde, found = hs.fit(exact_ou(n=600), model="neural", network={"width": 4}, trainer={"max_steps": 5}).sde, []
    for integrate in (torchsde.sdeint, torchsde.sdeint_adjoint):
        brownian = torchsde.BrownianInterval(0.0, 0.25, (2, 1), torch.float64, entropy=0)
        end = integrate(sde, STATES, STATES.new_tensor([0, 0.25]), brownian, "euler", dt=1 / 128)[-1]
        gradients = torch.autograd.grad(end.square().sum(), list(sde.network.parameters()), materialize_grads=True)
        found.append(torch.cat([each.flatten() for each in gradients]))
    assert (found[1] - found[0]).norm() < 0.05 * found[0].norm()


@pytest.mark.parametrize(
    "curve",
    [{}, {"held_inputs": False, "smooth_inputs": True, "delays": {"u": [0.13, 0.0]}}, {"delays": {"u": [0.25, 0]}}],
)
def test_gradients_reach_the_inputs(curve):
    known = KnownDrift(hs.Physics({"x": "sin(u) - x"}), Variables(("x",), ("u",)))
    sde, t = HybridSDE(StateSpaceModel.of(Drift(known), **curve)), torch.linspace(0, 1, 6, dtype=torch.float64)

    def drifts(u):
        driven = sde.driven(t, {"u": u})
        return torch.cat([driven.f(time, STATES) for time in (0.1, 0.55, 0.93)])

    assert torch.autograd.gradcheck(drifts, (3 * t).cos().requires_grad_())


def test_the_adjoint_differentiates_the_noise():
    sde, found = HybridSDE(System({"x": "-x"}).model), []
    for adjoint in (False, True):
        gain = torch.ones((), dtype=torch.float64, requires_grad=True)
        end = paths(sde, "reversible_heun", STATES, [0, 0.1, 0.2], gain * sde.noise, adjoint)[:, :, -1]
        found.append(torch.autograd.grad(end.square().sum(), gain)[0].item())
    assert found[1] == pytest.approx(found[0], rel=1e-6) and found[0] != 0


@torch.no_grad()
@pytest.mark.parametrize("method", ["euler", "milstein", "euler_heun"])
def test_first_order_methods_keep_a_lightly_damped_oscillation(method):
    """The energy of x'' = −9x − 0.3x' decays at the rate 0.3. At the Runge–Kutta step, Euler's would grow."""
    sde, t = HybridSDE(System({"x": "y", "y": "-9*x - 0.3*y"}).model), np.arange(22) * np.pi / 63
    x, y = paths(sde, method, STATES.new_tensor([[1, 0]]), t, 0 * sde.noise)[0, 0, -1]
    assert -torch.log(x**2 + y**2 / 9).item() / t[-1] == pytest.approx(0.3, rel=0.06)


def test_a_slow_decay_needs_no_more_steps():
    sde, interval = (
        HybridSDE(System({"x": "-x"}).model),
        Interval(torch.zeros(1, 2, 1), torch.full((1, 2, 1), 0.05)),
    )
    assert first_order_substeps(sde.field(), STATES[None], interval) == 1


@torch.no_grad()
@pytest.mark.parametrize("method", ["milstein", "srk"])
def test_noise_that_depends_on_another_state(method):
    """x is a Wiener process, and Var y = ∫ E (30 x)² dt. Milstein's diagonal form would add the noise of y to x."""
    model = System({"x": "0", "y": "0"}, noise=[1, "30*x"]).model
    sde, count = HybridSDE(model), 4000
    assert sde.noise_type == "general" and sde.g(0, torch.ones(3, 2)).shape == (3, 2, 2)
    assert isinstance(sde.diffusion(), Diffusion)
    end = paths(sde, method, STATES.new_tensor([5, 0]).expand(count, 2), np.linspace(0, 1, 5))[0, :, -1]
    assert end.std(0).tolist() == pytest.approx([1, 30 * np.sqrt(25.5)], rel=4 / np.sqrt(count))
