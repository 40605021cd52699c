"""What instruments measure of systems with a known truth. The data are made with no code of the package."""

from typing import Any, NamedTuple

import numpy as np
from scipy.signal import lfilter

import hybridsde as hs


class Case(NamedTuple):
    series: hs.Series
    options: dict[str, Any]
    truth: dict[str, float]

    def fit(self, **options):
        return hs.fit(self.series, **self.options | options)


def unknown(equations, *names, **keys):
    """Physics whose parameters are known only to be positive."""
    return hs.Physics(equations, dict.fromkeys(names), bounds=dict.fromkeys(names, (0, None)), **keys)


def relaxing(rng, rows, dt, rate, noise):
    """An Ornstein–Uhlenbeck process about zero, from its transition density."""
    decay, sd = np.exp(-rate * dt), noise / np.sqrt(2 * rate)
    kicks = sd * rng.normal(size=rows) * np.append(1, np.full(rows - 1, np.sqrt(1 - decay**2)))
    return lfilter([1], [1, -decay], kicks)


MEASURE = {
    "normal": lambda mean, rng: mean + 3 * rng.normal(size=mean.shape),
    "proportional": lambda mean, rng: mean * (1 + 0.1 * rng.normal(size=mean.shape)),
    "lognormal": lambda mean, rng: mean * np.exp(0.2 * rng.normal(size=mean.shape)),
    "student": lambda mean, rng: mean + 2 * rng.standard_t(3, size=mean.shape),
    "poisson": lambda mean, rng: rng.poisson(mean),
    "negative_binomial": lambda mean, rng: rng.negative_binomial(10, 10 / (10 + mean)),
}


def growth(error, seed):
    """Logistic growth from an unknown start, at 40 times."""
    t = np.linspace(0, 12, 40)
    measured = MEASURE[error](80 / (1 + 39 * np.exp(-0.8 * t)), np.random.default_rng(seed))
    physics = unknown({"n": "r*n*(1 - n/K)"}, "r", "K", "n0")
    options = {"model": "physics", "physics": physics, "noise": "none", "error": error, "initial": {"n": "n0"}}
    return Case(hs.Series(measured, t=t, names=["n"]), options, {"r": 0.8, "K": 80, "n0": 2})


def wandering(error, seed, rows=400):
    """A level that wanders about 40."""
    rng = np.random.default_rng(seed)
    measured = MEASURE[error](40 + relaxing(rng, rows, 0.2, 1, 11), rng)
    options = {"model": "physics", "physics": unknown({"n": "k*(m - n)"}, "k", "m"), "error": error}
    return Case(hs.Series(measured, dt=0.2, names=["n"]), options, {"k": 1, "m": 40, "G[n]": 11})


def doses(seed, subjects=24):
    """An injected dose that each subject eliminates at a rate of its own. Also returns those rates."""
    rng, t = np.random.default_rng(seed), np.array([0.5, 1, 2, 4, 6, 9])
    rates, amounts = 0.3 * np.exp(0.3 * rng.normal(size=subjects)), rng.uniform(80, 120, subjects)
    runs = [dose / 10 * np.exp(-k * t) + 0.3 * rng.normal(size=len(t)) for k, dose in zip(rates, amounts, strict=True)]
    inputs = {"dose": [np.full(len(t), dose) for dose in amounts]}
    series = hs.Series(runs, t=[t] * subjects, names=["conc"], inputs=inputs)
    options = {"model": "physics", "physics": unknown({"A": "-k*A"}, "k", "V"), "noise": "none", "vary": ["k"]}
    options |= {"observe": {"conc": "A/V"}, "initial": {"t": 0, "A": "dose"}}
    return Case(series, options, {"k": 0.3, "V": 10, "sd[k]": 0.3}), rates


def filmed(share, seed, frames=20_000):
    """A bead that relaxes at 56 /s with G = 1, filmed at 145 Hz with the shutter open for a `share` of each frame."""
    fine = relaxing(np.random.default_rng(seed), 80 * frames, 1 / 145 / 80, 56, 1).reshape(frames, 80)
    return hs.Series(fine[:, : round(80 * share)].mean(axis=1), dt=1 / 145)


def with_outliers(series, share, seed):
    """Errors of 1% of the spread, and in a `share` of the cells of 50 to 300%. Also returns which cells those are."""
    rng, values = np.random.default_rng([seed, 1]), series.values[0]
    is_gross = rng.random(values.shape) < share
    gross = rng.choice([-1, 1], values.shape) * rng.uniform(0.5, 3, values.shape)
    errors = values.std(axis=0) * np.where(is_gross, gross, 0.01 * rng.normal(size=values.shape))
    return hs.Series(values + errors, t=series.t[0], names=series.names), is_gross
