"""Keypoints as world-space rays, and their robust triangulation."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .cameras import Cameras
from .triangulation import compute_offsets_to_rays, intersect_rays

_INLIER_DISTANCE = 0.05  # metres at which a ray's weight halves; inliers are within about 0.02
_PRIOR_WEIGHT = 1e-3  # of the body center, relative to a joint's best ray, so that one ray suffices
_DAMPING = 1e-5  # of the last estimate, relative to a joint's second best ray
_REFINEMENT_ITERATIONS = 3
_MAX_RAY_DISTANCE = 0.15  # metres from its joint beyond which a ray contradicts it
_MAX_DEPTH_STD = 0.25  # metres along nearly parallel rays, beyond which a joint is undetermined
_MIN_RAY_STD = 1e-4
MIN_SHARED_JOINTS = 4  # a person needs this many joints that are each observed in two views
MIN_CONFIDENCE = 0.1  # a keypoint below this normalized confidence is a guess, not an observation


class Rays(NamedTuple):
    """B sets of V detections of J joints, in metres. A confidence of 0 marks a missing ray."""

    origins: Tensor  # (B, V, 1, 3)
    directions: Tensor  # (B, V, J, 3), of unit length
    confidence: Tensor  # (B, V, J), 0 to 1

    @classmethod
    def from_keypoints(cls, keypoints: Tensor, cameras: Cameras) -> Self:
        """Back-project keypoints.

        Args:
            keypoints: (B, V, J, 3) as x, y in pixels and confidence. NaN marks a missing joint too.
            cameras: V or B × V cameras, in metres.
        """
        present = keypoints.isfinite().all(-1, keepdim=True) & (keypoints[..., 2:] > 0)
        pixels = keypoints[..., :2].where(present, cameras.K[..., None, :2, 2])
        directions = cameras.rays(pixels)
        # A pixel in the corner of a strongly distorted image may have no ray.
        present = present & directions.isfinite().all(-1, keepdim=True)
        origins = cameras.centers[..., None, :].expand(*keypoints.shape[:2], 1, 3)
        confidence = keypoints[..., 2].where(present[..., 0], 0).clamp_max(1)
        return cls(origins, directions.nan_to_num(), confidence)

    def take(self, *index: Tensor) -> "Rays":
        """Index the leading dimensions of all fields."""
        return Rays(*(field[index] for field in self))

    def to(self, device: torch.device | str) -> "Rays":
        return Rays(*(field.to(device) for field in self))

    def reorder_joints(self, order: Tensor | list[int]) -> "Rays":
        return Rays(self.origins, self.directions[:, :, order], self.confidence[:, :, order])

    def concat_views(self, others: "Rays") -> "Rays":
        """Append the views of `others`."""
        return Rays(*(torch.cat(fields, 1) for fields in zip(self, others, strict=True)))

    def compute_offsets(self, poses: Tensor) -> Tensor:
        """Return the (B, V, J, 3) shortest vectors from the joints of (B, J, 3) `poses` to rays."""
        return compute_offsets_to_rays(poses.unsqueeze(-3), self.origins, self.directions)

    def triangulate(self, iterations: int = 4) -> Tensor:
        """Triangulate by iteratively reweighted least squares, with a prior at the body center.

        Returns:
            (B, J, 3) finite poses in metres, for matching and as an initial estimate. A joint
            without rays is at the body center: results come from `triangulate_observed`.
        """
        base_weights = self.confidence.square()
        prior_weight = torch.full_like(base_weights[..., 0, :], _PRIOR_WEIGHT)

        def solve_weighted(weights: Tensor, center: Tensor) -> Tensor:
            relative = weights / weights.amax(-2, keepdim=True).clamp_min(1e-12)
            return intersect_rays(self.origins, self.directions, relative, center, prior_weight)

        poses = solve_weighted(base_weights, self.origins.mean(-3))
        for _ in range(iterations - 1):
            weights = self._compute_robust_weights(poses)
            # Only joints with a second ray constrain the body center.
            support = (weights.sum(-2) - weights.amax(-2) + 1e-9)[..., None]
            center = (support * poses).sum(-2, keepdim=True) / support.sum(-2, keepdim=True)
            poses = solve_weighted(weights, center)
        return poses

    def triangulate_observed(self) -> Tensor:
        """Triangulate the joints that the rays determine, without a prior's bias.

        Returns:
            (B, J, 3) poses in metres. A joint is NaN unless two rays of at least `MIN_CONFIDENCE`
            pass within `_MAX_RAY_DISTANCE` of it, at an angle that determines its depth.
        """
        # In float32, a strong ray's rounding would outweigh a weak ray at a small angle.
        origins, directions, confidence = (field.double() for field in self.drop_unconfident())
        rays = Rays(origins, torch.nn.functional.normalize(directions, dim=-1), confidence)
        poses = rays.triangulate(iterations=2)
        for _ in range(_REFINEMENT_ITERATIONS):
            weights = rays._compute_robust_weights(poses)
            weights = weights / weights.topk(2, dim=-2).values[..., 1:, :].clamp_min(1e-6)
            damping = torch.full_like(poses[..., 0], _DAMPING)
            poses = intersect_rays(rays.origins, rays.directions, weights, poses, damping)
        is_determined = rays._is_determined(poses)
        return poses.where(is_determined[..., None], torch.nan).to(self.directions.dtype)

    def drop_unconfident(self) -> "Rays":
        """Mark the rays below `MIN_CONFIDENCE` as missing."""
        return self._replace(confidence=self.confidence * (self.confidence >= MIN_CONFIDENCE))

    def _compute_robust_weights(self, poses: Tensor) -> Tensor:
        squared_distance = self.compute_offsets(poses).square().sum(-1)
        return self.confidence.square() / (1 + squared_distance / _INLIER_DISTANCE**2)

    def _is_determined(self, poses: Tensor) -> Tensor:
        """Return the (B, J) mask of the joints whose inlier rays constrain every direction."""
        distance = self.compute_offsets(poses).norm(dim=-1)
        in_front = ((poses.unsqueeze(-3) - self.origins) * self.directions).sum(-1) > 0
        is_inlier = (self.confidence > 0) & (distance < _MAX_RAY_DISTANCE) & in_front
        is_inlier &= is_inlier.sum(-2, keepdim=True) >= 2
        # Two rays pass their joint at a median distance of about half their noise's deviation.
        ray_std = 2 * distance.where(is_inlier, torch.nan).flatten(-2).nanmedian(-1).values
        inliers = (self.directions * is_inlier[..., None]).movedim(-3, -1)
        min_precision = is_inlier.sum(-2) - torch.linalg.eigvalsh(inliers @ inliers.mT)[..., -1]
        return min_precision > (ray_std.clamp_min(_MIN_RAY_STD)[..., None] / _MAX_DEPTH_STD) ** 2


def get_min_shared_joints(joint_count: int) -> int:
    """Return `MIN_SHARED_JOINTS`, or half of a smaller skeleton's `joint_count`."""
    return min(MIN_SHARED_JOINTS, (joint_count + 1) // 2)


def is_locatable[Array: (Tensor, np.ndarray)](confidence: Array) -> Array:
    """Return whether (..., V, J) `confidence` has enough joints in two views each."""
    min_joints = get_min_shared_joints(confidence.shape[-1])
    return ((confidence > 0).sum(-2) >= 2).sum(-1) >= min_joints
