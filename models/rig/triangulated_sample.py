"""The poses in the sampled frames, by geometry alone, and each camera's errors on them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.rays import Rays
from pose_kernels.geometry.world import intersect_optical_axes, transform_cameras

from ..pipeline.matching import compute_joint_distances, match_detections, select_rays
from .sample import View

_MIN_RELATIVE_CONFIDENCE = 0.5  # of the median; weaker keypoints say little about a camera
_MIN_THREE_VIEW_RATIO = 0.25


class TriangulatedSample(NamedTuple):
    """P poses, in the calibration's axes and unit."""

    rows: NDArray  # (P,) each pose's frame index within the sample
    poses: NDArray  # (P, J, 3), NaN for a joint with fewer than two views
    joint_mask: NDArray  # (P, V, J): whether a camera observed the joint
    reprojection_error: NDArray  # (P, V, J) in pixels, or NaN
    ray_distance: NDArray  # (P, V, J) from the ray to the joint, or NaN

    @classmethod
    def from_views(cls, cameras: Cameras, views: Sequence[View], scale: float) -> Self:
        """Match and triangulate. `scale` must bring the bodies to about adult size in metres."""
        origin = scale * intersect_optical_axes(cameras)
        cameras = transform_cameras(cameras, scale, np.eye(3), origin).to(torch.float32)
        by_view = [torch.from_numpy(view.points).float().transpose(0, 1) for view in views]
        padded = torch.nn.utils.rnn.pad_sequence(by_view).permute(2, 0, 1, 3, 4)  # (F, N, V, J, 3)
        keypoints = padded.flatten(0, 1)
        detections = Rays.from_keypoints(keypoints, cameras)
        slots = torch.arange(len(keypoints)).view(padded.shape[:2])
        assignments = [match_detections(detections.take(frame_slots)) for frame_slots in slots]
        rows = torch.arange(len(slots)).repeat_interleave(torch.tensor([*map(len, assignments)]))
        assignment = torch.cat(assignments)
        assignment = slots[rows[:, None], assignment].where(assignment >= 0, -1)

        rays = select_rays(detections, assignment)
        poses, confidence = rays.triangulate(), rays.confidence
        mask = confidence > _MIN_RELATIVE_CONFIDENCE * confidence[confidence > 0].median()
        mask &= mask.sum(1, keepdim=True) >= 2
        projected, _ = cameras.project(poses)
        errors = (projected - keypoints[assignment, torch.arange(len(views)), :, :2]).norm(dim=-1)
        poses = poses.where(mask.any(1)[..., None], torch.nan)
        sample = cls(
            rows.numpy(),
            (poses.numpy() + origin) / scale,
            mask.numpy(),
            errors.where(mask, torch.nan).numpy(),
            compute_joint_distances(poses, rays).where(mask, torch.nan).numpy() / scale,
        )
        return sample._select_poses(sample.view_mask.any(1))

    @property
    def view_mask(self) -> NDArray:
        """(P, V): whether each camera observed the person."""
        return self.joint_mask.sum(-1) > 0

    def select_well_observed(self) -> Self:
        """Keep the poses with three views, unless rare: two give false positives and bad depth."""
        mask = self.view_mask.sum(1) >= 3
        return self._select_poses(mask) if mask.sum() > _MIN_THREE_VIEW_RATIO * len(mask) else self

    def _select_poses(self, mask: NDArray) -> Self:
        return type(self)(*(field[mask] for field in self))
