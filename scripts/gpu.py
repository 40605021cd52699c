"""Training on a GPU against the CPU, for a small and a wide network.

python -m scripts.gpu
"""

import time
import warnings
from collections.abc import Iterator

import numpy as np
import sympy
import torch

import hybridsde as hs
from scripts.recovery import LORENZ
from scripts.trials import print_table, true_drift

STEPS = 300


def rows() -> Iterator[dict[str, object]]:
    series = LORENZ.sample()
    states = series.values[0][::10]
    truth = np.transpose(sympy.lambdify(series.names, list(true_drift(LORENZ).values()))(*states.T))
    for width, depth in [(64, 1), (512, 3)]:
        for accelerator in ("cpu", "gpu"):
            for steps in (10, STEPS):  # the first run compiles, and starts the device
                began, trainer = time.perf_counter(), {"accelerator": accelerator, "max_steps": steps}
                fit = hs.fit(series, model="neural", network={"width": width, "depth": depth}, trainer=trainer)
            yield {
                "Network": f"{depth} × {width}",
                "Device": torch.cuda.get_device_name() if accelerator == "gpu" else "CPU",
                f"Seconds for {STEPS} steps": f"{time.perf_counter() - began:.1f}",
                "Drift error": f"{np.linalg.norm(fit.drift(states) - truth) / np.linalg.norm(truth):.1%}",
            }


if __name__ == "__main__":
    warnings.simplefilter("ignore", hs.FitWarning)
    print_table(rows())
