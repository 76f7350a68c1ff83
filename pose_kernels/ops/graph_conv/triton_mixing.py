"""The launches for `edge_weight` and `sender_weight`, whose kernels work on the products x W_c."""

from typing import Any

from torch import Tensor

from ..checks import get_accumulator_dtype
from ..triton_launch import ALL_REGISTERS, Launcher, ceil_div, clamp_block_size
from . import triton_mixing_kernels as kernels
from .op import Gradients, Inputs
from .triton_sums import sum_parts

_BLOCK_BATCH, _BLOCK_OUT, _BLOCK_EDGES = 16, 128, 128
# The factors' gradients are split over the batch until they have about this many programs.
_FACTOR_PROGRAMS = 1024


def has_node_bias(inputs: Inputs) -> bool:
    return inputs.bias is not None and inputs.bias.ndim == 2


def get_graph_keywords(inputs: Inputs) -> dict[str, Any]:
    """The graph's tables and the nodes' factors."""
    names = "node_weight", "sender_weight", "values", "edges", "offsets"
    return {name: getattr(inputs, name) for name in names} | {"edge_count": inputs.values.shape[1]}


def _get_size_keywords(inputs: Inputs) -> dict[str, Any]:
    (batch, nodes, _), (categories, _, width) = inputs.x.shape, inputs.weight.shape
    return {
        "categories": categories,
        "nodes": nodes,
        "batch": batch,
        "OUT": width,
        "BLOCK_BATCH": _BLOCK_BATCH,
        "BLOCK_OUT": clamp_block_size(_BLOCK_OUT, width),
        "maxnreg": ALL_REGISTERS,
    }


def apply_edge_weight(launcher: Launcher, inputs: Inputs) -> Inputs:
    """Return `inputs` with the values of A ⊙ E, which is all that the other kernels need of E."""
    edge_count, (categories, nodes, _) = inputs.values.shape[1], inputs.graph_shape
    if inputs.edge_weight is None or edge_count == 0:
        return inputs
    weighted = launcher.new_scratch((2, edge_count), get_accumulator_dtype(inputs.x.dtype))
    launcher.launch(
        kernels.graph_conv_edge_values_kernel,
        ceil_div(2 * edge_count, _BLOCK_EDGES),
        weighted=weighted,
        edge_weight=inputs.edge_weight,
        values=inputs.values,
        edges=inputs.edges,
        edge_count=edge_count,
        categories=categories,
        nodes=nodes,
        BLOCK=_BLOCK_EDGES,
    )
    return inputs._replace(values=weighted)


def mix_products(launcher: Launcher, inputs: Inputs, products: Tensor, y: Tensor) -> None:
    (batch, nodes, width), sizes = y.shape, _get_size_keywords(inputs)
    launcher.launch(
        kernels.graph_conv_mix_kernel,
        ceil_div(batch, _BLOCK_BATCH) * nodes * ceil_div(width, sizes["BLOCK_OUT"]),
        y=y,
        products=products,
        bias=inputs.bias,
        NODE_BIAS=has_node_bias(inputs),
        RELU=inputs.relu,
        **get_graph_keywords(inputs),
        **sizes,
    )


def differentiate_factors(
    launcher: Launcher,
    inputs: Inputs,
    adjacency_values: Tensor,
    products: Tensor,
    grad: Tensor,
    gradients: Gradients,
) -> None:
    """Fill the gradients of E, S and F. `inputs.values` are A ⊙ E, and `adjacency_values` A."""
    categories, batch, nodes, width = products.shape
    edge_count, sizes = inputs.values.shape[1], _get_size_keywords(inputs)
    tiles_out = ceil_div(width, sizes["BLOCK_OUT"])
    tiles = categories * nodes * tiles_out
    if tiles == 0:
        return
    chunk = _BLOCK_BATCH * ceil_div(batch, _BLOCK_BATCH * ceil_div(_FACTOR_PROGRAMS, tiles))
    chunks = ceil_div(batch, chunk)

    def launch(by_sender: bool, total: Tensor | None, edge_parts: Tensor | None) -> None:
        parts = None
        if total is not None:
            parts = launcher.new_scratch((chunks, *total.shape), products.dtype)
        launcher.launch(
            kernels.graph_conv_factor_gradients_kernel,
            chunks * tiles,
            factor_parts=parts,
            edge_parts=edge_parts,
            products=products,
            grad=grad,
            chunk=chunk,
            BY_SENDER=by_sender,
            **get_graph_keywords(inputs),
            **sizes,
        )
        sum_parts(launcher, node_weight=(total, parts))

    if gradients.node_weight is not None:
        launch(False, gradients.node_weight, None)
    if gradients.edge_weight is None:
        if gradients.sender_weight is not None:
            launch(True, gradients.sender_weight, None)
        return
    edge_parts = launcher.new_scratch((max(edge_count, 1), chunks * tiles_out), products.dtype)
    launch(True, gradients.sender_weight, edge_parts)
    launcher.launch(
        kernels.graph_conv_edge_gradients_kernel,
        ceil_div(nodes, _BLOCK_EDGES) * nodes * categories,
        grad_edge_weight=gradients.edge_weight,
        edge_parts=edge_parts,
        values=adjacency_values,
        edges=inputs.edges,
        offsets=inputs.offsets,
        edge_count=edge_count,
        categories=categories,
        nodes=nodes,
        part_count=edge_parts.shape[1],
        BLOCK=_BLOCK_EDGES,
    )
