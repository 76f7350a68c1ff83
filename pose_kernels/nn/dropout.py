"""Dropout that draws fewer random bits on a CPU."""

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """`nn.Dropout` that draws 16 random bits per element on the CPU, where torch draws 64."""

    def forward(self, features: Tensor) -> Tensor:
        if not (self.training and self.p and features.is_cpu) or torch.compiler.is_compiling():
            return super().forward(features)
        element_count = features.numel()
        bits = features.new_empty(-(-element_count // 4), dtype=torch.int64).random_(-(2**63), None)
        keep_mask = (
            bits.view(torch.int16)[:element_count].view_as(features) >= int(self.p * 2**16) - 2**15
        )
        return features * keep_mask.to(features.dtype).div_(1 - self.p)
