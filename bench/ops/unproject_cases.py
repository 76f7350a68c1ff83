"""unproject's cases: sizes, inputs, baselines, and minimum FLOPs and memory traffic."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import interpolate

import pose_kernels as pk
from bench.ops import baselines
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
from bench.results import CACHED_TABLE


@dataclass(frozen=True)
class UnprojectCase(OpCase):
    """One frame's heatmaps, reduced into a grid for each person."""

    people: int
    views: int = 5
    joints: int = JOINT_COUNT
    heatmap: tuple[int, int] = (152, 200)
    shape: Shape = (64, 64, 64)
    reduce: str = "mean"
    maps_channels_last: bool = False
    channels_last: bool = False

    op = "unproject"
    # On noise, a position's gradient jumps wherever rounding moves a sample across a pixel.
    smooth_maps: ClassVar = False

    @property
    def formulations(self) -> Mapping[str, Callable[..., Function]]:  # type: ignore[override]
        table = {CACHED_TABLE: baselines.make_unproject_cached_table}
        return {
            "grid_sample": baselines.make_unproject_grid_sample,
            "cached grid": baselines.make_unproject_cached_grid,
            **(table if self.reduce == "mean" else {}),
        }

    @property
    def size(self) -> str:
        maps = "×".join(map(str, (self.views, self.joints, *self.heatmap)))
        sides = ["in"] * self.maps_channels_last + ["out"] * self.channels_last
        return join_labels(
            f"{maps} to {self.people}×{self._format_target()}",
            self.reduce != "mean" and self.reduce,
            bool(sides) and f"channels last {' and '.join(sides)}",
        )

    def _format_target(self) -> str:
        return format_shape(self.shape)

    def make_inputs(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        maps = torch.rand(self.views, self.joints, *self.heatmap, device=device)
        if self.smooth_maps:
            maps = interpolate(maps[..., ::8, ::8], self.heatmap, mode="bicubic")
        maps = maps[None].to(dtype)
        return [make_innermost(maps, 2) if self.maps_channels_last else maps]

    def _make_scene(self, device: torch.device) -> RigScene:
        return make_room_scene(self.views, self.people, self.shape, device)

    def _bind_geometry(self, layer: Function, scene: RigScene) -> Function:
        """Return `layer(maps, cameras, grid)` as a function of the differentiable inputs."""
        cameras, grid = scene.make_cameras(), scene.make_grid()
        return lambda maps: layer(maps, cameras, grid)

    def _get_options(self) -> dict[str, Any]:
        layout = torch.channels_last_3d if self.channels_last else torch.contiguous_format
        return {"reduce": self.reduce, "memory_format": layout}

    def make_kernel_function(self, device: torch.device) -> Function:
        layer = partial(pk.unproject, **self._get_options())
        return self._bind_geometry(layer, self._make_scene(device))

    def make_module(self, inputs: list[Tensor]) -> Function:
        layer = pk.nn.Unproject(**self._get_options())
        return self._bind_geometry(layer, self._make_scene(inputs[0].device))

    def make_baseline(self, name: str, device: torch.device, dtype: torch.dtype) -> Function:
        scene = self._make_scene(device).to_accumulator_dtype(dtype)
        return self.formulations[name](scene, self.heatmap, self.reduce)

    def count_work(self, itemsize: int, backward: bool) -> Work:
        samples = self.views * self.people * self.joints * math.prod(self.shape)
        outputs = samples if self.reduce == "none" else samples // self.views
        pixels = self.views * self.joints * math.prod(self.heatmap)
        # Sparse samples read few pixels, but the gradient of every pixel is written.
        elements = min(pixels, 4 * samples) + outputs + backward * (pixels + outputs)
        # Four multiply-adds for each bilinear sample; the projection is not counted.
        return Work((1 + backward) * 8 * samples, elements * itemsize)


class LearnedCamerasCase(UnprojectCase):
    """With gradients for K, R, t and the distortion as well."""

    formulations: ClassVar = {"projection": baselines.make_unproject_learned_cameras}
    smooth_maps: ClassVar = True

    @property
    def size(self) -> str:
        return f"{super().size}, learned cameras"

    def make_inputs(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        scene = self._make_scene(device).to_accumulator_dtype(dtype)
        return [*super().make_inputs(device, dtype), scene.K, scene.R, scene.t, scene.distortion]

    def _bind_geometry(self, layer: Function, scene: RigScene) -> Function:
        cameras, grid = scene.make_cameras(), scene.make_grid()
        return lambda maps, K, R, t, distortion: layer(
            maps, cameras.replace(K=K, R=R, t=t, distortion=distortion), grid
        )


class QueryPointsCase(UnprojectCase):
    """Differentiable points, scattered through each person's cube. `shape` gives their count."""

    formulations: ClassVar = {"projection": baselines.make_unproject_points}
    smooth_maps: ClassVar = True

    def _format_target(self) -> str:
        return f"{math.prod(self.shape)} points"

    def make_inputs(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        center = self._make_scene(device).to_accumulator_dtype(dtype).center
        offsets = 2 * torch.rand(self.people, math.prod(self.shape), 3, device=device) - 1
        return [*super().make_inputs(device, dtype), center[:, None] + offsets]

    def _bind_geometry(self, layer: Function, scene: RigScene) -> Function:
        cameras = scene.make_cameras()
        return lambda maps, points: layer(maps, cameras, points)
