"""soft_argmax and soft_argmax_2d, which share their kernels: the public functions and torch ops."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from ...geometry import VoxelGrid
from ..backends import get_backend
from ..checks import (
    check_grid,
    check_input,
    check_tensor,
    check_type,
    get_accumulator_dtype,
    needs_grad,
)
from ..dispatch import ForwardOperator, Operator, Outputs
from ..dynamic_numbers import is_dynamic_number, to_positive_tensor
from ..kernel import Kernel, fill_zeros, require_contiguous
from ..torch_internals import register_namedtuple
from . import reference

# The kernels' result is (P, C, D) positions, or with stats (P, C, 2·D + 2): position, peak,
# variance, logsumexp. Their (P, C, 9) summary for backward is in csrc/soft_argmax/softmax_state.h.
_RESULT_COLUMNS = {2: (2, 1, 2, 1), 3: (3, 1, 3, 1)}
_SUMMARY_SIZE = 9


class SoftArgmaxStats(NamedTuple):
    """Attributes:
    peak: (P, C) the largest probability.
    variance: (P, C, 3) along the grid's axes, in squared output units.
    logsumexp: (P, C) of beta · logits.

    From `soft_argmax_2d` they are (...), (..., 2) along x and y, and (...).
    """

    peak: Tensor
    variance: Tensor
    logsumexp: Tensor


register_namedtuple(SoftArgmaxStats, serialized_type_name="pose_kernels.SoftArgmaxStats")


@overload
def soft_argmax(
    logits: Tensor,
    grid: VoxelGrid | None = ...,
    *,
    beta: float = ...,
    return_stats: Literal[False] = ...,
) -> Tensor: ...
@overload
def soft_argmax(
    logits: Tensor, grid: VoxelGrid | None = ..., *, beta: float = ..., return_stats: Literal[True]
) -> tuple[Tensor, SoftArgmaxStats]: ...
@overload
def soft_argmax(
    logits: Tensor, grid: VoxelGrid | None = ..., *, beta: float = ..., return_stats: bool
) -> Tensor | tuple[Tensor, SoftArgmaxStats]: ...
def soft_argmax(
    logits: Tensor, grid: VoxelGrid | None = None, *, beta: float = 1.0, return_stats: bool = False
) -> Tensor | tuple[Tensor, SoftArgmaxStats]:
    """The mean position in each volume under softmax(beta · logits).

    Values in [0, 1] at beta 1 give an almost even softmax, and so the grid's centre. For
    heatmap-like volumes use a beta of about 100.

    Args:
        logits: (P, C, X, Y, Z). -inf masks a voxel; a volume that is all masked gives NaN.
        grid: P grids of that shape. Without one, positions are voxel indices.
        beta: a positive number. To learn it, multiply the logits instead.
        return_stats: also return `SoftArgmaxStats`, from the same pass and differentiable.

    Returns:
        (P, C, 3) positions, float32 for half-precision logits; or `(positions, stats)`.
    """
    check_type("logits", logits, Tensor)
    beta_tensor, beta = _convert_beta(beta, logits)
    if grid is None:
        inputs = Inputs(logits, None, None, None, beta_tensor, beta, return_stats, None)
    else:
        check_type("grid", grid, VoxelGrid)
        center, spacing, rotation = grid.center, grid.spacing, grid.rotation
        inputs = Inputs(
            logits, center, spacing, rotation, beta_tensor, beta, return_stats, grid.shape
        )
        if needs_grad(center, spacing, rotation):
            # The kernels give the grid no gradient, so autograd maps their indices to the world.
            _forward.check(inputs)
            without_grid = inputs._replace(center=None, spacing=None, rotation=None)
            return _map_to_world(_compute_statistics(_forward, without_grid, None), grid)
    return _compute_statistics(_forward, inputs, grid)


@overload
def soft_argmax_2d(
    logits: Tensor, beta: float = ..., return_stats: Literal[False] = ...
) -> Tensor: ...
@overload
def soft_argmax_2d(
    logits: Tensor, beta: float = ..., *, return_stats: Literal[True]
) -> tuple[Tensor, SoftArgmaxStats]: ...
@overload
def soft_argmax_2d(
    logits: Tensor, beta: float = ..., return_stats: bool = ...
) -> Tensor | tuple[Tensor, SoftArgmaxStats]: ...
def soft_argmax_2d(
    logits: Tensor, beta: float = 1.0, return_stats: bool = False
) -> Tensor | tuple[Tensor, SoftArgmaxStats]:
    """The mean position in each heatmap under softmax(beta · logits).

    Values in [0, 1] at beta 1 give an almost even softmax, and so the heatmap's centre. For
    heatmaps like those of `render_heatmaps` use a beta of about 100.

    Args:
        logits: (..., H, W). -inf masks a pixel; a heatmap that is all masked gives NaN.
        beta: a positive number. To learn it, multiply the logits instead.
        return_stats: also return `SoftArgmaxStats`, from the same pass and differentiable.

    Returns:
        (..., 2) as x (the column) and y (the row) in heatmap pixels, whose centres are whole
        coordinates; float32 for half-precision logits. With `return_stats`, `(positions, stats)`.
    """
    check_type("logits", logits, Tensor)
    if logits.ndim != 4:
        return _compute_for_any_rank(logits, beta, return_stats)
    beta_tensor, beta = _convert_beta(beta, logits)
    inputs = Inputs(logits, None, None, None, beta_tensor, beta, return_stats, None)
    return _compute_statistics(_forward_2d, inputs, None)


class Inputs(NamedTuple):
    """What every back end receives, checked, with any strides. csrc reads it in this order."""

    logits: Tensor  # (P, C, X, Y, Z), or (P, C, H, W) with no grid
    center: Tensor | None
    spacing: Tensor | None
    rotation: Tensor | None
    beta_tensor: Tensor | None  # a float64 scalar, which replaces beta
    beta: float
    stats: bool
    grid_shape: Sequence[int] | None

    def list_logits_to_copy(self) -> list[str]:
        """For `require_contiguous`: logits are read in place if they are in `get_dense_format`."""
        return ["logits"] if get_dense_format(self.logits) == torch.contiguous_format else []


class BackwardInputs(NamedTuple):
    grad: Tensor
    summary: Tensor
    inputs: Inputs


type _Result = Tensor | tuple[Tensor, SoftArgmaxStats]


def _convert_beta(beta: float, logits: Tensor) -> tuple[Tensor | None, float]:
    """Return `Inputs.beta_tensor` and `Inputs.beta`."""
    if isinstance(beta, Tensor):
        raise TypeError("beta must be a number, not a tensor: to learn it, multiply the logits")
    if is_dynamic_number(beta):
        return to_positive_tensor("beta", beta, logits, torch.float64), 1.0
    return None, beta


def _compute_for_any_rank(logits: Tensor, beta: float, return_stats: bool) -> _Result:
    """`soft_argmax_2d` of a 4-D view. The last leading dimension may be channels-last."""
    if logits.ndim < 2:
        raise ValueError(f"logits must have shape (..., H, W), got {tuple(logits.shape)}")
    heatmaps = logits.flatten(0, -4) if logits.ndim > 4 else logits[(None,) * (4 - logits.ndim)]
    result, shape = soft_argmax_2d(heatmaps, beta, return_stats), logits.shape[:-2]
    if isinstance(result, Tensor):
        return result.view(*shape, 2)
    positions, (peak, variance, logsumexp) = result
    stats = SoftArgmaxStats(peak.view(shape), variance.view(*shape, 2), logsumexp.view(shape))
    return positions.view(*shape, 2), stats


def _compute_statistics(forward: "_Forward", inputs: Inputs, grid: VoxelGrid | None) -> _Result:
    outputs = forward.call(get_backend(), inputs)
    if outputs is None:
        beta = inputs.beta if inputs.beta_tensor is None else inputs.beta_tensor
        function = reference.soft_argmax_2d if inputs.logits.ndim == 4 else reference.soft_argmax
        positions, *statistics = function(inputs.logits, beta)
        result = (positions, SoftArgmaxStats(*statistics)) if inputs.stats else positions
        return result if grid is None else _map_to_world(result, grid)
    if not inputs.stats:
        return outputs[0]
    columns = _RESULT_COLUMNS[inputs.logits.ndim - 2]
    # Tensors of their own, which callers may view or write.
    parts: Any = torch.split_with_sizes_copy(outputs[0], columns, -1)  # type: ignore[func-returns-value]
    positions, peak, variance, logsumexp = parts
    return positions, SoftArgmaxStats(peak.squeeze(-1), variance, logsumexp.squeeze(-1))


def _map_to_world(result: _Result, grid: VoxelGrid) -> _Result:
    """From voxel indices to the grid's units."""
    indices, stats = (result, None) if isinstance(result, Tensor) else result
    grid = grid.to(torch.promote_types(grid.dtype, indices.dtype))
    positions = grid.to_world(indices).to(indices.dtype)
    if stats is None:
        return positions
    variance = (stats.variance * grid.spacing.square()[..., None, :]).to(indices.dtype)
    return positions, SoftArgmaxStats(stats.peak, variance, stats.logsumexp)


