"""The shipped CTP: person centers from a top view, then joints from a cube around each."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pose_kernels.geometry import Cameras, VoxelGrid
from pose_kernels.geometry.skeleton import COCO17, Skeleton
from pose_kernels.nn.convolutions import Conv2d, Conv3d, use_channels_last
from pose_kernels.ops import soft_argmax, unproject

from ..distributed import forbid_ddp_bypass
from ..network import Network, SkeletonSpec, check_body_size, encode_skeleton, resolve_skeleton
from .unet import UNet

# Lengths are in metres for an adult. `body_size` scales them.
SPACE_VOXEL_SIZE = 0.1
CUBE_SIZE = 2.0
_OFFSET_SCALE = 0.25  # per unit of the center head's output
_SPACE_HEIGHT_VOXELS = 20
# Heatmaps are in [0, 1], so a peak dominates a cube's softmax only at this inverse temperature.
BETA = 20.0


class Heatmaps(NamedTuple):
    """(B, V, J, H, W) heatmaps with their geometry. The fields are arguments of `unproject`."""

    maps: Tensor
    cameras: Cameras
    image_to_heatmap: Tensor | None = None
    view_weights: Tensor | None = None

    def unproject(self, grid: VoxelGrid, frame_index: Tensor | None = None) -> Tensor:
        """Return the (P, J, X, Y, Z) volumes of P grids, channels-last."""
        return unproject(
            self.maps,
            self.cameras,
            grid,
            frame_index=frame_index,
            image_to_heatmap=self.image_to_heatmap,
            view_weights=self.view_weights,
            memory_format=torch.channels_last_3d,
        )


class CTP(Network, name="ctp"):
    """Estimates joints, in metres with z up, from the heatmaps of any cameras.

    This is the shipped design. `CTP.preset("paper")` builds the published one.

    Args:
        joints: the number of heatmap channels; by default the joint count of `skeleton`.
        cube_voxels: the voxel count along each side of a person's cube.
        centre_widths: the channels of the center network at each scale.
        pose_widths: the channels of the joint network at each scale.
        skeleton: a `Skeleton` or a known one's name; by default COCO's, or unnamed `joints`.
        body_size: the subjects' size relative to an adult's, which scales every length.
    """

    front: nn.Module
    centre_net: nn.Module
    pose_net: nn.Module
    peak_radius = 1  # a peak is the maximum within this many columns

    def __init__(
        self,
        joints: int | None = None,
        cube_voxels: int = 32,
        centre_widths: Sequence[int] = (32, 48, 64),
        pose_widths: Sequence[int] = (48, 64, 96),
        skeleton: SkeletonSpec | None = None,
        body_size: float = 1.0,
    ) -> None:
        skeleton, subject_config = resolve_subjects(joints, skeleton, body_size)
        joints = len(skeleton)
        super().__init__(
            joints=joints,
            cube_voxels=cube_voxels,
            centre_widths=list(centre_widths),
            pose_widths=list(pose_widths),
            **subject_config,
        )
        self.skeleton, self.body_size, self.cube_voxels = skeleton, body_size, cube_voxels
        self.cube_size, self.space_voxel = body_size * CUBE_SIZE, body_size * SPACE_VOXEL_SIZE
        fine, *coarse = centre_widths
        self.front = nn.Sequential(
            Conv3d(joints, fine, 2, stride=2, bias=False), UNet(3, [fine]), nn.ReLU()
        )
        center_head = Conv2d(fine, 4, 1)
        self.centre_net = nn.Sequential(
            Conv2d(fine * _SPACE_HEIGHT_VOXELS // 2, coarse[0], 1),
            UNet(2, coarse),
            nn.ConvTranspose2d(coarse[0], fine, 2, stride=2),
            UNet(2, [fine]),
            center_head,
        )
        pose_head = nn.ConvTranspose3d(pose_widths[0], joints, 2, stride=2, bias=False)
        self.pose_net = nn.Sequential(
            Conv3d(joints, pose_widths[0], 2, stride=2, bias=False),
            UNet(3, pose_widths),
            pose_head,
        )
        use_channels_last(self)
        # Volumes are mostly empty, so the input layers get a larger initial std than the default.
        for network in (self.front, self.pose_net):
            nn.init.normal_(network.get_parameter("0.weight"), std=0.25)
        # Initially all scores are near 0, and each joint is at the intersection of its rays.
        nn.init.zeros_(center_head.weight)
        nn.init.zeros_(pose_head.weight)
        center_head.bias = nn.Parameter(torch.tensor([-4.0, 0.0, 0.0, 0.0]))

    def forward(
        self,
        heatmaps: Heatmaps,
        space: VoxelGrid,
        people: int = 10,
        *,
        cubes: VoxelGrid | None = None,
        cube_heatmaps: Heatmaps | None = None,
    ) -> tuple[Tensor, ...]:
        """Estimate the poses of the highest-scoring people in each frame.

        Args:
            heatmaps: B frames.
            space: the grid to search in each frame.
            people: the number of slots per frame. Shapes are fixed: empty slots score near 0.
            cubes: one grid per frame, for training.
            cube_heatmaps: the heatmaps for `cubes`; by default `heatmaps`.

        Returns:
            Poses (B, people, J, 3) in metres and scores (B, people). With `cubes`, the inputs of a
            loss instead: the two results of `compute_top_view`, then `compute_joint_logits`.
        """
        if cubes is not None:
            logits, centers = self.compute_top_view(heatmaps, space)
            return logits, centers, self.compute_joint_logits(cube_heatmaps or heatmaps, cubes)
        centers, scores = self.find_centres(heatmaps, space, people)
        frame_index = torch.arange(scores.numel(), device=scores.device) // people
        poses = self.find_joints(heatmaps, centers.detach().flatten(0, 1), frame_index)
        return poses.unflatten(0, scores.shape), scores

    def scale_lengths(self, factor: float) -> None:
        super().scale_lengths(factor)
        self.cube_size, self.space_voxel = factor * self.cube_size, factor * self.space_voxel

    def make_search_grid(self, centers: Tensor, columns: tuple[int, int] = (80, 80)) -> VoxelGrid:
        """Return cube-high grids around (B, 3) `centers`. `columns` must be multiples of 4."""
        return VoxelGrid(centers, self.space_voxel, (*columns, _SPACE_HEIGHT_VOXELS))

    def make_cube_grids(self, centers: Tensor, voxels: int | None = None) -> VoxelGrid:
        """Return cubes around (P, 3) `centers`, with `voxels` or `cube_voxels` per side."""
        voxels = voxels or self.cube_voxels
        return VoxelGrid(centers, self.cube_size / voxels, (voxels,) * 3)

    @forbid_ddp_bypass
    def compute_top_view(self, heatmaps: Heatmaps, space: VoxelGrid) -> tuple[Tensor, Tensor]:
        """Return each voxel column's person logit (B, X, Y) and center (B, X, Y, 3)."""
        features = self.front(heatmaps.unproject(space))
        output = self.centre_net(collapse_vertical(features)).to(space.dtype)
        offsets = self.body_size * _OFFSET_SCALE * output[:, 1:].permute(0, 2, 3, 1)
        return output[:, 0], compute_column_centers(space) + offsets

    def find_centres(
        self, heatmaps: Heatmaps, space: VoxelGrid, people: int
    ) -> tuple[Tensor, Tensor]:
        """Return the top view's highest peaks: centers (B, people, 3) and scores (B, people)."""
        column_count = space.shape[0] * space.shape[1]
        if not isinstance(people, Integral) or not 1 <= people <= column_count:
            raise ValueError(
                f"people must be an integer from 1 to the {column_count} columns of space, "
                f"got {people!r}"
            )
        return self.find_peaks(*self.compute_top_view(heatmaps, space), people)

    def find_peaks(self, logits: Tensor, centers: Tensor, people: int) -> tuple[Tensor, Tensor]:
        radius = self.peak_radius
        is_peak = logits == functional.max_pool2d(logits[:, None], 2 * radius + 1, 1, radius)[:, 0]
        scores, columns = (logits.sigmoid() * is_peak).flatten(1).topk(people)
        # Not take_along_dim, which makes a dynamic batch constant under torch.export.
        return centers.flatten(1, 2).gather(1, columns[..., None].expand(-1, -1, 3)), scores

    @forbid_ddp_bypass
    def compute_joint_logits(
        self, heatmaps: Heatmaps, cubes: VoxelGrid, frame_index: Tensor | None = None
    ) -> Tensor:
        """Return (P, J, X, Y, Z) logits, to be scaled by `BETA`."""
        volumes = heatmaps.unproject(cubes, frame_index)
        return self.pose_net(volumes) + volumes

    def find_joints(
        self, heatmaps: Heatmaps, centres: Tensor, frame_index: Tensor | None = None
    ) -> Tensor:
        """Return (P, J, 3) poses in metres, one for each of the (P, 3) `centres`."""
        cubes = self.make_cube_grids(centres)
        logits = self.compute_joint_logits(heatmaps, cubes, frame_index)
        return soft_argmax(logits, cubes, beta=BETA)


