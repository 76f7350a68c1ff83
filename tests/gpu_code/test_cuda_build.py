"""The CUDA extension as it is installed. Its shared memory is checked by a static_assert."""

import importlib
import os
import shutil
import subprocess
import sys

import pytest
import torch

from .resources import CUDA_ARCHITECTURES, list_architectures, read_file_usage

pytestmark = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")

KERNELS = (
    *("SoftArgmaxReduceSpans", "SoftArgmaxMergeSpans", "SoftArgmaxGradCoefficients"),
    *("SoftArgmaxBackward", "UnprojectPrepare", "UnprojectForward", "UnprojectBackwardLinear"),
    *("UnprojectBackwardPerChannel", "UnprojectUnpack", "RenderHeatmapsKernel"),
    "RenderHeatmapsBackward",
)


@pytest.mark.parametrize("architecture", CUDA_ARCHITECTURES)
def test_every_kernel_is_there_and_none_spills(architecture):
    usages = read_file_usage(importlib.import_module("pose_kernels._cuda").__file__, architecture)
    for kernel in KERNELS:
        assert any(f"{len(kernel)}{kernel}I" in usage.name for usage in usages), kernel
    assert [usage for usage in usages if usage.stack] == []


@pytest.mark.parametrize("card", [75, 80, 86, 89, 90, 100, 120, 130])
def test_each_card_has_machine_code_or_ptx(card):
    """Machine code runs on later cards of its major version, and PTX on any later card."""
    path = importlib.import_module("pose_kernels._cuda").__file__
    cubins, ptx = (list_architectures(path, kind) for kind in ("elf", "ptx"))
    has_machine_code = any(sm // 10 == card // 10 and sm <= card for sm in cubins)
    assert has_machine_code or (card >= 100 and any(90 <= sm <= card for sm in ptx))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_driver_the_extension_loads_and_reports_it():
    script = "from pose_kernels import _cuda; print(_cuda.get_unusable_reason(0))"
    environment = os.environ | {"POSE_KERNELS_CUDA_ON_HOST": "0"}
    reason = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert reason.startswith("built with CUDA")
    assert "driver" in reason or "device" in reason
