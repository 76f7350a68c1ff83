"""The lens models in Triton, as in csrc/common/camera.h: fold radius, distortion and gradient.

`lens` points to 8 coefficients in the order of `Cameras.distortion`. (a, b) are coordinates on the
plane at depth 1, and s is a² + b².
"""

import math

import triton
import triton.language as tl

_MAX_ANGLE_SQUARED = tl.constexpr((math.pi / 2) ** 2)
_MIN_RADIUS_SQUARED = tl.constexpr(1e-20)  # keeps the gradient finite on the optical axis


@triton.jit
def _is_positive(polynomial: tl.tuple, order: tl.constexpr, bits: tl.tensor) -> tl.tensor:
    """The sign of a derivative, at the floats with these bit patterns."""
    s = bits.to(tl.float32, bitcast=True).to(tl.float64)
    value = tl.zeros_like(s) + polynomial[len(polynomial) - 1]
    for i in tl.static_range(len(polynomial) - 2, order - 1, -1):
        value = value * (s * (i + 1) * (1 / (i - order + 1))) + polynomial[i]
    return value > 0


@triton.jit
def _find_first_positive_root(polynomial: tl.tuple) -> tl.tensor:
    """To float32 precision, or inf.

    Between two roots of its derivative a polynomial has at most one of its own, so working up from
    the highest derivative misses none. Positive floats sort as their bits do, so
    31 bisection steps suffice.
    """
    piece = tl.arange(0, 8)
    roots = tl.full((8,), 0x7F7FFFFF, tl.int32)
    for order in tl.static_range(len(polynomial) - 2, -1, -1):
        low = tl.sum(tl.where(piece[:, None] == piece + 1, roots, 0), 1)
        sign = _is_positive(polynomial, order, low)
        crosses = sign != _is_positive(polynomial, order, roots)
        for _ in range(31):
            middle = low + (roots - low) // 2
            passed = crosses & (_is_positive(polynomial, order, middle) != sign)
            low, roots = tl.where(passed, low, middle), tl.where(passed, middle, roots)
    return tl.min(tl.where(crosses, roots, 0x7F800000), 0).to(tl.float32, bitcast=True)


@triton.jit
def compute_fold_radius_squared(coefficients: tl.tensor, RATIONAL: tl.constexpr) -> tl.tensor:
    """Where r·g turns back or g meets a pole; geometry/distortion.py derives the polynomial."""
    n1, n2, n3 = (
        _select_lane(coefficients, 0),
        _select_lane(coefficients, 1),
        _select_lane(coefficients, 4),
    )
    if RATIONAL:
        d1, d2, d3 = (
            _select_lane(coefficients, 5),
            _select_lane(coefficients, 6),
            _select_lane(coefficients, 7),
        )
        slope = (
            1.0,
            3 * n1 - d1,
            5 * n2 + n1 * d1 - 3 * d2,
            7 * n3 + 3 * n2 * d1 - n1 * d2 - 5 * d3,
            5 * n3 * d1 + n2 * d2 - 3 * n1 * d3,
            3 * n3 * d2 - n2 * d3,
            n3 * d3,
        )
        first = tl.minimum(
            _find_first_positive_root(slope), _find_first_positive_root((1.0, d1, d2, d3))
        )
    else:
        first = _find_first_positive_root((1.0, 3 * n1, 5 * n2, 7 * n3))
    return first


@triton.jit
def _select_lane(values: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, 8) == index, values, 0), 0)


@triton.jit
def compute_fisheye_fold_radius_squared(coefficients: tl.tensor) -> tl.tensor:
    slope = (1.0,)
    for power in tl.static_range(1, 5):
        slope += ((2 * power + 1) * _select_lane(coefficients, power - 1),)  # type: ignore[assignment]
    angle_squared = _find_first_positive_root(slope).to(tl.float64)
    # Lambert's continued fraction for angle / tan(angle).
    ratio = tl.full((), 23, tl.float64)
    for odd in range(21, 0, -2):
        ratio = odd - angle_squared / ratio
    return tl.where(
        angle_squared < _MAX_ANGLE_SQUARED, angle_squared / (ratio * ratio), float("inf")
    )


@triton.jit
def _evaluate_cubic(
    s: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor
) -> tl.tensor:
    return 1 + s * (tl.load(first) + s * (tl.load(second) + s * tl.load(third)))


@triton.jit
def _evaluate_cubic_slope(
    s: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor
) -> tl.tensor:
    return tl.load(first) + s * (2 * tl.load(second) + s * (3 * tl.load(third)))


