"""The ops under torch's compiler, exporter and autocast, and as registered torch ops."""

import contextlib
import io
import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import pose_kernels as pk

from . import layouts
from .harness import differentiate, format_dtype
from .problems import MINIMAL, TINY
from .targets import each_op_and_target, each_target, is_default_kernel, is_kernel
from .torch_op_calls import detach_all, record_torch_op_calls


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def is_default_backend(target):
    return is_default_kernel(target) or not target.is_kernel


class Layer(torch.nn.Module):
    """An op with its geometry passed in, between two steps that a compiler may fuse or reorder."""

    def __init__(self, problem):
        super().__init__()
        self.op, self.names = problem.op, list(problem.inputs)
        self.options = {
            name: value
            for name, value in problem.constants.items()
            if isinstance(value, str | float | bool)
        }

    def arguments(self, problem):
        geometry = {name: x for name, x in problem.constants.items() if name not in self.options}
        return geometry, *problem.inputs.values()

    def forward(self, geometry, *inputs):
        named = {name: 2 * x for name, x in zip(self.names, inputs, strict=True)}
        outputs = getattr(pk, self.op)(**named, **geometry, **self.options)
        return tuple(y + 1 for y in tree_leaves(outputs))


def assert_same_as_eager(traced, problem):
    layer = Layer(problem)
    geometry, *_ = layer.arguments(problem)
    expected = differentiate(problem, call=lambda *inputs: layer(geometry, *inputs))
    results = differentiate(problem, call=lambda *inputs: traced(geometry, *inputs))
    assert_close(results, expected, rtol=1e-4, atol=1e-4)


# torch triggers this warning itself and hides it, which an "error" filter prevents.
@pytest.mark.filterwarnings("ignore:The .grad attribute:UserWarning:torch._subclasses.meta_utils")
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, layouts.channels_last])
@each_op_and_target(is_default_kernel)
def test_opcheck(op, target, layout):
    problem = MINIMAL[op]().to(target.device).map(layout)
    (forward, arguments), (backward, backward_arguments) = record_torch_op_calls(problem)

    def as_leaf(x):
        return x.detach().requires_grad_(x.requires_grad)

    checks = [
        torch.library.opcheck(forward, tree_map_only(torch.Tensor, as_leaf, arguments)),
        torch.library.opcheck(backward, detach_all(backward_arguments)),
    ]
    assert {outcome for check in checks for outcome in check.values()} == {"SUCCESS"}


@each_op_and_target(lambda target: is_default_kernel(target) or target.id == "reference")
def test_one_compiled_graph_serves_any_batch(op, target):
    counter = CompileCounterWithBackend("aot_eager")
    problems = [MINIMAL[op](batch=batch).to(target.device) for batch in (3, 2, 4)]
    compiled = torch.compile(Layer(problems[0]), fullgraph=True, backend=counter)
    for problem in problems:
        if op == "graph_conv":
            problem = problem.given(graph=problems[0]["graph"])
        assert_same_as_eager(compiled, problem)
    assert counter.frame_count <= 2  # the first is specialised, the second has a symbolic batch


@each_op_and_target(lambda target: is_default_kernel(target) and not target.emulated)
def test_inductor(op, target):
    problem = MINIMAL[op]().to(target.device).map(layouts.channels_last)
    assert_same_as_eager(torch.compile(Layer(problem), fullgraph=True), problem)


@each_op_and_target(is_default_kernel)
def test_an_exported_program_round_trips_through_a_file(op, target):
    problem = MINIMAL[op]().to(target.device)
    layer = Layer(problem)
    program = torch.export.export(layer, layer.arguments(problem))
    assert f"pose_kernels.{op}" in str(program.graph)
    program.example_inputs = None
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    fresh = MINIMAL[op]().to(target.device)
    if op == "graph_conv":
        fresh = fresh.given(graph=problem["graph"])
    assert_same_as_eager(torch.export.load(file).module(), fresh)


@each_op_and_target(is_default_kernel, ops=["unproject"])
def test_geometry_may_be_made_inside_a_compiled_function(op, target):
    problem = MINIMAL[op]().to(target.device)
    rig = problem["cameras"]

    def locate(heatmaps, center):
        cameras = pk.Cameras(rig.K, rig.R, rig.t, (64, 48), rig.distortion)
        grid = pk.VoxelGrid(center, 0.3, (2, 4, 7))
        return pk.soft_argmax(pk.unproject(heatmaps, cameras, grid), grid, beta=2.0)

    compiled = torch.compile(locate, fullgraph=True, backend="aot_eager")
    arguments = problem["heatmaps"], problem["grid"].center
    assert_close(compiled(*arguments), locate(*arguments))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=format_dtype)
@each_op_and_target(is_default_backend)
def test_autocast_lowers_only_matrix_products(op, target, dtype):
    problem = MINIMAL[op]().to(target.device)

    def run_under_autocast(*inputs):
        with torch.autocast(target.device, dtype):
            return problem(*inputs)

    def cast_explicitly(*inputs):
        return problem(*(x.to(dtype) if op == "graph_conv" else x for x in inputs))

    assert_close(
        differentiate(problem, call=run_under_autocast),
        differentiate(problem, call=cast_explicitly),
    )


