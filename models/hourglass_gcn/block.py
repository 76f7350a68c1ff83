"""The paper's input layer and residual graph convolution (RGC) module, and their fused forms."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from pose_kernels.geometry import CategoryGraph
from pose_kernels.nn import GraphConv
from pose_kernels.nn.dropout import Dropout
from pose_kernels.nn.frozen import FrozenGraphConv, FrozenLinear
from pose_kernels.nn.fusion import compute_scale_and_shift
from pose_kernels.nn.linear import NodeLinear
from pose_kernels.ops import graph_conv


class PoseEmbedding(nn.Sequential):
    """Batch norm over x and y, then a graph convolution: (B, N, 2) to (B, N, width)."""

    def __init__(self, graph: CategoryGraph, width: int, node_weight: bool) -> None:
        conv = GraphConv(graph, 2, width, node_weight, activation="relu")
        super().__init__(nn.BatchNorm1d(2), conv)

    def forward(self, poses: Tensor) -> Tensor:
        norm, conv = self
        return conv(norm(poses.flatten(0, 1)).view_as(poses))

    def make_fused(self) -> nn.Module:
        return FusedEmbedding(*self)


class FusedEmbedding(nn.Module):
    """The norm's scale is folded into the weights, and its shift into a bias per node."""

    def __init__(self, norm: nn.Module, conv: Any) -> None:
        super().__init__()
        scale, shift = compute_scale_and_shift(norm)
        inputs = shift.repeat(1, conv.graph.num_nodes, 1)
        bias = graph_conv(inputs, conv.graph, conv.weight, conv.node_weight, conv.bias)[0]
        self.conv = FrozenGraphConv(conv, scale[:, None], bias)

    def forward(self, poses: Tensor) -> Tensor:
        return self.conv.forward(poses)


class ResidualGraphBlock(nn.Module):
    """A graph convolution across joints and views, then a per-node layer, on (B, N, width)."""

    def __init__(
        self, graph: CategoryGraph, width: int, dropout: float, node_weight: bool, per_node: bool
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            [
                GraphConv(graph, width, width, node_weight, bias=False),
                nn.BatchNorm1d(width),
                nn.ReLU(inplace=True),
                Dropout(dropout),
            ]
        )
        if per_node:
            linear = NodeLinear(graph.num_nodes, width, width, bias=False)
            self.layers.extend([linear, nn.BatchNorm1d(width)])
        # A block initialized near the identity converges several times as fast.
        nn.init.constant_(self.layers[-1 if per_node else 1].get_parameter("weight"), 0.1)

    def forward(self, features: Tensor) -> Tensor:
        conv, *row_layers = self.layers
        # With one row per node, batch norm needs no transpose.
        rows = conv(features).flatten(0, 1)
        for layer in row_layers:
            rows = layer(rows)
        return features + rows.view_as(features)

    def make_fused(self) -> nn.Module:
        return FusedGraphBlock(self.layers)


class FusedGraphBlock(nn.Module):
    def __init__(self, layers: Iterable[Any]) -> None:
        super().__init__()
        conv, norm, _, _, *per_node = layers
        self.conv = FrozenGraphConv(conv, *compute_scale_and_shift(norm))
        self.linear = None
        if per_node:
            linear, norm = per_node
            scale, shift = compute_scale_and_shift(norm)
            self.linear = FrozenLinear(linear.node_count, linear.weight * scale[:, None], shift)

    def forward(self, features: Tensor) -> Tensor:
        # On a GPU this is bound by host time, so `Module.__call__` is skipped.
        update, linear = self.conv.forward(features), self.linear
        return features + update if linear is None else linear.forward(update).add_(features)
