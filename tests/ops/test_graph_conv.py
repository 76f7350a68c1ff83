import math

import pytest
import torch
from hypothesis import strategies as st
from torch.testing import assert_close

import pose_kernels as pk
from bench.ops.graph_conv_cases import make_multi_view_adjacency

from .harness import assert_accurate, assert_accurate_for_any, assert_identical, run
from .problems import GRAPH_CONV_STRATEGIES, make_graph_conv_problem
from .targets import each_target, is_kernel, is_reference

OP = "graph_conv"
OPTIONAL = [(), ("node_weight",), ("bias",), ("node_weight", "bias")]


@each_target(OP, is_reference)
def test_the_reference_is_the_formula(target):
    problem = make_graph_conv_problem().to(target.device, torch.float64)
    x, weight, node_weight, bias = problem.inputs.values()
    terms = zip(problem["graph"].adjacency, weight, node_weight, strict=True)
    assert_close(problem()[0], (sum((a @ x @ w) * f for a, w, f in terms) + bias).relu())


@each_target(OP)
def test_rows_receive_and_node_weight_is_the_receivers(target):
    def tensor(values):
        return torch.tensor(values, device=target.device)

    only_1_to_0 = pk.CategoryGraph(tensor([[[0.0, 2], [0, 0]]]))
    x, weight, node_weight = tensor([[[3.0], [5]]]), tensor([[[7.0]]]), tensor([[[11.0], [13]]])
    y = pk.graph_conv(x, only_1_to_0, weight, node_weight, tensor([-1.0]))
    assert y.flatten().tolist() == [2 * 5 * 7 * 11 - 1, -1]


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("optional", OPTIONAL, ids="+".join)
@each_target(OP, is_kernel)
def test_optional_arguments(target, optional, activation):
    assert_accurate(make_graph_conv_problem(optional=optional, activation=activation), target)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(
    "widths",
    [(2, 128), (128, 3), (1, 1), pytest.param((256, 512), marks=pytest.mark.exhaustive)],
    ids=str,
)
@each_target(OP, is_kernel)
def test_the_widths_of_real_layers(target, widths, dtype):
    assert_accurate(make_graph_conv_problem(17, 4, 2, widths, density=0.4), target, dtype)


@each_target(OP, is_kernel)
def test_the_multi_view_skeleton(target):
    adjacency = make_multi_view_adjacency(1 if target.emulated else 4)
    problem = make_graph_conv_problem(categories=len(adjacency), nodes=adjacency.shape[1])
    assert_accurate(problem.given(graph=pk.CategoryGraph(adjacency)), target)


@pytest.mark.parametrize("density", [0.0, 1.0])
@each_target(OP)
def test_no_edges_and_all_edges(target, density):
    assert_accurate(make_graph_conv_problem(density=density), target)


@each_target(OP, is_kernel)
def test_a_batch_of_several_tiles(target):
    assert_accurate(make_graph_conv_problem(batch=267, nodes=3, density=0.5), target)


@pytest.mark.parametrize("density", [0.3, 1.0])
@pytest.mark.parametrize("widths", [(5, 7), (70, 3)], ids=str)
@each_target(OP, lambda target: target.backend == "triton")
def test_weight_gradients_in_two_passes(target, widths, density):
    """With few inputs, the partial sums overwrite the masked gradient as the passes consume it."""
    assert_accurate(make_graph_conv_problem(131, 3, 2, widths, density), target)


@each_target(OP, is_kernel)
def test_any_shape(target):
    assert_accurate_for_any(
        target,
        make_graph_conv_problem,
        **GRAPH_CONV_STRATEGIES,
        optional=st.sampled_from(OPTIONAL),
    )


@pytest.mark.parametrize("activation", [None, "relu"])
@each_target(OP)
def test_nan_travels_only_along_edges(target, activation):
    problem = make_graph_conv_problem(activation=activation)
    problem["x"][2, 1, 4] = math.nan
    expected = torch.zeros(5, 6, 21, dtype=torch.bool)
    expected[2] = problem["graph"].adjacency[:, :, 1].any(0)[:, None]
    assert 0 < expected[2].sum() < expected[2].numel()
    assert torch.equal(
        run(problem.to(target.device), grad_names=[])["output"].isnan().cpu(), expected
    )


@each_target(OP)
def test_a_node_without_outgoing_edges_affects_no_result(target):
    problem = make_graph_conv_problem()
    adjacency = problem["graph"].adjacency
    adjacency[:, :, 0] = 0
    problem = problem.given(graph=pk.CategoryGraph(adjacency)).to(target.device)
    clean = run(problem)
    problem["x"][:, 0] = math.nan
    assert_close(run(problem), clean)
    assert_identical(clean["grad x"][:, 0], torch.zeros_like(problem["x"][:, 0]))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("x", lambda x: x[0, 0]),
        ("x", lambda x: x[:, 1:]),
        ("x", lambda x: x.long()),
        ("weight", lambda weight: weight[1:]),
        ("weight", lambda weight: weight[:, 1:]),
        ("weight", lambda weight: weight.double()),
        ("weight", lambda weight: weight.to("meta")),
        ("node_weight", lambda node_weight: node_weight[:, 1:]),
        ("node_weight", lambda node_weight: node_weight[..., :1]),
        ("bias", lambda bias: bias[1:]),
        ("graph", lambda graph: graph.adjacency),
        ("graph", lambda graph: graph.to("meta")),
        ("activation", lambda _: "gelu"),
    ],
)
@each_target(OP)
def test_a_bad_argument_raises_with_its_name(target, name, change):
    problem = make_graph_conv_problem().to(target.device)
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        problem.given(**{name: change(problem[name])})()
