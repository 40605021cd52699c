"""The walking benchmark: which walks it uses, and how they are prepared."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.series import Series
from hybridsde.datasets.mocap.acclaim import Motion, read_amc
from hybridsde.datasets.mocap.download import cached
from hybridsde.errors import DataError, require_choice
from hybridsde.io.formats import read_matlab

FRAMES, RATE = 300, 120  # frames a second

_TRIALS: dict[str, dict[int, Sequence[int]]] = {
    "train": {35: range(1, 17)},
    "validation": {35: range(28, 31)},
    "test": {35: range(31, 35)},
    "others": {
        2: (1, 2),
        5: (1,),
        6: (1,),
        7: (1, 2, 3, 6, 7, 8, 9, 10, 11),
        8: (1, 2, 3, 4, 6, 8, 9, 10),
        10: (4,),
        12: (1, 2, 3),
        16: (15, 16, 21, 22, 31, 32, 47, 58),
        38: (1, 2),
        39: (*range(1, 11), 12, 13, 14),
    },
}
FILES = {
    part: [f"{subject:02}_{trial:02}.amc" for subject, trials in subjects.items() for trial in trials]
    for part, subjects in _TRIALS.items()
}
_ARRAYS = {"train": "Xtr", "validation": "Xval", "test": "Xtest"}

# The freedoms of CMU's bones, in file order, without hands, fingers, thumbs and toes.
_ARM = {"clavicle": "ry rz", "humerus": "rx ry rz", "radius": "rx", "wrist": "ry"}
_LEG = {"femur": "rx ry rz", "tibia": "rx", "foot": "rx rz"}
BONES = {
    "root": "dx dy dz rx ry rz",
    **dict.fromkeys(["lowerback", "upperback", "thorax", "lowerneck", "upperneck", "head"], "rx ry rz"),
    **{side + bone: freedoms for limb in (_ARM, _LEG) for side in "rl" for bone, freedoms in limb.items()},
}
CHANNELS = [f"{bone}_{freedom}" for bone, freedoms in BONES.items() for freedom in freedoms.split()]
_ROUNDING = 1e-10  # degrees; the clavicles never move, and their files hold only rounding error


def walks(path: str | os.PathLike[str] | None = None, part: str = "fit") -> Series:
    """Load the prepared walks, each as a run.

    Args:
        path: a folder with CMU's AMC files at any depth, `mocap35.mat`, or one AMC file. None downloads them.
        part: `train`, `validation`, `test`, or `others` (other subjects). `fit` is the training walks and then the
            validation walks, which are the runs that `model=latent` holds out.
    """
    parts = ["train", "validation"] if require_choice("data.part", part, ["fit", *FILES]) == "fit" else [part]
    source = None if path is None else Path(path).expanduser()
    if source and not source.is_dir() and source.suffix.lower() != ".amc":
        runs = _stored_walks(source, parts)
    else:
        files = [source] if source and not source.is_dir() else [located(f, source) for p in parts for f in FILES[p]]
        runs = [run - run.mean(axis=0) for run in (uncentred(read_amc(file)) for file in files)]
    return Series([np.where(np.abs(run) < _ROUNDING, 0, run) for run in runs], dt=1 / RATE, names=CHANNELS)


def located(name: str, folder: Path | None) -> Path:
    """Find one of CMU's files at any depth of `folder`; without a folder, download it."""
    if folder is None:
        return cached(name)
    if found := sorted(folder.rglob(name)):
        return found[0]
    raise DataError(f"{name} is not in {folder}. Add it, or leave out data.path to download the files.")


def uncentred(motion: Motion) -> Array:
    """Return the first frames of the kept channels. The root's position becomes its step."""
    for bone, freedoms in BONES.items():
        if bone not in motion or motion[bone].shape[1] != len(freedoms.split()):
            raise DataError(f"The motion lacks the bone {bone!r} with {freedoms}. Give one of CMU's skeleton.")
    values = np.hstack([motion[bone][:FRAMES] for bone in BONES])
    if len(values) < 2:
        raise DataError("The motion has a single frame. Give a longer one.")
    steps = np.diff(values[:, :3], axis=0)
    values[:, :3] = np.vstack([steps, steps[-1]])
    return values


def _stored_walks(path: Path, parts: list[str]) -> list[Array]:
    """Read the prepared walks of `mocap35.mat`."""
    if not set(parts) <= _ARRAYS.keys():
        raise DataError(f"{path.name} holds no other subjects. Give a folder of AMC files, or no path to download.")
    try:
        variables = read_matlab(path)
    except DataError as error:
        raise DataError(f"Cannot read {path}. {error} Give mocap35.mat, or a folder of AMC files.") from None
    for name in map(_ARRAYS.__getitem__, parts):
        if [array.shape[2:] for array in variables.get(name, [])] != [(len(CHANNELS),)]:
            raise DataError(f"{path} lacks {name} as walks × frames × {len(CHANNELS)}. Give mocap35.mat.")
    return [run for part in parts for run in variables[_ARRAYS[part]][0]]
