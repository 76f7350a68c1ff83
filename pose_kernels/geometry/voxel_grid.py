"""Voxel grids in world coordinates."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .cameras import apply_matrix
from .tensor_record import TensorRecord, as_geometry_tensor, check_shape


class VoxelGrid(TensorRecord):
    """P grids of one shape. Voxel i is at `center + rotation @ ((i - (shape - 1) / 2) * spacing)`.

    Args:
        center: (P, 3), in the cameras' length unit. Sets the dtype (at least float32) and device.
        spacing: the distance between neighbouring voxels, one number, three, or (P, 3).
        shape: (X, Y, Z) voxels.
        rotation: (P, 3, 3), whose columns are the grid's axes in the world.
    """

    _tensors = ("center", "spacing", "rotation")
    _constants = ("shape",)

    def __init__(
        self, center: Any, spacing: Any, shape: Sequence[int], rotation: Any = None
    ) -> None:
        self.center: Tensor = as_geometry_tensor(center)
        if self.center.ndim != 2 or self.center.shape[1] != 3:
            raise ValueError(f"center must have shape (P, 3), got {tuple(self.center.shape)}")
        spacing = as_geometry_tensor(spacing, self.center)
        check_shape("spacing", spacing, (), (1,), (3,), tuple(self.center.shape))
        self.spacing: Tensor = spacing if spacing.ndim == 2 else spacing.expand(3)
        if isinstance(shape, int) or len(shape) != 3 or min(shape) < 1:
            raise ValueError(f"shape must be three positive sizes (X, Y, Z), got {shape}")
        self.shape = tuple(operator.index(size) for size in shape)
        self.rotation: Tensor | None = None
        if rotation is not None:
            self.rotation = as_geometry_tensor(rotation, self.center)
            check_shape("rotation", self.rotation, (self.center.shape[0], 3, 3))

    def to_world(self, indices: Tensor) -> Tensor:
        """Convert voxel indices to world positions.

        Args:
            indices: (P, N, 3) or (N, 3). They may be fractional.

        Returns:
            (P, N, 3), in the length unit of `center`.
        """
        centered = [indices[..., axis] - (size - 1) / 2 for axis, size in enumerate(self.shape)]
        offsets = torch.stack(centered, dim=-1) * self.spacing[..., None, :]
        if self.rotation is not None:
            offsets = apply_matrix(self.rotation, offsets)
        return self.center[:, None] + offsets

    def points(self) -> Tensor:
        """Return the world positions of all voxels, (P, X, Y, Z, 3), in the unit of `center`."""
        axes = [torch.arange(size, dtype=self.dtype, device=self.device) for size in self.shape]
        indices = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)
        return self.to_world(indices.flatten(0, 2)).unflatten(1, self.shape)

    def __repr__(self) -> str:
        return f"VoxelGrid({self.center.shape[0]} × {self.shape}, {self.dtype}, {self.device})"
