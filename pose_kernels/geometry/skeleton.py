"""Named joints and the bones between them, and conversion from one skeleton to another."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from numpy.typing import NDArray
from torch import Tensor

# Matches normalized names. The anchored words also occur inside others, such as "swing".
_ANIMAL_PART = re.compile(
    r"snout|muzzle|whisker|paw|hoof|withers|fetlock|stifle|(?<!be)hind|fore(leg|limb)"
    r"|(?<!de)(?<!pony)tail(?!bone)|^(l|r|left|right)?(wing|beak|hock|antenna)"
)


@dataclass(frozen=True)
class Skeleton:
    """An order of joints, with the bones that connect them.

    Args:
        name: the name that messages show.
        joint_names: unique names. An anatomical joint has the same name in every skeleton, and
            paired joints start with ``left_`` and ``right_``.
        bones: (proximal, distal) joint indices. The proximal joint is nearer the abdomen.
    """

    name: str
    joint_names: tuple[str, ...]
    bones: tuple[tuple[int, int], ...] = ()

    def __post_init__(self) -> None:
        if len(set(self.joint_names)) != len(self):
            raise ValueError(f"skeleton {self.name} has a duplicate in joint_names")
        if any(not 0 <= joint < len(self) for bone in self.bones for joint in bone):
            raise ValueError(f"skeleton {self.name} has a bone index outside range({len(self)})")

    def __len__(self) -> int:
        return len(self.joint_names)

    def get_indices(self, names: Iterable[str]) -> list[int]:
        """Return the index of each joint in `names`. A missing joint raises `ValueError`."""
        requested = list(names)
        if missing := [name for name in requested if name not in self.joint_names]:
            raise ValueError(f"skeleton {self.name} has no {', '.join(missing)}")
        return [self.joint_names.index(name) for name in requested]

    @property
    def is_human(self) -> bool:
        """Whether it has a person's trunk and limbs, and no part that only animals have."""
        if any(_ANIMAL_PART.search(normalize_name(x)) for x in self.joint_names):
            return False
        names = set(self.joint_names)
        trunk = {"left_shoulder", "right_shoulder", "left_hip", "right_hip"}
        return trunk <= names and not names.isdisjoint({"left_wrist", "left_ankle"})

    @property
    def mirror_indices(self) -> list[int]:
        """The index of each joint's contralateral joint, or its own index if it has none."""
        opposite = {"left": "right", "right": "left"}
        indices = {name: index for index, name in enumerate(self.joint_names)}
        parts = (name.partition("_") for name in self.joint_names)
        mirrored = [opposite.get(side, side) + separator + rest for side, separator, rest in parts]
        return [indices.get(name, index) for index, name in enumerate(mirrored)]


class NonHumanSkeleton(Skeleton):
    """Joints that the user declares to be of no human, whatever their names."""

    @property
    def is_human(self) -> bool:
        return False


SKELETONS: dict[str, Skeleton] = {}


def _register_skeleton(name: str, joints: str, *chains: str) -> Skeleton:
    """Add a skeleton to `SKELETONS`. `chains` run distally, and ``*`` expands to each side."""
    names = joints.split()
    bones = [
        (names.index(proximal), names.index(distal))
        for chain in chains
        for side in ("left", "right")
        for proximal, distal in pairwise(chain.replace("*", side).split())
    ]
    return SKELETONS.setdefault(name, Skeleton(name, tuple(names), tuple(dict.fromkeys(bones))))


_ARM = "*_shoulder *_elbow *_wrist"
_LEG = "*_hip *_knee *_ankle"
_TRUNK_AND_LIMBS = (f"pelvis neck {_ARM}", f"pelvis {_LEG}")
_SHELF_CHAINS = (_ARM, _LEG, "*_hip *_shoulder upper_neck head_top")
_FACE = "neck nose *_eye *_ear"
_ARMS = "right_shoulder right_elbow right_wrist left_shoulder left_elbow left_wrist"
_LEGS = "right_hip right_knee right_ankle left_hip left_knee left_ankle"
_FOOT = ("*_ankle *_heel", "*_ankle *_big_toe *_small_toe")
_FEET = "left_big_toe left_small_toe left_heel right_big_toe right_small_toe right_heel"
_COCO_LIMBS = """left_shoulder right_shoulder left_elbow right_elbow left_wrist right_wrist
    left_hip right_hip left_knee right_knee left_ankle right_ankle"""
_COCO_JOINTS = f"nose left_eye right_eye left_ear right_ear {_COCO_LIMBS}"
_COCO_CHAINS = (
    _ARM,
    _LEG,
    "*_hip *_shoulder *_ear *_eye nose",
    "left_hip right_hip",
    "left_shoulder right_shoulder",
)

