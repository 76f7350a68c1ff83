"""CTP as published."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pose_kernels.geometry import VoxelGrid
from pose_kernels.nn.convolutions import use_channels_last
from pose_kernels.ops import soft_argmax

from ..distributed import forbid_ddp_bypass
from ..network import Network, SkeletonSpec
from .backbones import CenterNet, FrontLayer, HRNet3d
from .shipped import (
    BETA,
    CTP,
    CUBE_SIZE,
    SPACE_VOXEL_SIZE,
    Heatmaps,
    collapse_vertical,
    compute_column_centers,
    compute_voxel_nll,
    resolve_subjects,
)
from .whole_images import HEATMAP_SIDE

# Lengths are in metres for an adult. `body_size` scales them.
_SPACE_SIZE = (8.0, 8.0, 2.0)
_COARSE_VOXEL_SIZE = 0.1
_CENTER_SIGMA = 0.2  # of the center target
_MATCH_DISTANCE = 0.3  # the maximum distance of a matching peak
_HEIGHT_SCALE = 0.25  # per unit of the height output
_MIN_ADULT_CUBE_SIZE = 1.0  # the paper's ablations use cubes from 1.2 m
PEAK_COUNT = 10


class PaperCTP(CTP, name="ctp-paper"):
    """The network of `CTP.preset("paper")`. The bottom face of the space is the floor.

    The lengths default to the paper's, times `body_size`.

    Args:
        joints: the number of heatmap channels; by default the joint count of `skeleton`.
        space_size: the length, width and height of the search space, in metres.
        space_voxel: its voxel size in metres.
        cube_size: the side of the cube around each person, in metres.
        cube_voxels: the voxel count along each side of that cube.
        coarse_voxel: the cube's voxel size early in training, in metres.
        threshold: the score above which a peak is a person.
        front_width: the channels of the 3D front layer.
        centre_widths: the channels of the 2D network at each scale.
        pose_widths: the channels of each branch of the 3D HRNet.
        skeleton: a `Skeleton` or a known one's name; by default COCO's, or unnamed `joints`.
        body_size: the subjects' size relative to an adult's; by default 1, or for a `cube_size`
            under 1 m the size that fills the cube.
        on_floor: whether the cubes stand on the floor, as published. Otherwise their height is
            regressed, as hands or birds need.
        heatmap_side: the `side` of `draw_heatmaps` in training and in `Pipeline`.
        likelihood_weight: adds the true voxel's negative log-likelihood to the pose loss. The
            paper has none, but short runs learn much faster with 0.1.
        identity_init: whether the 3D HRNet starts near the identity, which also helps short runs.
    """

    stored_dtype = torch.float32
    is_rig_specific = True

    def __init__(
        self,
        joints: int | None = None,
        space_size: Sequence[float] | None = None,
        space_voxel: float | None = None,
        cube_size: float | None = None,
        cube_voxels: int = 64,
        coarse_voxel: float | None = None,
        threshold: float = 0.3,
        front_width: int = 16,
        centre_widths: Sequence[int] = (64, 128, 256),
        pose_widths: Sequence[int] = (32, 64, 96, 128),
        skeleton: SkeletonSpec | None = None,
        body_size: float | None = None,
        on_floor: bool = True,
        heatmap_side: int = HEATMAP_SIDE,
        likelihood_weight: float = 0.0,
        identity_init: bool = False,
    ) -> None:
        is_small_cube = cube_size is not None and 0 < cube_size < _MIN_ADULT_CUBE_SIZE
        if body_size is None:
            body_size = cube_size / CUBE_SIZE if cube_size and is_small_cube else 1.0
        skeleton, extra_config = resolve_subjects(joints, skeleton, body_size)
        joints = len(skeleton)
        space_size = [body_size * x for x in _SPACE_SIZE] if space_size is None else space_size
        space_voxel = body_size * SPACE_VOXEL_SIZE if space_voxel is None else space_voxel
        cube_size = body_size * CUBE_SIZE if cube_size is None else cube_size
        coarse_voxel = body_size * _COARSE_VOXEL_SIZE if coarse_voxel is None else coarse_voxel
        if len(space_size) != 3 or not 0 < space_voxel <= min(space_size):
            raise ValueError(
                f"space_size must be three lengths of at least one space_voxel, which must be "
                f"positive, got {space_size} and {space_voxel}"
            )
        if cube_voxels < 1 or not 0 < coarse_voxel <= cube_size:
            raise ValueError(
                "cube_voxels must be positive, and coarse_voxel between 0 and cube_size, "
                f"got {cube_voxels}, {coarse_voxel} and {cube_size}"
            )
        if not 0 <= threshold < 1:
            raise ValueError(f"threshold must be in [0, 1), got {threshold}")
        if not isinstance(heatmap_side, int) or heatmap_side < 1:
            raise ValueError(f"heatmap_side must be a positive integer, got {heatmap_side}")
        if not likelihood_weight >= 0:
            raise ValueError(f"likelihood_weight must not be negative, got {likelihood_weight}")
        # Defaults are omitted, so that a subclass whose constructor lacks these still loads.
        extra_config |= {"body_size": float(body_size)} if is_small_cube else {}
        extra_config |= {} if on_floor else {"on_floor": False}
        extra_config |= {} if heatmap_side == HEATMAP_SIDE else {"heatmap_side": heatmap_side}
        extra_config |= {"likelihood_weight": likelihood_weight} if likelihood_weight else {}
        extra_config |= {"identity_init": True} if identity_init else {}
        # Skip CTP.__init__: this class inherits the shipped network's methods, not its layers.
        Network.__init__(
            self,
            joints=joints,
            space_size=list(space_size),
            space_voxel=space_voxel,
            cube_size=cube_size,
            cube_voxels=cube_voxels,
            coarse_voxel=coarse_voxel,
            threshold=threshold,
            front_width=front_width,
            centre_widths=list(centre_widths),
            pose_widths=list(pose_widths),
            **extra_config,
        )
        self.skeleton, self.body_size = skeleton, body_size
        self.on_floor, self.heatmap_side = on_floor, heatmap_side
        self.likelihood_weight = likelihood_weight
        # With voxels much finer than the target's sigma, noise would split its flat top.
        self.peak_radius = max(1, round(body_size * _CENTER_SIGMA / space_voxel / 2))
        self.cube_size, self.cube_voxels, self.threshold = cube_size, cube_voxels, threshold
        self.coarse_voxels = round(cube_size / coarse_voxel)
        self.space_voxel = space_voxel
        self.space_shape = tuple(round(length / space_voxel) for length in space_size)
        self.front = FrontLayer(joints, front_width)
        self.centre_net = CenterNet(
            front_width * self.space_shape[2], centre_widths, extra=int(not on_floor)
        )
        self.pose_net = HRNet3d(joints, pose_widths)
        if identity_init:
            self.pose_net.init_near_identity()
        use_channels_last(self)

    @classmethod
    def pretrained(cls) -> CTP:  # type: ignore[override]
        """Return the shipped `CTP`. No weights of this design are shipped."""
        return CTP.pretrained()

    def room(self, floors: Tensor) -> VoxelGrid:
        """Return the search grids whose bottom faces are centered on the (B, 3) `floors`."""
        centers = floors.clone()
        centers[:, 2] += self.space_shape[2] * self.space_voxel / 2
        return VoxelGrid(centers, self.space_voxel, self.space_shape)

    def forward(  # type: ignore[override]
        self,
        heatmaps: Heatmaps,
        space: VoxelGrid | None = None,
        people: int = PEAK_COUNT,
        *,
        poses: Tensor | None = None,
        coarse: bool = False,
        skip_empty: bool | None = None,
    ) -> Any:
        """Estimate poses, or compute the losses.

        Args:
            heatmaps: B frames.
            space: the grid to search in each frame; by default `room` at the origin.
            people: the number of slots per frame.
            poses, coarse: as in `losses`.
            skip_empty: omit slots with scores up to `threshold` from the second stage. Its batch
                size then depends on the data, which synchronizes a GPU. The default is true in
                training mode, where those slots would bias batch norm, and in CPU eager mode.

        Returns:
            Poses (B, people, J, 3) in metres, NaN in empty slots, and scores (B, people). With
            `poses`, the result of `losses` instead.
        """
        if space is None:
            space = self.room(heatmaps.cameras.t.new_zeros(heatmaps.maps.shape[0], 3))
        if poses is not None:
            return self._compute_losses(heatmaps, poses, space, coarse)
        if skip_empty is None:
            is_eager_cpu = heatmaps.maps.is_cpu and not torch.compiler.is_compiling()
            skip_empty = self.training or is_eager_cpu
        if not skip_empty:
            estimates, scores = super().forward(heatmaps, space, people)
            return estimates.where(scores[..., None, None] > self.threshold, torch.nan), scores
        centers, scores = self.find_centres(heatmaps, space, people)
        frames, slots = (scores > self.threshold).nonzero().unbind(1)
        estimates = self.find_joints(heatmaps, centers[frames, slots], frames)
        padded = estimates.new_full((*scores.shape, *estimates.shape[1:]), torch.nan)
        return padded.index_put((frames, slots), estimates), scores

    @forbid_ddp_bypass
    def compute_top_view(self, heatmaps: Heatmaps, space: VoxelGrid) -> tuple[Tensor, Tensor]:
        """Return each column's logit (B, X, Y), and the center (B, X, Y, 3) of its cube."""
        if space.shape[2] != self.space_shape[2]:
            raise ValueError(f"space must be {self.space_shape[2]} voxels high, got {space}")
        output = self.centre_net(collapse_vertical(self.front(heatmaps.unproject(space))))
        output, centers = output.to(space.dtype), compute_column_centers(space)
        if self.on_floor:
            centers[..., 2] += (self.cube_size - space.shape[2] * space.spacing[2]) / 2
        else:
            centers[..., 2] += self.body_size * _HEIGHT_SCALE * output[:, 1]
        return output[:, 0], centers

    @forbid_ddp_bypass
    def compute_joint_logits(
        self, heatmaps: Heatmaps, cubes: VoxelGrid, frame_index: Tensor | None = None
    ) -> Tensor:
        return self.pose_net(heatmaps.unproject(cubes, frame_index))

    @forbid_ddp_bypass
    def losses(
        self,
        heatmaps: Heatmaps,
        poses: Tensor,
        space: VoxelGrid | None = None,
        coarse: bool = False,
    ) -> dict[str, Tensor]:
        """Compute the paper's losses. Equivalent to `self(heatmaps, space, poses=poses)`.

        Args:
            heatmaps, space: as in `forward`.
            poses: (B, N, J, 3) in metres, NaN for an empty slot or an unlabeled joint.
            coarse: whether the cubes use `coarse_voxel`, as in the first epochs.

        Returns:
            The scalars "centre", "pose", their sum "loss", and the mean joint error "error_mm".
            The losses measure lengths at adult scale.
        """
        return self(heatmaps, space, poses=poses, coarse=coarse)

    def _compute_losses(
        self, heatmaps: Heatmaps, poses: Tensor, space: VoxelGrid, coarse: bool
    ) -> dict[str, Tensor]:
        if poses.dim() != 4 or poses.shape[2:] != (len(self.skeleton), 3):
            raise ValueError(
                f"poses must be (B, N, {len(self.skeleton)}, 3), got {tuple(poses.shape)}"
            )
        logits, columns = self.compute_top_view(heatmaps, space)
        size = self.body_size
        sigma, max_distance = size * _CENTER_SIGMA, size * _MATCH_DISTANCE
        # Append an empty slot, so that the reductions over people are defined for N = 0.
        truth = torch.cat([poses.nanmean(2), poses.new_full((len(poses), 1, 3), torch.nan)], 1)
        offsets = columns.detach()[..., None, :2] - truth[:, None, None, :, :2]
        sq_distances = offsets.square().sum(-1)
        gaussians = (-sq_distances / (2 * sigma**2)).exp().nan_to_num()
        # Integrate over the floor area, so that the loss does not depend on the voxel size.
        column_area = (space.spacing[:2] / size).prod()
        center = (logits.sigmoid() - gaussians.amax(-1)).square().sum() * column_area / len(poses)
        if not self.on_floor:
            errors = (columns[..., 2:] - truth[:, None, None, :, 2].nan_to_num()).abs() / size
            weights = gaussians.square()
            center = center + (errors * weights).sum() / weights.sum().clamp_min(1)

        # Center each person's cube on the matching peak, or else on the nearest column.
        columns = columns.detach()
        distances, nearest = sq_distances.nan_to_num(torch.inf).flatten(1, 2).min(1)
        frames, slots = (distances < max_distance**2).nonzero().unbind(1)
        fallback = columns.flatten(1, 2)[frames, nearest[frames, slots]]
        if not self.on_floor:
            fallback[:, 2] = truth[frames, slots, 2]
        peak_count = min(PEAK_COUNT, space.shape[0] * space.shape[1])
        peaks, scores = (x[frames] for x in self.find_peaks(logits, columns, peak_count))
        offsets = (peaks - fallback[:, None]).norm(dim=-1).where(scores > self.threshold, torch.inf)
        min_offset, best = offsets.min(1, keepdim=True)
        best_peak = peaks.take_along_dim(best[..., None], 1)[:, 0]
        centers = best_peak.where(min_offset < max_distance, fallback)

        cubes = self.make_cube_grids(centers, self.coarse_voxels if coarse else None)
        volumes = self.compute_joint_logits(heatmaps, cubes, frames)
        if self.likelihood_weight:
            joints, stats = soft_argmax(volumes, cubes, beta=BETA, return_stats=True)
        else:
            joints = soft_argmax(volumes, cubes, beta=BETA)
        labels = poses[frames, slots]
        is_labeled = labels.isfinite().all(-1, keepdim=True)
        residuals, count = (joints - labels).where(is_labeled, 0), is_labeled.sum().clamp_min(1)
        pose = residuals.abs().sum() / count / size
        if self.likelihood_weight:
            nll = compute_voxel_nll(volumes, stats.logsumexp, cubes, labels.nan_to_num())
            pose = pose + self.likelihood_weight * (nll * is_labeled[..., 0]).sum() / count
        error = 1000 * residuals.detach().norm(dim=-1).sum() / is_labeled.sum()
        return {"loss": center + pose, "centre": center, "pose": pose, "error_mm": error}
