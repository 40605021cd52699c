import json
import warnings

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hybridsde as hs
from tests.cases import (
    FINDINGS,
    LORENZ_TERMS,
    assert_parameters,
    assert_recovers,
    blurred,
    coefficients,
    exact_ou,
    lorenz,
    sampled,
)

DRAWS_FORECASTS = True
SHORT = {"max_steps": 100}


def rms(values):
    return np.sqrt(np.mean(values**2))


@pytest.fixture(scope="module")
def bump(tmp_path_factory):
    """A force that no cubic can follow, with the run's folder."""
    folder = tmp_path_factory.mktemp("bump")
    series = sampled({"x": "y", "y": "-4*x - 0.5*y + 3*sin(4*x)*cos(2*y)"}, noise=[0.2, 1], dt=0.02)
    physics = hs.Physics({"x": "y", "y": "-k*x"}, {"k": (4, 0.5)})
    keys = {"physics": physics, "keep": {"y": ["y"]}, "library": "polynomial"}
    return series, hs.fit(series, model="hybrid", trainer=SHORT, out=folder, **keys), keys, folder


@pytest.mark.filterwarnings(FINDINGS)
def test_the_residual_learns_what_the_terms_cannot(bump):
    series, fit, keys, _ = bump
    x, y = series.values[0].T
    truth = np.column_stack([y, -4 * x - 0.5 * y + 3 * np.sin(4 * x) * np.cos(2 * y)])
    assert rms(fit.drift(series.values[0]) - truth) < 0.5 * rms(hs.fit(series, **keys).drift(series.values[0]) - truth)
    assert "network_y" in str(fit) and "network_y" in str(fit.to_sympy().drift[1])


@pytest.mark.filterwarnings(FINDINGS)
def test_terms_with_constants_are_trained_and_logged(bump, tmp_path, unsimulated):
    series, _, keys, _ = bump
    fit = hs.fit(series, model="hybrid", trainer={"max_steps": 50}, out=tmp_path, **keys | {"library": "auto"})
    constants = [tag for tag in EventAccumulator(str(tmp_path)).Reload().Tags()["scalars"] if "constants/" in tag]
    assert constants and all(tag.removeprefix("constants/") in fit.parameters.index for tag in constants)


def test_a_trained_model_reloads_whole(bump):
    series, fit, _, folder = bump
    loaded, t = hs.load(folder), series.t[0][-1] + np.array([0.02, 0.1])
    assert str(loaded) == str(fit)
    np.testing.assert_array_equal(loaded.forecast(series, t).paths, fit.forecast(series, t).paths)
    np.testing.assert_allclose(loaded.sde.f(0.0, torch.ones(1, 2)).detach(), fit.drift([1, 1]), rtol=1e-5)


def test_tensorboard_and_metrics(bump):
    tags = EventAccumulator(str(bump[3])).Reload().Tags()
    expected = "train/log_likelihood train/path_kl train/weight_kl train/penalty validation/nll validation/mse"
    expected += " physics/k share/physics share/sparse share/network selection/criterion"
    expected += " log_evidence prior_sd/y"
    assert {*expected.split(), "coefficients/y: y", "length_scale/y: x"} <= set(tags["scalars"])
    assert tags["images"] == ["validation/forecasts"]
    metrics = json.loads((bump[3] / "metrics.json").read_text())
    assert metrics["held_out"] and 0.75 < metrics["coverage_90"] < 0.99
    assert 0 < metrics["crps"] < np.sqrt(metrics["mse"]) and np.isfinite(metrics["nll"])


@pytest.mark.parametrize("keys", [{}, {"scheme": "euler", "substeps": 1}])
def test_hybrid_leaves_a_complete_equation_alone(keys):
    series = lorenz(n=2000, **keys)
    fit, sparse = hs.fit(series, model="hybrid", trainer={"max_steps": 200}), hs.fit(series)
    assert_recovers(fit, LORENZ_TERMS)
    x = series.values[0]
    assert rms(fit.drift(x) - sparse.drift(x)) < 0.01 * rms(sparse.drift(x))


def test_hybrid_without_a_network_agrees_with_the_sparse_fit():
    fit, sparse = hs.fit(exact_ou(), model="hybrid", network={"width": 0}, trainer=SHORT), hs.fit(exact_ou())
    assert coefficients(fit) == pytest.approx(coefficients(sparse), abs=sparse.terms.stderr[0])
    assert fit.diffusion(0) == pytest.approx(sparse.diffusion(0), rel=0.02)


@pytest.mark.parametrize("objective", ["pac_bayes", "empirical_bayes"])
def test_neural_recovers_a_rate(objective):
    series = exact_ou(n=20_000, dt=0.1)
    fit, x = hs.fit(series, model="neural", objective=objective, trainer=SHORT), series.values[0]
    assert np.polyfit(x[:, 0], fit.drift(x)[:, 0], 1)[0] == pytest.approx(-1, rel=0.1)
    assert fit.diffusion(0).item() == pytest.approx(1, rel=0.02)


def test_training_does_not_depend_on_units():
    x, units = sampled({"x": "y", "y": "-x - y"}, n=2000).values[0], np.array([1e-7, 1e4])
    plain = hs.fit(hs.Series(x, dt=0.01), model="neural", trainer=SHORT)
    scaled = hs.fit(hs.Series(x * units, dt=10), model="neural", trainer=SHORT)
    assert rms(scaled.drift(x * units) * 1e3 / units - plain.drift(x)) < 0.01 * rms(plain.drift(x))


