"""Offline processing of whole tracks: collection, selection and smoothing."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solveh_banded

from pose_kernels.geometry.skeleton import skeleton_of
from pose_kernels.io import InputError, PoseTracks
from pose_kernels.io.trc_rows import make_row_grid

from .live import TrackedPeople
from .main_person import find_main_tracks
from .records import collect_records, pack_records

_MAX_BRIEF_FRAMES = 4  # a chance intersection of two cameras' rays lasts no longer
_MAX_BRIEF_DURATION_RATIO = 0.2  # of the recording
_MAX_BRIEF_POSE_RATIO = 0.1  # beyond this, brief tracks are normal for the recording, and are kept
_CONFIRMING_JOINT_RATIO = 0.25  # of joints with three views: three rays seldom intersect by chance
_MAX_SMOOTHED_GAP_FRAMES = 30
_MAX_PERIOD_FRAMES = 2000  # a stiffer system is too ill-conditioned for float64


class TrackSelection(NamedTuple):
    """Both fields are indexed by the `Pipeline`'s track id."""

    output_ids: NDArray  # the track's id in the result, or -1 if it is omitted
    is_false_positive: NDArray  # whether it is omitted as a brief two-view track


def gather(
    frames: NDArray,
    people: Iterable[TrackedPeople],
    joint_names: Sequence[str],
    person: int | str | None = None,
    keep_brief: bool = False,
    *,
    target: NDArray | None = None,
    body: float = 1.0,
) -> PoseTracks:
    """Collect per-frame results into arrays, in which each track has one slot throughout.

    Args:
        frames: (F,) frame numbers.
        people: the F results of a `Pipeline`.
        joint_names: the J names of their joints.
        person: the id of the only track to keep, or "main" for all tracks of the subject.
        keep_brief: also keep the brief two-view tracks that are probably false positives.
        target: `Pipeline.target`, near which "main" prefers a person.
        body: `World.body`, which scales the distances that "main" compares.

    Returns:
        Tracks with (F, P, J, 3) poses in metres.
    """
    records = collect_records(people, len(frames), len(joint_names))
    selection = select_tracks(records, frames, joint_names, person, keep_brief, target, body)
    return pack_records(records, selection.output_ids, frames, joint_names)


def select_tracks(
    records: NDArray,
    frames: NDArray,
    joint_names: Sequence[str],
    person: int | str | None,
    keep_brief: bool,
    target: NDArray | None,
    body: float,
) -> TrackSelection:
    """Select among the tracks of `collect_records`. The other arguments are those of `gather`."""
    lengths = np.bincount(records["track_id"])
    ids = np.arange(len(lengths))
    is_false_positive = _find_false_positives(records, frames) & (not keep_brief)
    keep = (lengths > 0) & ~is_false_positive
    if person is None:
        return TrackSelection(np.where(keep, ids, -1), is_false_positive)
    if person == "main":
        selected = find_main_tracks(records, keep, skeleton_of(joint_names), target, body)
    elif person in records["track_id"]:
        selected = [int(person)]
    else:
        longest = ", ".join(map(str, np.argsort(-lengths, kind="stable")[:10])) or "none"
        raise InputError(f"`person={person}`: no such track; the longest are {longest}")
    keep = np.isin(ids, selected)
    return TrackSelection(np.where(keep, min(selected, default=-1), -1), is_false_positive & ~keep)


def _find_false_positives(records: NDArray, frames: NDArray) -> NDArray:
    """Return a mask, indexed by track id, of the brief tracks that no third camera confirms."""
    ids = records["track_id"]
    lengths = np.bincount(ids)
    # With every nth frame, a track of few poses is not brief.
    durations = 1 + (lengths - 1) * (np.median(np.diff(frames)) if len(frames) > 1 else 1)
    is_brief = (lengths > 0) & (durations <= _MAX_BRIEF_FRAMES)
    is_brief &= lengths <= _MAX_BRIEF_DURATION_RATIO * len(frames)
    is_brief &= np.bincount(ids, (records["views"] >= 3).mean(1) > _CONFIRMING_JOINT_RATIO) == 0
    return is_brief & (lengths[is_brief].sum() <= _MAX_BRIEF_POSE_RATIO * len(ids))


def smooth(tracks: PoseTracks, period: float) -> PoseTracks:
    """Low-pass filter each track with Whittaker's smoother, which has zero phase.

    Its response is close to that of a forward-backward second-order Butterworth filter, but it
    handles gaps, and weights each joint by its confidence.

    Args:
        tracks: as `gather` returns them.
        period: the cutoff period in frame numbers, at which the gain is 0.5.

    Returns:
        `tracks` with smoothed `poses`.
    """
    if not len(tracks.frames):
        return tracks
    grid = make_row_grid(tracks.frames)
    stiffness = (2 * np.sin(np.pi / np.clip(period / grid.period, 2, _MAX_PERIOD_FRAMES))) ** -4
    poses = tracks.poses.copy()
    for slot, ids in enumerate(tracks.track_id.T):
        rows = np.flatnonzero(ids >= 0)
        times = grid.row_numbers[rows]
        breaks = (np.diff(ids[rows]) != 0) | (np.diff(times) > _MAX_SMOOTHED_GAP_FRAMES)
        for segment in np.split(np.arange(len(rows)), np.flatnonzero(breaks) + 1):
            for joint in range(poses.shape[2]):
                valid = segment[np.isfinite(poses[rows[segment], slot, joint, 0])]
                if len(valid) > 2:
                    index = rows[valid], slot, joint
                    weights = tracks.confidence[index] ** 2 + 1e-3
                    poses[index] = _fit_whittaker(times[valid], poses[index], weights, stiffness)
    return tracks._replace(poses=poses)


def _fit_whittaker(times: NDArray, values: NDArray, weights: NDArray, stiffness: float) -> NDArray:
    """Return the curve that minimizes Σ weight · error² + stiffness · Σ (second difference)²."""
    times = times - times[0]
    stencils = ([1, 4, 1], [-2, -2, 0], [1, 0, 0])
    bands = stiffness * np.array([np.convolve(np.ones(times[-1] - 1), s) for s in stencils])
    weights = weights / np.median(weights)
    bands[0, times] += weights
    targets = np.zeros((times[-1] + 1, 3))
    targets[times] = weights[:, None] * (values - values[0])  # exact far from the world's origin
    return values[0] + solveh_banded(bands, targets, lower=True)[times]
