"""graph_conv's `edge_weight`, `sender_weight`, per-node bias and leading dimensions."""

import contextlib
import io
import math

import pytest
import torch
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import pose_kernels as pk

from . import layouts
from .harness import (
    DTYPES,
    assert_accurate,
    assert_accurate_for_any,
    assert_identical,
    differentiate,
    format_dtype,
    run,
    use_threads,
)
from .problems import GRAPH_CONV_STRATEGIES, make_graph_conv_problem
from .targets import each_target, is_default_kernel, is_kernel, is_native_kernel, is_reference
from .torch_op_calls import detach_all, record_torch_op_calls

OP = "graph_conv"
EDGES = ("node_weight", "node_bias", "edge_weight")
EVERYTHING = (*EDGES, "sender_weight")
# The two orders of evaluation.
each_order = pytest.mark.parametrize("optional", [EDGES, EVERYTHING], ids=["E", "E+S"])
OPTIONAL = [
    ("bias", "edge_weight"),
    ("node_bias",),
    ("sender_weight",),
    ("bias", "edge_weight", "sender_weight"),
    EDGES,
    EVERYTHING,
]


def make_problem(optional=EVERYTHING, **arguments):
    """Few nodes and categories, since Triton's interpreter runs a program for each pair."""
    defaults = {"nodes": 3, "categories": 2, "density": 0.5}
    return make_graph_conv_problem(optional=optional, **defaults | arguments)


def is_emulated(target):
    return target.emulated


def is_default_native_kernel(target):
    return is_default_kernel(target) and is_native_kernel(target)


@each_order
@each_target(OP, is_reference)
def test_the_reference_is_the_formula(target, optional):
    problem = make_graph_conv_problem(optional=optional).to(target.device, torch.float64)
    adjacency = problem["graph"].adjacency

    def evaluate_formula(x, weight, node_weight, bias, edge_weight, sender_weight=1):
        edges = adjacency * edge_weight.where(adjacency != 0, 0)
        terms = (edges @ (x[:, None] @ weight * sender_weight)) * node_weight
        return ((terms.sum(1) + bias).relu(),)

    assert_close(differentiate(problem), differentiate(problem, call=evaluate_formula))


@each_target(OP)
def test_each_weight_belongs_to_its_end_of_the_edge(target):
    def tensor(values):
        return torch.tensor(values, device=target.device)

    y = pk.graph_conv(
        tensor([[3.0], [5]]),
        pk.CategoryGraph(tensor([[[0.0, 2], [0, 0]]])),
        tensor([[[7.0]]]),
        node_weight=tensor([[[11.0], [13]]]),
        bias=tensor([[-1.0], [-2]]),
        edge_weight=tensor([[[29.0, 17], [31, 37]]]),
        sender_weight=tensor([[[19.0], [23]]]),
    )
    assert y.tolist() == [[2 * 17 * 5 * 7 * 23 * 11 - 1], [-2]]


@pytest.mark.parametrize("optional", OPTIONAL[:-2], ids="+".join)
@each_target(OP, is_kernel, exhaustive=is_emulated)
def test_optional_arguments(target, optional):
    assert_accurate(make_problem(optional, activation=None), target)


@pytest.mark.parametrize("dtype", DTYPES, ids=format_dtype)
@each_order
@each_target(OP, exhaustive=is_emulated)
def test_values_and_gradients(target, optional, dtype):
    assert_accurate(make_problem(optional), target, dtype)


@pytest.mark.parametrize(
    ("optional", "density"), [(EDGES, 0.5), (EVERYTHING, 0.5), (EVERYTHING, 1.0)]
)
@each_target(OP, lambda target: target.backend == "triton")
def test_two_tiles_of_samples(target, optional, density):
    assert_accurate(make_problem(optional, batch=17, density=density), target)


@each_order
@each_target(OP, lambda target: target.backend == "triton", exhaustive=is_emulated)
def test_several_tiles_in_each_dimension(target, optional):
    assert_accurate(
        make_problem(optional, batch=131, nodes=2, widths=(40, 130), density=0.7), target
    )


@pytest.mark.parametrize("density", [0.0, 1.0])
@each_order
@each_target(OP, exhaustive=is_emulated)
def test_no_edges_and_all_edges(target, optional, density):
    assert_accurate(make_problem(optional, density=density, batch=17), target)


@each_order
@each_target(OP, is_native_kernel)
def test_gradcheck(target, optional):
    problem = make_problem(optional, batch=2, widths=(2, 3)).to(target.device, torch.float64)
    assert torch.autograd.gradcheck(problem, problem.leaves())


