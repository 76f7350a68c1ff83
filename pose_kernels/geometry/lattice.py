"""Evenly spaced voxel positions, in the flat form that other projects' layers pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

_RELATIVE_TOLERANCE = 1e-6


def make_lattice(origin: Tensor, steps: Tensor, shape: Sequence[int]) -> Tensor:
    """Return (B, X·Y·Z, 3) positions from a (B, 3) `origin` and (B, 3, 3) `steps`, by row."""
    x, y, z = (
        torch.arange(count, dtype=steps.dtype, device=steps.device)[:, None] * step[:, None]
        for count, step in zip(shape, steps.unbind(1), strict=True)
    )
    # The full-size addition has an inner dimension of 3·Z: with 3 it is several times slower.
    xz = (origin[:, None, None] + x[:, :, None] + z[:, None]).flatten(2)
    points = xz[:, :, None] + y.repeat(1, 1, shape[2])[:, None]
    return points.unflatten(-1, (shape[2], 3)).flatten(1, 3)


def fit_lattice(positions: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor] | None:
    """Return (origin, steps) if they reproduce `positions` within rounding error, else None."""
    points = positions.unflatten(1, shape)
    origin = points[:, 0, 0, 0]
    ends = torch.stack([points[:, -1, 0, 0], points[:, 0, -1, 0], points[:, 0, 0, -1]], 1)
    steps = (ends - origin[:, None]) / positions.new_tensor(shape).sub(1).clamp_min(1)[:, None]
    error = make_lattice(origin, steps, shape).sub_(positions).abs_().amax((1, 2))
    tolerance = _RELATIVE_TOLERANCE * (ends.abs().amax((1, 2)) + origin.abs().amax(1))
    return (origin, steps) if (error <= tolerance).all() else None
