"""Network cases that `make gpu-check` times: inference, and a training step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

import pose_kernels as pk
from bench.networks.plain_layers import PREMULTIPLIED
from bench.ops.op_case import JOINT_COUNT, make_room_scene
from pose_kernels.models import CTP, HourglassGCN
from pose_kernels.models.ctp import Heatmaps, PaperCTP, draw_heatmaps
from pose_kernels.models.data import PoseBank, sample_scenes
from pose_kernels.models.network import Network
from pose_kernels.models.training.paper_ctp import PAPER_CTP
from pose_kernels.models.training.paper_gcn import PAPER_GCN
from pose_kernels.models.training.recipe import Recipe

TINY_PAPER_CTP: dict[str, Any] = {
    "space_voxel": 0.25,
    "cube_voxels": 8,
    "front_width": 2,
    "centre_widths": (4, 4, 4),
    "pose_widths": (4, 4),
}
_EAGER_GRAPH_CONVS = ("einsum", "products", "gather", PREMULTIPLIED)


def _get_compiled_graph_conv(precision: str) -> str:
    """Compilation is slow, so only the formulation that was fastest on an H100 is compiled."""
    return "gather" if precision == "float32" else "einsum"


class NetworkCase(ABC):
    """One network at one size."""

    # pytest's -k selects by substring, so no name may contain another.
    op: ClassVar[str]
    # Provides a training step's optimizer. None means inference.
    recipe: ClassVar[Recipe | None] = None
    # Whether lower precision casts the weights once, instead of using autocast.
    casts_weights: ClassVar[bool] = False

    @property
    @abstractmethod
    def size(self) -> str:
        """The label of this size in reports."""

    @abstractmethod
    def build_network(self) -> Network:
        """Return an untrained network on the CPU."""

    @abstractmethod
    def make_inputs(self, device: torch.device, dtype: torch.dtype) -> tuple:
        """Return the arguments of `run_forward` that follow the network."""

    @staticmethod
    def run_forward(network: Any, *inputs: Any) -> Tensor:
        """Return the output, or for a training step the loss."""
        return network(*inputs)

    def list_formulations(self, precision: str, compiled: bool) -> tuple[str, ...]:
        """Return the names of the baselines. If there are none, that mode is not timed."""
        return ("grid_sample",)


@dataclass(frozen=True)
class GcnInference(NetworkCase):
    batch: int
    widths: tuple[int, ...] = (128, 256, 512)

    op = "hourglass_gcn"
    casts_weights = True

    @property
    def size(self) -> str:
        return f"batch {self.batch}, 4 views"

    def build_network(self) -> Network:
        return HourglassGCN(widths=self.widths)

    def make_inputs(self, device: torch.device, dtype: torch.dtype) -> tuple:
        return (torch.randn(self.batch, 4, JOINT_COUNT, 2).to(device, dtype),)

    def list_formulations(self, precision: str, compiled: bool) -> tuple[str, ...]:
        if compiled:
            return _get_compiled_graph_conv(precision), PREMULTIPLIED
        return _EAGER_GRAPH_CONVS


class GcnStep(GcnInference):
    op = "gcn_step"
    recipe = PAPER_GCN
    casts_weights = False

    def make_inputs(self, device: torch.device, dtype: torch.dtype) -> tuple:
        batch = PAPER_GCN.simulate_batch(
            PoseBank.make_walk_cycle(), np.random.default_rng(0), self.batch
        )
        return (type(batch)(*(tensor.to(device) for tensor in batch)),)

    @staticmethod
    def run_forward(network: Any, *inputs: Any) -> Tensor:
        return PAPER_GCN.compute_losses(network, *inputs)["loss"]

    def list_formulations(self, precision: str, compiled: bool) -> tuple[str, ...]:
        return (_get_compiled_graph_conv(precision),) if compiled else _EAGER_GRAPH_CONVS


@dataclass(frozen=True)
class CtpInference(NetworkCase):
    people: int
    heatmap: tuple[int, int] = (152, 200)
    columns: int = 80
    voxels: int = 32

    op = "ctp"

    @property
    def size(self) -> str:
        return f"5 views, {self.people} people in {self.voxels}³"

    def build_network(self) -> Network:
        return CTP(cube_voxels=self.voxels)

    def make_inputs(self, device: torch.device, dtype: torch.dtype) -> tuple:
        scene = make_room_scene(5, self.people, self.voxels, device)
        cameras = pk.Cameras(scene.K, scene.R, scene.t, scene.image_size)
        maps = torch.rand(1, 5, JOINT_COUNT, *self.heatmap).to(device, dtype)
        heatmaps = Heatmaps(maps, cameras, pk.stride_mapping(cameras.image_size, self.heatmap))
        return (
            heatmaps,
            CTP().make_search_grid(scene.center[:1], (self.columns, self.columns)),
            scene.center,
        )

    @staticmethod
    def run_forward(network: Any, *inputs: Any) -> Tensor:
        heatmaps, space, centers = inputs
        # The cubes are at given centers: rounding would move an untrained network's peaks.
        _, scores = network.find_centres(heatmaps, space, len(centers))
        return torch.cat([scores.flatten(), network.find_joints(heatmaps, centers).flatten()])


@dataclass(frozen=True)
class PaperCtpStep(NetworkCase):
    people: int
    config: Mapping[str, Any] = field(default_factory=dict)

    op = "voxel_step"
    recipe = PAPER_CTP

    @property
    def size(self) -> str:
        return f"1 frame, 5 views, {self.people} people in {self.config.get('cube_voxels', 64)}³"

    def build_network(self) -> Network:
        return PaperCTP(**self.config)

    def make_inputs(self, device: torch.device, dtype: torch.dtype) -> tuple:
        scenes = sample_scenes(
            PoseBank.make_walk_cycle(), np.random.default_rng(0), 1, 5, self.people
        )
        with pk.use_backend("reference"):
            heatmaps = draw_heatmaps(scenes.keypoints.to(device), scenes.cameras.to(device))
        return heatmaps, scenes.poses.to(device)

    @staticmethod
    def run_forward(network: Any, *inputs: Any) -> Tensor:
        heatmaps, poses = inputs
        return network(heatmaps, poses=poses)["loss"]

    def list_formulations(self, precision: str, compiled: bool) -> tuple[str, ...]:
        # The number of cubes depends on the data, so no CUDA graph can hold this step.
        return () if compiled else ("grid_sample",)


NETWORK_CASES: dict[str, tuple[NetworkCase, ...]] = {
    "cpu": (),  # bench.steps times them on the CPU
    "cuda": (GcnInference(256), GcnStep(256), CtpInference(8, voxels=64), PaperCtpStep(3)),
    "tiny": (
        GcnInference(2, (16, 16, 16)),
        GcnStep(8, (16, 16, 16)),
        CtpInference(1, (12, 16), columns=8, voxels=8),
        PaperCtpStep(2, TINY_PAPER_CTP),
    ),
}
