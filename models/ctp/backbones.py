"""The paper's three convolutional networks. Each preserves any spatial input size."""

from collections.abc import Sequence
from importlib import import_module
from itertools import pairwise
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from pose_kernels.io.files import InputError
from pose_kernels.nn.convolutions import Conv2d, Conv3d


class ConvNorm(nn.Module):
    """A convolution and its batch norm."""

    def __init__(
        self, dims: Literal[2, 3], in_width: int, out_width: int, kernel: int = 3, stride: int = 1
    ) -> None:
        super().__init__()
        conv = Conv2d if dims == 2 else Conv3d
        self.conv = conv(in_width, out_width, kernel, stride, kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(out_width) if dims == 2 else nn.BatchNorm3d(out_width)

    def forward(self, features: Tensor) -> Tensor:
        norm, convolved = self.norm, self.conv(features)
        # The coarsest scale of a small cube can be one voxel, which has no batch statistics.
        # A norm that synchronizes across ranks must still run, or the other ranks would hang.
        if norm.training and len(features) <= 1 and max(features.shape[2:]) <= 2:
            is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            if not (is_distributed and isinstance(norm, nn.SyncBatchNorm)):
                statistics = norm.running_mean, norm.running_var
                return functional.batch_norm(
                    convolved, *statistics, norm.weight, norm.bias, eps=norm.eps
                )
        return norm(convolved)

    def make_fused(self) -> nn.Module:
        return fuse_conv_bn_eval(self.conv, self.norm)


def _make_layer(dims: Literal[2, 3], in_width: int, out_width: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(ConvNorm(dims, in_width, out_width, stride=stride), nn.ReLU(inplace=True))


class Residual3d(nn.Module):
    """V2V-PoseNet's basic block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        last_layer = ConvNorm(3, width, width)
        nn.init.constant_(last_layer.norm.weight, 0.1)
        self.layers = nn.Sequential(_make_layer(3, width, width), last_layer)

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features).add_(features).relu_()


def _make_stage(in_width: int, out_width: int, stride: int) -> nn.Module:
    return nn.Sequential(_make_layer(3, in_width, out_width, stride), Residual3d(out_width))


class FrontLayer(nn.Module):
    """The sum of a residual block at full resolution and an upsampled one at half resolution."""

    def __init__(self, joints: int, width: int) -> None:
        super().__init__()
        self.fine = _make_stage(joints, width, 1)
        self.coarse = _make_stage(width, 2 * width, 2)
        self.narrow = ConvNorm(3, 2 * width, width, kernel=1)

    def forward(self, volumes: Tensor) -> Tensor:
        fine = self.fine(volumes)
        coarse = self.narrow(self.coarse(fine))
        return functional.interpolate(coarse, fine.shape[2:]).add_(fine).relu_()


class _DeformUpsample(nn.Module):
    """A modulated deformable convolution, and a transposed one that doubles the resolution."""

    def __init__(self, in_width: int, out_width: int) -> None:
        super().__init__()
        ops = import_paper_dependency("torchvision.ops", "the paper's CTP")
        # Two offsets and a mask logit for each of the 9 taps. Zero weights give a regular grid.
        self.taps = Conv2d(in_width, 27, 3, padding=1)
        for parameter in self.taps.parameters():
            nn.init.zeros_(parameter)
        self.deform = ops.DeformConv2d(in_width, out_width, 3, padding=1, bias=False)
        self.enlarge = nn.ConvTranspose2d(out_width, out_width, 3, 2, padding=1, bias=False)
        self.norms = nn.ModuleList(nn.BatchNorm2d(out_width) for _ in range(2))

    def forward(self, features: Tensor, size: Sequence[int]) -> Tensor:
        # torchvision has no bfloat16 kernel, and autocast has no rule for this op.
        dtype = self.deform.weight.dtype
        offsets, mask_logits = self.taps(features).to(dtype).split([18, 9], 1)
        with torch.autocast(features.device.type, enabled=False):
            features = self.deform(features.to(dtype), offsets, mask_logits.sigmoid())
        features = self.norms[0](features).relu_()
        return self.norms[1](self.enlarge(features, output_size=list(size))).relu_()

    def make_fused(self) -> Self:
        norms: Any = self.norms
        if not isinstance(norms[0], nn.Identity):
            self.deform = fuse_conv_bn_eval(self.deform, norms[0])
            self.enlarge = fuse_conv_bn_eval(self.enlarge, norms[1], transpose=True)
            self.norms = nn.ModuleList(nn.Identity() for _ in norms)
        return self


class CenterNet(nn.Module):
    """The 2D encoder-decoder, from the top view's features to a logit and `extra` values."""

    def __init__(self, in_width: int, widths: Sequence[int], extra: int = 0) -> None:
        super().__init__()
        self.stem = _make_layer(2, in_width, widths[0])
        self.encoder = nn.ModuleList(
            nn.Sequential(_make_layer(2, fine, coarse, stride=2), _make_layer(2, coarse, coarse))
            for fine, coarse in pairwise(widths)
        )
        self.decoder = nn.ModuleList(_DeformUpsample(*pair[::-1]) for pair in pairwise(widths))
        last_layer = Conv2d(widths[0], 1 + extra, 1)
        last_layer.bias = nn.Parameter(torch.tensor([-4.0] + [0.0] * extra))  # scores start near 0
        self.head = nn.Sequential(_make_layer(2, widths[0], widths[0]), last_layer)

    def forward(self, features: Tensor) -> Tensor:
        features, skips = self.stem(features), []
        for down in self.encoder:
            skips.append(features)
            features = down(features)
        for up, skip in zip(self.decoder[::-1], skips[::-1], strict=True):
            features = up(features, skip.shape[2:]) + skip
        return self.head(features)


class HRNet3d(nn.Module):
    """Each stage adds a branch at half the resolution, and the last fuses all into the first."""

    def __init__(self, joints: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.starts = nn.ModuleList(
            _make_stage(finer, width, stride=2 if branch else 1)
            for branch, (finer, width) in enumerate(pairwise([joints, *widths]))
        )
        # A branch has one block in the stage that creates it, and one in each later stage.
        self.branches = nn.ModuleList(
            nn.Sequential(*(Residual3d(width) for _ in widths[branch + 1 :]))
            for branch, width in enumerate(widths)
        )
        self.fuse = nn.ModuleList(ConvNorm(3, width, widths[0], kernel=1) for width in widths[1:])
        # A bias would cancel in the softmax.
        self.head = Conv3d(widths[0], joints, 1, bias=False)
        nn.init.normal_(self.head.weight, std=1e-3)

    @torch.no_grad()
    def init_near_identity(self) -> None:
        """Adjust the random weights so that each joint's logits peak where its rays intersect.

        Otherwise the L1 loss first settles on the mean pose and leaves it slowly.
        """
        joints, width = self.head.weight.shape[:2]
        indices = torch.arange(joints)
        channels, first = indices % width, self.starts.get_parameter("0.0.0.conv.weight")
        first[:joints] *= 0.3
        first[channels, indices, 1, 1, 1] += 0.5
        self.head.weight[indices, channels] += 0.04
        for branch in range(len(self.fuse)):
            self.fuse.get_parameter(f"{branch}.norm.weight").fill_(0.1)

    def forward(self, volumes: Tensor) -> Tensor:
        features, outputs = volumes, []
        for start, branch in zip(self.starts, self.branches, strict=True):
            features = start(features)
            outputs.append(branch(features))
        # Accumulate from the coarsest branch, so that only one sum is at full resolution.
        finest, *coarser = outputs
        terms = [finest, *(fuse(output) for fuse, output in zip(self.fuse, coarser, strict=True))]
        fused = terms.pop()
        for term in reversed(terms):
            fused = functional.interpolate(fused, term.shape[2:]).add_(term)
        return self.head(fused.relu())


def import_paper_dependency(module: str, feature: str) -> Any:
    """Import a `module` of the `paper` extra, or raise an `InputError` that names `feature`."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise InputError(f"{feature} needs {package}: install pose-kernels[paper]") from error
