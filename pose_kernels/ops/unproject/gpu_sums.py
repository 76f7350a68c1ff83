"""How both GPU back ends keep the sums of the backward pass repeatable."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..checks import get_accumulator_dtype
from ..kernel import Kernel
from .op_inputs import BackwardInputs, Inputs, get_frames

# The magnitude of a fixed-point sum stays under this, which leaves an int64 one spare bit.
_MAX_FIXED_POINT = 2.0**62
# Bounds a sample's gradient over the result's. The softmax's is under 1 + ln V. For the sum it is
# in units of the largest weight, and for the variance, where it is 4, of the largest sample.
_MAX_SLOPE = 16.0


def add_repeatable_sums(launch: Callable[..., object], chunk_count: int, tile_count: int) -> Kernel:
    """Return the backward kernel around `launch(inputs, grad, scale, grad_heatmaps, *parts)`.

    `scale` is None outside deterministic mode. A block of the kernel takes one tile of voxels and
    one slice of them: a chunk of channels, and for "none" one view. It stores its partial sums in
    `parts`, which are contiguous zeros in the accumulator dtype, or None where not needed:

    - the weights' gradient, (P, tiles, V, C)
    - the points' gradient, (slices, P, X, Y, Z, 3)
    - the projections' gradient, (P, chunks, tiles, V, 26)
    """
    deterministic = torch.are_deterministic_algorithms_enabled()

    def run(
        call: BackwardInputs,
        grad_heatmaps: Tensor | None,
        grad_weights: Tensor | None,
        grad_points: Tensor | None,
        grad_projection: Tensor | None,
    ) -> None:
        inputs, grad = call.inputs, call.grad
        scale = None
        if deterministic and grad_heatmaps is not None:
            scale = _compute_fixed_point_scale(inputs, grad)
        weights = points = projection = None
        if grad_weights is not None:
            weights = grad_weights.new_zeros(len(grad), tile_count, *grad_weights.shape[1:])
        if grad_points is not None:
            slice_count = chunk_count * count_view_slices(inputs)
            points = grad_points.new_zeros(slice_count, *grad_points.shape)
        if grad_projection is not None:
            shape = len(grad), chunk_count, tile_count, *grad_projection.shape[1:]
            projection = grad.new_zeros(shape, dtype=get_accumulator_dtype(grad.dtype))
        launch(inputs, grad, scale, grad_heatmaps, weights, points, projection)
        if grad_weights is not None and weights is not None:
            _sum_weight_parts(inputs, weights, grad_weights)
        if points is not None:
            torch.sum(points, 0, out=grad_points)
        if projection is not None:
            torch.sum(projection, (1, 2), dtype=torch.float64, out=grad_projection)

    return run


def count_view_slices(inputs: Inputs) -> int:
    """The kernels compute "none" as V sums, each over one view."""
    return inputs.heatmaps.shape[1] if inputs.reduce == "none" else 1


def _compute_fixed_point_scale(inputs: Inputs, grad: Tensor) -> Tensor:
    """float64 (s, 1 / s) such that s times any sum fits in an int64."""

    def get_finite_magnitudes(tensor: Tensor) -> Tensor:
        return tensor.nan_to_num(0, 0, 0).abs_()

    # Every voxel could fall on one pixel.
    voxel_count = grad.shape[0] * math.prod(inputs.shape)
    bound = get_finite_magnitudes(grad).amax().double() * (_MAX_SLOPE * voxel_count)
    weights = inputs.view_weights
    if inputs.reduce in ("sum", "none") and weights is not None:
        bound = bound * get_finite_magnitudes(weights).amax().double()
    if inputs.reduce == "variance":
        # A heatmap that is not read may hold any value, which must not cost the others precision.
        peaks = get_finite_magnitudes(inputs.heatmaps).amax((3, 4))
        if weights is not None:
            peaks = peaks.where(weights != 0, 0)
        if inputs.frame_index is not None:
            frames = get_frames(inputs.frame_index, len(grad), len(peaks), peaks.device)
            peaks = peaks.amax((1, 2))[frames].where(inputs.frame_index == frames, 0)
        bound = bound * peaks.amax().double()
    step = (bound / _MAX_FIXED_POINT).clamp(min=1e-300)
    return torch.stack([1 / step, step])


def _sum_weight_parts(inputs: Inputs, parts: Tensor, grad_weights: Tensor) -> None:
    frames = grad_weights.shape[0]
    if inputs.frame_index is None or frames == 1:
        grad_weights.copy_(parts.sum((0, 1) if frames == 1 else 1))
    else:
        # Grids that read no frame left zeros, which may be added to any frame.
        grad_weights.zero_().index_add_(0, inputs.frame_index.clamp(0, frames - 1), parts.sum(1))
