"""render_heatmaps: the public function and its torch ops."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from ..backends import get_backend
from ..checks import check_input, check_tensor, check_type, get_accumulator_dtype
from ..dispatch import ForwardOperator, Operator, Outputs
from ..dynamic_numbers import is_dynamic_number, to_positive_tensor
from ..kernel import Kernel, fill_zeros
from . import reference


def render_heatmaps(keypoints: Tensor, size: tuple[int, int], sigma: float | Tensor) -> Tensor:
    """Draw each joint's heatmap: the maximum over people of confidence times a Gaussian.

    Args:
        keypoints: (B, V, N, C, 3) as x, y in heatmap pixels and confidence. Whole coordinates are
            pixel centres. A keypoint that is not finite, or has no positive confidence or sigma,
            draws nothing, so either NaN or zeros can pad the N people.
        size: (H, W).
        sigma: the Gaussian's standard deviation in heatmap pixels. A number; or a tensor, which is
            a scalar, (C,) per joint, (B, V, N) per person or (B, V, N, C). Sizes of 1 broadcast.

    Returns:
        (B, V, C, H, W) in the dtype of ``keypoints``, differentiable in ``keypoints`` and
        ``sigma``. A pixel's gradient goes to the person with the maximum, or the first of equals.
    """
    check_type("keypoints", keypoints, Tensor)
    if is_dynamic_number(sigma):
        sigma = to_positive_tensor(
            "sigma", sigma, keypoints, get_accumulator_dtype(keypoints.dtype)
        )
    if isinstance(sigma, Tensor):
        sigma = _expand_sigma(sigma, keypoints)
        inputs = Inputs(keypoints, sigma, 1.0, tuple(size))
    else:
        try:
            sigma = float(sigma)
        except TypeError:
            raise TypeError(
                f"sigma must be a number or a Tensor, got {type(sigma).__name__}"
            ) from None
        inputs = Inputs(keypoints, None, sigma, tuple(size))
    heatmaps = _forward.call(get_backend(), inputs)
    return reference.render_heatmaps(keypoints, size, sigma) if heatmaps is None else heatmaps


class Inputs(NamedTuple):
    """What every back end receives, checked, with any strides."""

    keypoints: Tensor
    sigmas: Tensor | None  # (B, V, N) or (B, V, N, C), in the accumulator dtype
    sigma: float  # for all people, if there are no sigmas
    size: Sequence[int]


class BackwardInputs(NamedTuple):
    grad: Tensor
    inputs: Inputs


def _check_keypoints(keypoints: Tensor) -> None:
    if keypoints.ndim != 5 or keypoints.shape[-1] != 3:
        raise ValueError(f"keypoints must be (B, V, N, C, 3), got {tuple(keypoints.shape)}")
    if not keypoints.is_floating_point():
        raise TypeError(f"keypoints must be floating point, got {keypoints.dtype}")
    check_input("keypoints", keypoints, "B", "V", "N", "C", "3")


def _expand_sigma(sigma: Tensor, keypoints: Tensor) -> Tensor:
    """Return `sigma` as `Inputs.sigmas`. Autograd sums the gradient over what is broadcast."""
    sigma = sigma.to(keypoints.device, get_accumulator_dtype(keypoints.dtype))
    rank = sigma.ndim
    shape = keypoints.shape[: 3 if rank in (0, 3) else 4]
    if rank == len(shape) and sigma.shape == shape:
        return sigma
    _check_keypoints(keypoints)
    sizes = zip(reversed(sigma.shape), reversed(shape), strict=False)
    if rank not in (0, 1, 3, 4) or not all(size in (full, 1) for size, full in sizes):
        raise ValueError(
            f"sigma must be a scalar or have shape (C,), (B, V, N) or (B, V, N, C), where "
            f"(B, V, N, C) is {tuple(keypoints.shape[:4])}; got {tuple(sigma.shape)}"
        )
    return sigma.expand(shape)


def _get_heatmaps_shape(inputs: Inputs) -> tuple[int, ...]:
    frames, views, _, joints, _ = inputs.keypoints.shape
    return frames, views, joints, *inputs.size


class _Forward(ForwardOperator[Inputs]):
    def check(self, inputs: Inputs) -> None:
        keypoints, size = inputs.keypoints, inputs.size
        _check_keypoints(keypoints)
        if len(size) != 2 or min(size) < 1:
            raise ValueError(f"size must be a positive (H, W), got {tuple(size)}")
        if not inputs.sigma > 0:
            raise ValueError(f"sigma must be positive, got {inputs.sigma}")
        dtypes = (get_accumulator_dtype(keypoints.dtype),)
        shapes = keypoints.shape[:3], keypoints.shape[:4]
        check_tensor("sigma", inputs.sigmas, keypoints.device, dtypes, *shapes)

    def allocate(self, inputs: Inputs) -> Outputs:
        return [inputs.keypoints.new_empty(_get_heatmaps_shape(inputs))]

    def select_kernel(self, module: ModuleType, inputs: Inputs) -> Kernel:
        return fill_zeros if inputs.keypoints.numel() == 0 else module.plan_forward(inputs)

    def differentiate(
        self, backend: str, inputs: Inputs, saved: Any, grad: Tensor, needed: Sequence[bool]
    ) -> Outputs:
        grad_keypoints, grad_sigmas = _backward.call(backend, BackwardInputs(grad, inputs))
        needs_keypoints, needs_sigmas = needed
        if not needs_sigmas or inputs.sigmas is None:
            grad_sigmas = None
        elif inputs.sigmas.ndim == 3:
            grad_sigmas = grad_sigmas.sum(-1)
        return [grad_keypoints if needs_keypoints else None, grad_sigmas]


class _Backward(Operator[BackwardInputs]):
    """Always gives both gradients, which share all their work. That of sigma is (B, V, N, C)."""

    def check(self, call: BackwardInputs) -> None:
        _forward.check(call.inputs)
        keypoints, shape = call.inputs.keypoints, _get_heatmaps_shape(call.inputs)
        check_tensor("grad", call.grad, keypoints.device, (keypoints.dtype,), shape)

    def allocate(self, call: BackwardInputs) -> Outputs:
        keypoints = call.inputs.keypoints
        dtype = get_accumulator_dtype(keypoints.dtype)
        return [
            keypoints.new_empty(keypoints.shape),
            keypoints.new_empty(keypoints.shape[:4], dtype=dtype),
        ]

    def select_kernel(self, module: ModuleType, call: BackwardInputs) -> Kernel:
        return fill_zeros if call.inputs.keypoints.numel() == 0 else module.plan_backward(call)


_forward = _Forward("render_heatmaps", Inputs, differentiable=["keypoints", "sigmas"])
_backward = _Backward("render_heatmaps", "render_heatmaps_backward", BackwardInputs, output_count=2)
