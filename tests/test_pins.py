"""Seeded results of every mode and likelihood, so that no change moves them unnoticed.

The pins use the public interface alone, and data made with no code of the package. When a change is meant to move
some, write them anew and commit them with the reason:

    HYBRIDSDE_REPIN=1 pytest tests/test_pins.py -k NAME
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from scipy.signal import lfilter
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hybridsde as hs
from tests import wide

pytestmark = pytest.mark.filterwarnings("ignore::hybridsde.errors.FitWarning")

PINS = Path(__file__).parent / "fixtures" / "pins"
PATHS = 400


def integrated(drift, noise, start, n, dt, substeps=10):
    """Euler–Maruyama steps. `drift` takes the time and the states, `noise` the states."""
    rng, h, x = np.random.default_rng(0), dt / substeps, np.array(start, dtype=float)
    rows = []
    for step, normal in enumerate(rng.normal(size=(n * substeps, len(x)))):
        rows.append(x)
        x = x + h * np.array(drift(step * h, *x)) + np.sqrt(h) * np.array(noise(*x)) * normal
    return np.array(rows[::substeps])


def van_der_pol(n=1500, substeps=10, sd=0, missing=0):
    x = integrated(lambda t, x, y: [y, 2 * (1 - x**2) * y - x], lambda *_: 0.4, [2, 0], n, 0.02, substeps)
    rng = np.random.default_rng(1)
    return hs.Series(np.where(rng.random(x.shape) < missing, np.nan, x + sd * rng.normal(size=x.shape)), dt=0.02)


def pendulum(states=2, sd=0):
    x = integrated(lambda t, x, y: [y, -4 * np.sin(x) - 0.5 * y], lambda *_: [0.1, 1], [1, 0], 1000, 0.05)
    return hs.Series(x[:, :states] + sd * np.random.default_rng(1).normal(size=(1000, states)), dt=0.05)


def square_root(sd=0):
    x = integrated(lambda t, x: [1 - x], lambda x: 0.7 * np.sqrt(abs(x)), [1], 1500, 0.05)
    return hs.Series(x + sd * np.random.default_rng(1).normal(size=x.shape), dt=0.05)


def driven():
    x = integrated(lambda t, x: [2 * np.sin(t) - x], lambda x: 0.3, [0], 1000, 0.05)
    return hs.Series(x, dt=0.05, inputs={"u": np.sin(0.05 * np.arange(1000))})


def rippled():
    return hs.Series(integrated(lambda t, x: [3 * np.sin(5 * x) - x], lambda x: 1.5, [0], 4000, 0.01, 2), dt=0.01)


def jumping():
    rng = np.random.default_rng(0)
    jumps = rng.normal(1, 1.5, 1500) * (rng.random(1500) < 0.03)
    return hs.Series(lfilter([1], [1, -np.exp(-0.05)], 0.1 * rng.normal(size=1500) + jumps), dt=0.05)


def remembering():
    """A double well under a force with a memory time of 0.3."""
    x = integrated(lambda t, x, f: [x - x**3 + f, -f / 0.3], lambda *_: [0, 1.5 / 0.3], [1, 0], 1000, 0.1)
    return hs.Series(x[:, 0], dt=0.1)


def decays():
    """Eight runs, each at its own rate."""
    rng, t = np.random.default_rng(0), np.linspace(0, 3, 15)
    runs = [10 * np.exp(-rate * t) + rng.normal(0, 0.1, len(t)) for rate in rng.lognormal(0, 0.3, 8)]
    return hs.Series(runs, t=[t] * len(runs))


def projected():
    """A pendulum of which only the bob's sideways position is seen."""
    angle = pendulum(1).values[0][:500]
    return hs.Series(np.sin(angle) + 0.02 * np.random.default_rng(1).normal(size=angle.shape), dt=0.05, names=["s"])


def filmed():
    """Each row is the mean over the later half of its step."""
    x = integrated(lambda t, x: [-x], lambda x: 1, [0], 20_000, 0.01, 1)
    return hs.Series(x.reshape(-1, 20)[:, 10:].mean(1), dt=0.2)


