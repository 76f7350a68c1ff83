"""Simulated scenes of people among random or given cameras."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.rays import is_locatable

from .bodies import ADULT_CENTER_HEIGHT, PoseSource
from .capture_area import CaptureArea, make_cameras
from .detector import simulate_detector

IMAGE_SIZE = (1024, 768)
_MIN_SEPARATION = 0.45  # between people, in metres at adult scale
# Small view counts are sampled most often: there a network gains most over triangulation.
VIEW_COUNTS = (2, 2, 2, 3, 3, 3, 3, 4, 4, 5, 5, 6, 8)
PERSON_COUNTS = (1, 2, 3, 3, 4, 4, 5)

# Maps poses, cameras and a generator to keypoints, as `simulate_detector` does.
type Detector = Callable[[NDArray, Cameras, Generator], NDArray]


class Scenes(NamedTuple):
    """B frames, each with separate cameras. Person p is detection p in every view."""

    cameras: Cameras  # B × V
    poses: Tensor  # (B, P, J, 3) in metres
    keypoints: Tensor  # (B, V, P, J, 3) as x, y and confidence, zeros where not reported

    @property
    def locatable(self) -> Tensor:
        """(B, P) mask of the people with enough joints reported in at least two views."""
        return is_locatable(self.keypoints[..., 2].transpose(1, 2))


def sample_scenes(
    bank: PoseSource,
    rng: Generator,
    count: int,
    views: int,
    people: int,
    area: CaptureArea | None = None,
    detector: Detector | None = None,
) -> Scenes:
    """Simulate frames of people and their detections.

    Args:
        bank: the source of bodies. Its `body_size` scales the random cameras, the spacing and
            the detector's errors.
        rng: the random generator.
        count: the frame count B.
        views: the number of random cameras, or the argument of `area.sample_views`.
        people: the person count P.
        area: a fixed rig to use in place of random cameras.
        detector: replaces `simulate_detector`.
    """
    if area:
        cameras = area.sample_views(rng, count, views)
    else:
        cameras = sample_rigs(rng, count, views, bank.body_size, bank.center_height)
    poses = bank.sample(rng, count * people).reshape(count, people, -1, 3)
    poses += _sample_positions(rng, count, people, area, bank.body_size)[:, :, None]
    default_detector = partial(simulate_detector, skeleton=bank.skeleton, body_size=bank.body_size)
    keypoints = (detector or default_detector)(poses, cameras, rng)
    return Scenes(cameras, torch.from_numpy(poses).float(), torch.from_numpy(keypoints).float())


def sample_rigs(
    rng: Generator,
    count: int,
    views: int,
    body_size: float = 1.0,
    center_height: float = ADULT_CENTER_HEIGHT,
) -> Cameras:
    """Return `count` × `views` cameras, spaced unevenly on arcs of room or hall size.

    The rig is scaled by `body_size`, and aimed at about `center_height` metres above the origin.
    """
    shape = (count, views)
    arc = np.radians(rng.uniform(120, 500, (count, 1)).clip(max=360))
    steps = (np.arange(views) + rng.uniform(-0.35, 0.35, shape)) / views
    azimuth = rng.uniform(0, 2 * np.pi, (count, 1)) + arc * steps
    scale = np.where(rng.random((count, 1)) < 0.15, rng.uniform(1, 2.2, (count, 1)), 1)
    distance, height = scale * rng.uniform(2, 6, shape), scale * rng.uniform(0.9, 3.1, shape)
    position = np.stack([distance * np.cos(azimuth), distance * np.sin(azimuth), height], -1)

    forward = rng.normal([0, 0, ADULT_CENTER_HEIGHT], [0.3, 0.3, 0.15], (*shape, 3)) - position
    up = rng.normal([0, 0, 1], 0.03, (*shape, 3))
    focal = IMAGE_SIZE[0] * rng.uniform(0.5, 1.1, shape)
    position = body_size * position + [0, 0, center_height - body_size * ADULT_CENTER_HEIGHT]
    return make_cameras(position, forward, up, focal, IMAGE_SIZE)


def _sample_positions(
    rng: Generator, count: int, people: int, area: CaptureArea | None, body_size: float
) -> NDArray:
    """Return (count, people, 3) floor positions: clustered, but `_MIN_SEPARATION` apart."""
    candidates = rng.normal(0, rng.uniform(0.5, 1.1, (count, 1, 1, 1)), (count, people, 16, 2))
    # Each person's last candidate is a distant fallback that never collides.
    candidates[:, :, -1] = np.arange(people)[:, None] * [0.5, 0] + [0, 8]
    candidates *= body_size
    inside = np.ones(candidates.shape[:3], bool)
    if area is not None:
        candidates[:, 0] = 0
        candidates += area.sample_positions(rng, count)[:, None, None, :2]
        inside[..., :-1] = area.contains(candidates[:, :, :-1])
        inside[:, 0] = True
    positions = np.zeros((count, people, 3))
    for person in range(people):
        offsets = candidates[:, person, :, None] - positions[:, None, :person, :2]
        is_free = (np.linalg.norm(offsets, axis=-1) >= body_size * _MIN_SEPARATION).all(-1)
        first_free = (is_free & inside[:, person]).argmax(-1)
        positions[:, person, :2] = candidates[np.arange(count), person, first_free]
    return positions
