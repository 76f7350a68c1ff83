"""The Triton kernels before and after unproject's main ones: into the packed layout, and back.

Heatmaps, and the sums for their gradient, are packed as [frame][view][chunk][row][column][LANES
channels], so that a tap is one vector access. A border of zeros makes bounds checks unnecessary.
"""

import triton
import triton.language as tl

from ..triton_math import split_index, store
from .triton_camera import write_projection_params

# Not compiled in, so that new sizes reuse the kernel.
SIZES = ["frames", "views", "channels", "height", "width"]


@triton.jit
def _compute_pixel_offsets(
    block: tl.tensor, strides: tl.tuple, sizes: tl.tuple, LANES: tl.constexpr, PIXELS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A block of a packed map: its offsets and mask there, and those in the heatmaps."""
    views, channels, height, width = sizes
    padded = (height + 2) * (width + 2)
    packed_map, block = split_index(block, tl.cdiv(padded, PIXELS))
    rest, chunk = split_index(packed_map, tl.cdiv(channels, LANES))
    frame, view = split_index(rest.to(tl.int64), views)
    pixel, lane = block * PIXELS + tl.arange(0, PIXELS)[:, None], tl.arange(0, LANES)
    row, column = split_index(pixel, width + 2)
    channel = (chunk * LANES + lane).to(tl.int64)
    offset = frame * strides[0] + view * strides[1] + channel * strides[2]
    offset += (row - 1).to(tl.int64) * strides[3] + (column - 1).to(tl.int64) * strides[4]
    inside = (row > 0) & (row <= height) & (column > 0) & (column <= width) & (channel < channels)
    return (packed_map.to(tl.int64) * padded + pixel) * LANES + lane, pixel < padded, offset, inside


@triton.jit(do_not_specialize=["projection_count", *SIZES])
def unproject_prepare_kernel(
    heatmaps: tl.tensor,
    strides: tl.tuple,
    packed: tl.tensor,
    sums: tl.tensor,
    fixed: tl.tensor,
    projections: tl.tensor,
    projection_count: tl.tensor,
    frame_index: tl.tensor,
    geometry: tl.tuple,
    fisheye: tl.tuple,
    frames: tl.tensor,
    views: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    LENS: tl.constexpr,
    LANES: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """The first programs compute projections, which is slow, while the others pack and clear."""
    program = tl.program_id(0)
    if program < projection_count:
        write_projection_params(
            projections,
            program,
            geometry,
            fisheye,
            frame_index,
            (frames, views, height, width),
            LENS,
        )
    else:
        sizes = views, channels, height, width
        packed_offset, exists, offset, inside = _compute_pixel_offsets(
            program - projection_count, strides, sizes, LANES, PIXELS
        )
        if packed is not None:
            tl.store(packed + packed_offset, tl.load(heatmaps + offset, inside, 0), exists)
        if sums is not None:
            tl.store(sums + packed_offset, 0, exists)
        if fixed is not None:
            tl.store(fixed + packed_offset, 0, exists)


@triton.jit(do_not_specialize=SIZES[1:])
def unproject_unpack_kernel(
    grad_heatmaps: tl.tensor,
    strides: tl.tuple,
    sums: tl.tensor,
    fixed: tl.tensor,
    scale: tl.tensor,
    views: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    LANES: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    sizes = views, channels, height, width
    packed_offset, exists, offset, inside = _compute_pixel_offsets(
        tl.program_id(0), strides, sizes, LANES, PIXELS
    )
    total = tl.load(sums + packed_offset, exists)
    if fixed is not None:
        total += (tl.load(fixed + packed_offset, exists) * tl.load(scale + 1)).to(total.dtype)
    store(grad_heatmaps + offset, total, inside)
