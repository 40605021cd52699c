"""Acclaim's two text formats: a skeleton (ASF), and a motion of it (AMC)."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from hybridsde.arrays import Array
from hybridsde.errors import DataError, listing

Motion = dict[str, Array]  # for each bone that moves, in the file's order: (frames, its degrees of freedom)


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


def read_amc(path: Path) -> Motion:
    """Read a motion. Its angles are in degrees."""
    frames: list[dict[str, list[float]]] = []
    for number, (first, *rest) in _lines(path):
        if first.upper() == ":RADIANS":
            raise DataError(f"{path} is in radians. Export it in degrees.")
        if first.isdecimal() and not rest:
            frames.append({})
        elif not first.startswith(":"):
            try:
                frames[-1][first] = [float(word) for word in rest]
            except (IndexError, ValueError):
                raise DataError(f"Line {number} of {path} is not part of an AMC motion. Check the file.") from None
    layouts = [{bone: len(numbers) for bone, numbers in frame.items()} for frame in frames]
    if not any(layouts):
        raise DataError(f"{path} holds no frames. Give an AMC motion.")
    for number, layout in enumerate(layouts, 1):
        if layout != layouts[0]:
            odd = sorted({bone for bone, _ in layout.items() ^ layouts[0].items()})
            raise DataError(f"Frame {number} of {path} differs from the first in {listing(odd, 3)}. Is it cut short?")
    return {bone: np.array([frame[bone] for frame in frames]) for bone in layouts[0]}


def read_asf(path: Path) -> Skeleton:
    """Read a skeleton."""
    text = "\n".join(" ".join(words) for _, words in _lines(path))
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


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each line's number and words, outside comments. Commas and parentheses count as white space."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise DataError(f"Cannot open {path}: {error.strerror}. Check the path.") from None
    for number, line in enumerate(text.splitlines(), 1):
        if words := re.findall(r"[^\s,()]+", line.partition("#")[0]):
            yield number, words


def _fields(block: str) -> dict[str, list[str]]:
    return {words[0]: words[1:] for words in map(str.split, block.splitlines()) if words}


def _lowered(words: list[str]) -> tuple[str, ...]:
    return tuple(word.lower() for word in words)


def _turn(order: str, angles: list[str], degrees: bool) -> Rotation:
    """Angles about the fixed x, y and z, applied in `order`."""
    by_axis = dict(zip("xyz", map(float, angles), strict=True))
    return Rotation.from_euler(order.lower(), [by_axis[axis] for axis in order.lower()], degrees=degrees)
