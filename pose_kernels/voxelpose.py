"""Drop-in replacements for VoxelPose's `ProjectLayer` and `SoftArgmaxLayer`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .geometry import Cameras, VoxelGrid
from .geometry.heatmap_mapping import make_affine_mapping
from .geometry.lattice import make_lattice
from .ops import unproject
from .ops.positions import soft_argmax_at

__all__ = ["ProjectLayer", "SoftArgmaxLayer"]

# A view's "scale" is the size of the 2D network's crop, in units of this many pixels.
_PIXELS_PER_SCALE = 200


class ProjectLayer(nn.Module):
    """Unprojects heatmaps. Reads `cfg.NETWORK.IMAGE_SIZE` and `cfg.NETWORK.HEATMAP_SIZE`."""

    def __init__(self, cfg: Any) -> None:
        super().__init__()
        self.img_size, self.heatmap_size = cfg.NETWORK.IMAGE_SIZE, cfg.NETWORK.HEATMAP_SIZE

    def forward(
        self,
        heatmaps: Sequence[Tensor],
        meta: Sequence[Mapping[str, Any]],
        grid_size: Any,
        grid_center: Any,
        cube_size: Any,
    ) -> tuple[Tensor, Tensor]:
        """Average the views that see each voxel, clamp to [0, 1], and replace NaN by 0.

        Args:
            heatmaps: (B, J, H, W) for each view.
            meta: for each view "center" and "scale", (B, 2), and "camera", with a leading B on
                each of R, T, fx, fy, cx, cy, k and p. T is the camera's centre.
            grid_size: the box's side lengths, in the unit of T. End voxels lie on its faces.
            grid_center: one centre or B. Where a fourth column is negative, both results are 0.
            cube_size: (X, Y, Z) voxels.

        Returns:
            The cubes, (B, J, X, Y, Z), and their voxels' positions, (B, X·Y·Z, 3).
        """
        if not 0 < len(heatmaps) <= len(meta):
            raise ValueError(f"heatmaps must have 1 to {len(meta)} views, got {len(heatmaps)}")
        stacked, meta = torch.stack(list(heatmaps), 1), meta[: len(heatmaps)]
        batch_size, device = len(stacked), stacked.device
        dtype = torch.promote_types(stacked.dtype, torch.float32)
        center, scale = (_stack_views(meta, key, batch_size, 2) for key in ("center", "scale"))
        cameras = _make_cameras([view["camera"] for view in meta], 2 * center)
        mapping = self._compute_mapping(center, scale, stacked.shape[-2:])

        rows = _as_tensor(grid_center).to(device, dtype)
        if rows.ndim != 2 or len(rows) not in (1, batch_size) or rows.shape[1] < 3:
            expected = f"(1 or {batch_size}, 3 or more)"
            raise ValueError(f"grid_center must have shape {expected}, got {tuple(rows.shape)}")
        rows = rows.expand(batch_size, -1)
        valid = (rows[:, 3:4] >= 0).all(1)
        shape = [int(count) for count in np.broadcast_to(cube_size, 3)]
        sides, last_index = _as_tensor(grid_size).to(rows), rows.new_tensor(shape) - 1
        corner, spacing = rows[:, :3] - sides / 2, sides / last_index.clamp_min(1)

        cubes = unproject(
            stacked,
            cameras.to(device, dtype),
            VoxelGrid(corner + spacing * last_index / 2, spacing, shape),
            frame_index=torch.arange(batch_size, device=device).where(valid, -1),
            image_to_heatmap=mapping.to(device, dtype),
        )
        origin, steps = corner.where(valid[:, None], 0), valid[:, None, None] * spacing.diag()
        # -1 is outside the clamp's range, so a NaN becomes 0 and gets no gradient.
        cubes.detach().nan_to_num_(-1)
        cubes = _UnitClamp.apply(cubes) if cubes.requires_grad else cubes.clamp_(0, 1)
        return cubes, make_lattice(origin, steps, shape)

    def _compute_mapping(self, center: Tensor, scale: Tensor, size: Sequence[int]) -> Tensor:
        """Return `image_to_heatmap`. The crop is centred, and its longer side fills the input."""
        image = center.new_tensor(np.array(self.img_size))
        nominal = center.new_tensor(np.array(self.heatmap_size))
        zooms = image / (_PIXELS_PER_SCALE * scale)
        zoom = zooms[..., :1].where(scale[..., :1] >= scale[..., 1:], zooms[..., 1:])
        # If `size` differs from the nominal heatmap size, the corner pixels are aligned.
        to_heatmap = nominal / image * (center.new_tensor(size[::-1]) - 1) / (nominal - 1)
        return make_affine_mapping(to_heatmap * zoom, to_heatmap * (image / 2 - zoom * center))


class SoftArgmaxLayer(nn.Module):
    """Reduces volumes to joint positions. Reads `cfg.NETWORK.BETA`."""

    def __init__(self, cfg: Any) -> None:
        super().__init__()
        self.beta = cfg.NETWORK.BETA

    def forward(self, x: Tensor, grids: Tensor) -> Tensor:
        """Compute each joint's expected position under softmax(beta · x).

        Args:
            x: (B, J, X, Y, Z) logits.
            grids: (B, X·Y·Z, 3) voxel positions. Evenly spaced ones, such as `ProjectLayer`'s, run
                on the kernel. Others, and those that require grad, run in plain PyTorch.

        Returns:
            (B, J, 3), in the unit of `grids`.
        """
        if x.ndim < 3 or grids.shape[1:] != (x.shape[2:].numel(), 3):
            shapes = f"{tuple(x.shape)} and {tuple(grids.shape)}"
            raise ValueError(f"x and grids must be (B, J, X, Y, Z) and (B, X·Y·Z, 3), got {shapes}")
        return soft_argmax_at(x, grids, float(self.beta))


class _UnitClamp(torch.autograd.Function):
    """`clamp(0, 1)` with a single-pass backward. torch's is slower than `unproject`'s."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.save_for_backward(values)
        return values.clamp(0, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (values,) = ctx.saved_tensors
        # Widen the bounds: hardtanh zeroes the gradient at its bounds, and clamp does not.
        limits = torch.finfo(values.dtype)
        return torch.ops.aten.hardtanh_backward(grad, values, -limits.tiny, 1 + limits.eps)


def _as_tensor(values: Any) -> Tensor:
    """Convert a tensor, an array, or nested lists of numbers or tensors."""
    if isinstance(values, list | tuple) and any(isinstance(v, Tensor | list) for v in values):
        return torch.stack([_as_tensor(value) for value in values])
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, float))


