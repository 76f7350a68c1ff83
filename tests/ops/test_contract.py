"""The contract of every op on every back end: accuracy, for any dtype, layout and size."""

import math

import pytest
import torch

from . import layouts
from .harness import (
    DTYPES,
    assert_accurate,
    assert_identical,
    deterministic,
    differentiate,
    format_dtype,
    make_grad_outputs,
    poison_allocations,
    run,
)
from .problems import LARGE, SMALL, TINY
from .targets import OPS, each_op_and_target, is_kernel, is_native_kernel


@pytest.mark.parametrize("dtype", DTYPES, ids=format_dtype)
@each_op_and_target(always=True)
def test_values_and_gradients(op, target, dtype):
    assert_accurate(SMALL[op](), target, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=format_dtype)
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, layouts.channels_last])
@each_op_and_target(is_native_kernel)
def test_many_tiles(op, target, dtype, layout):
    assert_accurate(LARGE[op](), target, dtype, layout=layout)


@each_op_and_target()
def test_gradcheck(op, target):
    problem = TINY[op]().to(target.device, torch.float64)
    assert torch.autograd.gradcheck(
        problem, problem.leaves(), fast_mode=target.emulated, nondet_tol=1e-12 * target.on_gpu
    )


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
@each_op_and_target()
def test_any_strides(op, target, layout):
    assert_accurate(SMALL[op](), target, layout=layout)


@each_op_and_target(always=True)
def test_strides_of_zero(op, target):
    """An expanded batch, and the expanded gradient that `sum().backward()` sends."""
    problem = SMALL[op]().to(target.device)
    problem = problem.given(**{problem.batch_name: problem.batch[:1].expand_as(problem.batch)})

    def expanded(gradients):
        return [g.new_ones(()).expand_as(g) for g in gradients]

    assert_accurate(problem, target, edit_upstream=expanded)


@pytest.mark.parametrize("dim", [0, 1, 2, -1])
@each_op_and_target(is_kernel)
def test_offsets_past_32_bits(op, target, dim):
    problem = SMALL[op](batch=3).to(target.device, torch.bfloat16)
    spread = layouts.stride_past_32_bits(problem.batch, dim % problem.batch.ndim)
    assert_accurate(problem.given(**{problem.batch_name: spread}), target, torch.bfloat16)


@each_op_and_target()
def test_empty_batch(op, target):
    problem = SMALL[op](batch=0).to(target.device)
    results = run(problem)
    assert results["output"].shape == (0, *SMALL[op]().to(target.device)()[0].shape[1:])
    for name, x in problem.inputs.items():
        assert_identical(results[f"grad {name}"], torch.zeros_like(x))


@each_op_and_target(is_kernel, ops=["graph_conv", "unproject", "render_heatmaps"])
def test_each_gradient_alone(op, target):
    problem = SMALL[op]()
    for name in problem.inputs:
        assert_accurate(problem, target, grad_names=[name])


@each_op_and_target(is_kernel)
def test_inference_mode(op, target):
    with torch.inference_mode():
        assert_accurate(SMALL[op](), target, grad_names=[])


@each_op_and_target(is_kernel)
def test_backward_twice_through_one_graph(op, target):
    problem = SMALL[op]().to(target.device)
    leaves = problem.leaves()
    outputs = problem(*leaves)
    first = torch.autograd.grad(outputs, leaves, make_grad_outputs(outputs), retain_graph=True)
    first = [gradient.clone() for gradient in first]
    torch.testing.assert_close(
        torch.autograd.grad(outputs, leaves, make_grad_outputs(outputs)), first
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=format_dtype)
@each_op_and_target(ops=[op for op in OPS if op != "render_heatmaps"])  # where NaN is padding
def test_nan_reaches_the_outputs_that_it_does_in_the_reference(op, target, dtype):
    problem = SMALL[op]()
    first = problem.batch[0, 1]
    first[torch.rand(first.shape) < 0.1] = math.nan
    output = assert_accurate(problem, target, dtype, grad_names=[])["output"]
    assert output[0].isnan().any()
    assert output[1:].isfinite().all()


@each_op_and_target(is_kernel)
def test_nan_in_a_gradient_is_passed_on(op, target):
    """Loss scaling finds overflow this way, with fixed-point sums too."""

    def make_nan_gradients(outputs):
        gradients = make_grad_outputs(outputs)
        gradients[0][0] = math.nan
        return gradients

    problem = SMALL[op]().to(target.device)
    with deterministic():
        repeatable = run(problem, make_nan_gradients)
    for results in (run(problem, make_nan_gradients), repeatable):
        assert results[f"grad {problem.batch_name}"][0].isnan().any()


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
@each_op_and_target(is_kernel)
def test_deterministic_mode_is_accurate_at_any_scale(op, target, scale):
    def scaled(gradients):
        return [scale * g for g in gradients]

    assert_accurate(SMALL[op](), target, edit_upstream=scaled, context=deterministic)


@pytest.mark.parametrize("threads", [2, 3])
@each_op_and_target(lambda target: target.backend == "cpu")
def test_cpu_results_repeat_bit_for_bit(op, target, threads):
    problem, before = LARGE[op](), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        if threads == 3:
            assert_accurate(problem, target)
        first = run(problem)
        for _ in range(2):
            assert_identical(differentiate(problem), first)
    finally:
        torch.set_num_threads(before)


@each_op_and_target(is_kernel)
def test_the_harness_poisons_what_the_kernels_write_into(op, target):
    problem = SMALL[op]().to(target.device)
    with poison_allocations() as poisoned:
        problem()
    assert poisoned