@pytest.mark.parametrize("keys", [{"noise": "full", "network": {"depth": 2}}, {"rollout": "sampled"}])
def test_uneven_times_inputs_missing_values_and_unequal_runs(keys):
    rng = np.random.default_rng(0)
    whole = sampled({"x": "-x + 2*sin(t) + 2*sin(2.3*t)", "y": "x - y"}, noise=0.05, n=12_000)
    runs = np.split(np.sort(rng.choice(12_000, 4000, replace=False)), [900, 905, 2500])
    values, t = whole.values[0].copy(), whole.t[0]
    values[rng.random(values.shape) < 0.1] = np.nan
    u, (x, y) = np.sin(t) + np.sin(2.3 * t), whole.values[0].T
    series = hs.Series([values[r] for r in runs], t=[t[r] for r in runs], inputs={"u": [u[r] for r in runs]})
    fit = hs.fit(series, model="neural", trainer=SHORT, **keys)
    truth = np.column_stack([2 * u - x, x - y])
    assert rms(fit.drift(whole.values[0], inputs={"u": u}) - truth) < 0.1 * rms(truth)


class Spring(torch.nn.Module):
    def __init__(self, stiffness=4.0):
        super().__init__()
        self.matrix = torch.nn.Parameter(torch.tensor([[0, -stiffness], [1, 0]]))

    def forward(self, h):
        return h @ self.matrix


def test_physics_as_a_module(tmp_path):
    series, spring = sampled({"x": "y", "y": "-4*x - y"}), Spring()
    fit = hs.fit(series, model="hybrid", physics=hs.Physics(spring), trainer=SHORT, out=tmp_path)
    assert_recovers(fit, {("y", "y"): -1})
    assert spring.matrix.requires_grad and spring.matrix.grad is None
    np.testing.assert_array_equal(hs.load(tmp_path, physics=Spring()).drift([1, 2]), fit.drift([1, 2]))
    with pytest.raises(hs.ConfigError, match="Pass it again"):
        hs.load(tmp_path)
    with pytest.raises(hs.ConfigError, match="another drift"):
        hs.load(tmp_path, physics=Spring(5.0))


def test_an_earlier_fit_as_physics(bump, lorenz_fit, lorenz_series, tmp_path):
    hs.fit(lorenz_series, physics=hs.Physics(lorenz_fit, gamma=[1, 1, 0])).save(tmp_path)
    assert_recovers(hs.load(tmp_path), {("z", "z"): -8 / 3, ("z", "x*y"): 1})
    series, earlier = bump[:2]
    x = series.values[0]
    fit = hs.fit(series, model="hybrid", physics=hs.Physics(earlier), trainer={"max_steps": 50})
    assert rms(fit.drift(x) - earlier.drift(x)) < 0.05 * rms(earlier.drift(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "sparse", "rollout": "sampled"}, "no effect on model=sparse"),
        ({"network": {"widht": 3}}, "Did you mean 'width'"),
        ({"trainer": {"max_step": 3}}, "Did you mean 'max_steps'"),
        ({"trainer": {"accelerator": "abacus"}}, "abacus"),
        ({"solver": {"method": "rk45"}}, "solver.method"),
        ({"physics": torch.nn.Linear(1, 3)}, "one drift for each state"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(hs.ConfigError, match=message):
        hs.fit(exact_ou(n=500), **{"model": "hybrid"} | options)


def test_neural_is_not_biased_by_measurement_error():
    series = blurred(exact_ou(n=40_000, dt=0.05), 0.4)
    fit, x = hs.fit(series, model="neural", trainer={"max_steps": 50}), np.linspace(-1, 1, 21)
    assert np.polyfit(x, fit.drift(x)[:, 0], 1)[0] == pytest.approx(-1, rel=0.12)
    assert_parameters(fit, {"G[x]": 1, "measurement_sd[x]": 0.4})


def test_hybrid_learns_a_force_from_noisy_positions(tmp_path):
    truth = sampled({"x": "v", "v": "-4*x - 0.5*v + 3*sin(4*x)*cos(2*v)"}, noise=[0, 1], dt=0.05, n=6000)
    series, (x, v) = blurred(truth, 0.02, states=1), truth.values[0].T
    force = np.column_stack([v, -4 * x - 0.5 * v + 3 * np.sin(4 * x) * np.cos(2 * v)])
    fit = hs.fit(series, model="hybrid", order=2, degree=1, trainer={"max_steps": 50}, out=tmp_path)
    with warnings.catch_warnings(action="ignore", category=hs.FitWarning):
        sparse = hs.fit(series, order=2, degree=1)
    assert rms(fit.drift(truth.values[0]) - force) < 0.6 * rms(sparse.drift(truth.values[0]) - force)
    np.testing.assert_array_equal(fit.drift(truth.values[0])[:, 0], v)
    assert 0.8 < json.loads((tmp_path / "metrics.json").read_text())["coverage_90"] < 0.99


def test_hybrid_learns_a_large_force_that_acts_only_in_rare_excursions():
    series = sampled({"x": "y", "y": "5.5*(1 - x**2)*y - x"}, noise=0.25, start=[2, 0], n=3000)
    fit = hs.fit(series, model="hybrid", degree=1, trainer=SHORT)
    np.testing.assert_allclose(fit.diffusion([0, 0])[0], 0.25 * np.eye(2), rtol=0.15)
