"""CTP on images, through a 2D heatmap network that is trained jointly with it."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from pose_kernels.geometry import Cameras
from pose_kernels.nn.constants import ModuleWithConstants
from pose_kernels.nn.fusion import fuse_for_inference

from ..distributed import forbid_ddp_bypass
from .backbones import import_paper_dependency
from .paper import PaperCTP
from .shipped import CTP, Heatmaps

_IMAGENET_MEAN_STD = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_HRNET_STRIDE = 32


class HRNetHeatmaps(ModuleWithConstants):
    """Maps (N, 3, H, W) RGB images in [0, 1] to (N, joints, H / 4, W / 4) heatmaps.

    Args:
        joints: the number of heatmap channels.
        name: the name of an HRNet in timm.
        pretrained: whether timm downloads ImageNet weights for the trunk. The head is untrained.
    """

    constant_names = ("statistics",)

    def __init__(self, joints: int = 17, name: str = "hrnet_w32", pretrained: bool = False) -> None:
        super().__init__()
        self.trunk = import_paper_dependency("timm", "HRNet").create_model(
            name, pretrained, features_only=True, feature_location="", out_indices=(1,)
        )
        # Only the finest branch is used, and weights without a gradient would stall DDP.
        del self.trunk.stage4[-1].fuse_layers[1:]
        self.head = nn.Conv2d(self.trunk.stage4[-1].get_num_in_chs()[0], joints, 1)
        self.statistics = torch.tensor(_IMAGENET_MEAN_STD)[..., None, None]

    def forward(self, images: Tensor) -> Tensor:
        if not images.is_floating_point() or any(n % _HRNET_STRIDE for n in images.shape[-2:]):
            raise ValueError(
                f"images must be floating point, with sides that are multiples of {_HRNET_STRIDE}, "
                f"got {images.dtype} {tuple(images.shape)}"
            )
        mean, std = self.statistics.to(self.head.weight)
        return self.head(self.trunk((images - mean) / std)[0])


class ImageCTP(nn.Module):
    """A CTP after `heatmap_network`, any module from (N, 3, H, W) to (N, J, h, w) heatmaps."""

    def __init__(self, ctp: CTP, heatmap_network: nn.Module) -> None:
        super().__init__()
        self.ctp, self.heatmap_network = ctp, heatmap_network

    def fuse_for_inference(self) -> Self:
        """Return a frozen copy in which the CTP's batch norms are folded."""
        return fuse_for_inference(self)

    @forbid_ddp_bypass
    def compute_heatmaps(
        self, images: Tensor, cameras: Cameras, image_to_heatmap: Tensor | None = None
    ) -> Heatmaps:
        if images.dim() != 5:
            raise ValueError(f"images must have shape (B, V, 3, H, W), got {tuple(images.shape)}")
        maps = self.heatmap_network(images.flatten(0, 1)).unflatten(0, images.shape[:2])
        return Heatmaps(maps, cameras, image_to_heatmap)

    def forward(
        self,
        images: Tensor,
        cameras: Cameras,
        image_to_heatmap: Tensor | None = None,
        poses: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Estimate poses from images, or compute the losses.

        Args:
            images: (B, V, 3, H, W).
            cameras: the V cameras, in metres with z up.
            image_to_heatmap: as in `unproject`; needed only for cropped or padded images.
            poses: (B, N, J, 3) ground truth in metres. Requires the paper preset.
            options: passed to the CTP.

        Returns:
            The CTP's poses and scores, or with `poses`, its losses.
        """
        heatmaps = self.compute_heatmaps(images, cameras, image_to_heatmap)
        if poses is None:
            return self.ctp(heatmaps, **options)
        if not isinstance(self.ctp, PaperCTP):
            raise ValueError('poses requires CTP.preset("paper"): only it defines losses')
        return self.ctp(heatmaps, poses=poses, **options)
