"""Cross-view matching of detections, for any skeleton. Distances are in metres.

A frame's detections are `Rays` with the leading shape (N, V): the nth detection of each view. An
assignment is (P, V): for each person the index of their detection in each view, or -1.

Time is quadratic in the frame's detection count. All-pairs distances are matrix products, in tiles
that fit the CPU cache.
"""

from collections.abc import Iterator
from itertools import combinations_with_replacement, product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from pose_kernels.geometry.rays import Rays, get_min_shared_joints, is_locatable

_OUTLIER_DISTANCE = 0.3  # clamps each joint's distance to its ray
_POSE_GATE = 0.17  # the largest mean joint-to-ray distance between a pose and its detection
_PAIR_GATE = 0.24  # the largest mean ray-to-ray distance between two detections of one person
_MIN_DEPTH = 0.3
_PARALLEL_SINE = 0.15
_PAIRS_PER_DETECTION = 3
_TILE_ELEMENTS = 2**17  # rows × columns × joints
_STEP_GAIN = 1e9  # turns a margin's sign into a distance, since torch's masks are slow on a CPU


class Candidates(NamedTuple):
    """Two-view pose hypotheses, best first. They include duplicates and false positives."""

    poses: Tensor  # (H, J, 3)
    joint_mask: Tensor  # (H, J): the joints that both views observed


def select_rays(detections: Rays, assignment: Tensor) -> Rays:
    """Return each person's rays, with the leading shape (P, V)."""
    rays = detections.take(assignment, torch.arange(assignment.shape[1]))
    return rays._replace(confidence=rays.confidence * (assignment >= 0)[..., None])


def compute_joint_distances(poses: Tensor, rays: Rays) -> Tensor:
    """Return (..., V, J) joint-to-ray distances, infinite at depths up to `_MIN_DEPTH`."""
    depth = ((poses.unsqueeze(-3) - rays.origins) * rays.directions).sum(-1)
    return rays.compute_offsets(poses).norm(dim=-1).where(depth > _MIN_DEPTH, torch.inf)


def _compute_affinity(poses: Tensor, joint_mask: Tensor, detections: Rays) -> Tensor:
    """Return the (P, N, V) affinity of each pose to each detection, 0 beyond `_POSE_GATE`.

    It grows with a detection's total confidence, so that a fragment cannot displace a full one.
    The distances are those of `compute_joint_distances`. Their matrix form squares the coordinates,
    so the origin is first moved to the poses' median.
    """
    if not len(poses):
        return poses.new_zeros(0, *detections.confidence.shape[:2])
    rays = Rays(*(field.flatten(0, 1) for field in detections))
    origin = poses.flatten(0, 1).median(0).values
    start = ((rays.origins - origin) * rays.directions).sum(-1, keepdim=True) + _MIN_DEPTH
    joint_mask, poses = joint_mask.to(poses.dtype), poses - origin
    nearest = rays.compute_offsets(origin[None])
    # |x - nearest|² = [x, |x|², 1] · [-2 nearest, 1, |nearest|²]
    joints = functional.pad(_append_square(poses), (0, 1), value=1).transpose(0, 1)
    nearest = _append_square(nearest)
    nearest = torch.cat([-2 * nearest[..., :3], torch.ones_like(start), nearest[..., 3:]], -1)
    nearest, directions, start, confidence = (
        field.permute(1, 2, 0).contiguous()
        for field in (nearest, rays.directions, start, rays.confidence[..., None])
    )
    total = poses.new_empty(len(poses), len(rays.confidence))
    for rows, columns in product(*(_split_tiles(count, len(joints)) for count in total.shape)):
        depth = joints[:, rows, :3] @ directions[..., columns]
        squared = (joints[:, rows] @ nearest[..., columns]).addcmul_(depth, depth, value=-1)
        too_near = depth.sub_(start[..., columns]).mul_(-_STEP_GAIN)
        distance = squared.clamp_min_(too_near).clamp_(0, _OUTLIER_DISTANCE**2).sqrt_()
        distance.mul_(confidence[..., columns]).mul_(joint_mask.T[:, rows, None])
        total[rows, columns] = distance.sum(0)
    mean_distance = total.div_(joint_mask @ rays.confidence.T).nan_to_num_(_OUTLIER_DISTANCE)
    affinity = mean_distance.neg_().add_(_POSE_GATE).clamp_min_(0)
    return affinity.mul_(rays.confidence.sum(-1).sqrt()).unflatten(1, detections.origins.shape[:2])


