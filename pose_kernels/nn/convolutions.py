"""Convolutions tuned for the CPU at a batch size of 1: one person, or one search window."""

import torch
from torch import Tensor, nn

from ..ops.torch_internals import ConvolutionBase

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class _OneDnnConv(ConvolutionBase):
    """torch dispatches a single small volume to im2col, which is ten times slower than oneDNN."""

    def _conv_forward(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.compiler.is_compiling() or not (
            features.is_cpu
            and features.shape[0] == 1
            and features.dtype == torch.float32
            and torch.backends.mkldnn.is_available()
            and not torch.is_autocast_enabled("cpu")
        ):
            return super()._conv_forward(features, weight, bias)
        assert not isinstance(self.padding, str)
        return torch.mkldnn_convolution(
            features, weight, bias, self.padding, self.stride, self.dilation, self.groups
        )


class Conv2d(_OneDnnConv, nn.Conv2d):
    """`nn.Conv2d` that uses oneDNN for a batch size of 1."""


class Conv3d(_OneDnnConv, nn.Conv3d):
    """`nn.Conv3d` that uses oneDNN for a batch size of 1."""


def use_channels_last(module: nn.Module) -> None:
    """Convert the 2D and 3D convolution weights of `module` to channels-last, in place."""
    for weight in module.parameters():
        if weight.dim() in _CHANNELS_LAST:
            weight.data = weight.data.contiguous(memory_format=_CHANNELS_LAST[weight.dim()])
