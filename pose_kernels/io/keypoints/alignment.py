"""Alignment of the cameras' detections by frame number, into one padded array."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..files import InputError
from ..limits import check_limit
from .detections import CameraDetections, Extent, check_extent

# Timestamps of different cameras are one frame if they differ by at most this part of a period.
_MAX_JITTER = 1 / 8
# Timestamps are evenly spaced, unlike the frames that a user picks for labelling.
_MIN_TIMESTAMP_COUNT, _MAX_MEDIAN_PERIODS = 5, 1.5

_Views = dict[Path, CameraDetections]


def align_frames(path: Path, views: _Views) -> NDArray:
    """Return the (F,) frame numbers of all `views`. It renumbers and annotates `views` in place."""
    _unify_first_frame(views)
    steps = [np.diff(view.frames) for view in views.values() if len(view.frames) > 1]
    period = min((int(x.min()) for x in steps), default=1)
    if all(
        len(x) + 1 >= _MIN_TIMESTAMP_COUNT and np.median(x) <= _MAX_MEDIAN_PERIODS * x.min()
        for x in steps
    ):
        _merge_close_frames(views, int(period * _MAX_JITTER))
    frames, view_counts = _list_frames(views)
    if not len(frames):
        raise InputError(f"{path}: it contains no frame")
    if len(empty := [x for x, view in views.items() if not len(view.frames)]) == len(views) - 1:
        raise InputError(f"{empty[0]}: it contains no frame, which leaves only one camera")
    check_limit(path, "frames", len(frames))
    # Neighbours less than a period apart belong to different cameras.
    is_close = np.pad(np.diff(frames) < period, 1)
    is_interleaved = (view_counts == 1) & (is_close[:-1] | is_close[1:])
    for source, view in views.items():
        if not len(rows := frames.searchsorted(view.frames)):
            continue
        listed = f"{len(rows):,} frames from {view.frames[0]} to {view.frames[-1]}"
        if is_interleaved[rows].mean() > 0.5:
            raise InputError(
                f"{source}: its {listed} fall between those of the other cameras: give "
                "simultaneous images the same frame number"
            )
        if view_counts[rows].max() < 2:
            raise InputError(
                f"{source}: it shares no frame number with any other camera: it has {listed}"
            )
        expected_count = rows[-1] - rows[0] + 1 if view.omits_empty_frames else len(rows)
        if expected_count < len(frames):
            total = f"{len(frames):,} from {frames[0]} to {frames[-1]}"
            note = f"Frames are aligned by number. Of {total}, there are only {listed}"
            views[source] = view._replace(notes=(*view.notes, note))
    return frames


def stack_views(path: Path, views: _Views, frames: NDArray, joint_count: int) -> NDArray:
    """Return the zero-padded keypoints of `views` in `frames`, (F, V, N, J, 3)."""
    indices, person_count = [], 1
    for source, view in views.items():
        rows = frames.searchsorted(view.point_frames)
        order = rows.argsort(kind="stable")
        slots = np.empty_like(rows)
        slots[order] = np.arange(len(rows)) - rows[order].searchsorted(rows[order])
        person_count = max(person_count, int(slots.max(initial=0)) + 1)
        check_limit(source, "people per image", person_count)
        indices.append((rows, slots))
    detection_counts = np.bincount(np.concatenate([rows for rows, _ in indices]), minlength=1)
    check_limit(path, "detections per frame", int(detection_counts.max()))
    check_extent(path, Extent(len(frames), person_count, joint_count), len(views))
    points = np.zeros((len(frames), len(views), person_count, joint_count, 3), np.float32)
    for view_index, (view, (rows, slots)) in enumerate(zip(views.values(), indices, strict=True)):
        if len(rows):
            points[rows, view_index, slots] = view.points
    return points


def _list_frames(views: _Views) -> tuple[NDArray, NDArray]:
    """Return the union of the frame numbers, and the number of views that list each."""
    return np.unique(np.concatenate([x.frames for x in views.values()]), return_counts=True)


def _unify_first_frame(views: _Views) -> None:
    """Renumber the views whose tool counts from 1, if another view's tool counts from 0."""
    if not any(0 in view.frames for view in views.values() if not view.counts_from_one):
        return
    for source, view in views.items():
        if view.counts_from_one and 0 not in view.frames:
            note = f"{view.format} counts frames from 1, so they are renumbered from 0"
            views[source] = _renumber_frames(view, view.frames - 1, note)


def _merge_close_frames(views: _Views, tolerance: int) -> None:
    """Give each group of frame numbers with gaps of at most `tolerance` its lowest number."""
    frames, _ = _list_frames(views)
    if not (is_merged := np.diff(frames) <= tolerance).any():
        return
    is_first = np.concatenate([[True], ~is_merged])
    merged = frames[is_first][is_first.cumsum() - 1]
    # A longer chain of small gaps is not jitter around one instant.
    if (max_shift := (frames - merged).max()) > 2 * tolerance:
        return
    note = f"Frame numbers at most {max_shift} above another camera's are read as that frame"
    for source, view in views.items():
        if ((renumbered := merged[frames.searchsorted(view.frames)]) != view.frames).any():
            views[source] = _renumber_frames(view, renumbered, note)


def _renumber_frames(view: CameraDetections, frames: NDArray, note: str) -> CameraDetections:
    point_frames = frames[view.frames.searchsorted(view.point_frames)]
    return view._replace(frames=frames, point_frames=point_frames, notes=(*view.notes, note))
