"""Replacements for the networks' ops: the fastest known plain-PyTorch formulations."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import pose_kernels as pk
from bench import measure
from bench.ops.baselines import Function, apply_linear_as_conv
from bench.ops.graph_conv_cases import GraphConvCase
from pose_kernels.geometry.cameras import apply_matrix
from pose_kernels.models.ctp import paper, shipped
from pose_kernels.nn.frozen import FrozenGraphConv, FrozenLinear
from pose_kernels.nn.linear import NodeLinear

PREMULTIPLIED = "premultiplied"
LINEARS: dict[str, Function] = {"linear": functional.linear, "convolution": apply_linear_as_conv}
# Below this input width, a per-node weight is far smaller than a per-category output.
_NARROW_INPUT = 16


def replace_layers(
    module: nn.Module,
    graph_convs: Sequence[str],
    linears: Sequence[str] = ("linear",),
    dtype: torch.dtype = torch.float32,
) -> None:
    """Replace the library's layers in `module`, which must be on its final device, by plain ones.

    Given several formulations, each layer times them at its first call and keeps the fastest.
    Graph convolutions compute in `dtype`.
    """
    for name, child in module.named_children():
        if isinstance(child, pk.nn.GraphConv | FrozenGraphConv):
            module.add_module(name, PlainGraphConv(child, graph_convs, dtype))
        elif isinstance(child, NodeLinear | FrozenLinear):
            module.add_module(name, PlainLinear(child, linears))
        else:
            replace_layers(child, graph_convs, linears, dtype)


class PlainGraphConv(nn.Module):
    def __init__(self, conv: Any, names: Sequence[str], dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.node_weight, self.bias = conv.weight, conv.node_weight, conv.bias
        self.relu = isinstance(conv, FrozenGraphConv) or conv.activation == "relu"
        self.dtype, self.needs_cast = dtype, dtype != conv.weight.dtype
        adjacency = conv.graph.adjacency.to(dtype)
        is_frozen = not conv.weight.requires_grad
        is_dense = is_frozen and conv.graph.num_nodes <= conv.graph.num_categories
        if len(names) == 1 and (is_dense or conv.weight.shape[1] < _NARROW_INPUT):
            names = [PREMULTIPLIED]

        def make_function(name: str) -> Function:
            if name != PREMULTIPLIED:
                return GraphConvCase.formulations[name](adjacency)
            if is_dense:
                return _make_dense(adjacency, conv.weight, conv.node_weight, conv.bias)
            matrices = _premultiply(conv.weight, conv.node_weight) if is_frozen else None
            return _make_premultiplied(adjacency, matrices)

        self.candidates = {name: make_function(name) for name in names}
        self.function = self.candidates[names[0]] if len(names) == 1 else None

    def forward(self, x: Tensor) -> Tensor:
        arguments = x, self.weight, self.node_weight, self.bias
        if self.function is None:
            self.function = _choose_fastest(self.candidates, *arguments)
        if self.needs_cast:
            # Autocast would run the sums over categories in float32, which is slower.
            with torch.autocast(x.device.type, enabled=False):
                y = self.function(*[t if t is None else t.to(self.dtype) for t in arguments])
        else:
            y = self.function(*arguments)
        y = y.contiguous()
        return y.relu_() if self.relu else y


class PlainLinear(nn.Module):
    def __init__(self, linear: Any, names: Sequence[str]) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        if isinstance(linear, FrozenLinear):
            self.weight = nn.Parameter(linear.weight[0].T.contiguous(), requires_grad=False)
        self.candidates = {name: LINEARS[name] for name in names}
        self.function = self.candidates[names[0]] if len(names) == 1 else None

    def forward(self, x: Tensor) -> Tensor:
        if self.function is functional.linear:
            return functional.linear(x, self.weight, self.bias)
        # A convolution needs a batch dimension.
        arguments = x.reshape(1, -1, x.shape[-1]), self.weight, self.bias
        if self.function is None:
            self.function = _choose_fastest(self.candidates, *arguments)
        return self.function(*arguments).reshape(*x.shape[:-1], -1)


def _premultiply(weight: Tensor, node_weight: Tensor) -> Tensor:
    """Return each node's matrix over all categories, (N, C × Din, Dout)."""
    return (weight * node_weight.transpose(0, 1)[:, :, None]).flatten(1, 2)


