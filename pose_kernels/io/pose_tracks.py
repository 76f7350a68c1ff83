"""Tracked 3D poses."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..geometry import Cameras

# For metres in text files. Nanometres resolve an insect's joints too.
LENGTH_FORMAT = "%.9f"


class PoseTracks(NamedTuple):
    """Poses over time. An empty slot has NaN poses, confidence 0 and track_id -1."""

    poses: NDArray  # (frames, people, joints, 3) in metres
    confidence: NDArray  # (frames, people, joints)
    track_id: NDArray  # (frames, people)
    frames: NDArray  # (frames,)
    joint_names: NDArray  # (joints,)
    residual: NDArray | None = None  # (frames, people, joints) ray distance in metres, or NaN
    views: NDArray | None = None  # (frames, people, joints) number of observing cameras
    up: NDArray | None = None  # (3,) the world's vertical
    floor: float | None = None  # the floor's height along `up`, in metres
    fps: float | None = None
    camera_names: list[str] | None = None
    cameras: Cameras | None = None  # in metres

    @property
    def measured(self) -> NDArray:
        """(frames, people, joints): false for a joint that is NaN, or that no camera observed."""
        is_finite = np.isfinite(self.poses).all(-1)
        return is_finite if self.views is None else is_finite & (self.views > 0)

    def check_fields(self) -> None:
        """Raise `ValueError` if the shapes are inconsistent, or `up` or `fps` is invalid."""
        if np.ndim(self.track_id) != 2 or np.ndim(self.frames) != 1:
            raise ValueError("track_id and frames must have shapes (frames, people) and (frames,)")
        slots = (len(self.frames), np.shape(self.track_id)[1])
        joints = (*slots, len(self.joint_names))
        shapes = {"poses": (*joints, 3), "track_id": slots, "up": (3,)}
        shapes |= dict.fromkeys(["confidence", "residual", "views"], joints)
        for name, shape in shapes.items():
            if (array := getattr(self, name)) is not None and np.shape(array) != shape:
                raise ValueError(f"{name} must have shape {shape}, got {np.shape(array)}")
        if self.up is not None and not 0 < np.linalg.norm(self.up) < np.inf:
            raise ValueError(f"up must be finite and non-zero, got {self.up}")
        if self.fps is not None and not 0 < self.fps < np.inf:
            raise ValueError(f"fps must be finite and positive, got {self.fps}")
        if self.cameras and self.camera_names and len(self.camera_names) != self.cameras.num_views:
            raise ValueError(f"camera_names must have {self.cameras.num_views} entries")
