"""Input of the paper's CTP: heatmaps of whole images, rendered from keypoints."""

import torch
from torch import Tensor

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.heatmap_mapping import letterbox_mapping
from pose_kernels.ops import render_heatmaps

from .shipped import Heatmaps

# Sigma as a fraction of the person's bounding box, and its minimum in heatmap pixels.
SIGMA_FRACTION, MIN_SIGMA = 0.045, 1.0
HEATMAP_SIDE = 200


def draw_heatmaps(keypoints: Tensor, cameras: Cameras, side: int = HEATMAP_SIDE) -> Heatmaps:
    """Render one heatmap per view and joint.

    Args:
        keypoints: (B, V, N, J, 3) as x, y in pixels and confidence, padded with zeros or NaN.
        cameras: the V cameras.
        side: the heatmaps' height and width in pixels. Each image is letterboxed to it.

    Returns:
        (B, V, J, side, side) heatmaps with their mapping.
    """
    mapping = letterbox_mapping(cameras.image_size, (side, side))
    per_joint = mapping[..., None, None, :, :]
    xy = keypoints[..., :2] * per_joint[..., 0, :1] + per_joint[..., 2]
    is_valid = (keypoints[..., 2:] > 0) & xy.isfinite()
    box_size = xy.where(is_valid, -torch.inf).amax(-2) - xy.where(is_valid, torch.inf).amin(-2)
    sigma = (SIGMA_FRACTION * box_size.amax(-1)).clamp_min(MIN_SIGMA)
    points = torch.cat([xy, keypoints[..., 2:].clamp_max(1)], -1)
    # The heatmaps are data, not a prediction, so they have no gradient.
    maps = render_heatmaps(points.detach(), (side, side), sigma.detach())
    return Heatmaps(maps, cameras, mapping)
