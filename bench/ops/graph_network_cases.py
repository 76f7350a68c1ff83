"""graph_conv with learned edges: the layers of SemGCN, ST-GCN and Modulated-GCN, and baselines.

A baseline takes the adjacency, and returns a function of x, W, the bias, E and perhaps S. The
layers have no activation, since batch norm follows them.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

import pose_kernels as pk
from bench.ops.baselines import Function, apply_linear_as_conv
from bench.ops.graph_conv_cases import GraphConvCase, make_multi_view_adjacency
from bench.ops.op_case import join_labels, make_innermost


def _apply_linear(linear: Function, messages: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """One linear layer on each node's messages from all categories."""
    matrix = weight.flatten(0, 1).T
    return linear(messages, matrix, bias) if bias.ndim == 1 else linear(messages, matrix) + bias


def make_mixing_first(adjacency: Tensor, linear: Function = functional.linear) -> Function:
    """A batched product with the stacked edges, then one linear layer."""

    def graph_conv(x: Tensor, weight: Tensor, bias: Tensor, edge_weight: Tensor) -> Tensor:
        stacked = (adjacency * edge_weight).transpose(0, 1).flatten(0, 1)
        messages = torch.bmm(stacked.expand(len(x), -1, -1), x).view(*x.shape[:2], -1)
        return _apply_linear(linear, messages, weight, bias)

    return graph_conv


def make_gather_first(adjacency: Tensor) -> Function:
    """Likewise, with a sum over each row's edges, which a compiler fuses into one pass."""
    by_row = adjacency.transpose(0, 1).flatten(0, 1)
    senders = by_row.abs().topk(int((by_row != 0).sum(1).max()), dim=1).indices

    def graph_conv(x: Tensor, weight: Tensor, bias: Tensor, edge_weight: Tensor) -> Tensor:
        values = (adjacency * edge_weight).transpose(0, 1).flatten(0, 1).gather(1, senders)
        received = x.index_select(1, senders.flatten()).unflatten(1, senders.shape)
        messages = (received * values[..., None]).sum(2).reshape(*x.shape[:2], -1)
        return _apply_linear(functional.linear, messages, weight, bias)

    return graph_conv


def make_product_first(adjacency: Tensor, linear: Function = functional.linear) -> Function:
    """One wide product, then a batched product with the stacked edges."""

    def graph_conv(
        x: Tensor, weight: Tensor, bias: Tensor, edge_weight: Tensor, *sender_weight: Tensor
    ) -> Tensor:
        products = linear(x, weight.mT.flatten(0, 1)).reshape(len(x), -1, weight.shape[2])
        for factor in sender_weight:
            products = products * factor.transpose(0, 1).flatten(0, 1)
        stacked = (adjacency * edge_weight).permute(1, 2, 0).flatten(1)
        return torch.baddbmm(bias, stacked.expand(len(x), -1, -1), products)

    return graph_conv


def make_node_major(adjacency: Tensor) -> Function:
    """With the nodes outermost, the mixing and the gradient of E are one large product each."""
    categories, nodes, _ = adjacency.shape

    def graph_conv(
        x: Tensor, weight: Tensor, bias: Tensor, edge_weight: Tensor, *sender_weight: Tensor
    ) -> Tensor:
        rows = x.transpose(0, 1).flatten(0, 1)
        products = torch.bmm(rows.expand(categories, -1, -1), weight).unflatten(1, (nodes, -1))
        for factor in sender_weight:
            products = products * factor[:, :, None]
        stacked = (adjacency * edge_weight).transpose(0, 1).flatten(1)
        y = stacked @ products.view(categories * nodes, -1)
        return y.view(nodes, len(x), -1).transpose(0, 1) + bias

    return graph_conv


def make_elementwise_loops(adjacency: Tensor) -> Function:
    """For two categories, of which the first holds only self-loops and so needs no mixing."""

    def graph_conv(
        x: Tensor, weight: Tensor, bias: Tensor, edge_weight: Tensor, *sender_weight: Tensor
    ) -> Tensor:
        edges, sent = adjacency * edge_weight, x @ weight[1]
        scale = edges[0].diagonal()[:, None]
        for factor in sender_weight:
            scale, sent = scale * factor[0], sent * factor[1]
        own = torch.addcmul(bias, x @ weight[0], scale)
        return torch.baddbmm(own, edges[1].expand(len(x), -1, -1), sent)

    return graph_conv


@dataclass(frozen=True)
class SemGcnCase(GraphConvCase):
    """Self-loops and bones in two categories, with learned edges."""

    views: int = 1

    network: ClassVar = "SemGCN"
    layer_options: ClassVar[Mapping[str, Any]] = {"edge_weight": True}
    formulations: ClassVar[Mapping[str, Callable[..., Function]]] = {
        "linear": make_mixing_first,
        "convolution": partial(make_mixing_first, linear=apply_linear_as_conv),
        "gather": make_gather_first,
        "wide": make_product_first,
        "node major": make_node_major,
        "loops apart": make_elementwise_loops,
    }

    @property
    def size(self) -> str:
        return join_labels(self.network, super().size)

    @cached_property
    def adjacency(self) -> Tensor:
        """The bones, and the same joint in the other views."""
        loops, inward, outward, _, *views = make_multi_view_adjacency(self.views, self.nodes)
        return torch.stack([loops, sum(views, inward + outward)])

    def _make_layer(self, device: torch.device) -> pk.nn.GraphConv:
        graph = pk.CategoryGraph(self.adjacency.to(device))
        return pk.nn.GraphConv(graph, *self.widths, node_weight=False, **self.layer_options)

    def make_inputs(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        x = torch.randn(self.batch, self.adjacency.shape[1], self.widths[0], device=device)
        weight, *others = self._make_layer(device).parameters()
        tensors = (
            make_innermost(x, 1) if self.channels_first else x,
            torch.randn_like(weight) / math.sqrt(self.widths[0]),
            *(torch.rand_like(parameter) + 0.5 for parameter in others),
        )
        return [tensor.to(dtype) for tensor in tensors]

    def make_kernel_function(self, device: torch.device) -> Function:
        graph = pk.CategoryGraph(self.adjacency.to(device))
        return lambda x, W, bias, E, S=None: pk.graph_conv(
            x, graph, W, None, bias, edge_weight=E, sender_weight=S
        )

    def make_baseline(self, name: str, device: torch.device, dtype: torch.dtype) -> Function:
        return self.formulations[name](self.adjacency.to(device, dtype))


class StGcnCase(SemGcnCase):
    """Three partitions with learned edges, and a bias per node. The batch counts all frames."""

    network: ClassVar = "ST-GCN"
    layer_options: ClassVar = {"edge_weight": True, "node_bias": True}
    formulations: ClassVar = {
        name: make for name, make in SemGcnCase.formulations.items() if name != "loops apart"
    }

    @cached_property
    def adjacency(self) -> Tensor:
        return make_multi_view_adjacency(self.views, self.nodes)[:3]


class ModulatedGcnCase(SemGcnCase):
    """Self-loops and all other pairs in two categories, with learned edges and sender weights."""

    network: ClassVar = "Modulated-GCN"
    layer_options: ClassVar = {"edge_weight": True, "sender_weight": True}
    formulations: ClassVar = {
        "wide": make_product_first,
        "convolution": partial(make_product_first, linear=apply_linear_as_conv),
        "node major": make_node_major,
        "loops apart": make_elementwise_loops,
    }

    @cached_property
    def adjacency(self) -> Tensor:
        loops = torch.eye(self.views * self.nodes)
        return torch.stack([loops, (1 - loops) / len(loops)])