def resolve_subjects(
    joints: int | None, spec: SkeletonSpec | None, body_size: float
) -> tuple[Skeleton, dict[str, Any]]:
    """Check a constructor's arguments. Return the skeleton, and their non-default config items."""
    check_body_size(body_size)
    config: dict[str, Any] = {} if body_size == 1 else {"body_size": float(body_size)}
    if spec is None:
        if joints is None or joints == len(COCO17):
            return COCO17, config
        names = tuple(f"joint_{joint}" for joint in range(joints))
        return Skeleton(f"{joints} unnamed joints", names), config
    skeleton = resolve_skeleton(spec)
    if joints not in (None, len(skeleton)):
        raise ValueError(f"joints is {joints}, but skeleton {skeleton.name} has {len(skeleton)}")
    return skeleton, config | {"skeleton": encode_skeleton(skeleton)}


def compute_voxel_nll(logits: Tensor, logsumexp: Tensor, cubes: VoxelGrid, poses: Tensor) -> Tensor:
    """Return the (P, J) negative log-likelihood of the voxel nearest to each joint of `poses`.

    A distance has a weak gradient until the softmax is concentrated near the joint. This loss
    concentrates it. `logsumexp` is from `soft_argmax`, and `poses` must be finite.
    """
    max_index = cubes.shape[0] - 1
    coordinates = (poses - cubes.center[:, None]) / cubes.spacing + max_index / 2
    voxel = coordinates.round().clamp(0, max_index).long()
    rows, channels = (torch.arange(count, device=voxel.device) for count in voxel.shape[:2])
    return logsumexp - BETA * logits[rows[:, None], channels, *voxel.unbind(-1)]


def collapse_vertical(features: Tensor) -> Tensor:
    """Reshape (B, C, X, Y, Z) to (B, Z·C, X, Y). For channels-last `features` it is a view."""
    return features.permute(0, 2, 3, 4, 1).flatten(3).permute(0, 3, 1, 2)


def compute_column_centers(space: VoxelGrid) -> Tensor:
    """Return the (B, X, Y, 3) centers of the vertical voxel columns of `space`."""
    columns = VoxelGrid(space.center, space.spacing, (*space.shape[:2], 1), space.rotation)
    return columns.points()[:, :, :, 0]