def lagged(*times, late=0):
    """A held input that acts `late` rows late, through a chain of lags with these time constants."""
    rng = np.random.default_rng(0)
    x = u = np.repeat(rng.normal(size=40), 15)
    for keep in np.exp(-1 / np.array(times)):
        x = lfilter([0, 1 - keep], [1, -keep], x)
    x = np.concatenate([np.zeros(late), x])[: len(u)]
    return hs.Series(x + 0.01 * rng.normal(size=len(u)), dt=1.0, inputs={"u": u})


def saturating():
    return hs.Series(integrated(lambda t, x: [-6 * np.tanh(x)], lambda x: 4, [0], 6000, 0.05, 5), dt=0.05)


PENDULUM = hs.Physics(
    {"x": "y", "y": "-g*sin(w*x) - c*y"}, {"g": (4, 2), "w": (1, 0.3), "c": None}, bounds={"c": (0, 9)}
)
UNSEEN_SPEED = hs.Physics({"x": "v", "v": "-g*sin(x) - c*v"}, {"g": (4, 1), "c": (0.5, 0.3)})
MASKED = hs.Physics({"x": "5*y", "y": "-k*x"}, {"k": (1, 0.1)}, gamma=[0, 1])
POWER = hs.Physics({"x": "sigma*x**beta"}, {"sigma": None, "beta": None})
DECAY = hs.Physics({"x": "-k*x"}, {"k": None}, bounds={"k": (0, None)})
SHORTLY = {"network": {"width": 16}, "trainer": {"max_steps": 50}}

FITS = {
    "sparse_auto": (van_der_pol, {}),
    "sparse_euler": (lambda: van_der_pol(substeps=1), {"likelihood": "euler"}),
    "sparse_trapezoid": (van_der_pol, {"likelihood": "trapezoid"}),
    "sparse_filter": (lambda: van_der_pol(1000, sd=0.1, missing=0.1), {}),
    "sparse_threshold": (van_der_pol, {"select": "threshold", "threshold": 0.5}),
    "sparse_lasso": (van_der_pol, {"select": "lasso"}),
    "sparse_full_noise": (van_der_pol, {"noise": "full"}),
    "sparse_scalar_noise": (van_der_pol, {"noise": "scalar"}),
    "sparse_masked_physics": (van_der_pol, {"physics": MASKED}),
    "sparse_inputs": (driven, {}),
    "sparse_second_order": (lambda: pendulum(1, 0.02), {"order": 2, "degree": 1, "terms": ["sin(x)"]}),
    "physics_trapezoid": (pendulum, {"model": "physics", "physics": PENDULUM, "likelihood": "trapezoid"}),
    "physics_filter": (lambda: pendulum(sd=0.1), {"model": "physics", "physics": PENDULUM}),
    "physics_hidden": (lambda: pendulum(1, 0.02), {"model": "physics", "physics": UNSEEN_SPEED, "hidden": ["v"]}),
    "noise_selected": (square_root, {"noise": "state"}),
    "noise_law": (square_root, {"noise": POWER}),
    "noise_law_filter": (lambda: square_root(0.1), {"noise": POWER, "likelihood": "filter"}),
    "jumps": (jumping, {"jumps": True, "degree": 1}),
    "memory": (remembering, {"memory": 1}),
    "vary": (decays, {"model": "physics", "physics": DECAY, "noise": "none", "vary": ["k"]}),
    "observe": (projected, {"model": "physics", "physics": UNSEEN_SPEED, "observe": {"s": "sin(x)"}}),
    "exposure": (filmed, {"exposure": "fit", "degree": 1}),
    "horizon": (lambda: lagged(8, 3), {"horizon": 30, "degree": 1}),
    "delay": (lambda: lagged(8, late=4), {"delay": {"u": None}, "degree": 1}),
    "learned_hidden": (lambda: lagged(8, 3), {"hidden": 1, "horizon": 30}),
    "wide_library": (saturating, {"library": "wide"}),
}
TRAINED = {
    "neural": (pendulum, {"model": "neural", **SHORTLY}),
    "hybrid": (rippled, {"model": "hybrid", "degree": 1, **SHORTLY}),
    "latent": (
        lambda: wide.oscillator(n=400)[0],
        {"model": "latent", "degree": 1, "latent": {"size": 2, "horizon": 6}, "trainer": {"max_steps": 5}},
    ),
}


