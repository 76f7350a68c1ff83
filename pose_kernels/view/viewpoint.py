"""The virtual camera that views a scene."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .scene import Scene

DEFAULT_ELEVATION = 18.0
_WINDOW_MARGIN = 1.14
_NEAR_PLANE = 0.01  # as a fraction of `Viewpoint.distance`
_AZIMUTHS = [-60.0 + 15 * step for step in range(24)]
_MAX_SAMPLED_FRAMES = 100
_OCCLUSION_RADII = np.array([0.3, 0.7])  # horizontal and vertical, in body sizes


class Viewpoint(NamedTuple):
    """A camera that looks at `target`. It stays outside the scene, and zooms by focal length."""

    target: NDArray
    distance: float
    azimuth: float  # degrees from x toward y
    elevation: float  # degrees above the floor
    window_center: NDArray = np.zeros(2)  # of the visible rectangle, in normalized coordinates
    window_size: NDArray = np.ones(2)

    @classmethod
    def from_scene(
        cls,
        scene: Scene,
        aspect: float,
        azimuth: float | None = None,
        elevation: float = DEFAULT_ELEVATION,
        zoom: float = 1.0,
        include_cameras: bool = True,
    ) -> "Viewpoint":
        """Fit a viewpoint to the scene's `bounding_points`.

        Args:
            scene: the scene to view.
            aspect: the image's width divided by its height.
            azimuth: in degrees; by default where the people appear large and least occluded.
            elevation: in degrees.
            zoom: the magnification. Above 1 the window also moves toward the people.
            include_cameras: if false, fit the window to the people alone.
        """
        points = np.concatenate([scene.bounding_points, *scene.frustums, scene.tiles[0]])
        distance = 1.2 * float(np.linalg.norm(np.ptp(points, axis=0)))
        target = np.array([0, 0, scene.bounding_points[:, 2].mean()])
        visible_points = scene.bounding_points if include_cameras else scene.people_points

        def fit_window(azimuth: float) -> "Viewpoint":
            projected = cls(target, distance, azimuth, elevation).project(visible_points)
            low, high = projected[:, :2].min(0), projected[:, :2].max(0)
            center = (low + high) / 2 / max(zoom, 1) ** 2
            size = _WINDOW_MARGIN * (high - low).clip(scene.body_size / distance) / zoom
            return cls(target, distance, azimuth, elevation, center, size)

        def compute_cost(viewpoint: "Viewpoint") -> float:
            height = (viewpoint.window_size / [aspect, 1]).max()
            return height * (1 + _estimate_occlusion(scene, viewpoint))

        return min(map(fit_window, _AZIMUTHS if azimuth is None else [azimuth]), key=compute_cost)

    def project(self, points: NDArray) -> NDArray:
        """Map (..., 3) points to normalized right, up and depth; NaN before the near plane."""
        pan, tilt = np.radians([self.azimuth, self.elevation])
        right = np.array([-np.sin(pan), np.cos(pan), 0])
        back = np.array([np.cos(pan) * np.cos(tilt), np.sin(pan) * np.cos(tilt), np.sin(tilt)])
        offsets, up = points - self.target, np.cross(back, right)
        depth = self.distance - offsets @ back
        depth = np.where(depth > _NEAR_PLANE * self.distance, depth, np.nan)
        return np.stack([offsets @ right / depth, offsets @ up / depth, depth], -1)


def _estimate_occlusion(scene: Scene, viewpoint: Viewpoint) -> float:
    """Return roughly how often people and labeled cameras overlap in the image."""
    poses = scene.poses[:: len(scene.poses) // _MAX_SAMPLED_FRAMES + 1]
    people = np.ma.masked_invalid(viewpoint.project(poses)[..., :2]).mean(2).filled(np.nan)
    cameras = viewpoint.project(scene.frustums[: len(scene.camera_names), 0])[None, :, :2]
    radii = _OCCLUSION_RADII * scene.body_size / viewpoint.distance

    def count_neighbors(points: NDArray, others: NDArray) -> float:
        """Return the mean soft count of (F, N, 2) `others` near each of (F, M, 2) `points`."""
        proximity = np.exp(-np.square((points[:, :, None] - others[:, None]) / radii).sum(-1))
        return np.nansum(proximity) / max(np.isfinite(points[..., 0]).sum(), 1)

    within_groups = sum(max(count_neighbors(group, group) - 1, 0) for group in (people, cameras))
    return within_groups + count_neighbors(people, cameras)
