"""The residual beside jumps, runs that differ, an exact start, and parameters that the drift shares."""

import numpy as np
import pytest

import hybridsde as hs
from tests.cases import FINDINGS, assert_parameters

pytestmark = pytest.mark.filterwarnings(FINDINGS)
DECAY = hs.Physics({"x": "-k*x"}, {"k": None}, bounds={"k": (0, None)})


def force(x):
    return 2 * np.exp(-4 * (x - 1.5) ** 2)


def paths(rng, starts, rows, noise, rates=1.0, strength=1.0, jump_rate=0.0, dt=0.1):
    """Runs (starts, rows) of dx = (strength force(x) - rates x) dt + noise dW + jumps, by Heun's method."""
    x, step, found = np.array(starts, dtype=float), dt / 5, []
    for _ in range(5 * rows):
        found.append(x)
        increment, slope = noise * np.sqrt(step) * rng.normal(size=len(x)), strength * force(x) - rates * x
        ahead = x + step * slope + increment
        x = x + step * (slope + strength * force(ahead) - rates * ahead) / 2 + increment
        x += (rng.random(len(x)) < jump_rate * step) * rng.normal(1.5, 1, len(x))
    return np.transpose(found[::5])


def hybrid(runs, dt=0.1, **options):
    return hs.fit(hs.Series(list(runs), dt=dt), model="hybrid", degree=1, trainer={"max_steps": 3}, **options)


def assert_finds_the_force(fit, x, strength=1.0):
    """The error is within the bands, and under half of what the best line leaves."""
    x = x.ravel()
    errors, left = fit.drift(x)[:, 0] + x - strength * force(x), np.polyfit(x, strength * force(x), 1, full=True)[1]
    assert np.sum(errors**2) < left / 4
    assert np.mean((errors / fit.drift_sd(x)[:, 0]) ** 2) < 4


def test_beside_jumps():
    x = paths(np.random.default_rng(1), [0], 2000, 0.4, jump_rate=0.5, dt=0.05)
    fit = hybrid(x, 0.05, physics=hs.Physics({"x": "-x"}), jumps=True)
    assert_finds_the_force(fit, x)
    assert_parameters(fit, {"G[x]": 0.4, "jump_rate[x]": 0.5, "jump_mean[x]": 1.5, "jump_sd[x]": 1})


def test_beside_runs_that_differ():
    rng = np.random.default_rng(2)
    rates = np.exp(0.3 * rng.normal(size=12))
    x = paths(rng, rng.uniform(2, 5, 12), 40, 0.3, rates)
    fit = hybrid(x, physics=DECAY, vary=["k"], measurement_sd=0)
    assert_finds_the_force(fit, x)
    assert_parameters(fit, {"k": 1, "sd[k]": 0.3, "G[x]": 0.3})
    own = fit.run_parameters  # the residual's slope may shift them all alike
    assert np.all(np.abs(own["k"] - rates - np.mean(own["k"] - rates)) < 4 * own["stderr[k]"])


def test_in_an_ode_from_an_exact_start():
    rng = np.random.default_rng(0)
    x = paths(rng, [5, 5], 40, 0, strength=0.3)
    readings = x * rng.lognormal(0, 0.01, x.shape)
    fit = hybrid(readings, physics=DECAY, noise="none", error="lognormal", initial={"x": 5})
    assert_finds_the_force(fit, x, 0.3)
    assert_parameters(fit, {"measurement_sd[x]": 0.01})


@pytest.mark.parametrize("shared_with", ["start", "sensor", "noise"])
def test_a_shared_parameter_is_known_as_well_as_its_other_part_tells(shared_with):
    """The drift alone cannot tell k from the residual's slope, to better than about a third."""
    rng = np.random.default_rng(1)
    x = paths(rng, [4] * 10, 40, 0.3)
    readings = np.stack([x, x], axis=-1) + 0.05 * rng.normal(size=(*x.shape, 2))
    runs, options = {
        "start": (readings[..., 0], {"initial": {"x": "4/k"}}),
        "sensor": (readings, {"observe": {"y": "k*x"}}),
        "noise": (x, {"noise": hs.Physics({"x": "0.3*k"})}),
    }[shared_with]
    fit = hybrid(runs, physics=DECAY, **options)
    assert_finds_the_force(fit, x)
    assert_parameters(fit, {"k": 1})
    expected = {"start": 0.05 / 4 / np.sqrt(10), "sensor": 0.07 / np.linalg.norm(x), "noise": 1 / np.sqrt(2 * x.size)}
    assert fit.parameters.stderr["k"] == pytest.approx(expected[shared_with], rel=0.3)
