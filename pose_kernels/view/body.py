"""The line segments that draw a skeleton."""

from itertools import product
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..geometry import Skeleton
from .style import HEAD_TINT, HEAD_WIDTH, LEFT_TINT

_THIN_JOINTS = ("eye", "ear", "nose", "toe", "heel")
_EARS, _SHOULDERS = ("left_ear", "right_ear"), ("left_shoulder", "right_shoulder")


class BodySegments(NamedTuple):
    """Round-capped segments between joints and midpoints. A zero-length segment is a dot."""

    midpoints: NDArray  # (M, 2) the joints that each midpoint lies between
    ends: NDArray  # (S, 2) indices into the joints, followed by the midpoints
    widths: NDArray  # (S,) in limb widths
    tints: NDArray  # (S,) the fraction of white

    @classmethod
    def from_skeleton(cls, skeleton: Skeleton) -> Self:
        """Add a disc and a neck to a face, whose few joints are not recognizable as a head."""
        names, bones = [name.lower() for name in skeleton.joint_names], skeleton.bones

        def get_tint(inner: int, outer: int) -> float:
            is_left = names[outer].startswith("left") and not names[inner].startswith("right")
            return LEFT_TINT * is_left

        widths = [0.5 if name.endswith(_THIN_JOINTS) else 1 for name in names]
        segments = [(a, b, widths[b], get_tint(a, b)) for a, b in bones]
        segments += [(j, j, 1.5, get_tint(j, j)) for j in np.setdiff1d(range(len(names)), bones)]
        midpoints = []
        if {*_EARS, *_SHOULDERS} <= {*skeleton.joint_names}:
            ears, shoulders = midpoints = [
                skeleton.get_indices(_EARS),
                skeleton.get_indices(_SHOULDERS),
            ]
            head, neck = len(names), len(names) + 1
            ear_bones = set(product(shoulders, ears))
            segments = [(a, b, w, t) for a, b, w, t in segments if (a, b) not in ear_bones]
            segments += [(head, head, HEAD_WIDTH, HEAD_TINT)]
            segments += [(neck, head, 1, 0)] * ("neck" not in names)
        table = np.reshape(segments, (-1, 4))
        return cls(np.array(midpoints, int).reshape(-1, 2), table[:, :2].astype(int), *table.T[2:])

    def append_midpoints(self, joints: NDArray) -> NDArray:
        """Extend (F, P, J, ...) per-joint values with their means at the M midpoints."""
        return np.concatenate([joints, joints[:, :, self.midpoints].mean(3, joints.dtype)], 2)
