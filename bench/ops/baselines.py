"""Optimized plain-PyTorch implementations of the ops.

Which formulation is fastest depends on the device, the size and whether it is compiled, so each op
has several. Each factory takes the op's constants, precomputes what it can outside the timing, and
returns a function of the differentiable inputs. Those of graph_conv omit the activation.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import pose_kernels as pk

Function = Callable[..., Tensor]
Shape = tuple[int, int, int]
Size = tuple[int, int]  # a heatmap's height and width


def _add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y.add_(bias)


def make_graph_conv_einsum(adjacency: Tensor) -> Function:
    """Evaluate the formula left to right, as two batched products."""

    def graph_conv(x: Tensor, weight: Tensor, node_weight: Tensor, bias: Tensor | None) -> Tensor:
        gathered = torch.einsum("cnm,bmi->cnbi", adjacency, x)
        per_category = torch.einsum("cnbi,cio->cnbo", gathered, weight)
        return _add_bias((per_category * node_weight[:, :, None]).sum(0).transpose(0, 1), bias)

    return graph_conv


def make_graph_conv_products(adjacency: Tensor) -> Function:
    """The einsum formulation in the fewest torch calls, whose overhead dominates at small sizes."""
    categories, nodes, _ = adjacency.shape
    stacked = adjacency.flatten(0, 1)

    def graph_conv(x: Tensor, weight: Tensor, node_weight: Tensor, bias: Tensor | None) -> Tensor:
        batch, _, width = x.shape
        gathered = stacked @ x.transpose(0, 1).reshape(nodes, -1)
        terms = torch.bmm(gathered.view(categories, -1, width), weight)
        terms = terms.view(categories, nodes, batch, -1) * node_weight.unsqueeze(2)
        return _add_bias(terms.sum(0).transpose(0, 1), bias)

    return graph_conv


def apply_linear_as_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `linear` as a 1 × 1 convolution: on AMD processors oneDNN is twice as fast as MKL."""
    y = functional.conv2d(x[:, None].permute(0, 3, 1, 2), weight[..., None, None], bias)
    return y.permute(0, 2, 3, 1)[:, 0]


def make_graph_conv_shared(adjacency: Tensor, linear: Function = functional.linear) -> Function:
    """Without node weights: one linear layer on each node's messages from all categories."""
    stacked = adjacency.transpose(0, 1).flatten(0, 1)

    def graph_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        gathered = torch.bmm(stacked.expand(len(x), -1, -1), x).view(*x.shape[:2], -1)
        return linear(gathered, weight.flatten(0, 1).T, bias)

    return graph_conv


def make_graph_conv_loop(adjacency: Tensor) -> Function:
    """One category at a time: temporaries are small enough for the allocator to reuse."""

    def graph_conv(x: Tensor, weight: Tensor, node_weight: Tensor, bias: Tensor | None) -> Tensor:
        y = x.new_zeros(()) if bias is None else bias
        for edges, matrix, scale in zip(adjacency, weight, node_weight, strict=True):
            gathered = torch.bmm(edges.expand(len(x), -1, -1), x)
            y = torch.addcmul(y, gathered @ matrix, scale)
        return y

    return graph_conv


def make_graph_conv_gather(adjacency: Tensor, linear: Function = functional.linear) -> Function:
    """One wide product, then a sum over each node's edges, which a compiler fuses into one pass."""
    categories, nodes, _ = adjacency.shape
    by_receiver = adjacency.permute(1, 2, 0).flatten(1)
    degree = int((by_receiver != 0).sum(1).max())
    edge = by_receiver.abs().topk(degree, dim=1).indices
    edge_value = by_receiver.gather(1, edge)[..., None]
    category = edge % categories
    receiver = torch.arange(nodes, device=adjacency.device)[:, None]

    def graph_conv(x: Tensor, weight: Tensor, node_weight: Tensor, bias: Tensor | None) -> Tensor:
        messages = linear(x, weight.mT.flatten(0, 1)).reshape(len(x), nodes * categories, -1)
        received = messages.index_select(1, edge.flatten()).unflatten(1, edge.shape)
        return _add_bias((received * (edge_value * node_weight[category, receiver])).sum(2), bias)

    return graph_conv


