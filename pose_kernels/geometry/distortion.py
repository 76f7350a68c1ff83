"""OpenCV's lens models, on normalised image coordinates.

Points are (..., N, 2). Coefficients are (..., 4, 5 or 8): k1, k2, p1, p2, k3, k4, k5, k6. Where
`fisheye`, of shape (...), is true they are `cv2.fisheye`'s k1 to k4. That model is the same radial
polynomial, applied to coordinates whose radius is the angle θ to the optical axis, not tan θ.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from .polynomial_roots import find_first_positive_root

_UNDISTORT_STEP_COUNT = 8
# Keeps Newton steps finite for pixels beyond the fold radius, which have no inverse.
_MIN_RADIAL_DERIVATIVE = 0.05
_MIN_RADIUS_SQUARED = 1e-20  # keeps θ / tan θ and its gradient finite on the optical axis
_MAX_ANGLE = math.pi / 2 - 1e-4  # the plane at depth 1 has no point at 90° or beyond


def _evaluate_polynomial(s: Tensor, terms: Sequence[Tensor]) -> Tensor:
    """Evaluate at `s` by Horner's rule. The constant term is first."""
    return reduce(lambda higher, term: torch.addcmul(term, s, higher), reversed(terms))


class _Lens:
    """Coefficients unpacked once to (..., 1) each: op dispatch dominates on a few keypoints."""

    def __init__(self, coefficients: Tensor, fisheye: Tensor | None) -> None:
        padded = pad(coefficients, (0, 8 - coefficients.shape[-1]))
        k1, k2, p1, p2, k3, k4, k5, k6 = padded[..., None].unbind(-2)
        one = torch.ones_like(k1)
        self.numerator: tuple[Tensor, ...] = (one, k1, k2, k3)
        if fisheye is not None:
            fisheye = fisheye[..., None]
            self.numerator = (one, k1, k2, p1.where(fisheye, k3), p2.where(fisheye, 0))
            p1, p2, k4, k5, k6 = (term.masked_fill(fisheye, 0) for term in (p1, p2, k4, k5, k6))
        self.p1, self.p2 = p1, p2
        self.denominator = (one, k4, k5, k6) if coefficients.shape[-1] > 5 else (one,)

    def distort(self, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        """Return the distorted x and y, s = r², the radial gain and the gain's denominator."""
        s = torch.addcmul(x * x, y, y)
        denominator = _evaluate_polynomial(s, self.denominator)
        gain = _evaluate_polynomial(s, self.numerator) / denominator
        factor = gain.addcmul(self.p1, y, value=2).addcmul(self.p2, x, value=2)
        x, y = (x * factor).addcmul(self.p2, s), (y * factor).addcmul(self.p1, s)
        return x, y, s, gain, denominator


def _map_radius(points: Tensor, function: Callable[[Tensor], Tensor], mask: Tensor) -> Tensor:
    """Move `points` from radius r to `function(r)`, for the cameras in `mask`."""
    radius = points.square().sum(-1, keepdim=True).clamp(min=_MIN_RADIUS_SQUARED).sqrt()
    return torch.where(mask[..., None, None], points * (function(radius) / radius), points)


def distort(points: Tensor, coefficients: Tensor, fisheye: Tensor | None = None) -> Tensor:
    if fisheye is not None:
        points = _map_radius(points, torch.atan, fisheye)
    x, y, *_ = _Lens(coefficients, fisheye).distort(*points.unbind(-1))
    return torch.stack([x, y], dim=-1)


def undistort(points: Tensor, coefficients: Tensor, fisheye: Tensor | None = None) -> Tensor:
    """Invert `distort` by Newton's method, with the radial part's Jacobian."""
    lens = _Lens(coefficients, fisheye)
    # Each polynomial's derivative with respect to r, divided by r.
    numerator_slope, denominator_slope = (
        [2 * power * term for power, term in enumerate(terms) if power]
        for terms in (lens.numerator, lens.denominator)
    )
    x, y = target_x, target_y = points.unbind(-1)
    for _ in range(_UNDISTORT_STEP_COUNT):
        distorted_x, distorted_y, s, gain, denominator = lens.distort(x, y)
        slope = _evaluate_polynomial(s, numerator_slope)
        if denominator_slope:
            slope = (slope - gain * _evaluate_polynomial(s, denominator_slope)) / denominator
        error_x, error_y = distorted_x - target_x, distorted_y - target_y
        radial_derivative = gain.addcmul(s, slope).clamp(min=_MIN_RADIAL_DERIVATIVE)
        radial_step = slope * (x * error_x).addcmul(y, error_y) / radial_derivative
        x = x.addcdiv(radial_step * x - error_x, gain)
        y = y.addcdiv(radial_step * y - error_y, gain)
    points = torch.stack([x, y], dim=-1)
    if fisheye is None:
        return points
    return _map_radius(points, lambda angle: angle.clamp(max=_MAX_ANGLE).tan(), fisheye)


def compute_fold_radius_squared(coefficients: Tensor, fisheye: Tensor | None = None) -> Tensor:
    """Return the r², of shape (...), at which the distorted radius peaks or has a pole, or inf.

    Beyond it the model maps points from outside the field of view back into the image.
    """
    float64 = coefficients.detach().double()
    root = _find_fold(_Lens(float64.where(float64.abs() < torch.inf, 0), fisheye))
    if fisheye is not None:
        angle = root.sqrt()
        root = angle.tan().square().where(angle < math.pi / 2, torch.inf).where(fisheye, root)
    return root.to(coefficients.dtype)


def _find_fold(lens: _Lens) -> Tensor:
    """Return the first s at which r·g stops rising, for s = r² and g = Σ nᵢsⁱ / Σ dⱼsʲ."""
    numerator = torch.cat(lens.numerator, dim=-1)
    # d(r·g)/dr has the sign of Σ (1 + 2i − 2j) nᵢ dⱼ sⁱ⁺ʲ.
    factors = torch.arange(1, 2 * len(lens.numerator), 2, device=numerator.device)
    slope = factors * numerator
    if len(lens.denominator) == 1:
        return find_first_positive_root(slope)
    slope = pad(slope, (0, 3))
    for j, term in enumerate(lens.denominator[1:], 1):
        slope = slope + pad((factors - 2 * j) * numerator * term, (j, 3 - j))
    # No lens has both n₄ and a denominator, so the degree is at most 6.
    polynomials = slope[..., :7], pad(torch.cat(lens.denominator, dim=-1), (0, 3))
    return find_first_positive_root(torch.stack(polynomials, dim=-2)).amin(-1)
