"""Rigid alignment of poses."""

import torch
from torch import Tensor

from .cameras import apply_matrix

_TEMPLATE_ITERATIONS = 4


def fit_rigid_transform(poses: Tensor, template: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Fit `rotation @ (pose - origin)` to `template` by weighted least squares (Kabsch).

    Args:
        poses: (B, J, 3), finite.
        template: (J, 3), finite.
        weights: (B, J), with a positive sum.

    Returns:
        The (B, 3, 3) rotations and the (B, 1, 3) origins.
    """
    weights = (weights / weights.sum(-1, keepdim=True))[..., None]
    center, target = ((weights * points).sum(-2, keepdim=True) for points in (poses, template))
    outer = (weights * (template - target))[..., None] * (poses - center)[..., None, :]
    # The SVD would raise for the poses of a network that has diverged.
    left, _, right = torch.linalg.svd(outer.sum(-3).nan_to_num(0, 0, 0))
    handedness = (left.det() * right.det()).sign()[:, None, None]
    left = torch.cat([left[..., :2], handedness * left[..., 2:]], -1)
    rotation = apply_matrix(right.mT, left)
    return rotation, center - apply_matrix(rotation.mT, target)


def align_to_mean(poses: Tensor) -> tuple[Tensor, Tensor]:
    """Align poses to their own mean (generalized Procrustes analysis, without scaling).

    Args:
        poses: (N, J, 3), NaN where absent. Each has at least one joint.

    Returns:
        The aligned (N, J, 3) poses, and the (N, 3, 3) rotations that were applied.
    """
    is_present = poses.isfinite().all(-1)
    template = poses[is_present.sum(-1).argmax()]
    for _ in range(_TEMPLATE_ITERATIONS):
        template = template - template.nanmean(0)
        # The small term admits a pose that shares no joint with the first template.
        weights = is_present * (template.isfinite().all(-1).to(poses.dtype) + 1e-9)
        rotation, origin = fit_rigid_transform(poses.nan_to_num(), template.nan_to_num(), weights)
        aligned = apply_matrix(rotation, poses - origin)
        template = aligned.nanmean(0)
    return aligned, rotation
