"""Every Triton kernel compiles for real cards, within their limits."""

import itertools
import os
from unittest import mock

import pytest
import torch

from pose_kernels.ops.triton_launch import Launcher
from pose_kernels.ops.unproject import triton_kernels as unproject_kernels

from ..ops.harness import differentiate, get_scratch_limit
from ..ops.problems import SMALL, make_headline_problem
from .resources import SHARED_LIMIT, TRITON_ARCHITECTURES, read_cubin_usage
from .triton_builds import STEPS, UNPROJECT_OPTIONS, compile_launches

pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") == "1", reason="needs TRITON_INTERPRET=0, as in `make test`"
)
PRODUCT_KERNELS = (
    "graph_conv_propagate_kernel",
    "graph_conv_products_kernel",
    "graph_conv_weight_gradients_kernel",
)


# Between them, these have the code of every option.
COMMON_OPTION_STEPS = ("unproject-float32-points", "unproject-bfloat16-nearest")


def make_case(step, architecture):
    is_common = architecture == 90 or step.endswith(("-float32", "-bfloat16"))
    if step.startswith("unproject") and step.endswith(tuple(UNPROJECT_OPTIONS)):
        is_common &= step in COMMON_OPTION_STEPS
    if step.startswith("graph_conv") and ("-edges" in step or "-senders" in step):
        is_common = (step, architecture) == ("graph_conv-bfloat16-senders", 90)
    return pytest.param(step, architecture, marks=() if is_common else pytest.mark.exhaustive)


# Every kernel on each architecture with its own tiles, and each op on the others.
CASES = [
    *itertools.starmap(make_case, itertools.product(STEPS, TRITON_ARCHITECTURES)),
    *itertools.product(
        [
            "graph_conv-bfloat16",
            "unproject-float32",
            "soft_argmax-float32",
            "render_heatmaps-float32",
        ],
        sorted(SHARED_LIMIT.keys() - TRITON_ARCHITECTURES),
    ),
]


@pytest.mark.parametrize(("step", "architecture"), CASES)
def test_triton_kernels_fit_the_card(step, architecture):
    kernels = compile_launches(STEPS[step], architecture)
    assert len(kernels) >= 3
    for kernel in kernels:
        (usage,) = read_cubin_usage(kernel.asm["cubin"], architecture)
        assert usage.stack == 0, f"{usage} spills"
        assert kernel.metadata.shared <= SHARED_LIMIT[architecture], usage

    if step.startswith("graph_conv"):
        products = [k.asm["ptx"] for k in kernels if k.name in PRODUCT_KERNELS]
        assert len(products) >= 3
        for ptx in products:
            # GeForce cards have no fast float64 tensor cores, and Triton does not use them.
            if not (architecture == 120 and "float64" in step):
                assert "mma" in ptx, "no tensor-core instruction"
            assert ".tf32" not in ptx


def test_triton_fuses_multiply_add_whatever_its_default(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    for function in vars(unproject_kernels).values():
        getattr(function, "device_caches", {}).clear()
    kernels = {kernel.name: kernel for kernel in compile_launches(STEPS["unproject-float32"], 90)}
    assert "fma.rn.f32" in kernels["unproject_forward_kernel"].asm["ptx"]


@pytest.mark.parametrize("op", SMALL)
def test_triton_reuses_its_kernels_for_a_new_batch_size(op):
    def list_kernel_hashes(batch):
        torch.manual_seed(0)
        problem = SMALL[op](batch=batch)
        return [kernel.hash for kernel in compile_launches(lambda: differentiate(problem), 90)]

    first = list_kernel_hashes(37)
    assert first
    assert list_kernel_hashes(38) == list_kernel_hashes(48) == first


@pytest.mark.parametrize("op", SMALL)
def test_triton_scratch_is_within_the_limit_of_the_gpu_test(op):
    problem = make_headline_problem(op)
    sizes, finish = [], Launcher.finish_recording

    def record_size(launcher):
        sizes.append(launcher._scratch_bytes)
        return finish(launcher)

    with mock.patch.object(Launcher, "finish_recording", record_size):
        compile_launches(lambda: differentiate(problem), 90)
    forward_bytes, backward_bytes = sizes
    assert forward_bytes <= get_scratch_limit(problem, False, 2)
    assert backward_bytes <= get_scratch_limit(problem, True, 2)
