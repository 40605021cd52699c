"""The default fit on problems drawn at random: how often it is exact, confidently wrong, and within its own bands.

python -m scripts.gauntlet [--problems 300] [--first-seed 0] [--by family] [--each] [--csv FILE] [SEED ...]

A seed draws a system, its parameters, the length and the step of its record, units, offsets and a sensor. Judge a
change on seeds that it was not tuned on. The data is simulated here, with no code of the package.

All errors are of the drift, at the true states of the rows.

exact: the fit has precisely the true terms. It is asked of polynomial systems whose origin has not been moved.
confidently wrong: for some state, the RMS error is over 5% of the drift's RMS, and over three times that of `drift_sd`.
silent: confidently wrong, and with no warning.
coverage: the share of rows and states at which the truth lies within 1.96 `drift_sd`, averaged over the problems.
"""

import argparse
import math
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import sympy

import hybridsde as hs
from scripts.trials import in_parallel, likelihood_of, print_table

Range = tuple[float, float]

NAMES = "xyz"
SUBSTEPS = 8
SENSORS = {"exact": 0.35, "normal": 0.35, "proportional": 0.1, "outliers": 0.1, "gaps": 0.1}
SCORED_ROWS = 400


@dataclass(frozen=True)
class Family:
    """Equations in x, y and z, and the ranges from which their constants are drawn.

    Attributes:
        starts: the range of each state's first value.
        noise: the range of G, or of the factor on the state if the noise is `multiplicative`.
        time_scale: about the time in which the state turns a radian, or relaxes.
    """

    equations: list[str]
    constants: Mapping[str, Range]
    starts: list[Range]
    noise: Range
    time_scale: float = 1
    multiplicative: bool = False


