"""Skeleton identification, from joint names or from 2D bone lengths."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...geometry.skeleton import (
    SKELETONS,
    NonHumanSkeleton,
    Skeleton,
    find_skeleton,
    normalize_name,
    skeleton_of,
)
from ..files import InputError
from .detections import CameraDetections, sample_detections
from .pairing import fold_case

# The body skeleton of whole-body models, by joint count. Body joints precede hands and face.
_BODY_SKELETON_NAMES = {
    68: "HALPE-26",
    133: "COCO-WholeBody",
    135: "BODY_25B",
    136: "HALPE-26",
    137: "BODY_25",  # FreeMoCap's OpenPose
    543: "BlazePose",  # MediaPipe Holistic
    553: "BlazePose",  # the same, with irises
}

_KNOWN_JOINTS = {name for skeleton in SKELETONS.values() for name in skeleton.joint_names}
_SPELLINGS = {name.replace("_", ""): name for name in _KNOWN_JOINTS} | {
    **dict.fromkeys(["hip", "midhip", "chip", "hipcenter", "bodycenter", "root"], "pelvis"),
    **dict.fromkeys(["head", "tophead"], "head_top"),
    **dict.fromkeys(["neckbase", "headbottom"], "upper_neck"),
}
_PAIRED_PARTS = {
    name.removeprefix("left_").replace("_", ""): name.removeprefix("left_")
    for name in _KNOWN_JOINTS
    if name.startswith("left_")
} | {"footindex": "big_toe", "foot": "ankle"}

# Approximate adult bone lengths in metres. Only their ratios are used.
_BONE_LENGTHS = {
    (first.replace("*", side), second.replace("*", side)): length
    for side in ("left", "right")
    for first, second, length in [
        ("*_shoulder", "*_elbow", 0.28),
        ("*_elbow", "*_wrist", 0.24),
        ("*_hip", "*_knee", 0.41),
        ("*_knee", "*_ankle", 0.41),
        ("*_shoulder", "*_hip", 0.52),
        ("*_shoulder", "*_ear", 0.21),
        ("*_ear", "*_eye", 0.08),
        ("*_eye", "nose", 0.05),
        ("left_shoulder", "right_shoulder", 0.27),
        ("left_hip", "right_hip", 0.17),
    ]
}
# The upper bound on an accepted skeleton's error, and the error of an unobserved bone.
_MAX_BONE_ERROR = 0.35
# The required margin to the next best skeleton. Both values were tuned on synthetic scenes.
_MIN_ERROR_MARGIN = 0.08


def parse_skeleton(skeleton: str | Skeleton | None) -> Skeleton | str | None:
    """Resolve a skeleton name. None (detect it) and "other" (unnamed joints) pass through."""
    if not isinstance(skeleton, str) or skeleton.lower() == "other":
        return skeleton
    try:
        return find_skeleton(skeleton)
    except ValueError as error:
        raise InputError(f"`skeleton`: {error}, or other") from error


def select_body_joints(
    detections: CameraDetections, requested: Skeleton | str | None
) -> CameraDetections:
    """Canonicalize human joint names, and drop hands and face unless `requested` includes them."""
    names = detections.joint_names and list(map(str, detections.joint_names))
    if isinstance(requested, str):  # "other"
        return detections._replace(joint_names=names)
    names = names and _canonicalize_names(names)
    count = detections.points.shape[1]
    keeps_all = requested is not None and len(requested) == count
    if not keeps_all and (body_name := _BODY_SKELETON_NAMES.get(count)):
        body = SKELETONS[body_name].joint_names
        if not names or tuple(names[: len(body)]) == body:
            note = (
                f"Skipped hands and face, {count - len(body)} joints: skeleton 'other' keeps them"
            )
            return detections._replace(
                points=detections.points[:, : len(body)].copy(),
                joint_names=names and names[: len(body)],
                notes=(*detections.notes, note),
            )
    return detections._replace(joint_names=names)


def _canonicalize_name(name: str) -> str:
    normalized = normalize_name(name)
    for side, affix in (("left", "left"), ("left", "l"), ("right", "right"), ("right", "r")):
        for part in (normalized.removeprefix(affix), normalized.removesuffix(affix)):
            if part != normalized and part in _PAIRED_PARTS:
                return f"{side}_{_PAIRED_PARTS[part]}"
    return _SPELLINGS.get(normalized, name)


def _canonicalize_names(names: Sequence[str]) -> Sequence[str]:
    """Return the canonical names if they are unique and describe a human, else `names`."""
    canonical = [_canonicalize_name(name) for name in names]
    # If a foot and an ankle both map to the ankle, the foot keeps its original name.
    for joint, name in enumerate(names):
        if canonical.count(canonical[joint]) > 1 and not re.search("(?i)ankle", name):
            canonical[joint] = name
    is_unique = len(set(canonical)) == len(canonical)
    return canonical if is_unique and Skeleton("joints", tuple(canonical)).is_human else names


def rename_joints(source: Skeleton, target: Skeleton) -> Skeleton:
    """Return the keypoints' skeleton `source` with the names that `target` has for its joints.

    Names match regardless of case, punctuation and the spelling of human joints. If either
    skeleton is unnamed and both have the same length, joints match by index.
    """
    unnamed = tuple(f"joint_{joint}" for joint in range(len(source)))
    if len(source) == len(target) and unnamed in (source.joint_names, target.joint_names):
        is_permutation = {*source.joint_names} == {*target.joint_names}
        return source if is_permutation else replace(source, joint_names=target.joint_names)
    keys = map(normalize_name, _canonicalize_names(target.joint_names))
    unmatched = {
        key: name
        for key, name in zip(keys, target.joint_names, strict=True)
        if name not in source.joint_names
    }
    names = (
        name if name in target.joint_names else unmatched.pop(normalize_name(canonical), name)
        for name, canonical in zip(
            source.joint_names, _canonicalize_names(source.joint_names), strict=True
        )
    )
    return replace(source, joint_names=tuple(names))


def identify_skeleton(
    path: Path, views: dict[Path, CameraDetections], requested: Skeleton | str | None
) -> tuple[Skeleton, list[str]]:
    """Return the common skeleton of `views`, and notes. Reorders named joints in place."""
    views = {source: view for source, view in views.items() if len(view.points)}
    if not views:
        return requested if isinstance(requested, Skeleton) else SKELETONS["COCO-17"], []
    counts = {view.points.shape[1]: source for source, view in views.items()}
    _check_same_skeleton(path, {f"{count} joints": source for count, source in counts.items()})
    (count,) = counts
    named = _align_named_joints(views, requested)
    samples = {source: sample_detections(view.points) for source, view in views.items()}
    pooled = np.concatenate(list(samples.values()))
    candidates = [skeleton for skeleton in SKELETONS.values() if len(skeleton) == count]

    if isinstance(requested, Skeleton):
        name = requested.name
        if len(requested) != count:
            raise InputError(f"{path}: it has {count} joints, and {name} has {len(requested)}")
        detected = named if named in candidates else _match_skeleton(pooled, candidates)
        if detected and detected != requested:
            return requested, [f"The joints are read as {name}, but they match {detected.name}"]
        return requested, []
    if named and requested:
        return NonHumanSkeleton(f"{count} named joints", named.joint_names, named.bones), []
    if named:
        return named, []
    if requested or not candidates:
        return Skeleton(f"{count} unnamed joints", tuple(f"joint_{j}" for j in range(count))), []
    matches = {source: _match_skeleton(sample, candidates) for source, sample in samples.items()}
    _check_same_skeleton(path, {match.name: source for source, match in matches.items() if match})
    if not (skeleton := _match_skeleton(pooled, candidates)):
        options = " or ".join(candidate.name for candidate in candidates)
        raise InputError(
            f"{path}: the bone lengths do not identify its joints as {options}: "
            "pass `skeleton=NAME`, or `skeleton='other'` for joints of another kind"
        )
    return skeleton, []


def _align_named_joints(
    views: dict[Path, CameraDetections], requested: Skeleton | str | None
) -> Skeleton | None:
    """Reorder named joints in place, and return their skeleton.

    The order is that of `requested` if it has the same joints, else the first named view's.
    """
    named = {source: view.joint_names for source, view in views.items() if view.joint_names}
    if not named:
        return None
    first, names = next(iter(named.items()))
    if isinstance(requested, Skeleton) and sorted(requested.joint_names) == sorted(names):
        names = requested.joint_names
    indices = _index_names(first, names)
    for source, view_names in named.items():
        view_indices = _index_names(source, view_names)
        if unshared := view_indices.keys() ^ indices.keys():
            key = min(unshared)
            name = names[indices[key]] if key in indices else view_names[view_indices[key]]
            raise InputError(f"{source}: only one of it and {first.name} has {name!r}")
        if list(view_indices) != list(indices):
            points = views[source].points
            points[:] = points[:, [view_indices[key] for key in indices]]
    return skeleton_of(names)


def _index_names(source: Path, names: Sequence[str]) -> dict[str, int]:
    """Return each name's index. The keys ignore case and punctuation, if they remain unique."""
    for keys in ([normalize_name(fold_case(name)) for name in names], names):
        if len(indices := {key: index for index, key in enumerate(keys)}) == len(names):
            return indices
    raise InputError(f"{source}: it has duplicate joint names")


