"""Single-frame estimation of 3D poses from keypoints."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.rays import Rays, is_locatable
from pose_kernels.geometry.skeleton import COCO17

from ..ctp import CTP, Heatmaps, PaperCTP, render_crops
from ..ctp.crops import WINDOW_SHAPE, compute_body_centers
from ..ctp.rooms import cover_with_rooms, estimate_in_rooms
from ..hourglass_gcn import HourglassGCN, RayGCN, RigLifter
from ..network import Network
from . import matching

MODELS: dict[str, tuple[type[Network], ...]] = {
    "ctp+gcn": (CTP, RayGCN),
    "ctp": (CTP,),
    "hourglass-gcn": (RayGCN,),
    "triangulate": (),
}

_MIN_SCORE = 0.15
_BASE_PRIOR = 0.5
_PEOPLE_PER_WINDOW = 8
_WINDOW_HALF_EXTENT = np.array([0.6, 0.6, 0.3])  # metres from its center where CTP is reliable
# More candidates are mostly false or repeated. A search around each would cost far more than
# matching, so such a frame is matched by its rays alone.
_MAX_SEARCHED_CANDIDATES = 256
_MAX_CROPS_PER_BATCH = 128  # windows × views, which bounds the memory of heatmaps and volumes
_NMS_RADIUS = 0.25  # metres within which two centers are one person
_DUPLICATE_DISTANCE = 0.18  # mean over joints, in metres; two people exceed it even in an embrace
_SUPPORT_DISTANCE = 0.1  # metres from its joint at which a ray contributes 1/e of its confidence


class People(NamedTuple):
    """The P people of one frame."""

    poses: Tensor  # (P, J, 3) in metres; without a network, NaN where the rays do not determine it
    confidence: Tensor  # (P, J): near 1 with two inlier views, at most 0.5 with one, 0 with none
    residual: Tensor  # (P, J): confidence-weighted mean ray distance in metres; NaN without rays
    views: Tensor  # (P, J): the number of cameras that observed the joint; with 0 it is inferred
    detections: Tensor  # (P, V): the person's index among each view's detections, or -1

    @classmethod
    def from_rays(cls, poses: Tensor, rays: Rays, detections: Tensor) -> Self:
        """Compute the per-joint statistics of (P, J, 3) `poses` from their (P, V, J) `rays`."""
        rays = rays.drop_unconfident()
        distance = matching.compute_joint_distances(poses, rays)  # infinite for a NaN joint
        support = rays.confidence * (-(distance / _SUPPORT_DISTANCE).square()).exp()
        weights = rays.confidence * distance.isfinite()
        residual = (weights * distance.nan_to_num(posinf=0)).sum(1) / weights.sum(1)
        confidence = support.topk(2, dim=1).values.mean(1)
        return cls(poses, confidence, residual, (rays.confidence > 0).sum(1), detections)

    def select(self, mask: NDArray) -> "People":
        return self if mask.all() else People(*(field[torch.from_numpy(mask)] for field in self))

    def find_unique(self) -> NDArray:
        """Return the (P,) mask of poses unlike all earlier ones: detectors repeat people."""
        poses, weights = self.poses.numpy(), self.confidence.numpy()[:, None] + 1e-3
        distance = (weights * np.linalg.norm(poses[:, None] - poses, axis=-1)).sum(-1)
        return ~np.tril(distance < _DUPLICATE_DISTANCE * weights.sum(-1), -1).any(1)


class PoseEstimator:
    """Estimates the poses in one frame.

    Each network runs on the device that it is on at construction, and the rest on the CPU.

    Args:
        cameras: one rig of two or more, in metres with z up. The computation is in float32, so
            the origin should be within a kilometre. `Pipeline` accepts any world.
        ctp: detects people, who then have priority in matching. Without it, detections are
            matched by their rays alone.
        gcn: estimates the joints. Without it they are CTP's, or else triangulated.
        trained_views: `RigMatch.views`, for an `HourglassGCN`.
    """

    def __init__(
        self,
        cameras: Cameras,
        ctp: CTP | None = None,
        gcn: RayGCN | HourglassGCN | None = None,
        trained_views: Sequence[int] | None = None,
    ) -> None:
        if cameras.K.dim() != 3 or cameras.num_views < 2:
            raise ValueError(f"cameras must be one rig of at least two views, got {cameras}")
        self.cameras, self.ctp = cameras.to("cpu", torch.float32), ctp
        self.gcn = RigLifter(gcn, cameras, trained_views) if isinstance(gcn, HourglassGCN) else gcn
        self._skeletons = [network.skeleton for network in (ctp, gcn) if network]
        self._ctp_cameras, self._gcn_device = self.cameras.to(_get_device(ctp)), _get_device(gcn)

    def __call__(self, keypoints: Tensor) -> People:
        """Estimate one frame.

        Args:
            keypoints: (V, N, J, 3) as x, y in pixels and confidence from 0 to 1, padded with
                zeros. The joints are those of the networks' skeleton.
        """
        views = self.cameras.num_views
        if keypoints.dim() != 4 or keypoints.shape[0] != views or keypoints.shape[3] != 3:
            raise ValueError(f"keypoints must be ({views}, N, J, 3), got {tuple(keypoints.shape)}")
        for skeleton in self._skeletons:
            if keypoints.shape[2] != len(skeleton):
                name = "COCO" if skeleton == COCO17 else skeleton.name
                expected = f"{name}'s {len(skeleton)} joints"
                raise ValueError(f"the networks require {expected}, got {keypoints.shape[2]}")
        with torch.inference_mode():
            people = self._estimate_people(keypoints)
        return People(*(field.clone() for field in people))  # inference tensors are immutable

    def _estimate_people(self, keypoints: Tensor) -> People:
        slots = (keypoints[..., 2] > 0).any(2).any(0).nonzero()[:, 0]
        keypoints = keypoints[:, slots].float()
        detections = Rays.from_keypoints(keypoints.transpose(0, 1), self.cameras)

        candidates = matching.triangulate_pair_candidates(detections)
        is_crowded = len(candidates.poses) > _MAX_SEARCHED_CANDIDATES
        poses = None
        if self.ctp is None or not len(candidates.poses) or (is_crowded and self.gcn):
            assignment = matching.match_detections(detections, candidates)
        elif isinstance(self.ctp, PaperCTP):
            poses, assignment = self._search_rooms(self.ctp, keypoints, detections, candidates)
        else:
            searched = candidates.poses
            if is_crowded and len(assignment := matching.match_detections(detections, candidates)):
                searched = matching.select_rays(detections, assignment).triangulate()
            positions = compute_body_centers(searched, self.ctp.skeleton)
            centers, scores = self._detect_people(self.ctp, keypoints, positions)
            if self.gcn is None:
                crops = self._render_crops(keypoints, centers)
                poses = torch.cat([self.ctp.find_joints(*batch).cpu() for batch in crops])
                poses, assignment = matching.assign_detections(poses, scores, detections)
            else:
                prior = _compute_candidate_prior(positions, centers, scores)
                assignment = matching.match_detections(detections, candidates, prior)
        rays = matching.select_rays(detections, assignment)
        indices = slots[assignment].where(assignment >= 0, -1)
        if self.gcn is not None:
            poses = self.gcn(rays.to(self._gcn_device)).cpu()
        people = People.from_rays(rays.triangulate() if poses is None else poses, rays, indices)
        keep = people.find_unique() & is_locatable(rays.drop_unconfident().confidence).numpy()
        if poses is None:
            # Only now: fragments of one person may share no joint that the rays determine.
            people = People.from_rays(rays.triangulate_observed(), rays, indices)
            keep &= people.poses.isfinite().flatten(1).any(1).numpy()
        return people.select(keep)

    def _search_rooms(
        self, ctp: PaperCTP, keypoints: Tensor, detections: Rays, candidates: matching.Candidates
    ) -> tuple[Tensor, Tensor]:
        """Return the paper's (P, J, 3) poses and their (P, V) assignment.

        Matching by rays only selects the rooms to search: the network finds the people in them.
        """
        matched = matching.select_rays(
            detections, matching.match_detections(detections, candidates)
        )
        positions = matched.triangulate().mean(1) if len(matched.origins) else torch.empty(0, 3)
        cameras = self._ctp_cameras
        keypoints, floors = keypoints[None].to(cameras.device), cover_with_rooms(ctp, positions)
        poses, scores = [candidates.poses[:0]], [positions.new_empty(0)]
        for floor in floors.to(cameras.device):
            room_poses, room_scores = estimate_in_rooms(ctp, keypoints, cameras, floor[None])
            is_person = room_scores > ctp.threshold
            poses.append(room_poses[is_person].cpu())
            scores.append(room_scores[is_person].cpu())
        sorted_scores, order = torch.cat(scores).sort(descending=True, stable=True)
        return matching.assign_detections(torch.cat(poses)[order], sorted_scores, detections)

    def _render_crops(
        self, keypoints: Tensor, centers: Tensor
    ) -> Iterator[tuple[Heatmaps, Tensor]]:
        """Yield batches of the (B, 3) `centers` on CTP's device, each after its heatmaps."""
        cameras, body_size = self._ctp_cameras, self.ctp.body_size if self.ctp else 1
        keypoints = keypoints[None].to(cameras.device)
        batch_size = max(1, _MAX_CROPS_PER_BATCH // cameras.num_views)
        for batch in centers.to(cameras.device).split(batch_size):
            yield render_crops(batch, keypoints, cameras, body_size), batch

    def _detect_people(self, ctp: CTP, keypoints: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return CTP's (P, 3) centers and (P,) scores, in descending order of score.

        The capture space is the cameras' whole overlap, however large. People can only be at the
        `points` where two views' rays intersect, so the windows cover only those.
        """
        windows = _compute_window_centers(points)
        peaks = [
            ctp.find_centres(maps, ctp.make_search_grid(batch, WINDOW_SHAPE), _PEOPLE_PER_WINDOW)
            for maps, batch in self._render_crops(keypoints, windows)
        ]
        centers, scores = (torch.cat(batches).cpu() for batches in zip(*peaks, strict=True))
        offset = (centers - windows[:, None])[..., :2].abs().amax(-1)
        valid = (offset < _WINDOW_HALF_EXTENT[0] + _NMS_RADIUS) & (scores > _MIN_SCORE)
        scores, order = scores[valid].sort(descending=True, stable=True)
        centers = centers[valid][order]
        keep = _suppress_non_maxima(centers.numpy())
        return centers[keep], scores[keep]


def _get_device(network: Network | None) -> torch.device:
    return torch.device("cpu") if network is None else next(network.parameters()).device


def _compute_candidate_prior(positions: Tensor, centers: Tensor, scores: Tensor) -> Tensor:
    """Weight `positions` by CTP's nearby scores. `_BASE_PRIOR` keeps people whom CTP missed."""
    proximity = (-0.5 * (torch.cdist(positions, centers) / _NMS_RADIUS).square()).exp()
    return _BASE_PRIOR + functional.pad(scores * proximity, (0, 1)).amax(1)


def _compute_window_centers(points: Tensor) -> Tensor:
    """Cover (N, 3) `points` greedily with few windows, so that neighbors share one."""
    remaining, centers = points.numpy(), []
    while len(remaining):
        distance = np.abs((remaining - remaining[0]) / _WINDOW_HALF_EXTENT).max(1)
        nearest = remaining[distance.argsort(kind="stable")]
        low, high = np.minimum.accumulate(nearest), np.maximum.accumulate(nearest)
        last = len(remaining) - 1 - (high - low > 2 * _WINDOW_HALF_EXTENT).any(1).sum()
        centers.append((low[last] + high[last]) / 2)
        remaining = nearest[last + 1 :]
    return torch.from_numpy(np.stack(centers))


def _suppress_non_maxima(points: NDArray) -> list[int]:
    """Return the indices of the `points` that are not within `_NMS_RADIUS` of an earlier result."""
    keep: list[int] = []
    remaining = np.ones(len(points), bool)
    while remaining.any():
        keep.append(int(remaining.argmax()))
        remaining &= np.linalg.norm(points - points[keep[-1]], axis=-1) > _NMS_RADIUS
    return keep
