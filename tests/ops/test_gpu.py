"""What only a GPU can show: streams, graph capture, host waits, races and recompilation."""

import contextlib
import functools
import gc
import math
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import pose_kernels as pk
from tests.random_cameras import make_fisheye_cameras

from . import layouts
from .harness import (
    assert_accurate,
    assert_identical,
    deterministic,
    differentiate,
    format_dtype,
    make_grad_outputs,
    run,
)
from .problems import LARGE, SMALL
from .targets import each_op_and_target, each_target, is_gpu_kernel, is_interpreted

EACH_MODE = pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic])


def make_unproject_option_problems():
    """Between them, these run every general CUDA kernel and the code of every option."""
    points = {"grid": 2 * torch.rand(2, 45, 3) - 1, "cameras": make_fisheye_cameras(3)}
    make_problem = functools.partial(SMALL["unproject"], frame_index=torch.tensor([1, 0]))
    return [
        make_problem(reduce="variance", padding_mode="border", **points).with_geometry_inputs(),
        make_problem(weights=None).with_geometry_inputs(),
        make_problem(reduce="none", mode="nearest", padding_mode="zeros"),
    ]


@pytest.mark.parametrize("launch", ["plain", "half", "channels-last", "deterministic"])
@each_op_and_target(lambda target: target.backend in ("triton", "cuda"))
def test_small_launches(op, target, launch):
    """What compute-sanitizer watches. The reference runs on the CPU, so that little else does."""
    dtype = torch.bfloat16 if launch == "half" else torch.float32
    problems = [SMALL[op]()]
    if target.on_gpu:
        problems.append(LARGE[op]())
    if op == "unproject" and launch == "plain":
        problems += [SMALL[op](reduce=reduce) for reduce in ("max", "softmax")]
        if not is_interpreted(target):
            problems += make_unproject_option_problems()
    for problem in problems:
        problem = problem.to("cpu", dtype)
        if launch == "channels-last":
            problem = problem.map(layouts.channels_last)
        with pk.use_backend("reference"):
            expected = differentiate(problem)
        with deterministic() if launch == "deterministic" else contextlib.nullcontext():
            results = run(problem.to(target.device, dtype))
        for name, result in results.items():
            error, norm = (result.cpu().float() - expected[name]).norm(), expected[name].norm()
            assert error <= (0.1 if launch == "half" else 0.01) * norm, name


def make_training_step(problem):
    """Forward and backward with geometry made anew, as a network does. Compiled on return."""
    grad_outputs = make_grad_outputs(problem())

    def step():
        fresh = {}
        if (rig := problem["cameras"]) is not None:
            fresh["cameras"] = pk.Cameras(rig.K, rig.R, rig.t, (64, 48), rig.distortion)
        if (grid := problem["grid"]) is not None:
            fresh["grid"] = pk.VoxelGrid(grid.center, (0.4, 0.5, 0.25), grid.shape, grid.rotation)
        return differentiate(problem.given(**fresh), lambda _: grad_outputs)

    step()
    return step


def make_small_problem(op, target):
    indexed = {"frame_index": torch.tensor([1, 0]), "lens": 5} if op == "unproject" else {}
    return SMALL[op](**indexed).to(target.device)


def assert_close_up_to_summation_order(results, expected):
    assert_close(results, expected, rtol=1e-4, atol=1e-4)


@EACH_MODE
@each_op_and_target(is_gpu_kernel)
def test_the_host_never_synchronizes(op, target, mode):
    with mode():
        step = make_training_step(make_small_problem(op, target))
        expected = step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_close_up_to_summation_order(results, expected)


@each_op_and_target(is_gpu_kernel)
def test_a_side_stream(op, target):
    """The input arrives late on that stream, so a launch on any other reads NaN."""
    problem = make_small_problem(op, target)
    step, values, stream = make_training_step(problem), problem.batch.clone(), torch.cuda.Stream()
    expected = step()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # Fills this stream's memory pool: growing it later might wait for the device.
        problem.batch.fill_(math.nan)
        step()
        torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000)
        problem.batch.copy_(values)
        results = step()
    torch.cuda.synchronize()
    assert_close_up_to_summation_order(results, expected)


