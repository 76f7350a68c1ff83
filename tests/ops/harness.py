"""Runs a problem with poisoned allocations, and compares the result with the float64 reference."""

import contextlib
import math
from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import pose_kernels as pk
from pose_kernels.ops import memory, torch_internals

from .problems import compute_stable_mask

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
SCRATCH_PER_THREAD = 4e6
OUTPUT_NAMES = ("output", "peak", "variance", "logsumexp")


def format_dtype(dtype):
    return str(dtype).removeprefix("torch.")


@contextlib.contextmanager
def poison_allocations():
    """Fill uninitialised tensors with NaN, or huge integers, so that unwritten elements show."""
    made = []

    def wrap_allocator(allocate):
        def poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            made.append(tensor)
            return tensor.fill_(
                math.nan if tensor.is_floating_point() else _get_poison_value(tensor.dtype)
            )

        return poisoned

    allocators = [
        (torch, name) for name in ("empty", "empty_like", "empty_strided", "empty_permuted")
    ]
    allocators += [(torch.Tensor, name) for name in ("new_empty", "new_empty_strided")]
    allocators += [(torch_internals, f"_empty_strided_{device}") for device in ("cpu", "cuda")]
    memory.pool.clear()
    with contextlib.ExitStack() as stack:
        for owner, name in allocators:
            stack.enter_context(
                mock.patch.object(owner, name, wrap_allocator(getattr(owner, name)))
            )
        yield made


def _get_poison_value(dtype):
    return True if dtype == torch.bool else torch.iinfo(dtype).max // 2


@contextlib.contextmanager
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


@contextlib.contextmanager
def use_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def make_grad_outputs(outputs, dtype=torch.float32):
    """Gradients for the outputs: the same on every call, and exact in `dtype`."""
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(y.shape, generator=generator).to(dtype).to(y) for y in outputs]


def differentiate(problem, upstream=make_grad_outputs, grad_names=None, call=None):
    """Outputs and gradients by name. `upstream` may give None for an output that is not used."""
    grad_names = list(problem.inputs) if grad_names is None else grad_names
    leaves = {
        name: x.detach().requires_grad_(name in grad_names) for name, x in problem.inputs.items()
    }
    outputs = (call or problem)(*leaves.values())
    results = {name: y.detach() for name, y in zip(OUTPUT_NAMES, outputs, strict=False)}
    if grad_names:
        used = [(y, g) for y, g in zip(outputs, upstream(outputs), strict=True) if g is not None]
        used_outputs, grad_outputs = zip(*used, strict=True)
        gradients = torch.autograd.grad(
            used_outputs, [leaves[name] for name in grad_names], grad_outputs
        )
        results |= {f"grad {name}": g for name, g in zip(grad_names, gradients, strict=True)}
    return results


def run(problem, upstream=make_grad_outputs, grad_names=None):
    """`differentiate` with allocations poisoned, checking that no argument is written."""
    originals = []

    def record_originals(tensors):
        originals.extend((x, x.clone()) for x in tree_leaves(tensors) if torch.is_tensor(x))
        return tensors

    record_originals([problem.inputs, problem.constants])
    if problem.batch.is_cuda:
        # A signature's first call takes Triton's launcher. The second is the replay that users get.
        differentiate(problem, upstream, grad_names)
    with poison_allocations():
        results = differentiate(
            problem, lambda outputs: record_originals(upstream(outputs)), grad_names
        )
    for tensor, original in originals:
        assert_identical(tensor, original, "an argument was written")
    return results


def assert_identical(actual, expected, message="results differ"):
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{message}: {text}"
    )


