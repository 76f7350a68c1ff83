"""The recipe of the paper's CTP."""

from functools import partial
from typing import NamedTuple

import torch
from numpy.random import Generator
from torch import Tensor

from pose_kernels.geometry import Cameras

from ..ctp import PaperCTP, draw_heatmaps
from ..data import CaptureArea, PoseSource, sample_scenes
from ..data.scenes import PERSON_COUNTS, VIEW_COUNTS
from .recipe import Recipe, make_adam


class FrameBatch(NamedTuple):
    cameras: Cameras
    keypoints: Tensor  # (B, V, N, J, 3)
    poses: Tensor  # (B, N, J, 3), NaN for a person who is reported in too few views
    floors: Tensor | None = None  # (B, 3) points on which the rooms stand; by default the origin


def simulate_batch(
    bank: PoseSource, rng: Generator, size: int, area: CaptureArea | None = None
) -> FrameBatch:
    views, people = rng.choice(VIEW_COUNTS), rng.choice(PERSON_COUNTS)
    scenes = sample_scenes(bank, rng, size, views, people, area)
    poses = scenes.poses.where(scenes.locatable[..., None, None], torch.nan)
    return FrameBatch(scenes.cameras, scenes.keypoints, poses)


def compute_losses(network: PaperCTP, batch: FrameBatch, coarse: bool = False) -> dict[str, Tensor]:
    heatmaps = draw_heatmaps(batch.keypoints, batch.cameras, network.heatmap_side)
    space = None if batch.floors is None else network.room(batch.floors)
    return network(heatmaps, space, poses=batch.poses, coarse=coarse)


def _compute_lr_factor(recipe: Recipe, step: int) -> float:
    """Multiply by 0.1 after 40% and after 80% of the epochs: the paper's 20 and 40 of 50."""
    epoch = step // recipe.steps_per_epoch
    return 0.1 ** sum(epoch >= fraction * recipe.epochs for fraction in (0.4, 0.8))


PAPER_CTP = Recipe(
    PaperCTP,
    simulate_batch,
    compute_losses,
    batch_size=2,
    epochs=50,
    steps_per_epoch=1500,
    learning_rate=1e-3,
    make_optimizer=make_adam,
    compute_lr_factor=_compute_lr_factor,
    compute_early_losses=partial(compute_losses, coarse=True),
    early_fraction=0.4,
)
