"""A graph whose edges fall into categories, in the sparse form that the kernels read."""

from typing import Any

import torch
from torch import Tensor

from .tensor_record import TensorRecord, as_geometry_tensor


class CategoryGraph(TensorRecord):
    """A constant snapshot of a (C, N, N) adjacency, whose rows receive. A zero is no edge.

    The E edges are listed twice: side 0 by (receiver, category, sender), for the forward pass,
    and side 1 by (sender, category, receiver), for the gradient of the input.

    Attributes:
        values: (2, E) edge values.
        edges: (2, E, 3) int32: the node that an edge is listed under, its category, the other node.
        offsets: (2, N·C + 1) int32: the edges of node n and category c start at n·C + c.
        shape: (C, N, N).
    """

    _tensors = ("values", "edges", "offsets")
    _constants = ("shape",)

    def __init__(self, adjacency: Any) -> None:
        adjacency = as_geometry_tensor(adjacency)
        if adjacency.ndim != 3 or adjacency.shape[1] != adjacency.shape[2]:
            raise ValueError(f"adjacency must have shape (C, N, N), got {tuple(adjacency.shape)}")
        if adjacency.requires_grad:
            raise ValueError(
                "adjacency requires grad, but a CategoryGraph is a constant: pass "
                "adjacency.detach(), and learn per-edge strengths through graph_conv's edge_weight"
            )
        sides = torch.stack([adjacency.permute(1, 0, 2), adjacency.permute(2, 0, 1)])
        is_edge = sides != 0
        count = int(is_edge[0].sum())
        self.values: Tensor = sides[is_edge].view(2, count)
        self.edges: Tensor = is_edge.nonzero()[:, 1:].int().contiguous().view(2, count, 3)
        ends = is_edge.sum(-1).flatten(1).cumsum(1)
        self.offsets: Tensor = torch.nn.functional.pad(ends, (1, 0)).int()
        self.shape = tuple(adjacency.shape)

    @property
    def num_categories(self) -> int:
        return self.shape[0]

    @property
    def num_nodes(self) -> int:
        return self.shape[1]

    @property
    def num_edges(self) -> int:
        return self.values.shape[1]

    @property
    def adjacency(self) -> Tensor:
        """The dense (C, N, N) form, as a new tensor."""
        receiver, category, sender = self.edges[0].unbind(-1)
        return self.values.new_zeros(self.shape).index_put(
            (category, receiver, sender), self.values[0]
        )

    def __repr__(self) -> str:
        return (
            f"CategoryGraph({self.num_categories} categories, {self.num_nodes} nodes, "
            f"{self.num_edges} edges, {self.device})"
        )
