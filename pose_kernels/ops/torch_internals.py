"""The private torch APIs that the ops and the layers above use, from torch 2.11 to the latest."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree

_guards: Any = torch._C._dynamo.guards
_empty_strided_cpu, _empty_strided_cuda = _guards._empty_strided_cpu, _guards._empty_strided_cuda

# Each is true while something observes or transforms torch ops, and so must see the library's too.
INTERCEPTION_GETTERS: tuple[Callable[[], object], ...] = (
    torch._C._len_torch_dispatch_stack,
    torch._C._is_torch_function_mode_enabled,
    torch._C._are_functorch_transforms_active,
    torch._C._is_tracing,
    torch._C._autograd._profiler_enabled,
)
# -1 outside forward-mode differentiation.
get_forward_ad_level = functools.partial(getattr, forward_ad, "_current_level")
# `torch.backends.cuda.matmul.fp32_precision`, without its microsecond of Python.
get_matmul_precision = functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")
is_deterministic = torch._C._get_deterministic_algorithms
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
assert_async = torch._assert_async
register_namedtuple, tree_map = _pytree._register_namedtuple, _pytree.tree_map
# The wrapper whose forward pass is running, or None.
get_active_ddp_module = DistributedDataParallel._get_active_ddp_module
ConvolutionBase = torch.nn.modules.conv._ConvNd


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def is_functorch_active() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_onnx_exporting() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def make_stream_getter(device_index: int) -> Callable[[], int]:
    """Return a function that gives the handle of torch's current stream; 0 for the CPU (-1)."""
    if device_index < 0:
        return int
    return functools.partial(torch._C._cuda_getCurrentRawStream, device_index)


def allocate_strided(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device_index: int
) -> Tensor:
    """`torch.empty_strided` on a GPU or the CPU (-1), in less than half its time."""
    if device_index < 0:
        return _empty_strided_cpu(shape, strides, dtype)
    if device_index == torch._C._cuda_getDevice():
        return _empty_strided_cuda(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=f"cuda:{device_index}")


def get_use_count(storage: torch.UntypedStorage) -> int:
    """The number of tensors that use `storage`, plus 1 for its Python object."""
    return torch._C._storage_Use_Count(storage._cdata)


def get_direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only serves torch.func transforms."""
    return torch._C._FunctionBase.__dict__["apply"].__get__(None, function)


def mark_constant[F](function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import torch._dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
