"""render_heatmaps' Triton kernels. A program keeps a tile of one heatmap in registers while it
goes through the people, so exponentials are taken only along the tile's edges.
"""

import triton
import triton.language as tl

from ..triton_math import split_index, store, to_accumulator
from .reference import TAIL_SIGMAS

_TAIL_SIGMAS = tl.constexpr(TAIL_SIGMAS)


@triton.jit
def _compute_offsets(pixels: tl.tensor, center: tl.tensor, sigma: tl.tensor) -> tl.tensor:
    return (pixels.to(center.dtype) - center) / sigma


@triton.jit
def _evaluate_profile(pixels: tl.tensor, center: tl.tensor, sigma: tl.tensor) -> tl.tensor:
    offsets = _compute_offsets(pixels, center, sigma)
    squared = offsets * offsets
    return tl.where(squared < _TAIL_SIGMAS * _TAIL_SIGMAS, tl.exp(-0.5 * squared), 0)


@triton.jit
def _load_gaussian(
    keypoints: tl.tensor,
    sigmas: tl.tensor | None,
    sigma: tl.tensor,
    person: tl.tensor,
    joint: tl.tensor,
    joints: tl.tensor,
    JOINT_SIGMAS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return x, y, sigma and the peak, which is 0 for an invalid confidence or sigma.

    `person` is an index into (B, V, N). A center that is not finite has a profile of 0 by itself.
    """
    index = person * joints + joint
    point = keypoints + index * 3
    center_x, center_y = to_accumulator(tl.load(point)), to_accumulator(tl.load(point + 1))
    confidence = to_accumulator(tl.load(point + 2))
    if sigmas is None:
        sigma_value = tl.full((), sigma, confidence.dtype)
    else:
        sigma_value = tl.load(sigmas + (index if JOINT_SIGMAS else person))
    is_valid = (confidence > 0) & (confidence < float("inf")) & (sigma_value > 0)
    return center_x, center_y, sigma_value, tl.where(is_valid, confidence, 0)


@triton.jit
def _evaluate_gaussian(gaussian: tl.tuple, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    center_x, center_y, sigma, peak = gaussian
    return peak * _evaluate_profile(y, center_y, sigma) * _evaluate_profile(x, center_x, sigma)


@triton.jit(do_not_specialize=["people"])
def render_heatmaps_kernel(
    heatmaps: tl.tensor,
    keypoints: tl.tensor,
    sigmas: tl.tensor | None,
    sigma: tl.float64,
    people: tl.tensor,
    joints: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    JOINT_SIGMAS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rest, tile_x = split_index(tl.program_id(0), tl.cdiv(width, COLUMNS))
    heatmap, tile_y = split_index(rest, tl.cdiv(height, ROWS))
    view, joint = split_index(heatmap, joints)
    x = tile_x * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    y = tile_y * ROWS + tl.arange(0, ROWS)[:, None]

    accumulator_dtype: tl.constexpr = (
        tl.float64 if heatmaps.dtype.element_ty == tl.float64 else tl.float32
    )
    values = tl.zeros((ROWS, COLUMNS), accumulator_dtype)
    person = view.to(tl.int64) * people
    end = person + people
    while person < end:
        gaussian = _load_gaussian(keypoints, sigmas, sigma, person, joint, joints, JOINT_SIGMAS)
        values = tl.maximum(values, _evaluate_gaussian(gaussian, x, y))
        person += 1
    pixels = heatmaps + (heatmap.to(tl.int64) * height + y) * width + x
    store(pixels, values, (y < height) & (x < width))


@triton.jit
def _compute_support(
    center: tl.tensor, sigma: tl.tensor, peak: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The begin and end of the pixels of an axis outside which the Gaussian is 0."""
    is_valid, radius = (peak > 0) & (tl.abs(center) < float("inf")), _TAIL_SIGMAS * sigma
    begin = tl.where(is_valid, tl.ceil(center - radius), 0)
    end = tl.where(is_valid, tl.floor(center + radius) + 1, 0)
    return _clamp_to_index(begin, length), _clamp_to_index(end, length)


@triton.jit
def _clamp_to_index(pixel: tl.tensor, length: tl.tensor) -> tl.tensor:
    is_inside = pixel < length
    return tl.where(is_inside, tl.where(is_inside & (pixel > 0), pixel, 0).to(tl.int32), length)


@triton.jit(do_not_specialize=["people", "views", "frame_stride", "view_stride", "joint_stride"])
def render_heatmaps_backward_kernel(
    grad: tl.tensor,
    grad_keypoints: tl.tensor,
    grad_sigmas: tl.tensor,
    keypoints: tl.tensor,
    sigmas: tl.tensor | None,
    sigma: tl.float64,
    people: tl.tensor,
    joints: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    views: tl.tensor,
    frame_stride: tl.tensor,
    view_stride: tl.tensor,
    joint_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    JOINT_SIGMAS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program per keypoint, which reads `grad` only inside that keypoint's box. The sums are
    those of csrc/render_heatmaps/gaussian.h."""
    person, joint = split_index(tl.program_id(0), joints)
    image = person // people
    frame, view = split_index(image, views)
    grad += frame.to(tl.int64) * frame_stride + view.to(tl.int64) * view_stride
    grad += joint.to(tl.int64) * joint_stride
    person, first_person = person.to(tl.int64), image.to(tl.int64) * people
    gaussian = _load_gaussian(keypoints, sigmas, sigma, person, joint, joints, JOINT_SIGMAS)
    center_x, center_y, sigma_value, peak = gaussian
    begin_x, end_x = _compute_support(center_x, sigma_value, peak, width)
    top, end_y = _compute_support(center_y, sigma_value, peak, height)

    zeros = tl.zeros((ROWS, COLUMNS), peak.dtype)
    sum_x, sum_y, sum_confidence, sum_sigma = zeros, zeros, zeros, zeros
    while top < end_y:
        y = top + tl.arange(0, ROWS)[:, None]
        left = begin_x
        while left < end_x:
            x = left + tl.arange(0, COLUMNS)[None, :]
            offsets = y.to(tl.int64) * row_stride + x.to(tl.int64) * column_stride
            is_inside = (y < end_y) & (x < end_x)
            upstream = to_accumulator(tl.load(grad + offsets, is_inside, 0))
            # A value becomes 0 where another person has the maximum.
            values = tl.where(is_inside, _evaluate_gaussian(gaussian, x, y), 0)
            other = first_person
            while other < first_person + people:
                other_gaussian = _load_gaussian(
                    keypoints, sigmas, sigma, other, joint, joints, JOINT_SIGMAS
                )
                if (other != person) & _intersects_tile(other_gaussian, left, top, ROWS, COLUMNS):
                    others = _evaluate_gaussian(other_gaussian, x, y)
                    is_hidden = others >= values if other < person else others > values
                    values = tl.where(is_hidden, 0, values)
                other += 1
            profile_x = _evaluate_profile(x, center_x, sigma_value)
            profile_y = _evaluate_profile(y, center_y, sigma_value)
            terms = tl.where(values > 0, upstream * (profile_y * profile_x), 0)
            # Offsets outside the box may be infinite.
            u = tl.where(profile_x > 0, _compute_offsets(x, center_x, sigma_value), 0)
            v = tl.where(profile_y > 0, _compute_offsets(y, center_y, sigma_value), 0)
            sum_x += terms * u
            sum_y += terms * v
            sum_confidence += terms
            sum_sigma += terms * (u * u + v * v)
            left += COLUMNS
        top += ROWS

    index, divisor = tl.program_id(0).to(tl.int64), tl.where(peak > 0, sigma_value, 1)
    store(grad_keypoints + index * 3, tl.sum(sum_x) * peak / divisor, None)
    store(grad_keypoints + index * 3 + 1, tl.sum(sum_y) * peak / divisor, None)
    store(grad_keypoints + index * 3 + 2, tl.sum(sum_confidence), None)
    tl.store(grad_sigmas + index, tl.sum(sum_sigma) * peak / divisor)


@triton.jit
def _intersects_tile(
    gaussian: tl.tuple, left: tl.tensor, top: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """False only if `gaussian` is 0 throughout the tile."""
    center_x, center_y, sigma, peak = gaussian
    distance_x = tl.abs(center_x - (left + COLUMNS // 2)) - COLUMNS // 2
    distance_y = tl.abs(center_y - (top + ROWS // 2)) - ROWS // 2
    return (peak > 0) & (distance_x <= _TAIL_SIGMAS * sigma) & (distance_y <= _TAIL_SIGMAS * sigma)
