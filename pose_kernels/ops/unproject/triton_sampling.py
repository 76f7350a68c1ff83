"""What a program of unproject's main Triton kernels does with its voxels in one view."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..triton_math import split_index, to_accumulator
from .triton_camera import PROJECTION_PARAM_COUNT, get_frame, project


@dataclass(frozen=True)
class KernelOptions:
    """The constant `OPTIONS`. Each value compiles kernels of its own."""

    reduce: str
    mode: str
    padding_mode: str | None
    coefficient_count: int
    has_fisheye: bool
    lanes: int  # channels in a chunk
    side_x: int  # of a tile of voxels
    side_y: int
    side_z: int

    @property
    def is_normalized(self) -> bool:
        """Whether the result is divided by the sum of the weights."""
        return self.reduce in ("mean", "variance")

    @property
    def tap_count(self) -> int:
        """The nearest pixel is tap 0 alone, so a NaN beside it has no effect."""
        return 1 if self.mode == "nearest" else 4


class VoxelTile(NamedTuple):
    """One program's voxels, along axis 0, and its chunk of channels, along axis 1."""

    projections: tl.tensor  # of the grid's first view
    voxel: tl.tuple  # coordinates from the grid's center, or the points
    inside: tl.tensor
    map_offset: tl.tensor  # of the first view's packed map
    view_stride: tl.tensor
    row_stride: tl.tensor
    frame: tl.tensor
    first_view: tl.tensor
    end_view: tl.tensor  # 0 where the grid reads no frame
    channel: tl.tensor
    channels: tl.tensor


class TilePosition(NamedTuple):
    """The indices of one program's work, as gpu_sums.py names them."""

    grid: tl.tensor
    slice: tl.tensor
    chunk: tl.tensor
    chunk_count: tl.tensor
    tile: tl.tensor
    tile_count: tl.tensor
    voxel: tl.tuple


class Taps(NamedTuple):
    """The four pixels around each voxel's projection."""

    corner: tl.tensor  # the offset of the upper left one
    row_stride: tl.tensor
    right: tl.tensor  # the bilinear weights of the right column and of the lower row
    down: tl.tensor
    seen: tl.tensor  # whether the pixels are read
    position: tl.tuple  # x and y


@triton.jit
def compute_voxel_tile(
    strides: tl.tuple,
    projections: tl.tensor,
    points: tl.tuple,
    frame_index: tl.tensor,
    sizes: tl.tuple,
    shape: tl.tuple,
    OPTIONS: tl.constexpr,
) -> tuple:
    """This program's tile, its offsets and mask in the volume, and its position among all tiles.

    `strides` are the volume's, in the order P, C, X, Y, Z, and for "none" V.
    """
    LANES: tl.constexpr = OPTIONS.lanes
    SIDE_X: tl.constexpr = OPTIONS.side_x
    SIDE_Y: tl.constexpr = OPTIONS.side_y
    SIDE_Z: tl.constexpr = OPTIONS.side_z
    accumulator_dtype: tl.constexpr = projections.dtype.element_ty
    frames, views, channels, height, width = sizes
    along_y, along_z = tl.cdiv(shape[1], SIDE_Y), tl.cdiv(shape[2], SIDE_Z)
    tile_count, chunks = tl.cdiv(shape[0], SIDE_X) * along_y * along_z, tl.cdiv(channels, LANES)
    rest, tile_index = split_index(tl.program_id(0), tile_count)
    grid, chunk = split_index(rest, chunks)
    first_view, end_view = 0, views
    if OPTIONS.reduce == "none":
        grid, first_view = split_index(grid, views)
        end_view = first_view + 1
    grid = grid.to(tl.int64)
    rest, tile_z = split_index(tile_index, along_z)
    tile_x, tile_y = split_index(rest, along_y)
    local = tl.arange(0, SIDE_X * SIDE_Y * SIDE_Z)[:, None]
    i = tile_x * SIDE_X + local // (SIDE_Y * SIDE_Z)
    j, k = tile_y * SIDE_Y + local // SIDE_Z % SIDE_Y, tile_z * SIDE_Z + local % SIDE_Z
    inside = (i < shape[0]) & (j < shape[1]) & (k < shape[2])
    channel = chunk * LANES + tl.arange(0, LANES)[None, :]
    offset = grid * strides[0] + channel.to(tl.int64) * strides[1] + i.to(tl.int64) * strides[2]
    offset += j.to(tl.int64) * strides[3] + k.to(tl.int64) * strides[4]
    if OPTIONS.reduce == "none":
        offset += tl.cast(first_view, tl.int64) * strides[5]
    if points is None:
        voxel = (
            i.to(accumulator_dtype) - (shape[0] - 1) * 0.5,
            j.to(accumulator_dtype) - (shape[1] - 1) * 0.5,
            k.to(accumulator_dtype) - (shape[2] - 1) * 0.5,
        )
    else:
        voxel = _load_points(points, (grid, i, j, k), inside)
    frame = get_frame(frame_index, grid, frames)
    plane = ((height + 2) * (width + 2)).to(tl.int64) * LANES
    tile = VoxelTile(
        projections + grid * views * PROJECTION_PARAM_COUNT,
        voxel,
        inside,
        (frame * views * chunks + chunk) * plane,
        chunks * plane,
        (width + 2) * LANES,
        frame,
        first_view,
        tl.where(frame < 0, 0, end_view),
        channel,
        channels,
    )
    position = TilePosition(
        grid, first_view * chunks + chunk, chunk, chunks, tile_index, tile_count, (i, j, k)
    )
    return tile, offset, inside & (channel < channels), position


