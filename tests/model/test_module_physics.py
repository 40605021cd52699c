"""A torch module as physics whose parameters are fitted."""

import numpy as np
import pytest
import torch
from torch import nn

import hybridsde as hs
from hybridsde.model.external import UserModule
from hybridsde.model.variables import Variables
from tests.cases import FINDINGS, assert_parameters, blurred, coefficients, sampled

SPRING = {"x": "v", "v": "-4*x - 0.5*v"}
WRITTEN = hs.Physics({"x": "v", "v": "-stiffness*x - damping*v"}, {"stiffness": None, "damping": None})
SERIES = sampled(SPRING, noise=[0.3, 1], dt=0.05, n=1500)


class Spring(nn.Module):
    def __init__(self, stiffness=2.0, damping=0.2):
        super().__init__()
        self.stiffness, self.damping = nn.Parameter(torch.tensor(stiffness)), nn.Parameter(torch.tensor(damping))

    def forward(self, h):
        return torch.stack([h[:, 1], -self.stiffness * h[:, 0] - self.damping * h[:, 1]], dim=-1)


class Branching(Spring):
    """`vmap` cannot run this."""

    def forward(self, h):
        return super().forward(h) if self.stiffness > 0 else h


@pytest.fixture(scope="module")
def fit():
    return hs.fit(SERIES, model="physics", physics=hs.Physics(Spring(), trainable=True))


def test_a_module_gets_the_estimates_and_errors_of_its_equations(fit):
    expected = hs.fit(SERIES, model="physics", physics=WRITTEN).parameters
    assert list(fit.parameters.index) == list(expected.index)
    np.testing.assert_allclose(fit.parameters, expected, rtol=1e-3)


@pytest.mark.filterwarnings(FINDINGS)
def test_so_it_does_from_noisy_positions():
    series = blurred(sampled(SPRING, noise=[0, 1], dt=0.1, n=250), 0.1, states=1)
    written = hs.Physics({"x_dot": "-stiffness*x - damping*x_dot"}, WRITTEN.parameters)
    expected = hs.fit(series, model="physics", physics=written, order=2)
    found = hs.fit(series, model="physics", physics=hs.Physics(Spring(), trainable=True), order=2)
    assert ((found.parameters - expected.parameters).abs().max(axis=1) < 0.1 * expected.parameters.stderr).all()
    np.testing.assert_allclose(found.sde.f(0, torch.ones(1, 2)).detach(), found.drift([1, 1]), rtol=1e-6)


def test_gamma_priors_and_sparse_terms_go_with_it():
    spring = Spring()
    physics = hs.Physics(spring, {"damping": 0}, gamma=[0, 1], bounds={"stiffness": (0, None)}, trainable=True)
    found = hs.fit(SERIES, physics=physics)
    expected = hs.fit(SERIES, physics=hs.Physics({"v": "-k*x"}, {"k": None}))
    assert coefficients(found) == pytest.approx(coefficients(expected), rel=1e-4)
    assert_parameters(found, {"stiffness": 4})
    assert spring.stiffness.item() == 2 and spring.stiffness.requires_grad


def test_forecasts_carry_its_uncertainty_whether_or_not_it_can_be_batched(fit, monkeypatch):
    monkeypatch.setattr("hybridsde.api.pipeline.findings_of", lambda *_: [])  # thousands of paths, one by one
    other = hs.fit(SERIES, model="physics", physics=hs.Physics(Branching(), trainable=True))
    t = SERIES.t[0][-1] + np.array([0.05, 0.1])
    np.testing.assert_allclose(other.forecast(SERIES, t, 20).paths, fit.forecast(SERIES, t, 20).paths, atol=1e-9)
    values = torch.tensor([[3.0, 0.0], [5.0, 0.0]], dtype=torch.float64)
    assert other.sde.field(values)(values.new_tensor([[[1, 0, 0]]] * 2))[:, 0, 1].tolist() == [-3, -5]


def test_it_reopens_given_any_module_of_its_class(fit, tmp_path):
    fit.save(tmp_path)
    loaded = hs.load(tmp_path, physics=Spring(9.0, 9.0).requires_grad_(False))
    assert loaded.parameters.equals(fit.parameters)
    np.testing.assert_array_equal(loaded.drift([1, 2]), fit.drift([1, 2]))
    with pytest.raises(hs.ConfigError, match="Pass it again"):
        hs.load(tmp_path)
    with pytest.raises(hs.ConfigError, match="not built like"):
        hs.load(tmp_path, physics=nn.Linear(2, 2))


def test_plain_tensors_move_with_the_module():
    module = Spring()
    module.offset = torch.ones(2)
    moved = UserModule(module, Variables(("x", "v"), ()), "physics", double=True).to("meta")
    assert moved.module.offset.is_meta and moved.module.offset.dtype == torch.float64 and module.offset.is_cpu


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"equations": {"x": "v"}}, "for a torch module"),
        ({"equations": nn.Tanh()}, "nothing to train"),
        ({"equations": nn.Linear(20, 20)}, "give the module as network"),
        ({"equations": Spring(), "parameters": {"stifness": None}}, "Did you mean 'stiffness'"),
    ],
)
def test_bad_trainable_physics_is_named(arguments, message):
    with pytest.raises(hs.ConfigError, match=message):
        hs.Physics(**arguments, trainable=True)
