"""How often 95% intervals cover the true coefficients, and what NUTS costs.

python -m scripts.coverage [errors] [nuts] [cost] [--sets 200] [--nuts-sets 40]

The terms are selected as usual, and a true term that was not selected counts as not covered.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product
from typing import Any

import numpy as np
import pandas as pd

import hybridsde as hs
from hybridsde.datasets.system import System
from scripts.recovery import EULER
from scripts.trials import in_parallel, print_table, true_coefficients
from tests.cases import measurement

VAN_DER_POL = System("van_der_pol", {"mu": 2}, noise=0.5, start=[2, 0], n=2000, dt=0.02)
SQUARE_ROOT = System({"x": "1 - x"}, noise="0.9*sqrt(x)", start=1, n=4000, dt=0.05)
POWER_LAW = hs.Physics({"x": "sigma*x**beta"}, {"sigma": None, "beta": None})
MEASUREMENT_SD = 0.05
SYSTEMS: dict[str, tuple[System, Any, dict[str, float]]] = {
    "Van der Pol": (VAN_DER_POL, "diagonal", {"G[x]": 0.5, "G[y]": 0.5}),
    "Square root": (SQUARE_ROOT, POWER_LAW, {"sigma": 0.9, "beta": 0.5}),
}
LIKELIHOODS = ["euler", "trapezoid", "filter"]


def trial(name: str, likelihood: str, nuts: bool, seed: int) -> tuple[list[bool], list[bool]]:
    """Whether each coefficient is covered, and each parameter of the noise."""
    system, noise, parameters = SYSTEMS[name]
    series = replace(system, seed=seed, **(EULER if likelihood == "euler" else {})).sample()
    if likelihood == "filter":
        series = measurement(MEASUREMENT_SD)(series, np.random.default_rng([seed, 1]))
    fit = hs.fit(series, likelihood=likelihood, noise=noise)
    if nuts:
        table = fit.posterior(400, 1, seed).summary()
        low, high = table["2.5%"], table["97.5%"]
    else:
        terms = fit.terms.set_index("d" + fit.terms.state + ": " + fit.terms.term).rename(
            columns={"coefficient": "value"}
        )
        table = pd.concat([terms, fit.parameters])
        low, high = table.value - 1.96 * table.stderr, table.value + 1.96 * table.stderr

    def covered(truth: dict[str, float]) -> list[bool]:
        return [key in low and bool(low[key] <= value <= high[key]) for key, value in truth.items()]

    return covered({f"d{s}: {term}": value for (s, term), value in true_coefficients(system).items()}), covered(
        parameters
    )


def coverage(nuts: bool, sets: int, workers: int | None) -> Iterator[dict[str, object]]:
    cases = list(product(["Van der Pol"] if nuts else SYSTEMS, LIKELIHOODS))
    results = in_parallel(trial, [(*case, nuts, seed) for case in cases for seed in range(sets)], workers)
    for name, likelihood in cases:
        terms, noise = map(np.mean, zip(*islice(results, sets), strict=True))
        yield {
            "System": name,
            "Likelihood": likelihood,
            "Intervals": "NUTS" if nuts else "standard errors",
            "Data sets": sets,
            "Coefficients covered": f"{terms:.1%}",
            "Noise parameters covered": f"{noise:.1%}",
        }


def cost() -> Iterator[dict[str, object]]:
    hs.fit(VAN_DER_POL.sample()).posterior(200, 1)  # the imports
    for rows in (5000, 500_000):
        fit = hs.fit(replace(VAN_DER_POL, noise=0.01, n=rows, dt=0.01, **EULER).sample(), likelihood="euler")
        began = time.process_time()
        posterior = fit.posterior(1000, 4)
        yield {
            "Rows": f"{rows:,}",
            "CPU seconds": f"{time.process_time() - began:.0f}",
            "Largest R-hat": f"{posterior.summary().r_hat.max():.4f}",
            "Least ESS": f"{posterior.summary().ess.min():,.0f}",
            "Divergences": posterior.divergences,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", default=["errors", "nuts", "cost"])
    parser.add_argument("--sets", type=int, default=200)
    parser.add_argument("--nuts-sets", type=int, default=40)
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    tables = {
        "errors": coverage(False, arguments.sets, arguments.workers),
        "nuts": coverage(True, arguments.nuts_sets, arguments.workers),
        "cost": cost(),
    }
    for name in arguments.tables:
        print_table(tables[name])


if __name__ == "__main__":
    main()
