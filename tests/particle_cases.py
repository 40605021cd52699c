"""Models with known numbers, and data from them, for the tests and the scripts of bounds and particles."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats
from scipy.linalg import expm
from scipy.signal import lfilter

import hybridsde as hs
from hybridsde.analysis.paths import grid_for
from hybridsde.api.plan import problem_of, search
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


class OneState(NamedTuple):
    """A series with the options of its fit, and the exact ln L of that model from its values."""

    series: hs.Series
    options: dict
    exact: Callable


def small_counts(seed, size, rows=60):
    """Poisson counts of a logistic population of this usual `size`."""
    model = model_of({"N": f"N*(1 - N/{size})"}, {"N": "0.6*N"}, step=0.125, error="poisson")
    series, logs = measured(model, [size], np.arange(rows) / 2, seed)[0], np.log(size) + 0.07 * np.arange(-60, 25)
    densities = stats.poisson.pmf(series.values[0], np.exp(logs))

    def exact(r, K, s):
        drift = np.maximum(r * (1 - np.exp(logs) / K) - s**2 / 2, -(s**2) / 0.07)
        return grid_filter(logs, drift, s + 0 * logs, 0.5, densities, np.eye(85)[60])[0]

    physics, law = hs.Physics({"N": "r*N*(1 - N/K)"}, {"r": None, "K": None}), hs.Physics({"N": "s*N"}, {"s": None})
    given = {"physics": physics, "noise": law, "error": "poisson", "initial": {"N": size}}
    return OneState(series, {"model": "physics"} | given, exact)


def blurred_well(seed, sd, rows=150):
    """A double well, through a sensor with this `sd`."""
    model, grid = model_of({"x": "x - x**3"}, {"x": "0.8"}, measurement_sd=sd), np.linspace(-3, 3, 101)
    series = measured(model, [1], np.arange(rows) * 0.4, seed)[0]
    densities = stats.norm.pdf(series.values[0], grid, sd)

    def exact(a, b, g):
        drift = np.clip(a * grid - b * grid**3, -(g**2) / 0.06, g**2 / 0.06)
        return grid_filter(grid, drift, g + 0 * grid, 0.4, densities, stats.norm.pdf(grid, 1, 0.3))[0]

    given = {"physics": hs.Physics({"x": "a*x - b*x**3"}, {"a": None, "b": None}), "initial": {"x": [1, 0.3]}}
    return OneState(series, {"model": "physics", "measurement_sd": sd} | given, exact)


def near_zero(seed, sd, rows=120):
    """A state with square-root noise that comes near zero, through a sensor with this `sd`. The grid is in √x."""
    model = model_of({"x": "0.5 - x"}, {"x": "0.9*sqrt(x)"}, measurement_sd=sd)
    series, roots = measured(model, [0.5], np.arange(rows) / 2, seed)[0], 0.025 * np.arange(0.5, 100)
    densities = stats.norm.pdf(series.values[0], roots**2, sd)

    def exact(a, b, s):
        drift = np.clip((a - s**2 / 4) / (2 * roots) - b * roots / 2, -10 * s**2, 10 * s**2)
        return grid_filter(roots, drift, s / 2 + 0 * roots, 0.5, densities, np.eye(100)[28])[0]

    physics, law = hs.Physics({"x": "a - b*x"}, {"a": None, "b": None}), hs.Physics({"x": "s*sqrt(x)"}, {"s": None})
    given = {"physics": physics, "noise": law, "measurement_sd": sd, "initial": {"x": roots[28] ** 2}}
    return OneState(series, {"model": "physics"} | given, exact)


def kalman_fit(series, given):
    """Return the estimate that `auto` has before it turns to particles."""
    options = resolve_options(given)
    variables = variables_of(series.names, [], options)
    return search(variables, runs_of(series, variables.columns, ()), options)


def exact_changes(case, kalman):
    """Return how far the exact optimum lies from the `kalman` fit's, in its standard errors, and the change of ln L."""
    model = kalman.model

    def cost(place):
        with np.errstate(all="ignore"):
            return np.nan_to_num(-case.exact(*model.values + model.root @ place), nan=1e9)

    best = optimize.minimize(
        cost, 0 * model.values, method="COBYQA", options={"initial_tr_radius": 0.4, "final_tr_radius": 0.02}
    )
    return model.root @ best.x / model.errors, kalman.score.deviance / 2 - cost(0 * best.x)
