"""What the residual adds, how well its bands hold, what training is worth, and what it leaves alone.

python -m scripts.residual [--seeds 5] [accuracy] [others] [training] [absence] [states]

An error is the RMS error of the drift over the true drift's RMS, on the states of fresh runs. Only `training` runs
Lightning; the other tables stop at the closed form from which it starts.
"""

import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import count, islice, product
from typing import Any, NamedTuple

import numpy as np

import hybridsde as hs
from hybridsde.analysis.forecast import forecast
from hybridsde.analysis.uncertainty import drift_sd
from hybridsde.api.pipeline import prefit
from hybridsde.api.resolution import resolve_options
from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.datasets.system import System
from hybridsde.model.model import StateSpaceModel
from hybridsde.solvers.schemes import Solver
from scripts.trials import in_parallel, run_tables

Table = Iterator[dict[str, Any]]


class Case(NamedTuple):
    system: System
    given: dict[str, str] | None = None
    lowest: float = -np.inf  # a run that falls below it has left the system's domain, and is drawn again


def case(
    x: str, y: str, noise: Any, dt: float, start: Any, given: dict[str, str] | None, lowest: float = -np.inf
) -> Case:
    return Case(System({"x": x, "y": y}, noise=noise, dt=dt, start=start), given, lowest)


_FRICTION = "-4*sin(x) - (0.3 + 0.9*exp(-(y/0.6)**2))*tanh(10*y) - 0.3*y"
FORCES = {
    "predation": case(
        "x*(1 - x/4) - x*y/(1 + x)", "x*y/(1 + x) - 0.5*y", 0.05, 0.1, 1, {"x": "x*(1 - x/4)", "y": "-0.5*y"}, -0.1
    ),
    "gene switch": case("4/(1 + y**4) - x", "3*x**4/(1 + x**4) - y", 0.4, 0.05, 1, {"x": "-x", "y": "-y"}),
    "dry friction": case("y", _FRICTION, [0.05, 1], 0.05, [1, 0], {"x": "y", "y": "-4*sin(x)"}),
    "local force": case(
        "y", "-4*x - 0.3*y + 1.5*exp(-4*x**2)*sin(3*y)", [0.2, 0.8], 0.02, [1, 0], {"x": "y", "y": "-4*x"}
    ),
}
OTHERS = {
    "ripple": Case(System({"x": "-x + 1.5*sin(3*x)"}, dt=0.05)),
    "soft spring, drag": case("y", "-5*tanh(2*x) - 0.8*y*abs(y)", [0.1, 1.5], 0.05, [1, 0], None),
    "neurons": case(
        "1/(1 + exp(2 - 12*x + 10*y)) - x", "1/(1 + exp(5 - 10*x + y)) - y", 0.05, 0.1, 0.3, {"x": "-x", "y": "-y"}
    ),
    "backlash": case("y", "-6*(max(x - 0.5, 0) + min(x + 0.5, 0)) - 0.3*y", [0.05, 0.8], 0.05, [1, 0], {"x": "y"}),
}
POLYNOMIALS = {
    "Ornstein–Uhlenbeck": Case(System({"x": "-x"}, dt=0.05)),
    "double well": Case(System({"x": "x - x**3"}, noise=0.7, dt=0.05)),
    "Van der Pol": case("y", "(1 - x**2)*y - x", 0.3, 0.05, [1, 0], None),
    "Duffing": case("y", "-x - x**3 - 0.3*y", [0.1, 0.8], 0.05, [1, 0], {"x": "y"}),
    "Lorenz": Case(System({"x": "10*(y - x)", "y": "x*(28 - z) - y", "z": "x*y - 8/3*z"}, start=[1, 1, 28])),
}
CASES = FORCES | OTHERS | POLYNOMIALS
ROWS = (300, 3000)
OUTSIDE, STARTS, HORIZON = 4, 8, 20  # standard deviations from the data's mean; forecasts; their steps


def sample(name: str, rows: int, seed: int, error: float = 0.0) -> hs.Series:
    """A run of a case, with a measurement `error` as a share of each state's spread."""
    system, _, lowest = CASES[name]
    for attempt in count():
        try:
            series = replace(system, n=rows, seed=seed + 1000 * attempt, substeps=20).sample()
        except hs.ConfigError:
            continue
        if (x := series.values[0]).min() > lowest:
            break
    noise = error * x.std(axis=0) * np.random.default_rng(seed).normal(size=x.shape)
    return hs.Series(x + noise, t=series.t[0], names=series.names)


