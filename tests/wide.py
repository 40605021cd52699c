"""Wide series with a known state behind them."""

import numpy as np
from scipy.linalg import expm

import hybridsde as hs

DT, DAMPING, FREQUENCY, ERROR = 0.1, 0.1, 2.0, 0.2
STEP = expm(DT * np.array([[-DAMPING, FREQUENCY], [-FREQUENCY, -DAMPING]]))
MIXING = np.random.default_rng(0).normal(size=(2, 20))


def oscillator(runs=1, n=3000, seed=0):
    """A noisy oscillator of unit variance from its transition density, mixed into 20 channels; and its states."""
    rng = np.random.default_rng(seed)
    states = rng.normal(size=(runs, n, 2))
    for k in range(1, n):
        states[:, k] = states[:, k - 1] @ STEP.T + np.sqrt(1 - np.exp(-2 * DAMPING * DT)) * states[:, k]
    return hs.Series(states @ MIXING + ERROR * rng.normal(size=(runs, n, 20)), dt=DT), states


def rhythm(paces, n=120, seed=0):
    """A cycle of two harmonics in 12 channels. Each run has its own pace and phase."""
    rng = np.random.default_rng(seed)
    phases = rng.uniform(0, 2 * np.pi, (len(paces), 1)) + np.outer(paces, FREQUENCY * DT * np.arange(n))
    waves = np.stack([np.cos(phases), np.sin(phases), np.cos(2 * phases) / 3, np.sin(2 * phases) / 3], axis=-1)
    mixed = waves @ np.random.default_rng(1).normal(size=(4, 12))
    return hs.Series(mixed + 0.01 * rng.normal(size=mixed.shape), dt=DT)


def trials(fit, series, horizon, paths=40):
    """Forecasts of each run from its first three rows."""
    return [
        (fit.forecast(hs.Series(x[:3], t=t[:3]), t[3 : 3 + horizon], paths), x[3 : 3 + horizon])
        for t, x in zip(series.t, series.values, strict=True)
    ]
