"""Batches for both graph networks from a labeled recording: its frames, and simulated ones."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.random import Generator

from pose_kernels.geometry.rays import Rays, is_locatable

from ..data import DetectorErrors, LabeledPoses, LabeledRecording, sample_scenes
from ..data.scenes import VIEW_COUNTS
from .muon import Muon
from .paper_gcn import LiftingBatch
from .shipped_gcn import SHIPPED_GCN, RayBatch

# A network would memorize few recorded poses, so their share of the batches grows with their count.
_MAX_RECORDED_FRACTION, _HALF_SATURATION_POSE_COUNT = 0.5, 1000
# Of the simulated batches: random rigs and the generic detector keep the ray GCN usable elsewhere.
RANDOM_RIG_FRACTION, GENERIC_DETECTOR_FRACTION = 0.2, 0.1

LABELED_GCN = replace(
    SHIPPED_GCN,
    batch_size=64,
    epochs=8,
    steps_per_epoch=100,
    make_optimizer=partial(Muon, weight_decay=0.03, dtype=torch.float32),
)
LABELED_WIDTHS = (32, 48, 64)


def compute_recorded_fraction(pose_count: int) -> float:
    return _MAX_RECORDED_FRACTION * pose_count / (pose_count + _HALF_SATURATION_POSE_COUNT)


class RecordedSampler:
    """Samples the labeled subjects that two cameras detected."""

    def __init__(self, recording: LabeledRecording) -> None:
        frame, slot = recording.locatable.nonzero()
        self.keypoints = torch.from_numpy(recording.keypoints[frame, :, slot])
        self.poses = torch.from_numpy(recording.poses[frame, slot])
        self.cameras, self.skeleton = recording.cameras, recording.skeleton
        self.body_size = recording.body_size

    def sample_rays(self, rng: Generator, size: int) -> RayBatch:
        rows = torch.from_numpy(rng.integers(len(self.poses), size=size))
        return RayBatch(Rays.from_keypoints(self.keypoints[rows], self.cameras), self.poses[rows])

    def sample_pixels(self, rng: Generator, size: int, views: int) -> LiftingBatch:
        rows = torch.from_numpy(rng.integers(len(self.poses), size=size))
        return self._make_lifting_batch(self.keypoints[rows], self.poses[rows], views)

    def _make_lifting_batch(
        self, keypoints: torch.Tensor, poses: torch.Tensor, views: int
    ) -> LiftingBatch:
        keypoints, cameras = keypoints[:, :views], self.cameras.select(slice(views))
        return LiftingBatch.from_keypoints(keypoints, poses, cameras, self.skeleton, self.body_size)


class AugmentedSampler(RecordedSampler):
    """Also simulates variations of the labeled poses, with the recorded detector's errors."""

    def __init__(self, recording: LabeledRecording) -> None:
        super().__init__(recording)
        self.source = LabeledPoses(recording.poses, recording.skeleton)
        self.errors = DetectorErrors.from_recording(recording)
        self.area = self.source.make_area(self.cameras)
        self.recorded_fraction = compute_recorded_fraction(len(self.poses))

    def sample_rays(self, rng: Generator, size: int) -> RayBatch:
        if rng.random() >= self.recorded_fraction:
            area = None if rng.random() < RANDOM_RIG_FRACTION else self.area
            detector = None if rng.random() < GENERIC_DETECTOR_FRACTION else self.errors.simulate
            scenes = sample_scenes(
                self.source, rng, size, rng.choice(VIEW_COUNTS), 1, area, detector
            )
            if scenes.locatable.any():
                return RayBatch.from_scenes(scenes)
        return super().sample_rays(rng, size)

    def sample_pixels(self, rng: Generator, size: int, views: int) -> LiftingBatch:
        if rng.random() < self.recorded_fraction:
            return super().sample_pixels(rng, size, views)
        poses = self.source.sample(rng, size) + self.area.sample_positions(rng, size)[:, None]
        keypoints = self.errors.simulate(poses[:, None], self.cameras, rng)[:, :, 0]
        poses[~is_locatable(keypoints[..., 2])] = np.nan
        pixels, truth = (torch.from_numpy(array).float() for array in (keypoints, poses))
        return self._make_lifting_batch(pixels, truth, views)
