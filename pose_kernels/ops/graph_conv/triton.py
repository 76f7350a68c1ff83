"""graph_conv in Triton: tiles and launches. The main kernels are in triton_kernels.py."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import get_accumulator_dtype
from ..kernel import Kernel, require_contiguous
from ..torch_internals import get_matmul_precision
from ..triton_launch import (
    ALL_REGISTERS,
    BLACKWELL,
    HOPPER,
    Launcher,
    ceil_div,
    clamp_block_size,
    record_launches,
)
from . import triton_kernels as kernels
from . import triton_mixing as mixing
from .op import BackwardInputs, Gradients, Inputs, get_products_shape
from .triton_mixing_kernels import graph_conv_products_kernel
from .triton_products import PLANE_UNIT, graph_conv_split_kernel
from .triton_sums import mask_gradient, sum_parts


class Tile(NamedTuple):
    batch: int
    width_in: int  # of the product at hand: for the input's gradient, that is Dout
    width_out: int
    warps: int
    stages: int


# By product and by arithmetic. The half-precision tiles are from `make gpu-tune`; the others are
# estimates. All fit the 99 kB of shared memory that consumer cards have.
TILES = {
    ("forward", "half"): Tile(64, 64, 128, 4, 5),
    ("input", "half"): Tile(64, 64, 128, 4, 5),
    ("weights", "half"): Tile(64, 64, 64, 4, 4),
    ("forward", "tf32"): Tile(64, 32, 128, 4, 5),
    ("input", "tf32"): Tile(64, 32, 128, 4, 5),
    ("weights", "tf32"): Tile(32, 64, 64, 4, 3),
    ("forward", "float32"): Tile(64, 32, 64, 4, 5),
    ("input", "float32"): Tile(64, 32, 64, 4, 5),
    ("weights", "float32"): Tile(32, 64, 64, 4, 3),
    ("forward", "float64"): Tile(32, 32, 32, 4, 2),
    ("input", "float64"): Tile(32, 16, 32, 4, 2),
    ("weights", "float64"): Tile(16, 32, 32, 4, 2),
}
_PARTS = {"half": 1, "tf32": 2, "float32": 3, "float64": 1}
# Up to this batch, narrow tiles make more programs, and splitting is not worth a launch.
SMALL_BATCH = 16
# The weights' gradient is split over nodes until it has about this many programs.
WEIGHT_PROGRAMS = 256
_MIN_TWO_PASS_BATCH = 128
_SPLIT_BLOCK = 2048
_TENSOR_FIELDS = (*Gradients._fields, "values", "edges", "offsets")


class Operand(NamedTuple):
    """A tensor, or its bfloat16 parts and the distance between them."""

    tensor: Tensor
    plane: int | None = None


def plan_forward(inputs: Inputs) -> Kernel:
    return require_contiguous(record_launches(_launch_forward), inputs, _TENSOR_FIELDS)


def plan_backward(call: BackwardInputs) -> Kernel:
    kernel = record_launches(_launch_backward)
    return require_contiguous(kernel, call, ("grad", "y", "products", *_TENSOR_FIELDS))


def _launch_forward(
    launcher: Launcher, inputs: Inputs, y: Tensor, products: Tensor | None = None
) -> None:
    inputs = mixing.apply_edge_weight(launcher, inputs)
    if inputs.sender_weight is not None:
        mixing.mix_products(launcher, inputs, _compute_products(launcher, inputs, products), y)
    else:
        x, weight = _make_forward_operands(launcher, inputs, split_x=_is_per_edge(inputs))
        _propagate(launcher, "forward", inputs, y, x, weight)


def _launch_backward(launcher: Launcher, call: BackwardInputs, *outputs: Tensor | None) -> None:
    inputs, gradients = mixing.apply_edge_weight(launcher, call.inputs), Gradients(*outputs)
    grad, bias_parts = mask_gradient(launcher, call.grad, call.y, gradients.bias)
    if gradients.x is not None:
        (split_weight,) = _split_tensors(
            launcher, [inputs.weight if _is_presplit(inputs) else None]
        )
        weight = split_weight or Operand(inputs.weight)
        _propagate(launcher, "input", inputs, gradients.x, Operand(grad), weight)

    # Without S, dF comes with dW.
    of_factors = gradients._replace(node_weight=None)
    if inputs.sender_weight is not None:
        gradients, of_factors = of_factors, gradients
    factors = of_factors.node_weight, of_factors.edge_weight, of_factors.sender_weight
    if any(gradient is not None for gradient in factors):
        products = _compute_products(launcher, inputs) if call.products is None else call.products
        mixing.differentiate_factors(
            launcher, inputs, call.inputs.values, products, grad, of_factors
        )

    weight_parts = node_weight_parts = None
    if gradients.weight is not None or gradients.node_weight is not None:
        weight_parts, node_weight_parts = _compute_weight_parts(launcher, inputs, grad, gradients)
    sum_parts(
        launcher,
        weight=(gradients.weight, weight_parts),
        node_weight=(gradients.node_weight, node_weight_parts),
        bias=(gradients.bias, bias_parts),
    )


def _make_forward_operands(
    launcher: Launcher, inputs: Inputs, split_x: bool
) -> tuple[Operand, Operand]:
    """Return x and W."""
    weight = x = None
    if _is_presplit(inputs):
        weight, x = _split_tensors(launcher, [inputs.weight, inputs.x if split_x else None])
    return x or Operand(inputs.x), weight or Operand(inputs.weight)


def _compute_products(launcher: Launcher, inputs: Inputs, products: Tensor | None = None) -> Tensor:
    """Return x W_c, in `products` or else in scratch."""
    categories, batch, nodes, width = shape = get_products_shape(inputs)
    if products is None:
        products = launcher.new_scratch(shape, get_accumulator_dtype(inputs.x.dtype))
    x, weight = _make_forward_operands(launcher, inputs, split_x=True)
    keywords = _get_product_keywords(launcher, "forward", inputs, inputs.x.shape[2], width)
    if keywords["PARTS"] > 1 and launcher.architecture not in (0, HOPPER):
        # There the parts pass through registers, and a wider tile spills.
        keywords["BLOCK_OUT"] = min(keywords["BLOCK_OUT"], 32)
    tiles = ceil_div(batch, keywords["BLOCK_BATCH"]) * ceil_div(width, keywords["BLOCK_OUT"])
    launcher.launch(
        graph_conv_products_kernel,
        tiles * nodes * categories,
        products=products,
        x=x.tensor,
        x_plane=x.plane,
        weight=weight.tensor,
        weight_plane=weight.plane,
        offsets=inputs.offsets,
        **keywords,
    )
    return products


def _get_arithmetic(dtype: torch.dtype) -> str:
    if dtype == torch.float32:
        return "tf32" if get_matmul_precision() == "tf32" else "float32"
    return "float64" if dtype == torch.float64 else "half"


def _is_per_edge(inputs: Inputs) -> bool:
    """A product per edge streams straight into the tensor cores. Where nodes have many neighbours
    of a category, summing those first saves more."""
    return 2 * inputs.values.shape[1] <= 3 * inputs.x.shape[1] * inputs.weight.shape[0]


def _is_presplit(inputs: Inputs) -> bool:
    """Whether a launch splits the products' operands into bfloat16 parts beforehand."""
    return inputs.x.dtype == torch.float32 and inputs.x.shape[0] > SMALL_BATCH


