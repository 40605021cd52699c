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
