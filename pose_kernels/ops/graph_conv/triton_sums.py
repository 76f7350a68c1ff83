"""graph_conv's Triton kernels that sum gradients in a fixed order, and their launches."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..checks import get_accumulator_dtype
from ..triton_launch import ALL_REGISTERS, BLACKWELL, Launcher, ceil_div, clamp_block_size
from ..triton_math import split_index, store, to_accumulator

_MASK_ROWS, _MASK_PARTS = 32, 512
# The final sums' tiles: their rows for W, F and the bias, which has many parts, and their size.
_SUM_ROWS, _SUM_TILE = {"weight": 8, "node_weight": 2, "bias": _MASK_PARTS}, 4096


@triton.jit(do_not_specialize=["rows", "count"])
def graph_conv_mask_kernel(
    grad: tl.tensor,
    y: tl.tensor,
    masked: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    part, tile = split_index(tl.program_id(0), tl.cdiv(WIDTH, BLOCK))
    column = tile * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros(
        (ROWS, BLOCK), tl.float64 if grad.dtype.element_ty == tl.float64 else tl.float32
    )
    for first in range(part.to(tl.int64) * ROWS, rows, count * ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        offset, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        grad_tile = to_accumulator(tl.load(grad + offset, inside, 0))
        if y is not None:
            grad_tile = tl.where(to_accumulator(tl.load(y + offset, inside, 0)) <= 0, 0, grad_tile)
            store(masked + offset, grad_tile, inside)
        total += grad_tile
    if parts is not None:
        tl.store(parts + part * WIDTH + column, tl.sum(total, 0), column < WIDTH)


@triton.jit
def _sum_block(
    block: tl.tensor,
    parts: tl.tensor,
    total: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    ROWS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> tl.tensor:
    """Sum `block` of this tensor if it has one, and return its index among the later tensors."""
    BLOCK: tl.constexpr = TILE_SIZE // ROWS
    blocks = tl.cdiv(size, BLOCK)
    if parts is not None:  # noqa: SIM102 (one test is made when compiling, the other at run time)
        if (block >= 0) & (block < blocks):
            index = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
            sums = tl.zeros((ROWS, BLOCK), parts.dtype.element_ty)
            for first in range(0, count, ROWS):
                part = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
                sums += tl.load(parts + part * size + index, (part < count) & (index < size), 0)
            store(total + index, tl.sum(sums, 0), index < size)
    return block - blocks


@triton.jit(do_not_specialize=["weight_count", "node_weight_count", "bias_count"])
def graph_conv_sum_parts_kernel(
    weight_parts: tl.tensor,
    weight: tl.tensor,
    weight_count: tl.tensor,
    weight_size: tl.tensor,
    node_weight_parts: tl.tensor,
    node_weight: tl.tensor,
    node_weight_count: tl.tensor,
    node_weight_size: tl.tensor,
    bias_parts: tl.tensor,
    bias: tl.tensor,
    bias_count: tl.tensor,
    bias_size: tl.tensor,
    WEIGHT_ROWS: tl.constexpr,
    NODE_WEIGHT_ROWS: tl.constexpr,
    BIAS_ROWS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    """Finish the parameters' gradients in one launch and a fixed order."""
    block = _sum_block(
        tl.program_id(0), bias_parts, bias, bias_count, bias_size, BIAS_ROWS, TILE_SIZE
    )
    block = _sum_block(
        block, weight_parts, weight, weight_count, weight_size, WEIGHT_ROWS, TILE_SIZE
    )
    _sum_block(
        block,
        node_weight_parts,
        node_weight,
        node_weight_count,
        node_weight_size,
        NODE_WEIGHT_ROWS,
        TILE_SIZE,
    )


def mask_gradient(
    launcher: Launcher, grad: Tensor, y: Tensor | None, grad_bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The gradient before the ReLU, and partial sums of its rows for the bias."""
    if y is None and grad_bias is None:
        return grad, None
    # For a bias per node, a row is a whole sample.
    width = grad.shape[2] if grad_bias is None else grad_bias.numel()
    rows = grad.numel() // width
    count = min(ceil_div(rows, _MASK_ROWS), _MASK_PARTS)
    masked = grad if y is None else launcher.new_scratch(grad.shape, grad.dtype)
    parts = None
    if grad_bias is not None:
        parts = launcher.new_scratch((count, width), get_accumulator_dtype(grad.dtype))
    block = clamp_block_size(128, width)
    launcher.launch(
        graph_conv_mask_kernel,
        count * ceil_div(width, block),
        grad=grad,
        y=y,
        masked=masked,
        parts=parts,
        rows=rows,
        count=count,
        WIDTH=width,
        ROWS=_MASK_ROWS,
        BLOCK=block,
        maxnreg=ALL_REGISTERS if width > grad.shape[2] else None,  # or a bias per node spills
    )
    return masked, parts


def sum_parts(launcher: Launcher, **sums: tuple[Tensor | None, Tensor | None]) -> None:
    """Fill `weight`, `node_weight` and `bias`, each given as (total, parts along dimension 0)."""
    keywords: dict[str, Any] = {}
    programs = 0
    for name, rows in _SUM_ROWS.items():
        total, parts = sums.get(name, (None, None))
        count, size = (0, 0) if total is None or parts is None else (len(parts), total.numel())
        keywords |= {name: total, f"{name}_parts": parts, f"{name}_count": count}
        keywords |= {f"{name}_size": size, f"{name.upper()}_ROWS": rows}
        programs += ceil_div(size, _SUM_TILE // rows)
    keywords["maxnreg"] = ALL_REGISTERS if launcher.architecture >= BLACKWELL else None
    launcher.launch(graph_conv_sum_parts_kernel, programs, **keywords, TILE_SIZE=_SUM_TILE)
