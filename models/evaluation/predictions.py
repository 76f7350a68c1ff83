"""Predictions paired with their labels, and their reader for pose files."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pose_kernels.geometry.skeleton import Skeleton, skeleton_of
from pose_kernels.io import InputError, PoseTracks, read_poses
from pose_kernels.io.files import wrap_read_errors

from ..datasets import Take


class Prediction(NamedTuple):
    """The predicted poses for each frame of a take."""

    take: Take
    poses: NDArray  # (F, P, J, 3) in metres, in the take's world; NaN where there is none
    skeleton: Skeleton
    scores: NDArray  # (F, P), by which AP ranks the poses


def read_predictions(path: Path, takes: list[Take], frame_offset: int = 0) -> list[Prediction]:
    """Read one prediction per take. Frame n of a file is frame n + `frame_offset` of its take.

    `path` is the pose file of a single take, or a directory of files such as S9/Walking 1.npz.
    """
    if not path.is_dir() and len(takes) > 1:
        raise InputError(
            f"{path}: the labels have {len(takes)} takes: pass a directory with one file per take, "
            f"such as {takes[0].name}.npz, or select this file's take with `takes`"
        )
    paths = [path / f"{take.name}.npz" if path.is_dir() else path for take in takes]
    return [_read_prediction(*pair, frame_offset) for pair in zip(paths, takes, strict=True)]


def read_labeled_poses(path: str | Path) -> list[Take]:
    """Read a pose file as the ground truth of a custom recording."""
    tracks, skeleton = _read_pose_file(Path(path))
    return [Take(Path(path).stem, tracks.frames, tracks.poses, skeleton)]


def _read_pose_file(path: Path) -> tuple[PoseTracks, Skeleton]:
    tracks = read_poses(path)
    with wrap_read_errors(path, "a pose_kernels pose file"):
        return tracks, skeleton_of(tracks.joint_names)


def _read_prediction(path: Path, take: Take, frame_offset: int) -> Prediction:
    return pair_tracks(path, *_read_pose_file(path), take, frame_offset)


def pair_tracks(
    path: Path, tracks: PoseTracks, skeleton: Skeleton, take: Take, frame_offset: int
) -> Prediction:
    """Select the frames of `take` from `tracks`. Errors are attributed to `path`."""
    row_of = {frame + frame_offset: row for row, frame in enumerate(tracks.frames.tolist())}
    frames = take.frames.tolist()
    if missing := sum(frame not in row_of for frame in frames):
        start = min(tracks.frames.tolist(), default=frames[0])
        offset = frames[0] - start
        hint = f"if its frame {start} is {take.name}'s {frames[0]}, pass `frame_offset={offset}`; "
        raise InputError(
            f"{path}: lacks {missing} of {take.name}'s test frames, {frames[0]} to {frames[-1]}; "
            f"{hint if offset != frame_offset else ''}to score a subset, select `frames`"
        )
    rows = [row_of[frame] for frame in frames]
    scores = np.nan_to_num(tracks.confidence[rows]).mean(-1)
    return Prediction(take, tracks.poses[rows], skeleton, scores)
