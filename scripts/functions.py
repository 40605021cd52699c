"""Measure how well an unknown function is learned on three systems, and how fast.

python -m scripts.functions [--systems chemostat neuron epidemic] [--variant given] [--method built-in] [--seeds 5]
python -m scripts.functions --c-peptide PATH

The error is the function's RMS error at the rows' true arguments, over its RMS. The method `module` puts a 2 × 32 tanh
network in the function's place, `torch` trains that network by a plain loop, and `distill` prints the formulas.
"""

import argparse
import runpy
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import hybridsde as hs
from hybridsde.api.comparison import log_densities
from hybridsde.arrays import Array
from tests.function_cases import SYSTEMS, Case, System

ADAM_STEPS = 400


def network(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)).double()


def by_plain_torch(system: System, case: Case, seed: int) -> Array:
    """Train by Adam through Runge–Kutta steps, on more and more of the rows. It is told the argument's true range."""
    layers, measured = network(seed), torch.tensor(np.array(case.series.values))
    columns, dt = [list(system.equations).index(name) for name in system.measured], system.t[1] - system.t[0]

    def function(x: Any) -> torch.Tensor:
        raw = layers((torch.as_tensor(x).reshape(-1, 1) - case.arguments.mean()) / case.arguments.std())[:, 0]
        return nn.functional.softplus(raw - 1) if system.positive else raw

    def rates(t: float, h: torch.Tensor) -> torch.Tensor:
        return torch.stack(system.rates(*h, function(system.argument(*h, t))))

    optimiser, substeps = torch.optim.Adam(layers.parameters(), 0.01), int(np.ceil(dt))
    schedule, step = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, ADAM_STEPS), dt / substeps
    for k in range(ADAM_STEPS):
        rows = int(np.clip(2 * k / ADAM_STEPS * len(system.t), 5, len(system.t)))
        path = [torch.tensor(system.starts, dtype=torch.float64).T]
        for t in np.arange((rows - 1) * substeps) * step:
            a = rates(t, path[-1])
            b = rates(t + step / 2, path[-1] + step / 2 * a)
            c = rates(t + step / 2, path[-1] + step / 2 * b)
            path.append(path[-1] + step / 6 * (a + 2 * b + 2 * c + rates(t + step, path[-1] + step * c)))
        errors = torch.stack(path[::substeps]).permute(2, 0, 1)[..., columns] - measured[:, :rows]
        optimiser.zero_grad()
        (errors / measured.std(dim=(0, 1))).square().mean().backward()
        nn.utils.clip_grad_norm_(layers.parameters(), 1)
        optimiser.step()
        schedule.step()
    return function(case.arguments).detach().numpy()


def measure(system: System, variant: str, method: str, seed: int) -> tuple[float, float, float]:
    """Return the error, the coverage of the 90% band, and the CPU seconds."""
    case, began = system.sampled(seed, variant), time.process_time()
    if method == "torch":
        return case.error(by_plain_torch(system, case, seed)), np.nan, time.process_time() - began
    own = {"physics": hs.Physics(system.equations, functions={"f": network(seed)})} if method == "module" else {}
    fit = hs.fit(case.series, **case.options | own)
    seconds, curve = time.process_time() - began, fit.function("f", case.arguments)
    if method == "distill":
        print(fit.distill().decisions.chosen[0])
    low, high = curve.quantile([0.05, 0.95])
    return case.error(curve.mean), float(np.mean((low <= case.values) & (case.values <= high))), seconds


def c_peptide(path: str) -> None:
    """Run the worked example, and add the likelihood of the subjects that it leaves out."""
    sys.argv = ["", path]
    example = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "examples" / "c_peptide.py"))
    for name, fit in example["fits"].items():
        unseen = np.nansum(log_densities(fit.result, fit.result.runs_of(example["unseen"])))
        print(f"{name}: ln L = {fit.log_likelihood:.1f} where fitted, and {unseen:.1f} on the others")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", default=list(SYSTEMS), choices=list(SYSTEMS))
    parser.add_argument("--variant", default="given", choices=["given", "unknown", "noise", "counts"])
    parser.add_argument("--method", default="built-in", choices=["built-in", "module", "torch", "distill"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--c-peptide", metavar="PATH")
    given = parser.parse_args()
    warnings.simplefilter("ignore", hs.FitWarning)
    if given.c_peptide:
        c_peptide(given.c_peptide)
        return
    for name in given.systems:
        rows = [measure(SYSTEMS[name], given.variant, given.method, seed) for seed in range(given.seeds)]
        errors, coverage, seconds = np.transpose(rows)
        print(
            f"{name}: error {np.median(errors):.4f} (at most {errors.max():.4f}), coverage {coverage.mean():.2f}, "
            f"{np.median(seconds):.1f} CPU s (at most {seconds.max():.1f})",
            flush=True,
        )


if __name__ == "__main__":
    main()
