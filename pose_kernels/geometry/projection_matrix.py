"""Decomposition of 3 × 4 projection matrices into K [R | t]."""

from typing import Literal

import torch
from torch import Tensor

from .value_checks import raise_if_any

type NegativeDeterminant = Literal["mirror", "negate"]

# For rows of unit length. Rounding a singular matrix to float32 leaves about 1e-7.
_MIN_DETERMINANT = 1e-6


def decompose_projection(
    projection: Tensor, negative_determinant: NegativeDeterminant | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return K, R and t in float64. R is a rotation, so a mirrored camera has fx < 0."""
    if negative_determinant not in (None, "mirror", "negate"):
        raise ValueError(
            f'negative_determinant must be "mirror" or "negate", got {negative_determinant!r}'
        )
    projection = projection.double()
    row_norms = projection[..., :3].square().sum(-1, keepdim=True).sqrt()
    u_row, v_row, forward = (projection[..., :3] / row_norms).unbind(-2)
    right = torch.linalg.cross(v_row, forward)
    determinant = (u_row * right).sum(-1)
    # A zero or non-finite row makes the determinant NaN, which fails the comparison.
    is_finite = (projection[..., 3].abs() < torch.inf).all(-1)
    raise_if_any(
        ~(is_finite & (determinant.abs() > _MIN_DETERMINANT)),
        "projection must be finite, and its left 3 x 3 block invertible: "
        "affine (orthographic) cameras are not supported",
    )
    scale = row_norms[..., 2:, :]
    if negative_determinant is None:
        raise_if_any(
            determinant < 0,
            "projection has a negative determinant: pass negative_determinant='mirror' for a "
            "flipped image or a left-handed world, or 'negate' for a matrix scaled by a negative "
            "number",
        )
    elif negative_determinant == "negate":
        sign = determinant.sign()[..., None]
        scale, forward = scale * sign[..., None], forward * sign
    projection = projection / scale

    # An RQ decomposition, by Gram-Schmidt from the last row up.
    right = right / right.square().sum(-1, keepdim=True).sqrt()
    R = torch.stack([right, torch.linalg.cross(forward, right), forward], dim=-2)
    K = (projection[..., :3] @ R.mT).triu()
    # Back substitution, since ONNX has no triangular solver.
    u, v, z = projection[..., 3].unbind(-1)
    y = (v - K[..., 1, 2] * z) / K[..., 1, 1]
    x = (u - K[..., 0, 1] * y - K[..., 0, 2] * z) / K[..., 0, 0]
    return K, R, torch.stack([x, y, z], dim=-1)