def _make_premultiplied(adjacency: Tensor, frozen_matrices: Tensor | None) -> Function:
    """With F multiplied into W, one batched product also sums over the categories."""
    stacked, node_count = adjacency.transpose(0, 1).flatten(0, 1), adjacency.shape[1]

    def graph_conv(x: Tensor, weight: Tensor, node_weight: Tensor, bias: Tensor | None) -> Tensor:
        matrices = _premultiply(weight, node_weight) if frozen_matrices is None else frozen_matrices
        gathered = torch.bmm(stacked.expand(len(x), -1, -1), x)
        by_node = gathered.view(len(x), node_count, -1).transpose(0, 1)
        y = by_node.bmm(matrices) if bias is None else bias[..., None, :].baddbmm(by_node, matrices)
        return y.transpose(0, 1)

    return graph_conv


def _make_dense(adjacency: Tensor, weight: Tensor, node_weight: Tensor, bias: Tensor) -> Function:
    """With frozen weights and few nodes, the whole layer is one linear map."""
    scaled = weight[:, None] * node_weight[:, :, None]
    matrix = torch.einsum("cnm,cnio->nomi", adjacency, scaled).flatten(2).flatten(0, 1)
    offsets = bias.expand(adjacency.shape[1], -1).flatten()
    return lambda x, *_: functional.linear(x.flatten(1), matrix, offsets).view(*x.shape[:2], -1)


def _choose_fastest(candidates: Mapping[str, Function], *arguments: Tensor | None) -> Function:
    training = torch.is_grad_enabled()
    inputs = [x if x is None else x.detach().requires_grad_(training) for x in arguments]

    def run_step(function: Function) -> None:
        y = function(*inputs).contiguous()
        if training:
            torch.autograd.grad(y, [x for x in inputs if x is not None], y)

    calls = {name: functools.partial(run_step, function) for name, function in candidates.items()}
    times = measure.time_interleaved(calls, rounds=3)
    return candidates[min(times, key=times.__getitem__)]


@contextlib.contextmanager
def use_plain_ops() -> Iterator[None]:
    """Replace the ops that the CTPs call as functions. Any other op runs as its reference."""
    replacements = [
        (shipped, "unproject", _unproject),
        (shipped, "soft_argmax", _soft_argmax),
        (paper, "soft_argmax", _soft_argmax),
    ]
    # Not mock.patch, which is slow enough to show in the time of a small batch.
    originals = [(module, name, getattr(module, name)) for module, name, _ in replacements]
    try:
        for replacement in replacements:
            setattr(*replacement)
        with pk.use_backend("reference"):
            yield
    finally:
        for original in originals:
            setattr(*original)


def _unproject(
    heatmaps: Tensor,
    cameras: pk.Cameras,
    grid: pk.VoxelGrid,
    *,
    image_to_heatmap: Tensor,
    memory_format: torch.memory_format,
    **_: Any,
) -> Tensor:
    """Unproject one frame. On a CPU, one grid at a time, so that temporaries are reused."""
    assert len(heatmaps) == 1
    # grid_sample needs one dtype for both, and half-precision coordinates are off by whole pixels.
    maps, (height, width) = heatmaps[0].float(), heatmaps.shape[-2:]
    all_points, volumes = grid.points().flatten(1, 3), []
    for points in all_points if heatmaps.is_cpu else [all_points.flatten(0, 1)]:
        pixels, depth = cameras.project(points[None])
        inside = (pixels >= 0) & (pixels < cameras.image_size[..., None, :])
        visible = ((depth > 0) & inside.all(-1))[0]
        mapped = apply_matrix(image_to_heatmap[..., :2], pixels) + image_to_heatmap[..., None, :, 2]
        x, y = (2 * mapped[0] + 1).unbind(-1)
        coordinates = (torch.stack([x / width, y / height], -1) - 1).where(visible[..., None], -2.0)
        samples = functional.grid_sample(maps, coordinates[:, None], align_corners=False)
        mean = samples.sum(0) / visible.sum(0).clamp(min=1)
        volumes.append(mean.view(maps.shape[1], -1, *grid.shape).transpose(0, 1))
    volume = volumes[0] if len(volumes) == 1 else torch.cat(volumes)
    return volume.to(heatmaps.dtype).contiguous(memory_format=memory_format)


def _soft_argmax(logits: Tensor, grid: pk.VoxelGrid, beta: float) -> Tensor:
    # Autocast would round the positions.
    with torch.autocast(logits.device.type, enabled=False):
        return (beta * logits.float()).flatten(2).softmax(-1) @ grid.points().flatten(1, 3)
