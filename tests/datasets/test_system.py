import numpy as np
import pytest

import hybridsde as hs
from hybridsde.cli.config import configs
from hybridsde.datasets.catalogue import SYSTEMS
from hybridsde.datasets.system import System


@pytest.mark.parametrize("name", SYSTEMS)
def test_each_built_in_system_is_recovered(name):
    system = System(**configs("fit", [f"data={name}"])[0]["data"])
    found = hs.fit(system.sample()).result.model
    assert set(found.drift.terms) == set(system.model.drift.terms)


def test_lorenz96_follows_its_formula():
    x = np.random.default_rng(0).normal(size=5)
    model = System("lorenz96", {"forcing": 8}, size=5).model
    found = model.drift.tape(np.append(x, 0)[:, None], model.drift_values)[:, 0]
    np.testing.assert_allclose(found, (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + 8)


def test_divergence_is_an_error():
    with pytest.raises(hs.ConfigError, match="diverged"):
        System({"x": "x**3"}, start=2).sample()


def test_an_example_is_the_system_of_the_command_line_with_some_keys_changed():
    overrides = ["data=lorenz", "+data.n=50", "data.parameters.rho=20", "+data.measurement_sd=0.1"]
    expected = System(**configs("fit", overrides)[0]["data"]).sample()
    found = hs.example("lorenz", n=50, parameters={"rho": 20}, measurement_sd=0.1)
    np.testing.assert_array_equal(found.values[0], expected.values[0])


def test_an_example_adds_its_measurement_error_to_the_same_path():
    exact, measured = (hs.example({"x": "v", "v": "-x"}, n=5000, measurement_sd=sd) for sd in (0, [0.1, 2]))
    assert np.std(measured.values[0] - exact.values[0], axis=0) == pytest.approx([0.1, 2], rel=0.04)


@pytest.mark.parametrize(("system", "keys", "advice"), [("lorentz", {}, "lorenz"), ("lorenz", {"nois": 1}, "noise")])
def test_a_slip_in_an_example_is_named(system, keys, advice):
    with pytest.raises(hs.ConfigError, match=advice):
        hs.example(system, **keys)
