"""unproject in plain PyTorch."""

import math

import torch
from torch import Tensor

from ...geometry import Cameras, VoxelGrid, stride_mapping
from ...geometry.cameras import apply_matrix
from ...geometry.tensor_record import as_geometry_tensor
from ..checks import get_accumulator_dtype
from ..torch_internals import tree_map
from .op_inputs import get_frames


def unproject(
    heatmaps: Tensor,
    cameras: Cameras,
    grid: VoxelGrid | Tensor,
    *,
    frame_index: Tensor | None = None,
    image_to_heatmap: Tensor | None = None,
    view_weights: Tensor | None = None,
    reduce: str = "mean",
    mode: str = "bilinear",
    padding_mode: str | None = None,
) -> Tensor:
    """Each voxel is the reduction, over the views that see it, of the heatmaps at its pixel."""
    frames, views, channels, height, width = heatmaps.shape
    accumulator_dtype = get_accumulator_dtype(heatmaps.dtype)
    precision = torch.promote_types(
        accumulator_dtype, torch.promote_types(cameras.dtype, grid.dtype)
    )
    cameras, grid = cameras.to(precision), grid.to(precision)
    points = grid.points() if isinstance(grid, VoxelGrid) else grid
    count, shape = points.shape[0], points.shape[1:-1]
    output_shape = (count, *([views] if reduce == "none" else []), channels, *shape)
    if heatmaps.numel() == 0:
        zero = heatmaps.sum() + (0 if view_weights is None else view_weights[:0].sum())
        return heatmaps.new_zeros(output_shape) + zero
    frame = get_frames(frame_index, count, frames, heatmaps.device)
    frame_index = frame if frame_index is None else frame_index

    def per_grid(tensor: Tensor) -> Tensor:
        return tensor.expand(frames, *tensor.shape[1:])[frame]

    if cameras.K.ndim == 4:
        cameras = tree_map(per_grid, cameras)
    if image_to_heatmap is not None and image_to_heatmap.ndim == 4:
        image_to_heatmap = per_grid(image_to_heatmap)
    points = points.reshape(count, math.prod(shape), 3)
    x, y, readable = _project(cameras, points, image_to_heatmap, height, width, padding_mode)
    # A camera of size 0 is padding, whatever the padding mode.
    takes_part = readable if padding_mode is None else (cameras.image_size > 0).all(-1)[..., None]
    takes_part = takes_part & (frame_index >= 0)[:, None, None]

    maps, weights = heatmaps.to(accumulator_dtype)[frame], takes_part[:, :, None]
    if view_weights is None:
        weights = weights.to(accumulator_dtype)
    else:
        view_weights = view_weights.to(accumulator_dtype)[frame].reshape(
            count, views, view_weights[0, 0].numel()
        )
        present = (view_weights != 0)[..., None]
        maps = torch.where(present[..., None], maps, 0)
        weights = torch.where(weights & present, view_weights[..., None], 0)
    samples = (_sample_bilinear if mode == "bilinear" else _sample_nearest)(maps, x, y)
    volume = _reduce(
        torch.where((weights != 0) & readable[:, :, None], samples, 0), weights, reduce
    )

    out_of_range = (frame_index < -1) | (frame_index >= frames)
    volume = volume.masked_fill(out_of_range.reshape(count, *[1] * (volume.ndim - 1)), torch.nan)
    return volume.reshape(output_shape).to(heatmaps.dtype)


def _project(
    cameras: Cameras,
    points: Tensor,
    image_to_heatmap: Tensor | None,
    height: int,
    width: int,
    padding_mode: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each point's x, y on each heatmap, and whether the heatmap is read there: (P, V, N)."""
    if image_to_heatmap is None:
        size = cameras.image_size
        image_to_heatmap = stride_mapping(size.where(size > 0, 1), (height, width))

    def to_heatmap(in_camera: Tensor) -> Tensor:
        pixels = cameras.to_pixels(in_camera)
        return apply_matrix(image_to_heatmap[..., :2], pixels) + image_to_heatmap[..., None, :, 2]

    is_finite = (points.abs() < torch.inf).all(-1, keepdim=True)
    in_camera = cameras.to_camera(points.where(is_finite, 0))
    readable = cameras.sees(points) if padding_mode is None else cameras.can_project(in_camera)
    fixed, size = to_heatmap(in_camera).detach(), as_geometry_tensor((width, height), in_camera)
    # As in grid_sample, a coordinate on or beyond the border has no gradient.
    moves = (fixed > 0) & (fixed < size - 1) if padding_mode == "border" else fixed == fixed
    if padding_mode == "border":
        fixed = torch.where(fixed < 0, 0, torch.where(fixed > size - 1, size - 1, fixed))
    readable = readable & is_finite[:, None, :, 0] & ((fixed > -1) & (fixed < size)).all(-1)
    moves = moves & readable[..., None]
    # The other points go to the optical axis, so that no infinity reaches the geometry's gradient.
    on_axis = (torch.arange(3, device=points.device) == 2).to(points.dtype)
    coordinates = to_heatmap(in_camera.where(moves.any(-1, keepdim=True), on_axis))
    x, y = coordinates.where(moves, fixed.where(readable[..., None], 0)).unbind(-1)
    return x, y, readable


def _sample_nearest(maps: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """(P, V, C, N). Ties round to even, as in grid_sample."""
    padded = torch.nn.functional.pad(maps, (1, 1, 1, 1))
    index = ((y.round().long() + 1) * padded.shape[-1] + x.round().long() + 1)[:, :, None]
    # The geometry's gradient is zero here, not missing.
    zero = (x.round() * 0 + y.round() * 0).to(maps.dtype)[:, :, None]
    return padded.flatten(3).gather(3, index.expand(-1, -1, maps.shape[2], -1)) + zero


def _sample_bilinear(maps: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """(P, V, C, N). Not grid_sample, which lacks higher derivatives."""
    padded = torch.nn.functional.pad(maps, (1, 1, 1, 1))
    pitch = padded.shape[-1]
    left, top = x.floor(), y.floor()
    corner = ((top.long() + 1) * pitch + left.long() + 1)[:, :, None]
    right, down = (x - left).to(maps.dtype)[:, :, None], (y - top).to(maps.dtype)[:, :, None]

    def read(offset: int) -> Tensor:
        return padded.flatten(3).gather(3, (corner + offset).expand(-1, -1, maps.shape[2], -1))

    upper = (1 - right) * read(0) + right * read(1)
    lower = (1 - right) * read(pitch) + right * read(pitch + 1)
    return (1 - down) * upper + down * lower


def _reduce(samples: Tensor, weights: Tensor, reduce: str) -> Tensor:
    """Over dimension 1. Where a weight is 0, so is the sample."""
    if reduce == "none":
        return weights * samples
    if reduce == "sum":
        return (weights * samples).sum(1)
    if reduce in ("mean", "variance"):
        # With the largest weight at 1, the sums and their gradients stay in range.
        max_value = weights.detach().amax(1, keepdim=True)
        weights = weights / torch.where(max_value > 0, max_value, 1)
        total = weights.sum(1)
        total = torch.where(total != 0, total, 1)
        mean = (weights * samples).sum(1) / total
        if reduce == "mean":
            return mean
        return (weights * (samples - mean[:, None]).square()).sum(1) / total
    absent = weights == 0
    scores = samples.masked_fill(absent & ~absent.all(1, keepdim=True), -torch.inf)
    volume = scores.max(1).values if reduce == "max" else (samples * scores.softmax(1)).sum(1)
    # The weights' gradient is zero here, not missing.
    return volume + torch.where(absent, weights, 0).sum(1)
