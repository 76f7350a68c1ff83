"""Matrix products on tensor cores, at the accuracy of each dtype.

An operand is a tuple of three tiles, of which the first PARTS count. Half precision and float64
have one part. float32 is the exact sum of three bfloat16 parts, and the six largest products of
parts keep its accuracy. Where torch allows TF32, two parts and three products are enough: that is
more accurate than TF32 and, as tensor cores read bfloat16 in either layout, faster.
"""

import triton
import triton.language as tl

from ..triton_math import INTERPRETED, round_to_dtype, to_accumulator

# Planes are multiples of this, so that their alignment, which is compiled in, suits any batch.
PLANE_UNIT = tl.constexpr(16)


@triton.jit
def _split_leading_bits(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """As bfloat16, and the rest. Truncation, unlike rounding, gives all parts the same sign."""
    bits = values.to(tl.uint32, bitcast=True)
    rest = values - (bits >> 16 << 16).to(tl.float32, bitcast=True)
    return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True), rest


@triton.jit
def make_operand(
    values: tl.tensor, dtype: tl.constexpr, PARTS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """From a tile in registers, for a product in `dtype`."""
    if PARTS == 1:
        high = round_to_dtype(values, dtype)
        middle, low = high, high
    else:
        # Adding 0 makes any NaN a quiet NaN, whose leading 16 bits are still a NaN.
        high, rest = _split_leading_bits(to_accumulator(values) + 0.0)
        middle, rest = _split_leading_bits(rest)
        low, _ = _split_leading_bits(rest)
    return high, middle, low


@triton.jit
def load_operand(
    pointers: tl.tensor, mask: tl.tensor, plane: tl.tensor, PARTS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """From split parts that lie `plane` elements apart, or else from the tensor itself."""
    first = tl.load(pointers, mask, 0)
    if plane is None:
        parts = make_operand(first, first.dtype, PARTS)
    else:
        second = tl.load(pointers + plane, mask, 0)
        parts = first, second, tl.load(pointers + plane + plane, mask, 0) if PARTS == 3 else second
    return parts


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # which has no half-precision arithmetic
        a, b = to_accumulator(a), to_accumulator(b)
    return tl.dot(a, b, total, input_precision="ieee", out_dtype=total.dtype)


@triton.jit
def multiply_add(a: tl.tuple, b: tl.tuple, total: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """a·b, plus `total` unless that is None."""
    accumulator_dtype: tl.constexpr = tl.float64 if a[0].dtype == tl.float64 else tl.float32
    product = tl.zeros((a[0].shape[0], b[0].shape[1]), accumulator_dtype)
    if PARTS == 1:
        product = _dot(a[0], b[0], product if total is None else total)
    else:
        if PARTS == 3:
            product = _dot(a[0], b[2], _dot(a[2], b[0], _dot(a[1], b[1], product)))
        product = _dot(a[0], b[1], _dot(a[1], b[0], product))
        # An infinity leaves NaN in the small terms. The leading term then gives the result.
        product = _dot(a[0], b[0], tl.where(product == product, product, 0))
        if total is not None:
            product += total  # outside the tensor cores, whose sums round toward zero
    return product


@triton.jit
def _split_block(
    block: tl.tensor,
    source: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Split `block` of this tensor if it has one, and return its index among the later tensors."""
    size = tl.cast(rows, tl.int64) * width
    blocks, plane = tl.cdiv(size, BLOCK), tl.cdiv(size, PLANE_UNIT) * PLANE_UNIT
    if source is not None:  # noqa: SIM102 (one test is made when compiling, the other at run time)
        if (block >= 0) & (block < blocks):
            index = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
            pieces = make_operand(tl.load(source + index, index < size), tl.float32, PARTS)
            for part in tl.static_range(PARTS):
                tl.store(parts + plane * part + index, pieces[part], index < size)
    return block - blocks


@triton.jit(do_not_specialize=["first_rows", "second_rows"])
def graph_conv_split_kernel(
    first: tl.tensor,
    first_parts: tl.tensor,
    first_rows: tl.tensor,
    first_width: tl.tensor,
    second: tl.tensor,
    second_parts: tl.tensor,
    second_rows: tl.tensor,
    second_width: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Split up to two float32 tensors once, so that every product can stream their parts."""
    block = _split_block(
        tl.program_id(0), first, first_parts, first_rows, first_width, PARTS, BLOCK
    )
    _split_block(block, second, second_parts, second_rows, second_width, PARTS, BLOCK)
