"""Models with known numbers, and data from them, for the tests and the scripts of bounds and particles."""

from dataclasses import replace

import numpy as np
from scipy.linalg import expm
from scipy.signal import lfilter

import hybridsde as hs
from hybridsde.analysis.paths import grid_for
from hybridsde.api.plan import problem_of
from hybridsde.api.resolution import resolve_options
from hybridsde.api.specification import variables_of
from hybridsde.data.run import runs_of
from hybridsde.solvers.compiled.simulation import Members
from hybridsde.solvers.ensemble import Ensemble

SIR = {"S": "-2*S*I/10000", "I": "2*S*I/10000 - I", "R": "I"}
REACTIONS = {
    "S": "-sqrt(2*S*I/10000)*dW_infection",
    "I": "sqrt(2*S*I/10000)*dW_infection - sqrt(I)*dW_recovery",
    "R": "sqrt(I)*dW_recovery",
}


def model_of(drift, noise, step=0.1, stiff=False, columns=None, **given):
    """Build a model from equations without free parameters. By default every state is measured."""
    columns = columns or list(drift)
    options = resolve_options({"model": "physics", "physics": hs.Physics(drift), "noise": hs.Physics(noise)} | given)
    runs = runs_of(hs.Series(np.arange(10.0)[:, None] + np.ones(len(columns)), dt=1, names=columns), columns, ())
    return replace(problem_of(variables_of(columns, (), options), runs, options).blank, step=step, stiff=stiff)


def measured(model, start, t, seed, inputs=None):
    """Simulate the columns along `t` as a series, in steps of a quarter of the model's."""
    model, inputs = replace(model, step=model.step / 4), inputs or {}
    grid = grid_for(model, t, np.column_stack([np.empty((len(t), 0)), *inputs.values()]))
    found = Ensemble(model).measurements(
        Members.at_means(model, np.array([start], float)), grid, np.random.default_rng(seed)
    )
    return hs.Series(found[0, :, : len(model.measured)], t=t, names=model.measured, inputs=inputs or None), found[0]


def grid_filter(grid, drift, noise, dt, densities, start):
    """Return ln L and the smoothed means of one state, from its Fokker–Planck equation on an even `grid`.

    `densities` (rows, grid) are those of the measurements, and `start` is the distribution at the first row.
    """
    h = grid[1] - grid[0]
    rates = np.diag((noise**2 / h + drift)[:-1], 1) + np.diag((noise**2 / h - drift)[1:], -1)
    step = expm((rates - np.diag(rates.sum(axis=1))) * dt / (2 * h))
    total, filtered = 0.0, []
    for density in densities:
        joint = (filtered[-1] @ step if filtered else start / start.sum()) * density
        total, filtered = total + np.log(joint.sum()), [*filtered, joint / joint.sum()]
    later, means = np.ones(len(grid)), []
    for own, density in zip(filtered[::-1], densities[::-1], strict=True):
        means.append(np.average(grid, weights=own * later))
        later = step @ (later * density) / np.max(later * density)
    return total, np.array(means[::-1])


VOLATILITY = {
    "model": "physics",
    "physics": hs.Physics({"x": "0", "h": "-kappa*h"}, {"kappa": None}),
    "noise": hs.Physics({"x": "beta*exp(h/2)", "h": "sigma"}, {"beta": None, "sigma": None}),
    "hidden": ["h"],
}


def volatile(seed, rows, kappa=0.1, beta=0.7, sigma=0.5, substeps=10):
    """Return a series of the model `VOLATILITY`, and its hidden state."""
    rng, keep = np.random.default_rng(seed), np.exp(-kappa / substeps)
    kicks = sigma / np.sqrt(2 * kappa) * rng.normal(size=rows * substeps)
    h = lfilter([1], [1, -keep], np.append(kicks[0], np.sqrt(1 - keep**2) * kicks[1:]))
    x = np.cumsum(beta * np.exp(h / 2) * rng.normal(size=len(h))) / np.sqrt(substeps)
    return hs.Series(x[::substeps], dt=1, names=["x"]), h[::substeps]


OUTBREAK = {
    "model": "physics",
    "physics": hs.Physics(
        {"S": "-beta*S*I/N", "I": "beta*S*I/N - gamma*I"},
        {"beta": None, "gamma": 1, "N": 2000, "rho": None},
        bounds={"beta": (0.1, 10), "rho": (0, 1)},
    ),
    "noise": hs.Physics(
        {"S": "-sqrt(beta*S*I/N)*dW_infection", "I": "sqrt(beta*S*I/N)*dW_infection - sqrt(gamma*I)*dW_recovery"}
    ),
    "observe": {"cases": "rho*gamma*I"},
    "exposure": 1,
    "error": "poisson",
    "initial": {"t": 0, "S": 1999, "I": 1},
}


def outbreak(seed, beta=1.6, rho=0.3, rows=30):
    """Return the reported recoveries of whole people, by Gillespie's method, in an outbreak that took off."""
    rng, recoveries = np.random.default_rng(seed), []
    while len(recoveries) < 100:
        t, susceptible, infectious, recoveries = 0.0, 1999, 1, []
        while infectious:
            rate = beta * susceptible / 2000
            t += rng.exponential(1 / (infectious * (rate + 1)))
            is_infection = rng.random() < rate / (rate + 1)
            susceptible, infectious = susceptible - is_infection, infectious + 2 * is_infection - 1
            recoveries += [] if is_infection else [t]
    cases = rng.binomial(np.histogram(recoveries, np.arange(rows + 1))[0], rho)
    return hs.Series(cases.astype(float), t=np.arange(1.0, rows + 1), names=["cases"])
