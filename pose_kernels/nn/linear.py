"""A linear layer on graph nodes that uses `graph_conv`'s CPU kernel where that is faster."""

import torch
from torch import Tensor, nn

from ..geometry import CategoryGraph
from ..ops import graph_conv
from ..ops.backends import has_kernel
from .frozen import FrozenLinear

_SINGLE_NODE_GRAPH = CategoryGraph(torch.ones(1, 1, 1, device="cpu"))
# With fewer rows, transposing the weight costs more time than the kernel saves.
_MIN_KERNEL_ROWS = 64


class NodeLinear(nn.Linear):
    """`nn.Linear`. Its fused form takes only (B, node_count, in_features)."""

    def __init__(
        self, node_count: int, in_features: int, out_features: int, bias: bool = True
    ) -> None:
        super().__init__(in_features, out_features, bias)
        self.node_count = node_count

    def forward(self, features: Tensor) -> Tensor:
        if (
            not features.is_cpu
            # Before the size, whose comparison would constrain an exported dynamic batch.
            or not has_kernel("graph_conv", features.device)
            or features.numel() < _MIN_KERNEL_ROWS * self.in_features
        ):
            return super().forward(features)
        rows = features.flatten(0, -2)[:, None]
        output = graph_conv(rows, _SINGLE_NODE_GRAPH, self.weight.T[None], None, self.bias)
        return output.view(*features.shape[:-1], self.out_features)

    def make_fused(self) -> FrozenLinear:
        return FrozenLinear(self.node_count, self.weight, self.bias)
