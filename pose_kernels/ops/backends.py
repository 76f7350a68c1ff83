"""The choice of a back end for each call."""

import contextlib
import functools
import importlib
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch

from .availability import PROBES
from .torch_internals import (
    is_forward_ad_active,
    is_functorch_active,
    is_onnx_exporting,
    mark_constant,
)

# Per op and device type, in order of preference; docs/backends.md gives the reason.
_PREFERENCE: dict[str, dict[str, tuple[str, ...]]] = {
    "graph_conv": {"cpu": ("cpu",), "cuda": ("triton",)},
    "unproject": {"cpu": ("cpu",), "cuda": ("cuda", "triton")},
    "soft_argmax": {"cpu": ("cpu",), "cuda": ("cuda", "triton")},
    "soft_argmax_2d": {"cpu": ("cpu",), "cuda": ("cuda", "triton")},
    "render_heatmaps": {"cpu": ("cpu",), "cuda": ("triton", "cuda")},
}
# Ops that run on the kernels of another.
_KERNEL_PACKAGES = {"soft_argmax_2d": "soft_argmax"}
_OPS_DIRECTORY = str(Path(__file__).parent)


class ReferenceFallbackWarning(UserWarning):
    """An op ran as plain PyTorch, which is slower and takes more memory, because no kernel can."""


class _Choice(threading.local):
    def __init__(self) -> None:
        self.backend = "auto"


_choice = _Choice()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's ops on "reference", "cpu", "triton" or "cuda"; "auto" is the default.

    An op that the back end cannot serve raises. Backward follows forward, wherever it is called.
    A backward pass started under a forced back end runs on this thread, not on autograd's thread
    for the GPU, so that the choice also holds for what activation checkpointing recomputes.
    """
    if name != "auto" and name not in PROBES:
        raise ValueError(f"unknown back end {name!r}: choose auto, {', '.join(PROBES)}")
    previous, _choice.backend = _choice.backend, name
    try:
        if name == "auto" or torch.compiler.is_dynamo_compiling():
            yield
        else:
            with torch.autograd.set_multithreading_enabled(False):
                yield
    finally:
        _choice.backend = previous


def get_backend() -> str:
    """The name that `use_backend` set for this thread, or "auto"."""
    return _choice.backend


def has_kernel(op: str, device: torch.device) -> bool:
    """Whether `op` would now run a kernel on `device`. For layers that have a plain alternative."""
    if torch.compiler.is_exporting() or is_forward_ad_active() or is_functorch_active():
        return False
    return _is_served(op, get_backend(), device)


@mark_constant
def _is_served(op: str, backend: str, device: torch.device) -> bool:
    return _find_module(op, backend, device)[0] is not None


def choose_backend(op: str, backend: str, device: torch.device) -> str:
    """Return `backend` if a kernel serves the call, and else "reference"; raise if it is forced."""
    if backend == "reference":
        return backend
    unsupported_feature = None
    if is_forward_ad_active():
        unsupported_feature = "forward-mode derivatives"
    elif is_functorch_active():
        unsupported_feature = "torch.func transforms"
    return _resolve_backend(op, backend, device, unsupported_feature)


@mark_constant
def _resolve_backend(
    op: str, backend: str, device: torch.device, unsupported_feature: str | None
) -> str:
    if is_onnx_exporting():
        return "reference"
    if unsupported_feature:
        reason = f"the kernels do not support {unsupported_feature}"
    else:
        module, reason = _find_module(op, backend, device)
        if module:
            return backend
    if backend != "auto":
        raise RuntimeError(f"{op} cannot run on the {backend!r} back end: {reason}")
    warnings.warn(
        f"{op} runs as plain PyTorch, since {reason}. "
        "To choose that without a warning, use pose_kernels.use_backend('reference').",
        ReferenceFallbackWarning,
        skip_file_prefixes=(_OPS_DIRECTORY,),
    )
    return "reference"


def import_backend(op: str, backend: str) -> ModuleType:
    """The module of an op's back end, whether or not it can run here."""
    return importlib.import_module(f"{__package__}.{_KERNEL_PACKAGES.get(op, op)}.{backend}")


@functools.cache
def _find_module(op: str, backend: str, device: torch.device) -> tuple[ModuleType | None, str]:
    """The module whose kernels run on `device`, or the reason why there is none."""
    offered = _PREFERENCE[op]
    reasons = []
    for name in offered.get(device.type, ()) if backend == "auto" else (backend,):
        if not any(name in names for names in offered.values()):
            reasons.append(f"{op} has no {name} kernel")
        elif not (status := PROBES[name](device.index)).available:
            reasons.append(f"{name} is unavailable: {status.detail}")
        elif device.type not in status.device_types:
            reasons.append(f"{name} does not take tensors on the {device.type} device")
        else:
            return import_backend(op, name), ""
    return None, "; ".join(reasons) or f"there is no kernel for the {device.type} device"


def get_backend_module(op: str, backend: str, device: torch.device) -> ModuleType:
    """The module whose `plan_forward` and `plan_backward` serve a torch op on `device`."""
    if is_forward_ad_active():
        # Autograd formulas registered from Python would silently drop the tangents.
        raise NotImplementedError(
            f"the {op} kernels do not support forward-mode derivatives: "
            "use pose_kernels.use_backend('reference')"
        )
    module, reason = _find_module(op, backend, device)
    if module is None:
        raise RuntimeError(f"{op} cannot run on the {backend!r} back end: {reason}")
    return module
