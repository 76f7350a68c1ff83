"""The geometry to draw: poses, cameras and floor tiles in a z-up frame."""

from itertools import product
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from ..geometry import Cameras
from ..geometry.skeleton import skeleton_of
from ..geometry.world import make_z_up_axes
from ..io import PoseTracks
from .body import BodySegments

ADULT_SIZE = 1.6  # the longest side of a pose's bounding box, in metres
_MAX_SAMPLED_POSES = 1500
_OUTLIER_QUANTILE = 0.02
_MIN_TILE_SIZE, _MAX_TILES_PER_SIDE = 0.4, 24  # in body sizes, and a count
_FRUSTUM_LENGTH = 0.17  # in body sizes
_MAX_CAMERA_DISTANCE = 6  # in body sizes from the people; a farther camera is not kept in view
_MAX_LABELED_CAMERAS = 16  # more would hide the people: they shrink, and get no names or poles
_FRUSTUM_EDGES = [(0, 1), (0, 2), (0, 3), (0, 4), (1, 2), (2, 3), (3, 4), (4, 1)]


class Scene(NamedTuple):
    """In metres with z up and the floor at 0, centered on the area that the people cover."""

    frames: NDArray  # (F,)
    poses: NDArray  # (F, P, J, 3), NaN where there is nothing to draw
    track_id: NDArray  # (F, P), -1 for an empty slot
    observed: NDArray  # (F, P, J), false for an inferred joint
    segments: BodySegments  # J includes its midpoints
    body_size: float  # see `measure_body_size`
    frustums: NDArray  # (V, 5, 3): each camera's center, then the corners of its image plane
    camera_names: list[str]  # of all cameras, or empty
    people_points: NDArray  # (N, 3), which span the people, their shadows and labels
    bounding_points: NDArray  # (M, 3): those, and the nearby cameras

    @classmethod
    def from_tracks(
        cls, tracks: PoseTracks, up: ArrayLike, floor: float, rows: NDArray | slice = slice(None)
    ) -> Self:
        """Build a scene.

        Args:
            tracks: a pose file. Without ids its slots are the ids, and without any confidence all
                joints count as observed.
            up: the (3,) vertical in the axes of `tracks`.
            floor: the floor's height along `up`, in metres.
            rows: the indices of the frames to draw.
        """
        axes, size = _make_floor_axes(up), measure_body_size(sample_poses(tracks.poses), up)
        frustums = _compute_frustums(tracks.cameras, _FRUSTUM_LENGTH * size) @ axes.T
        if not np.isfinite(frustums).all() or not np.isfinite(floor):
            raise ValueError("the floor or a camera is not finite")
        sample = sample_poses(tracks.poses[rows]) @ axes.T
        points = _compute_bounding_points(sample, frustums[:, 0], floor, size)
        origin = np.array([*(points.min(0) + points.max(0))[:2] / 2, floor])
        points, frustums = points - origin, frustums - origin
        max_distance = np.abs(points[:, :2]).max(0) + _MAX_CAMERA_DISTANCE * size
        near = frustums[(np.abs(frustums[:, 0, :2]) < max_distance).all(1)]

        poses = (tracks.poses[rows] @ axes.T - origin).astype(np.float32)
        poses[~np.isfinite(poses).all(-1)] = np.nan
        ids = np.where(tracks.track_id[rows] >= 0, tracks.track_id[rows], np.arange(poses.shape[1]))
        observed = (tracks.confidence[rows] > 0) | ~np.any(tracks.confidence > 0)
        if tracks.views is not None:
            observed &= tracks.views[rows] > 0
        names = tracks.camera_names or [str(view) for view in range(len(frustums))]
        names = [f"cam {name}" if name.isdecimal() else name for name in names]  # unlike a track id
        segments = BodySegments.from_skeleton(skeleton_of(tracks.joint_names))
        return cls(
            frames=tracks.frames[rows],
            poses=segments.append_midpoints(poses),
            track_id=np.where(np.isfinite(poses[..., 0]).any(-1), ids, -1),
            observed=segments.append_midpoints(observed.astype(np.float16)) > 0,
            segments=segments,
            body_size=size,
            frustums=frustums,
            camera_names=names if len(names) <= _MAX_LABELED_CAMERAS else [],
            people_points=points,
            bounding_points=np.concatenate([points, *near, near[:, 0] * [1, 1, 0]]),
        )

    @property
    def frustum_edges(self) -> NDArray:
        """(L, 2, 3) segments that draw the cameras."""
        return self.frustums[:, _FRUSTUM_EDGES].reshape(-1, 2, 3)

    @property
    def poles(self) -> NDArray:
        """(V, 2, 3) segments from the labeled cameras to the floor."""
        return self.frustums[: len(self.camera_names), :1] * [[1, 1, 1], [1, 1, 0]]

    @property
    def tile_size(self) -> float:
        """In metres: the smallest of 1, 2 or 5 times a power of ten within the tile limits."""
        floor_size = np.ptp(self.bounding_points[:, :2], axis=0).max()
        min_size = max(_MIN_TILE_SIZE * self.body_size, floor_size / _MAX_TILES_PER_SIDE)
        decade = 10.0 ** np.floor(np.log10(min_size))
        return float(next(step * decade for step in (1, 2, 5, 10) if step * decade >= min_size))

    @property
    def tiles(self) -> NDArray:
        """(T, 4, 3) corners: of the whole floor, and then of each dark checkerboard tile."""
        points = self.bounding_points[:, :2] / self.tile_size
        low, high = np.array([np.floor(points.min(0) - 0.3), np.ceil(points.max(0) + 0.3)], int)
        square = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
        dark = [square + cell for cell in product(*map(range, low, high)) if sum(cell) % 2]
        corners = self.tile_size * np.array([low + square * (high - low), *dark])
        return np.pad(corners, [(0, 0), (0, 0), (0, 1)])