def _split_tensors(
    launcher: Launcher, tensors: Sequence[Tensor | None], reuse: Sequence[Operand | None] = ()
) -> list[Operand | None]:
    """Split up to two float32 tensors in one launch, into the memory of `reuse` if it fits."""
    count = _PARTS[_get_arithmetic(torch.float32)]
    operands: list[Operand | None] = []
    keywords: dict[str, Any] = {}
    programs = 0
    for slot, tensor, old in zip_longest(("first", "second"), tensors, reuse):
        operand = None
        fields: tuple[Any, ...] = None, None, 0, 0
        if tensor is not None and (size := tensor.numel()):
            plane = ceil_div(size, PLANE_UNIT.value) * PLANE_UNIT.value
            parts = launcher.new_scratch((count * plane,), torch.bfloat16, old and old.tensor)
            operand, width = Operand(parts, plane), tensor.shape[2]
            fields = tensor, parts, size // width, width
            programs += ceil_div(size, _SPLIT_BLOCK)
        operands.append(operand)
        keywords |= zip(
            (slot, f"{slot}_parts", f"{slot}_rows", f"{slot}_width"), fields, strict=True
        )
    launcher.launch(graph_conv_split_kernel, programs, **keywords, PARTS=count, BLOCK=_SPLIT_BLOCK)
    return operands[: len(tensors)]