@EACH_MODE
@each_op_and_target(is_gpu_kernel)
def test_a_captured_graph_follows_new_inputs_and_geometry(op, target, mode):
    problem, graph, stream = (
        make_small_problem(op, target),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    torch.cuda.synchronize()
    with mode():
        with torch.cuda.stream(stream):
            step = make_training_step(problem)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        for _ in range(2):
            for x in problem.inputs.values():
                x.mul_(0.5 + torch.rand_like(x))
            if problem["grid"] is not None:
                problem["grid"].center.add_(0.05)
            if op == "unproject":
                problem["cameras"].t.add_(0.05)
                problem["frame_index"].copy_(problem["frame_index"].flip(0))
            graph.replay()
            assert_close_up_to_summation_order(captured, step())


@EACH_MODE
@each_target("unproject", is_gpu_kernel)
def test_a_captured_graph_follows_unproject_options(target, mode):
    """Capture fails if the host synchronizes, so this shows that too."""
    stream = torch.cuda.Stream()
    for problem in make_unproject_option_problems():
        problem, graph = problem.to(target.device), torch.cuda.CUDAGraph()
        upstream = mock.Mock(return_value=make_grad_outputs(problem()))
        torch.cuda.synchronize()
        with mode():
            with torch.cuda.stream(stream):
                differentiate(problem, upstream)
            torch.cuda.synchronize()
            with torch.cuda.graph(graph, stream=stream):
                captured = differentiate(problem, upstream)
            for x in problem.inputs.values():
                x.mul_(1.01)
            graph.replay()
            assert_close_up_to_summation_order(captured, differentiate(problem, upstream))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=format_dtype)
@each_op_and_target(is_gpu_kernel)
def test_deterministic_mode_repeats_bit_for_bit(op, target, dtype):
    problem = LARGE[op]().to(target.device, dtype)
    assert_accurate(problem, target, dtype, context=deterministic)
    with deterministic():
        first = run(problem)
        for _ in range(5):
            assert_identical(run(problem), first)


@contextlib.contextmanager
def tf32(setting, value):
    before = getattr(torch.backends.cuda.matmul, setting)
    setattr(torch.backends.cuda.matmul, setting, value)
    try:
        yield
    finally:
        setattr(torch.backends.cuda.matmul, setting, before)


@pytest.mark.parametrize("switch", [("allow_tf32", True), ("fp32_precision", "tf32")], ids=str)
@each_op_and_target(lambda target: target.backend in ("triton", "cuda"))
def test_tf32_touches_only_matrix_products_and_only_while_allowed(op, target, switch):
    problem = (SMALL if target.emulated else LARGE)[op]().to(target.device)
    if op != "graph_conv":
        assert_accurate(problem, target, context=lambda: tf32(*switch))
        return
    problem = problem.given(activation=None)
    with tf32(*switch):
        tf32_results = run(problem)
    precise = assert_accurate(problem, target)
    for name, result in precise.items():
        assert (tf32_results[name] - result).norm() < 3e-3 * result.norm(), name
    if target.on_gpu:
        assert not torch.equal(tf32_results["output"], precise["output"])


def count_triton_specialisations():
    from triton.runtime.jit import JITFunction

    functions = [x for x in gc.get_objects() if issubclass(type(x), JITFunction)]
    return sum(len(cache) for f in functions for cache, *_ in f.device_caches.values())


@each_op_and_target(lambda target: target.on_gpu and target.backend == "triton")
def test_a_new_batch_size_compiles_nothing(op, target):
    counts = []
    for batch in (37, 38, 41, 48):
        torch.manual_seed(0)
        results = differentiate(SMALL[op](batch=batch).to(target.device))
        assert all(x.isfinite().all() for x in tree_leaves(results))
        counts.append(count_triton_specialisations())
    assert counts[0] > 0
    assert counts == counts[:1] * 4
