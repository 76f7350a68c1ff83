"""The multi-view skeleton graph, and the coarser skeletons that it is pooled to."""

from collections import Counter
from collections.abc import Collection
from typing import Literal

import torch

from pose_kernels.geometry import CategoryGraph, Skeleton

EDGES = ("skeleton", "symmetry", "view")
# Which neighbors share a weight: all, those of one edge type, those of one category, or none.
Diversity = Literal["shared", "edge", "category", "node"]

PARTS = Skeleton(
    "parts",
    ("trunk", "left_arm", "right_arm", "left_leg", "right_leg"),
    ((0, 1), (0, 2), (0, 3), (0, 4)),
)
WHOLE_BODY = Skeleton("whole body", ("body",))

_LIMB_ENDS = {"arm": ("wrist",), "leg": ("ankle", "heel", "big_toe", "small_toe")}
_LIMB_JOINTS = {
    "arm": ("shoulder", "elbow", *_LIMB_ENDS["arm"]),
    "leg": ("hip", "knee", *_LIMB_ENDS["leg"]),
}


def partition_skeleton(skeleton: Skeleton) -> tuple[Skeleton, list[int]]:
    """Return the skeleton of body parts that joints are pooled to, and each joint's part index.

    A skeleton with named arms and legs gives `PARTS`, with the head in the trunk. Any other gives
    one part per unbranched chain of bones that ends in a leaf, and a trunk of the other joints.
    """
    limb_of, ends = (
        {
            f"{side}_{joint}": PARTS.joint_names.index(f"{side}_{limb}")
            for side in ("left", "right")
            for limb, joints in table.items()
            for joint in joints
        }
        for table in (_LIMB_JOINTS, _LIMB_ENDS)
    )
    part_of = [limb_of.get(name, 0) for name in skeleton.joint_names]
    if len(set(part_of)) < len(PARTS):
        return _partition_into_chains(skeleton)
    # Descendants of a limb's end, such as fingers, belong to that limb.
    tips = [joint for joint, name in enumerate(skeleton.joint_names) if name in ends]
    for tip in tips:
        for inner, outer in skeleton.bones:
            if inner == tip and not part_of[outer]:
                part_of[outer] = part_of[tip]
                tips.append(outer)
    return PARTS, part_of


def _partition_into_chains(skeleton: Skeleton) -> tuple[Skeleton, list[int]]:
    parent = {outer: inner for inner, outer in skeleton.bones}
    child_counts = Counter(inner for inner, _ in skeleton.bones)
    names, part_of = ["trunk"], [0] * len(skeleton)
    for joint in sorted(parent.keys() - child_counts.keys()):
        names.append(f"{skeleton.joint_names[joint]}_limb")
        while joint in parent and child_counts[joint] <= 1:
            part_of[joint], joint = len(names) - 1, parent[joint]
    return Skeleton("parts", tuple(names), tuple((0, p) for p in range(1, len(names)))), part_of


def build_skeleton_graph(
    skeleton: Skeleton,
    views: int = 1,
    edges: Collection[str] = EDGES,
    diversity: Diversity = "node",
) -> CategoryGraph:
    """Build one normalized adjacency matrix, split by neighbor category.

    The categories are: self, parent, children, mirror joint, and the same joint in view
    v + k mod V for each k. Empty categories are omitted.

    Args:
        skeleton: J joints.
        views: the view count V.
        edges: the edge types to include, among `EDGES`.
        diversity: "shared" merges all categories, and "edge" those of each edge type.

    Returns:
        A graph over V × J nodes.
    """
    identity = torch.eye(len(skeleton))
    mirrors = identity[skeleton.mirror_indices] * (1 - identity) * ("symmetry" in edges)
    parents = torch.zeros_like(identity)
    for inner, outer in skeleton.bones if "skeleton" in edges else ():
        parents[outer, inner] = 1 - mirrors[outer, inner]
    same_view = torch.eye(views)
    within_view = (identity, parents, parents.T.contiguous(), mirrors)
    shifts = range(1, views) if "view" in edges else ()
    adjacency = torch.stack(
        [torch.kron(same_view, block) for block in within_view]
        + [torch.kron(same_view.roll(shift, 1), identity) for shift in shifts]
    )
    if diversity == "shared":
        adjacency = adjacency.sum(0, keepdim=True)
    elif diversity == "edge":
        adjacency = torch.stack([group.sum(0) for group in adjacency.tensor_split([3, 4])])
    adjacency = adjacency[adjacency.flatten(1).any(1)]
    scale = adjacency.sum((0, 2)).rsqrt()
    return CategoryGraph(scale[:, None] * adjacency * scale)
