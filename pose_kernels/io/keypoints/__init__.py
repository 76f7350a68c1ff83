"""Multi-view 2D keypoints in any supported format, which is detected from the content."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...geometry import Skeleton
from ..files import InputError
from ..limits import check_limit
from .alignment import align_frames, stack_views
from .cleaning import clean_detections
from .detections import CameraDetections, Extent, KeypointSource, ScannedSource, check_extent
from .joints import identify_skeleton, parse_skeleton, select_body_joints
from .pairing import format_name_list, pair_sources
from .sources import find_sources


class Keypoints(NamedTuple):
    frames: NDArray  # (F,) frame numbers, ascending
    points: NDArray  # (F, V, N, J, 3) as x, y in pixels and confidence; zeros if missing
    skeleton: Skeleton
    sources: list[Path]  # (V,) each camera's file or directory
    views: list[str]  # (V,) each camera's name
    format: str
    notes: tuple[str, ...] = ()  # messages for the user about skipped or converted data
    view_frames: tuple[NDArray, ...] = ()  # (V,) the frame numbers that each camera lists

    @property
    def pairing(self) -> str:
        pairs = zip(self.views, self.sources, strict=True)
        return ", ".join(f"{view} = {source.name}" for view, source in pairs)


def read_keypoints(
    path: str | Path,
    camera_names: Sequence[str],
    views: Sequence[str] | None = None,
    skeleton: str | Skeleton | None = None,
    image_sizes: Any = None,
) -> Keypoints:
    """Read the keypoints of several cameras, and align them by frame number.

    Args:
        path: a directory with a file or subdirectory per camera, or one file with all cameras.
        camera_names: all cameras of the calibration.
        views: the cameras to read, in this order. By default, all that have keypoints.
        skeleton: the joint order, or "other" to keep all joints. By default it is detected.
        image_sizes: (width, height) in pixels, one pair or one for each of `camera_names`.
            Required only for coordinates from 0 to 1.

    Returns:
        Keypoints whose `points` are (F, V, N, J, 3) float32: x and y in pixels, and a confidence
        from 0 to 1.
    """
    path, names, requested_skeleton = Path(path), list(camera_names), parse_skeleton(skeleton)
    views = list(dict.fromkeys(views or ()))
    if unknown := [view for view in views if view not in names]:
        listed = format_name_list(names)
        raise InputError(f"`views`: the calibration has no camera {unknown[0]!r}, only {listed}")
    if len(views or names) < 2:
        raise InputError(f"{path}: two cameras are needed, got {views or names}")

    sources, notes = find_sources(path, names)
    pairs, pairing_notes = (
        pair_sources(path, names, sources, views) if len(sources) > 1 else ({}, [])
    )
    if len(pairs) < 2:
        listed = format_name_list(source.path.name for source in sources)
        raise InputError(f"{path}: two cameras are needed, and it has only one camera: {listed}")
    check_limit(path, "cameras in use", len(pairs))
    sizes = {}
    if image_sizes is not None:
        sizes = dict(zip(names, np.broadcast_to(image_sizes, (len(names), 2)), strict=True))
    try:
        detections = {}
        for view, scanned in _scan_sources(path, pairs).items():
            body = select_body_joints(scanned.read(), requested_skeleton)
            detections[pairs[view].path] = clean_detections(pairs[view].path, body, sizes.get(view))
        joints, skeleton_notes = identify_skeleton(path, detections, requested_skeleton)
        frames = align_frames(path, detections)
        points = stack_views(path, detections, frames, len(joints))
    except MemoryError as error:
        raise InputError(
            f"{path}: out of memory: split the recording, or pass fewer `views`"
        ) from error
    notes += pairing_notes + skeleton_notes + _merge_notes(pairs, detections.values())
    formats = " and ".join(dict.fromkeys(x.format for x in detections.values()))
    view_frames = tuple(view.frames for view in detections.values())
    return Keypoints(
        frames, points, joints, list(detections), list(pairs), formats, tuple(notes), view_frames
    )


def _scan_sources(path: Path, pairs: dict[str, KeypointSource]) -> dict[str, ScannedSource]:
    """Scan each camera, and raise as soon as their padded array would exceed a limit."""
    scans, padded = {}, Extent(0, 0, 0)
    for view, source in pairs.items():
        scans[view] = source.scan()
        check_extent(source.path, scans[view].extent)
        padded = Extent(*map(max, padded, scans[view].extent))
        check_extent(path, padded, len(pairs))
    return scans


def _merge_notes(views: Iterable[str], detections: Iterable[CameraDetections]) -> list[str]:
    """Return each distinct note once, preceded by the cameras to which it applies."""
    views_by_note = defaultdict(list)
    for view, camera_detections in zip(views, detections, strict=True):
        for note in camera_detections.notes:
            views_by_note[note].append(view)
    return [f"{format_name_list(names)}: {note}" for note, names in views_by_note.items()]
