"""The paper's network as an estimator of poses in the world."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.cameras import apply_matrix
from pose_kernels.geometry.rays import Rays
from pose_kernels.io.files import InputError

from .paper import HourglassGCN, make_root_relative, preprocess_keypoints


class RigLifter(nn.Module):
    """Maps rays to poses in the world with an `HourglassGCN`, as `RayGCN` does.

    The views' root-relative poses are averaged, and the mean is translated to fit the rays.

    Args:
        network: trained for `cameras`.
        cameras: in the world of the rays.
        views: `RigMatch.views`; by default the cameras are in training order.

    Raises:
        InputError: unless there is one camera for each of the network's views.
    """

    def __init__(
        self, network: HourglassGCN, cameras: Cameras, views: Sequence[int] | None = None
    ) -> None:
        super().__init__()
        self.network, self.order = network, sort_views(network, cameras.num_views, views)
        self.cameras = cameras.select(self.order).to(torch.float32)

    def forward(self, rays: Rays) -> Tensor:
        """Map (B, V, J) `rays`, in the order of `cameras`, to (B, J, 3) poses in metres."""
        rays = Rays(*(field[:, self.order] for field in rays)).drop_unconfident()
        cameras, body_size = self.cameras.to(rays.origins.device), self.network.body_size
        in_camera = apply_matrix(cameras.R, rays.directions)
        normalized = in_camera[..., :2] / in_camera[..., 2:]
        normalized = normalized.where(rays.confidence[..., None] > 0, torch.nan)
        lifted = self.network(preprocess_keypoints(normalized, cameras, body_size))
        poses = apply_matrix(cameras.R.mT, make_root_relative(lifted, self.network.skeleton)).mean(
            1
        )
        # Each ray, shifted by its joint's offset from the root, passes through the root.
        shifted = rays._replace(origins=(rays.origins - poses[:, None]) / body_size)
        roots = Rays(*(field.flatten(1, 2).unsqueeze(2) for field in shifted)).triangulate()
        return poses + body_size * roots


def sort_views(network: HourglassGCN, camera_count: int, views: Sequence[int] | None) -> list[int]:
    """Return the index of the camera for each of the network's views. See `RigLifter`."""
    # A dataset's rig lists the cameras once per calibration.
    indices = [view % network.views for view in views] if views else list(range(camera_count))
    if sorted(indices) != list(range(network.views)):
        names = f" ({', '.join(network.rig.names[: network.views])})" if network.rig else ""
        raise InputError(f"expected {network.views} cameras{names}, got {len(set(indices))}")
    return [indices.index(view) for view in range(network.views)]
