"""The encoder-decoder that the shipped CTP applies to the top view and to the cubes."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from pose_kernels.nn.convolutions import Conv2d, Conv3d

_CONV = {2: Conv2d, 3: Conv3d}
_CONV_TRANSPOSE = {2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}


class _ResidualBlock(nn.Module):
    def __init__(self, dims: Literal[2, 3], width: int) -> None:
        super().__init__()
        self.spatial = _CONV[dims](width, width, 3, padding=1)
        self.pointwise = _CONV[dims](width, width, 1)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.pointwise(self.spatial(features).relu_())


class UNet(nn.Module):
    """Preserves the input shape. Each further entry of `widths` adds a half-resolution scale.

    It has no normalization layers, so the output does not depend on the batch's composition.
    """

    def __init__(self, dims: Literal[2, 3], widths: Sequence[int]) -> None:
        super().__init__()
        width, *coarser = widths
        self.encode = _ResidualBlock(dims, width)
        self.coarser = None
        if coarser:
            self.coarser = nn.Sequential(
                _CONV[dims](width, coarser[0], 2, stride=2),
                UNet(dims, coarser),
                _CONV_TRANSPOSE[dims](coarser[0], width, 2, stride=2),
            )
        self.decode = _ResidualBlock(dims, width)

    def forward(self, features: Tensor) -> Tensor:
        features = self.encode(features)
        if self.coarser is not None:
            features = features + self.coarser(features)
        return self.decode(features)
