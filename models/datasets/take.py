"""The type that every dataset is read into."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pose_kernels.geometry import Cameras, Skeleton
from pose_kernels.io.files import InputError, natural_sort_key


class Take(NamedTuple):
    """One labeled recording. A single-person recording may also have cameras and 2D keypoints."""

    name: str  # such as "S9/Walking 1"
    frames: NDArray  # (F,) the dataset's frame numbers
    poses: NDArray  # (F, P, J, 3) in metres, in the dataset's world; NaN where there is no label
    skeleton: Skeleton
    up: tuple[float, float, float] = (0, 0, 1)
    views: tuple[str, ...] = ()
    cameras: Cameras | None = None  # in metres
    keypoints: NDArray | None = None  # (F, V, J, 3) as x, y and confidence
    keypoint_skeleton: Skeleton | None = None

    @property
    def subject(self) -> str:
        """The part of `name` before the slash, such as "S9"."""
        return self.name.partition("/")[0]

    def select_frames(self, rows: slice | NDArray) -> Self:
        """Return a copy with only the frames at indices `rows`."""
        keypoints = None if self.keypoints is None else self.keypoints[rows]
        return self._replace(frames=self.frames[rows], poses=self.poses[rows], keypoints=keypoints)

    def select_views(self, views: Sequence[str]) -> Self:
        """Return a copy with only the cameras named `views`, in that order."""
        indices = find_view_indices(self.name, self.views, views)
        return self._replace(
            views=tuple(views),
            cameras=None if self.cameras is None else self.cameras.select(indices),
            keypoints=None if self.keypoints is None else self.keypoints[:, indices],
        )


def find_view_indices(source: str | Path, names: Sequence[str], views: Sequence[str]) -> list[int]:
    """Return the index in `names` of each of `views`. Errors are attributed to `source`."""
    if unknown := [view for view in views if view not in names]:
        raise InputError(f"{source}: no camera {unknown[0]!r}, only {', '.join(names)}")
    return [names.index(view) for view in views]


def select_takes(path: Path, names: Collection[str], requested: Sequence[str] | None) -> list[str]:
    """Return the `names` that match a requested take or subject, such as "S9". None means all."""
    names = sorted(names, key=natural_sort_key)
    selected = []
    for request in names if requested is None else requested:
        matches = [name for name in names if f"{name}/".lower().startswith(f"{request}/".lower())]
        if not matches:
            subjects = dict.fromkeys(name.partition("/")[0] for name in names)
            raise InputError(f"{path}: no take {request!r}, only {', '.join(subjects)}")
        selected += matches
    return list(dict.fromkeys(selected))


def append_confidence(pixels: NDArray) -> NDArray:
    """Convert (..., 2) `pixels` to (..., 3) keypoints: confidence 1 if finite, else all zeros."""
    keypoints = np.ones((*pixels.shape[:-1], 3), np.float32)
    keypoints[..., :2] = pixels
    keypoints[~np.isfinite(pixels).all(-1)] = 0
    return keypoints
