"""The percentage of correct parts in 3D, on the 14 joints of Shelf and Campus."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pose_kernels.geometry.skeleton import SHELF14, Skeleton

from . import joint_metrics as metrics
from .joint_metrics import is_present, masked_mean
from .thresholds import ADULT_THRESHOLDS, Thresholds

LIMB_JOINTS = SHELF14.joint_names[:12]
_FACE = {"nose", "left_ear", "right_ear"}
_HIPS = SHELF14.get_indices(["right_hip", "left_hip"])
_NECK, _HEAD_TOP = SHELF14.get_indices(["upper_neck", "head_top"])
_MID_HIP = len(SHELF14)
_LIMB_BONES = [(joint, joint + 1) for first in range(0, 12, 3) for joint in (first, first + 1)]
_PARTS = np.array([*_LIMB_BONES, (_NECK, _HEAD_TOP), (_MID_HIP, _NECK)])
_PART_GROUPS = {
    "head": [8],
    "torso": [9],
    "upper arms": [5, 6],
    "lower arms": [4, 7],
    "upper legs": [1, 2],
    "lower legs": [0, 3],
}


class PCPScore(NamedTuple):
    pcp: NDArray  # per actor, in percent; NaN for an actor without labels
    labelled: int  # the number of labeled poses
    found: int  # the number of those with a prediction within `Thresholds.match`
    limb_error: float  # in metres, the mean over the 12 limb joints of the found poses
    people_per_frame: float  # reveals false positives, which PCP ignores
    parts: dict[str, NDArray]  # `pcp` for each of `_PART_GROUPS`
    limb_pck: float
    limb_auc: float

    @property
    def mean_pcp(self) -> float:
        """The published metric: the mean over the first three actors."""
        return average_actors(self.pcp)


def average_actors(per_actor: NDArray) -> float:
    return float(masked_mean(per_actor[:3], np.isfinite(per_actor[:3])))


def score_pcp(
    predicted: NDArray, truth: NDArray, thresholds: Thresholds = ADULT_THRESHOLDS
) -> PCPScore:
    """Compute PCP3D. Each label is matched to the nearest prediction.

    A part is correct if the mean error of its two ends is at most half its length.

    Args:
        predicted: (F, P, 14, 3) in metres, NaN where absent.
        truth: (F, actors, 14, 3), likewise.
        thresholds: for the limb joints' metrics.

    Returns:
        PCP3D per actor and per part, and the metrics of the limb joints.
    """
    matched, distances = metrics.match_nearest(predicted, truth)
    matched, ends = (
        np.concatenate([poses, poses[:, :, _HIPS].mean(2, keepdims=True)], 2)
        for poses in (matched, truth)
    )
    errors = metrics.compute_errors(matched, ends)
    lengths = np.linalg.norm(ends[:, :, _PARTS[:, 0]] - ends[:, :, _PARTS[:, 1]], axis=-1)
    per_part = 100 * masked_mean(errors[..., _PARTS].mean(-1) <= lengths / 2, lengths > 0, 0)
    found, limbs = distances < thresholds.match / 1000, errors[..., : len(LIMB_JOINTS)]
    return PCPScore(
        pcp=per_part.mean(-1),
        labelled=int(is_present(truth).sum()),
        found=int(found.sum()),
        limb_error=float(masked_mean(limbs, np.isfinite(limbs) & found[..., None])),
        people_per_frame=float(is_present(predicted).sum(1).mean()),
        parts={name: per_part[:, parts].mean(-1) for name, parts in _PART_GROUPS.items()},
        limb_pck=metrics.compute_pck(limbs, thresholds.pck / 1000),
        limb_auc=metrics.compute_auc(limbs, thresholds.pck / 1000),
    )


def supports_pcp(skeleton: Skeleton) -> bool:
    """Return whether the joints of Shelf and Campus can be derived from `skeleton`."""
    joints = {*skeleton.joint_names}
    return joints.issuperset(SHELF14.joint_names) or joints.issuperset([*LIMB_JOINTS, *_FACE])


def to_campus_joints(poses: NDArray, skeleton: Skeleton) -> NDArray:
    """Convert (..., J, 3) `poses` to (..., 14, 3), deriving the head joints from the ears.

    This is the rule of the published results. A skeleton without a face needs both head joints.
    """
    if not _FACE.issubset(skeleton.joint_names):
        return poses[..., skeleton.get_indices(SHELF14.joint_names), :]
    ears = _average_joints(poses, skeleton, "left_ear", "right_ear")
    bottom = (_average_joints(poses, skeleton, "left_shoulder", "right_shoulder") + ears) / 2
    limbs = poses[..., skeleton.get_indices(LIMB_JOINTS), :]
    return np.concatenate([limbs, bottom, 2 * ears - bottom], -2)


def to_shelf_joints(poses: NDArray, skeleton: Skeleton) -> NDArray:
    """Like `to_campus_joints`, but the head joints mostly follow the nose. Requires z up."""
    joints = to_campus_joints(poses, skeleton)
    if _FACE.issubset(skeleton.joint_names):
        shoulders = _average_joints(poses, skeleton, "left_shoulder", "right_shoulder")
        to_nose = _average_joints(poses, skeleton, "nose") - shoulders
        head = shoulders + to_nose * [[0.5, 0.5, 0.5], [0.75, 0.75, 1.5]]
        joints[..., _NECK:, :] = 0.75 * head + 0.25 * joints[..., _NECK:, :]
    return joints


def _average_joints(poses: NDArray, skeleton: Skeleton, *names: str) -> NDArray:
    return poses[..., skeleton.get_indices(names), :].mean(-2, keepdims=True)
