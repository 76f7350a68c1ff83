"""Argument checks shared by the ops. They read no tensor's values, so they never wait for a GPU."""

import torch
from torch import Tensor

from ..geometry.tensor_record import check_shape

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
GEOMETRY_DTYPES = (torch.float32, torch.float64)


def get_accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums over `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


def check_input(name: str, tensor: Tensor, *dimensions: str) -> None:
    """For an op's main input, from which the other arguments' shapes follow."""
    if tensor.ndim != len(dimensions):
        expected = ", ".join(dimensions)
        raise ValueError(f"{name} must have shape ({expected}), got {tuple(tensor.shape)}")
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} must have dtype {_format_dtypes(FLOAT_DTYPES)}, got {tensor.dtype}"
        )


def check_tensor(
    name: str,
    tensor: Tensor | None,
    device: torch.device,
    dtypes: tuple[torch.dtype, ...],
    *shapes: tuple[int, ...],
) -> None:
    """Raise unless `tensor` is absent, or on `device` with one of `dtypes` and one of `shapes`."""
    if tensor is None:
        return
    if tensor.device != device:
        raise ValueError(
            f"{name} is on device {tensor.device}, but the input is on {device}: move it with .to()"
        )
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {_format_dtypes(dtypes)}, got {tensor.dtype}")
    check_shape(name, tensor, *shapes)


def check_grid(
    center: Tensor | None,
    spacing: Tensor | None,
    rotation: Tensor | None,
    count: int,
    device: torch.device,
) -> None:
    check_tensor("grid.center", center, device, GEOMETRY_DTYPES, (count, 3))
    check_tensor("grid.spacing", spacing, device, GEOMETRY_DTYPES, (3,), (count, 3))
    check_tensor("grid.rotation", rotation, device, GEOMETRY_DTYPES, (count, 3, 3))


def needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _format_dtypes(dtypes: tuple[torch.dtype, ...]) -> str:
    return " or ".join([str(dtype) for dtype in dtypes])
