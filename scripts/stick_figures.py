"""The manual's stick figures that walk side by side, and Acclaim's skeletons (ASF) from which they are drawn."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.animation import FuncAnimation, PillowWriter
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy.spatial.transform import Rotation

from hybridsde.arrays import Array
from hybridsde.datasets.mocap.acclaim import Motion
from hybridsde.datasets.mocap.walks import BONES, RATE, uncentred
from hybridsde.errors import DataError

_EVERY = 6  # frames
_VIEW = np.array([[0.35, 0], [0, 1], [0.94, 0]])  # from the side, and a little from the front


@dataclass(frozen=True)
class Bone:
    """One bone of a skeleton.

    Attributes:
        offset: from its parent's end to its own, at rest.
        axes: the frame in which its angles turn.
        freedoms: what a motion's numbers mean, such as `tx` or `rz`.
    """

    parent: str | None
    offset: Array
    axes: Rotation
    freedoms: tuple[str, ...]


Skeleton = dict[str, Bone]  # parents before their children


def read_asf(path: Path) -> Skeleton:
    """Read a skeleton."""
    lines = (re.findall(r"[^\s,()]+", line.partition("#")[0]) for line in path.read_text("utf-8-sig").splitlines())
    text = "\n".join(" ".join(words) for words in lines if words)
    sections = dict(re.findall(r"^:(\w+)(.*?)(?=^:|\Z)", text, re.DOTALL | re.MULTILINE))
    try:
        degrees = _fields(sections.get("units", "")).get("angle") != ["rad"]
        root = _fields(sections["root"])
        axes = _turn(root["axis"][0], root["orientation"], degrees)
        skeleton = {"root": Bone(None, np.array(root["position"], float), axes, _lowered(root["order"]))}
        blocks = re.findall(r"^begin$(.*?)^end$", sections["bonedata"], re.DOTALL | re.MULTILINE)
        bones = {fields["name"][0]: fields for fields in map(_fields, blocks)}
        children = _fields(sections["hierarchy"])
        order = ["root"]
        for parent in order:
            for name in children.get(parent, []):
                fields = bones.pop(name)
                offset = float(fields["length"][0]) * np.array(fields["direction"], float).reshape(3)
                axes = _turn(fields["axis"][3], fields["axis"][:3], degrees)
                skeleton[name] = Bone(parent, offset, axes, _lowered(fields.get("dof", [])))
                order.append(name)
    except (KeyError, IndexError, ValueError) as error:
        raise DataError(f"{path} is not a whole ASF skeleton: it fails at {error}. Check the file.") from None
    return skeleton


def joint_positions(skeleton: Skeleton, motion: Motion) -> dict[str, Array]:
    """Compute the end of each bone, as (frames, 3). CMU's y points up."""
    frames = len(next(iter(motion.values())))
    ends: dict[str, Array] = {}
    turns: dict[str, Rotation] = {}
    for name, bone in skeleton.items():
        numbers = motion.get(name, np.zeros((frames, len(bone.freedoms))))
        if numbers.shape[1] != len(bone.freedoms):
            raise DataError(f"The motion and the skeleton differ in the freedoms of {name!r}. Give its own skeleton.")
        given, own = dict(zip(bone.freedoms, numbers.T, strict=True)), Rotation.identity(frames)
        for freedom in filter(lambda freedom: freedom[0] == "r", given):
            own = Rotation.from_euler(freedom[1], given[freedom][:, None], degrees=True) * own
        own = bone.axes * own * bone.axes.inv()
        if bone.parent is None:
            shift = np.column_stack([given.get(f"t{axis}", np.zeros(frames)) for axis in "xyz"])
            turns[name], ends[name] = own, bone.offset + shift
        else:
            turns[name] = turns[bone.parent] * own
            ends[name] = ends[bone.parent] + turns[name].apply(bone.offset)
    return ends


def restored(values: Array, original: Motion) -> Motion:
    """Turn a walk's `values` into a motion again. What `walks` removed is taken from `original`."""
    values = values + uncentred(original).mean(axis=0)
    values[:, :3] = original["root"][0, :3] + values[:, :3].cumsum(axis=0) - values[:, :3]
    edges = np.cumsum([len(freedoms.split()) for freedoms in BONES.values()])
    kept = dict(zip(BONES, np.split(values, edges[:-1], axis=1), strict=True))
    return {bone: kept.get(bone, numbers[: len(values)]) for bone, numbers in original.items()}


def animate(skeleton: Skeleton, motions: Mapping[str, Motion], path: Path) -> None:
    """Write a GIF in real time, with a titled panel for each motion. The camera follows the root."""
    poses = [_segments(skeleton, motion) for motion in motions.values()]
    colours = [{"l": "C0", "r": "C1"}.get(_side(name, skeleton), "0.2") for name in list(skeleton)[1:]]
    figure = Figure(figsize=(2.2 * len(motions), 3.2), layout="constrained")
    panels = figure.subplots(1, len(motions), sharex=True, sharey=True, squeeze=False)[0]
    drawings = [LineCollection([], colors=colours, linewidths=2.5, capstyle="round") for _ in motions]
    for axes, title, drawing, pose in zip(panels, motions, drawings, poses, strict=True):
        axes.add_collection(drawing)
        axes.update_datalim(pose.reshape(-1, 2))
        axes.autoscale_view()
        axes.set(aspect="equal", title=title)
        axes.set_axis_off()
    clock = figure.supxlabel("0.00 s")

    def show(frame: int) -> list[LineCollection]:
        clock.set_text(f"{frame / RATE:.2f} s")
        for drawing, pose in zip(drawings, poses, strict=True):
            drawing.set_segments(pose[frame])
        return drawings

    path.parent.mkdir(parents=True, exist_ok=True)
    frames = range(0, min(map(len, poses)), _EVERY)
    FuncAnimation(figure, show, frames).save(path, PillowWriter(RATE // _EVERY), dpi=70)


def _segments(skeleton: Skeleton, motion: Motion) -> Array:
    """Array (frames, bones, 2 ends, 2) in the picture's plane."""
    ends = joint_positions(skeleton, motion)
    segments = np.array([[ends[bone.parent], ends[name]] for name, bone in skeleton.items() if bone.parent])
    return np.moveaxis((segments - ends["root"] * [1, 0, 1]) @ _VIEW, 2, 0)


def _side(name: str, skeleton: Skeleton) -> str:
    """`l` or `r` for a bone that has a twin."""
    return name[0] if {"l" + name[1:], "r" + name[1:]} <= skeleton.keys() else ""


def _fields(block: str) -> dict[str, list[str]]:
    return {words[0]: words[1:] for words in map(str.split, block.splitlines()) if words}


def _lowered(words: list[str]) -> tuple[str, ...]:
    return tuple(word.lower() for word in words)


def _turn(order: str, angles: list[str], degrees: bool) -> Rotation:
    """Angles about the fixed x, y and z, applied in `order`."""
    by_axis = dict(zip("xyz", map(float, angles), strict=True))
    return Rotation.from_euler(order.lower(), [by_axis[axis] for axis in order.lower()], degrees=degrees)