def pinned(name, found):
    """The pin of this name, as plain data."""
    path = PINS / f"{name}.json"
    if os.environ.get("HYBRIDSDE_REPIN"):
        lines = [f"  {json.dumps(key)}: {json.dumps(np.asarray(value).tolist())}" for key, value in found.items()]
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    return json.loads(path.read_text(encoding="utf-8"))


def estimates(fit):
    """`{name: (value, standard error)}` of the terms and parameters."""
    terms = {f"d{row.state}: {row.term}": (row.coefficient, row.stderr) for row in fit.terms.itertuples()}
    return terms | {name: (row.value, row.stderr) for name, row in fit.parameters.iterrows()}


def assert_forecast_is_pinned(name, fit, series):
    """Within the Monte Carlo error, so the order in which random numbers are drawn is free to change."""
    t = series.t[0]
    inputs = {key: runs[0][-1] for key, runs in series.inputs.items()} or None
    ends = fit.forecast(series, t[-1] + t[1:11], PATHS, inputs=inputs).paths[:, -1]
    pin = pinned(f"{name}_forecast", {"mean": ends.mean(0), "sd": ends.std(0)})
    np.testing.assert_array_less(abs(ends.mean(0) - pin["mean"]), 4 * np.sqrt(2 / PATHS) * ends.std(0))
    np.testing.assert_allclose(ends.std(0), pin["sd"], rtol=4 / np.sqrt(PATHS))


@pytest.mark.parametrize("name", FITS)
def test_a_likelihood_fit(name):
    make, options = FITS[name]
    fit = hs.fit(series := make(), **options)
    pin = pinned(name, found := estimates(fit))
    assert list(found) == list(pin)
    for key, (value, stderr) in pin.items():
        # Another optimiser may stop elsewhere, but not by a share of a standard error that matters.
        assert found[key][0] == pytest.approx(value, abs=0.1 * np.nan_to_num(stderr) + 1e-9), key
        assert found[key][1] == pytest.approx(stderr, rel=0.05, nan_ok=True), key
    assert_forecast_is_pinned(name, fit, series)


@pytest.mark.parametrize("name", TRAINED)
def test_a_trained_fit(name):
    make, options = TRAINED[name]
    fit = hs.fit(series := make(), **options)
    states = fit.smooth(series).mean[0][:: len(series.t[0]) // 8]
    found = {"drift": fit.drift(states), "diffusion": fit.diffusion(states[:1]), "measurement_sd": fit.measurement_sd}
    for key, value in pinned(name, found).items():
        np.testing.assert_allclose(found[key], value, atol=0.01 * np.abs(value).max(), err_msg=key)
    assert_forecast_is_pinned(name, fit, series)


@pytest.mark.parametrize("rollout", ["marginal", "sampled"])
@pytest.mark.parametrize("objective", ["pac_bayes", "empirical_bayes"])
def test_the_assembled_objective(objective, rollout, tmp_path):
    """Its terms as TensorBoard shows them, after enough steps for every part to have left its prior."""
    physics = hs.Physics({"y": "-g*sin(x)"}, {"g": (3, 0.5)})
    options = {"objective": objective, "rollout": rollout, "network": {"width": 8}, "trainer": {"max_steps": 8}}
    hs.fit(pendulum(), model="hybrid", physics=physics, degree=1, out=tmp_path / "run", **options)
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    terms = ["objective", "log_likelihood", "penalty", "path_kl", "weight_kl"]
    found = {term: events.Scalars(f"train/{term}")[-1].value for term in terms}
    assert found == pytest.approx(pinned(f"objective_{objective}_{rollout}", found), rel=1e-3)


def test_a_posterior():
    summary = hs.fit(van_der_pol(), likelihood="trapezoid").posterior(draws=150, chains=1).summary()
    pin = pinned("posterior", {name: (row["mean"], row["sd"]) for name, row in summary.iterrows()})
    assert list(summary.index) == list(pin)
    for name, (mean, sd) in pin.items():  # about four Monte Carlo errors of a difference
        assert summary.loc[name, "mean"] == pytest.approx(mean, abs=0.5 * sd), name
        assert summary.loc[name, "sd"] == pytest.approx(sd, rel=0.4), name
