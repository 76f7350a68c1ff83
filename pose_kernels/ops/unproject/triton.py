"""unproject in Triton: tiles and launches. The kernels are in triton_{kernels,packing}.py."""

import functools
import math
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import get_accumulator_dtype
from ..kernel import Kernel, require_contiguous
from ..triton_launch import (
    ALL_REGISTERS,
    BLACKWELL,
    Launcher,
    ceil_div,
    clamp_block_size,
    record_launches,
)
from . import triton_kernels as kernels
from . import triton_packing as packing
from .geometry_gradients import GEOMETRY_FIELDS
from .gpu_sums import add_repeatable_sums, count_view_slices
from .op_inputs import BackwardInputs, Inputs, NeededGradients
from .triton_camera import PROJECTION_PARAM_COUNT
from .triton_sampling import KernelOptions


class Tile(NamedTuple):
    """A program takes a tile of depth × 8 × 8 voxels, which covers few pixels."""

    depth: int
    channels: int
    warps: int


TILES = {"forward": Tile(4, 4, 4), "backward": Tile(2, 8, 4)}
_PACK_BLOCK = 2048
_NONLINEAR_REDUCTIONS = ("max", "softmax", "variance")
# Of GEOMETRY_FIELDS, with a leading (B, V) or (P,). `spacing` may have one more.
_GEOMETRY_RANKS = (4, 4, 3, 3, 3, 4, 2, 1, 3)


class _Pass:
    """The sizes that the kernels of one pass share, and their launches."""

    def __init__(self, launcher: Launcher, inputs: Inputs, tile: Tile) -> None:
        self.launcher, self.inputs, self.tile = launcher, inputs, tile
        frames, views, channels, height, width = inputs.heatmaps.shape
        self.sizes = {"views": views, "channels": channels, "height": height, "width": width}
        self.options = _make_options(inputs, tile)
        self.lanes = self.options.lanes
        self.chunks, self.tile_count = _count_parts(inputs, self.options)
        maps, padded_pixels = frames * views * self.chunks, (height + 2) * (width + 2)
        if padded_pixels * self.lanes >= 2**31:
            raise ValueError(f"heatmaps of shape {tuple(inputs.heatmaps.shape)} are too large")
        self.packed_size = maps * padded_pixels * self.lanes
        self.pixels_per_program = _PACK_BLOCK // self.lanes
        self.pixel_programs = maps * ceil_div(padded_pixels, self.pixels_per_program)
        self.shared_keywords = {"frame_index": inputs.frame_index, "frames": frames, **self.sizes}

    def new_packed(self, dtype: torch.dtype) -> Tensor:
        return self.launcher.new_scratch((self.packed_size,), dtype)

    def prepare(self, packed: Tensor | None, sums: Tensor | None, fixed: Tensor | None) -> Tensor:
        """Pack the heatmaps, clear the sums, and return the parameters of each projection."""
        inputs, heatmaps = self.inputs, self.inputs.heatmaps
        count = inputs.center.shape[0] * heatmaps.shape[1]
        projections = self.launcher.new_scratch(
            (count, PROJECTION_PARAM_COUNT.value), get_accumulator_dtype(heatmaps.dtype)
        )
        self.launcher.launch(
            packing.unproject_prepare_kernel,
            count + self.pixel_programs,
            heatmaps=heatmaps,
            strides=heatmaps.stride(),
            packed=packed,
            sums=sums,
            fixed=fixed,
            projections=projections,
            projection_count=count,
            geometry=tuple(
                map(_pair_with_strides, attrgetter(*GEOMETRY_FIELDS)(inputs), _GEOMETRY_RANKS)
            ),
            fisheye=_pair_with_strides(inputs.fisheye, 2),
            **self.shared_keywords,
            LENS=self.options.coefficient_count,
            LANES=self.lanes,
            PIXELS=self.pixels_per_program,
            maxnreg=ALL_REGISTERS if heatmaps.dtype == torch.float64 else None,
        )
        return projections

    def launch_over_voxels(self, kernel: Any, volume: Tensor, **buffers: Any) -> None:
        inputs = self.inputs
        size_x, size_y, size_z = inputs.shape
        may_spill = (
            inputs.reduce in _NONLINEAR_REDUCTIONS
            or any(buffers.get(name) is not None for name in ("point_parts", "projection_parts"))
            or (volume.itemsize == 8 and self.launcher.architecture >= BLACKWELL)
        )
        strides = volume.stride()
        if inputs.reduce == "none":
            strides = (strides[0], *strides[2:], strides[1])
        self.launcher.launch(
            kernel,
            volume.shape[0] * count_view_slices(inputs) * self.chunks * self.tile_count,
            volume=volume,
            strides=strides,
            **buffers,
            view_weights=_pair_with_strides(inputs.view_weights, 3),
            points=_pair_with_strides(inputs.points, 5),
            size_x=size_x,
            size_y=size_y,
            size_z=size_z,
            **self.shared_keywords,
            OPTIONS=self.options,
            num_warps=self.tile.warps * (2 if volume.itemsize == 8 else 1),
            maxnreg=ALL_REGISTERS if may_spill else None,
        )


