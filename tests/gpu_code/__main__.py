"""Prints the table of registers in docs/gpu-kernels.md."""

import re
import subprocess

import triton

from pose_kernels import _cuda

from .resources import TRITON_ARCHITECTURES, read_cubin_usage, read_file_usage
from .triton_builds import STEPS, compile_launches

DTYPES = {"float32": "float", "bfloat16": "pk::BFloat16"}
# What the benchmarks' calls launch; {} is the dtype.
CUDA_KERNELS = {
    "unproject": [
        "UnprojectPrepare<{}, false>",
        "UnprojectForward<{}, (pk::Reduce)1, true, 5, false>",
        "UnprojectBackwardLinear<{}, false>",
        "UnprojectUnpack<{}>",
        "UnprojectPrepare<{}, true>",
        "UnprojectForward<{}, (pk::Reduce)1, true, 5, true>",
        "UnprojectForward<{}, (pk::Reduce)5, false, 5, true>",
        "UnprojectBackwardLinear<{}, true>",
        "UnprojectBackwardPerChannel<{}, (pk::Reduce)5, true>",
    ],
    "soft_argmax": [
        "SoftArgmaxReduceSpans<{}, 4, false>",
        "SoftArgmaxMergeSpans<float, false, pk::ResultLayout<(pk::OutputSpace)0>",
        "SoftArgmaxGradCoefficients<float, pk::ResultLayout<(pk::OutputSpace)0>",
        "SoftArgmaxBackward<{}, 4>",
    ],
    "render_heatmaps": ["RenderHeatmapsKernel<{}, false>", "RenderHeatmapsBackward<{}>"],
}


def read_triton_registers(op, dtype, architecture):
    """By kernel; one that is launched twice gives the larger figure."""
    registers = {}
    for kernel in compile_launches(STEPS[f"{op}-{dtype}"], architecture):
        (usage,) = read_cubin_usage(kernel.asm["cubin"], architecture)
        label = f"`{kernel.name}`"
        registers[label] = max(usage.registers, registers.get(label, 0))
    return registers


def format_cuda_kernel(kernel):
    label = f"`{re.sub('<.*', '', kernel)}`"
    if kernel.startswith("Unproject") and kernel.endswith("true>"):
        label += ", general" + (", per channel" if "false, 5" in kernel else "")
    return label


def read_cuda_registers(op, dtype, architecture):
    usages = read_file_usage(_cuda.__file__, architecture)
    names = subprocess.check_output(["c++filt", *(u.name for u in usages)], text=True).splitlines()
    return {
        format_cuda_kernel(kernel): usage.registers
        for kernel in CUDA_KERNELS.get(op, ())
        for name, usage in zip(names, usages, strict=True)
        if f"::{kernel.format(DTYPES[dtype])}" in name
    }


print(f"Triton {triton.__version__}, nvcc {_cuda.toolkit}\n")
columns = [(dtype, architecture) for architecture in TRITON_ARCHITECTURES for dtype in DTYPES]
print("| Op | Back end | Kernel |", *(f"sm_{sm} {dtype} |" for dtype, sm in columns))
print("| --- | --- | --- |", *["---: |"] * len(columns))
for op in ("graph_conv", "unproject", "soft_argmax", "render_heatmaps"):
    for backend, read in (("Triton", read_triton_registers), ("CUDA", read_cuda_registers)):
        found = [read(op, *column) for column in columns]
        for kernel in found[0]:
            print(
                f"| `{op}` | {backend} | {kernel} |",
                *(f"{each.get(kernel, '–')} |" for each in found),
            )
