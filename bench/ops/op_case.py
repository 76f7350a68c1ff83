"""What every op's benchmark case provides, and the scene that they share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from bench.ops.baselines import Function, RigScene, Shape

JOINT_COUNT = 17


def make_room_scene(views: int, people: int, voxels: int | Shape, device: torch.device) -> RigScene:
    """Return `views` cameras on a ring, aimed at `people` 2 m cubes on the floor at its center."""
    shape = (voxels, voxels, voxels) if isinstance(voxels, int) else voxels
    angle = torch.arange(views) * (2 * math.pi / views) + 0.3
    position = torch.stack([4.5 * angle.cos(), 4.5 * angle.sin(), 2.2 + 0.4 * (3 * angle).sin()], 1)
    forward = torch.nn.functional.normalize(torch.tensor([0, 0, 0.9]) - position, dim=1)
    right = torch.nn.functional.normalize(forward.cross(torch.tensor([[0, 0, 1.0]]), 1), dim=1)
    rotation = torch.stack([right, forward.cross(right, 1), forward], dim=1)
    intrinsics = torch.tensor([[850, 0, 515.5], [0, 850, 387.5], [0, 0, 1]])
    # A sunflower spiral spreads any number of people evenly.
    person = torch.arange(people)
    radius, phase = 0.45 * (person + 0.1).sqrt(), 2.4 * person
    center = torch.stack([radius * phase.cos(), radius * phase.sin(), torch.ones(people)], dim=1)
    return RigScene(
        K=intrinsics.repeat(views, 1, 1).to(device),
        R=rotation.to(device),
        t=-(rotation * position[:, None]).sum(-1).to(device),
        distortion=torch.tensor([-0.12, 0.05, 4e-4, -3e-4, 0.01]).repeat(views, 1).to(device),
        image_size=(1032, 776),
        center=center.to(device),
        spacing=2 / max(shape),
        shape=shape,
    )


def format_shape(shape: Shape) -> str:
    return f"{shape[0]}³" if len(set(shape)) == 1 else "×".join(map(str, shape))


def join_labels(*parts: str | bool) -> str:
    """Join the strings among `parts`, so that `condition and "label"` is an optional one."""
    return ", ".join(part for part in parts if isinstance(part, str))


def make_innermost(tensor: Tensor, dim: int) -> Tensor:
    """Return the same values, with stride 1 along `dim`."""
    return tensor.movedim(dim, -1).contiguous().movedim(-1, dim)


class Work(NamedTuple):
    """The minimum arithmetic, and the memory traffic if each byte is read or written once."""

    flops: int
    bytes: int


class OpCase(ABC):
    """One op at one size."""

    op: ClassVar[str]
    formulations: ClassVar[Mapping[str, Callable[..., Function]]]

    @property
    @abstractmethod
    def size(self) -> str:
        """The label of this size in reports."""

    @abstractmethod
    def make_inputs(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        """Return new random values for the differentiable inputs."""

    @abstractmethod
    def make_kernel_function(self, device: torch.device) -> Function:
        """Return the library's op, as a function of the differentiable inputs."""

    def make_module(self, inputs: list[Tensor]) -> Function:
        """Return the op's `pose_kernels.nn` module, with any parameters taken from `inputs`."""
        raise NotImplementedError

    @abstractmethod
    def make_baseline(self, name: str, device: torch.device, dtype: torch.dtype) -> Function:
        """Return the formulation `name`, as a function of the differentiable inputs."""

    @abstractmethod
    def count_work(self, itemsize: int, backward: bool) -> Work:
        """Return the minimum work of the forward pass, or of forward plus backward."""
