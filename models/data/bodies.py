"""Random bodies from a bank of motion-capture poses."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from pose_kernels.geometry.skeleton import COCO17, HUMAN36M, Skeleton
from pose_kernels.io.files import InputError, wrap_read_errors

_JOINT_PAIRS = ("shoulder", "elbow", "wrist", "hip", "knee", "ankle")
_SHOULDER, _ELBOW, _WRIST, _HIP, _KNEE, _ANKLE = range(len(_JOINT_PAIRS))
_SIGNS = np.array([1.0, -1.0])[:, None]  # of y, for the left and the right side
# The nose, eyes and ears relative to the midpoint of the ears, in metres: forward, left, up.
_FACE = np.array(
    [
        [0.115, 0.0, -0.005],
        [0.09, 0.033, 0.032],
        [0.09, -0.033, 0.032],
        [0.0, 0.078, 0.0],
        [0.0, -0.078, 0.0],
    ]
)
_HELD_OUT_PERIOD = 10
_ANKLE_HEIGHT = 0.08
ADULT_CENTER_HEIGHT = 0.95


class PoseSource(Protocol):
    """Random bodies, in metres with z up."""

    @property
    def skeleton(self) -> Skeleton: ...

    @property
    def body_size(self) -> float:
        """The size relative to an adult's."""

    @property
    def center_height(self) -> float:
        """The typical height of a body's centroid, at which random cameras are aimed."""

    def sample(self, rng: Generator, count: int) -> NDArray:
        """Return (count, J, 3) bodies with random headings, above the origin."""


class _AdultPoses:
    body_size, center_height = 1.0, ADULT_CENTER_HEIGHT


@dataclass(frozen=True)
class PoseBank(_AdultPoses):
    """N poses in metres with z up, rotated so that the right-to-left hip direction is +y."""

    limbs: NDArray  # (N, 6, 2, 3): the pairs from shoulders to ankles, left then right
    head: NDArray  # (N, 3): any point on the head's axis

    skeleton: ClassVar[Skeleton] = COCO17

    def __len__(self) -> int:
        return len(self.limbs)

    @classmethod
    def load(cls, directory: Path, held_out: bool = False) -> Self:
        """Read the npz files in `directory`. `held_out` selects every tenth clip, or the rest."""
        pairs = [f"{side}_{pair}" for pair in _JOINT_PAIRS for side in ("left", "right")]
        joints = _read_bank(directory, held_out, [*pairs, "head_top"])
        limbs, head = joints[:, :-1].reshape(-1, len(_JOINT_PAIRS), 2, 3), joints[:, -1]
        across = limbs[:, _HIP, 0] - limbs[:, _HIP, 1]
        rotation = _make_rotations("z", np.arctan2(across[:, :1], across[:, 1:2]))
        return cls(limbs @ rotation.swapaxes(1, 2)[:, None], (rotation @ head[..., None])[..., 0])

    @classmethod
    def make_walk_cycle(cls) -> Self:
        """Return a procedural walk cycle with arm swing, which needs no data files."""
        phase = np.linspace(0, 2 * np.pi, 64, endpoint=False)[:, None, None] + np.pi / 2 * _SIGNS
        swing, lift = np.sin(phase), 1 + np.cos(phase)

        def make_bone(length: float, forward: NDArray, outward: NDArray) -> NDArray:
            down = -np.cos(forward) * np.cos(outward)
            return length * np.concatenate([np.sin(forward), _SIGNS * np.sin(outward), down], -1)

        shoulder = np.zeros((64, 2, 3)) + _SIGNS * [0, 0.18, 0] + [0, 0, 1.42]
        hip = np.zeros((64, 2, 3)) + _SIGNS * [0, 0.1, 0] + [0, 0, 0.92]
        elbow = shoulder + 0.29 * _normalize(make_bone(1, -0.5 * swing, 0.15 + 0.3 * lift))
        wrist = elbow + 0.26 * _normalize(make_bone(1, 0.8 - 0.7 * swing, 0.2 * lift))
        knee = hip + make_bone(0.43, 0.1 + 0.4 * swing, 0 * swing)
        ankle = knee + make_bone(0.42, 0.4 * swing - 0.3 * lift, 0 * swing)
        limbs = np.stack([shoulder, elbow, wrist, hip, knee, ankle], 1)
        return cls(limbs, shoulder.mean(1) + np.array([0.04, 0, 0.3]))

    def sample(self, rng: Generator, count: int) -> NDArray:
        """Return (count, 17, 3) bodies of random proportions and heading, standing at the origin.

        Only bone directions come from the bank. Bone lengths vary widely, because people differ
        and so do the detectors' definitions of the hip and shoulder joints.
        """

        def draw_uniform(low: float, high: float) -> NDArray:
            return rng.uniform(low, high, (count, 1, 1))

        def draw_mask(probability: float) -> NDArray:
            return draw_uniform(0, 1) < probability

        def draw_bone(direction: NDArray, low: float, high: float, std: float = 0.08) -> NDArray:
            noise = rng.normal(0, std, direction.shape)
            return _normalize(_normalize(direction) + noise) * draw_uniform(low, high)

        index = rng.integers(len(self.limbs), size=count)
        pose = self.limbs[index]
        other = self.limbs[rng.integers(len(self.limbs), size=count)]
        arms = np.diff(np.where(draw_mask(0.3)[..., None], other, pose)[:, :_HIP], axis=1)
        legs = np.diff(pose[:, _HIP:], axis=1)
        # The bank has few seated poses, so synthesize them: thighs forward, shins down.
        seated = np.array([[1, 0, -0.15], [0, 0, -1]])[:, None] + rng.normal(0, 0.2, legs.shape)
        legs = np.where(draw_mask(0.06)[..., None], seated, legs)

        mid_shoulder = pose[:, _SHOULDER].mean(1, keepdims=True)
        neck = draw_bone(mid_shoulder - pose[:, _HIP].mean(1, keepdims=True), 0.44, 0.57, 0.05)
        left = draw_bone(-np.diff(pose[:, _SHOULDER], axis=1), 0.14, 0.2, 0.04)
        hip = _SIGNS * draw_bone(-np.diff(pose[:, _HIP], axis=1), 0.08, 0.135, 0.04)
        shoulder = neck + _SIGNS * left
        elbow = shoulder + draw_bone(arms[:, 0], 0.26, 0.32, 0.12)
        wrist = elbow + draw_bone(arms[:, 1], 0.22, 0.28, 0.15)
        knee = hip + draw_bone(legs[:, 0], 0.37, 0.46, 0.05)
        ankle = knee + draw_bone(legs[:, 1], 0.37, 0.45, 0.05)

        head_offset = draw_bone(self.head[index, None] - mid_shoulder, 0.14, 0.22, 0.12)
        forward, up = _normalize(np.cross(left, head_offset)), _normalize(head_offset)
        head_axes = np.concatenate([forward, np.cross(up, forward), up], 1)
        head_pose = _make_rotations("ZYX", rng.normal([0, 0.1, 0], [0.45, 0.3, 0.12], (count, 3)))
        face = _FACE * draw_uniform(0.85, 1.15) + rng.normal(0, 0.004, (count, 5, 3))
        face = neck + head_offset + face @ head_pose.swapaxes(-1, -2) @ head_axes

        body = np.concatenate([face, shoulder, elbow, wrist, hip, knee, ankle], 1)
        mirrored = body[:, COCO17.mirror_indices] * [1, -1, 1]
        body = np.where(draw_mask(0.5), mirrored, body)
        body *= np.where(draw_mask(0.08), draw_uniform(0.6, 0.9), draw_uniform(0.9, 1.16))
        # A large tilt in a few samples simulates lying, falling and tumbling.
        tilt = rng.normal(0, np.where(draw_mask(0.04), 1.2, 0.05)[:, 0], (count, 2))
        angles = np.concatenate([rng.uniform(0, 2 * np.pi, (count, 1)), tilt], 1)
        return _move_to_floor(body @ _make_rotations("ZYX", angles).swapaxes(-1, -2))