@each_order
@each_target(OP, is_default_kernel, exhaustive=is_emulated)
def test_each_gradient_alone(target, optional):
    problem = make_problem(optional, nodes=2, density=0.7)
    for name in problem.inputs:
        assert_accurate(problem, target, grad_names=[name])


@pytest.mark.parametrize(
    "layout", [layouts.reverse_dimensions, layouts.double_strides, layouts.crop_from_larger]
)
@each_order
@each_target(OP, is_native_kernel)
def test_any_strides(target, optional, layout):
    assert_accurate(make_problem(optional, widths=(16, 32)), target, layout=layout)


@each_target(OP, is_kernel, exhaustive=is_emulated)
def test_expanded_weights_and_gradient(target):
    problem = make_problem(density=1.0, widths=(16, 16), activation=None).to(target.device)
    names = "edge_weight", "sender_weight", "bias"
    problem = problem.given(**{name: problem[name][:1].expand_as(problem[name]) for name in names})
    assert_accurate(
        problem, target, edit_upstream=lambda grads: [grads[0].new_ones(()).expand_as(grads[0])]
    )


@each_target(OP, is_native_kernel)
def test_any_shape(target):
    assert_accurate_for_any(
        target,
        make_problem,
        **GRAPH_CONV_STRATEGIES,
        optional=st.sampled_from(OPTIONAL),
    )


# Batch, nodes and widths, for the paths in docs/cpu-kernels.md.
SIZES = {
    "several blocks": (131, 9, (40, 72)),
    "columns split among threads": (1, 30, (128, 144)),
    "more nodes than a block": (2, 270, (17, 16)),
    "thin": (70, 9, (70, 3)),
    "few outputs": (70, 9, (24, 5)),
    "narrow input": (70, 9, (3, 70)),
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("optional", [OPTIONAL[0], EDGES, EVERYTHING], ids=["E", "E+F", "E+S"])
@each_target(OP, is_native_kernel)
def test_each_partition_of_the_work(target, optional, size):
    batch, nodes, widths = SIZES[size]
    problem = make_problem(optional, batch=batch, nodes=nodes, widths=widths, density=2 / nodes)
    with use_threads(3):
        assert_accurate(problem, target)
        problem = problem.to(target.device)
        assert_identical(differentiate(problem), differentiate(problem))


@each_target(OP, is_kernel)
def test_edge_weight_is_read_only_at_edges_even_where_it_is_zero(target):
    problem = make_problem(("edge_weight",), activation=None)
    is_edge = problem["graph"].adjacency != 0
    assert problem["edge_weight"][~is_edge].isnan().all()
    problem["edge_weight"][is_edge] = 0
    gradient = assert_accurate(problem, target)["grad edge_weight"]
    assert torch.equal(gradient.cpu() != 0, is_edge)


@pytest.mark.parametrize("widths", [(19, 21), (3, 21), (19, 3)], ids=str)
@each_order
@each_target(OP, exhaustive=is_emulated)
def test_nan_travels_only_along_edges(target, optional, widths):
    adjacency = torch.zeros(2, 3, 3)
    adjacency[0, 0, 1] = adjacency[0, 1, 2] = adjacency[1, 1, 1] = 1
    problem = make_problem(optional, widths=widths, density=1.0, activation=None)
    problem = problem.given(graph=pk.CategoryGraph(adjacency)).to(target.device)
    clean = run(problem)
    problem["x"][:, 0] = math.nan  # node 0 sends nothing
    if problem["sender_weight"] is not None:
        problem["sender_weight"][~adjacency.any(1)] = math.nan
    assert_close(run(problem), clean)

    def make_nan_gradient(outputs):
        return [
            torch.ones_like(outputs[0]).index_fill(1, torch.tensor([0]).to(target.device), math.nan)
        ]

    is_nan = run(problem, make_nan_gradient)["grad edge_weight"].isnan()
    assert is_nan.nonzero().tolist() == [[0, 0, 1]]


@pytest.mark.parametrize("empty", [{"batch": 0}, {"widths": (0, 5)}, {"widths": (17, 0)}], ids=str)
@each_order
@each_target(OP, is_kernel, exhaustive=is_emulated)
def test_empty_dimensions(target, optional, empty):
    problem = make_problem(optional, batch=empty.get("batch", 2), widths=(17, 5))
    width_in, width_out = empty.get("widths", (17, 5))
    names = set(problem.inputs) - {"x", "edge_weight"}
    sliced = {name: problem[name][..., :width_out] for name in names}
    sliced |= {"x": problem["x"][..., :width_in], "weight": sliced["weight"][:, :width_in]}
    assert_accurate(problem.given(**sliced), target)


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 3), (0, 2)], ids=str)
@each_target(OP, lambda target: is_default_native_kernel(target) or is_reference(target))
def test_leading_dimensions(target, leading):
    problem = make_problem(batch=math.prod(leading)).to(target.device)
    x = layouts.reverse_dimensions(problem["x"].view(*leading, 3, 19))
    results, expected = differentiate(problem.given(x=x)), differentiate(problem)
    for name in ("output", "grad x"):
        expected[name] = expected[name].view(*leading, *expected[name].shape[1:])
    assert_close(results, expected)


