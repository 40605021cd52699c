"""What the neural residual adds, and what it leaves alone.

python -m scripts.residual [--seeds 5] [oscillator] [rate]
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product
from typing import Any

import numpy as np

import hybridsde as hs
from hybridsde.analysis.metrics import forecast_metrics
from hybridsde.datasets.system import System
from scripts.trials import in_parallel, print_table

OSCILLATOR = System({"x": "y", "y": "-4*x - 0.3*y + 1.5*exp(-4*x**2)*sin(3*y)"}, noise=[0.2, 0.8], dt=0.02, n=20_000)
ORNSTEIN_UHLENBECK = System({"x": "-x"}, dt=0.05, n=40_000)
HORIZON, FORECASTS = 25, 100


def oscillator_trial(rows: int, model: str, seed: int) -> tuple[float, float, float]:
    """The RMS drift error and the coverage of 90% bands on a fresh run, and the network's share of the drift."""
    physics = None if model == "neural" else hs.Physics({"x": "y", "y": "-4*x"})
    fit = hs.fit(replace(OSCILLATOR, n=rows, seed=seed).sample(), model=model, physics=physics, seed=seed)
    fresh, truth = replace(OSCILLATOR, seed=seed + 10_000).sample(), OSCILLATOR.model
    x, t = fresh.values[0], fresh.t[0]
    errors = fit.drift(x) - truth.drift(np.vstack([x.T, t]), truth.values).T
    starts = range(1, len(t) - HORIZON, len(t) // FORECASTS)
    forecasts = [
        (fit.forecast(hs.Series(x[k - 1 : k], t=t[k - 1 : k]), t[k : k + HORIZON], 100, k), x[k : k + HORIZON])
        for k in starts
    ]
    return float(np.sqrt(np.mean(errors**2))), forecast_metrics(forecasts)["coverage_90"], network_share(fit)


def rate_trial(model: str, objective: str, seed: int) -> tuple[float, float]:
    """The slope of the learned drift over the data, whose true value is 1, and the network's share."""
    series = replace(ORNSTEIN_UHLENBECK, seed=seed).sample()
    fit, x = hs.fit(series, model=model, objective=objective, seed=seed), series.values[0]
    return -np.polyfit(x[:, 0], fit.drift(x)[:, 0], 1)[0], network_share(fit)


def network_share(fit: hs.Fit) -> float:
    return (fit.result.info.training or {"shares": {}})["shares"].get("network", 0.0)


def oscillator(seeds: range, workers: int | None) -> Iterator[dict[str, Any]]:
    cases = list(product([20_000, 2000], ["sparse", "hybrid", "neural"]))
    stream = in_parallel(oscillator_trial, [(*case, seed) for case in cases for seed in seeds], workers)
    for rows, model in cases:
        errors, coverages, shares = np.transpose(list(islice(stream, len(seeds))))
        yield {
            "Rows": f"{rows:,}",
            "Model": model,
            "RMS drift error, median": f"{np.median(errors):.3f}",
            "Range": f"{errors.min():.3f} to {errors.max():.3f}",
            "90% band covers": f"{coverages.mean():.1%}",
            "Network's share, median": f"{np.median(shares):.0%}",
        }


def rate(seeds: range, workers: int | None) -> Iterator[dict[str, Any]]:
    cases = list(product(["neural", "hybrid"], ["pac_bayes", "empirical_bayes"]))
    stream = in_parallel(rate_trial, [(*case, seed) for case in cases for seed in seeds], workers)
    for model, objective in cases:
        rates, shares = np.transpose(list(islice(stream, len(seeds))))
        yield {
            "Model": model,
            "Objective": objective,
            "Rate, median": f"{np.median(rates):.3f}",
            "Range": f"{rates.min():.3f} to {rates.max():.3f}",
            "Network's share, largest": f"{shares.max():.0%}",
        }


def main() -> None:
    experiments = {"oscillator": oscillator, "rate": rate}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(experiments))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    for name in arguments.names:
        print_table(experiments[name](range(arguments.seeds), arguments.workers))


if __name__ == "__main__":
    main()
