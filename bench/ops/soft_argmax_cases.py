"""The cases of soft_argmax and soft_argmax_2d: sizes, inputs, baselines and memory traffic."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

import pose_kernels as pk
from bench.ops import baselines, heatmap_baselines
from bench.ops.baselines import Function, RigScene, Shape
from bench.ops.op_case import (
    JOINT_COUNT,
    OpCase,
    Work,
    format_shape,
    join_labels,
    make_innermost,
    make_room_scene,
)


@dataclass(frozen=True)
class SoftArgmaxCase(OpCase):
    """Joint positions in world units, from a grid of logits for each person."""

    people: int
    joints: int = JOINT_COUNT
    shape: Shape = (64, 64, 64)
    channels_last: bool = False

    op = "soft_argmax"
    formulations: ClassVar = {
        "matmul": baselines.make_soft_argmax_matmul,
        "marginals": baselines.make_soft_argmax_marginals,
        "fusable": baselines.make_soft_argmax_fusable,
    }

    @property
    def size(self) -> str:
        volumes = f"{self.people}×{self.joints}×{format_shape(self.shape)}"
        return join_labels(volumes, self.channels_last and "channels last")

    def make_inputs(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        logits = (3 * torch.randn(self.people, self.joints, *self.shape, device=device)).to(dtype)
        return [make_innermost(logits, 1) if self.channels_last else logits]

    def _make_scene(self, device: torch.device) -> RigScene:
        return make_room_scene(1, self.people, self.shape, device)

    def make_kernel_function(self, device: torch.device) -> Function:
        grid = self._make_scene(device).make_grid()
        return lambda logits: pk.soft_argmax(logits, grid)

    def make_module(self, inputs: list[Tensor]) -> Function:
        layer, grid = pk.nn.SoftArgmax(), self._make_scene(inputs[0].device).make_grid()
        return lambda logits: layer(logits, grid)

    def make_baseline(self, name: str, device: torch.device, dtype: torch.dtype) -> Function:
        return self.formulations[name](self._make_scene(device).to_accumulator_dtype(dtype))

    def count_work(self, itemsize: int, backward: bool) -> Work:
        logits = self.people * self.joints * math.prod(self.shape)
        # Backward reads the logits again and writes their gradient. The op is memory-bound.
        return Work(0, (3 if backward else 1) * logits * itemsize)


@dataclass(frozen=True)
class SoftArgmax2dCase(OpCase):
    """Joint positions in pixels, from a batch of heatmaps of logits."""

    batch: int
    joints: int = JOINT_COUNT
    heatmap: tuple[int, int] = (64, 64)
    channels_last: bool = False

    op = "soft_argmax_2d"
    formulations: ClassVar = {
        "matmul": heatmap_baselines.make_soft_argmax_2d_matmul,
        "marginals": heatmap_baselines.make_soft_argmax_2d_marginals,
        "fusable": heatmap_baselines.make_soft_argmax_2d_fusable,
    }

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.batch, self.joints, *self.heatmap

    @property
    def size(self) -> str:
        return join_labels(
            "×".join(map(str, self.input_shape)), self.channels_last and "channels last"
        )

    def make_inputs(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        logits = (3 * torch.randn(self.input_shape, device=device)).to(dtype)
        return [make_innermost(logits, 1) if self.channels_last else logits]

    def make_kernel_function(self, device: torch.device) -> Function:
        return lambda logits: pk.soft_argmax_2d(logits)

    def make_module(self, inputs: list[Tensor]) -> Function:
        return pk.nn.SoftArgmax2d()

    def make_baseline(self, name: str, device: torch.device, dtype: torch.dtype) -> Function:
        dtype = torch.promote_types(dtype, torch.float32)
        y, x = (torch.arange(length, device=device, dtype=dtype) for length in self.heatmap)
        return self.formulations[name](x, y)

    def count_work(self, itemsize: int, backward: bool) -> Work:
        return Work(0, (3 if backward else 1) * math.prod(self.input_shape) * itemsize)
