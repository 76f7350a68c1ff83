"""Optimized plain-PyTorch implementations of soft_argmax_2d and render_heatmaps.

As in baselines.py, each factory takes the op's constants and returns a function of the
differentiable inputs.
"""

from typing import Any

import torch
from torch import Tensor

from bench.ops.baselines import Function, Size

# Exponents are clamped here, since products of smaller exponentials would be slow denormals.
_MIN_EXPONENT = -32


def make_soft_argmax_2d_matmul(x: Tensor, y: Tensor) -> Function:
    """Multiply the softmax by a table of pixel positions. `x` and `y` are the axes' coordinates."""
    table = torch.cartesian_prod(y, x).flip(1)
    return lambda logits: logits.flatten(-2).softmax(-1, dtype=table.dtype) @ table


def make_soft_argmax_2d_marginals(x: Tensor, y: Tensor) -> Function:
    """Reduce to each axis's marginal, and normalize the two moments instead of every pixel."""

    def soft_argmax_2d(logits: Tensor) -> Tensor:
        weights = (logits - logits.detach().amax((-2, -1), keepdim=True).to(x.dtype)).exp_()
        columns, rows = weights.sum(-2), weights.sum(-1)
        moments = torch.stack([(columns * x).sum(-1), (rows * y).sum(-1)], dim=-1)
        return moments / rows.sum(-1, keepdim=True)

    return soft_argmax_2d


def make_soft_argmax_2d_fusable(x: Tensor, y: Tensor) -> Function:
    """Three sums over one index space, which a compiler merges into one pass after the maximum."""
    table = torch.cartesian_prod(y, x).flip(1).T.contiguous()

    def soft_argmax_2d(logits: Tensor) -> Tensor:
        flat = logits.flatten(-2).to(table.dtype)
        weights = (flat - flat.detach().amax(-1, keepdim=True)).exp()
        moments = torch.stack([(weights * axis).sum(-1) for axis in table], dim=-1)
        return moments / weights.sum(-1, keepdim=True)

    return soft_argmax_2d


def _factor_gaussians(keypoints: Tensor, size: Size, sigma: float | Tensor) -> tuple[Tensor, ...]:
    """Factor each Gaussian into (..., H, 1) and (..., 1, W). A tensor `sigma` is per joint."""
    dtype = torch.promote_types(keypoints.dtype, torch.float32)
    x, y, confidence = keypoints.to(dtype)[..., None].unbind(-2)
    scale = -0.5 / (sigma.to(dtype)[:, None] if isinstance(sigma, Tensor) else sigma) ** 2

    def evaluate_profile(center: Tensor, length: int) -> Tensor:
        offsets = torch.arange(length, device=center.device) - center
        return (offsets.square() * scale).clamp_min(_MIN_EXPONENT).exp()

    rows, columns = evaluate_profile(y, size[0]), evaluate_profile(x, size[1])
    return (confidence * rows)[..., None], columns[..., None, :]


class _MaxOfOuterProducts(torch.autograd.Function):
    """Autograd would keep every person's heatmaps. This computes them again in backward."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, columns: Tensor) -> Tensor:
        heatmaps = rows[:, :, 0] * columns[:, :, 0]
        for person in range(1, rows.shape[2]):
            heatmaps.clamp_min_(rows[:, :, person] * columns[:, :, person])
        ctx.save_for_backward(rows, columns, heatmaps)
        return heatmaps

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        (rows, columns, heatmaps), (grad,) = ctx.saved_tensors, grads
        grad_rows, grad_columns = [], []
        for row, column in zip(rows.unbind(2), columns.unbind(2), strict=True):
            masked = grad if rows.shape[2] == 1 else (row * column).eq_(heatmaps).mul_(grad)
            if torch.compiler.is_compiling():  # which fuses sums, but not matrix products
                grad_rows.append((masked * column).sum(-1, keepdim=True))
                grad_columns.append((masked * row).sum(-2, keepdim=True))
            else:
                grad_rows.append(masked @ column.mT)
                grad_columns.append(row.mT @ masked)
        return torch.stack(grad_rows, 2), torch.stack(grad_columns, 2)


def make_render_heatmaps_loop(size: Size) -> Function:
    """Outer products, one person at a time, with a backward pass that stores none of them."""

    def render_heatmaps(keypoints: Tensor, sigma: float | Tensor) -> Tensor:
        factors = _factor_gaussians(keypoints, size, sigma)
        return _MaxOfOuterProducts.apply(*factors).to(keypoints.dtype)

    return render_heatmaps


def make_render_heatmaps_broadcast(size: Size) -> Function:
    """All outer products at once, which a compiler fuses with their maximum."""

    def render_heatmaps(keypoints: Tensor, sigma: float | Tensor) -> Tensor:
        return torch.mul(*_factor_gaussians(keypoints, size, sigma)).amax(2).to(keypoints.dtype)

    return render_heatmaps