class RigScene(NamedTuple):
    """One rig with five distortion coefficients, and axis-aligned grids that share one frame."""

    K: Tensor
    R: Tensor
    t: Tensor
    distortion: Tensor
    image_size: tuple[int, int]
    center: Tensor
    spacing: float
    shape: Shape

    def to_accumulator_dtype(self, dtype: torch.dtype) -> "RigScene":
        """Cast the tensors to the dtype in which sums over `dtype` are accumulated."""
        dtype = torch.promote_types(dtype, torch.float32)
        fields: list[Any] = [x.to(dtype) if isinstance(x, Tensor) else x for x in self]
        return RigScene(*fields)

    def make_cameras(self) -> pk.Cameras:
        return pk.Cameras(self.K, self.R, self.t, self.image_size, self.distortion)

    def make_grid(self) -> pk.VoxelGrid:
        return pk.VoxelGrid(self.center, self.spacing, self.shape)

    def compute_axes(self) -> list[Tensor]:
        """Return the voxel offsets from the center, along each axis."""
        return [(torch.arange(n).to(self.center) - (n - 1) / 2) * self.spacing for n in self.shape]

    def compute_offsets(self) -> Tensor:
        """Return the voxel offsets from the center, (X * Y * Z, 3)."""
        return torch.cartesian_prod(*self.compute_axes())


def _project_voxels(scene: RigScene, offsets: Tensor, size: Size) -> tuple[Tensor, Tensor]:
    return _project_points(scene, scene.center[:, None] + offsets, size)


def _project_points(scene: RigScene, points: Tensor, size: Size) -> tuple[Tensor, Tensor]:
    """Return grid_sample's (V, P, voxels, 2) coordinates, and each view's visibility mask."""
    # Products and a sum, because TF32 or autocast would round a matrix product's pixels.
    camera_points = (scene.R[:, None, None] * points[:, :, None]).sum(-1) + scene.t[:, None, None]
    depth = camera_points[..., 2]
    x, y = camera_points[..., 0] / depth, camera_points[..., 1] / depth
    k1, k2, p1, p2, k3 = scene.distortion.T[..., None, None]
    r2 = x * x + y * y
    radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
    x, y = (
        x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x),
        y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y),
    )
    intrinsics, (width, height) = scene.K[..., None, None], scene.image_size
    u = (intrinsics[:, 0, 0] * x + intrinsics[:, 0, 1] * y + intrinsics[:, 0, 2]) / width
    v = (intrinsics[:, 1, 0] * x + intrinsics[:, 1, 1] * y + intrinsics[:, 1, 2]) / height
    visible = (depth > 0) & (u >= 0) & (u < 1) & (v >= 0) & (v < 1)
    coordinates = torch.stack([2 * u + (1 / size[1] - 1), 2 * v + (1 / size[0] - 1)], dim=-1)
    # An invisible voxel reads the zero padding, which saves masking the samples.
    return coordinates.where(visible[..., None], -2.0), visible


def _make_reduction(visible: Tensor, reduce: str) -> Function:
    """Return a function from (V, C, P, voxels) samples, 0 where invisible, to (C, P, voxels)."""
    view_weight = 1 / visible.sum(0).clamp(min=1)
    mask_bias = torch.where(visible | ~visible.any(0), 0, -torch.inf)[:, None]
    view_share = (visible * view_weight)[:, None]

    def compute_variance(samples: Tensor) -> Tensor:
        return ((samples - samples.sum(0) * view_weight).square() * view_share).sum(0)

    reductions: dict[str, Function] = {
        "variance": compute_variance,
        "none": lambda samples: samples,
        "mean": lambda samples: samples.sum(0) * view_weight,
        "sum": lambda samples: samples.sum(0),
        "max": lambda samples: (samples + mask_bias).amax(0),
        "softmax": lambda samples: ((samples + mask_bias).softmax(0) * samples).sum(0),
    }
    return reductions[reduce]


def _sample_views(
    heatmaps: Tensor, coordinates: Tensor, reduce: Function, shape: Sequence[int]
) -> Tensor:
    # grid_sample needs one dtype for both, and half-precision coordinates are off by whole pixels.
    maps = heatmaps[0].to(coordinates.dtype)
    samples = functional.grid_sample(maps, coordinates, align_corners=False)
    return reduce(samples).to(heatmaps.dtype).movedim(-2, 0).unflatten(-1, shape)


def make_unproject_grid_sample(scene: RigScene, size: Size, reduce: str) -> Function:
    """Project the voxels, then sample, as a grid that moves with a person requires."""
    offsets = scene.compute_offsets()

    def unproject(heatmaps: Tensor) -> Tensor:
        coordinates, visible = _project_voxels(scene, offsets, size)
        return _sample_views(heatmaps, coordinates, _make_reduction(visible, reduce), scene.shape)

    return unproject


