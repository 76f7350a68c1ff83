"""graph_conv's cases: sizes, inputs, baselines, and minimum FLOPs and memory traffic."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar

import torch
from torch import Tensor

import pose_kernels as pk
from bench.ops import baselines
from bench.ops.baselines import Function, apply_linear_as_conv
from bench.ops.op_case import (
    JOINT_COUNT,
    OpCase,
    Work,
    join_labels,
    make_innermost,
)

# Each node's parent toward the pelvis, and the left-right pairs, keyed by the node count per view:
# Human3.6M's 17 joints, its trunk and limbs, and the whole body.
PARENTS = {
    17: (None, 0, 1, 2, 0, 4, 5, 0, 7, 8, 9, 8, 11, 12, 8, 14, 15),
    5: (None, 0, 0, 0, 0),
    1: (None,),
}
MIRRORED = {17: ((1, 4), (2, 5), (3, 6), (11, 14), (12, 15), (13, 16)), 5: ((1, 2), (3, 4)), 1: ()}


def make_multi_view_adjacency(views: int, nodes: int = JOINT_COUNT) -> Tensor:
    """Return Hourglass-GCN's categories: self, inward, outward, mirror, and one per other view."""
    inward, mirror = torch.zeros(2, nodes, nodes)
    for joint, parent in enumerate(PARENTS[nodes]):
        if parent is not None:
            inward[joint, parent] = 1
    for left, right in MIRRORED[nodes]:
        mirror[left, right] = mirror[right, left] = 1
    same_view, same_joint = torch.eye(views), torch.eye(nodes)
    in_view = same_joint, inward, inward.T.contiguous(), mirror
    edges = torch.stack(
        [torch.kron(same_view, category) for category in in_view if category.any()]
        + [torch.kron(same_view.roll(step, 1), same_joint) for step in range(1, views)]
    )
    scale = edges.sum((0, 2)).rsqrt()
    return scale[:, None] * edges * scale


@dataclass(frozen=True)
class GraphConvCase(OpCase):
    """A layer of Hourglass-GCN, with node weights, bias and ReLU."""

    batch: int
    views: int = 4
    widths: tuple[int, int] = (128, 128)
    nodes: int = JOINT_COUNT  # per view
    channels_first: bool = False  # x has the layout of a 1D convolution's output

    op = "graph_conv"
    has_node_weight: ClassVar = True
    formulations: ClassVar[Mapping[str, Callable[..., Function]]] = {
        "einsum": baselines.make_graph_conv_einsum,
        "products": baselines.make_graph_conv_products,
        "loop": baselines.make_graph_conv_loop,
        "gather": baselines.make_graph_conv_gather,
        "convolution": partial(baselines.make_graph_conv_gather, linear=apply_linear_as_conv),
    }

    @property
    def size(self) -> str:
        return join_labels(
            f"batch {self.batch}, {self.views * self.nodes} nodes",
            "width " + " to ".join(dict.fromkeys(map(str, self.widths))),
            not self.has_node_weight and "no F",
            self.channels_first and "channels first",
        )

    @cached_property
    def adjacency(self) -> Tensor:
        return make_multi_view_adjacency(self.views, self.nodes)

    def make_inputs(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        (categories, nodes, _), (width_in, width_out) = self.adjacency.shape, self.widths
        x = torch.randn(self.batch, nodes, width_in, device=device)
        tensors = (
            make_innermost(x, 1) if self.channels_first else x,
            torch.randn(categories, width_in, width_out, device=device) / math.sqrt(width_in),
            *[torch.rand(categories, nodes, width_out, device=device) + 0.5] * self.has_node_weight,
            torch.randn(width_out, device=device) / 10,
        )
        return [tensor.to(dtype) for tensor in tensors]

    def make_kernel_function(self, device: torch.device) -> Function:
        graph = pk.CategoryGraph(self.adjacency.to(device))
        if self.has_node_weight:
            return lambda x, W, F, bias: pk.graph_conv(x, graph, W, F, bias, activation="relu")
        return lambda x, W, bias: pk.graph_conv(x, graph, W, None, bias, activation="relu")

    def _make_layer(self, device: torch.device) -> pk.nn.GraphConv:
        graph = pk.CategoryGraph(self.adjacency.to(device))
        return pk.nn.GraphConv(graph, *self.widths, self.has_node_weight, activation="relu")

    def make_module(self, inputs: list[Tensor]) -> Function:
        layer = self._make_layer(inputs[0].device)
        layer._parameters.update(zip(dict(layer.named_parameters()), inputs[1:], strict=True))  # type: ignore[arg-type]
        return lambda x, *parameters: layer(x)

    def make_baseline(self, name: str, device: torch.device, dtype: torch.dtype) -> Function:
        layer = self.formulations[name](self.adjacency.to(device, dtype))
        return lambda *inputs: layer(*inputs).relu()

    def count_work(self, itemsize: int, backward: bool) -> Work:
        row_count = int(self.adjacency.any(-1).sum())
        flops = 2 * self.batch * row_count * math.prod(self.widths)
        byte_count = self.batch * self.views * self.nodes * sum(self.widths) * itemsize
        # Backward is two more products; it reads x, y and dy, and writes dx.
        return Work(3 * flops, 3 * byte_count) if backward else Work(flops, byte_count)


class SharedGraphConvCase(GraphConvCase):
    """Without node weights, where plain PyTorch needs only one large product."""

    has_node_weight: ClassVar = False
    formulations: ClassVar = {
        "linear": baselines.make_graph_conv_shared,
        "convolution": partial(baselines.make_graph_conv_shared, linear=apply_linear_as_conv),
    }
