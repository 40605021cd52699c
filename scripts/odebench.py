"""The textbook systems of ODEBench, fitted at the defaults, beside PySINDy if it is installed.

python -m scripts.odebench [--protocol precise suite] [--seeds 1] [--library auto] [--equations] [ID ...]

Each run has 150 rows on t in [0, 10]. The file `odebench.json` is read from $HYBRIDSDE_DATA, or ../shared/data.

precise: both runs, with an error of 0.1% of each state's spread. The score is the drift's root mean square error over
    its own, for the worst state, in the data's box widened by a quarter on each side; where the data is positive the
    box is not widened downwards.
suite: ODEBench's own. The first run, with an error of 5% of the value. The scores are the variance-weighted R² of the
    fitted equation's solution against the true one, from the same start and from the other.
"""

import argparse
import importlib.util
import json
import os
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import sympy
from scipy.integrate import odeint

import hybridsde as hs
from hybridsde.symbolic.notation import to_sympy
from hybridsde.symbolic.parser import parse
from hybridsde.symbolic.tape import Tape
from scripts.trials import in_parallel, print_table

TIMES = np.linspace(0, 10, 150)
_THRESHOLDS = (0.001, 0.01, 0.05, 0.2)

Drift = Callable[[np.ndarray], np.ndarray]  # from states (n, d) to rates (n, d)


@dataclass(frozen=True)
class System:
    """One entry of the file."""

    id: int
    dim: int
    init: list[list[float]]
    equations: list[str]

    @property
    def names(self) -> list[str]:
        """Of the states."""
        return [f"x_{i}" for i in range(self.dim)]

    @cached_property
    def rows(self) -> list[sympy.Expr]:
        """The true drift."""
        return [parse(text.replace("cot(", "1/tan("), self.names) for text in self.equations]

    @property
    def is_polynomial(self) -> bool:
        """Whether every equation is a polynomial of at most degree 3."""
        rows, symbols = map(to_sympy, self.rows), sympy.symbols(self.names)
        return all(row.is_polynomial(*symbols) and sympy.total_degree(row, *symbols) <= 3 for row in rows)

    @cached_property
    def drift(self) -> Drift:
        """The true drift, as a function."""
        tape = Tape(self.rows, sympy.symbols(self.names))
        return lambda states: tape(states.T).T

    @cached_property
    def runs(self) -> np.ndarray:
        """The true solutions, (starts, rows, states)."""
        return np.array([solution(self.drift, start, 1e-11) for start in self.init])

    def measured(self, protocol: str, seed: int) -> list[np.ndarray]:
        """The runs that a method is given."""
        errors = np.random.default_rng([seed, self.id]).normal(size=self.runs.shape)
        if protocol == "precise":
            return list(self.runs + 0.001 * self.runs.std(axis=(0, 1)) * errors)
        return [self.runs[0] * (1 + 0.05 * errors[0])]

    def drift_error(self, drift: Drift) -> float:
        """The score of the protocol `precise`."""
        low, high = self.runs.min(axis=(0, 1)), self.runs.max(axis=(0, 1))
        margin = (high - low) / 4
        box = np.random.default_rng(0).uniform(np.where(low > 0, low, low - margin), high + margin, (2000, self.dim))
        true = self.drift(box)
        return float(np.sqrt(np.mean((drift(box) - true) ** 2, axis=0) / np.mean(true**2, axis=0)).max())

    def r_squared(self, drift: Drift, start: int) -> float:
        """A score of the protocol `suite`; NaN if the solution overflows."""
        true = self.runs[start]
        return float(1 - np.sum((solution(drift, true[0], 1e-6) - true) ** 2) / np.sum((true - true.mean(axis=0)) ** 2))


def systems() -> dict[int, System]:
    """By their numbers."""
    path = Path(os.environ.get("HYBRIDSDE_DATA", "../shared/data")) / "odebench.json"
    return {entry["id"]: System(**entry) for entry in json.loads(path.read_text())}


def solution(drift: Drift, start: Any, tolerance: float) -> np.ndarray:
    """At `TIMES`, or NaN if the solver fails."""

    def rates(state: np.ndarray, _: float) -> np.ndarray:
        return drift(state[None])[0] if np.abs(state).max() < 1e9 else np.full(len(state), np.nan)

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        states, report = odeint(rates, start, TIMES, rtol=tolerance, atol=tolerance / 100, full_output=True)
    return states if report["message"] == "Integration successful." else np.full_like(states, np.nan)


def ours(system: System, runs: list[np.ndarray], library: str) -> tuple[Drift, str]:
    """The default fit, and its equations."""
    fit = hs.fit(hs.Series(runs, t=[TIMES] * len(runs), names=system.names), **{"library": library} if library else {})
    return as_function(fit), "; ".join(str(row.evalf(4)) for row in fit.to_sympy().drift)


