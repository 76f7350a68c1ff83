"""The benchmarks' sizes, and sizes that no 32-bit index reaches."""

import filelock
import pytest
import torch

import pose_kernels as pk

from . import layouts
from .harness import (
    assert_accurate,
    differentiate,
    format_dtype,
    make_grad_outputs,
    poison_allocations,
)
from .problems import LARGE, make_headline_problem
from .targets import each_op_and_target, is_default_kernel


def is_default_native_kernel(target):
    return is_default_kernel(target) and not target.emulated


@each_op_and_target(is_default_native_kernel)
def test_headline_sizes(op, target):
    assert_accurate(make_headline_problem(op), target)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=format_dtype)
@each_op_and_target(lambda target: is_default_native_kernel(target) and target.on_gpu)
def test_headline_sizes_in_half_precision_and_channels_last(op, target, dtype):
    assert_accurate(make_headline_problem(op), target, dtype, layout=layouts.channels_last)


def repeat_problem(problem, times):
    """The problem with its batch laid end to end `times` times."""

    def repeat(x):
        return x.repeat(times, *[1] * (x.ndim - 1))

    names = {problem.batch_name, "view_weights", "sigma"} & problem.inputs.keys()
    changes = {name: repeat(problem[name]) for name in names}
    if (grid := problem["grid"]) is not None:
        center, rotation = repeat(grid.center), repeat(grid.rotation)
        changes["grid"] = pk.VoxelGrid(center, grid.spacing, grid.shape, rotation)
    return problem.given(**changes)


@each_op_and_target(is_default_native_kernel)
def test_the_last_rows_of_a_huge_batch(op, target, tmp_path_factory):
    """Past 2³¹ elements on a GPU. A CPU would take too long: it has the test of large strides."""
    problem = LARGE[op]().to(target.device, torch.bfloat16)
    if op == "graph_conv":
        problem = problem.given(activation=None)
    grad_outputs = make_grad_outputs(problem())
    expected = differentiate(problem)
    large = expected["output"] if op in ("unproject", "render_heatmaps") else problem.batch
    times = 2**31 // large.numel() + 2 if target.on_gpu else 3

    def make_gradients_for_last_rows(outputs):
        gradients = [torch.zeros_like(y) for y in outputs]
        for gradient, seed in zip(gradients, grad_outputs, strict=True):
            gradient[-len(seed) :] = seed
        return gradients

    def compute_last_rows():
        with poison_allocations():
            results = differentiate(repeat_problem(problem, times), make_gradients_for_last_rows)
        assert all(x.sum(dtype=torch.float32).isfinite() for x in results.values())
        return {name: x[-len(expected[name]) :].double() for name, x in results.items()}

    # Tens of gigabytes: parallel workers take turns.
    with filelock.FileLock(tmp_path_factory.getbasetemp().parent / "huge.lock"):
        results = compute_last_rows()
        torch.cuda.empty_cache()
    for name, result in results.items():
        assert (result - expected[name]).norm() <= 2**-7 * expected[name].double().norm(), name
