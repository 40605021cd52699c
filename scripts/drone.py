"""Forecasts of a 45 g quadrotor's flights (Busetto, Cereda, Forgione, Maroni, Piga and Palossi, 2026).

python -m scripts.drone FILE [MODEL ...] [--seeds 3] [--validation] [key=value ...]

FILE is drone.npz. Each MODEL is fitted to nine flights with the options of conf/experiment/drone.yaml; `neural` gets no
physics. From every tenth row of the three test flights, given the state and the inputs, the drift runs 50 steps. The
scores are the mean Euclidean errors there, and for the attitude the mean angle. The 90% bands are those of `forecast`
from every 200th row. --validation scores three other flights instead, which is how options are to be chosen.
"""

import argparse
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

import hybridsde as hs
from hybridsde.arrays import Array
from hybridsde.cli.arguments import rewrite
from hybridsde.cli.config import configs
from hybridsde.solvers.torch.rollout import Integrator
from scripts.trials import print_table

STATES = ["x", "y", "z", "qx", "qy", "qz", "qw", "vx", "vy", "vz", "wx", "wy", "wz"]
MOTORS = ["m1", "m2", "m3", "m4"]
FLIGHTS = {
    "train": [f"{kind}{number}" for kind in ("square", "random", "chirp") for number in (1, 2, 3)],
    "validation": ["square4", "random4", "chirp4"],
    "test": ["melon1", "melon2", "melon3"],
}
DT, STEPS = 0.01, 50


def series_of(flights: list[Array]) -> hs.Series:
    inputs = {name: [flight[:, len(STATES) + j] for flight in flights] for j, name in enumerate(MOTORS)}
    return hs.Series([flight[:, : len(STATES)] for flight in flights], dt=DT, names=STATES, inputs=inputs)


def windows(flights: list[Array], stride: int) -> Array:
    """(windows, STEPS + 1, columns)."""
    return np.array([f[k : k + STEPS + 1] for f in flights for k in range(0, len(f) - STEPS, stride)], dtype=float)


@torch.no_grad()
def errors(fit: hs.Fit, flights: list[Array]) -> list[float]:
    """Of the position, the velocity, the attitude and the body rate."""
    rows, model, d = torch.tensor(windows(flights, 10))[None], fit.result.model, len(STATES)
    clock = DT * torch.arange(STEPS + 1).double()[:, None].expand(*rows.shape[:3], 1)
    integrator = Integrator(model.step, held_inputs=model.held_inputs, smooth_inputs=model.smooth_inputs)
    ends = integrator.rollout(fit.sde.field(), rows[:, :, 0, :d], torch.cat([rows[..., d:], clock], -1))[0, :, -1]
    true = rows[0, :, -1, :d]
    angles = 2 * torch.cosine_similarity(ends[:, 3:7], true[:, 3:7]).abs().clamp(max=1).acos()
    position, velocity, rate = ((ends - true)[:, k : k + 3].norm(dim=1) for k in (0, 7, 10))
    return [float(each.mean()) for each in (position, velocity, angles, rate)]


def coverage(fit: hs.Fit, flights: list[Array], seed: int) -> float:
    """The share of the states at the last step that lie in their 90% bands."""
    inside, t = [], DT * np.arange(1, STEPS + 1)
    for rows in windows(flights, 200):
        inputs = dict(zip(MOTORS, rows[1:, len(STATES) :].T, strict=True))
        history = hs.Series(
            rows[:1, : len(STATES)],
            t=[0.0],
            names=STATES,
            inputs=dict(zip(MOTORS, rows[:1, len(STATES) :].T, strict=True)),
        )
        low, high = fit.forecast(history, t, inputs=inputs, paths=64, seed=seed).quantile([0.05, 0.95])[:, -1]
        inside.append((low <= rows[-1, : len(STATES)]) & (rows[-1, : len(STATES)] <= high))
    return float(np.mean(inside))


def row_of(model: str, file: Path, seeds: range, scored: str, overrides: list[str]) -> dict[str, Any]:
    """The medians over the seeds."""
    (options,) = configs("fit", rewrite(["experiment=drone", f"model={model}", *overrides]).overrides)
    options |= {"physics": None} if model == "neural" else {}
    arrays, found = np.load(file), []
    parts = ("train", "validation", scored)
    train, alike, flights = ([arrays[name].astype(float) for name in FLIGHTS[part]] for part in parts)
    for seed in seeds:
        start = time.process_time()
        fit = hs.fit(series_of(train), **options | {"seed": seed})
        seconds, shares = time.process_time() - start, (fit.result.info.training or {}).get("shares", {})
        inside = [coverage(fit, each, seed) for each in (flights, alike)]
        found.append([*errors(fit, flights), *inside, 1 - shares.get("network", 0), seconds])
        print(f"{model}, seed {seed}: {np.round(found[-1], 3)}\n{fit}\n", flush=True)
    *scores, on_scored, on_alike, share, seconds = np.median(found, axis=0)
    names = ["Position, m", "Velocity, m/s", "Attitude, rad", "Body rate, rad/s"]
    row = {"Model": model} | {name: f"{score:.3f}" for name, score in zip(names, scores, strict=True)}
    return row | {
        "In the 90% band": f"{on_scored:.0%}",
        "The same on the validation flights": f"{on_alike:.0%}",
        "Equations' share": f"{share:.0%}",
        "CPU seconds": f"{seconds:.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("words", nargs="*", metavar="MODEL or key=value")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validation", action="store_true")
    given = parser.parse_intermixed_args()
    overrides, scored = [word for word in given.words if "=" in word], "validation" if given.validation else "test"
    models = [word for word in given.words if "=" not in word] or ["physics", "sparse", "neural", "hybrid"]
    with warnings.catch_warnings(action="default", category=hs.FitWarning):
        print_table([row_of(model, given.file, range(given.seeds), scored, overrides) for model in models])


if __name__ == "__main__":
    main()
