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
    "contaminated": lambda mean, rng: (
        mean + np.where(rng.random(mean.shape) < 0.1, 30, 2) * rng.normal(size=mean.shape)
    ),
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


def repeated_doses(seed, subjects=4):
    """Three oral doses; the concentration is measured between them and just before."""
    rng, t = np.random.default_rng(seed), np.array([0, 0.5, 1, 2, 4, 8, 12, 13, 18, 24, 24.5, 25, 27, 30, 36, 48])
    amounts = np.select([t == 0, t == 12, t == 24], [100, 50, 100], np.nan)
    since = np.maximum(t[:, None] - t, 0)
    curve = 1.2 / 1.05 / 20 * (np.exp(-0.15 * since) - np.exp(-1.2 * since)) @ np.nan_to_num(amounts)
    runs = [curve + 0.1 * rng.normal(size=len(t)) for _ in range(subjects)]
    bounds = {"ka": (0.5, None), "ke": (0, 0.5), "V": (0, None)}
    physics = hs.Physics({"gut": "-ka*gut", "c": "ka*gut - ke*c"}, dict.fromkeys(bounds), bounds=bounds)
    options = {"model": "physics", "physics": physics, "noise": "none", "hidden": ["gut"]}
    options |= {"initial": {"gut": 0, "c": 0}, "events": {"gut": "dose/V"}}
    series = hs.Series(runs, t=[t] * subjects, names=["c"], inputs={"dose": [amounts] * subjects})
    return Case(series, options, {"ka": 1.2, "ke": 0.15, "V": 20})


def harvested(seed, rows=600, error=0.0):
    """A level that relaxes to 5, and loses a given share at about every twelfth row."""
    rng, keep = np.random.default_rng(seed), np.exp(-0.1)
    shares, x = rng.uniform(0.2, 0.8, rows) * (rng.random(rows) < 0.08), np.full(rows, 5.0)
    for k in range(rows - 1):
        x[k + 1] = 5 + keep * (x[k] * (1 - shares[k]) - 5) + 0.5 * np.sqrt((1 - keep**2) / 2) * rng.normal()
    series = hs.Series(x + error * rng.normal(size=rows), dt=0.1, inputs={"share": shares})
    options = {"model": "physics", "physics": unknown({"x": "k*(m - x)"}, "k", "m")}
    options["events"] = [{"when": "share > 0", "set": {"x": "x*(1 - share)"}}]
    return Case(series, options, {"k": 1, "m": 5, "G[x]": 0.5})


def assay(seed, subjects=20):
    """A decay of which over a third lies below the limit of 0.5."""
    t = np.array([1, 2, 4, 6, 8, 10, 12, 16, 24.0])
    true = 10 * np.exp(-0.3 * t) * np.random.default_rng(seed).lognormal(0, 0.3, (subjects, len(t)))
    options = {"model": "physics", "physics": unknown({"c": "-k*c"}, "k", "c0"), "noise": "none", "error": "lognormal"}
    options |= {"initial": {"t": 0, "c": "c0"}, "limits": {"c": (0.5, None)}}
    series = hs.Series(list(true * (true > 0.5)), t=t, names=["c"])
    return Case(series, options, {"k": 0.3, "c0": 10, "measurement_sd[c]": 0.3})


def saturated(seed, rows=600):
    """A wandering level, read by a sensor that reaches its ceiling a quarter of the time."""
    rng = np.random.default_rng(seed)
    readings = np.minimum(4 + relaxing(rng, rows, 0.2, 1, 1) + 0.15 * rng.normal(size=rows), 4.5)
    options = {"model": "physics", "physics": unknown({"x": "k*(m - x)"}, "k", "m")}
    return Case(hs.Series(readings, dt=0.2), options, {"k": 1, "m": 4, "G[x]": 1})


def cooling(seed, rows=300):
    """A cup that cools from 80 to 20, read in whole degrees with little other error."""
    t, rng = np.linspace(0, 2400, rows), np.random.default_rng(seed)
    start, time = rng.uniform(78, 82), rng.uniform(550, 650)
    readings = np.round(20 + (start - 20) * np.exp(-t / time) + 0.1 * rng.normal(size=rows))
    options = {"model": "physics", "physics": unknown({"T": "(room - T)/time"}, "room", "time", "start")}
    options |= {"noise": "none", "initial": {"T": "start"}}
    return Case(hs.Series(readings, t=t, names=["T"]), options, {"room": 20, "time": time, "start": start})


def coarse(seed, rows=1000):
    """A wandering level whose steps are a third of the sensor's."""
    readings = np.round(20 + relaxing(np.random.default_rng(seed), rows, 0.1, 0.5, 1))
    options = {"model": "physics", "physics": unknown({"x": "k*(m - x)"}, "k", "m")}
    return Case(hs.Series(readings, dt=0.1), options, {"k": 0.5, "m": 20, "G[x]": 1})


def triplicates(seed, times=150):
    """A wandering level, measured three times at each time."""
    rng = np.random.default_rng(seed)
    readings = np.repeat(4 + relaxing(rng, times, 0.5, 1, 1), 3) + 0.3 * rng.normal(size=3 * times)
    options = {"model": "physics", "physics": unknown({"x": "k*(m - x)"}, "k", "m")}
    series = hs.Series(readings, t=np.repeat(np.arange(times) / 2, 3))
    return Case(series, options, {"k": 1, "m": 4, "G[x]": 1, "measurement_sd[x]": 0.3})


def correlated(seed, subjects=40):
    """An injected dose, where subjects with a large volume also clear it faster."""
    rng, t = np.random.default_rng(seed), np.array([0.5, 1, 2, 4, 6, 9])
    effects = rng.multivariate_normal([0, 0], [[0.09, 0.036], [0.036, 0.04]], subjects)
    runs = [100 / V * np.exp(-CL / V * t) * rng.lognormal(0, 0.1, len(t)) for CL, V in [3, 10] * np.exp(effects)]
    options = {"model": "physics", "physics": unknown({"A": "-CL*A/V"}, "CL", "V"), "noise": "none"}
    options |= {"observe": {"c": "A/V"}, "initial": {"t": 0, "A": 100}, "error": "lognormal", "vary": [["CL", "V"]]}
    truth = {"CL": 3, "V": 10, "sd[CL]": 0.3, "sd[V]": 0.2, "corr[CL,V]": 0.6}
    return Case(hs.Series(runs, t=t, names=["c"]), options, truth)