UNIT, POSITIVE = (-1.5, 1.5), (0.3, 2.5)
FAMILIES = {
    "relaxation": Family(["-a*x"], {"a": (0.5, 2)}, [(-3, 3)], (0.3, 1)),
    "double well": Family(["a*x - b*x**3"], {"a": (0.6, 1.5), "b": (0.6, 1.5)}, [(-2, 2)], (0.5, 0.9), 0.5),
    "tilted well": Family(["c + a*x - x**3"], {"a": (0.5, 1.5), "c": (0.2, 0.5)}, [(-2, 2)], (0.5, 0.9), 0.5),
    "logistic growth": Family(["a*x - b*x**2"], {"a": (0.7, 1.5), "b": (0.5, 1.5)}, [(0.05, 3)], (0.2, 0.5), 1, True),
    "oscillator": Family(["y", "-a*x - b*y"], {"a": (0.7, 2), "b": (0.1, 0.7)}, [UNIT] * 2, (0.2, 0.6)),
    "Duffing": Family(["y", "a*x - x**3 - b*y"], {"a": (-1, 1), "b": (0.2, 0.5)}, [(-2, 2)] * 2, (0.3, 0.6), 0.6),
    "Van der Pol": Family(["y", "a*(1 - x**2)*y - x"], {"a": (0.5, 2)}, [(-2, 2)] * 2, (0.1, 0.5), 0.5),
    "Hopf": Family(
        ["a*x - b*y - x*(x**2 + y**2)", "b*x + a*y - y*(x**2 + y**2)"],
        {"a": (0.5, 1.5), "b": (1, 2.5)},
        [UNIT] * 2,
        (0.2, 0.5),
        0.5,
    ),
    "Lotka–Volterra": Family(
        ["a*x - x*y - c*x**2", "x*y - b*y"],
        {"a": (0.8, 1.5), "b": (0.7, 1.3), "c": (0.15, 0.3)},
        [POSITIVE] * 2,
        (0.08, 0.2),
        0.8,
        True,
    ),
    "FitzHugh–Nagumo": Family(
        ["x - x**3/3 - y + c", "a*(x + 0.7 - 0.8*y)"], {"a": (0.1, 0.3), "c": (0.3, 0.8)}, [UNIT] * 2, (0.05, 0.2)
    ),
    "Brusselator": Family(
        ["1 - (b + 1)*x + x**2*y", "b*x - x**2*y"], {"b": (2, 2.8)}, [POSITIVE] * 2, (0.03, 0.1), 0.4
    ),
    "chain": Family(["-a*x", "a*x - b*y", "b*y - c*z"], dict.fromkeys("abc", (0.5, 2)), [(-3, 3)] * 3, (0.2, 0.6), 0.7),
    "Lorenz": Family(
        ["a*(y - x)", "x*(b - z) - y", "x*y - c*z"],
        {"a": (8, 12), "b": (24, 35), "c": (2, 3)},
        [(-10, 10), (-10, 10), (15, 30)],
        (0.5, 4),
        0.1,
    ),
    "Rössler": Family(
        ["-y - z", "x + a*y", "b + z*(x - c)"],
        {"a": (0.1, 0.2), "b": (0.3, 0.8), "c": (3, 4.5)},
        [(-4, 4), (-4, 4), (0.1, 1)],
        (0.01, 0.04),
        0.4,
    ),
    "spinning top": Family(
        ["a*y*z - c*x", "-2*a*x*z - c*y", "a*x*y - c*z"],
        {"a": (0.6, 1.2), "c": (0.2, 0.5)},
        [UNIT] * 3,
        (0.4, 0.8),
        0.5,
    ),
    "pendulum": Family(["y", "-a*sin(x) - b*y"], {"a": (1, 2), "b": (0.3, 0.6)}, [(-2.5, 2.5), UNIT], (0.4, 0.7), 0.8),
    "saturating force": Family(["-a*tanh(b*x)"], {"a": (0.7, 1.5), "b": (1, 3)}, [(-3, 3)], (0.6, 1.1), 0.7),
    "enzyme": Family(
        ["c - a*x/(b + x)"], {"a": (1.5, 2.5), "b": (0.4, 1), "c": (0.7, 1)}, [(0.1, 5)], (0.2, 0.4), 1, True
    ),
    "Gompertz growth": Family(["-a*x*log(x)"], {"a": (0.5, 1.2)}, [(0.05, 3)], (0.2, 0.5), 1, True),
    "toggle switch": Family(
        ["a/(1 + y**2) - x", "a/(1 + x**2) - y"], {"a": (2, 3)}, [POSITIVE] * 2, (0.15, 0.3), 1, True
    ),
    "saturating predator": Family(
        ["x - x**2/a - x*y/(1 + x)", "x*y/(1 + x) - b*y"],
        {"a": (2.5, 3.5), "b": (0.45, 0.55)},
        [POSITIVE] * 2,
        (0.05, 0.12),
        1.5,
        True,
    ),
    "quadratic drag": Family(
        ["y", "-a*x - b*y*Abs(y)"], {"a": (0.7, 2), "b": (0.2, 0.6)}, [(-2, 2)] * 2, (0.3, 0.7), 0.8
    ),
    "neurons": Family(
        ["-x + a*tanh(x) - b*tanh(y)", "-y + b*tanh(x)"], {"a": (1.5, 2.5), "b": (1, 2)}, [(-2, 2)] * 2, (0.2, 0.5), 0.8
    ),
}


@dataclass(frozen=True)
class Problem:
    """A drawn data set and its truth.

    Attributes:
        states, drift: the true values at some of the rows, (rows, d), in the data's units.
        terms: the true terms by state; None unless they are monomials in the data's variables.
        facts: how it was drawn.
    """

    series: hs.Series
    states: np.ndarray
    drift: np.ndarray
    terms: set[tuple[str, str]] | None
    facts: dict[str, Any] = field(default_factory=dict)