def _stack_views(views: Sequence[Mapping], key: str, batch_size: int, *shape: int) -> Tensor:
    """Stack every view's entry `key` to (B, V, *shape), in float64 on its original device."""
    values = torch.stack([_as_tensor(view[key]) for view in views]).double()
    if values.shape[1:2] != (batch_size,) or values.shape[2:].numel() != np.prod(shape):
        expected, actual = (batch_size, *shape), tuple(values.shape[1:])
        raise ValueError(f"meta's {key!r} must have shape {expected}, got {actual}")
    return values.transpose(0, 1).reshape(batch_size, len(views), *shape)


def _make_cameras(views: Sequence[Mapping[str, Any]], image_size: Tensor) -> Cameras:
    batch_size = len(image_size)
    fx, fy, cx, cy = (_stack_views(views, key, batch_size) for key in ("fx", "fy", "cx", "cy"))
    zero = torch.zeros_like(fx)
    K = torch.stack([fx, zero, cx, zero, fy, cy, zero, zero, zero + 1], -1).unflatten(-1, (3, 3))
    R, T = _stack_views(views, "R", batch_size, 3, 3), _stack_views(views, "T", batch_size, 1, 3)
    k, p = _stack_views(views, "k", batch_size, 3), _stack_views(views, "p", batch_size, 2)
    return Cameras(K, R, -(R * T).sum(-1), image_size, torch.cat([k[..., :2], p, k[..., 2:]], -1))