def _append_square(vectors: Tensor) -> Tensor:
    return torch.cat([vectors, vectors.square().sum(-1, keepdim=True)], -1)


def triangulate_pair_candidates(detections: Rays) -> Candidates:
    """Triangulate the pairs of detections whose rays are within `_PAIR_GATE`.

    Only each detection's best `_PAIRS_PER_DETECTION` are kept: the pair count is quadratic, and
    nearly all of the other pairs are false positives.
    """
    min_joints = get_min_shared_joints(detections.confidence.shape[-1])
    slot, view = ((detections.confidence > 0).sum(-1) >= min_joints).nonzero().unbind(1)
    distances = _compute_ray_distances(detections.take(slot, view))
    pairs = ((view[:, None] < view) & (distances < _PAIR_GATE)).nonzero()
    pairs = pairs[distances[pairs.unbind(1)].argsort(stable=True)]
    by_detection, index = pairs.flatten().sort(stable=True)
    rank = torch.arange(len(index)) - torch.searchsorted(by_detection, by_detection)
    pairs = pairs[(index[rank < _PAIRS_PER_DETECTION] // 2).unique()]
    rays = detections.take(slot[pairs], view[pairs])
    return Candidates(rays.triangulate(iterations=2), (rays.confidence > 0).all(1))


def _compute_ray_distances(rays: Rays) -> Tensor:
    """Return the (D, D) mean distances of closest approach between the rays of D detections."""
    origins = rays.origins - rays.origins[:1]
    moments = torch.linalg.cross(origins, rays.directions)
    offsets = (origins * rays.directions).sum(-1, keepdim=True)
    directions, moments, offsets, weights = (
        field.transpose(0, 1).contiguous()
        for field in (rays.directions, moments, offsets, rays.confidence.sqrt())
    )
    joint_count, count = weights.shape
    total = weights.new_empty(count, count)
    for a, b in combinations_with_replacement(_split_tiles(count, joint_count), 2):
        # Each is (J, A, B), for the ray of the row's detection and that of the column's.
        cosine = directions[:, a] @ directions[:, b].mT
        sine_squared = (1 - cosine.square()).clamp_min_(1e-6)
        distance = directions[:, a] @ moments[:, b].mT
        distance.baddbmm_(moments[:, a], directions[:, b].mT).abs_().mul_(sine_squared.rsqrt())
        # The baseline's projection onto each ray.
        along_a = (directions[:, a] @ origins[b, 0].T).sub_(offsets[:, a])
        along_b = (origins[None, a, 0] @ directions[:, b].mT).sub_(offsets[:, b].mT)
        depth = along_a.addcmul(cosine, along_b).clamp_max_(along_b.addcmul_(cosine, along_a))
        too_near = depth.neg_().add_(sine_squared, alpha=_MIN_DEPTH)
        # Nearly parallel rays are exempt: their closest point is ill-conditioned.
        too_near.clamp_max_(sine_squared.sub_(_PARALLEL_SINE**2)).mul_(_STEP_GAIN)
        distance.clamp_min_(too_near).clamp_max_(2 * _OUTLIER_DISTANCE)
        tile = distance.mul_(weights[:, a, None]).mul_(weights[:, None, b]).sum(0)
        total[b, a], total[a, b] = tile.T, tile
    mask = weights.sign()
    mean_distance = total.div_(weights.T @ weights)
    return mean_distance.masked_fill_(mask.T @ mask < get_min_shared_joints(joint_count), torch.inf)


def _split_tiles(count: int, joint_count: int) -> Iterator[slice]:
    """Split `count` rows or columns so that a square tile has about `_TILE_ELEMENTS`."""
    size = int((_TILE_ELEMENTS / joint_count) ** 0.5) + 1
    return (slice(start, start + size) for start in range(0, count, size))


def match_detections(
    detections: Rays, candidates: Candidates | None = None, prior: Tensor | None = None
) -> Tensor:
    """Match greedily: the candidate with the highest total affinity takes its detections first.

    The loop uses NumPy: its arrays are tiny, and NumPy's calls cost a fifth of torch's.

    Args:
        detections: (N, V) rays.
        candidates: H hypotheses; by default `triangulate_pair_candidates(detections)`.
        prior: (H,) factors for the candidates' affinities.

    Returns:
        The (P, V) assignment.
    """
    poses, joint_mask = candidates or triangulate_pair_candidates(detections)
    affinity = _compute_affinity(poses, joint_mask, detections).numpy()
    if prior is not None:
        affinity *= prior.numpy()[:, None, None]
    observed = (detections.confidence > 0).numpy()
    return torch.from_numpy(_assign_greedily(affinity, observed))


def _assign_greedily(affinity: NDArray, observed: NDArray) -> NDArray:
    """Return the (P, V) assignment for (H, N, V) `affinity` and the (N, V, J) `observed` joints.

    Each candidate's best detection in each view is cached, and updated only when it is taken.
    """
    views = np.arange(affinity.shape[2])
    if not len(affinity):
        return np.empty((0, len(views)), np.int64)
    best_slots, best_affinity = affinity.argmax(1), affinity.max(1)
    is_free, is_pending = np.ones(affinity.shape[1:], bool), np.ones(len(affinity), bool)
    scores, assignment = best_affinity.sum(1), []
    while scores[best := scores.argmax()] > 0:
        slots = np.where(best_affinity[best] > 0, best_slots[best], -1)
        matched = slots[slots >= 0], views[slots >= 0]
        is_pending[best], scores[best] = False, 0
        if is_locatable(observed[matched]):
            assignment.append(slots)
            is_free[matched] = False
            rows, columns = ((best_slots == slots) & (best_affinity > 0)).nonzero()
            remaining = affinity[rows, :, columns] * is_free.T[columns]
            best_slots[rows, columns] = remaining.argmax(1)
            best_affinity[rows, columns] = remaining.max(1)
            rows = np.unique(rows)
            is_pending[rows] &= np.count_nonzero(best_affinity[rows], axis=1) >= 2
            scores[rows] = best_affinity[rows].sum(1) * is_pending[rows]
    return np.array(assignment, np.int64).reshape(-1, len(views))


def assign_detections(poses: Tensor, scores: Tensor, detections: Rays) -> tuple[Tensor, Tensor]:
    """Assign detections to given poses, by a linear assignment in each view.

    A pose whose detections cannot locate it is a false positive or a duplicate. The one with the
    lowest score is dropped, and the assignment is repeated.

    Args:
        poses: (H, J, 3).
        scores: (H,) factors for the poses' affinities.
        detections: (N, V) rays.

    Returns:
        The remaining (P, J, 3) poses and their (P, V) assignment.
    """
    affinity = _compute_affinity(poses, torch.ones_like(poses[..., 0]), detections)
    affinity *= scores[:, None, None]
    keep = torch.arange(len(poses))
    while True:
        assignment = torch.full((len(keep), affinity.shape[2]), -1)
        for view, view_affinity in enumerate(affinity[keep].permute(2, 0, 1).numpy()):
            people, slots = linear_sum_assignment(view_affinity, maximize=True)
            valid = view_affinity[people, slots] > 0
            assignment.numpy()[people[valid], view] = slots[valid]
        located = is_locatable(select_rays(detections, assignment).confidence)
        if located.all():
            return poses[keep], assignment
        keep = keep[keep != keep[scores[keep].masked_fill(located, torch.inf).argmin()]]
