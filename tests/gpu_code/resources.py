"""What compiled GPU code uses, read with the tools that Triton ships. No GPU is needed."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import triton

# Bytes of shared memory for a block. Of the Ampere, Ada and Blackwell cards that Triton serves, 86
# and 89 compile as 80 does, and have less than the A100's 163 kB.
SHARED_LIMIT = {
    sm: 1024 * size for sm, size in {80: 99, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}.items()
}
TRITON_ARCHITECTURES = (80, 90, 120)
CUDA_ARCHITECTURES = (75, 80, 90, 120)


@dataclass(frozen=True)
class Usage:
    name: str
    architecture: int
    registers: int
    stack: int  # bytes a thread keeps in local memory: spills, and arrays indexed at run time


def read_file_usage(path, architecture):
    """Of the kernels in a cubin or a library."""
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", f"-arch=sm_{architecture}", path]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    found = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", report)
    assert found, report
    return [Usage(name, architecture, int(regs), int(stack)) for name, regs, stack in found]


def list_architectures(path, kind):
    """Of the machine code ("elf") or the "ptx" in a library."""
    command = [triton.knobs.nvidia.cuobjdump.path, f"--list-{kind}", path]
    return {int(sm) for sm in re.findall(r"sm_(\d+)", subprocess.check_output(command, text=True))}


def read_cubin_usage(cubin, architecture):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        return read_file_usage(file.name, architecture)
