"""The recipe of the shipped `RayGCN`."""

from functools import partial
from typing import NamedTuple

from numpy.random import Generator
from torch import Tensor

from pose_kernels.geometry.rays import Rays

from ..data import CaptureArea, PoseSource, Scenes, sample_scenes
from ..data.scenes import PERSON_COUNTS, VIEW_COUNTS
from ..hourglass_gcn import RayGCN
from .muon import Muon
from .recipe import Recipe, compute_trapezoid_factor


class RayBatch(NamedTuple):
    rays: Rays
    poses: Tensor  # (B, J, 3) in metres, NaN where there is no label

    @classmethod
    def from_scenes(cls, scenes: Scenes) -> "RayBatch":
        """Collect the locatable people, with the true association of their detections."""
        rays = Rays.from_keypoints(scenes.keypoints.flatten(2, 3), scenes.cameras)
        (scene, person), shape = scenes.locatable.nonzero().unbind(1), scenes.poses.shape[1:3]
        directions = rays.directions.unflatten(2, shape)[scene, :, person]
        confidence = rays.confidence.unflatten(2, shape)[scene, :, person]
        return cls(Rays(rays.origins[scene], directions, confidence), scenes.poses[scene, person])


def simulate_batch(
    bank: PoseSource, rng: Generator, size: int, area: CaptureArea | None = None
) -> RayBatch:
    """Simulate about `size` people."""
    people = rng.choice(PERSON_COUNTS)
    scenes = sample_scenes(bank, rng, -(-size // people), rng.choice(VIEW_COUNTS), people, area)
    return RayBatch.from_scenes(scenes)


def compute_losses(network: RayGCN, batch: RayBatch) -> dict[str, Tensor]:
    return network.losses(network(batch.rays, all_stages=True), batch.poses)


SHIPPED_GCN = Recipe(
    RayGCN,
    simulate_batch,
    compute_losses,
    batch_size=128,
    epochs=20,
    steps_per_epoch=400,
    learning_rate=6e-3,
    make_optimizer=partial(Muon, weight_decay=0.03),
    compute_lr_factor=partial(compute_trapezoid_factor, decay_fraction=0.7),
    max_gradient_norm=1.0,
)
