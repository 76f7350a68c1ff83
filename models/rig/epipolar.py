"""Epipolar consistency of two cameras' detections, in any unit and for any skeleton.

Two rays toward one joint are coplanar with the cameras' baseline. The epipolar residual is the
angle between their two planes, divided by the angle that the detected body's radius subtends.
Residuals are therefore in body radii; a standing adult's is 0.5 m.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.rays import Rays, get_min_shared_joints

MIN_NOISE = 0.008  # smaller residuals do not matter, even if the detector has no noise
MAX_RESIDUAL = 0.4  # any larger one is an outlier
MAX_MATCH_RESIDUAL = 0.07  # the average of a consistent match; real detectors have about 0.025
_MIN_RADIUS_PIXELS = 20  # one or two joints have almost no apparent size
_MAX_SCORED_DETECTIONS = 16  # of one view in a pair score, so that its cost is linear in a crowd
_BIAS_COST = 0.1
_ALL_ROWS = slice(None)
_INLIER_SCALE = 0.06  # the residual at which a joint counts as half an inlier
_MAX_BIAS = 0.2  # the residual that an imprecise calibration may add to all joints
_POSE_BIAS_SCALES = (1.0, 0.15)  # of the robust estimate of one detection pair's bias
_DIVERGENT_RESIDUAL = np.float32(10)
_OPPOSITE_COSINE = -0.95


class CameraRays(NamedTuple):
    """One camera's rays for N detections of J joints in each of F frames."""

    center: NDArray  # (3,)
    directions: NDArray  # (F, N, J, 3), of unit length
    confidence: NDArray  # (F, N, J), all 0 for a detection with too few joints
    radius: NDArray  # (F, N, 1): the joints' root-mean-square angle from their centroid

    @classmethod
    def from_keypoints(cls, camera: Cameras, points: NDArray) -> Self:
        """Back-project the (F, N, J, 3) keypoints of a one-camera rig."""
        rays = Rays.from_keypoints(torch.from_numpy(points).reshape(1, 1, -1, 3), camera)
        directions = rays.directions.float().numpy().reshape(points.shape)
        confidence = rays.confidence.float().numpy().reshape(points.shape[:-1])
        min_joints = get_min_shared_joints(confidence.shape[-1])
        confidence = confidence * ((confidence > 0).sum(-1, keepdims=True) >= min_joints)
        weights = confidence / confidence.sum(-1, keepdims=True).clip(1e-9)
        offsets = directions - weights[..., None, :] @ directions
        radius = np.sqrt(np.einsum("...j,...jc,...jc->...", weights, offsets, offsets))
        radius = radius[..., None].clip(_MIN_RADIUS_PIXELS / abs(camera.K[0, 1, 1].item()))
        return cls(camera.centers[0].numpy(), directions, confidence, radius)

    def select_rows(self, rows: NDArray | slice, max_detections: int | None = None) -> "CameraRays":
        center, *fields = self
        return CameraRays(center, *(field[rows, :max_detections] for field in fields))

    @property
    def present(self) -> NDArray:
        """The (F, N) mask of the detections that are not padding."""
        return _sum_joints(self.confidence) > 0


def compute_epipolar_score(a: CameraRays, b: CameraRays) -> NDArray:
    """Average each detection's best inlier ratio, over the view with fewer detections.

    With equal counts both views are averaged, so that the score is symmetric.

    Returns:
        (F,) scores: about 0.75 for a consistent pair, 0.2 by chance, and NaN if a view is empty.
    """
    a, b = _limit_detections(a, b)
    ratios = _compute_pairwise_inlier_ratios(a, b)
    count_a, count_b = a.present.sum(-1), b.present.sum(-1)
    weight_a = (np.sign(count_b - count_a) + 1) / 2
    total = weight_a * ratios.max(-1).sum(-1) + (1 - weight_a) * ratios.max(-2).sum(-1)
    min_count = np.minimum(count_a, count_b)
    return total / np.where(min_count > 0, min_count, np.nan)


