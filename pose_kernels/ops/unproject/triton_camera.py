"""The camera model in Triton: parameters per grid and view, the projection, and its gradient."""

import triton
import triton.language as tl

from ..triton_math import split_index
from .triton_lens import (
    backpropagate_lens,
    compute_fisheye_fold_radius_squared,
    compute_fold_radius_squared,
    distort,
)

# Offsets into one projection's parameters. Matrices have rows of 4.
_TO_CAMERA = tl.constexpr(0)  # 3 rows, from (i, j, k, 1) counted from the grid's center
_TO_IMAGE = tl.constexpr(12)  # 2 rows, from distorted coordinates; each ends with the image's size
_TO_HEATMAP = tl.constexpr(20)  # likewise, to the heatmap
_LENS = tl.constexpr(28)  # 8 coefficients
_FOLD_RADIUS_SQUARED = tl.constexpr(36)
_IS_FISHEYE = tl.constexpr(37)
PROJECTION_PARAM_COUNT = tl.constexpr(40)


@triton.jit
def get_frame(frame_index: tl.tensor, grid: tl.tensor, frames: tl.tensor) -> tl.tensor:
    """The frame that a grid reads: -1 for padding, -2 if out of range."""
    if frame_index is None:
        frame = tl.where(frames == 1, 0, grid).to(tl.int64)
    else:
        frame = tl.load(frame_index + grid)
    return tl.where((frame < -1) | (frame >= frames), -2, frame)


@triton.jit
def _load_field(field: tl.tuple, index: tl.tuple, mask: tl.tensor) -> tl.tensor:
    """From a (tensor, strides) pair, in float64."""
    pointers = field[0]
    for dimension in tl.static_range(len(index)):
        pointers += index[dimension] * field[1][dimension]
    return tl.load(pointers, mask, 0).to(tl.float64)


@triton.jit
def write_projection_params(
    projections: tl.tensor,
    index: tl.tensor,
    geometry: tl.tuple,
    fisheye: tl.tuple,
    frame_index: tl.tensor,
    sizes: tl.tuple,
    LENS: tl.constexpr,
) -> None:
    """Composed in float64, so that a grid far from the world's origin loses no precision."""
    K, R, t, image_size, distortion, image_to_heatmap, center, spacing, rotation = geometry
    frames, views, height, width = sizes
    grid, view = split_index(index.to(tl.int64), views)
    frame = tl.maximum(get_frame(frame_index, grid, frames), 0)
    projection = projections + index.to(tl.int64) * PROJECTION_PARAM_COUNT
    row, column = tl.arange(0, 4)[:, None], tl.arange(0, 4)[None, :]

    step = _load_field(spacing, (grid, column) if len(spacing[1]) == 2 else (column,), column < 3)
    to_camera = tl.where(column == 3, _load_field(t, (frame, view, row), row < 3), 0)
    for world in tl.static_range(3):
        if rotation is None:
            axes = (column == world).to(tl.float64)
        else:
            axes = _load_field(rotation, (grid, world, column), column < 3)
        to_world = tl.where(column == 3, _load_field(center, (grid, world), True), axes * step)
        to_camera += _load_field(R, (frame, view, row, world), row < 3) * to_world
    tl.store(projection + _TO_CAMERA + row * 4 + column, to_camera, row < 3)

    to_pixel = _load_field(K, (frame, view, row, column), (row < 2) & (column < 3))
    pixels = _load_field(image_size, (frame, view, row), row < 2)
    cells = tl.where(row == 0, width, height).to(tl.float64)
    if image_to_heatmap is None:
        to_heatmap = to_pixel * cells / pixels
    else:
        to_heatmap = tl.where(
            column == 2, _load_field(image_to_heatmap, (frame, view, row, 2), row < 2), 0
        )
        for axis in tl.static_range(2):
            mapping = _load_field(image_to_heatmap, (frame, view, row, axis), row < 2)
            to_heatmap += mapping * _load_field(K, (frame, view, axis, column), column < 3)
    tl.store(
        projection + _TO_IMAGE + row * 4 + column, tl.where(column == 3, pixels, to_pixel), row < 2
    )
    tl.store(
        projection + _TO_HEATMAP + row * 4 + column,
        tl.where(column == 3, cells, to_heatmap),
        row < 2,
    )

    if LENS:
        slot = tl.arange(0, 8)
        coefficients = _load_field(distortion, (frame, view, slot), slot < LENS)
        tl.store(projection + _LENS + slot, coefficients)
        if fisheye is None:
            fold = compute_fold_radius_squared(coefficients, LENS == 8)
        else:
            is_fisheye = _load_field(fisheye, (frame, view), True)
            tl.store(projection + _IS_FISHEYE, is_fisheye)
            if is_fisheye != 0:
                fold = compute_fisheye_fold_radius_squared(coefficients)
            else:
                fold = compute_fold_radius_squared(coefficients, LENS == 8).to(tl.float64)
        tl.store(projection + _FOLD_RADIUS_SQUARED, fold)


