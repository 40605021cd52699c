"""Recognise data that was simulated by several Euler steps a sample, as hand-written simulators do.

Such data follows f − (Δt/2m) J f, and a precise fit would report the small terms of J f as findings.
"""

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.increments import Chunk
from hybridsde.inference.least_squares import outside, span
from hybridsde.inference.regression import Regression
from hybridsde.model.model import StateSpaceModel

FEWEST_EXPLAINED = 2  # terms that the lag must make unnecessary
_MINOR = 0.05  # of a state's drift
_LARGEST_LAG = 0.55


def minor_terms(model: StateSpaceModel, sample: Chunk) -> Array:
    """Mark each term that is a small part of its state's drift."""
    terms = model.drift.term_tape(sample.start, model.drift_values)
    wholes = np.abs(model.drift_at(sample.start)).mean(axis=1)[[term.state for term in model.drift.terms]]
    return np.abs(terms).mean(axis=1) * np.abs(model.coefficients) < _MINOR * wholes


def likely_lag(plain: Regression, lagged: Regression, major: Array) -> float | None:
    """Estimate the lag 1/m of a simulator that takes m Euler steps a sample.

    `plain` and `lagged` are regressions with lags of 0 and 1, and the terms of the support `major` are fitted too.
    Returns None if the estimate suits no m.
    """
    variances = np.maximum(plain.unexplained.diagonal() / plain.count, plain.floor)
    targets, effects = (rows / np.sqrt(variances) for rows in (plain.projected, plain.projected - lagged.projected))
    for state, effect in enumerate(effects.T):
        basis = span(np.hstack([plain.slopes(state), plain.design[state][:, np.flatnonzero(major[state])]]))
        effects[:, state] = outside(basis, effect)
    lag = float(np.sum(effects * targets) / max(np.sum(effects**2), 1e-300))
    return lag if 0 < lag < _LARGEST_LAG else None
