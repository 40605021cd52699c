"""What the experiments share: running trials on every core, and printing tables."""

import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import numpy as np

import hybridsde as hs
from hybridsde.analysis import tables
from hybridsde.datasets.system import System

Result = TypeVar("Result")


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


def mean_and_error(values: Sequence[float]) -> str:
    return f"{np.mean(values):.2f} ± {np.std(values, ddof=min(len(values) - 1, 1)) / np.sqrt(len(values)):.2f}"


def coefficients(fit: hs.Fit) -> dict[tuple[str, str], float]:
    return {(row.state, row.term): row.coefficient for row in fit.terms.itertuples()}


def true_coefficients(system: System) -> dict[tuple[str, str], float]:
    return {(row.state, row.term): row.coefficient for row in tables.terms(system.equations).itertuples()}