def as_function(fit: hs.Fit) -> Drift:
    """The fitted drift, as the printed equations give it. One that depends on time is wrong, and gives NaN."""
    form = fit.to_sympy()
    if form.drift.free_symbols - set(form.states):
        return lambda states: np.full_like(states, np.nan)
    rates = sympy.lambdify(list(form.states), list(form.drift))
    return lambda states: np.column_stack(np.broadcast_arrays(*rates(*states.T), states[:, 0])[:-1])


def sindy(system: System, runs: list[np.ndarray], _: str) -> tuple[Drift, str]:
    """The best of a sweep over libraries, thresholds and derivatives, by BIC of its solutions on the given runs."""
    import pysindy

    def criterion(drift: Drift, terms: int) -> float:
        misfit = np.concatenate([solution(drift, run[0], 1e-4) - run for run in runs])
        score = len(misfit) * np.log(np.mean(misfit**2, axis=0)).sum() + terms * np.log(len(misfit))
        return float(np.nan_to_num(score, nan=np.inf))

    fits = []
    for degree, waves in [(2, False), (3, False), (1, True), (2, True)]:
        for derivative in (pysindy.FiniteDifference(order=4), pysindy.SmoothedFiniteDifference()):
            for threshold in _THRESHOLDS:
                library = pysindy.PolynomialLibrary(degree)
                model = pysindy.SINDy(
                    pysindy.STLSQ(threshold=threshold, alpha=1e-6),
                    library + pysindy.FourierLibrary() if waves else library,
                    derivative,
                ).fit(runs, t=TIMES[1])
                names = [f"x{i}" for i in range(system.dim)]
                terms = [parse(name.replace(" ", "*"), names) for name in model.get_feature_names()]
                tape, table = Tape(terms, sympy.symbols(names)), model.coefficients()
                drift = lambda states, tape=tape, table=table: (table @ tape(states.T)).T  # noqa: E731
                fits.append((criterion(drift, int(np.count_nonzero(table))), drift, "; ".join(model.equations(4))))
    return min(fits, key=lambda fit: fit[0])[1:]


METHODS = {"hybridsde": ours, "PySINDy": sindy}


def trial(method: str, protocol: str, number: int, seed: int, library: str) -> dict[str, Any]:
    """The scores of one fit. A fit that fails scores NaN."""
    system = systems()[number]
    runs, began = system.measured(protocol, seed), time.process_time()
    row = {"method": method, "protocol": protocol, "id": number, "polynomial": system.is_polynomial}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            drift, text = METHODS[method](system, runs, library)
    except (hs.FitError, hs.DataError) as error:
        return row | {"seconds": time.process_time() - began, "equations": str(error)}
    row["seconds"] = time.process_time() - began
    with np.errstate(all="ignore"):
        if protocol == "precise":
            return row | {"error": system.drift_error(drift), "equations": text}
        return row | {"same": system.r_squared(drift, 0), "other": system.r_squared(drift, 1), "equations": text}


def summary(trials: pd.DataFrame) -> Iterator[dict[str, object]]:
    """A row for each method."""

    def share(passed: pd.Series) -> str:
        return f"{passed.sum()}/{len(passed)}" if len(passed) else ""

    for method, own in trials.reindex(columns=list({*trials, "error", "same", "other"})).groupby("method", sort=False):
        precise, suite = own[own.protocol == "precise"], own[own.protocol == "suite"]
        yield {
            "Method": method,
            "Drift within 2%, polynomial": share(precise.error[precise.polynomial] < 0.02),
            "Drift within 2%, others": share(precise.error[~precise.polynomial] < 0.02),
            "R² > 0.9, same start": share(suite.same > 0.9),
            "R² > 0.9, other start": share(suite.other > 0.9),
            "CPU seconds, median": f"{own.seconds.median():.1f}",
            "Longest": f"{own.seconds.max():.1f}",
        }


def main() -> None:
    """Run the trials that the command line names, and print their summary."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    installed = list(METHODS)[: 2 if importlib.util.find_spec("pysindy") else 1]
    parser.add_argument("ids", nargs="*", type=int)
    parser.add_argument("--protocol", nargs="+", choices=["precise", "suite"], default=["precise", "suite"])
    parser.add_argument("--method", nargs="+", choices=installed, default=installed)
    parser.add_argument("--library", default="")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--equations", action="store_true", help="print each fit")
    parser.add_argument("--workers", type=int)
    given = parser.parse_args()
    jobs = [
        (method, protocol, number, seed, given.library)
        for method in given.method
        for protocol in given.protocol
        for number in given.ids or systems()
        for seed in range(given.first_seed, given.first_seed + given.seeds)
    ]
    rows = []
    for row in in_parallel(trial, jobs, given.workers):
        rows.append(row)
        if given.equations:
            scores = " ".join(f"{key} {row[key]:.3g}" for key in ("error", "same", "other", "seconds") if key in row)
            print(f"{row['method']} {row['protocol']} {row['id']}: {scores}: {row['equations']}", flush=True)
    print_table(summary(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()
