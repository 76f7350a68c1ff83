"""Runs the GPU back ends' host code on CPU tensors, against a driver that launches nothing.

Triton compiles its real kernels and calls its real launcher, and the CUDA launchers are the real
object code. Outputs stay uninitialised. `install` changes the process for good, so call it only in
one that exists for the purpose, before anything else loads a CUDA driver.
"""

import ctypes
import importlib
import itertools
import os
import re
import subprocess
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

from pose_kernels.ops import availability


class StubUtilities:
    """Stands in for the part of Triton's driver that loads kernels."""

    def __init__(self) -> None:
        self._real, self._handles = nvidia.CudaUtils(), itertools.count(1)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def load_binary(self, *arguments: Any) -> tuple[int, ...]:
        """Module and function handles, registers, spills, and the most threads of a block."""
        handle = next(self._handles)
        return handle, handle, 0, 0, 1024

    def unload_module(self, module: int) -> None:
        pass

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": 227 << 10}


class StubTritonDriver:
    launcher_cls = nvidia.CudaLauncher

    def __init__(self) -> None:
        self.utils = StubUtilities()
        self.device, self.stream = 0, 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self) -> int:
        return self.device

    def get_current_stream(self, device: int) -> int:
        return self.stream


def build_driver(directory: Path) -> ctypes.CDLL:
    """Compile stub_driver.c, with an empty function for each other one that Triton refers to."""
    sources = [path.read_text() for path in Path(nvidia.__file__).parent.glob("driver.*")]
    names = {"cuInit", *re.findall(r"\bcu[A-Z]\w+", "".join(sources))}
    weak = [
        f"__attribute__((weak)) int {n}{v}() {{ return 0; }}" for n in names for v in ("", "_v2")
    ]
    (directory / "weak.c").write_text("\n".join(dict.fromkeys(weak)))
    library = directory / "libcuda.so.1"
    inputs = Path(__file__).with_name("stub_driver.c"), directory / "weak.c"
    flags = "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"
    subprocess.run(["cc", *flags, *inputs, "-o", library], check=True)
    (directory / "libcuda.so").symlink_to(library)
    return ctypes.CDLL(str(library))


def install(directory: Path) -> ctypes.CDLL:
    """Make "triton" and "cuda" serve CPU tensors. Returns the driver, built in `directory`."""
    driver = build_driver(directory)
    driver.cuCtxSetCurrent(1)
    os.environ["TRITON_LIBCUDA_PATH"] = str(directory)
    triton.runtime.driver.set_active(StubTritonDriver())
    status = availability.BackendStatus("triton", True, "stub driver", ("cpu",))
    availability.PROBES["triton"] = lambda *device_index: status
    availability.load_cuda_extension = lambda: importlib.import_module("pose_kernels._cuda_stub")  # type: ignore[assignment]
    return driver