@triton.jit
def _apply_affine(row: tl.tensor, point: tl.tuple) -> tl.tensor:
    total = tl.load(row + len(point))
    for axis in tl.static_range(len(point)):
        total += tl.load(row + axis) * point[axis]
    return total


@triton.jit
def _apply_transpose(column: tl.tensor, vector: tl.tuple) -> tl.tensor:
    total = tl.load(column) * vector[0]
    for row in tl.static_range(1, len(vector)):
        total += tl.load(column + 4 * row) * vector[row]
    return total


@triton.jit
def _locate_on_axis(
    x: tl.tensor, size: tl.tensor, OPTIONS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The coordinate to read at, and whether any of its pixels is inside the heatmap."""
    if OPTIONS.padding_mode == "border":
        x = tl.where(x < 0, 0, tl.where(x > size - 1, size - 1, x))
    if OPTIONS.mode == "nearest":
        # Adding this rounds to a whole number, ties to even.
        ROUND: tl.constexpr = 3 * 2.0**51 if x.dtype == tl.float64 else 3 * 2.0**22
        x = (x + ROUND) - ROUND
    return x, (x > -1) & (x < size)


@triton.jit
def project(projection: tl.tensor, voxel: tl.tuple, OPTIONS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A voxel's x, y on the heatmap, whether it is read there, and whether the view takes part."""
    to_camera = projection + _TO_CAMERA
    to_image, to_heatmap = projection + _TO_IMAGE, projection + _TO_HEATMAP
    depth = _apply_affine(to_camera + 8, voxel)
    a, b = _apply_affine(to_camera, voxel) / depth, _apply_affine(to_camera + 4, voxel) / depth
    is_projected = depth > 0
    if OPTIONS.coefficient_count:
        s = a * a + b * b
        is_projected &= s < tl.load(projection + _FOLD_RADIUS_SQUARED)
        a, b = distort(projection + _LENS, _is_fisheye(projection, OPTIONS), a, b, s, OPTIONS)
    u, v = _apply_affine(to_image, (a, b)), _apply_affine(to_image + 4, (a, b))
    x, y = _apply_affine(to_heatmap, (a, b)), _apply_affine(to_heatmap + 4, (a, b))
    if OPTIONS.padding_mode is None:
        seen = is_projected & (
            (u >= 0) & (u < tl.load(to_image + 3)) & (v >= 0) & (v < tl.load(to_image + 7))
        )
        seen &= (x > -1) & (x < tl.load(to_heatmap + 3)) & (y > -1) & (y < tl.load(to_heatmap + 7))
        takes_part = seen
    else:
        # A camera with an empty image only pads the rig.
        zeros = tl.zeros_like(x)
        takes_part = (zeros < tl.load(to_image + 3)) & (zeros < tl.load(to_image + 7))
        seen = is_projected & takes_part
    if OPTIONS.padding_mode is not None or OPTIONS.mode == "nearest":
        x, is_x_inside = _locate_on_axis(x, tl.load(to_heatmap + 3), OPTIONS)
        y, is_y_inside = _locate_on_axis(y, tl.load(to_heatmap + 7), OPTIONS)
        seen &= is_x_inside & is_y_inside
    return x, y, seen, takes_part


@triton.jit
def _is_fisheye(projection: tl.tensor, OPTIONS: tl.constexpr) -> tl.tensor:
    return tl.load(projection + _IS_FISHEYE) != 0 if OPTIONS.has_fisheye else False


@triton.jit
def backpropagate_projection(
    projection: tl.tensor,
    voxel: tl.tuple,
    position: tl.tuple,
    grad_position: tl.tuple,
    is_read: tl.tensor,
    OPTIONS: tl.constexpr,
) -> tuple[tuple, tuple]:
    """The derivative of `project`, as `backpropagate` in csrc/common/camera.h.

    Returns each voxel's gradient, and its terms of the projection's gradient in the order of
    geometry_gradients.py. Both are 0 unless `is_read`, whatever the other arguments hold there.
    """
    to_camera, to_heatmap = projection + _TO_CAMERA, projection + _TO_HEATMAP
    grad_x, grad_y = grad_position
    if OPTIONS.padding_mode == "border":
        x, y = position
        grad_x = tl.where((x > 0) & (x < tl.load(to_heatmap + 3) - 1), grad_x, 0)
        grad_y = tl.where((y > 0) & (y < tl.load(to_heatmap + 7) - 1), grad_y, 0)
    inverse = 1 / _apply_affine(to_camera + 8, voxel)
    a, b = _apply_affine(to_camera, voxel) * inverse, _apply_affine(to_camera + 4, voxel) * inverse
    grad_a = _apply_transpose(to_heatmap, (grad_x, grad_y))
    grad_b = _apply_transpose(to_heatmap + 1, (grad_x, grad_y))
    distorted_a, distorted_b, lens_terms = a, b, (tl.zeros_like(a),) * 8
    if OPTIONS.coefficient_count:
        lens, is_fisheye, s = projection + _LENS, _is_fisheye(projection, OPTIONS), a * a + b * b
        distorted_a, distorted_b = distort(lens, is_fisheye, a, b, s, OPTIONS)
        grad_a, grad_b, lens_terms = backpropagate_lens(
            lens, is_fisheye, a, b, s, grad_a, grad_b, OPTIONS
        )
    grad_a, grad_b = grad_a * inverse, grad_b * inverse
    in_camera = grad_a, grad_b, -(grad_a * a + grad_b * b)
    grad_voxel = (
        _apply_transpose(to_camera, in_camera),
        _apply_transpose(to_camera + 1, in_camera),
        _apply_transpose(to_camera + 2, in_camera),
    )
    terms = _backpropagate_affine(in_camera, voxel) + lens_terms
    terms += _backpropagate_affine((grad_x, grad_y), (distorted_a, distorted_b))
    return _mask_each(grad_voxel, is_read), _mask_each(terms, is_read)


@triton.jit
def _backpropagate_affine(grad_rows: tl.tuple, point: tl.tuple) -> tuple:
    """The gradient of the rows that `_apply_affine` applied to `point`, entry by entry."""
    terms = ()
    for row in tl.static_range(len(grad_rows)):
        for axis in tl.static_range(len(point)):
            terms += (grad_rows[row] * point[axis],)  # type: ignore[assignment]
        terms += (grad_rows[row],)  # type: ignore[assignment]
    return terms


@triton.jit
def _mask_each(values: tl.tuple, mask: tl.tensor) -> tuple:
    masked = ()
    for index in tl.static_range(len(values)):
        masked += (tl.where(mask, values[index], 0),)  # type: ignore[assignment]
    return masked
