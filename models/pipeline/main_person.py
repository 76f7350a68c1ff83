"""Selection of a recording's subject, whose absences may have split them into several tracks.

The subject is well observed, moves, and is where the cameras are aimed. Distances are in metres at
adult scale.
"""

from bisect import bisect, insort
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pose_kernels.geometry import Skeleton

_MAX_SAMPLED_POSES = 200  # per track
_NOISE_PER_RESIDUAL = 2.0  # a motionless joint's displacement, relative to its ray distance
_FULL_MOTION = 0.04  # the joints' mean displacement at which a track counts as moving
_MOTIONLESS_WEIGHT = 0.15  # of a motionless track's observations, relative to a moving one's
_TARGET_RADIUS = 1.5  # the distance from the cameras' target at which the weight halves
_MAX_LOG_SIZE_RATIO = 0.1  # between the bone lengths of one person's tracks
_MAX_MOTIONLESS, _MIN_MOVING = 0.1, 0.5  # of `TrackSummary.motion`
_RESUME_DISTANCE = 1.0  # within which a moving track may continue as a motionless one
_SUCCESSOR_COUNT = 8  # the later tracks that are compared with each track


class TrackSummary(NamedTuple):
    track_id: int
    rows: tuple[int, int]  # the first and the last
    start: NDArray  # (3,) the first pose's centroid
    end: NDArray  # (3,) the last pose's centroid
    bone_lengths: NDArray  # (bones,) medians, NaN if not observed
    motion: float  # 0 if motionless, up to 1
    score: float


def find_main_tracks(
    records: NDArray, is_candidate: NDArray, skeleton: Skeleton, target: NDArray | None, body: float
) -> list[int]:
    """Return the ascending ids of the main person's tracks, which do not overlap in time.

    Args:
        records: from `collect_records`.
        is_candidate: a mask indexed by track id.
        skeleton: the poses' joints.
        target: the (3,) point in metres at which the cameras are aimed, if known.
        body: the subjects' size relative to an adult's.
    """
    order = records["track_id"].argsort(kind="stable")
    indices_by_id = np.split(order, np.bincount(records["track_id"]).cumsum())
    tracks = [
        _summarize_track(records, indices_by_id[track_id], skeleton, target, body)
        for track_id in np.flatnonzero(is_candidate)
    ]
    people = _link_tracks(sorted(tracks, key=lambda track: track.rows))
    main = max(people, key=lambda person: sum(track.score for track in person), default=[])
    return sorted(track.track_id for track in main)


def _summarize_track(
    records: NDArray, indices: NDArray, skeleton: Skeleton, target: NDArray | None, body: float
) -> TrackSummary:
    count = min(len(indices), _MAX_SAMPLED_POSES)
    sample = records[indices[np.linspace(0, len(indices) - 1, count).astype(int)]]
    poses = (sample["poses"].astype(float) - (0 if target is None else target)) / body
    centroids = np.nanmean(poses, 1)
    poses[sample["views"] < 2] = np.nan  # inferred joints jitter

    displacement = _compute_median(np.linalg.norm(poses - _compute_median(poses), axis=-1))
    noise = _NOISE_PER_RESIDUAL * _compute_median(sample["residual"].ravel()) / body
    excess = np.nansum(displacement - noise) / max(np.isfinite(displacement).sum(), 1)
    motion = float(np.clip(excess / _FULL_MOTION, 0, 1))
    support = (sample["confidence"] * sample["views"]).sum(1)
    if target is not None:
        support = support / (1 + np.square(centroids).sum(1) / _TARGET_RADIUS**2)
    score = len(indices) * support.mean() * np.interp(motion, (0, 1), (_MOTIONLESS_WEIGHT, 1))

    proximal, distal = np.array(skeleton.bones, int).reshape(-1, 2).T
    return TrackSummary(
        track_id=int(sample["track_id"][0]),
        rows=(int(sample["row"][0]), int(sample["row"][-1])),
        start=centroids[0],
        end=centroids[-1],
        bone_lengths=_compute_median(np.linalg.norm(poses[:, proximal] - poses[:, distal], axis=2)),
        motion=motion,
        score=float(score),
    )


def _link_tracks(tracks: list[TrackSummary]) -> list[list[TrackSummary]]:
    """Group chronological `tracks` by person, most similar first. Simultaneous tracks differ."""
    first_rows = [track.rows[0] for track in tracks]
    links = []
    for earlier, track in enumerate(tracks):
        first = bisect(first_rows, track.rows[1])
        for later in range(first, min(first + _SUCCESSOR_COUNT, len(tracks))):
            links.append((_compute_link_cost(track, tracks[later]), earlier, later))

    groups = [[index] for index in range(len(tracks))]  # each track's person, as sorted indices

    def is_overlapping(index: int, group: list[int]) -> bool:
        position = bisect(group, index)
        neighbors = (tracks[other].rows for other in group[max(position - 1, 0) : position + 1])
        first_row, last_row = tracks[index].rows
        return any(first <= last_row and first_row <= last for first, last in neighbors)

    for _, earlier, later in sorted(link for link in links if link[0] < np.inf):
        smaller, larger = sorted((groups[earlier], groups[later]), key=len)
        if not any(is_overlapping(index, larger) for index in smaller):
            for index in smaller:
                insort(larger, index)
                groups[index] = larger
    unique = (group for index, group in enumerate(groups) if group[0] == index)
    return [[tracks[index] for index in group] for group in unique]


def _compute_link_cost(earlier: TrackSummary, later: TrackSummary) -> float:
    """Return the dissimilarity of two tracks, which is infinite for different people."""
    lengths = np.stack([earlier.bone_lengths, later.bone_lengths])
    earlier_total, later_total = lengths[:, (lengths > 0).all(0)].sum(1)
    size = abs(np.log(later_total / earlier_total)) / _MAX_LOG_SIZE_RATIO if earlier_total else 0
    min_motion, max_motion = sorted((earlier.motion, later.motion))
    distance = np.linalg.norm(later.start - earlier.end) / _RESUME_DISTANCE
    # A person who reappears elsewhere has walked there, which a motionless bystander has not.
    if size > 1 or (min_motion < _MAX_MOTIONLESS and max_motion > _MIN_MOVING and distance > 1):
        return np.inf
    return float(size + max_motion - min_motion + distance / (1 + distance))


def _compute_median(values: NDArray) -> NDArray:
    """As `np.nanmedian` over axis 0, but without a warning for an all-NaN slice."""
    middle = (np.count_nonzero(~np.isnan(values), axis=0, keepdims=True) - 1) // 2
    return np.take_along_axis(np.sort(values, 0), middle, 0)[0]
