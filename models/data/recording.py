"""A labeled recording: 3D labels, matched to a detector's keypoints by frame, joint and subject."""

import zlib
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from pose_kernels.geometry import Cameras, Skeleton
from pose_kernels.geometry.rays import get_min_shared_joints, is_locatable
from pose_kernels.geometry.skeleton import NonHumanSkeleton, convert_keypoints, skeleton_of
from pose_kernels.geometry.world import UNITS, World
from pose_kernels.io import InputError, Keypoints
from pose_kernels.io.keypoints.joints import rename_joints

from ..datasets import Take
from ..datasets.take import append_confidence
from ..trained_rig import TrainedRig
from .body_size import measure_body_size

HELD_OUT_FRACTION = 0.1
# In metres at adult scale: the clamp of a keypoint's error, and the limit of a match's mean error.
_MAX_JOINT_ERROR, _MATCH_GATE = 0.5, 0.3
_MIN_MATCHED_RATIO = 0.3
_UNIT_SEARCH_FRAME_COUNT = 32


class LabeledRecording(NamedTuple):
    """F frames of up to P subjects, in metres in the z-up frame of `rig`."""

    frames: NDArray  # (F,) the labels' frame numbers, ascending
    poses: NDArray  # (F, P, J, 3), NaN where there is no label
    keypoints: NDArray  # (F, V, P, J, 3): each label's detection, zeros where missing
    detections: NDArray  # (F, V, N, J, 3): all detections, of unlabeled subjects too
    skeleton: Skeleton
    body_size: float
    rig: TrainedRig
    checksum: int  # of the labels and keypoints as they were read

    @classmethod
    def from_labels(cls, take: Take, rig: TrainedRig) -> Self:
        """Return a recording without `detections`, whose keypoints are the labels' projections."""
        poses = ((take.poses - rig.origin) @ rig.axes.T).astype(np.float32)
        keypoints = project_labels(poses, rig.make_network_cameras())
        body_size, checksum = measure_body_size(poses), zlib.crc32(take.poses.tobytes())
        fields = take.frames, poses, keypoints, keypoints[:, :, :0], take.skeleton
        return cls(*fields, body_size, rig, checksum)

    @property
    def cameras(self) -> Cameras:
        return self.rig.make_network_cameras()

    @property
    def locatable(self) -> NDArray:
        """(F, P) mask of the labels with enough joints detected in at least two views."""
        return is_locatable(self.keypoints[..., 2].swapaxes(1, 2))

    def select_frames(self, rows: slice | NDArray) -> Self:
        names = ("frames", "poses", "keypoints", "detections")
        return self._replace(**{name: getattr(self, name)[rows] for name in names})

    def reorder_joints(self, skeleton: Skeleton) -> Self:
        """Return a copy on a trained network's `skeleton`, which must have the same joints."""
        if unshared := {*skeleton.joint_names} ^ {*self.skeleton.joint_names}:
            raise InputError(f"only one of `weights` and `labels` has the joint {min(unshared)}")
        order, names = (
            self.skeleton.get_indices(skeleton.joint_names),
            ("poses", "keypoints", "detections"),
        )
        return self._replace(
            skeleton=skeleton, **{x: getattr(self, x)[..., order, :] for x in names}
        )

    def split_by_time(self) -> tuple[Self, Self]:
        """Return the training frames, and the last `HELD_OUT_FRACTION`.

        A random split would put nearly identical neighboring frames in both.
        """
        usable = np.flatnonzero(self.locatable.any(1))
        if len(usable) < 2:
            raise InputError(f"two labeled frames need detections in two views, got {len(usable)}")
        first = usable[-max(1, round(HELD_OUT_FRACTION * len(usable)))]
        return self.select_frames(slice(first)), self.select_frames(slice(first, None))