@each_target(OP, is_default_native_kernel)
def test_autocast_lowers_every_weight(target):
    problem = make_problem().to(target.device)
    with torch.autocast(target.device, torch.bfloat16):
        lowered = problem.given(x=problem["x"][None])()[0][0]
    assert_identical(lowered, problem.to(target.device, torch.bfloat16)()[0])


@pytest.mark.parametrize("needed", [None, ["edge_weight"], ["node_weight"], []], ids=str)
@each_order
@each_target(OP, is_default_native_kernel)
def test_the_flop_counter_agrees_with_the_reference(target, optional, needed):
    problem, counts = make_problem(optional).to(target.device), []
    needed = needed and [*needed, "weight"]
    for backend in (target.backend, "reference"):
        with pk.use_backend(backend), FlopCounterMode(display=False) as counter:
            differentiate(problem, grad_names=needed)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("name", ["edge_weight", "sender_weight", "bias"])
@pytest.mark.parametrize(
    "change",
    [lambda x: x[1:], lambda x: x[..., :1], lambda x: x[None], lambda x: x.double()],
    ids=["first dimension", "last dimension", "rank", "dtype"],
)
@each_target(OP, lambda target: is_default_kernel(target) or is_reference(target))
def test_a_bad_argument_raises_with_its_name(target, name, change):
    problem = make_problem().to(target.device)
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        problem.given(**{name: change(problem[name])})()


@each_target(
    OP, lambda target: is_default_kernel(target) and not target.on_gpu, exhaustive=is_emulated
)
def test_a_direct_call_with_corrupt_tables_stays_in_bounds(target):
    problem = make_problem(nodes=2, density=1.0).map(layouts.misalign)
    for torch_op, arguments in record_torch_op_calls(problem):
        for index in (-(2**31), 2**31 - 1):
            changed = [
                x.masked_fill(torch.rand(x.shape) < 0.3, index)
                if torch.is_tensor(x) and x.ndim == 3 and x.dtype == torch.int32
                else x
                for x in detach_all(arguments)
            ]
            with contextlib.suppress(ValueError):
                assert all(y.isfinite().all() for y in tree_leaves(torch_op(*changed)))


def make_traced_problem(optional, target):
    """opcheck compares the inputs before and after a call, which NaN would fail."""
    return make_problem(optional).map(torch.nan_to_num).to(target.device)


# torch triggers this warning itself and hides it, which an "error" filter prevents.
@pytest.mark.filterwarnings("ignore:The .grad attribute:UserWarning:torch._subclasses.meta_utils")
@each_order
@each_target(OP, is_default_native_kernel)
def test_opcheck(target, optional):
    forward, backward = record_torch_op_calls(make_traced_problem(optional, target))
    leaves = tree_map_only(
        torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), forward[1]
    )
    checks = [
        torch.library.opcheck(forward[0], leaves),
        torch.library.opcheck(backward[0], detach_all(backward[1])),
    ]
    assert {outcome for check in checks for outcome in check.values()} == {"SUCCESS"}


@pytest.mark.parametrize("sender_weight", [False, True])
@each_target(OP, is_default_native_kernel)
def test_the_layer_compiles_and_exports_with_any_leading_sizes(target, sender_weight):
    torch.compiler.reset()
    graph = make_problem().to(target.device)["graph"]
    options = {"edge_weight": True, "sender_weight": sender_weight, "node_bias": True}
    layer = pk.nn.GraphConv(graph, 19, 21, **options)

    def compute_gradients(module):
        torch.manual_seed(0)
        y = module(torch.randn(4, 5, 3, 19, device=target.device))
        return y, torch.autograd.grad(y.square().sum(), list(module.parameters()))

    expected = compute_gradients(layer)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(compute_gradients(compiled), expected)
    shapes = [{0: torch.export.Dim("batch"), 1: torch.export.Dim("frames")}]
    example = torch.zeros(2, 6, 3, 19, device=target.device)
    # A program exported without gradients stores no products, and must still train.
    with torch.set_grad_enabled(False):
        program = torch.export.export(layer, (example,), dynamic_shapes=shapes)
    assert "pose_kernels.graph_conv" in str(program.graph)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    assert_close(compute_gradients(torch.export.load(file).module()), expected)