COCO17 = _register_skeleton("COCO-17", _COCO_JOINTS, *_COCO_CHAINS)

COCO18 = _register_skeleton(
    "COCO-18",
    f"nose neck {_ARMS} {_LEGS} right_eye left_eye right_ear left_ear",
    f"neck {_ARM}",
    f"neck {_LEG}",
    _FACE,
)

WHOLEBODY23 = _register_skeleton("COCO-WholeBody", f"{_COCO_JOINTS} {_FEET}", *_COCO_CHAINS, *_FOOT)

BODY_25 = _register_skeleton(
    "BODY_25",
    f"nose neck {_ARMS} pelvis {_LEGS} right_eye left_eye right_ear left_ear {_FEET}",
    *_TRUNK_AND_LIMBS,
    _FACE,
    *_FOOT,
)

BODY_25B = _register_skeleton(
    "BODY_25B",
    f"{_COCO_JOINTS} upper_neck head_top {_FEET}",
    *_COCO_CHAINS,
    "*_shoulder upper_neck head_top",
    *_FOOT,
)

HALPE26 = _register_skeleton(
    "HALPE-26",
    f"""{_COCO_JOINTS} head_top neck pelvis
    left_big_toe right_big_toe left_small_toe right_small_toe left_heel right_heel""",
    *_TRUNK_AND_LIMBS,
    _FACE,
    "neck head_top",
    *_FOOT,
)

HUMAN36M = _register_skeleton(
    "Human3.6M",
    """pelvis right_hip right_knee right_ankle left_hip left_knee left_ankle
    spine thorax upper_neck head_top
    left_shoulder left_elbow left_wrist right_shoulder right_elbow right_wrist""",
    f"spine pelvis {_LEG}",
    f"spine thorax {_ARM}",
    "thorax upper_neck head_top",
)

_PANOPTIC_JOINTS = """neck nose pelvis
    left_shoulder left_elbow left_wrist left_hip left_knee left_ankle
    right_shoulder right_elbow right_wrist right_hip right_knee right_ankle"""

PANOPTIC19 = _register_skeleton(
    "Panoptic",
    f"{_PANOPTIC_JOINTS} left_eye left_ear right_eye right_ear",
    *_TRUNK_AND_LIMBS,
    _FACE,
)

PANOPTIC15 = _register_skeleton("Panoptic-15", _PANOPTIC_JOINTS, *_TRUNK_AND_LIMBS, "neck nose")

SHELF14 = _register_skeleton(
    "Shelf",
    """right_ankle right_knee right_hip left_hip left_knee left_ankle
    right_wrist right_elbow right_shoulder left_shoulder left_elbow left_wrist
    upper_neck head_top""",
    *_SHELF_CHAINS,
)

MPII16 = _register_skeleton(
    "MPII",
    """right_ankle right_knee right_hip left_hip left_knee left_ankle
    pelvis thorax upper_neck head_top
    right_wrist right_elbow right_shoulder left_shoulder left_elbow left_wrist""",
    f"pelvis {_LEG}",
    f"pelvis thorax {_ARM}",
    "thorax upper_neck head_top",
)

MPI15 = _register_skeleton(
    "MPI-15",
    f"head_top neck {_ARMS} {_LEGS} spine",
    f"spine {_LEG}",
    f"spine neck {_ARM}",
    "neck head_top",
)

CROWDPOSE14 = _register_skeleton("CrowdPose", f"{_COCO_LIMBS} head_top upper_neck", *_SHELF_CHAINS)

AI_CHALLENGER14 = _register_skeleton(
    "AI-Challenger", f"{_ARMS} {_LEGS} head_top upper_neck", *_SHELF_CHAINS
)

BLAZEPOSE33 = _register_skeleton(
    "BlazePose",
    """nose left_eye_inner left_eye left_eye_outer right_eye_inner right_eye right_eye_outer
    left_ear right_ear left_mouth right_mouth
    left_shoulder right_shoulder left_elbow right_elbow left_wrist right_wrist
    left_pinky right_pinky left_index right_index left_thumb right_thumb
    left_hip right_hip left_knee right_knee left_ankle right_ankle
    left_heel right_heel left_big_toe right_big_toe""",
    *_COCO_CHAINS,
    *(f"*_wrist *_{finger}" for finger in ("pinky", "index", "thumb")),
    *("*_eye *_eye_inner", "*_eye *_eye_outer", "nose *_mouth"),
    *("*_ankle *_heel", "*_ankle *_big_toe"),
)

