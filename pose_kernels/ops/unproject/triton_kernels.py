"""unproject's main Triton kernels: the reduction over the views, and its gradients."""

import triton
import triton.language as tl

from ..triton_math import store, to_accumulator
from .geometry_gradients import PROJECTION_SIZES
from .triton_camera import PROJECTION_PARAM_COUNT, backpropagate_projection
from .triton_packing import SIZES
from .triton_sampling import (
    TilePosition,
    VoxelTile,
    add_to_taps,
    compute_voxel_tile,
    compute_weight_scale,
    differentiate_taps,
    project_tile,
    sample_taps,
)

_GRID_SIZES = [*SIZES, "size_x", "size_y"]
_TERM_COUNT = tl.constexpr(sum(PROJECTION_SIZES))
_PADDED_TERM_COUNT = tl.constexpr(triton.next_power_of_2(sum(PROJECTION_SIZES)))


@triton.jit
def _reduce_views(
    packed: tl.tensor,
    tile: VoxelTile,
    view_weights: tl.tuple,
    weight_scale: tl.tensor,
    OPTIONS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The result, and the reduction state as in csrc/unproject/reduction.h.

    For "variance", `total` is the mean. "none" is the sum over the tile's one view.
    """
    REDUCE: tl.constexpr = OPTIONS.reduce
    total = tl.zeros(
        (tile.inside.shape[0], tile.channel.shape[1]), tile.projections.dtype.element_ty
    )
    weight_sum, max_sample, variance = total, total, total
    if view_weights is None and REDUCE != "max" and REDUCE != "softmax":
        # Per channel, it would get a layout of its own, in which every lane projects again.
        weight_sum = tl.zeros(tile.inside.shape, total.dtype)
    for view in range(tile.first_view, tile.end_view):
        taps, weight = project_tile(tile, view_weights, weight_scale, view, OPTIONS)
        sample, present = sample_taps(packed, taps, weight, OPTIONS), weight != 0
        if REDUCE == "max":
            # The first of equals wins, and so does the first NaN.
            wins = present & (
                (weight_sum == 0) | ((max_sample == max_sample) & ~(sample <= max_sample))
            )
            max_sample, total = tl.where(wins, sample, max_sample), tl.where(wins, view, total)
            weight_sum = tl.where(wins, 1, weight_sum)
        elif REDUCE == "softmax":
            before = tl.where(weight_sum == 0, sample, max_sample)
            rises, decay = sample > before, tl.exp(-tl.abs(sample - before))
            kept, taken = tl.where(rises, decay, 1), tl.where(rises, 1, decay)
            total = tl.where(present, total * kept + sample * taken, total)
            weight_sum = tl.where(present, weight_sum * kept + taken, weight_sum)
            max_sample = tl.where(present, tl.where(rises, sample, before), max_sample)
        elif REDUCE == "variance":
            inverse, deviation = 1 / (weight_sum + weight), sample - total
            step = tl.where(weight_sum == 0, deviation, weight * inverse * deviation)
            variance = tl.where(
                present, weight_sum * inverse * (variance + step * deviation), variance
            )
            total = tl.where(present, total + step, total)
            weight_sum += weight
        else:
            total += weight * sample
            weight_sum += weight
    weight_sum = tl.where(weight_sum != 0, weight_sum, 1)
    if REDUCE == "max":
        result = max_sample
    elif REDUCE == "variance":
        result = variance
    elif REDUCE == "mean" or REDUCE == "softmax":
        result = total / weight_sum
    else:
        result = total
    return result, total, weight_sum, max_sample


@triton.jit(do_not_specialize=_GRID_SIZES)
def unproject_forward_kernel(
    volume: tl.tensor,
    strides: tl.tuple,
    projections: tl.tensor,
    packed: tl.tensor,
    view_weights: tl.tuple,
    points: tl.tuple,
    frame_index: tl.tensor,
    frames: tl.tensor,
    views: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    size_x: tl.tensor,
    size_y: tl.tensor,
    size_z: tl.tensor,
    OPTIONS: tl.constexpr,
) -> None:
    sizes, shape = (frames, views, channels, height, width), (size_x, size_y, size_z)
    tile, offset, exists, _ = compute_voxel_tile(
        strides, projections, points, frame_index, sizes, shape, OPTIONS
    )
    weight_scale = compute_weight_scale(tile, view_weights, OPTIONS)
    result = _reduce_views(packed, tile, view_weights, weight_scale, OPTIONS)[0]
    store(volume + offset, tl.where(tile.frame < -1, float("nan"), result), exists)


@triton.jit(do_not_specialize=_GRID_SIZES)
def unproject_backward_kernel(
    volume: tl.tensor,
    strides: tl.tuple,
    projections: tl.tensor,
    packed: tl.tensor,
    sums: tl.tensor,
    fixed: tl.tensor,
    scale: tl.tensor,
    weight_parts: tl.tensor,
    point_parts: tl.tuple,
    projection_parts: tl.tensor,
    view_weights: tl.tuple,
    points: tl.tuple,
    frame_index: tl.tensor,
    frames: tl.tensor,
    views: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    size_x: tl.tensor,
    size_y: tl.tensor,
    size_z: tl.tensor,
    OPTIONS: tl.constexpr,
) -> None:
    """`volume` is the result's gradient. `packed` is None unless the heatmaps' values matter."""
    REDUCE: tl.constexpr = OPTIONS.reduce
    NEEDS_GEOMETRY: tl.constexpr = point_parts is not None or projection_parts is not None
    sizes, shape = (frames, views, channels, height, width), (size_x, size_y, size_z)
    tile, offset, exists, position = compute_voxel_tile(
        strides, projections, points, frame_index, sizes, shape, OPTIONS
    )
    part = position.grid * position.tile_count + position.tile
    weight_scale = compute_weight_scale(tile, view_weights, OPTIONS)
    grad_tile = to_accumulator(tl.load(volume + offset, exists, 0))
    result, total, weight_sum, max_sample = _reduce_views(
        packed, tile, view_weights, weight_scale, OPTIONS
    )
    grad_point = (tl.zeros_like(tile.voxel[0]),) * 3
    for view in range(tile.first_view, tile.end_view):
        taps, weight = project_tile(tile, view_weights, weight_scale, view, OPTIONS)
        sample = sample_taps(packed, taps, weight, OPTIONS)
        if weight_parts is not None:
            # See `compute_weight_gradient` in csrc/unproject/reduction.h.
            if REDUCE == "mean":
                slope = tl.where(weight == weight_sum, 0, sample - result) / weight_sum
            elif REDUCE == "variance":
                slope = ((sample - total) * (sample - total) - result) / weight_sum
            else:
                slope = sample
            grad_weight = tl.sum(tl.where(weight != 0, grad_tile * slope, 0), 0, keep_dims=True)
            entry = weight_parts + (part * views + view) * channels + tile.channel
            tl.store(entry, grad_weight * weight_scale, tile.channel < channels)
        if REDUCE == "max":
            gradient = tl.where(total == view, grad_tile, 0)
        elif REDUCE == "softmax":
            gradient = grad_tile * tl.exp(sample - max_sample) / weight_sum * (sample - result + 1)
        elif REDUCE == "variance":
            gradient = 2 * grad_tile * (weight / weight_sum) * (sample - total)
        else:
            gradient = grad_tile * (weight / weight_sum if REDUCE == "mean" else weight)
        gradient = tl.where(weight != 0, gradient, 0)
        if NEEDS_GEOMETRY:
            grad_voxel, terms = backpropagate_projection(
                tile.projections + view * PROJECTION_PARAM_COUNT,
                tile.voxel,
                taps.position,
                differentiate_taps(packed, taps, gradient),
                taps.seen,
                OPTIONS,
            )
            grad_point = (
                grad_point[0] + grad_voxel[0],
                grad_point[1] + grad_voxel[1],
                grad_point[2] + grad_voxel[2],
            )
            if projection_parts is not None:
                _store_projection_part(projection_parts, position, view, views, terms)
        if sums is not None:
            add_to_taps(sums, fixed, scale, taps, gradient, OPTIONS)
    if point_parts is not None:
        _store_point_part(point_parts, position, grad_point, tile.inside)


@triton.jit
def _interleave(values: tl.tuple) -> tl.tensor:
    """A tensor whose trailing axes of size 2 enumerate `values`. Each thread keeps its elements."""
    if len(values) == 1:
        return values[0]
    else:  # noqa: RET505  (Triton compiles what follows a constant `if`)
        return tl.join(_interleave(values[0::2]), _interleave(values[1::2]))


@triton.jit
def _store_projection_part(
    parts: tl.tensor, position: TilePosition, view: tl.tensor, views: tl.tensor, terms: tl.tuple
) -> None:
    # One reduction of all terms synchronizes the warps once, not once per term.
    zeros = tl.zeros_like(terms[0])
    for _ in tl.static_range(_TERM_COUNT, _PADDED_TERM_COUNT):
        terms += (zeros,)
    totals = tl.sum(_interleave(terms).reshape(zeros.shape[0], _PADDED_TERM_COUNT), 0)
    part = (position.grid * position.chunk_count + position.chunk) * position.tile_count
    term = tl.arange(0, _PADDED_TERM_COUNT)
    entry = parts + ((part + position.tile) * views + view) * _TERM_COUNT + term
    tl.store(entry, totals, term < _TERM_COUNT)


@triton.jit
def _store_point_part(
    parts: tl.tuple, position: TilePosition, gradient: tl.tuple, mask: tl.tensor
) -> None:
    entry, strides = parts
    entry += position.slice.to(tl.int64) * strides[0] + position.grid * strides[1]
    for axis in tl.static_range(3):
        entry += position.voxel[axis].to(tl.int64) * strides[2 + axis]
    for axis in tl.static_range(3):
        tl.store(entry + axis, gradient[axis], mask)