@triton.jit
def _load_points(points: tl.tuple, index: tl.tuple, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    x, strides = points
    for dimension in tl.static_range(4):
        x += index[dimension].to(tl.int64) * strides[dimension]
    y = x + strides[4]
    return tl.load(x, mask, 0), tl.load(y, mask, 0), tl.load(y + strides[4], mask, 0)


@triton.jit
def _load_view_weight(tile: VoxelTile, view_weights: tl.tuple, view: tl.tensor) -> tl.tensor:
    pointer, strides = view_weights
    entry = pointer + tile.frame * strides[0] + view * strides[1] + tile.channel * strides[2]
    return tl.load(entry, tile.channel < tile.channels, 0)


@triton.jit
def compute_weight_scale(tile: VoxelTile, view_weights: tl.tuple, OPTIONS: tl.constexpr) -> Any:
    """As `get_weight_scale` in csrc/unproject/inputs.h."""
    scale = 1.0
    if view_weights is not None and OPTIONS.is_normalized:
        accumulator_dtype: tl.constexpr = tile.projections.dtype.element_ty
        MIN: tl.constexpr = 2.0**-1022 if accumulator_dtype == tl.float64 else 2.0**-126
        MAX: tl.constexpr = (
            1.7976931348623157e308 if accumulator_dtype == tl.float64 else 3.4028234663852886e38
        )
        smallest, max_value = (
            tl.full((), MIN, accumulator_dtype),
            tl.full((), MAX, accumulator_dtype),
        )
        zeros = tl.zeros(tile.channel.shape, accumulator_dtype)
        min_weight, max_weight = zeros + max_value, zeros + smallest
        for view in range(tile.end_view):
            weight = _load_view_weight(tile, view_weights, view)
            counts = (weight > 0) & (weight <= max_value)
            min_weight = tl.minimum(min_weight, tl.where(counts, weight, max_value))
            max_weight = tl.maximum(max_weight, tl.where(counts, weight, smallest))
        scale = 1 / (tl.sqrt(tl.maximum(min_weight, smallest)) * tl.sqrt(max_weight))
    return scale


@triton.jit
def project_tile(
    tile: VoxelTile,
    view_weights: tl.tuple,
    weight_scale: tl.tensor,
    view: tl.tensor,
    OPTIONS: tl.constexpr,
) -> tuple[Taps, tl.tensor]:
    """Each voxel's taps in a view, and its weight: 0 where the view takes no part."""
    LANES: tl.constexpr = tile.channel.shape[1]
    projection = tile.projections + view * PROJECTION_PARAM_COUNT
    x, y, seen, takes_part = project(projection, tile.voxel, OPTIONS)
    seen, takes_part = seen & tile.inside, takes_part & tile.inside
    weight = takes_part.to(x.dtype)
    if view_weights is not None:
        weight = _load_view_weight(tile, view_weights, view)
        scaled = weight * weight_scale
        if OPTIONS.is_normalized and x.dtype == tl.float32:
            bounded = tl.maximum(tl.minimum(scaled, 2.0**100), 2.0**-100)
            scaled = tl.where((weight > 0) & (weight < float("inf")), bounded, scaled)
        weight = tl.where(takes_part, scaled, 0)
    x, y = tl.where(seen, x, 0), tl.where(seen, y, 0)
    left, top = tl.floor(x), tl.floor(y)
    pixel = (top.to(tl.int32) + 1) * tile.row_stride + (left.to(tl.int32) + 1) * LANES
    corner = tile.map_offset + view * tile.view_stride + (pixel + tl.arange(0, LANES))
    return Taps(corner, tile.row_stride, x - left, y - top, seen, (x, y)), weight


@triton.jit
def _get_tap(taps: Taps, TAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The offsets and the bilinear weight of the upper left, upper right, ... pixel."""
    tap_weight = (taps.right if TAP % 2 else 1 - taps.right) * (
        taps.down if TAP // 2 else 1 - taps.down
    )
    return taps.corner + TAP % 2 * taps.corner.shape[1] + TAP // 2 * taps.row_stride, tap_weight


@triton.jit
def sample_taps(
    packed: tl.tensor, taps: Taps, weight: tl.tensor, OPTIONS: tl.constexpr
) -> tl.tensor:
    total = tl.zeros(taps.corner.shape, weight.dtype)
    if packed is not None:
        for tap in tl.static_range(tl.constexpr(OPTIONS.tap_count)):
            offset, tap_weight = _get_tap(taps, tap)
            total += tap_weight * to_accumulator(tl.load(packed + offset))
    is_read = weight != 0
    if OPTIONS.padding_mode is not None or OPTIONS.mode == "nearest":
        is_read &= taps.seen
    return tl.where(is_read, total, 0)


@triton.jit
def differentiate_taps(
    packed: tl.tensor, taps: Taps, gradient: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """From the gradient of the bilinear samples to that of each voxel's x and y."""
    upper_left = to_accumulator(tl.load(packed + _get_tap(taps, 0)[0]))
    upper_right = to_accumulator(tl.load(packed + _get_tap(taps, 1)[0]))
    lower_left = to_accumulator(tl.load(packed + _get_tap(taps, 2)[0]))
    lower_right = to_accumulator(tl.load(packed + _get_tap(taps, 3)[0]))
    slope_x = (1 - taps.down) * (upper_right - upper_left) + taps.down * (lower_right - lower_left)
    slope_y = (1 - taps.right) * (lower_left - upper_left) + taps.right * (
        lower_right - upper_right
    )
    # A channel of weight 0 may hold NaN.
    return (
        tl.sum(tl.where(gradient != 0, gradient * slope_x, 0), 1, keep_dims=True),
        tl.sum(tl.where(gradient != 0, gradient * slope_y, 0), 1, keep_dims=True),
    )


@triton.jit
def add_to_taps(
    sums: tl.tensor,
    fixed: tl.tensor,
    scale: tl.tensor,
    taps: Taps,
    gradient: tl.tensor,
    OPTIONS: tl.constexpr,
) -> None:
    """Integer sums do not depend on their order, and neither do sums of NaN and infinity."""
    for tap in tl.static_range(tl.constexpr(OPTIONS.tap_count)):
        offset, tap_weight = _get_tap(taps, tap)
        term, as_float = tap_weight * gradient, taps.seen
        if fixed is not None:
            finite = tl.abs(term) < float("inf")
            whole = tl.floor(tl.where(finite, term, 0).to(tl.float64) * tl.load(scale) + 0.5)
            tl.atomic_add(fixed + offset, whole.to(tl.int64), as_float & finite, sem="relaxed")
            as_float &= ~finite
        tl.atomic_add(sums + offset, term, tl.broadcast_to(as_float, term.shape), sem="relaxed")