def log_uniform(rng: np.random.Generator, low: float, high: float, size: int | None = None) -> Any:
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def simulated(
    drift: Callable[..., list[float]], family: Family, noise: float, dt: float, rows: int, rng: np.random.Generator
) -> np.ndarray:
    """One run by Heun's steps, (rows, d). Multiplicative noise is taken at the start of a step, as Itô has it."""
    state, step, path = [rng.uniform(*bounds) for bounds in family.starts], dt / SUBSTEPS, []
    for draws in (noise * math.sqrt(step) * rng.normal(size=(rows, SUBSTEPS, len(state)))).tolist():
        path.append(state)
        for draw in draws:
            kicks = [h * w for h, w in zip(state, draw, strict=True)] if family.multiplicative else draw
            slope = drift(*state)
            ahead = drift(*(h + step * f + w for h, f, w in zip(state, slope, kicks, strict=True)))
            state = [h + step * (f + g) / 2 + w for h, f, g, w in zip(state, slope, ahead, kicks, strict=True)]
    return np.array(path)


def measured(states: np.ndarray, sensor: str, rng: np.random.Generator) -> np.ndarray:
    """What a sensor reads of `states` (runs, rows, d)."""
    spread, errors = states.std(axis=(0, 1)), log_uniform(rng, 0.005, 0.15) * rng.normal(size=states.shape)
    if sensor == "exact":
        return states
    if sensor == "proportional":
        return states * (1 + errors / 2)
    readings = states + spread * errors
    if sensor == "outliers":
        readings += spread * rng.normal(0, 3, states.shape) * (rng.random(states.shape) < log_uniform(rng, 0.003, 0.03))
    if sensor == "gaps":
        readings[rng.random(states.shape) < rng.uniform(0.05, 0.3)] = np.nan
    return readings


def drawn(seed: int) -> Problem:
    """The problem of a seed: one long record, or a few quieter runs from scattered starts."""
    rng = np.random.default_rng([seed, 2026])
    name = list(FAMILIES)[rng.integers(len(FAMILIES))]
    family, constants = FAMILIES[name], {key: rng.uniform(*ends) for key, ends in FAMILIES[name].constants.items()}
    symbols, d = sympy.symbols(list(NAMES[: len(family.equations)])), len(family.equations)
    equations = [sympy.sympify(text, constants) for text in family.equations]  # the text is this script's own
    drift = sympy.lambdify(symbols, equations, "math")
    noise, dt = rng.uniform(*family.noise), family.time_scale * log_uniform(rng, 0.03, 0.3)
    runs, rows = 1, int(log_uniform(rng, 300, 6000))
    if rng.random() < 0.3:
        runs, rows, noise = int(rng.integers(3, 9)), int(rng.integers(40, 150)), noise * log_uniform(rng, 0.02, 0.5)
    states = np.array([simulated(drift, family, noise, dt, rows, rng) for _ in range(runs)])
    sensor = str(rng.choice(list(SENSORS), p=list(SENSORS.values())))
    readings = measured(states, sensor, rng)
    is_rescaled, is_shifted = rng.random() < 0.5, rng.random() < 0.3
    units, clock = (log_uniform(rng, 1e-3, 1e3, d), log_uniform(rng, 1e-2, 1e3)) if is_rescaled else (np.ones(d), 1)
    offsets = is_shifted * states.std(axis=(0, 1)) * log_uniform(rng, 0.5, 3000, d) * rng.choice([-1, 1, 1], d)
    scored = rng.permutation(states.reshape(-1, d))[:SCORED_ROWS]
    terms = None
    if all(row.is_polynomial(*symbols) for row in equations) and not is_shifted:
        rows_of = zip(NAMES, equations, strict=False)
        terms = {(state, str(term)) for state, row in rows_of for term in row.expand().as_coefficients_dict()}
    facts = {"family": name, "sensor": sensor, "origin": "moved" if is_shifted else "natural"}
    return Problem(
        hs.Series(list((readings + offsets) * units), dt=dt * clock, names=list(NAMES[:d])),
        (scored + offsets) * units,
        np.array([drift(*row) for row in scored]) * units / clock,
        terms,
        facts | {"runs": runs, "rows": runs * rows},
    )


def rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(values**2, axis=0))


def judged(fit: hs.Fit, problem: Problem) -> dict[str, Any]:
    """The scores of a fit. One that depends on time is taken at times spread over the record."""
    t = np.resize(problem.series.t[0][:: len(problem.series.t[0]) // SCORED_ROWS + 1], len(problem.states))
    errors, sds = fit.drift(problem.states, t) - problem.drift, fit.drift_sd(problem.states, t)
    shares, in_sds = rms(errors) / rms(problem.drift), rms(errors) / np.maximum(rms(sds), 1e-300)
    found = {(row.state, row.term) for row in fit.terms.itertuples()}
    return {
        "exact": np.nan if problem.terms is None else float(found == problem.terms),
        "wrong": bool(np.any(~(shares <= 0.05) & ~(in_sds <= 3))),
        "coverage": float(np.mean(np.abs(errors) <= 1.96 * sds)),
        "error": float(shares.max()),
        "sds": float(in_sds.max()),
        "likelihood": likelihood_of(fit),
        "terms": "; ".join(f"{state}: {', '.join(own.term)}" for state, own in fit.terms.groupby("state")),
    }


def trial(seed: int) -> dict[str, Any]:
    """Fit one problem at the defaults. A fit that is refused counts as wrong, with a warning."""
    problem = drawn(seed)
    began = time.process_time()
    with warnings.catch_warnings(record=True, action="always", category=hs.FitWarning) as issued:
        try:
            fit = hs.fit(problem.series)
        except (hs.FitError, hs.DataError) as error:
            refused = {"wrong": True, "warned": True, "coverage": 0.0, "terms": str(error)}
            return {"seed": seed} | problem.facts | refused | {"seconds": time.process_time() - began}
    warned = any(issubclass(each.category, hs.FitWarning) for each in issued or [])
    facts = problem.facts | {"warned": warned, "seconds": time.process_time() - began}
    return {"seed": seed} | facts | judged(fit, problem)


def summary(name: str, trials: pd.DataFrame) -> dict[str, object]:
    return {
        "Problems": name,
        "Count": len(trials),
        "Exact": f"{trials.exact.sum():.0f}/{trials.exact.count()}",
        "Confidently wrong": f"{trials.wrong.sum()} ({trials.wrong.mean():.1%})",
        "Silent": f"{(silent := trials.wrong & ~trials.warned).sum()} ({silent.mean():.1%})",
        "Coverage": f"{trials.coverage.mean():.1%}",
        "Median error": f"{trials.error.median():.1%}",
        "Warned": trials.warned.sum(),
        "CPU seconds, median": f"{trials.seconds.median():.2f}",
        "Mean": f"{trials.seconds.mean():.2f}",
        "Longest": f"{trials.seconds.max():.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("seeds", nargs="*", type=int, help="only these problems")
    parser.add_argument("--problems", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--by", nargs="+", default=[], choices=["family", "sensor", "origin", "likelihood"])
    parser.add_argument("--each", action="store_true", help="print each fit")
    parser.add_argument("--csv", type=Path, help="write a row for each problem to this file")
    parser.add_argument("--workers", type=int)
    given = parser.parse_args()
    seeds, rows = given.seeds or range(given.first_seed, given.first_seed + given.problems), []
    for row in in_parallel(trial, [(seed,) for seed in seeds], given.workers):
        rows.append(row)
        if given.each:
            print(*(f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in row.items()), flush=True)
    trials = pd.DataFrame(rows)
    if given.csv:
        trials.to_csv(given.csv, index=False)
    groups = [(f"{key}: {name}", own) for key in given.by for name, own in trials.groupby(key)]
    print_table(summary(name, own) for name, own in [("all", trials), *groups])


if __name__ == "__main__":
    main()