def sample_poses(poses: NDArray) -> NDArray:
    """Return (N, J, 3) evenly sampled non-empty poses of (F, P, J, 3), with NaN for non-finite."""
    frame, slot = np.nonzero(np.isfinite(poses).all(-1).any(-1))
    step = len(frame) // _MAX_SAMPLED_POSES + 1
    sample = poses[frame[::step], slot[::step]].astype(float)
    return np.where(np.isfinite(sample).all(-1, keepdims=True), sample, np.nan)


def measure_body_size(poses: NDArray, up: ArrayLike) -> float:
    """Return the median longest side of the bounding boxes of (N, J, 3) poses, or `ADULT_SIZE`."""
    poses = poses @ _make_floor_axes(up).T
    sides = np.nanmax(poses, 1) - np.nanmin(poses, 1)
    return (float(np.median(sides.max(1))) if len(poses) else 0) or ADULT_SIZE


def _make_floor_axes(up: ArrayLike) -> NDArray:
    """Return a rotation that maps `up` to z, and aligns the tiles with the world's axes."""
    z = np.divide(up, np.linalg.norm(up))
    return make_z_up_axes(z, np.eye(3)[np.abs(z).argmin()])


def _compute_bounding_points(
    poses: NDArray, centers: NDArray, floor: float, size: float
) -> NDArray:
    """Return (N, 3) points that span the poses, their shadows and labels, without outliers."""
    if not len(poses):
        center = centers[:, :2].mean(0) if len(centers) else (0, 0)
        return np.array([*center, floor]) + size * np.array([(-1, -1, 0), (1, 1, 1)])
    radii = np.linalg.norm(poses - np.nanmedian(poses, 1, keepdims=True), axis=-1)
    is_inlier = radii <= np.nanmedian(radii, 1, keepdims=True) + size
    poses = np.where(is_inlier[..., None], poses, np.nan)
    low = np.quantile(np.nanmin(poses, 1), _OUTLIER_QUANTILE, 0, method="lower")
    high = np.quantile(np.nanmax(poses, 1), 1 - _OUTLIER_QUANTILE, 0, method="higher")
    joints = poses[is_inlier].clip(low, high)
    shadows = np.c_[joints[:, :2], np.full(len(joints), floor)]
    return np.concatenate([joints, joints + np.array([0, 0, 0.15 * size]), shadows])


def _compute_frustums(cameras: Cameras | None, length: float) -> NDArray:
    if cameras is None:
        return np.empty((0, 5, 3))
    length *= min(_MAX_LABELED_CAMERAS / cameras.num_views, 1) ** 0.5
    pinholes = cameras.to(torch.float64).replace(distortion=None, fisheye=None)
    corners = pinholes.image_size[:, None] * torch.tensor([(0, 0), (1, 0), (1, 1), (0, 1)])
    offsets = np.pad(length * pinholes.rays(corners).numpy(), [(0, 0), (1, 0), (0, 0)])
    return pinholes.centers[:, None].numpy() + offsets