def _check_same_skeleton(path: Path, examples: dict[str, Path]) -> None:
    """Raise if `examples`, which maps skeleton descriptions to sources, has several entries."""
    if len(examples) > 1:
        listed = " and ".join(f"{label} in {source.name}" for label, source in examples.items())
        raise InputError(f"{path}: the cameras' skeletons differ: {listed}")


def _match_skeleton(people: NDArray, candidates: list[Skeleton]) -> Skeleton | None:
    """Return the candidate whose bone proportions fit (D, J, 3) `people` by a margin, or None.

    In a wrong joint order, short bones connect distant joints and long bones connect close ones.
    """
    measured = [_measure_bones(people, skeleton) for skeleton in candidates]
    errors = [_compute_log_deviation(lengths / expected) for lengths, expected in measured]
    best, second, *_ = [*sorted(errors), np.inf, np.inf]
    if best >= min(_MAX_BONE_ERROR, second - _MIN_ERROR_MARGIN):
        return None
    lengths, _ = measured[errors.index(best)]
    # In a random joint order all bones are about equally long, so the fit must beat that model.
    return candidates[errors.index(best)] if best < _compute_log_deviation(lengths) else None


def _measure_bones(people: NDArray, skeleton: Skeleton) -> tuple[NDArray, NDArray]:
    """Return each bone's median 2D length (0 if unobserved) and its expected length in metres."""
    bones = [bone for bone in _BONE_LENGTHS if set(bone) <= set(skeleton.joint_names)]
    medians = []
    for bone in bones:
        first, second = (people[:, joint].astype(float) for joint in skeleton.get_indices(bone))
        lengths = np.hypot(*(first - second).T[:2]) * ((first[:, 2] > 0) & (second[:, 2] > 0))
        medians.append(np.median(lengths[lengths > 0]) if lengths.any() else 0)
    return np.array(medians), np.array([_BONE_LENGTHS[bone] for bone in bones])


def _compute_log_deviation(ratios: NDArray) -> float:
    """Return the mean absolute deviation of log(`ratios`) from its median. 0 means unobserved."""
    logs = np.log(ratios[ratios > 0])
    deviation = np.abs(logs - np.median(logs)).sum() if len(logs) else 0
    return float(deviation + _MAX_BONE_ERROR * (len(ratios) - len(logs))) / len(ratios)