def make_unproject_learned_cameras(scene: RigScene, size: Size, reduce: str) -> Function:
    """Project with cameras that are inputs. Their gradient needs grid_sample's own."""
    offsets = scene.compute_offsets()

    def unproject(heatmaps: Tensor, K: Tensor, R: Tensor, t: Tensor, distortion: Tensor) -> Tensor:
        learned = RigScene(K, R, t, distortion, *scene[4:])
        coordinates, visible = _project_voxels(learned, offsets, size)
        return _sample_views(heatmaps, coordinates, _make_reduction(visible, reduce), scene.shape)

    return unproject


def make_unproject_points(scene: RigScene, size: Size, reduce: str) -> Function:
    """Project and sample (P, N, 3) points that are inputs, as a query-point transformer does."""

    def unproject(heatmaps: Tensor, points: Tensor) -> Tensor:
        coordinates, visible = _project_points(scene, points, size)
        reduction = _make_reduction(visible, reduce)
        return _sample_views(heatmaps, coordinates, reduction, points.shape[1:-1])

    return unproject


def make_unproject_cached_grid(scene: RigScene, size: Size, reduce: str) -> Function:
    """Sample at precomputed coordinates, which requires a fixed rig and grid."""
    coordinates, visible = _project_voxels(scene, scene.compute_offsets(), size)
    reduction = _make_reduction(visible, reduce)
    return lambda heatmaps: _sample_views(heatmaps, coordinates, reduction, scene.shape)


def make_unproject_cached_table(scene: RigScene, size: Size, reduce: str) -> Function:
    """Cache every voxel's pixels and bilinear weights too, which leaves a sparse product."""
    assert reduce == "mean"
    coordinates, visible = _project_voxels(scene, scene.compute_offsets(), size)
    view_weight = 1 / visible.sum(0).clamp(min=1)
    device = coordinates.device
    extent = torch.tensor([size[1], size[0]], device=device)
    position = (((coordinates + 1) * extent - 1) / 2)[..., None, :]
    corner = position.floor() + torch.tensor([[0, 0], [1, 0], [0, 1], [1, 1]], device=device)
    inside = ((corner >= 0) & (corner < extent)).all(-1)
    weights = (1 - (position - corner).abs()).prod(-1) * inside * view_weight[..., None]
    view = torch.arange(len(scene.K), device=device).view(-1, 1, 1, 1)
    pixels = ((view * size[0] + corner[..., 1]) * size[1] + corner[..., 0]).int() * inside
    pixels, weights = (t.permute(1, 2, 0, 3).flatten(0, 1).flatten(1) for t in (pixels, weights))

    def unproject(heatmaps: Tensor) -> Tensor:
        table = heatmaps[0].permute(0, 2, 3, 1).flatten(0, 2).float()
        volume = functional.embedding_bag(pixels, table, mode="sum", per_sample_weights=weights)
        return volume.to(heatmaps.dtype).unflatten(0, (-1, *scene.shape)).movedim(-1, 1)

    return unproject


def make_soft_argmax_matmul(scene: RigScene) -> Function:
    """Multiply the softmax by a table of voxel positions."""
    offsets = scene.compute_offsets()
    return lambda x: x.flatten(2).softmax(-1, dtype=offsets.dtype) @ offsets + scene.center[:, None]


def make_soft_argmax_marginals(scene: RigScene) -> Function:
    """Reduce to each axis's marginal, and normalize the three moments instead of every voxel."""
    axes = scene.compute_axes()

    def soft_argmax(logits: Tensor) -> Tensor:
        max_logit = logits.detach().amax((2, 3, 4), keepdim=True).to(scene.center.dtype)
        weights = (logits - max_logit).exp_()
        planes = weights.sum(4)  # so that the volume is read twice, not three times
        marginals = planes.sum(3), planes.sum(2), weights.sum((2, 3))
        moments = [(mass * axis).sum(-1) for mass, axis in zip(marginals, axes, strict=True)]
        return torch.stack(moments, -1) / marginals[0].sum(-1, keepdim=True) + scene.center[:, None]

    return soft_argmax


def make_soft_argmax_fusable(scene: RigScene) -> Function:
    """Four sums over one index space, which a compiler merges into one pass after the maximum."""
    offsets = scene.compute_offsets().T.contiguous()

    def soft_argmax(logits: Tensor) -> Tensor:
        flat = logits.flatten(2).to(offsets.dtype)
        weights = (flat - flat.detach().amax(-1, keepdim=True)).exp()
        moments = torch.stack([(weights * axis).sum(-1) for axis in offsets], dim=-1)
        return moments / weights.sum(-1, keepdim=True) + scene.center[:, None]

    return soft_argmax
