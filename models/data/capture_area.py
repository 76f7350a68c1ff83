"""Fixed rigs, and the floor area in which their cameras see a person."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from pose_kernels.geometry import Cameras
from pose_kernels.io.files import InputError

_CELL_COUNT = 128  # along each side of the floor grid
# A person is visible to a camera if the points at both heights, in metres, are.
_HEIGHTS = (0.6, 1.3)
_MIN_RADIUS = 3.0
_MAX_VIEWS, _ALL_VIEWS_PROBABILITY = 12, 0.7
# Around labeled positions, in metres at adult scale.
_POSITION_STD, _NEIGHBOR_MARGIN = 0.3, 1.0


class CaptureArea:
    """The floor area visible to `min_views` cameras, up to just beyond the farthest camera.

    `cameras` must be in metres with z up and the floor at z = 0, aimed above the origin.
    `body_size` is the subjects' size relative to an adult's.
    """

    def __init__(self, cameras: Cameras, min_views: int = 2, body_size: float = 1.0) -> None:
        self.cameras = cameras
        radius = float(cameras.centers[:, :2].norm(dim=-1).max())
        self._cell_size = 2.5 * max(radius, body_size * _MIN_RADIUS) / _CELL_COUNT
        steps = (torch.arange(_CELL_COUNT) + 0.5 - _CELL_COUNT / 2) * self._cell_size
        points = torch.cartesian_prod(steps, steps, body_size * torch.tensor(_HEIGHTS))
        views = cameras.sees(points).unflatten(1, (len(steps), len(steps), -1)).all(-1).sum(0)
        # People mostly stand where the cameras are aimed, so favor cells visible in many views.
        self._weights = ((views >= min_views) * views.double() ** 4).numpy()
        if not self._weights.any():
            raise InputError(
                f"no standing person is visible to {min_views} cameras at once: "
                "check the calibration, its `unit` and its `up` direction"
            )

    def sample_positions(self, rng: Generator, count: int) -> NDArray:
        """Return (count, 3) random floor positions in the area, in metres."""
        cells = rng.choice(_CELL_COUNT**2, count, p=self._weights.ravel() / self._weights.sum())
        xy = np.stack(np.divmod(cells, _CELL_COUNT), 1) + rng.random((count, 2)) - _CELL_COUNT / 2
        return np.pad(xy * self._cell_size, ((0, 0), (0, 1)))

    def contains(self, positions: NDArray) -> NDArray:
        """Return whether each of the (..., 2) `positions` is in the area."""
        cells = np.floor(positions / self._cell_size + _CELL_COUNT / 2).astype(int)
        x, y = np.moveaxis(cells.clip(0, _CELL_COUNT - 1), -1, 0)
        return (self._weights[x, y] > 0) & ((cells >= 0) & (cells < _CELL_COUNT)).all(-1)

    def sample_views(self, rng: Generator, count: int, views: int) -> Cameras:
        """Return cameras for `count` frames: usually all, else `views` to simulate failures."""
        views = _MAX_VIEWS if rng.random() < _ALL_VIEWS_PROBABILITY else views
        selected = self.cameras.select(rng.permutation(self.cameras.num_views)[:views].tolist())
        return selected.replace(K=selected.K.expand(count, -1, -1, -1))


class LabeledArea(CaptureArea):
    """The floor area around the (N, 3) `positions` of labeled subjects, at any height."""

    def __init__(self, cameras: Cameras, positions: NDArray, body_size: float) -> None:
        self.cameras, self._positions, self._body_size = cameras, positions[:, :2], body_size

    def sample_positions(self, rng: Generator, count: int) -> NDArray:
        xy = rng.normal(rng.choice(self._positions, count), _POSITION_STD * self._body_size)
        return np.pad(xy, ((0, 0), (0, 1)))

    def contains(self, positions: NDArray) -> NDArray:
        margin = _NEIGHBOR_MARGIN * self._body_size
        low, high = self._positions.min(0) - margin, self._positions.max(0) + margin
        return ((positions > low) & (positions < high)).all(-1)


@cache
def get_studio() -> CaptureArea:
    """Return a rig like Human3.6M's: four cameras at head height, around a 3.6 × 10 m room."""
    position = np.array([[1.8, 5.0, 1.55], [1.8, -5.0, 1.6], [-1.8, 5.0, 1.5], [-1.8, -5.0, 1.55]])
    cameras = make_cameras(position, [0, 0, 0.95] - position, [0, 0, 1], 1145, (1000, 1000))
    return CaptureArea(cameras, min_views=4)


def make_cameras(
    position: NDArray, forward: NDArray, up: Any, focal: Any, image_size: tuple[int, int]
) -> Cameras:
    """Build pinhole cameras from (..., V, 3) positions and directions. `focal` is in pixels."""
    right = np.cross(forward, up)
    R = np.stack([right, np.cross(forward, right), forward], -2)
    R /= np.linalg.norm(R, axis=-1, keepdims=True)
    K = np.zeros(R.shape)
    K[..., 0, 0] = K[..., 1, 1] = focal
    K[..., 2] = (image_size[0] / 2, image_size[1] / 2, 1)
    t = -(R @ position[..., None])[..., 0]
    return Cameras(torch.from_numpy(K).float(), R, t, image_size)
