"""The summary that `predict` prints: what it wrote, what it inferred and what it left out."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pose_kernels.geometry import Skeleton
from pose_kernels.geometry.skeleton import COCO17
from pose_kernels.io import PoseTracks

from ..pipeline import Pipeline
from ..pipeline.tracks import TrackSelection

_MAX_LISTED_ITEMS = 8


def describe_tracks(
    files: list[Path], tracks: PoseTracks, records: NDArray, selection: TrackSelection
) -> Iterator[str]:
    """Yield lines on the written tracks, and on those of `records` that `selection` omits."""
    ids = records["track_id"]
    output_ids = selection.output_ids[ids]
    is_kept, is_false_positive = output_ids >= 0, selection.is_false_positive[ids]
    people = f"{is_kept.sum() / len(tracks.frames):.2f} people per frame"
    track_count = _format_count(len(np.unique(output_ids[is_kept])), "track")
    yield f"Wrote {', '.join(map(str, files))}: {people}, in {track_count}"
    yield from _list_tracks(records, output_ids, tracks.frames)
    if (is_kept & (output_ids != ids)).any():
        joined = _format_list(map(str, np.unique(ids[is_kept])))
        yield f"  The main person was absent in between, so tracks {joined} are joined"
    if (is_other := ~is_kept & ~is_false_positive).any():
        yield f"Left out by --person: {_format_count(len(np.unique(ids[is_other])), 'track')}"
        yield from _list_tracks(records, np.where(is_other, ids, -1), tracks.frames)
    if is_false_positive.any():
        count = _format_count(selection.is_false_positive.sum(), "brief two-view track")
        yield f"Left out as probable false positives, unless --keep-brief: {count}"
        yield from _list_tracks(records, np.where(is_false_positive, ids, -1), tracks.frames)


def describe_empty_frames(tracks: PoseTracks) -> Iterator[str]:
    is_empty = (tracks.track_id < 0).all(1)
    if is_empty.any():
        edges = np.flatnonzero(np.diff(is_empty, prepend=False, append=False))
        ends = zip(tracks.frames[edges[::2]], tracks.frames[edges[1::2] - 1], strict=True)
        ranges = (f"{first} to {last}" if first < last else str(first) for first, last in ends)
        yield f"No pose in {is_empty.sum()} of {len(is_empty)} frames: {_format_list(ranges)}"


def describe_unused_input(
    pipeline: Pipeline, camera_names: list[str], skeleton: Skeleton
) -> Iterator[str]:
    """Yield lines on the detections, and the joints of the input `skeleton`, that were not used."""
    unmatched = pipeline.detection_counts - pipeline.matched_counts
    if unmatched.any():
        count = f"{unmatched.sum()} of {pipeline.detection_counts.sum()} detections"
        by_camera = _format_counts(camera_names, unmatched)
        yield f"Left out {count}, which match no person or repeat one: {by_camera}"
    if unused := [x for x in skeleton.joint_names if x not in pipeline.skeleton.joint_names]:
        count = _format_count(len(unused), "joint")
        name = "COCO" if pipeline.skeleton == COCO17 else "the network"
        yield f"Left out {count} that {name} lacks, unless --all-joints: {_format_list(unused)}"


def describe_inferred_joints(tracks: PoseTracks) -> Iterator[str]:
    assert tracks.views is not None
    is_present = (tracks.track_id >= 0)[..., None]
    is_finite = np.isfinite(tracks.poses[..., 0])
    masks = {
        "were seen by no camera, so they are inferred in npz (views 0) and gaps in CSV and TRC": (
            is_finite & (tracks.views == 0)
        ),
        "were seen by one camera, so their depth is inferred": is_finite & (tracks.views == 1),
        "are gaps, since no two cameras determine them": is_present & ~is_finite,
    }
    total = is_present.sum() * len(tracks.joint_names)
    for description, mask in masks.items():
        if (counts := mask.sum((0, 1))).any():
            by_joint = _format_counts(tracks.joint_names.tolist(), counts)
            yield f"{counts.sum()} of {total} joints {description}: {by_joint}"


def _list_tracks(records: NDArray, ids: NDArray, frames: NDArray) -> Iterator[str]:
    """Describe the longest tracks. `ids` has each record's track, or -1 to skip it."""
    unique, lengths = np.unique(ids[ids >= 0], return_counts=True)
    for track_id in unique[np.argsort(-lengths, kind="stable")[:_MAX_LISTED_ITEMS]]:
        mask = ids == track_id
        numbers = frames[records["row"][mask]]
        span = f"{_format_count(len(numbers), 'frame')} from {numbers[0]} to {numbers[-1]}"
        yield f"  id {track_id}: {span}, {records['views'][mask].mean():.1f} views per joint"
    if len(unique) > _MAX_LISTED_ITEMS:
        yield f"  and {len(unique) - _MAX_LISTED_ITEMS} more"


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _format_counts(names: Sequence[str], counts: NDArray) -> str:
    """List the `names` with a non-zero count, most frequent first."""
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    return _format_list(f"{names[index]} ({counts[index]})" for index in order)


def _format_list(items: Iterable[str]) -> str:
    texts = list(items)
    excess = len(texts) - _MAX_LISTED_ITEMS
    return ", ".join(texts[:_MAX_LISTED_ITEMS]) + f" and {excess} more" * (excess > 0)
