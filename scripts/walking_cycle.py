"""How much of a walk's error lies in its pace: the test walks against one fixed cycle.

python -m scripts.walking_cycle FOLDER

FOLDER holds mocap35_rebuilt.mat or mocap35.mat, and gpode09.npz. The cycle is a Fourier series of the phase, fitted to
the training walks, each of which has a steady pace. It is no forecast: a test walk's phase comes from all its frames.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.io import loadmat
from scipy.ndimage import gaussian_filter1d

from hybridsde.arrays import Array
from scripts.trials import print_table

HARMONICS, ROUNDS, STEP = 8, 12, 1e-4


def features(phases: Array) -> Array:
    angles = phases[..., None] * np.arange(1, HARMONICS + 1)
    return np.concatenate([np.ones_like(phases)[..., None], np.cos(angles), np.sin(angles)], axis=-1)


def row_of(name: str, train: Array, test: Array) -> dict[str, str]:
    """Fit the cycle and each walk's pace and first phase in turn. The walks are (walks, frames, channels)."""
    walks, count, clock = np.concatenate([train, test]), len(train), np.vander(np.arange(train.shape[1]), 2)
    leading = walks @ np.linalg.svd(np.concatenate(train), full_matrices=False)[2][0]
    slope = gaussian_filter1d(leading, 4, axis=1, order=1)
    lines = np.linalg.lstsq(clock, np.unwrap(np.arctan2(-slope / slope.std(), leading / leading.std())).T)[0].T
    for _ in range(ROUNDS):
        phases = lines @ clock.T
        cycle = np.linalg.lstsq(np.concatenate(features(phases[:count])), np.concatenate(train))[0]
        errors, tangents = walks - features(phases) @ cycle, (features(phases + STEP) - features(phases)) @ cycle / STEP
        for line, error, tangent in zip(lines, errors, tangents, strict=True):
            line += np.linalg.lstsq((tangent[..., None] * clock[:, None]).reshape(-1, 2), error.ravel())[0]
    usual = lines[:count, 0].mean()
    paces, at_usual = 100 * (lines[:, 0] / usual - 1), lines[count:, 1:] + usual * clock[:, 0]
    return {
        "Walks": name,
        "sd of the training paces": f"{paces[:count].std(ddof=1):.1f}%",
        "The test walks' paces": f"{paces[count:].min():+.0f}% to {paces[count:].max():+.0f}%",
        "MSE at a walk's own pace": f"{np.mean(errors[count:] ** 2):.1f}",
        "At the training pace": f"{np.mean((test - features(at_usual) @ cycle) ** 2):.1f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    walking, running = loadmat(next(folder.glob("mocap35*.mat"))), np.load(folder / "gpode09.npz")
    print_table(
        [
            row_of("Subject 35", walking["Xtr"], walking["Xtest"]),
            row_of("Subject 09", running["train"], running["test"]),
        ]
    )


if __name__ == "__main__":
    main()
