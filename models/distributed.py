"""Detects training that bypasses `DistributedDataParallel`, which leaves gradients unaveraged."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from pose_kernels.ops.torch_internals import get_active_ddp_module

# A module has no reference to its wrapper, so wrappers are recorded as they are constructed.
_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def _record_wrapper(parent: nn.Module, name: str, child: nn.Module) -> None:
    if isinstance(parent, DistributedDataParallel):
        _wrappers.add(parent)


register_module_module_registration_hook(_record_wrapper)


def _is_wrapper_bypassed(module: nn.Module) -> bool:
    if torch.compiler.is_compiling() or not _wrappers or not torch.is_grad_enabled():
        return False
    return get_active_ddp_module() is None and any(
        module in wrapper.modules() and wrapper.process_group.size() > 1 for wrapper in _wrappers
    )


def forbid_ddp_bypass[Method: Callable[..., Any]](method: Method) -> Method:
    """Make the backward pass raise if `method` ran outside the forward pass of a DDP wrapper.

    The call itself succeeds, so one rank may still use the method for inference.
    """

    def raise_error(gradient: Tensor) -> NoReturn:
        raise RuntimeError(
            f"{method.__qualname__} ran outside the forward pass of its DistributedDataParallel "
            "wrapper, so its gradients would not be averaged across ranks. Call the wrapper "
            "instead: see the arguments of the network's forward"
        )

    @functools.wraps(method)
    def call_method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        if _is_wrapper_bypassed(self):
            outputs = result.values() if isinstance(result, dict) else result
            for output in [outputs] if isinstance(outputs, Tensor) else outputs:
                if isinstance(output, Tensor) and output.requires_grad:
                    output.register_hook(raise_error)
        return result

    return cast(Method, call_method)
