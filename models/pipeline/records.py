"""A recording's results as a table with one row per pose, and its conversion to `PoseTracks`."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pose_kernels.io import PoseTracks

from .live import TrackedPeople

_FILL_VALUES = {"poses": np.nan, "confidence": 0, "residual": np.nan, "views": 0, "track_id": -1}


def collect_records(people: Iterable[TrackedPeople], frame_count: int, joint_count: int) -> NDArray:
    """Return a structured array with the fields of `TrackedPeople`, and the frame index `row`."""
    dtype = _make_record_dtype(joint_count, np.float32)
    buffer = bytearray()  # one array per frame would have more overhead than data
    for row, frame_people in zip(range(frame_count), people, strict=True):
        if not row:
            dtype = _make_record_dtype(joint_count, frame_people.poses.numpy().dtype)
        frame_records = np.empty(len(frame_people.poses), dtype)
        for name, field in frame_people._asdict().items():
            frame_records[name] = field.numpy()
        frame_records["row"] = row
        buffer += frame_records.tobytes()
    return np.frombuffer(buffer, dtype)


def pack_records(
    records: NDArray, output_ids: NDArray, frames: NDArray, joint_names: Sequence[str]
) -> PoseTracks:
    """Arrange `records` by frame and slot. Track i gets `output_ids[i]`, or is omitted for -1."""
    ids = output_ids[records["track_id"]]
    kept = np.flatnonzero(ids >= 0)
    rows = records["row"][kept]
    slots = _assign_slots(ids[kept], rows)
    record_index = np.full((len(frames), slots.max(initial=-1) + 1), -1)
    record_index[rows, slots] = kept
    arrays: dict[str, Any] = {name: records[name][record_index] for name in _FILL_VALUES}
    arrays["track_id"] = ids[record_index]
    for name, fill_value in _FILL_VALUES.items():
        arrays[name][record_index < 0] = fill_value
    return PoseTracks(frames=frames, joint_names=np.array(joint_names), **arrays)


def find_row_ranges(ids: NDArray, rows: NDArray) -> tuple[NDArray, NDArray]:
    """Return the first and last of the `rows` of each id, from 0 to the largest of `ids`."""
    count = ids.max(initial=-1) + 1
    first_row, last_row = np.full(count, np.iinfo(int).max), np.full(count, -1)
    np.minimum.at(first_row, ids, rows)
    np.maximum.at(last_row, ids, rows)
    return first_row, last_row


def _make_record_dtype(joint_count: int, pose_dtype: DTypeLike) -> np.dtype:
    joints = (joint_count,)
    layout: list[Any] = [("poses", pose_dtype, (*joints, 3)), ("confidence", "f4", joints)]
    layout += [("residual", "f4", joints), ("views", "u1", joints)]
    return np.dtype([*layout, ("track_id", "i8"), ("row", "i8")])


def _assign_slots(ids: NDArray, rows: NDArray) -> NDArray:
    """Return for each pose the lowest slot that is free for its track's duration."""
    first_row, last_row = find_row_ranges(ids, rows)
    slots = np.full(len(first_row), -1)
    occupied_until: dict[int, int] = {}
    for track_id in np.unique(ids):
        free = (slot for slot, row in occupied_until.items() if row < first_row[track_id])
        slots[track_id] = slot = next(free, len(occupied_until))
        occupied_until[slot] = last_row[track_id]
    return slots[ids]