@cache
def fresh_points(name: str) -> Array:
    states = np.vstack([sample(name, 3000, 500 + run).values[0][run::15] for run in range(4)])
    return np.vstack([states.T, np.zeros(len(states))])


def options_of(name: str, model: str, **more: Any) -> dict[str, Any]:
    given = CASES[name].given
    return {"model": model, "physics": given and hs.Physics(given), **more}


def closed_form(series: hs.Series, options: dict[str, Any]) -> StateSpaceModel:
    with warnings.catch_warnings(action="ignore", category=hs.FitWarning):
        return prefit(series, resolve_options(options)).estimate.model


def drift_scores(name: str, model: StateSpaceModel) -> tuple[float, float]:
    """The error, and the coverage of 90% bands in the states whose drift the physics does not give whole."""
    points, (system, given, _) = fresh_points(name), CASES[name]
    truth = system.model.drift_at(points)
    errors = model.drift_at(points) - truth
    unknown = [(given or {}).get(state) != row for state, row in dict(system.system).items()]  # type: ignore[arg-type]
    covered = np.abs(errors) <= 1.645 * drift_sd(model, points)
    return float(np.sqrt(np.mean(errors**2) / np.mean(truth**2))), float(covered[unknown].mean())


def coverage_outside(name: str, model: StateSpaceModel, series: hs.Series, seed: int) -> float:
    """Of 90% forecast bands, from starts on an ellipse around the data; only those within the system's domain.

    A forecast that diverges covers nothing.
    """
    (system, _, lowest), x, rng = CASES[name], series.values[0], np.random.default_rng(seed)
    directions = rng.normal(size=(50 * STARTS, x.shape[1]))
    starts = x.mean(axis=0) + OUTSIDE * x.std(axis=0) * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    t, no_inputs, covered = system.dt * np.arange(1, HORIZON + 1), np.empty((HORIZON, 0)), []
    for start in starts[starts.min(axis=1) > max(lowest, 0 if np.isfinite(lowest) else -np.inf)][:STARTS]:
        history = Run(np.zeros(1), start[None], np.empty((1, 0)))
        try:
            low, high = forecast(model, history, t, no_inputs, 128, rng, Solver()).quantile([0.05, 0.95])
        except hs.FitError:
            covered.append(0.0)
            continue
        truth = forecast(replace(system.model, step=system.dt / 4), history, t, no_inputs, 32, rng, Solver())
        covered.append(np.mean((truth.paths >= low) & (truth.paths <= high)))
    return float(np.mean(covered))


def accuracy_trial(name: str, rows: int, seed: int) -> list[float]:
    series = sample(name, rows, seed)
    sparse, neural, hybrid = (closed_form(series, options_of(name, model)) for model in ("sparse", "neural", "hybrid"))
    blurred = closed_form(sample(name, rows, seed, 0.05), options_of(name, "hybrid"))
    errors = [drift_scores(name, model)[0] for model in (sparse, neural, hybrid, blurred)]
    coverages = [drift_scores(name, hybrid)[1], coverage_outside(name, hybrid, series, seed)]
    return [*errors, *coverages, len(hybrid.drift.residuals)]


def accuracy(seeds: range, workers: int | None, cases: dict[str, Case] = FORCES) -> Table:
    cells, medians = list(product(cases, ROWS)), []
    stream = in_parallel(accuracy_trial, [(*cell, seed) for cell in cells for seed in seeds], workers)

    def line(name: str, rows: str, found: Array) -> dict[str, Any]:
        errors = zip(["`sparse`", "`neural`", "`hybrid`", "With 5% error"], found, strict=False)
        shares = zip(["Drift band covers", "Far forecast covers", "Has a residual"], found[4:], strict=True)
        return {"System": name, "Rows": rows} | {k: f"{v:.3f}" for k, v in errors} | {k: f"{v:.0%}" for k, v in shares}

    for name, rows in cells:
        results = np.array(list(islice(stream, len(seeds))))
        medians.append(np.append(np.median(results[:, :4], axis=0), results[:, 4:].mean(axis=0)))
        yield line(name, f"{rows:,}", medians[-1])
    table = np.array(medians)
    yield line("All", "", np.append(np.exp(np.log(table[:, :4]).mean(axis=0)), table[:, 4:].mean(axis=0)))


