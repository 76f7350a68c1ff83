import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pose_kernels as pk


@given(st.integers(1, 4), st.integers(1, 7), st.floats(0, 1))
def test_adjacency_round_trips_through_the_sparse_form(category_count, node_count, density):
    shape = category_count, node_count, node_count
    adjacency = torch.randn(shape) * (torch.rand(shape) < density)
    graph = pk.CategoryGraph(adjacency)
    assert torch.equal(graph.adjacency, adjacency)
    assert (graph.num_categories, graph.num_nodes) == (category_count, node_count)
    assert graph.num_edges == adjacency.count_nonzero()


def test_graph_copies_the_adjacency():
    adjacency = torch.eye(3)[None].clone()
    graph = pk.CategoryGraph(adjacency)
    adjacency.fill_(7)
    assert torch.equal(graph.adjacency, torch.eye(3)[None])


def test_boolean_adjacency_has_unit_edge_values():
    assert torch.equal(pk.CategoryGraph(torch.eye(3)[None] > 0).adjacency, torch.eye(3)[None])


def test_adjacency_that_requires_grad_raises():
    with pytest.raises(ValueError, match="adjacency requires grad"):
        pk.CategoryGraph(torch.ones(1, 2, 2, requires_grad=True))


@pytest.mark.parametrize("shape", [(3, 3), (2, 3, 4), (1, 2, 3, 3)])
def test_invalid_shape_raises(shape):
    with pytest.raises(ValueError, match=r"^adjacency "):
        pk.CategoryGraph(torch.ones(shape))
