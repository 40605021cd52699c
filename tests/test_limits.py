"""Past a limit comes a refusal, before anything large is allocated."""

import tracemalloc

import numpy as np
import pytest

import hybridsde as hs

WALKS = np.random.default_rng(0).normal(size=(300, 50)).cumsum(axis=0)


@pytest.mark.parametrize(
    ("states", "options", "message"),
    [
        (50, {"degree": 5}, "3,478,761 candidate terms.*Lower degree"),
        (1, {"degree": 10**9}, "limit of 64"),
        (1, {"terms": ["sin(x)"] * 2001}, "2,001 terms"),
    ],
)
def test_a_library_past_the_limit(states, options, message):
    series, fit = hs.Series(WALKS[:, :states], dt=1), hs.fit
    tracemalloc.start()
    try:
        with pytest.raises(hs.ConfigError, match=message):
            fit(series, **options)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("keys", "message"), [({"paths": 10**9}, "fewer paths"), ({"substeps": 10**12}, "Lower")])
def test_paths_past_the_limit(lorenz_fit, keys, message):
    with pytest.raises(hs.ConfigError, match=message):
        lorenz_fit.simulate([1, 1, 28], np.arange(100) * 0.01, **keys)


def test_sizes_that_would_exhaust_the_machine(lorenz_fit):
    with pytest.raises(hs.ConfigError, match=r"at most 1,000, not 1,000,000. Lower latent\.size"):
        hs.fit(hs.Series(WALKS, dt=1), model="latent", latent={"size": 10**6})
    with pytest.raises(hs.ConfigError, match="Lower chains"):
        lorenz_fit.posterior(10, chains=10**6)
