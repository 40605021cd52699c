"""Whether jumps and memory are recovered, derived intervals cover, and `hs.compare` finds the true noise law.

python -m scripts.analysis [jumps] [memory] [derived] [laws] [--seeds N] [--first-seed 0] [--treasury FILE]
"""

import argparse
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

import hybridsde as hs
from hybridsde.datasets.system import System
from scripts.trials import in_parallel, print_table
from tests.finding_cases import DOUBLE_WELL, jumping, relaxing, remembering, true_passage_time

Rows = Iterator[dict[str, object]]

LAWS = {"Ornstein–Uhlenbeck": "s", "Square root": "s*sqrt(x)", "Proportional": "s*x"}
REVERTING = hs.Physics({"x": "a - k*x"}, {"a": None, "k": None})
JUMPS = {"G[x]": 1, "jump_rate[x]": 0.4, "jump_mean[x]": 0.5, "jump_sd[x]": 1.2}


def is_near(fit: hs.Fit, truth: dict[str, float]) -> bool:
    """Whether each parameter, or term as in `x**3`, was found, and is within three standard errors of the truth."""
    terms = fit.terms.set_index("term").rename(columns={"coefficient": "value"})
    found = pd.concat([fit.parameters, terms]).reindex(list(truth))
    return bool(np.all(np.abs(found.value - list(truth.values())) < 3 * found.stderr))


def jumps_found(has_jumps: bool, error: float, seed: int) -> bool:
    """Whether the jumps are recovered, or none are reported where there are none."""
    rng = np.random.default_rng(seed)
    x = (jumping if has_jumps else relaxing)(rng)
    fit = hs.fit(hs.Series(x + error * rng.normal(size=len(x)), dt=0.05), jumps=True)
    return is_near(fit, JUMPS) if has_jumps else fit.parameters.value["jump_rate[x]"] == 0


def jumps(seeds: range, workers: int | None) -> Rows:
    """The table of jumps."""
    for has_jumps, error in [(True, 0), (True, 0.2), (False, 0)]:
        right = sum(in_parallel(jumps_found, [(has_jumps, error, seed) for seed in seeds], workers))
        yield {"Jumps": "yes" if has_jumps else "no", "Measurement error": error, "Right": f"{right}/{len(seeds)}"}


def memory_found(drift: str, time: float, error: float, seed: int) -> bool:
    """Whether the memory time, G and the rate are recovered. A long memory needs the bound to tell it from the rate."""
    x = remembering(seed, time, drift, noise=2)
    series = hs.Series(x + error * np.random.default_rng(seed).normal(size=len(x)), dt=0.05)
    truth = {"memory_time[x]": time, "G[x]": 2}
    if drift != "-x":
        return is_near(hs.fit(series, memory=1), truth | {"x": 1, "x**3": -1})
    physics = hs.Physics({"x": "-k*x"}, {"k": None}, bounds={"k": (0.6 if time > 1 else 0, None)})
    return is_near(hs.fit(series, model="physics", physics=physics, memory=1), truth | {"k": 1})


def memory(seeds: range, workers: int | None) -> Rows:
    """The table of memory times."""
    for case in [("-x", 0.3, 0), ("-x", 0.3, 0.1), ("-x", 3, 0), ("x - x**3", 0.15, 0), ("x - x**3", 1.5, 0)]:
        right = sum(in_parallel(memory_found, [(*case, seed) for seed in seeds], workers))
        yield dict(zip(["Drift", "Memory time", "Measurement error"], case, strict=True)) | {
            "Right": f"{right}/{len(seeds)}"
        }


def covered(seed: int) -> dict[str, bool]:
    """Whether each 95% interval of a double well holds the true value."""
    fit = hs.fit(replace(DOUBLE_WELL, seed=seed).sample())
    table, time = fit.fixed_points(), fit.passage_time(-1, 1)
    found = {
        "Passage time from −1 to 1": time.low < true_passage_time(lambda x: x**2 / 2 - x**4 / 4, 0.7, -1, 1) < time.high
    }
    if len(table) != 3:
        return found
    inside = np.abs(table.x - [-1, 0, 1]) <= 1.96 * table.x_stderr + 1e-9
    found |= dict(zip(["Left well", "Top", "Right well"], inside, strict=True))
    return found | {"Left barrier": abs(table.barrier[0] - 0.25) < 1.96 * table.barrier_stderr[0]}


def derived(seeds: range, workers: int | None) -> Rows:
    """The table of coverages."""
    trials = pd.DataFrame(in_parallel(covered, [(seed,) for seed in seeds], workers))
    for name, column in trials.items():
        yield {"Quantity": name, "Covered": f"{column.eq(True).sum()}/{len(seeds)}"}


def fits_by_law(series: hs.Series) -> dict[str, hs.Fit]:
    """A linear drift under each noise law."""
    laws = {name: hs.Physics({"x": law}, {"s": None}) for name, law in LAWS.items()}
    return {name: hs.fit(series, model="physics", physics=REVERTING, noise=law) for name, law in laws.items()}


def ranked_first(truth: str, seed: int) -> str:
    """The best law for 2,000 rows that were made with `truth`."""
    system = System({"x": "1 - x"}, noise=LAWS[truth].replace("s", "0.3", 1), start=1, n=2000, dt=0.05, substeps=8)
    return str(hs.compare(fits_by_law(replace(system, seed=seed).sample())).index[0])


def laws(seeds: range, workers: int | None) -> Rows:
    """The table of rankings."""
    for truth in LAWS:
        firsts = list(in_parallel(ranked_first, [(truth, seed) for seed in seeds], workers))
        yield {"True noise": truth, "Ranked first": f"{firsts.count(truth)}/{len(seeds)}"}


def treasury(path: str) -> Rows:
    """The laws ranked on the first 80% of the business days, and their forecasts of the rest, 20 days ahead."""
    rate = pd.read_csv(path).Rate.to_numpy(float)
    earlier, later = (hs.Series(part, dt=1 / 250) for part in np.split(rate, [int(0.8 * len(rate))]))
    with warnings.catch_warnings(action="ignore", category=hs.FitWarning):
        fits = fits_by_law(earlier)
    for name, row in hs.compare(fits).iterrows():
        scores = fits[str(name)].backtest(later, 20).loc[20]
        yield {
            "Noise": name,
            "ΔBIC": f"{row.delta_bic:.0f}",
            "RMSE": f"{scores.mse**0.5:.3f}",
            "Persistence": f"{scores.persistence_mse**0.5:.3f}",
            "CRPS": f"{scores.crps:.3f}",
            "Coverage of 90%": f"{scores.coverage_90:.2f}",
            "Findings": row.findings,
        }


TABLES: dict[str, tuple[Callable[[range, int | None], Rows], int]] = {
    "jumps": (jumps, 20),
    "memory": (memory, 20),
    "derived": (derived, 100),
    "laws": (laws, 20),
}


def main() -> None:
    """Print the tables that the command names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*")
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--treasury")
    arguments = parser.parse_args()
    if arguments.treasury:
        print_table(treasury(arguments.treasury))
    for table, seeds in map(TABLES.__getitem__, arguments.tables or ([] if arguments.treasury else TABLES)):
        first = arguments.first_seed
        print_table(table(range(first, first + (arguments.seeds or seeds)), arguments.workers))


if __name__ == "__main__":
    main()
