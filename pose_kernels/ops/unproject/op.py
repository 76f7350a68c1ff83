"""unproject: the public function and its torch ops."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...geometry import Cameras, VoxelGrid
from ...geometry.tensor_record import as_geometry_tensor, check_shape
from ..backends import get_backend
from ..checks import (
    FLOAT_DTYPES,
    check_input,
    check_tensor,
    check_type,
    get_accumulator_dtype,
)
from ..dispatch import ForwardOperator, Operator, Outputs
from ..kernel import Kernel, fill_zeros
from . import reference
from .geometry_gradients import GEOMETRY_FIELDS, PROJECTION_SIZES, backpropagate_projection
from .op_inputs import (
    BackwardInputs,
    Inputs,
    NeededGradients,
    check_frames,
    check_inputs,
    get_frames,
)

_DIRECT_FIELDS = ("heatmaps", "view_weights", "points")  # the kernels write their gradients


def unproject(
    heatmaps: Tensor,
    cameras: Cameras,
    grid: VoxelGrid | Tensor,
    *,
    frame_index: Tensor | Sequence[int] | None = None,
    image_to_heatmap: Tensor | None = None,
    view_weights: Tensor | None = None,
    reduce: str = "mean",
    mode: str = "bilinear",
    padding_mode: str | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Fill voxel grids, or any points, from the heatmaps of the cameras that see them.

    Differentiable in the heatmaps, the weights and all geometry. Visibility has no gradient.

    Args:
        heatmaps: (B, V, C, H, W).
        cameras: V cameras, or B × V.
        grid: P grids, or (P, ..., 3) points in the world.
        frame_index: (P,) the frame that each grid reads; -1 is padding, and gives zeros. Any other
            index out of range raises on the CPU and gives NaN on a GPU. Without it B is 1 or P.
        image_to_heatmap: (2, 3), (V, 2, 3) or (B, V, 2, 3), from image to heatmap pixels. The
            default is `stride_mapping`.
        view_weights: (B, V) or (B, V, C), not negative. A weight of 0 removes the view.
        reduce: over the views that see a voxel, "mean" (Σ w·f / Σ w), "sum" (Σ w·f), "max",
            "softmax" (Σ f·softmax(f)) or "variance" (Σ w·(f − mean)² / Σ w). A voxel that no view
            sees is 0. "none" keeps each view's w·f.
        mode: "bilinear" or "nearest", as in `grid_sample`.
        padding_mode: None leaves out a view that does not see the voxel, and reads zeros outside
            the heatmap. With `grid_sample`'s "zeros" or "border" every view takes part, and its
            sample is 0 behind the camera or where the lens folds back.
        memory_format: of the result. `torch.channels_last_3d` stores a voxel's channels together.

    Returns:
        (P, C, X, Y, Z), or (P, C, ...) for points, in the heatmaps' dtype.
        With "none", (P, V, C, ...).
    """
    check_type("heatmaps", heatmaps, Tensor)
    check_type("cameras", cameras, Cameras)
    if memory_format not in (torch.contiguous_format, torch.channels_last_3d):
        raise ValueError(
            f"memory_format must be contiguous_format or channels_last_3d, got {memory_format}"
        )
    if frame_index is not None:
        frame_index = _to_index_tensor(frame_index, heatmaps.device)
    if image_to_heatmap is not None:
        like = None if isinstance(image_to_heatmap, Tensor) else cameras.K
        image_to_heatmap = as_geometry_tensor(image_to_heatmap, like)
    if view_weights is not None:
        view_weights = _expand_to_channels(view_weights, heatmaps)
    if isinstance(grid, VoxelGrid):
        points, shape = None, grid.shape
        center, spacing, rotation = grid.center, grid.spacing, grid.rotation
    else:
        points, center = _center_points(grid, heatmaps, cameras, frame_index)
        spacing, rotation, shape = center.new_ones(3), None, tuple(points.shape[1:4])
    inputs = Inputs(
        heatmaps,
        view_weights,
        frame_index,
        cameras.K,
        cameras.R,
        cameras.t,
        cameras.image_size,
        cameras.distortion,
        cameras.fisheye,
        image_to_heatmap,
        center,
        spacing,
        rotation,
        points,
        shape,
        reduce,
        mode,
        padding_mode,
        memory_format == torch.channels_last_3d,
    )
    volume = _forward.call(get_backend(), inputs)
    if volume is None:
        check_frames(inputs)
        volume = reference.unproject(
            heatmaps,
            cameras,
            grid,
            frame_index=frame_index,
            image_to_heatmap=image_to_heatmap,
            view_weights=view_weights,
            reduce=reduce,
            mode=mode,
            padding_mode=padding_mode,
        )
        if not inputs.channels_last:
            return volume.contiguous()
        channel_dim = 2 if reduce == "none" else 1
        return volume.movedim(channel_dim, -1).contiguous().movedim(-1, channel_dim)
    return volume if points is None else volume.reshape(*volume.shape[:-3], *grid.shape[1:-1])