def assert_accurate(
    problem,
    target,
    dtype=torch.float32,
    *,
    layout=lambda x: x,
    edit_upstream=lambda gradients: gradients,
    grad_names=None,
    floor=0.0,
    context=contextlib.nullcontext,
):
    """Hold a problem's values and gradients to the documented tolerances, and return them.

    Args:
        layout: restrides each tensor that the op is given, gradients included.
        edit_upstream: changes the list of the outputs' gradients.
        grad_names: the inputs to differentiate; all by default.
        floor: the least norm that errors are relative to, for results that may cancel to nothing.
        context: entered around the target's run, but not the reference's.
    """
    problem = problem.to(target.device, dtype).map(layout, layout)
    exact_problem = problem.to(target.device, torch.float64)

    def upstream(outputs):
        first, *others = make_grad_outputs(outputs, dtype)
        return edit_upstream([first * stable_mask, *others])

    def restrided_upstream(outputs):
        return [g if g is None else layout(g) for g in upstream(outputs)]

    with pk.use_backend("reference"):
        stable_mask = compute_stable_mask(exact_problem, dtype)
        exact = differentiate(exact_problem, restrided_upstream, grad_names)
        float32_reference = differentiate(problem.to(target.device), restrided_upstream, grad_names)
    with context():
        results = run(problem, restrided_upstream, grad_names)

    assert results.keys() == exact.keys()
    for name, result in results.items():
        is_statistic = problem.op.startswith("soft_argmax") and name in OUTPUT_NAMES
        keeps_float32 = is_statistic or problem.is_geometry(name.removeprefix("grad "))
        expected_dtype = torch.promote_types(dtype, torch.float32) if keeps_float32 else dtype
        assert result.dtype == expected_dtype, f"{name} is {result.dtype}"
        assert result.shape == exact[name].shape, f"{name} has shape {result.shape}"
        compared_tensors = result, exact[name], float32_reference[name]
        if name == "output":
            compared_tensors = [x.where(stable_mask, 0) for x in compared_tensors]
        min_norm = _get_grid_extent(problem) * math.sqrt(result.numel()) if name == "output" else 0
        _assert_within_tolerance(problem.op, name, *compared_tensors, min_norm or None, floor)
    return results


def _get_grid_extent(problem):
    """Positions are measured against the grid's extent, since their origin is arbitrary."""
    if not problem.op.startswith("soft_argmax"):
        return 0
    sizes = torch.tensor(problem.batch.shape[2:])
    return float((sizes * (1 if problem["grid"] is None else problem["grid"].spacing.cpu())).max())


def _assert_within_tolerance(op, name, result, exact, float32_reference, norm, floor):
    finite = exact.isfinite()
    assert torch.equal(result.isfinite(), finite), (
        f"{name}: {int((~result.isfinite()).sum())} elements are not finite; "
        f"in the reference, {int((~finite).sum())}"
    )
    assert result[exact.isnan()].isnan().all(), f"{name}: a NaN became infinite"

    def distance(x):
        return float((x.double() - exact).where(finite, 0).norm())

    norm = max(norm or distance(torch.zeros_like(exact)), floor)
    allowed = max(1e-5 * norm, 2 * distance(float32_reference))
    if result.dtype == torch.float64:
        allowed = 1e-11 * norm
    elif result.dtype != torch.float32:
        rounding = distance(exact.to(result.dtype))
        allowed = max(allowed, (4 if op == "graph_conv" else 2) * rounding)
    error = distance(result)
    assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}, norm {norm:.3g}"


def assert_accurate_for_any(target, build, **strategies):
    """`assert_accurate` on problems built from drawn arguments."""

    @settings(max_examples=target.examples)
    @given(st.integers(0, 2**31), st.fixed_dictionaries(strategies))
    def check(seed, arguments):
        torch.manual_seed(seed)
        assert_accurate(build(**arguments), target, floor=1.0)

    check()


def get_scratch_limit(problem, backward, thread_count):
    """The bytes that a call may take besides its results."""
    input_bytes = sum(x.nbytes for x in problem.inputs.values())
    # A repacked copy of the inputs, and an accumulator for each gradient. Both may pad 17 channels
    # to a whole number of vectors. The other ops read their inputs in place.
    copies = {"graph_conv": 1, "unproject": 32 / 17}.get(problem.op, 0)
    return copies * (2 if backward else 1) * input_bytes + thread_count * SCRATCH_PER_THREAD
