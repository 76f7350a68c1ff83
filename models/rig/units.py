"""Estimation of the calibration's unit of length, from the size of the people or of the rig.

`body_size` is the bodies' size in the calibration's unit divided by an adult's in metres: about
1000 for adults in millimetres.
"""

import numpy as np
from numpy.typing import NDArray

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.skeleton import COCO17
from pose_kernels.geometry.world import UNITS, intersect_optical_axes
from pose_kernels.io import InputError

from .sample import nanmean, nanmedian
from .triangulated_sample import TriangulatedSample

_ADULT_HEIGHT = 1.72  # metres, as are the bone lengths
_ADULT_BONE_LENGTHS = {
    ("shoulder", "hip"): 0.51,
    ("hip", "knee"): 0.41,
    ("knee", "ankle"): 0.41,
    ("shoulder", "elbow"): 0.29,
    ("elbow", "wrist"): 0.25,
}
_BONE_JOINTS = np.array(
    [
        COCO17.get_indices(f"{side}_{end}" for end in bone)
        for bone in _ADULT_BONE_LENGTHS
        for side in ("left", "right")
    ]
)
_BONE_LENGTHS = np.repeat([*_ADULT_BONE_LENGTHS.values()], 2)
_INFERRED_UNITS = ("m", "cm", "mm")
_LIKELY_BODY_SCALES = (0.46, 1.35)  # a small child to a giant; excludes inches and feet
_INFANT_SCALES = (0.25, 1)
_POSSIBLE_BODY_SCALES = (0.15, 2.5)
# Limb length per trunk length, relative to an adult's: a rodent has about 0.45, an infant 0.8.
MIN_HUMAN_LIMB_RATIO, _MIN_TYPICAL_LIMB_RATIO = 0.6, 0.72
_LIKELY_CAMERA_DISTANCES = (1.5, 14.0)  # metres; under a factor of ten, so that one unit fits
_POSSIBLE_CAMERA_DISTANCES = (0.5, 100)


def estimate_body_size(sample: TriangulatedSample, cameras: Cameras) -> float:
    """Return `body_size` from the bone lengths, or NaN.

    Lengths are measured across the line of sight: along it, a short baseline only adds noise.
    """
    inner, outer = _BONE_JOINTS.T
    bones = (sample.poses[:, outer] - sample.poses[:, inner])[:, None]
    rays = sample.poses[:, None, inner] - cameras.centers.numpy()[:, None]
    projected = np.linalg.norm(np.cross(bones, rays), axis=-1) / np.linalg.norm(rays, axis=-1)
    observed = sample.joint_mask[..., inner] & sample.joint_mask[..., outer]
    lengths = np.fmax.reduce(np.where(observed, projected, np.nan), 1)
    return nanmedian(nanmean(lengths / _BONE_LENGTHS))


def estimate_limb_ratio(poses: NDArray) -> float:
    """Return the limb length per trunk length of (P, 17, 3) `poses`: 1 for adults, or NaN."""
    inner, outer = _BONE_JOINTS.T
    scales = np.linalg.norm(poses[:, outer] - poses[:, inner], axis=-1) / _BONE_LENGTHS
    trunks, limbs = nanmean(scales[:, :2]), nanmean(scales[:, 2:])
    return nanmedian(limbs / np.where(trunks > 0, trunks, np.nan))


def infer_unit_from_bodies(
    body_size: float, limb_ratio: float | None, unit: float | None, format_unit: str | None
) -> float:
    """Return metres per unit, or raise `InputError` if it is ambiguous or implausible.

    Args:
        body_size: see the module's docstring.
        limb_ratio: from `estimate_limb_ratio`, or None if the joints are not a person's. An
            animal's size does not determine the unit: a rat in mm is as long as a person in cm.
        unit: the caller's value, which is only validated.
        format_unit: the unit that the calibration's format specifies. It admits infants, except
            in centimetres, where adults in inches would have the same size.
    """
    if limb_ratio is None or limb_ratio < _MIN_TYPICAL_LIMB_RATIO:
        if unit:
            return unit
        # Other tools write the same formats in millimetres.
        if format_unit and body_size * UNITS[format_unit] < max(_POSSIBLE_BODY_SCALES):
            return UNITS[format_unit]
        reason = "skeleton is not" if limb_ratio is None else "limbs are too short to be"
        raise InputError(f"the unit is ambiguous, since the {reason} human: pass `unit`")
    height = body_size * _ADULT_HEIGHT
    if unit is not None:
        if not _is_within(body_size * unit, _POSSIBLE_BODY_SCALES):
            raise InputError(
                f"with this `unit` the people would be {height * unit:.3g} m tall: "
                f"they measure {height:.3g} in the calibration's unit. "
                "For an animal, pass `skeleton='other'`"
            )
        return unit
    for name in _INFERRED_UNITS:
        if _is_within(body_size * UNITS[name], _LIKELY_BODY_SCALES):
            return UNITS[name]
    if format_unit in ("m", "mm") and _is_within(body_size * UNITS[format_unit], _INFANT_SCALES):
        return UNITS[format_unit]
    raise InputError(
        f"the unit is ambiguous: the people are {height:.3g} units tall, which is not m, cm or mm. "
        f"Pass `unit` (about {1 / body_size:.2g} metres per unit for adults)"
    )


def infer_unit_from_cameras(cameras: Cameras, format_unit: str | None) -> float:
    """Return metres per unit for a rig that films people, or raise `InputError` if ambiguous."""
    offsets = cameras.centers.numpy() - intersect_optical_axes(cameras)
    distance = np.median(np.linalg.norm(offsets, axis=-1))
    if format_unit and _is_within(distance * UNITS[format_unit], _POSSIBLE_CAMERA_DISTANCES):
        return UNITS[format_unit]
    for name in _INFERRED_UNITS:
        if _is_within(distance * UNITS[name], _LIKELY_CAMERA_DISTANCES):
            return UNITS[name]
    raise InputError(
        f"the unit is ambiguous: the cameras are {distance:.3g} units from the intersection of "
        "their optical axes. Pass `unit`"
    )


def _is_within(value: float, limits: tuple[float, float]) -> bool:
    return bool(min(limits) <= value <= max(limits))
