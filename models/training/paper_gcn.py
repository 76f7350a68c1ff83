"""The recipe of the paper's Hourglass-GCN, on simulated poses, Human3.6M or MPI-INF-3DHP."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from pose_kernels.geometry import Cameras, Skeleton
from pose_kernels.geometry.rays import MIN_CONFIDENCE
from pose_kernels.geometry.skeleton import convert_keypoints
from pose_kernels.geometry.tensor_record import map_tensors
from pose_kernels.geometry.world import World
from pose_kernels.io import InputError

from ..data import CaptureArea, PoseSource
from ..data.capture_area import get_studio
from ..datasets import Take, human36m, mpi_inf_3dhp
from ..datasets.identification import identify_dataset
from ..hourglass_gcn.paper import (
    HourglassGCN,
    make_root_relative,
    normalize_pixels,
    preprocess_keypoints,
    shift_toward_optical_axis,
)
from ..trained_rig import TrainedRig
from .recipe import Recipe, make_adam

# In metres. The noise is applied at the joint's depth.
_INLIER_STD, _OUTLIER_STD, _MIN_DEPTH = 0.012, 0.06, 0.3
_OUTLIER_PROBABILITY, _SWAP_PROBABILITY = 0.05, 0.005
# The mean of a sample's rate of missing keypoints, and the probability of a missing view.
_MISSING_RATE, _MISSING_VIEW_PROBABILITY = 0.05, 0.03


class LiftingBatch(NamedTuple):
    """The network's inputs, preprocessed as in `HourglassGCN.lift`, and its targets."""

    inputs: Tensor  # (B, V, J, 2)
    poses: Tensor  # (B, V, J, 3), root-relative, along each camera's axes; NaN without a label

    @classmethod
    def from_pixels(
        cls,
        pixels: Tensor,
        poses: Tensor,
        cameras: Cameras,
        skeleton: Skeleton,
        body_size: float = 1.0,
    ) -> "LiftingBatch":
        """Preprocess (B, V, J, 2) `pixels`, and (B, J, 3) `poses` in the world. NaN is missing."""
        inputs = preprocess_keypoints(normalize_pixels(pixels, cameras), cameras, body_size)
        return cls(inputs, make_root_relative(cameras.to_camera(poses), skeleton))

    @classmethod
    def from_keypoints(
        cls,
        keypoints: Tensor,
        poses: Tensor,
        cameras: Cameras,
        skeleton: Skeleton,
        body_size: float = 1.0,
    ) -> "LiftingBatch":
        """As `from_pixels`, for (B, V, J, 3) `keypoints`. Those of low confidence are missing."""
        pixels = keypoints[..., :2].where(keypoints[..., 2:] >= MIN_CONFIDENCE, torch.nan)
        return cls.from_pixels(pixels, poses, cameras, skeleton, body_size)

    def sample_rows(self, rng: Generator, size: int) -> "LiftingBatch":
        index = torch.from_numpy(rng.integers(len(self.poses), size=size))
        return LiftingBatch(self.inputs[index], self.poses[index])


class DatasetSplits(NamedTuple):
    training: LiftingBatch
    held_out: LiftingBatch
    takes: list[Take]  # without their frames

    def make_rig(self, view_count: int) -> TrainedRig:
        """Record the first `view_count` cameras of each calibration, since the subjects' differ."""
        calibrations: dict[str, tuple[list[str], Cameras]] = {}
        for take in self.takes:
            assert take.cameras is not None
            cameras = take.cameras.select(slice(view_count))
            names = [f"{take.subject}/{view}" for view in take.views[:view_count]]
            calibrations.setdefault(str(cameras.t.tolist()), (names, cameras))
        all_names, rigs = zip(*calibrations.values(), strict=True)
        cameras = map_tensors(lambda *fields: torch.cat(fields), *rigs)
        return TrainedRig.from_calibration(
            [*chain(*all_names)], cameras, World(up=self.takes[0].up)
        )


def simulate_batch(
    bank: PoseSource, rng: Generator, size: int, area: CaptureArea | None = None
) -> LiftingBatch:
    """Simulate one person per sample.

    In the default studio no keypoint is missing, as with the paper's top-down detector. In a given
    `area` some keypoints and views are.
    """
    is_complete, area, skeleton = area is None, area or get_studio(), bank.skeleton
    poses = bank.sample(rng, size) + area.sample_positions(rng, size)[:, None]
    in_camera = area.cameras.to_camera(torch.from_numpy(poses).float())
    uniform = rng.random((*in_camera.shape[:-1], 1))
    std = np.where(uniform < _OUTLIER_PROBABILITY, _OUTLIER_STD, _INLIER_STD)
    noise = torch.from_numpy(std * rng.normal(size=(*uniform.shape[:-1], 2))).float()
    xy = (in_camera[..., :2] + noise) / in_camera[..., 2:].clamp_min(_MIN_DEPTH)
    xy = xy.where(
        torch.from_numpy(uniform < 1 - _SWAP_PROBABILITY), xy[:, :, skeleton.mirror_indices]
    )
    targets = make_root_relative(in_camera, skeleton)
    if is_complete:
        return LiftingBatch(shift_toward_optical_axis(xy), targets)
    is_missing = rng.random(uniform.shape) < rng.exponential(_MISSING_RATE, (size, 1, 1, 1))
    is_missing |= rng.random((*uniform.shape[:2], 1, 1)) < _MISSING_VIEW_PROBABILITY
    xy = xy.masked_fill(torch.from_numpy(is_missing), torch.nan)
    return LiftingBatch(preprocess_keypoints(xy, area.cameras), targets)


