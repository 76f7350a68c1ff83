"""Device functions that the Triton kernels share."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def to_accumulator(values: tl.tensor) -> tl.tensor:
    """To the accumulator dtype: float64 for float64, and else float32."""
    return values.to(tl.float64 if values.dtype == tl.float64 else tl.float32)


@triton.jit
def split_index(index: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """divmod of a flat index."""
    return index // size, index % size


@triton.jit
def round_to_dtype(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round to the nearest value of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16 and values.dtype != dtype:
        # The interpreter would round toward zero.
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        values = bits.to(tl.uint16).to(dtype, bitcast=True)
    return values.to(dtype)


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, round_to_dtype(values, pointers.dtype.element_ty), mask)
