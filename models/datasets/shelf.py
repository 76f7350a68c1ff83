"""Shelf and Campus (Belagiannis et al., 2014), whose labels share one layout."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pose_kernels.geometry.skeleton import SHELF14
from pose_kernels.io.files import InputError

from .matlab import open_matlab_file
from .take import Take

LABELS = "actorsGT.mat"
SHELF_TEST_FRAMES = range(300, 601)
CAMPUS_TEST_FRAMES = (*range(350, 471), *range(650, 751))
IMAGE_SIZES = {"shelf": (1032, 776), "campus": (360, 288)}  # their calibrations have none


def read_shelf(path: str | Path, frames: Sequence[int] | None = SHELF_TEST_FRAMES) -> list[Take]:
    """Read Shelf from actorsGT.mat or its directory. `frames=None` reads every frame.

    Returns:
        One take, in metres with z up, with one slot per actor.
    """
    return _read_take("Shelf", Path(path), frames)


def read_campus(path: str | Path, frames: Sequence[int] | None = CAMPUS_TEST_FRAMES) -> list[Take]:
    """Read Campus from actorsGT.mat or its directory. `frames=None` reads every frame.

    Returns:
        One take, in metres with z up, with one slot per actor.
    """
    return _read_take("Campus", Path(path), frames)


def read_training_take(path: Path, dataset: str) -> Take:
    """Read every frame of `dataset`, "shelf" or "campus", that is not in its test set."""
    (take,) = (read_shelf if dataset == "shelf" else read_campus)(path, None)
    test_frames = SHELF_TEST_FRAMES if dataset == "shelf" else CAMPUS_TEST_FRAMES
    return take.select_frames(~np.isin(take.frames, test_frames))


def is_campus(path: Path) -> bool:
    """Tell by the actor count of label file `path`: Campus has three, and Shelf has four."""
    with open_matlab_file(path, f"Shelf's or Campus's {LABELS}", "actor3D") as variables:
        return variables["actor3D"].size == 3


def _read_take(name: str, path: Path, frames: Sequence[int] | None) -> list[Take]:
    path = path / LABELS if path.is_dir() else path
    with open_matlab_file(path, f"{name}'s {LABELS}", "actor3D") as variables:
        actors: list[NDArray] = [actor.ravel() for actor in variables["actor3D"].ravel()]
        length = min(map(len, actors))
        frames = range(length) if frames is None else frames
        if length <= max(frames):
            raise InputError(f"{path}: the labels end at frame {length - 1}, before {max(frames)}")
        poses = np.full((len(frames), len(actors), len(SHELF14), 3), np.nan)
        for row, frame in enumerate(frames):
            for slot, actor in enumerate(actors):
                if actor[frame].size:
                    poses[row, slot] = actor[frame].reshape(len(SHELF14), 3)
    return [Take(name, np.array(frames), poses, SHELF14)]
