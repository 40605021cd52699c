"""What the experiments share: running trials on every core, and printing tables."""

import argparse
import multiprocessing
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import numpy as np
import sympy

import hybridsde as hs
from hybridsde.datasets.catalogue import SYSTEMS
from hybridsde.datasets.system import System

Result = TypeVar("Result")
Table = Callable[[range, int | None], Iterable[Mapping[str, object]]]  # from seeds and workers to rows


def in_parallel(trial: Callable[..., Result], jobs: Sequence[tuple[Any, ...]], workers: int | None) -> Iterator[Result]:
    """`trial(*job)` for each job, in order, each on one thread."""
    os.environ |= {"OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, warnings.simplefilter, ("ignore", hs.FitWarning)) as pool:
        yield from pool.map(trial, *zip(*jobs, strict=True))


def print_table(rows: Iterable[Mapping[str, object]]) -> None:
    """As Markdown, each row as soon as it is known."""
    for number, row in enumerate(rows):
        if number == 0:
            print("\n| " + " | ".join(row) + " |\n" + "|---" * len(row) + "|")
        print("| " + " | ".join(map(str, row.values())) + " |", flush=True)


def run_tables(description: str | None, tables: Mapping[str, tuple[Table, int]]) -> None:
    """The command line of a script: print the tables that it names, or all. Each comes with its usual seeds."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", default=list(tables))
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    given = parser.parse_args()
    for table, seeds in map(tables.__getitem__, given.tables):
        print_table(table(range(given.first_seed, given.first_seed + (given.seeds or seeds)), given.workers))


def mean_and_error(values: Sequence[float]) -> str:
    return f"{np.mean(values):.2f} ± {np.std(values, ddof=min(len(values) - 1, 1)) / np.sqrt(len(values)):.2f}"


def true_drift(system: System) -> dict[str, sympy.Expr]:
    """Each state's drift, multiplied out. The text is the scripts' own, so SymPy may read it."""
    rows = SYSTEMS[system.system](system.size) if isinstance(system.system, str) else system.system
    return {state: sympy.sympify(row, dict(system.parameters)).expand() for state, row in rows.items()}


def true_coefficients(system: System) -> dict[tuple[str, str], float]:
    """By state and term, as `Fit.terms` names them."""
    return {
        (state, str(term)): float(coefficient)
        for state, drift in true_drift(system).items()
        for term, coefficient in drift.as_coefficients_dict().items()
        if coefficient != 0
    }


def likelihood_of(fit: hs.Fit) -> str:
    """As `print(fit)` names it."""
    return re.findall(r"^Likelihood: (\w+)", str(fit), re.MULTILINE)[0]
