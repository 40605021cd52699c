"""Acclaim's text format for a motion (AMC)."""

import re
from pathlib import Path

import numpy as np

from hybridsde.arrays import Array
from hybridsde.errors import DataError, listing

Motion = dict[str, Array]  # for each bone that moves, in the file's order: (frames, its degrees of freedom)


def read_amc(path: Path) -> Motion:
    """Read a motion. Its angles are in degrees. Commas and parentheses count as white space."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise DataError(f"Cannot open {path}: {error.strerror}. Check the path.") from None
    frames: list[dict[str, list[float]]] = []
    for number, line in enumerate(text.splitlines(), 1):
        first, *rest = re.findall(r"[^\s,()]+", line.partition("#")[0]) or [":"]  # skip an empty line like a key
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
