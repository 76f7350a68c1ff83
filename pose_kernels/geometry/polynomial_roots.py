"""Real roots of polynomials in fixed-shape ops, which need no GPU sync and export to ONNX."""

import torch
from torch import Tensor

# The search is in log2(s), from 2⁻⁶⁴ to 2⁶⁴, and ends at a relative width of 8e-8.
_LOG2_RANGE = 128
_SECTION_COUNT = 32
_ROUND_COUNT = 6


def find_first_positive_root(coefficients: Tensor) -> Tensor:
    """Return the smallest s > 0, of shape (...), at which c₀ + c₁s + … changes sign, or inf.

    `coefficients` is (..., degree + 1) in float64, with c₀ > 0. Any of the others may be 0. The
    degree is at most 6: higher powers would overflow.

    By the Budan-Fourier theorem, the number of sign variations in p(s), p'(s), p''(s), … never
    rises with s, and drops at every root of p. A search for each drop therefore misses no root,
    however close two of them are.
    """
    degree = coefficients.shape[-1] - 1
    steps = torch.arange(_SECTION_COUNT, dtype=coefficients.dtype, device=coefficients.device)
    powers, orders, rounds = steps[: degree + 1], steps[:degree, None], steps[1 : _ROUND_COUNT + 1]
    log2_widths = _LOG2_RANGE / _SECTION_COUNT**rounds
    # derivatives[i, j] = i (i - 1) … (i - j + 1) is the factor on cᵢsⁱ in sʲ·p⁽ʲ⁾(s).
    derivatives = torch.where(orders < powers, powers[:, None, None] - orders, 1).prod(1)
    # A round's table maps the terms cᵢsⁱ at an interval's start to sʲ·p⁽ʲ⁾(s) at each section.
    growth = (log2_widths[:, None, None] * (powers[:, None] * steps[1:])).exp2()
    tables = (derivatives[..., None] * growth[:, :, None]).flatten(2)
    coefficients = coefficients[..., None, :]

    # Interval k, of (..., degree, 1), contains the s at which the variations drop to k or fewer.
    log2_start = torch.full_like(coefficients[..., 1:].mT, -_LOG2_RANGE / 2)
    for table, log2_width in zip(tables, log2_widths, strict=True):
        terms = coefficients * (log2_start * powers).exp2()
        negative = (terms @ table < 0).unflatten(-1, (degree + 1, -1))
        variations = (negative[..., 1:, :] ^ negative[..., :-1, :]).sum(-2)
        log2_start = log2_start + log2_width * (variations > orders).sum(-1, keepdim=True)

    # Each interval's end, and one width further in case the root is within rounding of that end.
    log2_ends = log2_start + log2_width * steps[1:3]
    terms = coefficients[..., None, :] * (log2_ends[..., None] * powers).exp2()
    value, scaled_slope = terms.sum(-1), (terms * powers).sum(-1)
    # One step of Newton's method, clamped near the interval, gives a simple root to 1e-13.
    relative_step = torch.where(scaled_slope < 0, value / scaled_slope, 0).minimum(2 * log2_width)
    roots = log2_ends.exp2() * (1 - relative_step)
    return torch.where(value <= 0, roots, torch.inf).amin((-2, -1))
