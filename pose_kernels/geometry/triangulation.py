"""Weighted least-squares triangulation of points from camera rays."""

import torch
from torch import Tensor

from .cameras import Cameras
from .tensor_record import check_shape

_MIN_WEIGHT_SCALE = 1e-30


def triangulate(points: Tensor, cameras: Cameras, weights: Tensor | None = None) -> Tensor:
    """Find the world points nearest, in weighted least squares, to their pixels' rays.

    Differentiable in the pixels, the weights and the cameras.

    Args:
        points: (..., V, N, 2) pixels in the distorted images.
        cameras: V cameras, or a rig per frame.
        weights: (..., V, N), each ray's factor on its squared distance. A view is absent where its
            weight is 0, or its pixel is NaN or outside the range of the lens model.

    Returns:
        (..., N, 3) in the cameras' length unit, NaN for a point with fewer than two views.
    """
    shape, view_count = tuple(points.shape), cameras.num_views
    if points.dim() < 3 or shape[-1] != 2 or shape[-3] != view_count:
        raise ValueError(f"points must have shape (..., {view_count}, N, 2), got {shape}")
    weights = torch.ones_like(points[..., 0]) if weights is None else weights
    check_shape("weights", weights, shape[:-1])

    with torch.no_grad():
        present = (weights != 0) & cameras.rays(points).isfinite().all(-1)
    directions = cameras.rays(points.where(present[..., None], cameras.K[..., None, :2, 2]))
    origins = cameras.centers[..., None, :]
    weights = weights.where(present, 0).to(directions.dtype)
    # With the largest weight at 1, the determinant neither underflows nor overflows.
    weights = weights / weights.detach().amax(-2, keepdim=True).clamp_min(_MIN_WEIGHT_SCALE)
    # An unsolvable point is given a prior, so that no NaN enters the others' gradients.
    unsolvable = present.sum(-2) < 2
    solved = intersect_rays(origins, directions, weights, origins.mean(-3), unsolvable.to(weights))
    return solved.masked_fill(unsolvable[..., None], torch.nan)


def intersect_rays(
    origins: Tensor, directions: Tensor, weights: Tensor, prior: Tensor, prior_weight: Tensor
) -> Tensor:
    """Minimise ``Σ weight · distance(x, ray)² + prior_weight · |x - prior|²`` for each point.

    ``origins`` and unit ``directions`` broadcast to (..., V, N, 3) and ``weights`` to (..., V, N);
    ``prior`` broadcasts to the result, (..., N, 3), and ``prior_weight`` to (..., N).
    """
    # Solving for the step from the prior keeps float32 exact far from the world's origin.
    # Elementwise ops only: autocast would round a matmul, and a LAPACK call syncs a GPU.
    offsets = compute_offsets_to_rays(prior.unsqueeze(-3), origins, directions)
    rhs = (weights[..., None] * offsets).sum(-3)
    outer = ((weights[..., None] * directions)[..., None] * directions[..., None, :]).sum(-4)
    identity = torch.eye(3, dtype=outer.dtype, device=outer.device)
    normal = (weights.sum(-2) + prior_weight)[..., None, None] * identity - outer
    adjugate = torch.linalg.cross(normal.roll(-1, -2), normal.roll(-2, -2))
    determinant = (adjugate[..., 0, :] * normal[..., 0, :]).sum(-1, keepdim=True)
    return prior + (adjugate * rhs[..., None, :]).sum(-1) / determinant


def compute_offsets_to_rays(points: Tensor, origins: Tensor, directions: Tensor) -> Tensor:
    """Return the perpendiculars from `points` to lines with unit `directions`, all (..., 3)."""
    to_origin = origins - points
    return to_origin - (to_origin * directions).sum(-1, keepdim=True) * directions
