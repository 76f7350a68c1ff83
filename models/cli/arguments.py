"""The arguments and argument types that several commands share."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from pose_kernels.geometry.world import AXES, UNITS, Direction


def add_world_arguments(parser: ArgumentParser) -> None:
    add, names = parser.add_argument, ", ".join(UNITS)
    add("--units", type=_parse_unit, help=f"{names} or metres per unit; default: estimated")
    add("--up", type=_parse_direction, help="the vertical: z, -y, ... or X,Y,Z; default: estimated")
    # Otherwise argparse parses the -y of `--up -y` as an option.
    parser._negative_number_matcher = re.compile(r"-([xyzXYZ]$|\.?\d)")


def parse_camera_names(text: str) -> list[str]:
    return list(dict.fromkeys(map(str.strip, text.split(","))))


def parse_image_size(text: str) -> tuple[int, int]:
    if not (size := re.fullmatch(r"([1-9]\d*)[xX×]([1-9]\d*)", text)):
        raise ArgumentTypeError(f"expected a width and height such as 1920x1080, got {text!r}")
    return int(size[1]), int(size[2])


def parse_frame_ranges(text: str) -> list[tuple[int, int]]:
    """Return the first and last frame of each range in a text such as "7" or "350-470,650-750"."""
    ranges = []
    for part in text.split(","):
        ends = re.fullmatch(r"\s*(?P<first>\d+)\s*(?:-\s*(?P<last>\d+)\s*)?", part)
        if not ends or (last := int(ends["last"] or ends["first"])) < int(ends["first"]):
            raise ArgumentTypeError(f"expected a frame or a range such as 300-600, got {part!r}")
        ranges.append((int(ends["first"]), last))
    return ranges


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def parse_positive_float(text: str, expected: str = "a positive number") -> float:
    with suppress(ValueError):
        if 0 < float(text) < np.inf:
            return float(text)
    raise ArgumentTypeError(f"expected {expected}, got {text!r}")


def select_frame_rows(frames: NDArray, ranges: Sequence[tuple[int, int]] | None) -> NDArray:
    """Return the indices of the `frames` within the inclusive `ranges`, or all for None."""
    if ranges is None:
        return np.arange(len(frames))
    masks = [(first <= frames) & (frames <= last) for first, last in ranges]
    return np.flatnonzero(np.any(masks, 0))


def _parse_unit(text: str) -> float:
    return UNITS.get(text.lower()) or parse_positive_float(text, f"{', '.join(UNITS)} or metres")


def _parse_direction(text: str) -> Direction:
    if axis := AXES.get(text.lower().removeprefix("+")):
        return axis
    with suppress(ValueError):
        x, y, z = map(float, text.split(","))
        if 0 < (length := float(np.linalg.norm([x, y, z]))) < np.inf:
            return x / length, y / length, z / length
    raise ArgumentTypeError(f"expected an axis such as z or -y, or a direction X,Y,Z, got {text!r}")
