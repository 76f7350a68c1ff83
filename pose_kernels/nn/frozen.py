"""The layers of a fused graph network. Each dispatches one op on (B, N, features)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..geometry import CategoryGraph
from ..ops import graph_conv
from ..ops.backends import has_kernel
from .constants import ModuleWithConstants
from .op_modules import GraphConv


def _make_frozen_parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach().contiguous(), requires_grad=False)


class FrozenGraphConv(ModuleWithConstants):
    """`relu(conv(x) * scale + shift)`, for a `conv` with no bias and no activation."""

    constant_names = ("graph",)

    def __init__(self, conv: GraphConv, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.graph = conv.graph
        self.weight = _make_frozen_parameter(conv.weight * scale)
        self.node_weight, self.edge_weight, self.sender_weight = (
            None if factor is None else _make_frozen_parameter(factor)
            for factor in (conv.node_weight, conv.edge_weight, conv.sender_weight)
        )
        self.bias = _make_frozen_parameter(shift)

    def forward(self, x: Tensor) -> Tensor:
        return graph_conv(
            x,
            self.graph,
            self.weight,
            self.node_weight,
            self.bias,
            edge_weight=self.edge_weight,
            sender_weight=self.sender_weight,
            activation="relu",
        )


class FrozenLinear(ModuleWithConstants):
    """`linear(x, weight, bias)`, as a graph convolution over `node_count` self-loops.

    On 3D features `linear` dispatches four ops, and its CPU kernel is the slower one.
    """

    constant_names = ("graph",)

    def __init__(self, node_count: int, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.graph = CategoryGraph(torch.eye(node_count, device=weight.device)[None])
        self.weight = _make_frozen_parameter(weight.T[None])
        self.bias = _make_frozen_parameter(bias)

    def forward(self, x: Tensor) -> Tensor:
        if not has_kernel("graph_conv", x.device):
            return functional.linear(x, self.weight[0].T, self.bias)
        return graph_conv(x, self.graph, self.weight, None, self.bias)
