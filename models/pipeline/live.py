"""The online pipeline: keypoints to tracked poses, one frame at a time."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.confidence import ConfidenceHistogram
from pose_kernels.geometry.rays import MIN_CONFIDENCE, Rays
from pose_kernels.geometry.skeleton import COCO17, Skeleton, convert_keypoints, skeleton_of
from pose_kernels.geometry.world import World, intersect_optical_axes, transform_cameras
from pose_kernels.io import InputError
from pose_kernels.io.keypoints.joints import rename_joints

from ..ctp import CTP
from ..devices import resolve_device
from ..hourglass_gcn import RayGCN
from ..network import Network
from .estimator import People, PoseEstimator
from .networks import NetworkSet
from .tracking import Tracker

_MAX_EXTRA_JOINT_DISTANCE = 0.4  # metres from a foot or head top to the nearest estimated joint
_MAX_FLOAT32_DISTANCE = 1000  # metres from the origin at adult scale, where it resolves 0.06 mm
_MIN_PIXELS_PER_METRE = 6  # an adult of 10 pixels is undetectable
_PARALLEL_COSINE = np.cos(np.radians(10))
_MIN_STEREO_DEPTH = 10  # of the subjects of parallel cameras, in distances from the rig's center


class TrackedPeople(NamedTuple):
    """The P people of one frame, sorted by `track_id`.

    Poses are float32, or float64 if the cameras are so far from the origin that it would round.
    """

    poses: Tensor  # (P, J, 3) in the calibration's axes, in metres; NaN if not determined
    confidence: Tensor  # (P, J): near 1 with two inlier views, at most 0.5 with one, 0 with none
    residual: Tensor  # (P, J): confidence-weighted mean ray distance in metres; NaN without rays
    views: Tensor  # (P, J): the number of cameras that observed the joint; with 0 it is inferred
    track_id: Tensor  # (P,)


class Pipeline:
    """Estimates and tracks the people in consecutive frames.

    Args:
        cameras: two or more, as calibrated.
        world: their unit and vertical, as `check_rig` estimates them. By default those that
            `weights` record for these cameras, or else metres with z up.
        model: a key of `MODELS`. By default "ctp+gcn", or only the networks in `weights` if one
            has the paper's design, another skeleton or another body size.
        weights: trained weight files that replace the pretrained ones, at most one per network.
        skeleton: the keypoints' joints.
        all_joints: also triangulate the joints that the networks, or else COCO, lack.
        fps: the frame rate, which scales the tracker's gating distance and timeout.
        device: runs the networks. Matching, tracking and the results stay on the CPU.
        normalize_confidence: scale each camera's confidences to the range 0 to 1, from those that
            it has reported so far. `read_keypoints` has done that for a whole recording.
        camera_names: for the error that names a camera which `weights` were not trained for.

    Attributes:
        skeleton: the joints of the output poses.
        target: the (3,) point in metres at which the cameras are aimed.
        detection_counts: (V,) each camera's detections so far.
        matched_counts: (V,) the number of those that were assigned to a person.

    Raises:
        InputError: if the cameras cannot be in metres, or a network is for other subjects or
            another rig.
    """

    def __init__(
        self,
        cameras: Cameras,
        world: World | None = None,
        *,
        model: str | None = None,
        weights: Iterable[str | Path] = (),
        skeleton: Skeleton = COCO17,
        all_joints: bool = False,
        fps: float | None = None,
        device: str | torch.device = "cpu",
        normalize_confidence: bool = True,
        camera_names: Sequence[str] | None = None,
    ) -> None:
        networks, cameras = NetworkSet.from_files(model, weights), cameras.to("cpu", torch.float64)
        recorded_world = networks.find_world(cameras, camera_names)
        world = world or recorded_world or World()
        if world.unit == world.body == 1:
            _check_metres(cameras)
        is_human = skeleton.is_human and world.is_human
        if networks.requires_humans and not is_human:
            found = "an animal's proportions" if skeleton.is_human else skeleton.name
            raise InputError(
                f"`model={networks.model!r}` requires a human skeleton, got {found}: "
                "pass `model='triangulate'`, or `weights` that were trained for it"
            )
        if networks.skeleton not in (None, COCO17):
            skeleton = _adapt_skeleton(skeleton, *networks.specialized[0])
        is_coco = is_human and {*COCO17.joint_names} <= {*skeleton.joint_names}
        self._input_skeleton = skeleton
        self.skeleton = networks.skeleton or (COCO17 if is_coco else skeleton)
        self._estimated_joint_count = len(self.skeleton)
        extra = [name for name in skeleton.joint_names if name not in self.skeleton.joint_names]
        if all_joints and extra:
            self.skeleton = skeleton_of([*self.skeleton.joint_names, *extra])

        self.target = world.unit * intersect_optical_axes(cameras)
        is_far = abs(self.target).max() > _MAX_FLOAT32_DISTANCE * world.body
        self._pose_dtype = np.float64 if is_far else np.float32
        self._axes, self._origin, self._scale = networks.compute_frame(cameras, world, camera_names)
        views, scale = networks.find_trained_views(cameras), self._scale
        cameras = transform_cameras(cameras, scale * world.unit, self._axes, scale * self._origin)
        device = resolve_device(device)
        ctp, gcn = networks.prepare_network(CTP, device), networks.prepare_network(RayGCN, device)
        self._estimator = PoseEstimator(cameras, ctp, gcn, views)
        self._tracker = Tracker(fps)
        self._frame: int | None = None
        self._histogram = ConfidenceHistogram(cameras.num_views) if normalize_confidence else None
        self.detection_counts = np.zeros(cameras.num_views, np.int64)
        self.matched_counts = np.zeros(cameras.num_views, np.int64)

    def __call__(self, keypoints: Tensor | NDArray, frame: int | None = None) -> TrackedPeople:
        """Process one frame.

        Args:
            keypoints: (V, N, J, 3) as x, y in pixels and confidence, with zeros where missing.
            frame: the frame number, which must increase. By default the previous one plus 1, so
                pass it if frames are dropped.
        """
        if frame is None:
            frame = 0 if self._frame is None else self._frame + 1
        elif self._frame is not None and frame <= self._frame:
            raise ValueError(f"frame must increase, got {frame} after {self._frame}")
        points = self._prepare_keypoints(keypoints)
        people = self._estimator(points[:, :, : self._estimated_joint_count])
        self._frame = frame = int(frame)
        self._count_detections(points.numpy(), people.detections.numpy())
        poses, confidence, _, views, _ = (field.numpy() for field in people)
        # Sort by view count, then position, so that new ids are independent of the input order.
        order = np.lexsort((np.nanmean(poses[..., 0], 1), -views.sum(1)))
        ids = self._tracker(frame, poses[order], confidence[order])
        if len(self.skeleton) > self._estimated_joint_count:
            people = self._append_extra_joints(people, points)

        order = order[ids.argsort()]
        poses, confidence, residual, views, _ = (field.numpy()[order] for field in people)
        poses = (poses @ self._axes / self._scale + self._origin).astype(self._pose_dtype)
        results = poses, confidence, residual / self._scale, views, np.sort(ids)
        return TrackedPeople(*map(torch.from_numpy, results))

    def _prepare_keypoints(self, keypoints: Tensor | NDArray) -> Tensor:
        """Return a float32 copy with the joints of `self.skeleton` and normalized confidences."""
        if isinstance(keypoints, Tensor):
            keypoints = keypoints.detach().to("cpu", torch.float32).numpy()
        keypoints, skeleton = np.asarray(keypoints, np.float32), self._input_skeleton
        if keypoints.ndim != 4 or keypoints.shape[2:] != (len(skeleton), 3):
            expected = f"(V, N, {len(skeleton)}, 3)"
            raise ValueError(f"{skeleton.name} keypoints must be {expected}, got {keypoints.shape}")
        if len(keypoints) != (view_count := len(self.detection_counts)):
            raise ValueError(f"keypoints must have {view_count} views, got {len(keypoints)}")
        points = convert_keypoints(keypoints, skeleton, self.skeleton)
        if self._histogram:
            self._histogram.add(keypoints[..., 2])
            points[..., 2] /= self._histogram.estimate_scales()[:, None, None]
        return torch.from_numpy(points)

    def _count_detections(self, points: NDArray, assignment: NDArray) -> None:
        is_detection = (points[..., 2] >= MIN_CONFIDENCE).any(-1)
        self.detection_counts += is_detection.sum(1)
        is_matched = is_detection[np.arange(len(points)), assignment] & (assignment >= 0)
        self.matched_counts += is_matched.sum(0)

    def _append_extra_joints(self, people: People, points: Tensor) -> People:
        """Triangulate the joints that the estimator omits. They are NaN where undetermined.

        The whole body is triangulated, since its center constrains a joint whose rays are nearly
        parallel. Only joints on a bone have a distance limit: another may be the tip of a racket.
        """
        indices, start = people.detections, self._estimated_joint_count
        matched = points[torch.arange(len(points)), indices] * (indices >= 0)[..., None, None]
        rays = Rays.from_keypoints(matched, self._estimator.cameras)
        extra = People.from_rays(rays.triangulate_observed(), rays, indices)
        distance = (extra.poses[:, :, None] - people.poses[:, None]).norm(dim=-1)
        distance = distance.nan_to_num(torch.inf).amin(-1)
        on_bone = torch.zeros(len(self.skeleton), dtype=torch.bool)
        on_bone[[joint for bone in self.skeleton.bones for joint in bone]] = True
        invalid = on_bone & (distance > _MAX_EXTRA_JOINT_DISTANCE)
        extra.poses[invalid] = extra.residual[invalid] = torch.nan
        extra.confidence[invalid] = 0
        for name in ("poses", "confidence", "residual", "views"):
            getattr(extra, name)[:, :start] = getattr(people, name)
        return extra


def _check_metres(cameras: Cameras) -> None:
    """Raise `InputError` if, in metres, people at the cameras' target would be undetectable."""
    offsets = cameras.centers.numpy() - intersect_optical_axes(cameras)
    distance = np.median(np.linalg.norm(offsets, axis=-1))
    forward = cameras.R[:, 2].numpy()
    if (forward @ forward.T).min() > _PARALLEL_COSINE:  # their axes intersect anywhere
        rig_radius = np.linalg.norm(offsets - offsets.mean(0), axis=-1).max()
        distance = _MIN_STEREO_DEPTH * rig_radius
    if cameras.K[:, 1, 1].abs().max() < _MIN_PIXELS_PER_METRE * distance:
        raise InputError(
            f"the calibration's unit is not metres: the cameras would be {distance:.0f} m from "
            "their subjects. Pass `world` with its unit, such as World(unit=0.001) for millimetres "
            "(mm) or World(unit=0.01) for centimetres (cm), or the world that check_rig reports"
        )


def _adapt_skeleton(skeleton: Skeleton, file: Path, network: Network) -> Skeleton:
    """Return the keypoints' `skeleton` with the network's names. It needs half of those joints."""
    expected = network.skeleton
    skeleton = rename_joints(skeleton, expected)
    is_given = convert_keypoints(np.ones((len(skeleton), 3)), skeleton, expected)[:, 2] > 0
    if 2 * is_given.sum() < len(expected):
        missing = ", ".join(np.array(expected.joint_names)[~is_given])
        raise InputError(f"{file}: the network needs {missing}, which {skeleton.name} lacks")
    return skeleton