def assert_compiles_once(function, x, values, backend):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    for value in values:
        results = [f(x, value) for f in (compiled, function)]
        assert_close(*results)
        if x.requires_grad:
            assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in results))
    # Dynamo may trace again, and hand its back end a second graph, before the first call ends.
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x, 0.123)
    assert counter.frame_count <= 2
    return compiled


@each_op_and_target(is_default_backend, ops=["soft_argmax", "soft_argmax_2d"])
def test_one_compiled_graph_serves_any_beta(op, target):
    problem = MINIMAL[op]().to(target.device)
    (logits,) = problem.leaves()

    def locate(logits, beta):
        if op == "soft_argmax_2d":
            return pk.soft_argmax_2d(logits[0], beta)
        return pk.soft_argmax(logits, problem["grid"], beta=beta)

    values = [0.5 + step / 3 for step in range(3 if target.emulated else 12)]
    uses_inductor = op == "soft_argmax" and target.is_kernel and not target.emulated
    backend = "inductor" if uses_inductor else "aot_eager"
    compiled = assert_compiles_once(locate, logits, values, backend)
    if not target.on_gpu:  # where a failed assertion would end the process's use of the device
        with pytest.raises(RuntimeError, match="beta must be positive"):
            compiled(logits, -1.0)


@each_target("render_heatmaps", is_default_backend)
def test_one_compiled_graph_serves_any_sigma(target):
    def render(keypoints, sigma):
        return pk.render_heatmaps(keypoints, (6, 7), sigma)

    keypoints = 6 * torch.rand(2, 2, 2, 2, 3, device=target.device)
    keypoints.requires_grad_(not target.emulated)
    assert_compiles_once(render, keypoints, [0.5 + step / 3 for step in range(12)], "aot_eager")


@pytest.mark.parametrize("needed", [["x", "weight", "node_weight"], ["weight"], ["x"], []], ids=str)
@each_target("graph_conv", is_default_backend)
def test_the_flop_counter_counts_graph_conv(target, needed):
    problem = MINIMAL["graph_conv"](batch=5, widths=(7, 11)).to(target.device)
    differentiate(problem, grad_names=needed)
    with FlopCounterMode(display=False) as counter:
        differentiate(problem, grad_names=needed)
    products = 1 + ("x" in needed) + ("weight" in needed)
    categories, nodes, _ = problem["graph"].shape
    assert counter.get_total_flops() == products * 2 * 5 * categories * nodes * 7 * 11


@each_op_and_target(lambda target: is_default_kernel(target) and target.id != "triton-emulated")
def test_a_vectorised_jacobian(op, target):
    problem = TINY[op]().to(target.device, torch.float64)
    inputs = tuple(problem.inputs.values())
    with pk.use_backend("reference"):
        expected = torch.autograd.functional.jacobian(problem, inputs)
    assert_close(torch.autograd.functional.jacobian(problem, inputs, vectorize=True), expected)
    of_first = torch.autograd.functional.jacobian(
        lambda x: problem(x, *inputs[1:])[0], inputs[0], vectorize=True
    )
    assert_close(of_first, expected[0][0])


def make_problem_with_indices(op, lens=0):
    extra = {"frame_index": torch.tensor([1, 0]), "image_to_heatmap": torch.eye(2, 3) / 5}
    return MINIMAL[op](lens=lens, **extra) if op == "unproject" else MINIMAL[op]()


def mutate_each_tensor(arguments, change):
    """Each way to apply `change` to one of the tensors."""
    for argument_index, argument in enumerate(arguments):
        if torch.is_tensor(argument):
            for changed in change(argument):
                yield (*arguments[:argument_index], changed, *arguments[argument_index + 1 :])


def is_kernel_on_cpu(target):
    """Where a stray read finds the NaN around a tensor, or AddressSanitizer, and spares others."""
    return is_kernel(target) and not target.on_gpu


@each_op_and_target(is_kernel_on_cpu)
def test_a_direct_call_checks_every_shape_and_dtype(op, target):
    def make_invalid_variants(x):
        yield from (layouts.crop_from_larger(x.narrow(d, 0, n - 1)) for d, n in enumerate(x.shape))
        yield from (x[None, None, None], x.to(torch.int8))

    for torch_op, arguments in record_torch_op_calls(make_problem_with_indices(op, lens=5)):
        rejected_count = 0
        for changed in mutate_each_tensor(detach_all(arguments), make_invalid_variants):
            try:
                outputs = torch_op(*changed)
            except (ValueError, TypeError, IndexError):
                rejected_count += 1
            else:
                assert not any(y.isnan().any() for y in tree_leaves(outputs)[:1])
        assert rejected_count


@pytest.mark.parametrize("index", [-(2**31), 1000, 2**31 - 1])
@each_op_and_target(is_kernel_on_cpu, ops=["graph_conv", "unproject"])
def test_a_direct_call_with_out_of_range_indices_stays_in_bounds(op, target, index):
    def make_out_of_range_indices(x):
        if not x.is_floating_point():
            yield torch.full_like(x, index)
            yield x.masked_fill(torch.rand(x.shape) < 0.3, index)

    problem = make_problem_with_indices(op).map(layouts.misalign)
    for torch_op, arguments in record_torch_op_calls(problem):
        for changed in mutate_each_tensor(detach_all(arguments), make_out_of_range_indices):
            with contextlib.suppress(ValueError, IndexError):
                outputs = tree_leaves(torch_op(*changed))
                assert all(math.isfinite(y.sum()) for y in outputs if y is not None)