def _center_points(
    points: object, heatmaps: Tensor, cameras: Cameras, frame_index: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return (P, X, Y, Z, 3) offsets in the accumulator dtype, and their (P, 3) origin."""
    if not isinstance(points, Tensor):
        raise TypeError(f"grid must be a VoxelGrid or a Tensor, got {type(points).__name__}")
    if points.ndim < 2 or points.shape[-1] != 3:
        raise ValueError(f"points must have shape (P, ..., 3), got {tuple(points.shape)}")
    check_tensor("points", points, heatmaps.device, FLOAT_DTYPES, tuple(points.shape))
    # Keeping the last two axes lets the kernels tile a volume of points as they tile a grid.
    count, sizes = points.shape[0], (1, 1, 1, *points.shape[1:-1])
    points = points.reshape(count, math.prod(sizes[:-2]), *sizes[-2:], 3)
    dtype, center = get_accumulator_dtype(heatmaps.dtype), points.new_zeros(count, 3)
    if points.dtype == torch.float64 != dtype and cameras.device == points.device:
        # Relative to a camera, float32 is precise enough however far the world's origin is.
        origins = cameras.centers.detach().flatten(0, -2).nan_to_num(0, 0, 0)
        if len(origins):
            frames = get_frames(
                frame_index, count, len(origins) // cameras.num_views, points.device
            )
            center = center + origins[frames * cameras.num_views]
        return (points - center[:, None, None, None]).to(dtype), center
    return points.to(dtype), center.to(dtype)


def _to_index_tensor(frame_index: Tensor | Sequence[int], device: torch.device) -> Tensor:
    if not isinstance(frame_index, Tensor):
        dtype = None if len(frame_index) else torch.int64
        frame_index = torch.tensor(frame_index, dtype=dtype, device=device)
    if frame_index.is_floating_point() or frame_index.dtype == torch.bool:
        raise TypeError(f"frame_index must have an integer dtype, got {frame_index.dtype}")
    return frame_index.long()


def _expand_to_channels(view_weights: Tensor, heatmaps: Tensor) -> Tensor:
    check_input("heatmaps", heatmaps, "B", "V", "C", "H", "W")
    check_shape("view_weights", view_weights, heatmaps.shape[:2], heatmaps.shape[:3])
    view_weights = view_weights.to(get_accumulator_dtype(heatmaps.dtype))
    if view_weights.ndim == 3:
        return view_weights
    return view_weights[..., None].expand(heatmaps.shape[:3])


def _is_empty(inputs: Inputs) -> bool:
    return inputs.heatmaps.numel() == 0 or inputs.center.numel() == 0 or 0 in inputs.shape


class _Forward(ForwardOperator[Inputs]):
    def check(self, inputs: Inputs) -> None:
        check_inputs(inputs)

    def allocate(self, inputs: Inputs) -> Outputs:
        shape = inputs.get_output_shape()
        if not inputs.channels_last:
            return [inputs.heatmaps.new_empty(shape)]
        *outer, channel, x, y, z = range(len(shape))
        dtype, device = inputs.heatmaps.dtype, inputs.heatmaps.device
        return [torch.empty_permuted(shape, (*outer, x, y, z, channel), dtype=dtype, device=device)]

    def select_kernel(self, module: ModuleType, inputs: Inputs) -> Kernel:
        kernel: Kernel = fill_zeros if _is_empty(inputs) else module.plan_forward(inputs)
        if inputs.frame_index is None or not inputs.frame_index.is_cpu:
            return kernel

        def check_and_run(inputs: Inputs, volume: Tensor) -> None:
            check_frames(inputs)
            kernel(inputs, volume)

        return check_and_run

    def differentiate(
        self, backend: str, inputs: Inputs, saved: Any, grad: Tensor, needed: Sequence[bool]
    ) -> Outputs:
        needs_heatmaps, needs_weights, needs_points, *needs_geometry = needed
        needs = NeededGradients(needs_heatmaps, needs_weights, needs_points, any(needs_geometry))
        *direct, grad_projection = _backward.call(backend, BackwardInputs(grad, [*needs], inputs))
        if not needs.projection:
            return [*direct, *[None] * len(needs_geometry)]
        return [*direct, *backpropagate_projection(inputs, grad_projection, needs_geometry)]


class _Backward(Operator[BackwardInputs]):
    def check(self, call: BackwardInputs) -> None:
        check_inputs(call.inputs)
        heatmaps, shape = call.inputs.heatmaps, call.inputs.get_output_shape()
        check_tensor("grad", call.grad, heatmaps.device, (heatmaps.dtype,), shape)

    def allocate(self, call: BackwardInputs) -> Outputs:
        inputs, needs = call.inputs, NeededGradients(*call.needs_grad)
        direct = [
            torch.empty_like(getattr(inputs, name)) if getattr(needs, name) else None
            for name in _DIRECT_FIELDS
        ]
        shape = inputs.center.shape[0], inputs.heatmaps.shape[1], sum(PROJECTION_SIZES)
        projection = inputs.heatmaps.new_empty(shape, dtype=torch.float64)
        return [*direct, projection if needs.projection else None]

    def select_kernel(self, module: ModuleType, call: BackwardInputs) -> Kernel:
        """Gradients that are identically zero are filled here, and not asked of the back end."""
        inputs, needs = call.inputs, NeededGradients(*call.needs_grad)
        is_smooth = inputs.mode == "bilinear"
        computed = NeededGradients(
            needs.heatmaps,
            needs.view_weights and inputs.reduce not in ("max", "softmax"),
            needs.points and is_smooth,
            needs.projection and is_smooth,
        )
        if _is_empty(inputs) or not any(computed):
            return fill_zeros
        kernel: Kernel = module.plan_backward(call._replace(needs_grad=[*computed]))
        if computed == needs:
            return kernel

        def run_remaining(call: BackwardInputs, *outputs: Tensor | None) -> None:
            pairs = list(zip(outputs, computed, strict=True))
            fill_zeros(call, *[output for output, is_computed in pairs if not is_computed])
            kernel(call, *[output if is_computed else None for output, is_computed in pairs])

        return run_remaining


_forward = _Forward("unproject", Inputs, differentiable=(*_DIRECT_FIELDS, *GEOMETRY_FIELDS))
_backward = _Backward(
    "unproject", "unproject_backward", BackwardInputs, len(NeededGradients._fields)
)