_ALIASES = {
    "coco": COCO17,
    "coco133": WHOLEBODY23,
    "wholebody": WHOLEBODY23,
    "halpe": HALPE26,
    "h36m": HUMAN36M,
    "panoptic19": PANOPTIC19,
    "shelf14": SHELF14,
    "campus": SHELF14,
    "aic": AI_CHALLENGER14,
    "mediapipe": BLAZEPOSE33,
}

# Joints that can be derived, each as the midpoint of two others.
_MIDPOINTS = {
    "pelvis": ("left_hip", "right_hip"),
    "neck": ("left_shoulder", "right_shoulder"),
    "thorax": ("left_shoulder", "right_shoulder"),
    "spine": ("pelvis", "thorax"),
}


def normalize_name(name: str) -> str:
    """Return `name` in lower case, without punctuation or white space."""
    return re.sub(r"[\W_]", "", name.lower())


def find_skeleton(name: str) -> Skeleton:
    """Return the entry of `SKELETONS` for `name` or an alias, ignoring case and punctuation."""
    known = _ALIASES | {normalize_name(key): skeleton for key, skeleton in SKELETONS.items()}
    if normalize_name(name) not in known:
        raise ValueError(f"unknown skeleton {name!r}: expected one of {', '.join(SKELETONS)}")
    return known[normalize_name(name)]


def skeleton_of(joint_names: Iterable[str]) -> Skeleton:
    """Find the skeleton, and so the bones, for a list of joint names.

    Args:
        joint_names: the joints, in order.

    Returns:
        The known skeleton with these joints in this order, or else a new one. A new one has the
        bones of the largest known skeleton that it contains, and as many others as are needed to
        connect its remaining joints. Joints with unknown names have no bones.
    """
    names = tuple(map(str, joint_names))
    for known in SKELETONS.values():
        if known.joint_names == names:
            return known
    bones: list[tuple[int, int]] = []
    component = list(range(len(names)))  # the connected component of each joint
    ranked = sorted(SKELETONS.values(), key=lambda s: ({*s.joint_names} <= {*names}) * -len(s))
    for known in ranked:
        for bone in known.bones:
            ends = [known.joint_names[joint] for joint in bone]
            if all(end in names for end in ends):
                proximal, distal = map(names.index, ends)
                kept, merged = component[proximal], component[distal]
                if known is ranked[0] or kept != merged:
                    bones.append((proximal, distal))
                    component = [kept if label == merged else label for label in component]
    return Skeleton(f"{len(names)} named joints", names, tuple(bones))


def convert_poses[Array: (NDArray, Tensor)](
    poses: Array, source: Skeleton, target: Skeleton
) -> Array:
    """Convert joint positions to another skeleton.

    Args:
        poses: (..., len(source), D), in any unit.
        source: the skeleton of `poses`.
        target: the skeleton of the result.

    Returns:
        (..., len(target), D), NaN for joints that can be neither copied nor derived.
    """
    return _convert_joints(poses, source, target, with_confidence=False)


def convert_keypoints[Array: (NDArray, Tensor)](
    keypoints: Array, source: Skeleton, target: Skeleton
) -> Array:
    """Convert 2D keypoints to another skeleton.

    Args:
        keypoints: (..., len(source), 3) as x, y and confidence.
        source: the skeleton of `keypoints`.
        target: the skeleton of the result.

    Returns:
        (..., len(target), 3), zeros for missing joints. A derived midpoint has the lower of its
        two joints' confidences.
    """
    return _convert_joints(keypoints, source, target, with_confidence=True)


def _convert_joints[Array: (NDArray, Tensor)](
    points: Array, source: Skeleton, target: Skeleton, with_confidence: bool
) -> Array:
    if points.shape[-2:-1] != (len(source),):
        shape = tuple(points.shape)
        raise ValueError(f"{source.name} requires shape (..., {len(source)}, D), got {shape}")
    indices = {name: joint for joint, name in enumerate(source.joint_names)}

    def get_joint(name: str) -> Array | None:
        if name in indices:
            return points[..., indices[name], :]
        if name not in _MIDPOINTS:
            return None
        first, second = map(get_joint, _MIDPOINTS[name])
        if first is None or second is None:
            return None
        midpoint = (first + second) / 2
        if with_confidence:
            confidence = first[..., -1:].clip(max=second[..., -1:])
            midpoint[..., -1:] = confidence
            midpoint[confidence[..., 0] <= 0] = 0
        return midpoint

    converted = points[..., [indices.get(name, 0) for name in target.joint_names], :]
    fill_value = 0.0 if with_confidence else float("nan")
    for joint, name in enumerate(target.joint_names):
        if name not in indices:
            derived = get_joint(name)
            converted[..., joint, :] = fill_value if derived is None else derived
    return converted
