"""render_heatmaps's cases: sizes, inputs, baselines, and minimum FLOPs and memory traffic."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

import pose_kernels as pk
from bench.ops import heatmap_baselines
from bench.ops.baselines import Function
from bench.ops.op_case import JOINT_COUNT, OpCase, Work, join_labels


@dataclass(frozen=True)
class RenderHeatmapsCase(OpCase):
    """People at random positions in each view."""

    frames: int
    heatmap: tuple[int, int]
    sigma: float
    views: int = 5
    people: int = 4
    joints: int = JOINT_COUNT
    joint_sigmas: bool = False  # sigma is a learned tensor, of about `sigma` for each joint

    op = "render_heatmaps"
    formulations: ClassVar = {
        "loop": heatmap_baselines.make_render_heatmaps_loop,
        "broadcast": heatmap_baselines.make_render_heatmaps_broadcast,
    }

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.frames, self.views, self.joints, *self.heatmap

    @property
    def size(self) -> str:
        return join_labels(
            "×".join(map(str, self.output_shape)),
            f"sigma {self.sigma}" + " per joint" * self.joint_sigmas,
            self.people != RenderHeatmapsCase.people and f"N = {self.people}",
        )

    def make_inputs(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        extent = torch.tensor([*self.heatmap[::-1], 1])
        inputs = [torch.rand(self.frames, self.views, self.people, self.joints, 3) * extent]
        if self.joint_sigmas:
            inputs.append(self.sigma * (0.75 + torch.rand(self.joints) / 2))
        return [x.to(device, dtype) for x in inputs]

    def make_kernel_function(self, device: torch.device) -> Function:
        return self._bind_sigma(lambda x, sigma: pk.render_heatmaps(x, self.heatmap, sigma))

    def make_module(self, inputs: list[Tensor]) -> Function:
        """The op has no module, so this is the function again."""
        return self.make_kernel_function(inputs[0].device)

    def make_baseline(self, name: str, device: torch.device, dtype: torch.dtype) -> Function:
        return self._bind_sigma(self.formulations[name](self.heatmap))

    def _bind_sigma(self, function: Function) -> Function:
        return function if self.joint_sigmas else lambda keypoints: function(keypoints, self.sigma)

    def count_work(self, itemsize: int, backward: bool) -> Work:
        # Backward reads the gradient only near the keypoints, which is not counted.
        return Work(0, math.prod(self.output_shape) * itemsize)
