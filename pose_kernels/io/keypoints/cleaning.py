"""Removal of unusable keypoints, and rescaling to pixels and to confidences from 0 to 1."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...geometry.confidence import estimate_confidence_scale
from ..arrays import split_rows
from ..files import InputError
from .detections import CameraDetections, find_missing_joints, sample_detections

# MediaPipe extrapolates invisible joints to several image heights, so normalised coordinates are
# recognised by their upper quartile. In pixels, it is never this small.
_MAX_NORMALIZED_QUARTILE = 5.0
_MIN_NORMALIZED = -0.25  # for the `_LOW_QUANTILE` of the confident joints
_LOW_QUANTILE, _HIGH_QUANTILE = 0.05, 0.95
_MAX_IMAGE_SIDES = 10.0  # a coordinate beyond this multiple of the image's longer side is corrupt
_DEFAULT_IMAGE_SIDE = 10_000  # pixels, if the image size is unknown


def clean_detections(
    source: Path, detections: CameraDetections, image_size: NDArray | None
) -> CameraDetections:
    """Return `detections` in pixels, with confidences from 0 to 1 and zeros for missing joints.

    `detections.points` is modified in place. People without joints are dropped, and each change
    is described in the result's `notes`.
    """
    points, notes = detections.points, list(detections.notes)
    removed_frames: dict[str, list[NDArray]] = defaultdict(list)

    def remove_joints(predicate: Callable[[NDArray], NDArray], reason: str | None = None) -> int:
        count = 0
        for rows in split_rows(len(points), points[:1].nbytes):
            points[rows][mask := predicate(points[rows])] = 0
            count += int(mask.sum())
            if reason and mask.any():
                removed_frames[reason].append(detections.point_frames[rows].repeat(mask.sum(1)))
        return count

    remove_joints(find_missing_joints)
    confidence = points[..., 2]
    # Smoothers and labelling tools leave the whole confidence column empty.
    if not (confidence > 0).any():
        confidence[np.isnan(confidence)] = 1
    remove_joints(lambda block: ~np.isfinite(block).all(-1), "an empty, NaN or infinite value")
    remove_joints(lambda block: block[..., 2] < 0, "a negative confidence")

    if _is_normalized(source, _sample_joints(points)):
        if image_size is None:
            raise InputError(f"{source}: coordinates from 0 to 1 require `image_sizes`")
        with np.errstate(over="ignore"):
            points[..., :2] *= image_size
        notes.append("Coordinates from 0 to 1 are scaled to pixels")
    max_pixel = _MAX_IMAGE_SIDES * (_DEFAULT_IMAGE_SIDE if image_size is None else max(image_size))
    reason = f"a coordinate beyond {max_pixel:,.0f} pixels"
    distant_count = remove_joints(lambda x: (abs(x[..., :2]) > max_pixel).any(-1), reason)
    if distant_count > np.count_nonzero(confidence):
        raise InputError(
            f"{source}: most keypoints have {reason}: check the image size, and that a "
            "spreadsheet has not removed the decimal points"
        )
    notes += _rescale_confidence(confidence)

    for reason, blocks in removed_frames.items():
        count, first = sum(map(len, blocks)), min(block.min() for block in blocks)
        subject = "1 keypoint is" if count == 1 else f"{count:,} keypoints are"
        notes.append(f"{subject} treated as missing for {reason}, first in frame {first}")
    if not (kept := confidence.any(1)).all():
        detections = detections._replace(
            point_frames=detections.point_frames[kept], points=points[kept]
        )
    if not kept.any():
        notes.append("No person is detected in any frame")
    return detections._replace(notes=tuple(notes))


def _sample_joints(points: NDArray) -> NDArray:
    """Return the (K, 3) observed joints of a sample of (D, J, 3) `points`."""
    joints = sample_detections(points).reshape(-1, 3)
    return joints[joints[:, 2] > 0].astype(float)


def _is_normalized(source: Path, joints: NDArray) -> bool:
    """Whether the coordinates of (K, 3) `joints` are fractions of the image size."""
    if not len(joints) or np.quantile(abs(joints[:, :2]), 0.75) > _MAX_NORMALIZED_QUARTILE:
        return False
    is_confident = joints[:, 2] >= np.quantile(joints[:, 2], _HIGH_QUANTILE) / 2
    # Ambiguous: some tools divide each axis by half its length, others both by half the width.
    if np.quantile(joints[is_confident, :2], _LOW_QUANTILE) < _MIN_NORMALIZED:
        raise InputError(f"{source}: coordinates from -1 to 1 are not supported: save pixels")
    return True


def _rescale_confidence(confidence: NDArray) -> list[str]:
    """Normalize one camera's `confidence` in place, and return notes."""
    scale = estimate_confidence_scale(confidence)
    has_flags = scale == 2 and not (confidence % 1).any()
    np.minimum(confidence, scale, out=confidence)
    confidence /= scale
    if has_flags:
        return ["COCO's visibility flags become confidences: occluded 0.5, visible 1"]
    return (
        [f"The confidences are divided by {scale:.3g}, to range from 0 to 1"] if scale != 1 else []
    )
