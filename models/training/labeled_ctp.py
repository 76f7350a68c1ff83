"""Both CTP designs on labeled recordings: their sizes, and batches of real and simulated frames."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.skeleton import COCO17, convert_keypoints

from ..ctp import CTP, PaperCTP
from ..ctp.crops import compute_body_centers
from ..ctp.rooms import compute_room_strides
from ..ctp.shipped import CUBE_SIZE
from ..ctp.whole_images import HEATMAP_SIDE, MIN_SIGMA, SIGMA_FRACTION
from ..data import DetectorErrors, LabeledPoses, LabeledRecording, Scenes, sample_scenes
from ..data.detector import simulate_detector
from ..data.scenes import PERSON_COUNTS, VIEW_COUNTS
from .labeled_gcn import GENERIC_DETECTOR_FRACTION, RANDOM_RIG_FRACTION, compute_recorded_fraction
from .paper_ctp import FrameBatch
from .shipped_ctp import VoxelBatch, make_voxel_batch

_OUTLIER_QUANTILE = 0.01
_CUBE_MARGIN = 1.1  # a cube is this many times as large as the bodies
_MAX_FLOOR_PENETRATION = 0.1  # in metres at adult scale
_MAX_HEATMAP_SIDE = 512
# Of the batches with simulated detections of people: only COCO's joints are reported.
_COCO_DETECTOR_FRACTION = 0.5


def infer_settings(recordings: Sequence[LabeledRecording], is_paper: bool) -> dict[str, Any]:
    """Return the constructor arguments with which the cubes contain the labeled bodies."""
    first = recordings[0]
    skeleton, body_size = first.skeleton, first.body_size
    poses = np.concatenate([x.poses[x.locatable] for x in recordings])
    if not skeleton.is_human:  # a tail, for one, extends far beyond the typical joint
        offsets = poses - compute_body_centers(torch.from_numpy(poses), skeleton).numpy()[:, None]
        radii = np.fmax.reduce(np.linalg.norm(offsets, axis=-1), 1)
        required = _CUBE_MARGIN * np.nanquantile(radii, 1 - _OUTLIER_QUANTILE) / (CUBE_SIZE / 2)
        body_size = max(body_size, float(f"{required:.2g}"))
    settings = {"skeleton": skeleton, "body_size": body_size}
    if not is_paper:
        return settings

    low, high = (
        np.nanquantile(poses[..., 2], [_OUTLIER_QUANTILE, 1 - _OUTLIER_QUANTILE]) / body_size
    )
    has_floor = all(x.rig.world.floor is not None for x in recordings)
    on_floor = bool(has_floor and low > -_MAX_FLOOR_PENETRATION and high < CUBE_SIZE)
    # Small subjects need larger heatmaps, or the minimum sigma would merge their joints.
    pixels = np.where(first.keypoints[..., 2:] > 0, first.keypoints[..., :2], np.nan)
    boxes = (np.fmax.reduce(pixels, -2) - np.fmin.reduce(pixels, -2)).max(-1)
    box_fraction = np.nanmedian(boxes / first.cameras.image_size.amax(-1).numpy()[:, None])
    side = MIN_SIGMA / max(SIGMA_FRACTION * box_fraction, MIN_SIGMA / _MAX_HEATMAP_SIDE)
    return settings | {"on_floor": on_floor, "heatmap_side": max(HEATMAP_SIDE, round(side))}


class _RecordingSampler:
    """Samples the frames of one recording. Without real detections, they are simulated."""

    def __init__(self, recording: LabeledRecording, is_augmented: bool) -> None:
        self.recording = recording = recording.select_frames(recording.locatable.any(1))
        self.cameras, skeleton = recording.cameras, recording.skeleton
        self.is_detected = recording.detections.size > 0
        self.is_coco_joint = (
            convert_keypoints(np.ones((len(COCO17), 3)), COCO17, skeleton)[:, 2:] > 0
        )
        self.source = LabeledPoses(recording.poses, skeleton) if is_augmented else None
        needs_errors = is_augmented and self.is_detected
        self.errors = DetectorErrors.from_recording(recording) if needs_errors else None
        max_count = recording.locatable.sum(1).max()
        self.person_counts = [count for count in PERSON_COUNTS if count <= max_count + 1]
        self.recorded_fraction = compute_recorded_fraction(len(recording.frames))

    def sample(self, rng: Generator, size: int, random_rig_fraction: float) -> Scenes:
        if self.source is not None and rng.random() >= self.recorded_fraction:
            area = (
                None if rng.random() < random_rig_fraction else self.source.make_area(self.cameras)
            )
            views, people = rng.choice(VIEW_COUNTS), int(rng.choice(self.person_counts))
            return sample_scenes(self.source, rng, size, views, people, area, self._detect)
        rows = rng.integers(len(self.recording.frames), size=size)
        cameras = self.cameras.replace(K=self.cameras.K.expand(size, -1, -1, -1))
        poses = self.recording.poses[rows]
        keypoints = (
            self.recording.keypoints[rows]
            if self.is_detected
            else self._detect(poses, cameras, rng)
        )
        return Scenes(cameras, torch.from_numpy(poses), torch.from_numpy(keypoints).float())

    def _detect(self, poses: NDArray, cameras: Cameras, rng: Generator) -> NDArray:
        if self.errors is not None and rng.random() >= GENERIC_DETECTOR_FRACTION:
            return self.errors.simulate(poses, cameras, rng)
        skeleton = self.recording.skeleton
        keypoints = simulate_detector(poses, cameras, rng, skeleton, self.recording.body_size)
        # The real detector may lack joints such as Shelf's head top. The network then infers them.
        if skeleton.is_human and rng.random() < _COCO_DETECTOR_FRACTION:
            return keypoints * self.is_coco_joint
        return keypoints


class CTPSampler:
    """Samples batches for `network` from `recordings`, in proportion to their frame counts.

    With `is_augmented`, most batches are new scenes of varied poses around the labeled positions.
    """

    def __init__(
        self, network: CTP, recordings: Sequence[LabeledRecording], is_augmented: bool
    ) -> None:
        self._samplers = [_RecordingSampler(recording, is_augmented) for recording in recordings]
        counts = np.array([len(sampler.recording.frames) for sampler in self._samplers])
        self._probabilities = counts / counts.sum()
        self._skeleton, self._body_size = network.skeleton, network.body_size
        self._room = None
        if isinstance(network, PaperCTP):
            half_height = network.room(torch.zeros(1, 3)).center[0]
            self._room = compute_room_strides(network), half_height, network.on_floor

    def __call__(self, rng: Generator, size: int) -> FrameBatch | VoxelBatch:
        sampler = self._samplers[rng.choice(len(self._samplers), p=self._probabilities)]
        if self._room is None:
            scenes = sampler.sample(rng, size, RANDOM_RIG_FRACTION)
            # The cube is around the first person, so shuffle the labels' slots.
            order = torch.from_numpy(rng.permutation(scenes.poses.shape[1]))
            scenes = Scenes(scenes.cameras, scenes.poses[:, order], scenes.keypoints[:, :, order])
            return make_voxel_batch(scenes, rng, self._skeleton, self._body_size)
        scenes = sampler.sample(rng, size, random_rig_fraction=0)
        poses = scenes.poses.where(scenes.locatable[..., None, None], torch.nan)
        # As in `cover_with_rooms`, a subject may be anywhere in the inner part of its room.
        strides, half_height, on_floor = self._room
        centers = poses.nanmean(2)
        priority = torch.from_numpy(rng.random(centers.shape[:2])) + centers[..., 0].isfinite()
        anchors = centers[torch.arange(size), priority.argmax(1)].nan_to_num()
        floors = (
            anchors
            - half_height
            + strides * torch.from_numpy(rng.uniform(-0.5, 0.5, (size, 3))).float()
        )
        if on_floor:
            floors[:, 2] = 0
        return FrameBatch(scenes.cameras, scenes.keypoints, poses, floors)
