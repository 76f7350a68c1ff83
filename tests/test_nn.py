import copy
import io

import pytest
import torch
from torch.testing import assert_close

import pose_kernels as pk
from pose_kernels.nn.frozen import FrozenGraphConv
from tests.ops import problems


@pytest.fixture
def graph():
    return problems.make_graph_conv_problem()["graph"]


@pytest.mark.parametrize("optional", [True, False])
def test_graph_conv_module_matches_the_function(graph, optional):
    layer = pk.nn.GraphConv(graph, 2, 7, node_weight=optional, bias=optional, activation="relu")
    assert len(list(layer.parameters())) == (3 if optional else 1)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    x = torch.randn(4, 6, 2)
    y = layer(x)
    assert torch.equal(y, pk.graph_conv(x, graph, *layer.parameters(), activation="relu"))
    y.sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())


def test_graph_conv_module_learns_edge_and_sender_weights_and_a_node_bias(graph):
    layer = pk.nn.GraphConv(graph, 2, 7, edge_weight=True, sender_weight=True, node_bias=True)
    assert {name: tuple(tensor.shape) for name, tensor in layer.state_dict().items()} == {
        "weight": (3, 2, 7),
        "node_weight": (3, 6, 7),
        "bias": (6, 7),
        "edge_weight": (3, 6, 6),
        "sender_weight": (3, 6, 7),
    }
    x = torch.randn(4, 5, 6, 2)
    assert_close(layer(x), pk.graph_conv(x, graph, layer.weight))
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    y = layer(x)
    assert torch.equal(y, pk.graph_conv(x, graph, **dict(layer.named_parameters())))
    y.sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())
    with pytest.raises(ValueError, match="node_bias=True needs bias=True"):
        pk.nn.GraphConv(graph, 2, 7, bias=False, node_bias=True)


def test_a_frozen_graph_conv_keeps_every_weight(graph):
    layer = pk.nn.GraphConv(graph, 2, 7, bias=False, edge_weight=True, sender_weight=True)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    x, (scale, shift) = torch.randn(4, 6, 2), torch.randn(2, 7)
    assert_close(FrozenGraphConv(layer, scale, shift)(x), (layer(x) * scale + shift).relu())


def test_graph_conv_fits_a_teacher_layer(graph):
    teacher, student = pk.nn.GraphConv(graph, 3, 4), pk.nn.GraphConv(graph, 3, 4)
    x = torch.randn(32, 6, 3)
    expected = teacher(x).detach()
    optimizer = torch.optim.Adam(student.parameters(), lr=0.05)
    for _ in range(150):
        optimizer.zero_grad()
        loss = (student(x) - expected).square().mean()
        loss.backward()
        optimizer.step()
    assert loss < 0.01 * expected.square().mean()


def test_graph_conv_keeps_exact_edges_in_half_precision(graph):
    layer = pk.nn.GraphConv(graph, 2, 7).bfloat16()
    assert torch.equal(layer.graph.adjacency, graph.adjacency)
    assert layer(torch.randn(4, 6, 2).bfloat16()).dtype == torch.bfloat16


def test_graph_conv_round_trips_through_copy_and_state_dict(graph):
    layer, x, file = pk.nn.GraphConv(graph, 2, 7), torch.randn(4, 6, 2), io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    loaded = pk.nn.GraphConv(graph, 2, 7).to("meta").to_empty(device="cpu")
    loaded.load_state_dict(torch.load(file))
    assert torch.equal(loaded(x), layer(x))
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))


def test_graph_conv_compiles_and_exports_with_any_batch(graph):
    layer, x = pk.nn.GraphConv(graph, 2, 7), torch.randn(4, 6, 2)
    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
    program = torch.export.export(layer, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert_close(program.module()(x[:3]), layer(x[:3]))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_graph_conv_moves_its_graph_to_the_gpu(graph):
    layer, x = pk.nn.GraphConv(graph, 19, 21), torch.randn(5, 6, 19)
    expected = layer(x)
    assert_close(layer.cuda()(x.cuda()).cpu(), expected, rtol=1e-4, atol=1e-4)


def test_unproject_passes_every_option():
    options = {"reduce": "softmax", "memory_format": torch.channels_last_3d}
    problem = problems.make_unproject_problem(frame_index=torch.tensor([1, -1]))
    volume = pk.nn.Unproject(**options)(**problem.inputs, **problem.constants)
    assert_close(volume, problem.given(**options)()[0], check_stride=True)


def test_soft_argmax_passes_every_option():
    problem = problems.make_soft_argmax_problem(beta=3.0)
    module = pk.nn.SoftArgmax(beta=3.0, return_stats=True)
    positions, stats = module(problem["logits"], problem["grid"])
    assert_close((positions, *stats), problem())


def test_soft_argmax_2d_passes_every_option():
    problem = problems.make_soft_argmax_2d_problem(beta=3.0)
    positions, stats = pk.nn.SoftArgmax2d(beta=3.0, return_stats=True)(problem["logits"])
    assert_close((positions, *stats), problem())
