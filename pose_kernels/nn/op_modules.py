"""The ops as modules."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..geometry import Cameras, CategoryGraph, VoxelGrid
from ..ops import SoftArgmaxStats, graph_conv, soft_argmax, soft_argmax_2d, unproject
from .constants import ModuleWithConstants


class GraphConv(ModuleWithConstants):
    """`graph_conv` with learned weights, from (..., N, in_features) to (..., N, out_features).

    Args:
        graph: C categories over N nodes. It moves with the module, but is not in the state dict.
        in_features, out_features: the feature counts per node.
        node_weight: whether to learn per-node weights F, of shape (C, N, out_features).
        bias: whether to learn a bias, of shape (out_features,).
        activation: passed to `graph_conv`.
        edge_weight: whether to learn per-edge weights E, of shape (C, N, N).
        sender_weight: whether to learn per-sender weights S, of shape (C, N, out_features).
        node_bias: whether the bias has shape (N, out_features) instead.
    """

    constant_names = ("graph",)

    def __init__(
        self,
        graph: CategoryGraph,
        in_features: int,
        out_features: int,
        node_weight: bool = True,
        bias: bool = True,
        activation: str | None = None,
        *,
        edge_weight: bool = False,
        sender_weight: bool = False,
        node_bias: bool = False,
    ) -> None:
        super().__init__()
        if node_bias and not bias:
            raise ValueError("node_bias=True needs bias=True")
        self.graph, self.activation = graph, activation
        self.in_features, self.out_features = in_features, out_features
        category_count, node_count, _ = graph.shape

        def make_parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=graph.device))

        self.weight = make_parameter(category_count, in_features, out_features)
        factor_shape = category_count, node_count, out_features
        bias_shape = (node_count, out_features) if node_bias else (out_features,)
        self.node_weight = make_parameter(*factor_shape) if node_weight else None
        self.bias = make_parameter(*bias_shape) if bias else None
        self.edge_weight = make_parameter(*graph.shape) if edge_weight else None
        self.sender_weight = make_parameter(*factor_shape) if sender_weight else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialize W as in a linear layer, F, E and S to 1 and the bias to 0."""
        bound = 1 / math.sqrt(max(self.in_features, 1))
        nn.init.uniform_(self.weight, -bound, bound)
        for factor in (self.node_weight, self.edge_weight, self.sender_weight):
            if factor is not None:
                nn.init.ones_(factor)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return graph_conv(
            x,
            self.graph,
            self.weight,
            self.node_weight,
            self.bias,
            edge_weight=self.edge_weight,
            sender_weight=self.sender_weight,
            activation=self.activation,
        )

    def extra_repr(self) -> str:
        return (
            f"{self.graph}, {self.in_features}, {self.out_features}, "
            f"node_weight={self.node_weight is not None}, bias={self.bias is not None}, "
            f"activation={self.activation!r}"
            + ", edge_weight=True" * (self.edge_weight is not None)
            + ", sender_weight=True" * (self.sender_weight is not None)
            + ", node_bias=True" * (self.bias is not None and self.bias.ndim == 2)
        )


class Unproject(nn.Module):
    """`unproject` with its reduction, sampling and output layout fixed."""

    def __init__(
        self,
        reduce: str = "mean",
        memory_format: torch.memory_format = torch.contiguous_format,
        *,
        mode: str = "bilinear",
        padding_mode: str | None = None,
    ) -> None:
        super().__init__()
        self.reduce, self.memory_format = reduce, memory_format
        self.mode, self.padding_mode = mode, padding_mode

    def forward(
        self, heatmaps: Tensor, cameras: Cameras, grid: VoxelGrid | Tensor, **options: Any
    ) -> Tensor:
        """`options` are `frame_index`, `image_to_heatmap` and `view_weights`."""
        return unproject(
            heatmaps,
            cameras,
            grid,
            reduce=self.reduce,
            mode=self.mode,
            padding_mode=self.padding_mode,
            memory_format=self.memory_format,
            **options,
        )

    def extra_repr(self) -> str:
        sampling = f"mode={self.mode!r}, padding_mode={self.padding_mode!r}"
        return f"reduce={self.reduce!r}, {sampling}, memory_format={self.memory_format}"


class _SoftArgmaxBase(nn.Module):
    def __init__(self, beta: float = 1.0, return_stats: bool = False) -> None:
        super().__init__()
        self.beta, self.return_stats = beta, return_stats

    def extra_repr(self) -> str:
        return f"beta={self.beta}, return_stats={self.return_stats}"


class SoftArgmax(_SoftArgmaxBase):
    """`soft_argmax` with its options fixed."""

    def forward(
        self, logits: Tensor, grid: VoxelGrid | None = None
    ) -> Tensor | tuple[Tensor, SoftArgmaxStats]:
        return soft_argmax(logits, grid, beta=self.beta, return_stats=self.return_stats)


class SoftArgmax2d(_SoftArgmaxBase):
    """`soft_argmax_2d` with its options fixed."""

    def forward(self, logits: Tensor) -> Tensor | tuple[Tensor, SoftArgmaxStats]:
        return soft_argmax_2d(logits, self.beta, self.return_stats)
