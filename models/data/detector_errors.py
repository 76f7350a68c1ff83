"""A detector's errors on a labeled recording, resampled for other poses and cameras."""

from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from pose_kernels.geometry import Cameras

from .recording import LabeledRecording, project_poses

_MAX_DETECTION_COUNT = 50_000
_RAYLEIGH_MEDIAN = 1.177  # of a 2D Gaussian error's length, in standard deviations
_SWAP_ERROR_RATIO = 4  # a keypoint this many times nearer to the mirror joint is a swap
_LOG_SCALE_STD = 0.2
# The means of the per-scene rates of failures that a short recording may lack.
_EXTRA_MISSING_RATE, _EXTRA_OUTLIER_RATE = 0.02, 0.005
_OUTLIER_STD = 0.2  # in metres at adult scale


class DetectorErrors(NamedTuple):
    """M detections of J joints."""

    offsets: NDArray  # (M, J, 2) in metres at the joint's depth, along the image's axes
    confidence: NDArray  # (M, J), 0 where the joint was not reported
    source_joints: NDArray  # (M, J): the joint that was detected; the mirror joint after a swap
    body_size: float

    @classmethod
    def from_recording(cls, recording: LabeledRecording) -> Self:
        """Measure the errors of the matched keypoints. Unlabeled joints copy another frame's."""
        step = -(-recording.keypoints[..., 0, 0].size // _MAX_DETECTION_COUNT)
        recording = recording.select_frames(np.flatnonzero(recording.locatable.any(1))[::step])
        pixels, pixels_per_meter = project_poses(recording.poses, recording.cameras)
        keypoints, mirror = recording.keypoints, recording.skeleton.mirror_indices
        direct, swapped = (
            (keypoints[..., :2] - target) / pixels_per_meter
            for target in (pixels, pixels[..., mirror, :])
        )
        direct_error, swapped_error = (np.linalg.norm(x, axis=-1) for x in (direct, swapped))
        is_swap = direct_error > _SWAP_ERROR_RATIO * swapped_error
        # A subject outside a camera's image says nothing about the detector.
        size = recording.cameras.image_size[:, None, None].numpy()
        is_relevant = ((pixels >= 0) & (pixels < size)).all(-1) | (keypoints[..., 2] > 0)
        rows = (is_relevant & np.isfinite(direct_error)).any(-1)
        offsets = np.where(is_swap[..., None], swapped, direct)[rows]
        confidence = keypoints[..., 2][rows]
        sources = np.where(is_swap, mirror, np.arange(len(mirror)))[rows]
        for joint, is_known in enumerate(np.isfinite(offsets).all(-1).T):
            if is_known.any():
                donors = np.resize(np.flatnonzero(is_known), (~is_known).sum())
                for field in (offsets, confidence, sources):
                    field[~is_known, joint] = field[donors, joint]
        confidence = confidence * np.isfinite(offsets).all(-1)
        offsets = np.where(confidence[..., None] > 0, offsets, 0)
        return cls(offsets, confidence, sources, recording.body_size)

    @property
    def std(self) -> float:
        """A robust estimate of the inliers' standard deviation per axis, in metres."""
        is_confident = self.confidence >= np.median(self.confidence[self.confidence > 0]) / 2
        return (
            float(np.median(np.linalg.norm(self.offsets[is_confident], axis=-1))) / _RAYLEIGH_MEDIAN
        )

    def simulate(self, poses: NDArray, cameras: Cameras, rng: Generator) -> NDArray:
        """Simulate detections, with the arguments and the result of `simulate_detector`.

        Half of them copy one detection's errors, which keeps their correlation. The others draw
        each joint's separately, so that a network cannot memorize them.
        """
        pixels, pixels_per_meter = project_poses(poses, cameras)
        shape = pixels.shape[:-1]
        per_detection, per_scene = (*shape[:-1], 1), (len(poses), 1, 1, 1)
        rows, joints = rng.integers(len(self.offsets), size=shape), np.arange(shape[-1])
        rows = np.where(rng.random(per_detection) < 0.5, rows[..., :1], rows)
        offsets = self.offsets[rows, joints] * rng.choice([-1, 1], (*per_detection, 2))
        offsets *= rng.lognormal(0, _LOG_SCALE_STD, per_scene)[..., None]
        is_outlier = rng.random(shape) < rng.exponential(_EXTRA_OUTLIER_RATE, per_scene)
        offsets += is_outlier[..., None] * rng.normal(
            0, _OUTLIER_STD * self.body_size, offsets.shape
        )
        pixels = np.take_along_axis(pixels, self.source_joints[rows, joints][..., None], -2)
        pixels = pixels + pixels_per_meter * offsets

        confidence = self.confidence[rows, joints]
        size = cameras.image_size[..., None, None, :].numpy()
        reported = (confidence > 0) & ((pixels >= 0) & (pixels < size)).all(-1)
        reported &= rng.random(shape) >= rng.exponential(_EXTRA_MISSING_RATE, per_scene)
        return np.where(reported[..., None], np.concatenate([pixels, confidence[..., None]], -1), 0)
