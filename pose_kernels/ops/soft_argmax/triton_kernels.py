"""soft_argmax's Triton kernels.

In either layout the logits are matrices with X rows: contiguous, one per volume with Y·Z columns;
channels-last, one per grid with Y·Z·C columns. A program walks down a span of columns, so reads are
coalesced, and y, z and the channel are computed once per column. Coordinates count from the
grid's center, and the summary is laid out as in csrc/soft_argmax/softmax_state.h.

With `AXES` = 2 a volume is a heatmap of H × 1 × W, and the result has its z and x, in that order.
"""

import triton
import triton.language as tl

from ..triton_math import split_index, store, to_accumulator


@triton.jit
def _load_beta(beta: tl.tensor, beta_pointer: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.full((), beta, dtype) if beta_pointer is None else tl.load(beta_pointer).to(dtype)


@triton.jit
def _compute_column_offsets(
    size_x: tl.tensor, plane: tl.tensor, interleaved: tl.tensor, SPAN: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's columns: their offsets and pitch, mask, volume, and index in the y-z plane."""
    columns = tl.cast(plane, tl.int64) * interleaved
    matrix, span = split_index(tl.program_id(0), tl.cdiv(plane * interleaved, SPAN))
    column = span * SPAN + tl.arange(0, SPAN)
    voxel, channel = split_index(column, interleaved)
    matrix = matrix.to(tl.int64)
    offset = matrix * size_x * columns + column
    return offset, columns, column < columns, matrix * interleaved + channel, voxel


@triton.jit
def _init_softmax_state(
    shape: tl.constexpr, accumulator_dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the initial `(max_logit, zeros)`. `max_logit` is the lowest finite value, not -inf, so
    that `exp(logit - max_logit)` is 0 for a masked voxel, not NaN."""
    lowest: tl.constexpr = (
        -1.7976931348623157e308 if accumulator_dtype == tl.float64 else -3.4028234663852886e38
    )
    return tl.full(shape, lowest, accumulator_dtype), tl.zeros(shape, accumulator_dtype)


@triton.jit
def _rescale_weights(
    max_logit: tl.tensor,
    sum_exp: tl.tensor,
    new_max: tl.tensor,
    weights: tl.tensor,
    beta: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Add `weights` along axis 0. Return the new `sum_exp`, then the old one and `weights`, each
    divided by it."""
    old_weight = sum_exp * tl.exp(beta * (max_logit - new_max))
    sum_exp = old_weight + tl.sum(weights, 0)
    inverse = 1 / tl.where(sum_exp > 0, sum_exp, 1)
    return sum_exp, old_weight * inverse, weights * inverse


@triton.jit
def _update_mean_variance(
    mean: tl.tensor,
    variance: tl.tensor,
    old_weight: tl.tensor,
    new_weights: tl.tensor,
    coordinates: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Chan's update of one axis: unlike sums of squares, it keeps a sharp peak's variance."""
    new_mean = old_weight * mean + tl.sum(new_weights * coordinates, 0)
    # A second step takes out the rounding of the first, which grows with the coordinate.
    new_mean += old_weight * (mean - new_mean) + tl.sum(new_weights * (coordinates - new_mean), 0)
    added_variance = tl.sum(new_weights * (coordinates - new_mean) * (coordinates - new_mean), 0)
    return new_mean, old_weight * (
        variance + (mean - new_mean) * (mean - new_mean)
    ) + added_variance


@triton.jit
def soft_argmax_reduce_columns_kernel(
    logits: tl.tensor,
    states: tl.tensor,
    beta: tl.float64,
    beta_pointer: tl.tensor,
    size_x: tl.tensor,
    size_y: tl.tensor,
    size_z: tl.tensor,
    interleaved: tl.tensor,
    STATS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    accumulator_dtype: tl.constexpr = states.dtype.element_ty
    plane = size_y * size_z
    offset, pitch, inside, volume, voxel = _compute_column_offsets(size_x, plane, interleaved, SPAN)
    beta = _load_beta(beta, beta_pointer, accumulator_dtype)
    max_logit, zero = _init_softmax_state((SPAN,), accumulator_dtype)
    sum_exp, mean, variance, max_count = zero, zero, zero, zero
    for first in range(0, size_x, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        present = (row < size_x) & inside
        values = to_accumulator(tl.load(logits + offset + row * pitch, present, -float("inf")))
        new_max = tl.maximum(max_logit, tl.max(values, 0))
        weights = tl.exp(beta * (values - new_max))
        sum_exp, old_weight, new_weights = _rescale_weights(
            max_logit, sum_exp, new_max, weights, beta
        )
        mean, variance = _update_mean_variance(
            mean, variance, old_weight, new_weights, row.to(accumulator_dtype) - (size_x - 1) * 0.5
        )
        max_count = tl.where(max_logit == new_max, max_count, 0) + tl.sum(
            (values == new_max).to(accumulator_dtype), 0
        )
        max_logit = new_max
    target = states + volume * (5 if STATS else 3) * plane + voxel
    tl.store(target, max_logit, inside)
    tl.store(target + plane, sum_exp, inside)
    tl.store(target + 2 * plane, mean, inside)
    if STATS:
        tl.store(target + 3 * plane, variance, inside)
        tl.store(target + 4 * plane, max_count, inside)


@triton.jit
def _stack_axes(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    axis = tl.arange(0, 4)
    return tl.where(axis == 0, x, tl.where(axis == 1, y, z))


@triton.jit(do_not_specialize=["channels", "size_x"])
def soft_argmax_merge_columns_kernel(
    states: tl.tensor,
    result: tl.tensor,
    summary: tl.tensor,
    center: tl.tensor,
    spacing: tl.tensor,
    spacing_grid_stride: tl.tensor | None,
    rotation: tl.tensor,
    beta: tl.float64,
    beta_pointer: tl.tensor,
    channels: tl.tensor,
    size_x: tl.tensor,
    size_y: tl.tensor,
    size_z: tl.tensor,
    SPACING_STRIDE: tl.constexpr,
    AXES: tl.constexpr,
    STATS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    accumulator_dtype: tl.constexpr = states.dtype.element_ty
    volume, plane = tl.program_id(0).to(tl.int64), size_y * size_z
    beta = _load_beta(beta, beta_pointer, accumulator_dtype)
    max_logit, zero = _init_softmax_state((), accumulator_dtype)
    sum_exp, max_count, x, y, z, var_x, var_y, var_z = (
        zero,
        zero,
        zero,
        zero,
        zero,
        zero,
        zero,
        zero,
    )
    for first in range(0, plane, BLOCK):
        voxel = first + tl.arange(0, BLOCK)
        source, inside = states + volume * (5 if STATS else 3) * plane + voxel, voxel < plane
        max_logits = tl.load(source, inside, -float("inf"))
        sums_exp, means = tl.load(source + plane, inside, 0), tl.load(source + 2 * plane, inside, 0)
        new_max = tl.maximum(max_logit, tl.max(max_logits, 0))
        weights = sums_exp * tl.exp(beta * (max_logits - new_max))
        sum_exp, old_weight, new_weights = _rescale_weights(
            max_logit, sum_exp, new_max, weights, beta
        )
        index_y, index_z = split_index(voxel, size_z)
        x, var_x = _update_mean_variance(x, var_x, old_weight, new_weights, means)
        y, var_y = _update_mean_variance(
            y, var_y, old_weight, new_weights, index_y.to(accumulator_dtype) - (size_y - 1) * 0.5
        )
        z, var_z = _update_mean_variance(
            z, var_z, old_weight, new_weights, index_z.to(accumulator_dtype) - (size_z - 1) * 0.5
        )
        if STATS:
            var_x += tl.sum(new_weights * tl.load(source + 3 * plane, inside, 0), 0)
            tied = tl.load(source + 4 * plane, inside & (max_logits == new_max), 0)
            max_count = tl.where(max_logit == new_max, max_count, 0) + tl.sum(tied, 0)
        max_logit = new_max

    axis, grid = tl.arange(0, 4), volume // channels
    is_axis = axis < 3
    nan_if_invalid = tl.where(
        sum_exp > 0, zero, float("nan")
    )  # all masked, or a NaN among the logits
    mean = _stack_axes(x, y, z)
    tl.store(summary + volume * 9, max_logit)
    tl.store(summary + volume * 9 + 1, sum_exp + nan_if_invalid)
    tl.store(summary + volume * 9 + 2 + axis, mean, is_axis)
    variance = _stack_axes(var_x, var_y, var_z) if STATS else tl.zeros((4,), accumulator_dtype)
    tl.store(summary + volume * 9 + 5 + axis, variance, is_axis)
    tl.store(summary + volume * 9 + 8, max_count)

    if spacing_grid_stride is not None:
        spacing += grid * spacing_grid_stride
    if center is None:
        origin, step = (_stack_axes(size_x, size_y, size_z) - 1) * 0.5, 1.0
    else:
        origin, step = (
            tl.load(center + grid * 3 + axis, is_axis),
            tl.load(spacing + axis * SPACING_STRIDE, is_axis, 0),
        )
    offset = (mean + nan_if_invalid) * step
    if rotation is not None:
        entry = rotation + grid * 9 + axis[:, None] * 3 + axis
        offset = tl.sum(tl.load(entry, is_axis[:, None] & is_axis, 0) * offset, 1)
    target, column = result + volume * (2 * AXES + 2 if STATS else AXES), axis
    if AXES == 2:
        column, is_axis = 1 - axis // 2, axis % 2 == 0
    tl.store(target + column, origin + offset, is_axis)
    if STATS:
        tl.store(target + AXES, 1 / (sum_exp + nan_if_invalid))
        tl.store(target + (AXES + 1) + column, (variance + nan_if_invalid) * step * step, is_axis)
        tl.store(
            target + (2 * AXES + 1),
            tl.where(max_logit == float("inf"), max_logit, beta * max_logit + tl.log(sum_exp)),
        )


@triton.jit
def _load_grad_coefficients(
    summary: tl.tensor,
    grad: tl.tensor,
    spacing: tl.tensor,
    rotation: tl.tensor,
    grid: tl.tensor,
    AXIS: tl.constexpr,
    SPACING_STRIDE: tl.constexpr,
    AXES: tl.constexpr,
    STATS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Along an axis the gradient is constant + delta · (linear + quadratic · delta)."""
    accumulator_dtype: tl.constexpr = summary.dtype.element_ty
    step = (
        1.0 if spacing is None else tl.load(spacing + AXIS * SPACING_STRIDE).to(accumulator_dtype)
    )
    column: tl.constexpr = 1 - AXIS // 2 if AXES == 2 else AXIS
    if rotation is None:
        grad_mean = tl.load(grad + column)
    else:
        grad_mean = tl.load(grad) * tl.load(rotation + grid * 9 + AXIS).to(accumulator_dtype)
        for world in tl.static_range(1, 3):
            grad_mean += tl.load(grad + world) * tl.load(rotation + grid * 9 + world * 3 + AXIS).to(
                accumulator_dtype
            )
    quadratic, constant = 0.0, 0.0
    if STATS:
        quadratic = tl.load(grad + (AXES + 1) + column) * step * step
        constant = -quadratic * tl.load(summary + 5 + AXIS)
    return tl.load(summary + 2 + AXIS), constant, grad_mean * step, quadratic


@triton.jit
def _eval_grad_polynomial(coefficients: tl.tuple, index: tl.tensor, size: tl.tensor) -> tl.tensor:
    mean, constant, linear, quadratic = coefficients
    delta = index.to(mean.dtype) - (size - 1) * 0.5 - mean
    return constant + delta * (linear + quadratic * delta)


@triton.jit(do_not_specialize=["channels"])
def soft_argmax_backward_kernel(
    logits: tl.tensor,
    grad_logits: tl.tensor,
    summary: tl.tensor,
    grad: tl.tensor,
    spacing: tl.tensor,
    spacing_grid_stride: tl.tensor | None,
    rotation: tl.tensor,
    channels: tl.tensor,
    beta: tl.float64,
    beta_pointer: tl.tensor,
    size_x: tl.tensor,
    size_y: tl.tensor,
    size_z: tl.tensor,
    interleaved: tl.tensor,
    SPACING_STRIDE: tl.constexpr,
    AXES: tl.constexpr,
    STATS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    offset, pitch, inside, volume, voxel = _compute_column_offsets(
        size_x, size_y * size_z, interleaved, SPAN
    )
    beta = _load_beta(beta, beta_pointer, summary.dtype.element_ty)
    summary += volume * 9
    grad += volume * (2 * AXES + 2 if STATS else AXES)
    grid = (tl.min(volume, 0) // channels).to(tl.int64)
    if spacing_grid_stride is not None:
        spacing += grid * spacing_grid_stride
    max_logit, sum_exp = tl.load(summary), tl.load(summary + 1)
    scale = beta / sum_exp
    y, z = split_index(voxel, size_z)
    column_term = 0.0
    if AXES == 3:
        coefficients_y = _load_grad_coefficients(
            summary, grad, spacing, rotation, grid, 1, SPACING_STRIDE, AXES, STATS
        )
        column_term = _eval_grad_polynomial(coefficients_y, y, size_y)
    coefficients_z = _load_grad_coefficients(
        summary, grad, spacing, rotation, grid, 2, SPACING_STRIDE, AXES, STATS
    )
    column_term += _eval_grad_polynomial(coefficients_z, z, size_z)
    coefficients_x = _load_grad_coefficients(
        summary, grad, spacing, rotation, grid, 0, SPACING_STRIDE, AXES, STATS
    )
    if STATS:
        column_term += tl.load(grad + (2 * AXES + 1)) - tl.load(grad + AXES) / sum_exp
        # The peak's gradient is divided evenly among the logits that equal max_logit.
        grad_at_max = tl.load(grad + AXES) / tl.load(summary + 8)
    for first in range(0, size_x, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        present = (row < size_x) & inside
        shifted = to_accumulator(tl.load(logits + offset + row * pitch, present, 0)) - max_logit
        gradient = tl.exp(beta * shifted) * (
            column_term + _eval_grad_polynomial(coefficients_x, row, size_x)
        )
        if STATS:
            gradient += tl.where(shifted == 0, grad_at_max, 0)
        store(grad_logits + offset + row * pitch, gradient * scale, present)
