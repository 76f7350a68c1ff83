"""Checks for faults of unknown cause. Each returns a list of at most one message."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from numpy.typing import NDArray

from .epipolar import find_best_matches
from .hypotheses import NO_SHARED_FRAME
from .sample import LINK_SCORE, View, find_largest_component, format_cameras, nanmedian
from .triangulated_sample import TriangulatedSample

_OVERLAP_SCORE = 0.33  # two cameras overlap above this pair score, or with enough close matches
_CLOSE_INLIER_RATIO, _MIN_CLOSE_FRAME_RATIO = 0.7, 0.1
_MIN_RELATIVE_INLIER_RATIO = 0.8  # of a pair's best match, for a match to count for the body size
_MAX_PARTNERS = 6  # with many cameras, each one's best partners suffice
_ADULT_RADIUS = 0.5  # the joints' root-mean-square distance from their centroid, in metres
CHANCE_RAY_DISTANCE = 0.03  # ray to joint for a chance match, in metres at adult scale
_MIN_RECALL = 0.4  # of the people whom the other cameras locate in a camera's view
_MIN_EVIDENCE_FRAMES = 6
_MAX_RADIUS_RATIO = 2.5  # a person who appears this much smaller is out of range or in another room
_MIN_JOINT_RATIO = 0.7  # of the median joint count; a detection with fewer is a fragment
_MAX_OUTSIDE_RATIO = 0.1  # of confident keypoints: some detectors extrapolate past the image edge


def find_overlaps(views: Sequence[View], pair_scores: NDArray) -> tuple[NDArray, float]:
    """Return the (V, V) mask of cameras that observe the same people, and a rough `body_size`."""
    linked, radii = np.zeros(pair_scores.shape, bool), [np.empty(0)]
    is_partner = np.argsort(np.argsort(-pair_scores)) < _MAX_PARTNERS
    for a, b in combinations(range(len(views)), 2):
        if pair_scores[a, b] >= 0 and (is_partner[a, b] or is_partner[b, a]):
            ratios, radius = find_best_matches(views[a].rays, views[b].rays)
            close_ratio = (ratios > _CLOSE_INLIER_RATIO).sum() / (np.count_nonzero(ratios) or 1)
            if close_ratio > _MIN_CLOSE_FRAME_RATIO or pair_scores[a, b] > _OVERLAP_SCORE:
                linked[a, b] = linked[b, a] = True
                radii.append(radius[ratios > _MIN_RELATIVE_INLIER_RATIO * ratios.max()])
    return linked, nanmedian(np.concatenate(radii)) / _ADULT_RADIUS


def check_epipolar_consistency(
    pair_scores: NDArray, linked: NDArray, sample: TriangulatedSample, body_size: float
) -> list[str]:
    """Report rays that intersect no better than by chance.

    A small overlap also has low `pair_scores`, but its matched rays pass close to their joints.
    """
    is_precise = nanmedian(sample.ray_distance) < CHANCE_RAY_DISTANCE * body_size
    best_score = np.nanmax(pair_scores, initial=0)
    if linked.any() and len(sample.rows) and (is_precise or best_score >= LINK_SCORE):
        return []
    return [
        "the calibration is inconsistent with the keypoints: the best camera pair has epipolar "
        f"score {best_score:.2f} (expected at least {LINK_SCORE}), and no known convention error "
        "explains it. Either the cameras share no world frame, or the keypoints come from another "
        "recording"
    ]


def find_inconsistent_cameras(
    views: Sequence[View], names: list[str], linked: NDArray, sample: TriangulatedSample
) -> list[str]:
    """Report cameras whose detections are not where the other cameras locate people.

    A camera may miss occluded people, but its unmatched detections are then only fragments. So no
    more matches are expected in a frame than it has complete detections.
    """
    trusted = sample.view_mask & find_largest_component(linked)
    min_joints = _MIN_JOINT_RATIO * np.median(np.isfinite(sample.poses[..., 0]).sum(1))
    inconsistent = []
    for index, view in enumerate(views):
        in_view = view.camera.sees(torch.from_numpy(sample.poses))[:, 0].numpy().mean(-1) > 0.5
        directions = sample.poses - view.rays.center
        directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
        radii = np.linalg.norm(np.nanstd(directions, 1), axis=-1)
        in_view &= radii > nanmedian(view.rays.radius[view.rays.present]) / _MAX_RADIUS_RATIO
        located = trusted.sum(1) - trusted[:, index] >= 2
        visible = np.bincount(sample.rows, located & in_view, len(view.points))
        match_count = (located & sample.view_mask[:, index]).sum()
        is_complete = np.count_nonzero(view.rays.confidence, axis=-1) >= min_joints
        expected = np.minimum(visible, is_complete.sum(-1))
        min_frames = max(_MIN_EVIDENCE_FRAMES, np.count_nonzero(visible) / 3)
        if np.count_nonzero(expected) >= min_frames and match_count < _MIN_RECALL * expected.sum():
            inconsistent.append(index)
    if not inconsistent:
        return []
    if 2 * len(inconsistent) >= len(views):
        return [NO_SHARED_FRAME]
    return [
        f"the keypoints of {format_cameras(names, inconsistent)} are inconsistent with the poses "
        "that the other cameras triangulate. Recalibrate, or list only the others in `views`"
    ]


def check_image_bounds(views: Sequence[View], names: list[str]) -> list[str]:
    """Report the first camera with too many keypoints beyond its image size."""
    for view, name in zip(views, names, strict=True):
        width, height = view.camera.image_size[0].tolist()
        outside = (view.confident_pixels > (width, height)).any(-1)
        if outside.sum() > _MAX_OUTSIDE_RATIO * outside.size:
            return [
                f"in camera {name!r}, {outside.mean():.0%} of keypoints lie outside an image of "
                f"{width:.0f}x{height:.0f}: check the resolution, or pass `image_size`"
            ]
    return []
