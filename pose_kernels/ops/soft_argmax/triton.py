"""soft_argmax in Triton: tiles and launches. The kernels are in triton_kernels.py."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernel import Kernel, require_contiguous
from ..triton_launch import BLACKWELL, Launcher, ceil_div, clamp_block_size, record_launches
from . import triton_kernels as kernels
from .op import BackwardInputs, Inputs, get_dense_format


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


TILES = {"forward": Tile(16, 128, 1), "backward": Tile(16, 128, 1)}
_MERGE_BLOCK = 4096
_GRID_FIELDS = ("center", "rotation")


def plan_forward(inputs: Inputs) -> Kernel:
    names = [*_GRID_FIELDS, *inputs.list_logits_to_copy()]
    return require_contiguous(record_launches(_launch_forward), inputs, names)


def plan_backward(call: BackwardInputs) -> Kernel:
    names = ["grad", *_GRID_FIELDS, *call.inputs.list_logits_to_copy()]
    return require_contiguous(record_launches(_launch_backward), call, names)


def _get_volume_shape(logits: Tensor) -> tuple[int, ...]:
    """(P, C, X, Y, Z). A heatmap is a volume of H × 1 × W."""
    return (*logits.shape[:3], 1, logits.shape[3]) if logits.ndim == 4 else tuple(logits.shape)


def _get_shared_keywords(inputs: Inputs) -> dict[str, Any]:
    """Those that every kernel takes."""
    size_x, size_y, size_z = _get_volume_shape(inputs.logits)[2:]
    return {
        "beta": float(inputs.beta),
        "beta_pointer": inputs.beta_tensor,
        "size_x": size_x,
        "size_y": size_y,
        "size_z": size_z,
        "STATS": inputs.stats,
    }


def _get_result_keywords(inputs: Inputs) -> dict[str, Any]:
    """For the kernels that convert between voxel indices and the result.

    An expanded spacing has strides of 0, and a contiguous copy would cost a launch.
    """
    spacing = inputs.spacing
    return {
        "spacing": spacing,
        "spacing_grid_stride": None if spacing is None or spacing.ndim == 1 else spacing.stride(0),
        "SPACING_STRIDE": 1 if spacing is None else spacing.stride(-1),
        "rotation": inputs.rotation,
        "channels": inputs.logits.shape[1],
        "AXES": inputs.logits.ndim - 2,
    }


def _launch_forward(launcher: Launcher, inputs: Inputs, result: Tensor, summary: Tensor) -> None:
    count, channels, _, size_y, size_z = _get_volume_shape(inputs.logits)
    volumes, plane = count * channels, size_y * size_z
    # Per column: max_logit, sum_exp, mean x, and with stats the variance of x and max_count.
    states = launcher.new_scratch((volumes, 5 if inputs.stats else 3, plane), result.dtype)
    kernel = kernels.soft_argmax_reduce_columns_kernel
    _launch_over_columns(launcher, kernel, TILES["forward"], inputs, states=states)
    max_block = _MERGE_BLOCK * 4 // result.itemsize // (2 if inputs.stats else 1)
    block = clamp_block_size(max_block, plane, 32)
    launcher.launch(
        kernels.soft_argmax_merge_columns_kernel,
        volumes,
        states=states,
        result=result,
        summary=summary,
        center=inputs.center,
        **_get_result_keywords(inputs),
        **_get_shared_keywords(inputs),
        BLOCK=block,
        num_warps=8 if block >= 1024 else 1,
    )


def _launch_backward(launcher: Launcher, call: BackwardInputs, grad_logits: Tensor) -> None:
    inputs = call.inputs
    _launch_over_columns(
        launcher,
        kernels.soft_argmax_backward_kernel,
        TILES["backward"],
        inputs,
        grad_logits=grad_logits,
        summary=call.summary,
        grad=call.grad,
        **_get_result_keywords(inputs),
    )


def _launch_over_columns(
    launcher: Launcher, kernel: Any, tile: Tile, inputs: Inputs, **keywords: Any
) -> None:
    logits = inputs.logits
    count, channels, _, size_y, size_z = _get_volume_shape(logits)
    interleaved = 1 if get_dense_format(logits) == torch.contiguous_format else channels
    columns = size_y * size_z * interleaved
    if logits.itemsize == 8 and launcher.architecture >= BLACKWELL:
        tile = tile._replace(rows=tile.rows // 2)  # more rows spill there
    span = clamp_block_size(tile.columns // (2 if logits.itemsize == 8 else 1), columns, 32)
    launcher.launch(
        kernel,
        count * channels // interleaved * ceil_div(columns, span),
        logits=logits,
        interleaved=interleaved,
        **keywords,
        **_get_shared_keywords(inputs),
        ROWS=tile.rows,
        SPAN=span,
        num_warps=tile.warps,
    )
