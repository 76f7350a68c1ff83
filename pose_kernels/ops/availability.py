"""Which back ends can run on a device, and why the others cannot.

Each probe takes the index of the GPU in question; None is the current one.
"""

import functools
import importlib
import os
import shutil
from types import ModuleType
from typing import NamedTuple

import torch

_MIN_TRITON_CAPABILITY = (8, 0)


class BackendStatus(NamedTuple):
    name: str
    available: bool
    detail: str
    device_types: tuple[str, ...] = ()


def _probe_reference(device_index: int | None) -> BackendStatus:
    return BackendStatus("reference", True, f"torch {torch.__version__}, any device")


def _probe_cpu(device_index: int | None) -> BackendStatus:
    try:
        extension = importlib.import_module("pose_kernels._cpu")
    except ImportError as error:
        reason = f"the C++ extension does not load ({error}): reinstall with pip"
        return BackendStatus("cpu", False, reason)
    detail = f"{extension.instruction_set()}, {torch.get_num_threads()} threads"
    return BackendStatus("cpu", True, detail, ("cpu",))


def _get_gpu_unavailable_reason() -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    return None if torch.cuda.is_available() else "torch finds no NVIDIA GPU"


def _get_triton_unavailable_reason(device_index: int | None) -> str | None:
    capability = torch.cuda.get_device_capability(device_index)
    if capability < _MIN_TRITON_CAPABILITY:
        return "the GPU has compute capability {}.{}, and Triton needs 8.0".format(*capability)
    # Triton compiles its launchers at run time, with the first of these that it finds.
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler at run time, and there is no {' or '.join(compilers)}"
    from .triton_launch import get_driver

    try:
        get_driver()
    except Exception as error:  # such as a missing Python.h or libcuda.so.1
        return f"Triton cannot initialise its driver ({error})"
    return None


def _probe_triton(device_index: int | None) -> BackendStatus:
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        return BackendStatus("triton", False, f"Triton does not load ({error})")
    if triton.knobs.runtime.interpret:
        return BackendStatus("triton", True, f"{triton.__version__}, interpreted", ("cpu", "cuda"))
    if reason := _get_gpu_unavailable_reason() or _get_triton_unavailable_reason(device_index):
        return BackendStatus("triton", False, reason)
    detail = f"{triton.__version__}, {torch.cuda.get_device_name(device_index)}"
    return BackendStatus("triton", True, detail, ("cuda",))


@functools.cache
def load_cuda_extension() -> ModuleType:
    """The CUDA kernels, or for tests the same source built to run its launch grids on the CPU."""
    on_host = os.environ.get("POSE_KERNELS_CUDA_ON_HOST") == "1"
    return importlib.import_module("pose_kernels._cuda" + ("_on_host" if on_host else ""))


def _probe_cuda(device_index: int | None) -> BackendStatus:
    try:
        extension = load_cuda_extension()
    except ModuleNotFoundError:
        reason = "not built: nvcc was not found or turned off at install time"
        return BackendStatus("cuda", False, reason)
    except ImportError as error:
        return BackendStatus("cuda", False, f"the CUDA extension does not load ({error})")
    if extension.on_host:
        return BackendStatus("cuda", True, "emulated on the CPU", ("cpu",))
    if unavailable := _get_gpu_unavailable_reason():
        return BackendStatus("cuda", False, unavailable)
    index = torch.cuda.current_device() if device_index is None else device_index
    if unavailable := extension.get_unusable_reason(index):
        return BackendStatus("cuda", False, unavailable)
    detail = f"CUDA {extension.toolkit}, {torch.cuda.get_device_name(index)}"
    return BackendStatus("cuda", True, detail, ("cuda",))


PROBES = {
    "reference": _probe_reference,
    "cpu": _probe_cpu,
    "triton": _probe_triton,
    "cuda": _probe_cuda,
}


def backend_report() -> list[BackendStatus]:
    """Every back end: what it runs on, or why it cannot run. GPU entries are the current GPU's."""
    return [probe(None) for probe in PROBES.values()]