def _make_options(inputs: Inputs, tile: Tile) -> KernelOptions:
    sides = full_sides = [tile.depth, 8, 8]
    if inputs.points is not None:
        # Points are often a list or a plane. The tile then grows along their longest axis instead.
        sides = list(map(clamp_block_size, full_sides, inputs.shape))
        sides[inputs.shape.index(max(inputs.shape))] *= math.prod(full_sides) // math.prod(sides)
    return KernelOptions(
        inputs.reduce,
        inputs.mode,
        inputs.padding_mode,
        0 if inputs.distortion is None else inputs.distortion.shape[-1],
        inputs.fisheye is not None,
        clamp_block_size(tile.channels, inputs.heatmaps.shape[2]),
        *sides,
    )


def _count_parts(inputs: Inputs, options: KernelOptions) -> tuple[int, int]:
    """The chunks of channels, and the tiles per grid."""
    sides = options.side_x, options.side_y, options.side_z
    tile_count = math.prod(map(ceil_div, inputs.shape, sides))
    return ceil_div(inputs.heatmaps.shape[2], options.lanes), tile_count


def _pair_with_strides(tensor: Tensor | None, rank: int) -> tuple[Tensor, tuple[int, ...]] | None:
    """A tensor with the strides that broadcast it to at least `rank` dimensions."""
    if tensor is None:
        return None
    strides = tensor.stride()
    if tensor.shape[0] == 1:
        strides = (0, *strides[1:])
    return tensor, (0,) * (rank - tensor.ndim) + strides


def plan_forward(inputs: Inputs) -> Kernel:
    return require_contiguous(record_launches(_launch_forward), inputs, ["frame_index"])


def plan_backward(call: BackwardInputs) -> Kernel:
    tile = _select_backward_tile(call)
    launch = record_launches(functools.partial(_launch_backward, tile))
    kernel = add_repeatable_sums(
        launch, *_count_parts(call.inputs, _make_options(call.inputs, tile))
    )
    return require_contiguous(kernel, call, ["frame_index"])


def _select_backward_tile(call: BackwardInputs) -> Tile:
    inputs, needs, tile = call.inputs, NeededGradients(*call.needs_grad), TILES["backward"]
    is_double = call.grad.dtype == torch.float64
    needs_many_registers = needs.projection and (
        is_double or inputs.view_weights is not None or torch.are_deterministic_algorithms_enabled()
    )
    if inputs.points is None and not needs_many_registers:
        return tile
    # Half the voxels per thread. With more threads than voxels, Triton also loads points in the
    # layout of the taps, instead of passing every tap's addresses through shared memory.
    if is_double:  # whose launch already doubles the warps
        return tile._replace(depth=ceil_div(tile.depth, 2))
    return tile._replace(warps=2 * tile.warps)


def _launch_forward(launcher: Launcher, inputs: Inputs, volume: Tensor) -> None:
    forward = _Pass(launcher, inputs, TILES["forward"])
    packed = forward.new_packed(volume.dtype)
    projections = forward.prepare(packed, None, None)
    kernel = kernels.unproject_forward_kernel
    forward.launch_over_voxels(kernel, volume, projections=projections, packed=packed)


def _launch_backward(
    tile: Tile,
    launcher: Launcher,
    inputs: Inputs,
    grad: Tensor,
    scale: Tensor | None,
    grad_heatmaps: Tensor | None,
    weight_parts: Tensor | None,
    point_parts: Tensor | None,
    projection_parts: Tensor | None,
) -> None:
    backward = _Pass(launcher, inputs, tile)
    needs_geometry = point_parts is not None or projection_parts is not None
    reads_heatmaps = (
        inputs.reduce in _NONLINEAR_REDUCTIONS or weight_parts is not None or needs_geometry
    )
    packed = backward.new_packed(grad.dtype) if reads_heatmaps else None
    sums = None if grad_heatmaps is None else backward.new_packed(get_accumulator_dtype(grad.dtype))
    fixed = None if scale is None else backward.new_packed(torch.int64)
    accumulators = {"sums": sums, "fixed": fixed, "scale": scale}
    backward.launch_over_voxels(
        kernels.unproject_backward_kernel,
        grad,
        projections=backward.prepare(packed, sums, fixed),
        packed=packed,
        weight_parts=weight_parts,
        point_parts=_pair_with_strides(point_parts, 6),
        projection_parts=projection_parts,
        **accumulators,
    )
    if grad_heatmaps is not None:
        launcher.launch(
            packing.unproject_unpack_kernel,
            backward.pixel_programs,
            grad_heatmaps=grad_heatmaps,
            strides=grad_heatmaps.stride(),
            **accumulators,
            **backward.sizes,
            LANES=backward.lanes,
            PIXELS=backward.pixels_per_program,
        )