def _get_product_keywords(
    launcher: Launcher, product: str, inputs: Inputs, width_in: int, width_out: int
) -> dict[str, Any]:
    """The sizes and the compile-time constants of a product."""
    batch, nodes, _ = inputs.x.shape
    arithmetic = _get_arithmetic(inputs.x.dtype)
    if arithmetic == "half" and width_in < 16:
        # Too few terms for rounding to average out, and so few that accuracy costs nothing.
        arithmetic = "float32"
    tile = TILES[product, arithmetic]
    if batch <= SMALL_BATCH:
        tile = tile._replace(batch=16, width_out=min(tile.width_out, 32))
    elif product == "weights" and launcher.architecture not in (0, HOPPER):
        # There the operands pass through registers, so half the tile is all that fits.
        tile = tile._replace(width_out=tile.width_out // 2)
    elif arithmetic == "float64" and launcher.architecture >= BLACKWELL:
        tile = tile._replace(width_in=16)  # a deeper one spills there
    elif arithmetic == "tf32" and launcher.architecture == BLACKWELL:
        tile = TILES[product, "float32"]  # likewise a wider one
    return {
        "categories": inputs.weight.shape[0],
        "nodes": nodes,
        "batch": batch,
        "IN": width_in,
        "OUT": width_out,
        "PARTS": _PARTS[arithmetic],
        "BLOCK_BATCH": tile.batch,
        "BLOCK_IN": clamp_block_size(tile.width_in, width_in, 16),
        "BLOCK_OUT": clamp_block_size(tile.width_out, width_out, 16),
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "maxnreg": ALL_REGISTERS,
    }


def _propagate(
    launcher: Launcher,
    product: str,
    inputs: Inputs,
    target: Tensor,
    source: Operand,
    weight: Operand,
) -> None:
    batch, nodes, width = target.shape
    backward = product == "input"
    width_in = inputs.weight.shape[2 if backward else 1]
    keywords = _get_product_keywords(launcher, product, inputs, width_in, width)
    launcher.launch(
        kernels.graph_conv_propagate_kernel,
        nodes * ceil_div(batch, keywords["BLOCK_BATCH"]) * ceil_div(width, keywords["BLOCK_OUT"]),
        target=target,
        source=source.tensor,
        source_plane=source.plane,
        weight=weight.tensor,
        weight_plane=weight.plane,
        bias=None if backward else inputs.bias,
        BACKWARD=backward,
        NODE_BIAS=not backward and mixing.has_node_bias(inputs),
        RELU=inputs.relu and not backward,
        STAGES=keywords["num_stages"],
        PER_EDGE=_is_per_edge(inputs),
        **mixing.get_graph_keywords(inputs),
        **keywords,
    )


def _compute_weight_parts(
    launcher: Launcher, inputs: Inputs, grad: Tensor, gradients: Gradients
) -> list[Tensor | None]:
    """Partial sums, along dimension 0, of the gradients of W and F. It may overwrite `grad`."""
    categories, width_in, width_out = inputs.weight.shape
    batch, nodes, _ = inputs.x.shape
    keywords = _get_product_keywords(launcher, "weights", inputs, width_in, width_out)
    tiles_in = ceil_div(width_in, keywords["BLOCK_IN"])
    tiles = categories * tiles_in * ceil_div(width_out, keywords["BLOCK_OUT"])
    chunk = min(nodes, max(1, ceil_div(nodes * tiles, WEIGHT_PROGRAMS)))
    chunks, dtype = ceil_div(nodes, chunk), get_accumulator_dtype(inputs.x.dtype)

    # The parts of x and of `grad` are three times the size of x, so a large batch takes two passes
    # through one buffer. A pass's sums for W then fit in the rows of `grad` that it has split.
    is_presplit = _is_presplit(inputs) and inputs.sender_weight is None
    pass_size = batch
    if is_presplit and batch >= _MIN_TWO_PASS_BATCH:
        pass_size = ceil_div(batch, 2 * PLANE_UNIT.value) * PLANE_UNIT.value
    passes = ceil_div(batch, pass_size)
    fits_in_grad = is_presplit and chunks * categories * width_in <= pass_size * nodes
    weight_parts = node_weight_parts = None
    if gradients.weight is not None:
        shape = passes * chunks, *gradients.weight.shape
        weight_parts = launcher.new_scratch(shape, dtype, grad if fits_in_grad else None)
    if gradients.node_weight is not None:
        shape = passes * tiles_in, *gradients.node_weight.shape
        node_weight_parts = launcher.new_scratch(shape, dtype)

    def slice_pass(tensor: Tensor | None, index: int, size: int) -> Any:
        return (
            tensor
            if tensor is None
            else launcher.slice_rows(tensor, index * size, (index + 1) * size)
        )

    split_x = split_grad = None
    for index in range(passes):
        x_rows, grad_rows = (slice_pass(tensor, index, pass_size) for tensor in (inputs.x, grad))
        if is_presplit:
            tensors = x_rows if _is_per_edge(inputs) else None, grad_rows
            split_x, split_grad = _split_tensors(launcher, tensors, (split_x, split_grad))
        x, grad_operand = split_x or Operand(x_rows), split_grad or Operand(grad_rows)
        launcher.launch(
            kernels.graph_conv_weight_gradients_kernel,
            chunks * tiles,
            x=x.tensor,
            x_plane=x.plane,
            grad=grad_operand.tensor,
            grad_plane=grad_operand.plane,
            weight=inputs.weight,
            weight_parts=slice_pass(weight_parts, index, chunks),
            node_weight_parts=slice_pass(node_weight_parts, index, tiles_in),
            chunk=chunk,
            PER_EDGE=_is_per_edge(inputs) and inputs.sender_weight is None,
            **mixing.get_graph_keywords(inputs),
            **keywords | {"batch": len(x_rows)},
        )
    return [weight_parts, node_weight_parts]
