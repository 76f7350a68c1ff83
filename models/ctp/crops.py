"""Input of the shipped CTP: heatmaps rendered from keypoints, in crops around 3D points."""

import torch
from torch import Tensor

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.skeleton import COCO17, Skeleton
from pose_kernels.ops import render_heatmaps

from .shipped import Heatmaps

# The voxel columns, along x and y, that one set of cropped heatmaps covers.
WINDOW_SHAPE = (24, 24)
_CROP_SIZE = 48
# For an adult. `body_size` scales them.
_METERS_PER_PIXEL = 0.055
_SIGMA_METERS = 0.07
_MIN_DEPTH_METERS = 0.5
_FIRST_LIMB_JOINT = COCO17.joint_names.index("left_shoulder")


def compute_body_centers(poses: Tensor, skeleton: Skeleton = COCO17) -> Tensor:
    """Return the (..., 3) means of the labeled joints of (..., J, 3) `poses`.

    COCO's face is left out, so that a cube there contains both the feet and raised arms.
    """
    first_joint = _FIRST_LIMB_JOINT if skeleton == COCO17 else 0
    return poses[..., first_joint:, :].nanmean(-2)


def render_crops(
    centers: Tensor, keypoints: Tensor, cameras: Cameras, body_size: float = 1.0
) -> Heatmaps:
    """Render each view's heatmaps in a crop around the projection of a 3D point.

    An adult's crop is 2.6 m wide at the depth of its center. The Gaussians are thus independent of
    the resolution, lens and distance, and only pixels that voxels sample are rendered.

    Args:
        centers: (B, 3) in metres.
        keypoints: (B, V, N, J, 3) as x, y in pixels and confidence.
        cameras: the V cameras, in metres.
        body_size: the network's, which scales the crop.

    Returns:
        (B, V, J, 48, 48) heatmaps with their mapping and view weights.
    """
    pixels, depth = cameras.project(centers[:, None])
    if cameras.fisheye is not None:  # its magnification depends on the distance, not the depth
        distance = (centers[:, None] - cameras.centers).norm(dim=-1, keepdim=True)
        depth = distance.where(cameras.fisheye[..., None], depth)
    focal = cameras.K.diagonal(dim1=-2, dim2=-1)[..., None, :2]
    scale = (depth / body_size).clamp_min(_MIN_DEPTH_METERS)[..., None] / (
        focal * _METERS_PER_PIXEL
    )
    shift = (_CROP_SIZE - 1) / 2 - scale * pixels.nan_to_num(0, 0, 0)
    crop_xy = keypoints[..., :2] * scale[..., None, :] + shift[..., None, :]
    confidence = keypoints[..., 2:].clamp_max(1).expand_as(crop_xy[..., :1])
    maps = render_heatmaps(
        torch.cat([crop_xy, confidence], -1).detach(),  # the heatmaps are data, not a prediction
        (_CROP_SIZE, _CROP_SIZE),
        _SIGMA_METERS / _METERS_PER_PIXEL,
    )
    mapping = torch.cat([scale[:, :, 0].diag_embed(), shift.mT], -1)
    # A view whose crop is empty is treated as a dropped frame, and gets weight 0.
    return Heatmaps(maps, cameras, mapping, (maps.flatten(2).amax(2) > 0).to(maps.dtype))
