"""Constancy of bone lengths, which reveals errors along the epipolar lines of two cameras."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pose_kernels.geometry import Skeleton

from .correspondences import Correspondences, Triangulation
from .sample import View, nanmedian

_FACE_PARTS = ("nose", "eye", "ear")  # too close together to measure
_CENTERING_STEPS = 3


class Bones(NamedTuple):
    """B bones of P poses."""

    ends: NDArray  # (2, B) joint indices
    vectors: NDArray  # (P, B, 3)
    lengths: NDArray  # (P, B)
    observed: NDArray  # (P, B): both ends have two rays

    @classmethod
    def from_poses(cls, skeleton: Skeleton, matched: Correspondences, poses: Triangulation) -> Self:
        is_face = [name.endswith(_FACE_PARTS) for name in skeleton.joint_names]
        ends = np.array([x for x in skeleton.bones if not any(is_face[j] for j in x)], int)
        ends = ends.reshape(-1, 2).T
        vectors = poses.points[:, ends[1]] - poses.points[:, ends[0]]
        lengths = np.linalg.norm(vectors, axis=-1).clip(1e-9)
        return cls(ends, vectors, lengths, matched.weights.any(1)[:, ends].all(1))


def compute_bone_error(
    views: Sequence[View], partners: Sequence[Sequence[int]], skeleton: Skeleton
) -> float:
    """Return the bones' median relative deviation from constant lengths, or NaN without bones."""
    matched = Correspondences.from_views(views, partners, range(len(views)))
    bones = Bones.from_poses(skeleton, matched, matched.triangulate_robustly())
    errors = remove_proportions(np.log(bones.lengths), bones.observed.astype(float))
    return nanmedian(abs(errors[bones.observed]))


def remove_proportions(values: NDArray, weights: NDArray) -> NDArray:
    """Subtract each pose's mean and each bone's from (P, B, ...) log lengths or their derivatives.

    What remains is independent of the people's sizes and of the skeleton's proportions, so it
    needs neither tracking nor a body model.
    """
    weights = weights.reshape(weights.shape + (1,) * (values.ndim - 2))
    for axis in (0, 1) * _CENTERING_STEPS:
        total = weights.sum(axis, keepdims=True).clip(1e-20)
        values = values - (weights * values).sum(axis, keepdims=True) / total
    return values
