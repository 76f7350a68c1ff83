"""Triton kernels for `edge_weight` and `sender_weight`, with triton_kernels.py's conventions.

The products H = x W_c have shape (C, B, N, OUT), and the accumulator dtype.
"""

import triton
import triton.language as tl

from ..triton_math import split_index, store, to_accumulator
from .triton_kernels import SIZES, add_bias, load_index, load_neighbor_index, select_senders
from .triton_products import load_operand, multiply_add


@triton.jit
def _load_factor(
    factors: tl.tensor, row: tl.tensor, out: tl.tensor, OUT: tl.constexpr
) -> tl.tensor:
    """A row of F or S, for which None stands for ones."""
    factor = tl.full(out.shape, 1, tl.float32)
    if factors is not None:
        factor = to_accumulator(tl.load(factors + row * OUT + out, out < OUT, 0))
    return factor


@triton.jit(do_not_specialize=["edge_count", "categories", "nodes"])
def graph_conv_edge_values_kernel(
    weighted: tl.tensor,
    edge_weight: tl.tensor,
    values: tl.tensor,
    edges: tl.tensor,
    edge_count: tl.tensor,
    categories: tl.tensor,
    nodes: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A ⊙ E at the edges, on both sides of the tables."""
    edge = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    # Lanes past the end repeat the last edge.
    edge = tl.minimum(edge, 2 * edge_count.to(tl.int64) - 1)
    node = load_index(edges + edge * 3, nodes - 1)
    category = load_index(edges + edge * 3 + 1, categories - 1).to(tl.int64)
    other = load_index(edges + edge * 3 + 2, nodes - 1)
    by_sender = edge >= edge_count
    receiver, sender = tl.where(by_sender, other, node), tl.where(by_sender, node, other)
    factor = to_accumulator(tl.load(edge_weight + (category * nodes + receiver) * nodes + sender))
    tl.store(weighted + edge, tl.load(values + edge).to(factor.dtype) * factor)


@triton.jit(do_not_specialize=["categories", "nodes", "batch"])
def graph_conv_products_kernel(
    products: tl.tensor,
    x: tl.tensor,
    x_plane: tl.tensor,
    weight: tl.tensor,
    weight_plane: tl.tensor,
    offsets: tl.tensor,
    categories: tl.tensor,
    nodes: tl.tensor,
    batch: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_BATCH: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    """H, which is zero where a node sends nothing in a category."""
    rest, tile_out = split_index(tl.program_id(0), tl.cdiv(OUT, BLOCK_OUT))
    rest, category = split_index(rest, categories)
    tile_batch, node = split_index(rest, nodes)
    sample = tile_batch.to(tl.int64) * BLOCK_BATCH + tl.arange(0, BLOCK_BATCH)[:, None]
    out = tile_out * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]
    offsets += nodes * categories + 1 + node * categories + category
    category = category.to(tl.int64)

    total = tl.zeros((BLOCK_BATCH, BLOCK_OUT), products.dtype.element_ty)
    for start in range(0, tl.where(tl.load(offsets) < tl.load(offsets + 1), IN, 0), BLOCK_IN):
        inner = start + tl.arange(0, BLOCK_IN)
        rows = x + (sample * nodes + node) * IN + inner
        tile = load_operand(rows, (sample < batch) & (inner < IN), x_plane, PARTS)
        entries = weight + category * (IN * OUT) + inner[:, None] * OUT + out
        matrix = load_operand(entries, (inner[:, None] < IN) & (out < OUT), weight_plane, PARTS)
        total = multiply_add(tile, matrix, total, PARTS)
    row = (category * batch + sample) * nodes + node
    tl.store(products + row * OUT + out, total, (sample < batch) & (out < OUT))


@triton.jit(do_not_specialize=SIZES)
def graph_conv_mix_kernel(
    y: tl.tensor,
    products: tl.tensor,
    bias: tl.tensor,
    node_weight: tl.tensor,
    sender_weight: tl.tensor,
    values: tl.tensor,
    edges: tl.tensor,
    offsets: tl.tensor,
    edge_count: tl.tensor,
    categories: tl.tensor,
    nodes: tl.tensor,
    batch: tl.tensor,
    NODE_BIAS: tl.constexpr,
    RELU: tl.constexpr,
    OUT: tl.constexpr,
    BLOCK_BATCH: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    """y = act(Σ_c (A_c (H_c ⊙ S_c)) ⊙ F_c + bias)."""
    rest, tile_out = split_index(tl.program_id(0), tl.cdiv(OUT, BLOCK_OUT))
    tile_batch, node = split_index(rest, nodes)
    sample = tile_batch.to(tl.int64) * BLOCK_BATCH + tl.arange(0, BLOCK_BATCH)[:, None]
    out = tile_out * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]
    inside = (sample < batch) & (out < OUT)
    offsets += node * categories

    total = tl.zeros((BLOCK_BATCH, BLOCK_OUT), products.dtype.element_ty)
    first, end = load_index(offsets, edge_count), load_index(offsets + categories, edge_count)
    for edge in range(first, end):
        category = load_index(edges + edge * 3 + 1, categories - 1).to(tl.int64)
        sender = load_neighbor_index((values, edges, nodes), edge)
        factor = tl.load(values + edge).to(total.dtype)
        factor *= _load_factor(sender_weight, category * nodes + sender, out, OUT)
        factor *= _load_factor(node_weight, category * nodes + node, out, OUT)
        rows = products + (category * batch * nodes + sender) * OUT
        total += tl.load(rows + (sample * nodes * OUT + out), inside, 0) * factor
    total = add_bias(total, bias, node, out, NODE_BIAS, RELU, OUT)
    store(y + (sample * nodes + node) * OUT + out, total, inside)


@triton.jit(do_not_specialize=[*SIZES, "chunk"])
def graph_conv_factor_gradients_kernel(
    factor_parts: tl.tensor,
    edge_parts: tl.tensor,
    products: tl.tensor,
    grad: tl.tensor,
    node_weight: tl.tensor,
    sender_weight: tl.tensor,
    values: tl.tensor,
    edges: tl.tensor,
    offsets: tl.tensor,
    edge_count: tl.tensor,
    categories: tl.tensor,
    nodes: tl.tensor,
    batch: tl.tensor,
    chunk: tl.tensor,
    BY_SENDER: tl.constexpr,
    OUT: tl.constexpr,
    BLOCK_BATCH: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    """Partial sums of dF, or if BY_SENDER of dS, and of the gradient of each edge's value.

    With P = Σ_batch dy ⊙ H on an edge, each is a sum of P times the other two factors.
    """
    TILES_OUT: tl.constexpr = (OUT + BLOCK_OUT - 1) // BLOCK_OUT
    rest, tile_out = split_index(tl.program_id(0), TILES_OUT)
    rest, category = split_index(rest, categories)
    part, node = split_index(rest, nodes)
    out = tile_out * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    if BY_SENDER:
        values, edges, offsets = select_senders(
            values, edges, offsets, edge_count, nodes * categories
        )
        own_factors, other_factors = sender_weight, node_weight
    else:
        own_factors, other_factors = node_weight, sender_weight
    offsets += node * categories + category
    category, node, part = category.to(tl.int64), node.to(tl.int64), part.to(tl.int64)
    products += category * batch * nodes * OUT
    sample = tl.arange(0, BLOCK_BATCH)[:, None]
    within = sample.to(tl.int64) * nodes * OUT + out

    total = tl.zeros((BLOCK_OUT,), products.dtype.element_ty)
    for edge in range(load_index(offsets, edge_count), load_index(offsets + 1, edge_count)):
        other = load_neighbor_index((values, edges, nodes), edge)
        sender, receiver = (node, other) if BY_SENDER else (other, node)
        sums = tl.zeros((BLOCK_BATCH, BLOCK_OUT), total.dtype)
        for start in range(part * chunk, tl.minimum(part * chunk + chunk, batch), BLOCK_BATCH):
            inside = (sample < batch - start) & (out < OUT)
            sent = tl.load(products + (start * nodes + sender) * OUT + within, inside, 0)
            received = tl.load(grad + (start * nodes + receiver) * OUT + within, inside, 0)
            sums += sent * to_accumulator(received)
        term = tl.sum(sums, 0) * _load_factor(other_factors, category * nodes + other, out, OUT)
        total += term * tl.load(values + edge).to(total.dtype)
        if edge_parts is not None:
            term *= _load_factor(own_factors, category * nodes + node, out, OUT)
            index = (tl.cast(edge, tl.int64) * tl.cdiv(batch, chunk) + part) * TILES_OUT + tile_out
            tl.store(edge_parts + index, tl.sum(term, 0))
    if factor_parts is not None:
        row = (part * categories + category) * nodes + node
        tl.store(factor_parts + row * OUT + out, total, out < OUT)


@triton.jit(do_not_specialize=["edge_count", "categories", "nodes", "part_count"])
def graph_conv_edge_gradients_kernel(
    grad_edge_weight: tl.tensor,
    edge_parts: tl.tensor,
    values: tl.tensor,
    edges: tl.tensor,
    offsets: tl.tensor,
    edge_count: tl.tensor,
    categories: tl.tensor,
    nodes: tl.tensor,
    part_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One sender's dE: A times the sum of an edge's parts, and 0 where there is no edge."""
    rest, category = split_index(tl.program_id(0), categories)
    tile, sender = split_index(rest, nodes)
    receiver = tile * BLOCK + tl.arange(0, BLOCK)
    values, edges, offsets = select_senders(values, edges, offsets, edge_count, nodes * categories)
    offsets += sender * categories + category

    column = tl.zeros((BLOCK,), edge_parts.dtype.element_ty)
    for edge in range(load_index(offsets, edge_count), load_index(offsets + 1, edge_count)):
        other = load_neighbor_index((values, edges, nodes), edge)
        if other // BLOCK == tile:
            parts = edge_parts + tl.cast(edge, tl.int64) * part_count
            sums = tl.zeros((BLOCK,), column.dtype)
            for start in range(0, part_count, BLOCK):
                part = start + tl.arange(0, BLOCK)
                sums += tl.load(parts + part, part < part_count, 0)
            gradient = tl.sum(sums, 0) * tl.load(values + edge).to(column.dtype)
            column = tl.where(receiver == other, gradient, column)
    index = (category.to(tl.int64) * nodes + receiver) * nodes + sender
    store(grad_edge_weight + index, column, receiver < nodes)
