"""The recipe of the shipped `CTP`."""

from functools import partial
from typing import NamedTuple

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from pose_kernels.geometry import Skeleton
from pose_kernels.ops import soft_argmax

from ..ctp import CTP, Heatmaps, render_crops
from ..ctp.crops import WINDOW_SHAPE, compute_body_centers
from ..ctp.shipped import BETA, compute_column_centers, compute_voxel_nll
from ..data import CaptureArea, PoseSource, Scenes, sample_scenes
from ..data.scenes import PERSON_COUNTS, VIEW_COUNTS
from .muon import Muon
from .recipe import Recipe, compute_trapezoid_factor

_CENTER_SIGMA = 0.13  # of the center target, in metres at adult scale


class VoxelBatch(NamedTuple):
    """Per scene, a search window, and a cube around the first person."""

    window_centers: Tensor  # (B, 3)
    window_heatmaps: Heatmaps
    cube_centers: Tensor  # (B, 3)
    cube_heatmaps: Heatmaps
    poses: Tensor  # (B, N, J, 3), NaN for an empty slot or an unlabeled joint
    locatable: Tensor  # (B, N)


def simulate_batch(
    bank: PoseSource, rng: Generator, size: int, area: CaptureArea | None = None
) -> VoxelBatch:
    views, people = rng.choice(VIEW_COUNTS), rng.choice(PERSON_COUNTS)
    scenes = sample_scenes(bank, rng, size, views, people, area)
    return make_voxel_batch(scenes, rng, bank.skeleton, bank.body_size)


def make_voxel_batch(
    scenes: Scenes, rng: Generator, skeleton: Skeleton, body_size: float
) -> VoxelBatch:
    """Render the crops of `scenes`, for a network with this `skeleton` and `body_size`."""
    size = len(scenes.poses)
    is_labeled = compute_body_centers(scenes.poses, skeleton).isfinite().all(-1)
    # Sort locatable people first, since the cube is around person 0.
    locatable, order = (
        (scenes.locatable & is_labeled).int().sort(dim=1, descending=True, stable=True)
    )
    poses = scenes.poses.take_along_dim(order[..., None, None], 1)
    centers = compute_body_centers(poses[:, 0], skeleton).nan_to_num()

    def draw_noise(*stds: float) -> Tensor:
        return body_size * torch.from_numpy(rng.normal(0, stds, (size, 3))).float()

    # False positives arise along the rays through a person, so shift some windows along one.
    ray = functional.normalize(centers - scenes.cameras.centers[..., 0, :], dim=-1)
    shift = torch.from_numpy(rng.normal(0, 1.5, size) * (rng.random(size) < 0.35)).float()
    windows = centers + body_size * shift[:, None] * ray + draw_noise(0.3, 0.3, 0.2)
    cubes = centers + draw_noise(0.04, 0.04, 0.05)
    render = partial(
        render_crops, keypoints=scenes.keypoints, cameras=scenes.cameras, body_size=body_size
    )
    return VoxelBatch(windows, render(windows), cubes, render(cubes), poses, locatable.bool())


def compute_losses(network: CTP, batch: VoxelBatch) -> dict[str, Tensor]:
    space = network.make_search_grid(batch.window_centers, WINDOW_SHAPE)
    cubes = network.make_cube_grids(batch.cube_centers)
    logits, centers, volumes = network(
        batch.window_heatmaps, space, cubes=cubes, cube_heatmaps=batch.cube_heatmaps
    )
    size = network.body_size
    truth = compute_body_centers(batch.poses, network.skeleton).nan_to_num()[:, None, None]
    sq_distances = (compute_column_centers(space)[..., None, :2] - truth[..., :2]).square().sum(-1)
    gaussians = (-sq_distances / (2 * (size * _CENTER_SIGMA) ** 2)).exp() * batch.locatable[
        :, None, None
    ]
    presence = functional.binary_cross_entropy_with_logits(logits, gaussians.amax(-1))
    distances, weights = (centers[..., None, :] - truth).norm(dim=-1), gaussians.square()
    center_error = (distances * weights).sum() / weights.sum().clamp_min(1)

    joints, stats = soft_argmax(volumes, cubes, beta=BETA, return_stats=True)
    mask = batch.locatable[:, :1] & batch.poses[:, 0].isfinite().all(-1)
    pose = batch.poses[:, 0].where(mask[..., None], cubes.center[:, None])
    nll = compute_voxel_nll(volumes, stats.logsumexp, cubes, pose)
    error, nll = (
        (per_joint * mask).sum() / mask.sum().clamp_min(1)
        for per_joint in ((joints - pose).norm(dim=-1), nll)
    )
    return {
        "loss": (error + 0.3 * center_error) / size + 0.02 * nll + 2 * presence,
        "error_mm": 1000 * error,
        "centre_error_mm": 1000 * center_error,
        "presence": presence,
    }


SHIPPED_CTP = Recipe(
    CTP,
    simulate_batch,
    compute_losses,
    batch_size=8,
    epochs=30,
    steps_per_epoch=250,
    learning_rate=3e-3,
    make_optimizer=partial(Muon, weight_decay=0.03),
    compute_lr_factor=partial(compute_trapezoid_factor, decay_fraction=0.5),
    max_gradient_norm=1.0,
)
