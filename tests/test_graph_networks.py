"""The layers of docs/graph-networks.md, against each paper's formula evaluated edge by edge."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from tests.doc_examples import read_code_blocks

NODE_COUNT, WIDTH_OUT = 5, 6
BONES = [(0, 1), (1, 2), (1, 3), (3, 4)]
each_width = pytest.mark.parametrize("width_in", [2, 18])


@pytest.fixture(scope="module")
def recipes():
    namespace = {}
    exec("\n".join(read_code_blocks("docs/graph-networks.md", "python")), namespace)
    return namespace


def make_skeleton_adjacency():
    """With self-loops, and rows that sum to 1, so that it is not symmetric."""
    adjacency = torch.eye(NODE_COUNT)
    for first, second in BONES:
        adjacency[first, second] = adjacency[second, first] = 1
    return adjacency / adjacency.sum(1, keepdim=True)


def load_checkpoint(layer, **shapes):
    """Load random tensors with the authors' names and shapes; return the layer's parameters."""
    layer.load_state_dict({name: torch.randn(shape) for name, shape in shapes.items()})
    return [layer.double().get_parameter(name) for name in shapes]


def make_input(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def assert_same_values_and_gradients(actual, expected, leaves):
    upstream = torch.randn_like(expected)
    gradients = [
        torch.autograd.grad(y, leaves, upstream, retain_graph=True) for y in (actual, expected)
    ]
    assert_close((actual, gradients[0]), (expected, gradients[1]))
    assert all(gradient.any() for gradient in gradients[0])


@each_width
def test_semgcn(recipes, width_in):
    adjacency, x = make_skeleton_adjacency(), make_input(3, NODE_COUNT, width_in)
    edges = adjacency.nonzero().tolist()
    layer = recipes["SemGraphConv"](width_in, WIDTH_OUT, adjacency)
    shapes = {"W": (2, width_in, WIDTH_OUT), "e": (1, len(edges)), "bias": (WIDTH_OUT,)}
    weight, logits, bias = parameters = load_checkpoint(layer, **shapes)

    totals, normalizers = [0] * NODE_COUNT, [0] * NODE_COUNT
    for (receiver, sender), strength in zip(edges, logits[0].exp(), strict=True):
        totals[receiver] += strength * x[:, sender] @ weight[int(receiver != sender)]
        normalizers[receiver] += strength
    expected = torch.stack(totals, 1) / torch.stack(normalizers)[:, None] + bias
    assert_same_values_and_gradients(layer(x), expected, [x, *parameters])


def test_semgcn_gives_the_bias_to_a_node_without_edges(recipes):
    adjacency = make_skeleton_adjacency()
    adjacency[2] = 0
    layer = recipes["SemGraphConv"](2, WIDTH_OUT, adjacency)
    y = layer(torch.randn(3, NODE_COUNT, 2))
    assert_close(y[:, 2], layer.bias.expand(3, -1))
    assert torch.autograd.grad(y.sum(), layer.e)[0].isfinite().all()


@each_width
def test_modulated_gcn(recipes, width_in):
    adjacency, x = make_skeleton_adjacency(), make_input(3, NODE_COUNT, width_in)
    layer = recipes["ModulatedGraphConv"](width_in, WIDTH_OUT, adjacency)
    weight, modulation, offsets, bias = parameters = load_checkpoint(
        layer,
        W=(2, width_in, WIDTH_OUT),
        M=(NODE_COUNT, WIDTH_OUT),
        adj2=(NODE_COUNT, NODE_COUNT),
        bias=(WIDTH_OUT,),
    )

    affinity, totals = adjacency + offsets, [bias] * NODE_COUNT
    for receiver, sender in itertools.product(range(NODE_COUNT), repeat=2):
        strength = (affinity[receiver, sender] + affinity[sender, receiver]) / 2
        message = modulation[sender] * (x[:, sender] @ weight[int(receiver != sender)])
        totals[receiver] = totals[receiver] + strength * message
    assert_same_values_and_gradients(layer(x), torch.stack(totals, 1), [x, *parameters])


@each_width
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_st_gcn(recipes, width_in, layout):
    skeleton = make_skeleton_adjacency()
    partitions = torch.stack([skeleton.diag().diag(), skeleton.tril(-1), skeleton.triu(1)])
    x, importance = make_input(2, width_in, 4, NODE_COUNT), make_input(*partitions.shape)
    layer = recipes["ConvTemporalGraphical"](width_in, WIDTH_OUT, partitions)
    shapes = {"conv.weight": (3 * WIDTH_OUT, width_in, 1, 1), "conv.bias": (3 * WIDTH_OUT,)}
    parameters = load_checkpoint(layer, **shapes)

    weighted, totals = partitions * importance, [0] * NODE_COUNT
    messages = torch.nn.functional.conv2d(x, *parameters).chunk(3, dim=1)
    for partition, sender, receiver in partitions.nonzero().tolist():
        totals[receiver] += weighted[partition, sender, receiver] * messages[partition][..., sender]
    y, _ = layer.to(memory_format=layout)(x.contiguous(memory_format=layout), weighted)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_same_values_and_gradients(y, torch.stack(totals, -1), [x, importance, *parameters])