class ShapeComparison(NamedTuple):
    """Each of one view's M detections against each of another's N, in F frames."""

    costs: NDArray  # (F, M, N) in body radii; infinite with too few shared joints
    residuals: NDArray  # (F, M, N, J), without the offset that all joints share
    weights: NDArray  # (F, M, N, J)


def compare_shapes(
    a: CameraRays,
    b: CameraRays,
    rows_a: NDArray | slice = _ALL_ROWS,
    rows_b: NDArray | slice = _ALL_ROWS,
) -> ShapeComparison:
    """Compare the detections in `rows_a` and `rows_b` by shape, which miscalibration preserves.

    Each pair's common residual `bias` is removed. A large `bias` still raises the cost: it
    indicates a different person in a similar pose.
    """
    coords_a, coords_b = _to_baseline_coordinates(a, b)
    coords_a, coords_b = coords_a[:, rows_a, :, None], coords_b[:, rows_b, None]
    residuals, weights = _compute_epipolar_residuals(coords_a, coords_b)
    bias = np.zeros_like(residuals[..., :1])
    for scale in _POSE_BIAS_SCALES:
        robust = weights / (1 + np.square((residuals - bias) / scale))
        total = np.einsum("...j,...j->...", robust, residuals)
        bias = (total / _sum_joints(robust).clip(1e-9))[..., None]
    residuals -= bias
    costs = np.hypot(average_residuals(residuals, weights), _BIAS_COST * bias[..., 0])
    return ShapeComparison(np.where(np.isnan(costs), np.inf, costs), residuals, weights)


def average_residuals(residuals: NDArray, weights: NDArray) -> NDArray:
    """Average (..., J) residuals over the joints, or return NaN with too few of them.

    The power mean of order 1/2 resists outliers without a scale parameter, so ratios of its
    values mean the same for any detector. For Gaussian noise it is 0.68 standard deviations.
    """
    roots = np.sqrt(np.minimum(abs(residuals), MAX_RESIDUAL))
    mean = np.einsum("...j,...j->...", weights, roots) / _sum_joints(weights).clip(1e-9)
    return np.where(_has_enough_joints(weights), np.square(mean), np.nan)


def to_log_scale(residuals: NDArray) -> NDArray:
    """Return values whose differences are ratios to the noise, however precise the detector."""
    return np.log(np.hypot(residuals, MIN_NOISE))


def find_best_matches(a: CameraRays, b: CameraRays) -> tuple[NDArray, NDArray]:
    """Find each frame's most consistent pair of detections.

    Returns:
        Their (F,) inlier ratios, and the (F,) body radii in the cameras' unit, which may be NaN or
        infinite without a match. Between opposite cameras, where triangulation is ill-conditioned,
        the depth comes from the two apparent sizes.
    """
    a, b = _limit_detections(a, b)
    ratios = _compute_pairwise_inlier_ratios(a, b)
    rows = np.arange(len(ratios))
    i, j = np.divmod(ratios.reshape(len(rows), -1).argmax(1), ratios.shape[2])
    weights = (a.confidence[rows, i] * b.confidence[rows, j])[..., None]
    u, v = (weights * a.directions[rows, i]).sum(1), (weights * b.directions[rows, j]).sum(1)
    baseline, radius_a, radius_b = b.center - a.center, a.radius[rows, i, 0], b.radius[rows, j, 0]
    with np.errstate(invalid="ignore", divide="ignore"):
        u, v = (ray / np.linalg.norm(ray, axis=-1, keepdims=True) for ray in (u, v))
        sine = np.linalg.norm(np.cross(u, v), axis=-1)
        depth_a, depth_b = (np.linalg.norm(np.cross(baseline, x), axis=-1) / sine for x in (v, u))
        from_sizes = np.linalg.norm(baseline) / (1 / radius_a + 1 / radius_b)
        radius = np.maximum(depth_a * radius_a, depth_b * radius_b)
    return ratios[rows, i, j], np.where((u * v).sum(-1) < _OPPOSITE_COSINE, from_sizes, radius)


