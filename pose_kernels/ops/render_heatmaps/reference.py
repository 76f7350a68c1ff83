"""render_heatmaps in plain PyTorch."""

import torch
from torch import Tensor

from ..checks import get_accumulator_dtype

# Tails from this many sigmas on (below 1e-13) are 0: their products would be slow denormals.
TAIL_SIGMAS = 8.0


def render_heatmaps(keypoints: Tensor, size: tuple[int, int], sigma: float | Tensor) -> Tensor:
    """The maximum over people of confidence times a Gaussian.

    A tensor `sigma` is (B, V, N) or (B, V, N, C).
    """
    points = keypoints.to(get_accumulator_dtype(keypoints.dtype))
    sigmas = sigma if isinstance(sigma, Tensor) else points.new_full((1,), sigma)
    if sigmas.ndim == 3:
        sigmas = sigmas[..., None]
    is_valid = points.isfinite().all(-1) & (points[..., 2] > 0) & (sigmas > 0)
    # Invalid values are replaced before any arithmetic, so that their gradient is 0, not NaN.
    x, y, confidence = points.where(is_valid[..., None], 0).unbind(-1)
    sigmas = sigmas.where(is_valid, 1)
    rows = _evaluate_profile(y, sigmas, size[0]) * confidence[..., None]
    columns = _evaluate_profile(x, sigmas, size[1])

    # A Gaussian is the outer product of its two profiles, so no exponential is taken per pixel,
    # and going person by person holds a few sets of heatmaps, not N.
    batch, views, people, joints, _ = points.shape
    heatmaps = points.new_zeros(batch, views, joints, *size)
    if people == 0:
        heatmaps = heatmaps + rows.sum()  # adds 0, and keeps the result differentiable
    for person in range(people):
        gaussian = rows[:, :, person, :, :, None] * columns[:, :, person, :, None, :]
        heatmaps = gaussian.where(gaussian > heatmaps, heatmaps)  # the first of equals
    return heatmaps.to(keypoints.dtype)


def _evaluate_profile(centers: Tensor, sigmas: Tensor, length: int) -> Tensor:
    """Gaussians of peak 1 along one axis, (..., length)."""
    pixels = torch.arange(length, dtype=centers.dtype, device=centers.device)
    offsets, sigmas = pixels - centers[..., None], sigmas[..., None]
    is_inside = offsets.abs() < TAIL_SIGMAS * sigmas
    # Offsets outside may overflow when squared, which would make the gradient NaN.
    return (-0.5 * (offsets.where(is_inside, 0) / sigmas).square()).exp().where(is_inside, 0)
