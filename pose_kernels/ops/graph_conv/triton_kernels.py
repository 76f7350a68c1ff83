"""graph_conv's Triton kernels. All tensors are contiguous.

A tile is a range of the batch at one node, so a neighbour is a pointer and F is one row. Every
index read from the graph's tables is clamped, since a direct call can pass any value. A
tensor that comes with a plane was split beforehand, as triton_products.py describes.
"""

import triton
import triton.language as tl

from ..triton_math import split_index, store, to_accumulator
from .triton_products import load_operand, make_operand, multiply_add

# Not compiled in, so that a new batch size or graph reuses the kernel.
SIZES = ["edge_count", "categories", "nodes", "batch"]


@triton.jit
def load_index(pointer: tl.tensor, last: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(pointer), 0), last)


@triton.jit
def load_neighbor_index(graph: tl.tuple, edge: tl.tensor) -> tl.tensor:
    _, edges, nodes = graph
    return load_index(edges + edge * 3 + 2, nodes - 1).to(tl.int64)


@triton.jit
def select_senders(
    values: tl.tensor, edges: tl.tensor, offsets: tl.tensor, edge_count: tl.tensor, rows: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The side of the tables that lists the edges by sender. `rows` is nodes × categories."""
    return values + edge_count, edges + edge_count * 3, offsets + (rows + 1)


@triton.jit
def _load_message(rows: tl.tuple, graph: tl.tuple, edge: tl.tensor, scales: tl.tuple) -> tl.tensor:
    """The tile at an edge's other node, times the edge's value and, with `scales`, its F."""
    pointers, mask, width = rows
    other = load_neighbor_index(graph, edge)
    tile = to_accumulator(tl.load(pointers + other * width, mask, 0))
    factor = tl.load(graph[0] + edge).to(tile.dtype)
    if scales is not None:
        factor *= to_accumulator(tl.load(scales[0] + other * width, scales[1], 0))
    return tile * factor


@triton.jit
def _sum_messages(
    rows: tl.tuple, graph: tl.tuple, first: tl.tensor, end: tl.tensor, scales: tl.tuple
) -> tl.tensor:
    dtype: tl.constexpr = rows[0].dtype.element_ty
    total = tl.zeros(rows[0].shape, tl.float64 if dtype == tl.float64 else tl.float32)
    for edge in range(first, end):
        total += _load_message(rows, graph, edge, scales)
    return total


@triton.jit
def _scale_by_sender(tile: tl.tensor, sender_scale: tl.tuple) -> tl.tensor:
    if sender_scale is not None:
        tile *= to_accumulator(tl.load(sender_scale[0], sender_scale[1], 0))
    return tile


@triton.jit
def add_bias(
    total: tl.tensor,
    bias: tl.tensor,
    node: tl.tensor,
    out: tl.tensor,
    NODE_BIAS: tl.constexpr,
    RELU: tl.constexpr,
    OUT: tl.constexpr,
) -> tl.tensor:
    """Add the bias, and apply the activation."""
    if bias is not None:
        if NODE_BIAS:
            bias += node.to(tl.int64) * OUT
        total += to_accumulator(tl.load(bias + out, out < OUT))
    if RELU:
        total = tl.where(total < 0, 0, total)  # which keeps a NaN
    return total


@triton.jit(do_not_specialize=SIZES)
def graph_conv_propagate_kernel(
    target: tl.tensor,
    source: tl.tensor,
    source_plane: tl.tensor,
    weight: tl.tensor,
    weight_plane: tl.tensor,
    node_weight: tl.tensor,
    sender_weight: tl.tensor,
    bias: tl.tensor,
    values: tl.tensor,
    edges: tl.tensor,
    offsets: tl.tensor,
    edge_count: tl.tensor,
    categories: tl.tensor,
    nodes: tl.tensor,
    batch: tl.tensor,
    BACKWARD: tl.constexpr,
    NODE_BIAS: tl.constexpr,
    RELU: tl.constexpr,
    STAGES: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    PER_EDGE: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_BATCH: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    """y = Σ_c (A_c x W_c) ⊙ F_c, or if BACKWARD, dx = Σ_c ((A_cᵀ (dy ⊙ F_c)) ⊙ S_c) W_cᵀ."""
    dtype: tl.constexpr = target.dtype.element_ty
    accumulator_dtype: tl.constexpr = tl.float64 if dtype == tl.float64 else tl.float32
    STEPS: tl.constexpr = (IN + BLOCK_IN - 1) // BLOCK_IN
    # Programs that run together read the same batch range, which then stays in L2.
    rest, tile_out = split_index(tl.program_id(0), tl.cdiv(OUT, BLOCK_OUT))
    tile_batch, node = split_index(rest, nodes)
    sample = tile_batch.to(tl.int64) * BLOCK_BATCH + tl.arange(0, BLOCK_BATCH)[:, None]
    out = tile_out * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]
    if BACKWARD:
        values, edges, offsets = select_senders(
            values, edges, offsets, edge_count, nodes * categories
        )
    offsets += node * categories
    graph = values, edges, nodes
    if PER_EDGE:
        first, end = load_index(offsets, edge_count), load_index(offsets + categories, edge_count)
    else:
        first, end = 0, categories

    total = tl.zeros((BLOCK_BATCH, BLOCK_OUT), accumulator_dtype)
    # One flat loop over terms and widths, so that loads run ahead across terms. Naming the stages
    # here extends that to the factors, which feed no product.
    for step in tl.range(first * STEPS, end * STEPS, num_stages=STAGES):
        term = step // STEPS
        inner = step % STEPS * BLOCK_IN + tl.arange(0, BLOCK_IN)
        inside = inner < IN if IN % BLOCK_IN else tl.full((BLOCK_IN,), True, tl.int1)
        category = load_index(edges + term * 3 + 1, categories - 1) if PER_EDGE else term
        category = tl.cast(category, tl.int64)
        rows = source + sample * nodes * IN + inner, (sample < batch) & inside, IN
        scales = None
        if BACKWARD and node_weight is not None:
            scales = node_weight + category * nodes * IN + inner[None, :], inside[None, :]
        out_mask = out < OUT
        sender_scale = None
        if sender_weight is not None:
            own_row = sender_weight + (category * nodes + node) * IN + inner[None, :]
            sender_scale = own_row, inside[None, :]
        if PER_EDGE and BACKWARD:
            message = _load_message(rows, graph, term, scales)
            tile = make_operand(_scale_by_sender(message, sender_scale), dtype, PARTS)
        elif PER_EDGE:
            tile = load_operand(
                rows[0] + load_neighbor_index(graph, term) * IN, rows[1], source_plane, PARTS
            )
        else:
            begin = load_index(offsets + term, edge_count)
            stop = load_index(offsets + term + 1, edge_count)
            if sender_weight is not None:
                sender_scale = own_row, inner[None, :] < tl.where(begin < stop, IN, 0)
            message = _sum_messages(rows, graph, begin, stop, scales)
            tile = make_operand(_scale_by_sender(message, sender_scale), dtype, PARTS)
            out_mask = out < tl.where(begin < stop, OUT, 0)
        entry = out * IN + inner[:, None] if BACKWARD else inner[:, None] * OUT + out
        entries = weight + category * (IN * OUT) + entry
        matrix = load_operand(entries, inside[:, None] & out_mask, weight_plane, PARTS)
        if BACKWARD:
            total = multiply_add(tile, matrix, total, PARTS)
        else:
            factor = tl.load(values + term).to(accumulator_dtype) if PER_EDGE else 1.0
            if node_weight is not None:
                row = node_weight + (category * nodes + node) * OUT
                factor *= to_accumulator(tl.load(row + out, out_mask, 0))
            total += multiply_add(tile, matrix, None, PARTS) * factor

    total = add_bias(total, bias, node, out, NODE_BIAS, RELU, OUT)
    store(target + (sample * nodes + node) * OUT + out, total, (sample < batch) & (out < OUT))


@triton.jit(do_not_specialize=[*SIZES, "chunk"])
def graph_conv_weight_gradients_kernel(
    x: tl.tensor,
    x_plane: tl.tensor,
    grad: tl.tensor,
    grad_plane: tl.tensor,
    weight: tl.tensor,
    node_weight: tl.tensor,
    sender_weight: tl.tensor,
    weight_parts: tl.tensor,
    node_weight_parts: tl.tensor,
    values: tl.tensor,
    edges: tl.tensor,
    offsets: tl.tensor,
    edge_count: tl.tensor,
    categories: tl.tensor,
    nodes: tl.tensor,
    batch: tl.tensor,
    chunk: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    PER_EDGE: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_BATCH: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    """One product G = (A_c x)_nᵀ dy_n gives both dW_c = Σ_n G ⊙ F_cn and dF_cn = Σ_rows G ⊙ W_c.

    With S it goes by sender, without PER_EDGE or dF: dW_c = Σ_m (x_mᵀ (A_cᵀ (dy ⊙ F_c))_m) ⊙ S_cm.
    """
    dtype: tl.constexpr = weight.dtype.element_ty
    accumulator_dtype: tl.constexpr = tl.float64 if dtype == tl.float64 else tl.float32
    rest, tile_out = split_index(tl.program_id(0), tl.cdiv(OUT, BLOCK_OUT))
    rest, tile_in = split_index(rest, tl.cdiv(IN, BLOCK_IN))
    part, category = split_index(rest, categories)
    inner = tile_in * BLOCK_IN + tl.arange(0, BLOCK_IN)
    out = tile_out * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    category, entry = category.to(tl.int64), inner[:, None] * OUT + out
    inside = (inner[:, None] < IN) & (out < OUT)
    factors, scales = node_weight, None
    if sender_weight is not None:
        values, edges, offsets = select_senders(
            values, edges, offsets, edge_count, nodes * categories
        )
        factors = sender_weight
        if node_weight is not None:
            scales = node_weight + category * nodes * OUT + out[None, :], out[None, :] < OUT
    graph = values, edges, nodes

    sample = tl.arange(0, BLOCK_BATCH)[:, None]
    sample_row = sample.to(tl.int64) * nodes
    grad_weight = tl.zeros((BLOCK_IN, BLOCK_OUT), accumulator_dtype)
    for node in range(part * chunk, tl.minimum(part * chunk + chunk, nodes)):
        first = load_index(offsets + node * categories + category, edge_count)
        end = load_index(offsets + node * categories + category + 1, edge_count)
        row = (category * nodes + node) * OUT + out
        grad_node_weight = tl.zeros((BLOCK_OUT,), accumulator_dtype)
        for term in range(first, end if PER_EDGE else tl.minimum(end, first + 1)):
            product = tl.zeros((BLOCK_IN, BLOCK_OUT), accumulator_dtype)
            for start in range(0, batch, BLOCK_BATCH):
                # Offsets within a tile are the same for every tile, which saves registers.
                start_row, present = tl.cast(start, tl.int64) * nodes, sample < batch - start
                within, mask = sample_row * IN + inner, present & (inner < IN)
                if PER_EDGE:
                    sender = x + (start_row + load_neighbor_index(graph, term)) * IN
                    tile = load_operand(sender + within, mask, x_plane, PARTS)
                elif sender_weight is not None:
                    tile = load_operand(x + (start_row + node) * IN + within, mask, x_plane, PARTS)
                else:
                    rows = x + start_row * IN + within, mask, IN
                    tile = make_operand(_sum_messages(rows, graph, first, end, None), dtype, PARTS)
                if sender_weight is None:
                    received = grad + (start_row + node) * OUT + (sample_row * OUT + out)
                    grad_tile = load_operand(received, present & (out < OUT), grad_plane, PARTS)
                else:
                    rows = (
                        grad + start_row * OUT + (sample_row * OUT + out),
                        present & (out < OUT),
                        OUT,
                    )
                    grad_tile = make_operand(
                        _sum_messages(rows, graph, first, end, scales), dtype, PARTS
                    )
                transposed = tl.trans(tile[0]), tl.trans(tile[1]), tl.trans(tile[2])
                product = multiply_add(transposed, grad_tile, product, PARTS)
            factor = tl.load(values + term).to(accumulator_dtype) if PER_EDGE else 1.0
            if node_weight_parts is not None:
                # Volatile, or the compiler would hold this tile in registers throughout.
                matrix = tl.load(weight + category * (IN * OUT) + entry, inside, 0, volatile=True)
                terms = product * to_accumulator(matrix)
                if IN % BLOCK_IN:
                    terms = tl.where(inside, terms, 0)  # padding times infinity would be NaN
                grad_node_weight += tl.sum(terms, 0) * factor
            if factors is not None:
                factor *= to_accumulator(tl.load(factors + row, out < OUT, 0))
            grad_weight += product * factor
        if node_weight_parts is not None:
            start_of_part = tile_in.to(tl.int64) * categories * nodes * OUT
            tl.store(node_weight_parts + start_of_part + row, grad_node_weight, out < OUT)
    if weight_parts is not None:
        start_of_part = (part.to(tl.int64) * categories + category) * (IN * OUT)
        tl.store(weight_parts + start_of_part + entry, grad_weight, inside)
