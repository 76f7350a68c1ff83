"""graph_conv's bfloat16 products on AMX: in a software model, and natively where there is one."""

import importlib
import math

import pytest
import torch

from . import layouts
from .harness import assert_accurate, assert_identical, run, use_threads
from .problems import make_graph_conv_problem
from .targets import INSTRUCTION_SETS, each_target

# gpu-check also collects this file with a build that lacks the extension.
_cpu = importlib.import_module("pose_kernels._cpu") if INSTRUCTION_SETS[0] else None
HAS_AMX = _cpu is not None and _cpu.get_amx_mode() == _cpu.AmxMode.native
# On a processor with AMX, the rest of the suite runs it natively, and these tests add the others.
MODES = ["emulated", *["native", "off"] * HAS_AMX]
OPTIONAL = {
    "F": ("node_weight", "bias"),
    "no F": (),
    "E": ("node_bias", "edge_weight"),
    "E+S": ("node_weight", "edge_weight", "sender_weight"),
}
SIZES = {
    "whole tiles": (32, (32, 64)),
    "partial tiles": (37, (35, 51)),
    "two blocks": (131, (66, 17)),
    "few frames": (3, (130, 40)),
    "narrow input": (33, (3, 70)),
    "narrow output": (1, (70, 6)),
}


def may_use_amx(target):
    return target.instruction_set in ("avx2", "avx512")


@pytest.fixture(params=MODES)
def amx_mode(request):
    before = _cpu.get_amx_mode()
    _cpu.set_amx_mode(getattr(_cpu.AmxMode, request.param))
    yield request.param
    _cpu.set_amx_mode(before)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("optional", OPTIONAL)
@each_target("graph_conv", may_use_amx)
def test_values_and_gradients(target, amx_mode, optional, size):
    batch, widths = SIZES[size]
    problem = make_graph_conv_problem(batch, 7, 2, widths, optional=OPTIONAL[optional])
    with use_threads(2):
        assert_accurate(problem, target, torch.bfloat16)


@pytest.mark.parametrize("widths", [(34, 36), (33, 35)], ids=str)
@pytest.mark.parametrize("layout", [lambda x: x.mT.contiguous().mT, layouts.double_strides])
@each_target("graph_conv", may_use_amx)
def test_any_strides(target, amx_mode, layout, widths):
    problem = make_graph_conv_problem(widths=widths, optional=("node_weight",))
    assert_accurate(problem, target, torch.bfloat16, layout=layout)


@each_target("graph_conv", may_use_amx)
def test_nan_in_padding_rows_of_a_tile_reaches_no_result(target, amx_mode):
    problem = make_graph_conv_problem(batch=37, widths=(35, 51), activation=None)
    poisoned = problem.map(lambda x: torch.full_like(x, math.nan)).to("cpu", torch.bfloat16)
    problem["x"][2, 1, 4] = math.nan
    run(poisoned)  # leaves NaN in the memory that the next call's scratch reuses
    assert_accurate(problem, target, torch.bfloat16, grad_names=["x"])


@each_target("graph_conv", lambda target: target.instruction_set == "avx2")
def test_amx_serves_bfloat16_only(target, amx_mode):
    """Sums of messages are rounded to bfloat16 for AMX, so its results differ from the vectors'."""
    problem = make_graph_conv_problem(batch=32, widths=(32, 32), density=1.0)
    problems = [problem.to("cpu", dtype) for dtype in (torch.bfloat16, torch.float16)]
    bfloat16, float16 = map(run, problems)
    _cpu.set_amx_mode(_cpu.AmxMode.off)
    expected_bfloat16, expected_float16 = map(run, problems)
    assert_identical(float16, expected_float16)
    for name in ("output", "grad x", "grad weight"):
        assert torch.equal(bfloat16[name], expected_bfloat16[name]) == (amx_mode == "off")


def test_native_mode_needs_the_processor(amx_mode):
    if HAS_AMX:
        _cpu.set_amx_mode(_cpu.AmxMode.native)
        assert _cpu.get_amx_mode() == _cpu.AmxMode.native
    else:
        with pytest.raises(ValueError, match="AMX-BF16 is unavailable"):
            _cpu.set_amx_mode(_cpu.AmxMode.native)
