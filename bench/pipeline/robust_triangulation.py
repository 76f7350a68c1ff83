"""A tuned robust triangulation: the non-learned baseline for the ray network.

It uses the skeleton's bones and symmetry, and has five hyperparameters.
"""

from itertools import combinations
from typing import NamedTuple, Self

import torch
from torch import Tensor

from pose_kernels.geometry.rays import Rays
from pose_kernels.geometry.skeleton import COCO17
from pose_kernels.geometry.triangulation import intersect_rays

_ITERATION_COUNT = 6
_SEARCH_GRID: dict[str, tuple] = {
    "prior_weight": (1e-3, 3e-3, 1e-2, 3e-2),
    "exponent": (0.25, 0.5, 1.0, 2.0),
    "scale": (0.02, 0.03, 0.05, 0.08),
    "swap_odds": (0.0, 0.01, 0.1, 0.5),
    "consensus": (False, True),
}


class RobustTriangulation(NamedTuple):
    """Iteratively reweighted least squares on COCO's joints."""

    prior_weight: float = 3e-3  # of the adjacent joints, which locate a joint with one view
    exponent: float = 1.0  # applied to the confidence
    scale: float = 0.03  # in metres: a ray's weight is halved at this distance
    swap_odds: float = 0.01  # that a ray belongs to the mirror joint
    consensus: bool = True  # initialize each joint from its best view pair, not from all views

    @classmethod
    def tune_parameters(cls, rays: Rays, true_poses: Tensor) -> Self:
        """Minimize the mean joint error against `true_poses` by one pass of coordinate descent."""
        best = cls()
        for name, values in _SEARCH_GRID.items():
            candidates = [best._replace(**{name: value}) for value in values]
            best = min(candidates, key=lambda f: (f(rays) - true_poses).norm(dim=-1).mean().item())
        return best

    def __call__(self, rays: Rays) -> Tensor:
        confidence = rays.confidence**self.exponent
        poses = self._select_best_pair(rays, confidence) if self.consensus else rays.triangulate()
        swapped = rays.reorder_joints(COCO17.mirror_indices)
        merged = rays.concat_views(swapped)
        adjacency = torch.full((len(COCO17),) * 2, 1e-3)
        for inner, outer in COCO17.bones:
            adjacency[inner, outer] = adjacency[outer, inner] = 1
        for _ in range(_ITERATION_COUNT):
            score, swapped_score = self._score_rays(rays, poses), self._score_rays(swapped, poses)
            swap_likelihood = self.swap_odds * swapped_score[..., COCO17.mirror_indices] ** 3
            swap_probability = swap_likelihood / (swap_likelihood + score**3)
            swapped_weights = (confidence * swap_probability)[
                ..., COCO17.mirror_indices
            ] * swapped_score
            weights = torch.cat([confidence * (1 - swap_probability) * score, swapped_weights], 1)
            support = (weights.sum(1) - weights.amax(1)).clamp(1e-6, 0.1)[..., None]
            prior = adjacency @ (support * poses) / (adjacency @ support)
            prior_weights = torch.full_like(poses[..., 0], self.prior_weight)
            poses = intersect_rays(merged.origins, merged.directions, weights, prior, prior_weights)
        return poses

    def _score_rays(self, rays: Rays, poses: Tensor) -> Tensor:
        return 1 / (1 + rays.compute_offsets(poses).square().sum(-1) / self.scale**2)

    def _select_best_pair(self, rays: Rays, confidence: Tensor) -> Tensor:
        pairs = torch.tensor(list(combinations(range(confidence.shape[1]), 2)))
        candidates = Rays(*(field[:, pairs] for field in rays)).triangulate()
        candidates = torch.cat([rays.triangulate()[None], candidates.transpose(0, 1)])
        support = (confidence * self._score_rays(rays, candidates)).sum(-2)
        return candidates.take_along_dim(support.argmax(0)[None, ..., None], 0)[0]
