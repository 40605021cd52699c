"""Data with a known truth, and ways to compare a fit with it."""

from dataclasses import replace

import numpy as np

import hybridsde as hs
from hybridsde.datasets.system import System

FINDINGS = r"ignore:.*\[\w+\]$"  # for fits that are meant to be wrong
LORENZ = System("lorenz", {"sigma": 10, "rho": 28, "beta": 8 / 3}, start=[1, 1, 28])
FRICTION = System({"x": "y", "y": "-4*sin(x) - 0.5*tanh(5*y)"}, noise=[0.05, 0.5], n=20_000, dt=0.02, substeps=8)
LORENZ_TERMS = {
    ("x", "x"): -10,
    ("x", "y"): 10,
    ("y", "x"): 28,
    ("y", "y"): -1,
    ("y", "x*z"): -1,
    ("z", "z"): -8 / 3,
    ("z", "x*y"): 1,
}


def lorenz(**keys):
    return replace(LORENZ, **keys).sample()


def sampled(equations, **keys):
    return System(equations, **{"substeps": 8} | keys).sample()


def exact_ou(rate=1.0, noise=1.0, n=5000, dt=0.05, seed=0, t=None):
    """An Ornstein–Uhlenbeck process from its transition density, with no code of the package."""
    rng = np.random.default_rng(seed)
    t = np.arange(n) * dt if t is None else t
    sd = noise / np.sqrt(2 * rate)
    x = [sd * rng.normal()]
    for decay in np.exp(-rate * np.diff(t)):
        x.append(decay * x[-1] + sd * np.sqrt(1 - decay**2) * rng.normal())
    return hs.Series(np.array(x), t=t)


def coefficients(fit):
    return {(row.state, row.term): row.coefficient for row in fit.terms.itertuples()}


def assert_recovers(fit, truth, errors=4):
    assert set(coefficients(fit)) == set(truth)
    for row in fit.terms.itertuples():
        assert abs(row.coefficient - truth[row.state, row.term]) < errors * row.stderr, row


def assert_parameters(fit, truth, errors=4):
    for name, true in truth.items():
        value, stderr = fit.parameters.loc[name]
        assert abs(value - true) < errors * stderr, (name, value, stderr)


def measurement(sd, rows=1, cells=1, states=None):
    """A function of (series, rng) that measures the first states with error, and keeps these shares of the data."""

    def measure(series, rng):
        kept = rng.random(len(series.t[0])) < rows
        values = series.values[0][kept, :states]
        values = np.where(rng.random(values.shape) < cells, values + sd * rng.normal(size=values.shape), np.nan)
        return hs.Series(values, t=series.t[0][kept])

    return measure


def blurred(series, sd, rows=1, cells=1, states=None, seed=1):
    return measurement(sd, rows, cells, states)(series, np.random.default_rng(seed))
