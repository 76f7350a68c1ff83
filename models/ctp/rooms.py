"""The paper's CTP on keypoints, in a capture space of any size: a lattice of its rooms."""

import torch
from torch import Tensor

from pose_kernels.geometry import Cameras

from .paper import PEAK_COUNT, PaperCTP
from .whole_images import draw_heatmaps

_EDGE_MARGIN = 0.5  # metres at adult scale: a body nearer to a room's edge is mostly outside


def compute_room_strides(network: PaperCTP) -> Tensor:
    """Return the (3,) extent in metres of the part of a room in which a body's center is found."""
    size = network.space_voxel * torch.tensor(network.space_shape)
    return (size - 2 * network.body_size * _EDGE_MARGIN).maximum(size / 2)


def cover_with_rooms(network: PaperCTP, positions: Tensor) -> Tensor:
    """Return the (R, 3) floor points of the rooms that contain the (N, 3) body `positions`.

    If the cubes stand on the floor, so do the rooms, and the one on the origin is always included.
    """
    strides = compute_room_strides(network)
    half_height = torch.tensor([0, 0, network.space_voxel * network.space_shape[2] / 2])
    indices = ((positions - half_height) / strides).round()
    if network.on_floor:
        indices = torch.cat([indices * torch.tensor([1, 1, 0]), torch.zeros(1, 3)])
    return indices.long().unique(dim=0) * strides


def estimate_in_rooms(
    network: PaperCTP, keypoints: Tensor, cameras: Cameras, floors: Tensor
) -> tuple[Tensor, Tensor]:
    """Search one room in each of B frames. Repeat a frame to search several.

    Args:
        network: on the device of the tensors.
        keypoints: (B, V, N, J, 3) as x, y in pixels and confidence, padded with zeros.
        cameras: the V cameras, in the network's frame.
        floors: (B, 3) floor points in metres.

    Returns:
        Poses (B, P, J, 3) in metres, NaN in empty slots, and scores (B, P).
    """
    heatmaps = draw_heatmaps(keypoints, cameras, network.heatmap_side)
    # A view without detections is treated as a dropped frame.
    weights = (keypoints[..., 2] > 0).flatten(2).any(2).to(heatmaps.maps.dtype)
    # No view has to detect everyone, so there may be more people than detections in any.
    column_count = network.space_shape[0] * network.space_shape[1]
    people = min(max(PEAK_COUNT, 2 * keypoints.shape[2]), column_count)
    heatmaps = heatmaps._replace(view_weights=weights)
    return network(heatmaps, network.room(floors), people, skip_empty=True)