class LabelPairing(NamedTuple):
    """The frames that have both labels and keypoints, on the labels' joints."""

    frames: NDArray  # (F,)
    poses: NDArray  # (F, P, J, 3) in metres, in the calibration's axes
    detections: NDArray  # (F, V, N, J, 3)
    skeleton: Skeleton
    body_size: float
    views: list[str]

    @classmethod
    def from_take(cls, take: Take, keypoints: Keypoints, frame_offset: int = 0) -> Self:
        """Pair by frame number and joint name. Joints that are never labeled are dropped.

        Args:
            take: the labels.
            keypoints: from `read_keypoints`.
            frame_offset: the labels' number for the keypoints' frame 0.
        """
        is_labeled = np.isfinite(take.poses).all(-1)
        labeled = np.flatnonzero(is_labeled.any((1, 2)))
        if not len(labeled):
            raise InputError("no frame has a label")
        frames, rows, keypoint_rows = np.intersect1d(
            take.frames[labeled], keypoints.frames + frame_offset, return_indices=True
        )
        if not len(frames):
            raise InputError(
                f"none of its frames, {take.frames.min()} to {take.frames.max()}, has keypoints: "
                "pass `frame_offset`, the labels' number for the keypoints' frame 0"
            )
        rows, skeleton = labeled[rows], take.skeleton
        poses = np.where(is_labeled[rows, ..., None], take.poses[rows], np.nan).astype(float)
        if not (has_label := is_labeled[rows].any((0, 1))).all():
            poses, skeleton = (
                poses[:, :, has_label],
                skeleton_of(np.array(skeleton.joint_names)[has_label]),
            )
        if isinstance(keypoints.skeleton, NonHumanSkeleton):
            skeleton = NonHumanSkeleton(skeleton.name, skeleton.joint_names, skeleton.bones)
        source = rename_joints(keypoints.skeleton, skeleton)
        detections = convert_keypoints(keypoints.points[keypoint_rows], source, skeleton)
        detected_count = (detections[..., 2] > 0).any((0, 1, 2)).sum()
        if len(skeleton) < 2 or detected_count < get_min_shared_joints(len(skeleton)):
            raise InputError(
                f"only {detected_count} of its joints have keypoints: the labels have "
                f"{', '.join(skeleton.joint_names)}; "
                f"the keypoints have {', '.join(source.joint_names)}"
            )
        return cls(frames, poses, detections, skeleton, measure_body_size(poses), keypoints.views)

    def infer_unit(self, cameras: Cameras, unit: float | None = None) -> float:
        """Return the calibration's metres per unit, at which the labels project onto the keypoints.

        Args:
            cameras: those of `views`, as calibrated.
            unit: the caller's value, which is only validated.
        """
        rows = slice(None, None, -(-len(self.frames) // _UNIT_SEARCH_FRAME_COUNT))
        sample = self._replace(poses=self.poses[rows], detections=self.detections[rows])
        scores = {
            candidate: sample._compute_affinity(World(candidate).to_metres(cameras))
            .max(-1, initial=0)
            .sum()
            for candidate in dict.fromkeys([unit or 1.0, *UNITS.values()])
        }
        best = max(scores, key=scores.__getitem__)
        if unit and scores[unit] < _MIN_MATCHED_RATIO * scores[best]:
            raise InputError(
                f"its poses project onto the keypoints with {best:g} m per calibration unit, "
                f"but `unit` is {unit:g} m. A pose file must be in metres"
            )
        return unit or best

    def match_subjects(self, cameras: Cameras) -> NDArray:
        """Return each label's (F, V, P, J, 3) detection. `cameras` are in the labels' world."""
        affinity = self._compute_affinity(cameras)
        matched = np.zeros((*affinity.shape[:3], *self.detections.shape[3:]), np.float32)
        for frame, view in np.argwhere(affinity.any((2, 3))):
            labels, slots = linear_sum_assignment(affinity[frame, view], maximize=True)
            is_match = affinity[frame, view, labels, slots] > 0
            matched[frame, view, labels[is_match]] = self.detections[frame, view, slots[is_match]]

        is_visible = cameras.sees(torch.from_numpy(self.poses).flatten(1, 2)).any(-1).numpy()
        expected = (is_visible & self.detections[..., 2].any((2, 3))).sum(0)
        counts = matched[..., 2].any((2, 3)).sum(0)
        for name, count, total in zip(self.views, counts, expected, strict=True):
            if count < _MIN_MATCHED_RATIO * total or not counts.any():
                raise InputError(
                    f"its poses project onto the keypoints of camera {name!r} in only {count} of "
                    f"{total} frames. They must be in metres, in the calibration's axes: check "
                    "also `unit`, `frame_offset` and the joint order"
                )
        return matched

    def make_recording(self, cameras: Cameras, world: World) -> LabeledRecording:
        """Match the subjects, and move the labels to the z-up frame of the calibrated `cameras`."""
        keypoints = self.match_subjects(world.to_metres(cameras))
        rig = TrainedRig.from_calibration(self.views, cameras, world._replace(body=self.body_size))
        poses = ((self.poses - rig.origin) @ rig.axes.T).astype(np.float32)
        checksum = zlib.crc32(self.poses.tobytes(), zlib.crc32(self.detections.tobytes()))
        return LabeledRecording(
            self.frames,
            poses,
            keypoints,
            self.detections,
            self.skeleton,
            self.body_size,
            rig,
            checksum,
        )

    def _compute_affinity(self, cameras: Cameras) -> NDArray:
        """Return the (F, V, P, N) affinity of labels to detections, 0 beyond `_MATCH_GATE`."""
        pixels, pixels_per_meter = project_poses(self.poses, cameras)
        affinity = np.zeros((*pixels.shape[:3], self.detections.shape[2]))
        for slot in range(affinity.shape[-1]):
            detection = self.detections[:, :, None, slot]
            errors = np.linalg.norm((detection[..., :2] - pixels) / pixels_per_meter, axis=-1)
            weights = detection[..., 2] * np.isfinite(errors)
            margins = _MATCH_GATE - np.fmin(errors / self.body_size, _MAX_JOINT_ERROR)
            affinity[..., slot] = (weights * margins).sum(-1).clip(0)
        return affinity


def project_labels(poses: NDArray, cameras: Cameras) -> NDArray:
    """Return the exact (B, V, P, J, 3) keypoints of `poses`, with zeros outside the images."""
    pixels, _ = project_poses(poses, cameras)
    is_visible = (pixels >= 0) & (pixels < cameras.image_size[:, None, None].numpy())
    return append_confidence(np.where(is_visible, pixels, np.nan))


def project_poses(poses: NDArray, cameras: Cameras) -> tuple[NDArray, NDArray]:
    """Project (B, P, J, 3) `poses` into V or B × V `cameras`.

    Returns:
        The (B, V, P, J, 2) pixels, and the (B, V, P, J, 1) pixels per metre at their depths. Both
        are NaN where a joint is NaN or cannot be projected.
    """
    in_camera = cameras.to_camera(torch.from_numpy(poses).to(cameras.dtype).flatten(1, 2))
    in_camera = in_camera.where(cameras.can_project(in_camera)[..., None], torch.nan)
    scale = cameras.K[..., None, 1, 1:2].abs() / in_camera[..., 2:]
    pixels, scale = (
        x.unflatten(2, poses.shape[1:3]) for x in (cameras.to_pixels(in_camera), scale)
    )
    return pixels.numpy(), scale.numpy()