@triton.jit
def _evaluate_fisheye(lens: tl.tensor, s: tl.tensor) -> tuple[tl.tensor, ...]:
    """The angle over the radius, the squared angle, and the gain."""
    # Halving the angle twice leaves at most pi / 8, where atan's Taylor series converges quickly.
    scale, reduced = tl.full(s.shape, 4, s.dtype), s
    for _ in tl.static_range(2):
        shrink = 1 / (1 + tl.sqrt(1 + reduced))
        scale, reduced = scale * shrink, reduced * shrink * shrink
    series = tl.zeros_like(s)
    for index in tl.static_range(19 if s.dtype == tl.float64 else 8, -1, -1):
        series = 1 / (2 * index + 1) - reduced * series
    ratio = scale * series
    q = s * ratio * ratio
    higher = tl.load(lens + 2) + q * tl.load(lens + 3)
    return ratio, q, ratio * (1 + q * (tl.load(lens) + q * (tl.load(lens + 1) + q * higher)))


@triton.jit
def distort(
    lens: tl.tensor,
    is_fisheye: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    s: tl.tensor,
    OPTIONS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if OPTIONS.has_fisheye and is_fisheye:
        gain = _evaluate_fisheye(lens, s)[2]
        a, b = a * gain, b * gain
    else:
        gain = _evaluate_cubic(s, lens, lens + 1, lens + 4)
        if OPTIONS.coefficient_count == 8:
            gain /= _evaluate_cubic(s, lens + 5, lens + 6, lens + 7)
        p1, p2 = tl.load(lens + 2), tl.load(lens + 3)
        gain += 2 * (p1 * b + p2 * a)
        a, b = a * gain + p2 * s, b * gain + p1 * s
    return a, b


@triton.jit
def backpropagate_lens(
    lens: tl.tensor,
    is_fisheye: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    s: tl.tensor,
    grad_a: tl.tensor,
    grad_b: tl.tensor,
    OPTIONS: tl.constexpr,
) -> tuple:
    """From the gradient of `distort`'s result to that of a, of b and of the 8 coefficients."""
    if OPTIONS.has_fisheye and is_fisheye:
        result = _backpropagate_fisheye(lens, a, b, s, grad_a, grad_b)
    else:
        result = _backpropagate_rational(lens, a, b, s, grad_a, grad_b, OPTIONS)
    return result[0], result[1], result[2:]


@triton.jit
def _backpropagate_fisheye(
    lens: tl.tensor, a: tl.tensor, b: tl.tensor, s: tl.tensor, grad_a: tl.tensor, grad_b: tl.tensor
) -> tuple[tl.tensor, ...]:
    ratio, q, gain = _evaluate_fisheye(lens, s)
    grad_gain = grad_a * a + grad_b * b
    higher = 7 * tl.load(lens + 2) + q * (9 * tl.load(lens + 3))
    slope = 1 + q * (3 * tl.load(lens) + q * (5 * tl.load(lens + 1) + q * higher))
    # Along the radius the derivative is slope / (1 + s), and across it the gain.
    radial = grad_gain * (slope / (1 + s) - gain) / (s + _MIN_RADIUS_SQUARED)
    result, term = (grad_a * gain + radial * a, grad_b * gain + radial * b), grad_gain * ratio
    for _ in tl.static_range(4):
        term *= q
        result += (term,)  # type: ignore[assignment]
    return result + (tl.zeros_like(s),) * 4


@triton.jit
def _backpropagate_rational(
    lens: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    s: tl.tensor,
    grad_a: tl.tensor,
    grad_b: tl.tensor,
    OPTIONS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    grad_gain = grad_a * a + grad_b * b
    radial = _evaluate_cubic(s, lens, lens + 1, lens + 4)
    slope, linear = _evaluate_cubic_slope(s, lens, lens + 1, lens + 4), grad_gain * s
    if OPTIONS.coefficient_count == 8:
        scale = 1 / _evaluate_cubic(s, lens + 5, lens + 6, lens + 7)
        radial, linear = radial * scale, linear * scale
        slope = scale * (slope - radial * _evaluate_cubic_slope(s, lens + 5, lens + 6, lens + 7))
    p1, p2 = tl.load(lens + 2), tl.load(lens + 3)
    gain = radial + 2 * (p1 * b + p2 * a)
    grad_s = grad_gain * slope + grad_a * p2 + grad_b * p1
    quadratic = linear * s
    cubic = quadratic * s
    return (
        grad_a * gain + 2 * (grad_gain * p2 + grad_s * a),
        grad_b * gain + 2 * (grad_gain * p1 + grad_s * b),
        linear,
        quadratic,
        2 * grad_gain * b + grad_b * s,
        2 * grad_gain * a + grad_a * s,
        cubic,
        -radial * linear,
        -radial * quadratic,
        -radial * cubic,
    )
