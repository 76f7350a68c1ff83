"""The format-independent form of one camera's keypoints.

A camera is read in two passes. `KeypointSource.scan` finds its extent quickly and in little
memory, so that the limits are checked for all cameras before any is parsed.
"""

import re
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..limits import check_limit

BYTES_PER_JOINT = 12  # x, y and confidence as float32
_LABELS_PER_CHECK = 2**14
_SUFFIX = re.compile(r"\.[a-zA-Z]\w*$")
_LAST_NUMBER = re.compile(r"(?<!\d)(\d+)\D*$")


class CameraDetections(NamedTuple):
    """A row per person and frame, so that nothing is padded until all cameras are read."""

    format: str
    frames: NDArray  # (F,) every listed frame number, with or without people, ascending
    point_frames: NDArray  # (D,) the frame number of each row of `points`
    points: NDArray  # (D, J, 3) float32
    joint_names: Sequence[str] | None = None  # if the file has them
    omits_empty_frames: bool = False  # whether the format lists only frames with people
    counts_from_one: bool = False  # whether its tool numbers a video's first frame 1
    notes: tuple[str, ...] = ()  # about data that the reader skipped


class Extent(NamedTuple):
    """The size of one camera's keypoints, or a lower bound on it."""

    frame_count: int
    person_count: int  # the maximum per image
    joint_count: int


class ScannedSource(NamedTuple):
    extent: Extent
    read: Callable[[], CameraDetections]


class KeypointSource(NamedTuple):
    """The location of one camera's keypoints. `scan` is called only if it is paired."""

    name: str
    path: Path
    scan: Callable[[], ScannedSource]


def check_extent(path: Path, extent: Extent, view_count: int = 1) -> None:
    """Raise if `view_count` cameras of this `extent` exceed a limit."""
    frame_count, person_count, joint_count = extent
    check_limit(path, "frames", frame_count)
    check_limit(path, "people per image", person_count)
    check_limit(path, "joints", joint_count)
    byte_count = BYTES_PER_JOINT * frame_count * view_count * person_count * joint_count
    check_limit(path, "bytes of keypoints in memory", byte_count)


def measure_frame_labels(path: Path, labels: Iterable[Hashable], joint_count: int) -> Extent:
    """Return the extent of a file, given the frame label of each detection."""
    counts: Counter[Hashable] = Counter()
    extent = Extent(0, 0, joint_count)
    for batch in batched(labels, _LABELS_PER_CHECK):
        counts.update(batch)
        extent = Extent(
            len(counts), max(extent.person_count, *map(counts.__getitem__, batch)), joint_count
        )
        check_extent(path, extent)
    return extent


def parse_frame_number(name: str) -> int | None:
    """Return the last number in the file name `name`, ignoring its suffix, or None."""
    match = _LAST_NUMBER.search(_SUFFIX.sub("", name))
    return int(match[1]) if match else None


def parse_frame_label(label: Any) -> int:
    """Return the frame number of `label`, which is an integral number or an image's name."""
    if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        return int(label)
    if isinstance(label, str) and (frame := parse_frame_number(label)) is not None:
        return frame
    raise ValueError(f"{label!r} is neither a frame number nor a name that contains one")


def find_missing_joints(points: NDArray) -> NDArray:
    """Return a mask of the (..., 3) `points` that have one of the detectors' missing markers."""
    x, y, confidence = np.moveaxis(points, -1, 0)
    is_placeholder = (x == y) & ((x == 0) | (x == -1))
    return (confidence == 0) | is_placeholder | (np.isnan(x) & np.isnan(y))


class DetectionCollector:
    """Accumulates detections in compact float32 arrays while a file is parsed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._frames, self._point_frames, self._values = array("q"), array("q"), array("f")
        self._joint_count = 0

    def add(self, frame: int, people: Iterable[list[Any]]) -> None:
        """Append `people`, each a flat list of x, y and confidence per joint. None means NaN."""
        if not self._frames or frame != self._frames[-1]:
            self._frames.append(frame)
        for person in filter(None, people):
            if len(person) != 3 * self._joint_count:
                # Pose2Sim pads with all-NaN people, whose length can differ from the others'.
                if not any(value and value == value for value in person):
                    continue
                self._set_joint_count(frame, len(person))
            try:
                self._values.fromlist(
                    [np.nan if x is None else x for x in person] if None in person else person
                )
            except TypeError as error:
                raise ValueError(f"a keypoint in frame {frame} is not numeric: {error}") from error
            self._point_frames.append(frame)
        check_limit(self._path, "bytes of keypoints in memory", 4 * len(self._values))

    def add_block(self, frames: NDArray, keypoints: NDArray) -> NDArray:
        """Append (F, N, J, 2 or 3) `keypoints`, and return the (F,) counts of non-empty slots."""
        points = np.ones((*keypoints.shape[:-1], 3), np.float32)
        with np.errstate(over="ignore"):  # infinite values are counted and removed later
            points[..., : keypoints.shape[-1]] = keypoints
        is_present = ~find_missing_joints(points).all(-1)
        person_counts = is_present.sum(1)
        check_limit(self._path, "people per image", int(person_counts.max(initial=0)))
        self._joint_count = points.shape[2]
        self._frames.frombytes((frames := frames.astype(np.int64)).tobytes())
        self._point_frames.frombytes(frames.repeat(person_counts).tobytes())
        self._values.frombytes(points[is_present].tobytes())
        return person_counts

    def build(
        self, format: str, joint_names: Sequence[str] | None = None, **fields: Any
    ) -> CameraDetections:
        """Return the detections. `fields` are the optional fields of `CameraDetections`."""
        frames, point_frames = np.unique(self._frames), np.asarray(self._point_frames)
        points = np.asarray(self._values).reshape(len(point_frames), self._joint_count, 3)
        if joint_names is not None and len(points) and len(joint_names) != self._joint_count:
            raise ValueError(
                f"it has {len(joint_names)} joint names for {self._joint_count} joints"
            )
        return CameraDetections(format, frames, point_frames, points, joint_names, **fields)

    def _set_joint_count(self, frame: int, value_count: int) -> None:
        count, remainder = divmod(value_count, 3)
        if remainder:
            raise ValueError(f"a person has {value_count} values, expected 3 per joint")
        if self._joint_count:
            raise ValueError(f"frame {frame} has {count} joints, not {self._joint_count}")
        check_limit(self._path, "joints", count)
        self._joint_count = count


def sample_detections(points: NDArray, max_count: int = 500) -> NDArray:
    """Return at most `max_count` evenly spaced rows of (D, J, 3) `points`."""
    return points[np.linspace(0, len(points) - 1, min(len(points), max_count)).astype(int)]