def _limit_detections(*views: CameraRays) -> tuple[CameraRays, CameraRays]:
    """Return the view with fewer detections, cut to `_MAX_SCORED_DETECTIONS`, and the other."""
    smaller, larger = sorted(views, key=lambda view: view.confidence.shape[1])
    return smaller.select_rows(_ALL_ROWS, _MAX_SCORED_DETECTIONS), larger


def _to_baseline_coordinates(a: CameraRays, b: CameraRays) -> tuple[NDArray, NDArray]:
    """Return each camera's rays as a (4, F, N, J) array, so that one index selects all channels.

    The channels are the cosine to the baseline from `a` to `b`, the angle about it, the square of
    the angle that one body radius subtends there, and the confidence.
    """
    baseline = b.center - a.center
    axes = np.linalg.svd(baseline[None]).Vh.astype(np.float32)
    axes[0] *= np.sign(axes[0] @ baseline)

    def convert_rays(rays: CameraRays) -> NDArray:
        cosine, x, y = (axes @ rays.directions.reshape(-1, 3).T).reshape(3, *rays.confidence.shape)
        variance = rays.radius**2 / (x * x + y * y + 1e-12)
        return np.stack([cosine, np.arctan2(y, x), variance, rays.confidence])

    return convert_rays(a), convert_rays(b)


def _compute_epipolar_residuals(a: NDArray, b: NDArray) -> tuple[NDArray, NDArray]:
    """Return the signed residuals of rays in baseline coordinates, and their weights."""
    (cos_a, angle_a, variance_a, weight_a), (cos_b, angle_b, variance_b, weight_b) = a, b
    angle = angle_a - angle_b
    angle -= 2 * np.pi * np.rint(angle / (2 * np.pi))
    residuals = angle / np.sqrt(variance_a + variance_b)
    return np.where(cos_a > cos_b, residuals, _DIVERGENT_RESIDUAL), weight_a * weight_b


def _compute_inlier_ratio(residuals: NDArray, weights: NDArray) -> NDArray:
    """Return the soft fraction of inlier joints, or 0 with too few shared joints."""
    inliers = _sum_joints(weights / (1 + np.square(residuals / _INLIER_SCALE)))
    return _has_enough_joints(weights) * inliers / _sum_joints(weights).clip(1e-9)


def _has_enough_joints(weights: NDArray) -> NDArray:
    return _sum_joints(np.sign(weights)) >= get_min_shared_joints(weights.shape[-1])


def _compute_pairwise_inlier_ratios(a: CameraRays, b: CameraRays) -> NDArray:
    """Return (F, N, N) inlier ratios between each detection of `a` and each of `b`.

    A usable calibration may still bias all joints in all frames, so that is only mildly penalized.
    """
    coords_a, coords_b = _to_baseline_coordinates(a, b)
    residuals, weights = _compute_epipolar_residuals(coords_a[:, :, :, None], coords_b[:, :, None])
    near = (weights > 0) & (abs(residuals) < 2 * _MAX_BIAS)
    near_residuals, near_weights, bias = residuals[near], weights[near], np.float32(0)
    for scale in (_MAX_BIAS, _MAX_BIAS / 2, _INLIER_SCALE, _INLIER_SCALE):
        robust = near_weights / (1 + np.square((near_residuals - bias) / scale)) ** 2
        bias = (robust @ near_residuals / (robust.sum() + 1e-9)).clip(-_MAX_BIAS, _MAX_BIAS)
    return _compute_inlier_ratio(residuals - bias, weights) / (1 + np.square(bias / _MAX_BIAS / 2))


def _sum_joints(values: NDArray) -> NDArray:
    """Sum the last axis. On so short an axis, `einsum` is several times as fast as `sum`."""
    return np.einsum("...j->...", values)
