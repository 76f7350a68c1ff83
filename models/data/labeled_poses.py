"""Random bodies of any skeleton and size, as variations of labeled poses."""

from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.sparse.csgraph import breadth_first_order, connected_components, minimum_spanning_tree
from scipy.spatial.transform import Rotation

from pose_kernels.geometry import Cameras, Skeleton
from pose_kernels.geometry.procrustes import align_to_mean
from pose_kernels.io.files import InputError

from .body_size import measure_body_size
from .capture_area import LabeledArea

_MAX_POSE_COUNT, _MAX_DONOR_COUNT = 20_000, 500
_BONE_LENGTH_COST = 0.05  # per metre, relative to the length's standard deviation
# The means of the exponential distributions from which each body draws its perturbations.
_POSE_MIXING, _LIMB_MIXING, _BONE_MIXING = 0.1, 0.5, 0.4
_DIRECTION_STD, _LENGTH_STD = 0.05, 0.005
# A short recording lacks most poses. These bodies also have each joint rotated at random.
_NOVEL_FRACTION, _JOINT_ANGLE_STD = 0.3, 0.25
_SCALES, _TILT_STD, _HEIGHT_STD = (0.9, 1.1), 0.1, 0.05


class LabeledPoses:
    """A pose source that varies the joint angles, size and heading of labeled poses.

    A pose is stored as the bone vectors of a spanning tree, in the body's frame. A bone without
    labels is copied from the most similar pose that has it.

    Args:
        poses: (..., J, 3) in metres with z up, NaN where there is no label.
        skeleton: their joints.

    Attributes:
        skeleton: the argument, with the tree's bones if its own do not connect all joints.
        body_size: from `measure_body_size`.
        center_height: the median height of the bodies' centroids, in metres.

    Raises:
        InputError: if a joint is never labeled together with the others.
    """

    def __init__(self, poses: NDArray, skeleton: Skeleton) -> None:
        poses = np.asarray(poses, float).reshape(-1, len(skeleton), 3)
        is_labeled = np.isfinite(poses).all(-1, keepdims=True)
        counts = is_labeled.sum((1, 2))
        # A fragment does not determine the body's frame.
        rows = np.flatnonzero(counts >= max(counts.max(initial=0) / 2, 2))
        if not len(rows):
            raise InputError("no pose has two labeled joints")
        poses = np.where(is_labeled, poses, np.nan)[rows[:: -(-len(rows) // _MAX_POSE_COUNT)]]
        self.body_size = measure_body_size(poses)
        self._centers = np.nanmean(poses, 1)
        self.center_height = float(np.median(self._centers[:, 2]))
        self._bones = infer_bones(poses, skeleton)
        self.skeleton = (
            skeleton if _is_connected(skeleton) else replace(skeleton, bones=self._bones)
        )

        aligned, self._rotations = (x.numpy() for x in align_to_mean(torch.from_numpy(poses)))
        inner, outer = np.array(self._bones).T
        self._vectors = _fill_missing_bones(aligned[:, outer] - aligned[:, inner])
        # A limb is an unbranched chain of bones. It is identified by its first bone's index.
        self._limb_of_bone = np.arange(len(inner))
        for bone, joint in enumerate(inner):
            if joint in outer and (inner == joint).sum() == 1:
                self._limb_of_bone[bone] = self._limb_of_bone[outer == joint][0]

    def __len__(self) -> int:
        return len(self._vectors)

    def make_area(self, cameras: Cameras) -> LabeledArea:
        """Return the area around the labeled positions, with `cameras` in the poses' world."""
        return LabeledArea(cameras, self._centers, self.body_size)

    def sample(
        self, rng: Generator, count: int, novel_fraction: float = _NOVEL_FRACTION
    ) -> NDArray:
        """Return (count, J, 3) bodies above the origin, at their labeled heights.

        Adding the difference of two other poses moves each bone as far as it moves in the labels,
        so rigid parts stay rigid. In `novel_fraction` of the bodies every joint is also rotated at
        random, so that a network learns to recognize poses unlike the labeled ones.
        """

        def draw_noise(mean_std: float, *shape: int) -> NDArray:
            return rng.exponential(mean_std, (count, 1, 1)) * rng.normal(size=(count, *shape))

        def draw_difference(limbs: NDArray) -> NDArray:
            first, second = rng.integers(len(self), size=(2, count, len(limbs)))[..., limbs]
            return self._vectors[first, bones] - self._vectors[second, bones]

        index, bones = rng.integers(len(self), size=count), np.arange(len(self._bones))
        vectors = self._vectors[index]
        lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
        vectors += draw_noise(_POSE_MIXING, 1, 1) * draw_difference(0 * bones)
        limb_factors = draw_noise(_LIMB_MIXING, len(bones), 1)[:, self._limb_of_bone]
        vectors += limb_factors * draw_difference(self._limb_of_bone)
        vectors += draw_noise(_BONE_MIXING, len(bones), 1) * draw_difference(bones)
        vectors += lengths * draw_noise(_DIRECTION_STD, len(bones), 3)
        lengths *= (1 + draw_noise(_LENGTH_STD, len(bones), 1)) * rng.uniform(
            *_SCALES, (count, 1, 1)
        )
        vectors *= lengths / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)

        bodies = np.zeros((count, len(self.skeleton), 3))
        orientations = np.tile(np.eye(3), (len(self.skeleton), count, 1, 1))
        is_novel = rng.random((count, 1, 1)) < novel_fraction
        joint_angles = is_novel * draw_noise(_JOINT_ANGLE_STD, len(bones), 3)
        for bone, (inner, outer) in enumerate(self._bones):
            rotation = Rotation.from_rotvec(joint_angles[:, bone]).as_matrix()
            orientations[outer] = orientations[inner] @ rotation
            bodies[:, outer] = (
                bodies[:, inner] + (orientations[outer] @ vectors[:, bone, :, None])[..., 0]
            )
        angles = np.c_[rng.uniform(0, 2 * np.pi, count), rng.normal(0, _TILT_STD, (count, 2))]
        rotations = self._rotations[index] @ Rotation.from_euler("ZYX", angles).inv().as_matrix()
        bodies = (bodies - bodies.mean(1, keepdims=True)) @ rotations
        bodies[..., 2] += rng.normal(self._centers[index, 2:], _HEIGHT_STD * self.body_size)
        return bodies


def infer_bones(poses: NDArray, skeleton: Skeleton) -> tuple[tuple[int, int], ...]:
    """Find the spanning tree of the joint pairs whose distances vary least.

    Args:
        poses: (N, J, 3), NaN where there is no label.
        skeleton: their joints, whose names an error message shows.

    Returns:
        (proximal, distal) indices, in breadth-first order from the most central joint.
    """
    means, costs = np.zeros((2, len(skeleton), len(skeleton)))
    for joint in range(len(skeleton)):
        distances = np.ma.masked_invalid(np.linalg.norm(poses - poses[:, [joint]], axis=-1))
        mean, count = distances.mean(0), distances.count(0).clip(1)
        # The deviation of a few samples is an underestimate. A cost of 0 means no edge.
        cost = distances.std(0) + (_BONE_LENGTH_COST + 1 / count) * mean + 1e-7
        means[joint], costs[joint] = mean.filled(np.inf), cost.filled(0)
    root = int(np.median(means, 1).argmin())
    order, parents = breadth_first_order(minimum_spanning_tree(costs), root, directed=False)
    if isolated := [name for joint, name in enumerate(skeleton.joint_names) if joint not in order]:
        raise InputError(f"no pose has labels of both {isolated[0]} and most other joints")
    return tuple((int(parents[joint]), int(joint)) for joint in order[1:])


def _is_connected(skeleton: Skeleton) -> bool:
    adjacency = np.zeros((len(skeleton), len(skeleton)))
    for bone in skeleton.bones:
        adjacency[bone] = 1
    return connected_components(adjacency, directed=False)[0] == 1


def _fill_missing_bones(vectors: NDArray) -> NDArray:
    """Replace each NaN in (N, bones, 3) `vectors` by the bone of the nearest pose that has it."""
    is_known = np.isfinite(vectors).all(-1)
    values, mask = np.nan_to_num(vectors).reshape(len(vectors), -1), is_known.repeat(3, 1) * 1.0
    filled = vectors.copy()
    for bone in np.flatnonzero(~is_known.all(0)):
        rows, donors = np.flatnonzero(~is_known[:, bone]), np.flatnonzero(is_known[:, bone])
        donors = donors[:: -(-len(donors) // _MAX_DONOR_COUNT)]
        a, b = values[rows], values[donors]
        # The mean squared difference over the bones that both poses have.
        total = a**2 @ mask[donors].T - 2 * a @ b.T + mask[rows] @ (b**2).T
        shared = mask[rows] @ mask[donors].T
        nearest = np.where(shared > 0, total / shared.clip(1), np.inf).argmin(1)
        filled[rows, bone] = vectors[donors[nearest], bone]
    return filled
