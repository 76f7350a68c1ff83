"""Continuous motion of COCO-17 bodies, in metres with z up, as a function of time in seconds."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline

from pose_kernels.models.data import PoseBank

type Motion = Callable[[NDArray], NDArray]  # (F,) times to (F, 17, 3) poses

_CAPTURE_RATE = 30
_JOINT_PAIRS = ("shoulder", "elbow", "wrist", "hip", "knee", "ankle")
_SHOULDER, _HIP = 0, 3
# The nose, eyes and ears relative to the shoulders' midpoint: forward, left and up.
_FACE = np.array([[11, 0, 18], [9, 3, 21], [9, -3, 21], [0, 8, 18], [0, -8, 18]]) / 100
_MIN_CLIP_FRAMES = 100


def draw_smooth_noise(rng: Generator, duration: float, period: float, *shape: int) -> CubicSpline:
    """Return a smooth function of time with unit variance, and one knot every `period`."""
    knots = period * np.arange(-1, duration / period + 3)
    return CubicSpline(knots, rng.normal(size=(len(knots), *shape)))


def draw_procedural_motion(rng: Generator, duration: float) -> Motion:
    """Return a gait of varying cadence with random gestures, along a random path around 0."""
    times = np.arange(0, duration + 0.2, 0.1)
    cycle = PoseBank.make_walk_cycle().limbs
    phase = rng.uniform(0.6, 1) * times + 0.25 * draw_smooth_noise(rng, duration, 2)(times)
    limbs = cycle[np.rint(len(cycle) * (phase + rng.random())).astype(int) % len(cycle)]
    gestures = draw_smooth_noise(rng, duration, 0.8, 6, 2, 3)(times)
    bones = np.diff(limbs, axis=1)
    for joint, amplitude in ((1, 0.4), (2, 0.6), (4, 0.12), (5, 0.12)):
        length = np.linalg.norm(bones[:, joint - 1], axis=-1, keepdims=True)
        direction = _normalize(bones[:, joint - 1] / length + amplitude * gestures[:, joint])
        limbs[:, joint] = limbs[:, joint - 1] + length * direction
    heading = rng.uniform(0, 2 * np.pi) + draw_smooth_noise(rng, duration, 2.5)(times)
    path = rng.uniform(0.1, 0.8) * draw_smooth_noise(rng, duration, 2, 2)(times)
    limbs = _rotate_about_z(limbs, heading[:, None, None])
    limbs[..., :2] += path[:, None, None]
    return CubicSpline(times, _add_face(limbs))


def draw_captured_motion(rng: Generator, duration: float, directory: Path) -> Motion:
    """Return a motion-capture clip, played forward and backward to fill `duration`."""
    clips = _read_clips(directory)
    clip = clips[rng.integers(len(clips))]
    index = rng.integers(len(clip)) + np.arange(int(_CAPTURE_RATE * duration) + 3)
    limbs = clip[abs((index + len(clip) - 1) % (2 * len(clip) - 2) - len(clip) + 1)]
    root = limbs[:, _HIP].mean(1) * [1, 1, 0]
    path = root - root.mean(0)
    path /= max(1, np.linalg.norm(path, axis=-1).max() / 1.5)  # stay within the cameras' view
    limbs = _rotate_about_z(limbs + (path - root)[:, None, None], rng.uniform(0, 2 * np.pi))
    return CubicSpline(np.arange(len(limbs)) / _CAPTURE_RATE, _add_face(limbs))


@cache
def _read_clips(directory: Path) -> list[NDArray]:
    """Return (F, 6, 2, 3) limbs for each clip of a pose bank at `_CAPTURE_RATE`."""
    clips = []
    for path in sorted(directory.glob("*.npz")):
        with np.load(path) as file:
            names, clip = file["joint_names"].tolist(), file["clip"]
            index = [[names.index(f"{side}_{pair}") for side in "lr"] for pair in _JOINT_PAIRS]
            clips += np.split(file["joints"][:, index], np.flatnonzero(np.diff(clip)) + 1)
    return [clip for clip in clips if len(clip) >= _MIN_CLIP_FRAMES]


def _add_face(limbs: NDArray) -> NDArray:
    neck = limbs[:, _SHOULDER].mean(1)
    up = _normalize(neck - limbs[:, _HIP].mean(1))
    forward = _normalize(np.cross(limbs[:, _SHOULDER, 0] - neck, up))
    face = neck[:, None] + _FACE @ np.stack([forward, np.cross(up, forward), up], 1)
    return np.concatenate([face, limbs.reshape(len(limbs), -1, 3)], 1)


def _rotate_about_z(points: NDArray, angle: NDArray | float) -> NDArray:
    rotated = (points[..., 0] + 1j * points[..., 1]) * np.exp(1j * angle)
    return np.stack([rotated.real, rotated.imag, points[..., 2]], -1)


def _normalize(vectors: NDArray) -> NDArray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