def get_dense_format(logits: Tensor) -> torch.memory_format:
    """The layout that the kernels work in, and that the gradient has."""
    last = torch.channels_last if logits.ndim == 4 else torch.channels_last_3d
    if not logits.is_contiguous() and logits.is_contiguous(memory_format=last):
        return last
    return torch.contiguous_format


def _get_output_shapes(inputs: Inputs) -> list[tuple[int, ...]]:
    """Of the result and of the summary."""
    axis_count = inputs.logits.ndim - 2
    result_size = sum(_RESULT_COLUMNS[axis_count]) if inputs.stats else axis_count
    return [(*inputs.logits.shape[:2], size) for size in (result_size, _SUMMARY_SIZE)]


class _Forward(ForwardOperator[Inputs]):
    """Args:
    axis_names: of the dimensions of `logits` after P and C, for error messages.
    """

    def __init__(self, op: str, axis_names: Sequence[str]) -> None:
        super().__init__(op, Inputs, differentiable=["logits"], output_count=2)
        self._axis_names, self._backward_op = axis_names, _Backward(self)

    def check(self, inputs: Inputs) -> None:
        logits, center, grid_shape = inputs.logits, inputs.center, inputs.grid_shape
        check_input("logits", logits, "P", "C", *self._axis_names)
        count, _, *sizes = logits.shape
        if grid_shape is not None and sizes != list(grid_shape):
            raise ValueError(
                f"logits have shape {tuple(logits.shape)}, "
                f"but the grid's shape is {tuple(grid_shape)}"
            )
        if math.prod(sizes) == 0:
            names = ", ".join(self._axis_names)
            raise ValueError(f"logits must have a positive ({names}), got {tuple(sizes)}")
        if logits.ndim == 4 and center is not None:
            raise ValueError(f"{self.op} takes no grid")
        if not 0 < inputs.beta < math.inf:
            raise ValueError(f"beta must be positive and finite, got {inputs.beta}")
        check_tensor("beta", inputs.beta_tensor, logits.device, (torch.float64,), ())
        if (center is None) != (inputs.spacing is None) or (
            center is None and inputs.rotation is not None
        ):
            raise ValueError("a grid needs both a center and a spacing")
        check_grid(center, inputs.spacing, inputs.rotation, count, logits.device)

    def allocate(self, inputs: Inputs) -> Outputs:
        dtype = get_accumulator_dtype(inputs.logits.dtype)
        return [inputs.logits.new_empty(shape, dtype=dtype) for shape in _get_output_shapes(inputs)]

    def select_kernel(self, module: ModuleType, inputs: Inputs) -> Kernel:
        return fill_zeros if inputs.logits.numel() == 0 else module.plan_forward(inputs)

    def get_saved_output(self, inputs: Inputs, output: tuple[Tensor, Tensor]) -> Tensor:
        _, summary = output
        return summary

    def differentiate(
        self, backend: str, inputs: Inputs, saved: Any, grad: Tensor, needed: Sequence[bool]
    ) -> Outputs:
        return [self._backward_op.call(backend, BackwardInputs(grad, saved, inputs))]


class _Backward(Operator[BackwardInputs]):
    def __init__(self, forward: _Forward) -> None:
        super().__init__(forward.op, f"{forward.op}_backward", BackwardInputs, output_count=1)
        self._forward_op = forward

    def check(self, call: BackwardInputs) -> None:
        self._forward_op.check(call.inputs)
        logits, (result_shape, summary_shape) = call.inputs.logits, _get_output_shapes(call.inputs)
        dtypes = (get_accumulator_dtype(logits.dtype),)
        check_tensor("grad", call.grad, logits.device, dtypes, result_shape)
        check_tensor("summary", call.summary, logits.device, dtypes, summary_shape)

    def allocate(self, call: BackwardInputs) -> Outputs:
        logits = call.inputs.logits
        return [torch.empty_like(logits, memory_format=get_dense_format(logits))]

    def select_kernel(self, module: ModuleType, call: BackwardInputs) -> Kernel:
        if call.grad.numel() == 0:
            return fill_zeros
        return require_contiguous(module.plan_backward(call), call, ["summary"])


_forward = _Forward("soft_argmax", ("X", "Y", "Z"))
_forward_2d = _Forward("soft_argmax_2d", ("H", "W"))
