"""The label files that Ultralytics' pose models write with `save_txt`.

A line is the class, the box's centre and size, then x, y and perhaps a confidence per joint, then
perhaps the box's confidence and a track id. Positions are fractions of the image size.
"""

import re
from functools import partial
from pathlib import Path

import numpy as np

from ..files import InputError, decode_text
from ..limits import check_limit
from .detections import CameraDetections
from .frame_files import FrameFile, parse_frame_file, read_frame_files
from .json_formats import flatten_joints

LABEL_LINE = re.compile(r"\s*\d+([ \t]+[01](\.\d*)?|[ \t]+\d(\.\d*)?e-\d+){4}(\s|$)")
_BOX_END = 5  # the index of the first joint's x
_MAX_TRAILING_VALUES = 2
_SAMPLE_FILE_COUNT = 50
_BOX_MARGIN = 1.2  # joints lie within the box at this scale


def read_ultralytics(directory: Path, names: list[str]) -> CameraDetections:
    sampled_names = names[:: max(1, len(names) // _SAMPLE_FILE_COUNT)]
    lines = [line for name in sampled_names for line in _read_lines(directory / name)]
    lines = lines or next(filter(None, (_read_lines(directory / name) for name in names)), [])
    joint_count, column_count = _infer_keypoint_shape(lines)
    if not joint_count:
        raise InputError(f"{directory}: its Ultralytics labels have only boxes: use a pose model")
    parse = partial(_parse_frame, joint_count=joint_count, column_count=column_count)
    detections = read_frame_files(directory, names, parse)
    return detections._replace(omits_empty_frames=True, counts_from_one=True)


def _read_lines(path: Path) -> list[list[float]]:
    lines = parse_frame_file(path, _parse_lines)
    check_limit(path, "people per image", len(lines))
    check_limit(path, "joints", (max(map(len, lines), default=0) - _BOX_END) // 3)
    return lines


def _parse_lines(data: bytes) -> list[list[float]]:
    # A second run into the same directory appends the same lines again.
    lines = dict.fromkeys(map(str.strip, decode_text(data).splitlines()))
    return [list(map(float, line.split())) for line in lines if line]


def _infer_keypoint_shape(lines: list[list[float]]) -> tuple[int, int]:
    """Return the joint count and the values per joint, 2 or 3, that put most joints in the box."""
    # A detection without a track has one value fewer. Shorter lines are corrupt, and raise later.
    median_length = np.median(list(map(len, lines))) if lines else 0
    lines = [line for line in lines if len(line) >= median_length - 1]
    value_count = min(map(len, lines), default=0) - _BOX_END
    if value_count <= _MAX_TRAILING_VALUES:
        return 0, 3
    values = np.nan_to_num([line[: _BOX_END + value_count] for line in lines], posinf=0, neginf=0)
    centers, sizes, joints = values[:, None, 1:3], values[:, None, 3:_BOX_END], values[:, _BOX_END:]

    def compute_inlier_ratio(shape: tuple[int, int]) -> float:
        positions = joints[:, : shape[0] * shape[1]].reshape(len(lines), *shape)[..., :2]
        is_inside = (2 * abs(positions - centers) <= _BOX_MARGIN * sizes).all(-1)
        return is_inside.sum() / max(1, positions.any(-1).sum())

    # A track id is an integer from 1. After pairs of values, it follows the box's confidence.
    has_track_id = ((joints[:, -1] >= 1) & (joints[:, -1] % 1 == 0)).all()
    shapes = (value_count // 3, 3), ((value_count - int(has_track_id)) // 2, 2)
    return max(shapes, key=compute_inlier_ratio)


def _parse_frame(data: bytes, joint_count: int, column_count: int) -> FrameFile:
    end, people = _BOX_END + joint_count * column_count, []
    for line in _parse_lines(data):
        if not end <= len(line) <= end + _MAX_TRAILING_VALUES:
            raise ValueError(
                f"a line has {len(line)} values, expected {end} for {joint_count} joints"
            )
        people.append(
            flatten_joints(line[x : x + column_count] for x in range(_BOX_END, end, column_count))
        )
    return FrameFile("Ultralytics text", people)