def others(seeds: range, workers: int | None) -> Table:
    return accuracy(seeds, workers, OTHERS)


VARIANTS: dict[str, dict[str, Any]] = {
    "`pac_bayes`": {},
    "`empirical_bayes`": {"objective": "empirical_bayes"},
    "Weights as trained": {"training": {"window": 1}, "trainer": {"max_steps": 200}},
}


def training_trial(name: str, seed: int) -> list[float]:
    series = sample(name, ROWS[-1], seed)
    errors, seconds = [drift_scores(name, closed_form(series, options_of(name, "hybrid")))[0]], []
    for variant in VARIANTS.values():
        began = time.process_time()
        with warnings.catch_warnings(action="ignore", category=hs.FitWarning):
            errors.append(drift_scores(name, hs.fit(series, **options_of(name, "hybrid", **variant)).result.model)[0])
        seconds.append(time.process_time() - began)
    return [*errors, seconds[0]]


def training(seeds: range, workers: int | None) -> Table:
    stream = in_parallel(training_trial, list(product(FORCES, seeds)), workers)
    for name in FORCES:
        *errors, seconds = np.median(list(islice(stream, len(seeds))), axis=0)
        cells = {label: f"{error:.4f}" for label, error in zip(["Before", *VARIANTS], errors, strict=True)}
        yield {"System": name, **cells, "CPU seconds": f"{seconds:.0f}"}


def absence_trial(name: str, rows: int, seed: int) -> tuple[bool, bool]:
    """Whether `hybrid` has no residual, and whether `sparse` finds as many terms as are missing."""
    series, (system, given, _) = sample(name, rows, seed), CASES[name]
    sparse, hybrid = (closed_form(series, options_of(name, model)) for model in ("sparse", "hybrid"))
    missing = [term for term in system.model.drift.terms if series.names[term.state] not in (given or {})]
    return not hybrid.drift.residuals, set(sparse.drift.terms) == set(missing)


def absence(seeds: range, workers: int | None) -> Table:
    cells = list(product(POLYNOMIALS, ROWS))
    stream = in_parallel(absence_trial, [(*cell, seed) for cell in cells for seed in seeds], workers)
    for name, rows in cells:
        absent, exact = np.transpose(list(islice(stream, len(seeds))))
        yield {
            "System": name,
            "Rows": f"{rows:,}",
            "No residual": f"{absent.sum()} of {len(seeds)}",
            "Where `sparse` is exact": f"{(absent & exact).sum()} of {exact.sum()}",
        }


def states_trial(size: int, model: str, seed: int) -> tuple[float, float, float]:
    """A ring of damped states, each driven by a saturating function of its neighbour."""
    ring = {f"x{i}": f"-x{i} + {(-1) ** (i == 0) * 2}*tanh(3*x{(i - 1) % size})" for i in range(size)}
    system = System(ring, noise=1.5, dt=0.05, n=3000, substeps=10, seed=seed)
    series, began = system.sample(), time.process_time()
    found, states = closed_form(series, {"model": model}), replace(system, seed=500).sample().values[0]
    seconds, points = time.process_time() - began, np.vstack([states.T, np.zeros(len(states))])
    errors = found.drift_at(points) - (truth := system.model.drift_at(points))
    covered = np.mean(np.abs(errors) <= 1.645 * drift_sd(found, points))
    return float(np.sqrt(np.mean(errors**2) / np.mean(truth**2))), float(covered), seconds


def states(seeds: range, workers: int | None) -> Table:
    cells = list(product([5, 20], ["sparse", "neural", "hybrid"]))
    stream = in_parallel(states_trial, [(*cell, seed) for cell in cells for seed in seeds], workers)
    for size, model in cells:
        error, covered, seconds = np.median(list(islice(stream, len(seeds))), axis=0)
        line = {"Error": f"{error:.3f}", "Drift band covers": f"{covered:.0%}", "CPU seconds": f"{seconds:.0f}"}
        yield {"States": size, "Model": f"`{model}`", **line}


if __name__ == "__main__":
    run_tables(__doc__, {each.__name__: (each, 5) for each in (accuracy, others, training, absence, states)})