@dataclass(frozen=True)
class CapturedPoses(_AdultPoses):
    """N poses on Human3.6M's skeleton with their captured proportions, in metres with z up."""

    joints: NDArray  # (N, 17, 3)

    skeleton: ClassVar[Skeleton] = HUMAN36M

    def __len__(self) -> int:
        return len(self.joints)

    @classmethod
    def load(cls, directory: Path, held_out: bool = False) -> Self:
        """Read the files in `directory` that have all 17 joints, split as in `PoseBank.load`."""
        return cls(_read_bank(directory, held_out, HUMAN36M.joint_names, skip_incomplete=True))

    def sample(self, rng: Generator, count: int) -> NDArray:
        """Return (count, 17, 3) randomly mirrored, scaled and rotated bodies at the origin."""
        body = self.joints[rng.integers(len(self), size=count)]
        mirrored = body[:, HUMAN36M.mirror_indices] * [1, -1, 1]
        body = np.where(rng.random((count, 1, 1)) < 0.5, mirrored, body)
        body = (body - body[:, :1]) * rng.uniform(0.95, 1.05, (count, 1, 1))
        return _move_to_floor(body @ _make_rotations("z", rng.uniform(0, 2 * np.pi, (count, 1))))


def _read_bank(
    directory: Path, held_out: bool, joint_names: Sequence[str], skip_incomplete: bool = False
) -> NDArray:
    """Return (N, len(joint_names), 3) poses. The files name the sides with `l_` and `r_`."""
    poses = []
    for path in sorted(directory.glob("*.npz")):
        with wrap_read_errors(path, "a pose bank"), np.load(path) as file:
            index = {
                re.sub("^l_", "left_", re.sub("^r_", "right_", name)): joint
                for joint, name in enumerate(file["joint_names"])
            }
            if skip_incomplete and not index.keys() >= set(joint_names):
                continue
            if "head_base" in index:  # `PoseBank` accepts any point on the head's axis
                index.setdefault("head_top", index["head_base"])
            joints = file["joints"][(file["clip"] % _HELD_OUT_PERIOD == 0) == held_out]
            if not np.isfinite(joints).all():
                raise ValueError("some joints are not finite")
            poses.append(joints[:, [index[name] for name in joint_names]])
    if not sum(map(len, poses)):
        split = "held-out" if held_out else "training"
        raise InputError(f"{directory}: no npz file with {split} clips of {', '.join(joint_names)}")
    return np.concatenate(poses)


def _move_to_floor(bodies: NDArray) -> NDArray:
    bodies[..., 2] += _ANKLE_HEIGHT - bodies[..., 2].min(1, keepdims=True)
    return bodies


def _normalize(vectors: NDArray) -> NDArray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _make_rotations(axes: str, angles: NDArray) -> NDArray:
    return Rotation.from_euler(axes, angles).as_matrix()
