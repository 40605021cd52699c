"""Stick figures that walk side by side."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.animation import FuncAnimation, PillowWriter
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from hybridsde.arrays import Array
from hybridsde.datasets.mocap.acclaim import Motion, Skeleton, joint_positions
from hybridsde.datasets.mocap.walks import RATE

_EVERY = 6  # frames
_VIEW = np.array([[0.35, 0], [0, 1], [0.94, 0]])  # from the side, and a little from the front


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
