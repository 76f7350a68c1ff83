"""A noise model of a 2D pose detector, applied to exact projections."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.skeleton import COCO17, Skeleton

# In metres at adult scale.
_BODY_RADIUS, _MIN_DEPTH, _MAX_CONFUSION_DISTANCE = 0.17, 0.3, 0.6
_MIN_REPORTED_JOINTS = 3


class _JointGroups(NamedTuple):
    """(J,) arrays. A joint with an unknown name is in no group."""

    face: NDArray
    arms: NDArray
    lower_legs: NDArray
    hips: NDArray
    limb_end: NDArray  # the index of an elbow's wrist or a knee's ankle; otherwise its own
    limb_error_std: NDArray


@cache
def _group_joints(skeleton: Skeleton) -> _JointGroups:
    names = skeleton.joint_names
    types = np.array([name.split("_")[-1] for name in names])
    ends = [name.replace("elbow", "wrist").replace("knee", "ankle") for name in names]
    limbs = [np.isin(types, ["elbow", "knee"]), np.isin(types, ["wrist", "ankle"])]
    return _JointGroups(
        face=np.isin(types, ["nose", "eye", "ear"]),
        arms=np.isin(types, ["shoulder", "elbow", "wrist"]),
        lower_legs=np.isin(types, ["knee", "ankle"]),
        hips=types == "hip",
        limb_end=np.array([names.index(x) if x in names else j for j, x in enumerate(ends)]),
        limb_error_std=np.select(limbs, [0.08, 0.17]),
    )


def simulate_detector(
    poses: NDArray,
    cameras: Cameras,
    rng: Generator,
    skeleton: Skeleton = COCO17,
    body_size: float = 1.0,
) -> NDArray:
    """Simulate detections. Each scene has an error rate of 0.1 to 1.8 times the nominal one.

    Args:
        poses: (B, P, J, 3) in metres, NaN where absent.
        cameras: B × V cameras.
        rng: the random generator.
        skeleton: the J joints.
        body_size: the size relative to an adult's, which scales every error.

    Returns:
        (B, V, P, J, 3) as x, y in pixels and confidence; all zeros for an unreported joint.
    """
    batch, people, joints, _ = poses.shape
    face, arms, lower_legs, hips, limb_end, limb_error_std = _group_joints(skeleton)
    mirror = skeleton.mirror_indices
    shape = (batch, cameras.num_views, people, joints)
    points = torch.from_numpy(poses).float().flatten(1, 2)
    pixels, depth = (tensor.numpy().reshape(*shape, -1) for tensor in cameras.project(points))
    depth = depth / body_size  # from here on, lengths are at adult scale
    in_front = depth[..., 0] > _MIN_DEPTH
    if cameras.distortion is not None:
        # Distortion folds points far outside the view back into it, or maps them to infinity.
        pixels = np.nan_to_num(pixels).clip(-1e6, 1e6)
        in_front &= cameras.sees(points).numpy().reshape(shape)
    pixels_per_meter = cameras.K[:, :, None, None, :1, 0].numpy() / depth.clip(_MIN_DEPTH)

    def draw_per_scene(low: float, high: float) -> NDArray:
        return rng.uniform(low, high, (batch, 1, 1, 1))

    severity = draw_per_scene(0.1, 1.8)

    def draw_per_joint(probability: float | NDArray) -> NDArray:
        return rng.random(shape) < probability * severity

    def draw_per_person(probability: float) -> NDArray:
        return rng.random((*shape[:3], 1)) < probability * severity

    occluded = _find_occluded_joints(pixels, depth[..., 0], pixels_per_meter[..., 0])
    # Furniture occludes the legs, in one view or in all.
    behind_furniture = draw_per_person(0.1) | draw_per_person(0.04)[:, :1]
    occluded |= behind_furniture & (lower_legs | (hips & draw_per_person(0.4)))
    # Self-occlusion of the far arm in a side view.
    occluded |= draw_per_person(0.2) & arms & (depth > depth[..., mirror, :])[..., 0]

    swapped = draw_per_person(0.015) | (draw_per_person(0.04) & lower_legs)
    swapped = swapped | (draw_per_person(0.015) & arms) | draw_per_joint(0.01)
    pixels = np.where(swapped[..., None], pixels[..., mirror, :], pixels)
    # Where people overlap in the image, joints, limbs or whole poses go to the wrong person.
    neighbor = np.roll(pixels, 1, axis=2)
    distance = np.linalg.norm((neighbor - pixels) / pixels_per_meter, axis=-1)
    confused = draw_per_joint(0.04) | (draw_per_person(0.08) & arms)
    confused |= (draw_per_person(0.08) & lower_legs) | draw_per_person(0.03)
    confused &= distance < _MAX_CONFUSION_DISTANCE
    pixels = np.where(confused[..., None], neighbor, pixels)

    outlier = draw_per_joint(np.where(occluded, 0.2, 0.04))
    # The error of an occluded limb is correlated across its joints, and largest at its end.
    limb_error = limb_error_std * draw_per_joint(np.where(occluded, 0.12, 0.01))[..., limb_end]
    unreliable = occluded | outlier | (limb_error > 0)
    quality = rng.beta(5, 2, shape) * np.where(unreliable, rng.uniform(0.15, 1, shape), 1)
    # Clothing makes the hips hard to localize; facial keypoints are precise.
    relative_jitter = np.select([face, hips], [0.6, 1.4], 1.0)
    jitter = draw_per_scene(0.005, 0.022) * relative_jitter / (0.3 + quality)
    jitter = np.where(outlier, rng.uniform(0.05, 0.3, shape), jitter)
    # A calibration or synchronization error shifts a whole person in one view.
    shift = draw_per_scene(0, 0.018)[..., None] * rng.normal(size=(*shape[:3], 1, 2))
    shift = shift + limb_error[..., None] * rng.normal(size=(*shape, 2))[..., limb_end, :]
    pixels = pixels + pixels_per_meter * (shift + jitter[..., None] * rng.normal(size=(*shape, 2)))

    # Top-down detectors report every joint; bottom-up detectors omit occluded ones.
    is_top_down = draw_per_scene(0, 1) < 0.25
    omission = np.where(is_top_down, 0, np.where(occluded, 0.5, np.where(face, 0.2, 0.03)))
    missing = draw_per_joint(omission) | draw_per_person(0.06)
    missing |= draw_per_person(0.6) & (occluded.mean(-1, keepdims=True) > 0.6)
    missing |= draw_per_person(0.04) & (lower_legs | hips)
    size = cameras.image_size[:, :, None, None].numpy()
    reported = in_front & ~missing & ((pixels >= 0) & (pixels < size)).all(-1)
    reported &= reported.sum(-1, keepdims=True) >= min(_MIN_REPORTED_JOINTS, joints)
    # Confidence calibration differs between detectors, and some report no confidence.
    confidence = (quality * draw_per_scene(0.75, 1.3)).clip(0.05, 1) ** draw_per_scene(0.5, 1.3)
    confidence = np.where(draw_per_scene(0, 1) < 0.04, 1, confidence)
    return np.where(reported[..., None], np.concatenate([pixels, confidence[..., None]], -1), 0)


def _find_occluded_joints(pixels: NDArray, depth: NDArray, pixels_per_meter: NDArray) -> NDArray:
    """Return a (B, V, P, J) mask of joints behind a nearer person, modeled as an upright box."""
    x, y = pixels[..., None, 0], pixels[..., None, 1]

    # Occluders are indexed by a new dimension: (B, V, 1, 1, P, J).
    columns, rows = pixels[:, :, None, None, ..., 0], pixels[:, :, None, None, ..., 1]
    half_width = _BODY_RADIUS * pixels_per_meter.mean(-1)[:, :, None, None]
    covered = (abs(x - columns.mean(-1)) < half_width) & (y > rows.min(-1)) & (y < rows.max(-1))
    occluder_depth = depth[:, :, None, None]
    nearer = (depth[..., None] > occluder_depth.mean(-1)) & (occluder_depth.min(-1) > 0)
    return (covered & nearer & ~np.eye(depth.shape[2], dtype=bool)[:, None]).any(-1)