def select_rig_views(rig: TrainedRig | None, view_count: int) -> TrainedRig:
    """Return the cameras that a network of `view_count` views uses: by default, the studio's."""
    if rig is None:
        cameras = get_studio().cameras
        names = [f"studio_{view}" for view in range(cameras.num_views)]
        rig = TrainedRig.from_calibration(names, cameras, World(floor=0.0))
    return rig._replace(names=rig.names[:view_count], cameras=rig.cameras.select(slice(view_count)))


def read_splits(labels: Path, keypoints: Path | None, views: Sequence[str] | None) -> DatasetSplits:
    """Read the frames of Human3.6M or MPI-INF-3DHP that have a labeled root and any keypoint.

    Args:
        labels: the dataset's directory or label file.
        keypoints: Human3.6M's 2D detections; by default the ground-truth 2D joints.
        views: the names of the cameras to use; by default all.
    """
    dataset = identify_dataset(labels)
    splits: list[Sequence[str]]
    if dataset == "human36m":
        splits = [human36m.TRAIN_SUBJECTS, human36m.TEST_SUBJECTS]
        takes = human36m.read_human36m(labels, [*chain(*splits)], keypoints)
    elif dataset == "mpi-inf-3dhp" and keypoints is None:
        # Its test set has single views, so the last studio subject is held out instead.
        splits = [[f"S{number}" for number in range(1, 8)], ["S8"]]
        takes = mpi_inf_3dhp.read_mpi_inf_3dhp(labels, [*chain(*splits)])
    else:
        raise InputError(f"{labels}: training needs Human3.6M, or MPI-INF-3DHP without `keypoints`")
    takes = [take.select_views(views) if views else take for take in takes]

    def join_frames(subjects: Sequence[str]) -> LiftingBatch:
        parts = [_convert_take(take, labels) for take in takes if take.subject in subjects]
        frames = LiftingBatch(*map(torch.cat, zip(*parts, strict=True)))
        if not len(frames.poses):
            raise InputError(
                f"{labels}: {', '.join(subjects)} have no frame with labels and keypoints"
            )
        return frames

    training, held_out = map(join_frames, splits)
    return DatasetSplits(training, held_out, [take.select_frames(np.arange(0)) for take in takes])


def _convert_take(take: Take, labels: Path) -> LiftingBatch:
    if take.cameras is None or take.keypoints is None:
        raise InputError(
            f"{labels}: training needs {human36m.CALIBRATION} in the labels' directory, "
            f"and {human36m.TRUE_KEYPOINTS} or `keypoints`"
        )
    source = take.keypoint_skeleton
    if source is None or not {*source.joint_names} <= {*take.skeleton.joint_names}:
        raise InputError(f"{labels}: the keypoints must have the joints of {take.skeleton.name}")
    keypoints = torch.from_numpy(convert_keypoints(take.keypoints, source, take.skeleton))
    poses = torch.from_numpy(take.poses[:, 0])
    frames = LiftingBatch.from_keypoints(keypoints, poses, take.cameras, take.skeleton)
    is_usable = keypoints[..., 2].flatten(1).any(1) & frames.poses.isfinite().flatten(1).any(1)
    return LiftingBatch(*(field[is_usable].float() for field in frames))


def compute_losses(network: HourglassGCN, batch: LiftingBatch) -> dict[str, Tensor]:
    """A network with fewer views than `batch` uses the first ones."""
    inputs, truth = (field[:, : network.views] for field in batch)
    estimate = network(inputs).float()
    error = (make_root_relative(estimate.detach(), network.skeleton) - truth).norm(dim=-1).nanmean()
    return {**network.losses(estimate, truth), "error_mm": 1000 * error}


def _compute_lr_factor(recipe: Recipe, step: int) -> float:
    """Multiply by 0.95 after each epoch, and by 0.5 instead after every fifth."""
    epoch = step // recipe.steps_per_epoch
    return 0.95 ** (epoch - epoch // 5) * 0.5 ** (epoch // 5)


PAPER_GCN = Recipe(
    HourglassGCN,
    simulate_batch,
    compute_losses,
    batch_size=256,
    epochs=200,
    steps_per_epoch=1500,  # about one pass over Human3.6M's training frames
    learning_rate=5e-4,
    make_optimizer=make_adam,
    compute_lr_factor=_compute_lr_factor,
    has_fixed_shapes=True,
)
