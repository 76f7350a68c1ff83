"""Keypoints as plain arrays: an npz file for all cameras, or one per camera."""

import math
import zipfile
from collections.abc import Sequence
from functools import partial
from itertools import repeat
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..arrays import (
    iter_member_blocks,
    list_members,
    open_npz,
    read_member,
    read_member_header,
    split_rows,
)
from ..files import wrap_read_errors
from ..limits import check_limit
from .detections import (
    CameraDetections,
    DetectionCollector,
    Extent,
    KeypointSource,
    ScannedSource,
    check_extent,
)

_CONTENT = "an npz file of keypoints"
_MAX_FRAME_NUMBER = 2**62


def scan_camera_npz(path: Path) -> ScannedSource:
    return _KeypointArchive(path, has_camera_axis=False).scan_view(0)


def list_npz_cameras(path: Path, camera_names: Sequence[str]) -> list[KeypointSource]:
    archive = _KeypointArchive(path, has_camera_axis=True)
    with wrap_read_errors(path, _CONTENT), open_npz(path) as members:
        stored_names = _read_names(path, members, "camera_names")
        if len(names := stored_names or camera_names) != archive.view_count:
            origin = "camera_names" if stored_names else "the calibration"
            raise ValueError(f"it has {archive.view_count} cameras, and {origin} has {len(names)}")
    return [
        KeypointSource(name, Path(f"{path}[{name}]"), partial(archive.scan_view, view))
        for view, name in enumerate(names)
    ]


class _KeypointArchive:
    """Reads all scanned views in one pass, a block of frames at a time."""

    def __init__(self, path: Path, has_camera_axis: bool) -> None:
        self._path = path
        self._views: list[int] = []
        self._detections: dict[int, CameraDetections] = {}
        leading = ("frames", "cameras") if has_camera_axis else ("frames",)
        with wrap_read_errors(path, _CONTENT), open_npz(path) as members:
            shape, _, dtype = read_member_header(members, "keypoints")
            axes = len(shape) - len(leading)
            if axes not in (2, 3) or shape[-1] not in (2, 3) or dtype.kind not in "fiu":
                expected = f"numbers of shape ({', '.join(leading)}, [people,] joints, 2 or 3)"
                raise ValueError(f"keypoints must be {expected}, got {dtype} {shape}")
            self._has_confidence = "confidence" in list_members(members)
            if (
                self._has_confidence
                and read_member_header(members, "confidence").shape != shape[:-1]
            ):
                raise ValueError(f"confidence must have shape {shape[:-1]}")
        self.view_count = shape[1] if has_camera_axis else 1
        self._extent = Extent(shape[0], shape[-3] if axes == 3 else 1, shape[-2])
        check_extent(path, self._extent, self.view_count)

    def scan_view(self, view: int) -> ScannedSource:
        self._views.append(view)
        return ScannedSource(self._extent, partial(self._read_view, view))

    def _read_view(self, view: int) -> CameraDetections:
        if view not in self._detections:
            with wrap_read_errors(self._path, _CONTENT), open_npz(self._path) as members:
                self._detections = self._read_scanned_views(members)
        return self._detections.pop(view)

    def _read_scanned_views(self, members: zipfile.ZipFile) -> dict[int, CameraDetections]:
        frame_count, *image_shape = self._extent
        frames = _read_frames(members, frame_count)
        joint_names = _read_names(self._path, members, "joint_names")
        collectors = {view: DetectionCollector(self._path) for view in self._views}
        blocks = split_rows(frame_count, 3 * 8 * self.view_count * math.prod(image_shape))
        keypoints = iter_member_blocks(members, "keypoints", blocks)
        confidences = (
            iter_member_blocks(members, "confidence", blocks)
            if self._has_confidence
            else repeat(None, len(blocks))
        )
        for rows, block, confidence in zip(blocks, keypoints, confidences, strict=True):
            if confidence is not None:
                block = np.concatenate([block[..., :2], confidence[..., None]], -1)
            block = block.reshape(len(block), self.view_count, *image_shape, block.shape[-1])
            counts = [x.add_block(frames[rows], block[:, view]) for view, x in collectors.items()]
            check_limit(self._path, "detections per frame", int(np.sum(counts, 0).max()))
        return {view: x.build("npz", joint_names) for view, x in collectors.items()}


def _read_frames(members: zipfile.ZipFile, frame_count: int) -> NDArray:
    if "frames" not in list_members(members):
        return np.arange(frame_count)
    shape, _, dtype = read_member_header(members, "frames")
    if shape == (frame_count,) and dtype.kind in "fiu":
        frames = read_member(members, "frames")
        is_integral = (abs(frames.astype(float)) < _MAX_FRAME_NUMBER) & (frames == frames.round())
        if is_integral.all() and len(np.unique(frames)) == frame_count:
            return frames
    raise ValueError(f"frames must be {frame_count} distinct integers")


def _read_names(path: Path, members: zipfile.ZipFile, key: str) -> list[str] | None:
    if key not in list_members(members):
        return None
    header = read_member_header(members, key)
    if len(header.shape) != 1:
        raise ValueError(f"{key} must be a list of names, got shape {header.shape}")
    # Each name becomes a Python object of at least this size.
    check_limit(path, "bytes per record", header.byte_count + 64 * header.shape[0])
    names = read_member(members, key).tolist()
    return [x.decode() if isinstance(x, bytes) else str(x) for x in names] or None
