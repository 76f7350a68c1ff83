"""How many views see each voxel: the first thing to look at when a volume is empty."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..geometry import Cameras, VoxelGrid
from ..geometry.tensor_record import as_geometry_tensor
from .checks import check_type
from .unproject import unproject


def count_views(
    cameras: Cameras,
    grid: VoxelGrid | Tensor,
    *,
    frame_index: Tensor | Sequence[int] | None = None,
    image_to_heatmap: Tensor | None = None,
    heatmap_size: Sequence[int] | None = None,
) -> Tensor:
    """Count the views that see each voxel, by `unproject`'s rule without a padding mode.

    Args:
        cameras: V cameras, or B × V.
        grid: P grids, or (P, ..., 3) points in the world.
        frame_index: (P,) the frame that each grid reads, as in `unproject`.
        image_to_heatmap: as in `unproject`. A voxel that it maps off the heatmap is not seen.
        heatmap_size: (H, W), required with `image_to_heatmap`.

    Returns:
        (P, X, Y, Z), or (P, ...) for points, in int64.
    """
    check_type("cameras", cameras, Cameras)
    frame_counts = [*cameras.K.shape[:-3]]
    if image_to_heatmap is not None:
        if heatmap_size is None:
            raise ValueError("image_to_heatmap requires heatmap_size, as (H, W)")
        image_to_heatmap = as_geometry_tensor(image_to_heatmap, cameras.K)
        frame_counts += image_to_heatmap.shape[:-3]
    frame_count = max(frame_counts, default=1)
    if frame_index is not None and frame_count == 1:
        # One rig serves every frame, so only padding matters.
        frame_index = torch.as_tensor(frame_index, device=cameras.device).long().clamp(max=0)
    shape = frame_count, cameras.num_views, 1, *(heatmap_size or (1, 1))
    with torch.no_grad():
        # Wherever a view sees a voxel, at least one of its four pixels has weight.
        samples = unproject(
            cameras.K.new_ones(()).expand(shape),
            cameras,
            grid,
            frame_index=frame_index,
            image_to_heatmap=image_to_heatmap,
            reduce="none",
        )
    return (samples > 0).sum((1, 2))
