"""Inference on the keypoints of a single-person take, which needs no detection or matching."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pose_kernels.geometry import Cameras, Skeleton
from pose_kernels.geometry.confidence import estimate_confidence_scale
from pose_kernels.geometry.rays import Rays, is_locatable
from pose_kernels.geometry.skeleton import convert_keypoints, skeleton_of
from pose_kernels.io import InputError

from ..datasets import Take
from ..hourglass_gcn import HourglassGCN, RayGCN
from ..hourglass_gcn.rig_lifter import sort_views
from .predictions import Prediction

_BATCH_SIZE = 256


def list_views(take: Take, network: HourglassGCN | RayGCN | None) -> Sequence[str]:
    """Return the default cameras: all, or those that the paper's network was trained on."""
    if not isinstance(network, HourglassGCN):
        return take.views
    names = network.rig.names[: network.views] if network.rig else ()
    trained = [name.rpartition("/")[2] for name in names]
    return trained if trained and {*trained} <= {*take.views} else take.views[: network.views]


def predict_take(
    take: Take, network: HourglassGCN | RayGCN | None = None, source: str | Path = "the network"
) -> list[Prediction]:
    """Run `network`, or triangulate if it is None. `HourglassGCN` gives one result per view.

    `source` names the network's file in error messages.
    """
    cameras, keypoints, skeleton = take.cameras, take.keypoints, take.keypoint_skeleton
    if cameras is None or keypoints is None or skeleton is None:
        raise InputError(f"{take.name}: a model needs both cameras and keypoints")
    network = network and network.fuse_for_inference()
    if not isinstance(network, HourglassGCN):
        if len(take.views) < 2:
            raise InputError(f"{take.name}: at least two cameras are needed, got 1")
        poses, skeleton = _predict_from_rays(take, network, cameras, keypoints, skeleton)
        return [_make_prediction(take, poses, skeleton)]
    if network.views != len(take.views):
        raise InputError(f"{take.name}: expected {network.views} cameras, got {len(take.views)}")
    if network.rig:
        views = network.rig.match_cameras(cameras, take.views, source).views
        order = sort_views(network, len(views), views)
        cameras, keypoints = cameras.select(order), keypoints[:, order]
    # A detector may lack a joint of the network's skeleton, as the Stacked Hourglass does.
    names, detected = {*network.skeleton.joint_names}, {*skeleton.joint_names}
    if (missing := names - detected) and not detected <= names:
        listed = ", ".join(sorted(missing))
        raise InputError(f"{take.name}: the network needs {listed}, which {skeleton.name} lacks")
    keypoints = convert_keypoints(keypoints, skeleton, network.skeleton)
    pixels = np.where(keypoints[..., 2:] > 0, keypoints[..., :2], np.float32("nan"))
    # Rotate to the world's axes. The root's position stays unknown, but it is not scored.
    poses = _run_in_batches(lambda batch: network.lift(batch, cameras) @ cameras.R, pixels)
    poses[~keypoints[..., 2].any((1, 2))] = np.nan
    return [_make_prediction(take, view, network.skeleton) for view in poses.swapaxes(0, 1)]


def _predict_from_rays(
    take: Take, network: RayGCN | None, cameras: Cameras, keypoints: NDArray, skeleton: Skeleton
) -> tuple[NDArray, Skeleton]:
    from scipy.spatial.transform import Rotation  # slow to import

    to_z_up = torch.tensor(Rotation.align_vectors([(0, 0, 1)], [take.up])[0].as_matrix()).float()
    z_up_cameras = cameras.replace(R=cameras.R @ to_z_up.T)
    keypoints = keypoints.copy()
    for confidence in keypoints[..., 2].swapaxes(0, 1):
        confidence /= estimate_confidence_scale(confidence)

    def predict_batch(batch: Tensor) -> Tensor:
        rays = Rays.from_keypoints(batch, z_up_cameras)
        poses = rays.triangulate_observed() if network is None else network(rays)
        return (poses @ to_z_up).where(is_locatable(rays.confidence)[:, None, None], torch.nan)

    if network is None:
        return _run_in_batches(predict_batch, keypoints), skeleton
    # The network also outputs joints that have no keypoints, such as the face: do not score them.
    joints = network.skeleton
    if not (given := [name for name in joints.joint_names if name in skeleton.joint_names]):
        raise InputError(f"{take.name}: its keypoints have none of the network's joints")
    poses = _run_in_batches(predict_batch, convert_keypoints(keypoints, skeleton, joints))
    return poses[:, joints.get_indices(given)], skeleton_of(given)


@torch.inference_mode()
def _run_in_batches(model: Callable[[Tensor], Tensor], inputs: NDArray) -> NDArray:
    return torch.cat([*map(model, torch.from_numpy(inputs).split(_BATCH_SIZE))]).numpy()


def _make_prediction(take: Take, poses: NDArray, skeleton: Skeleton) -> Prediction:
    return Prediction(take, poses[:, None], skeleton, np.ones((len(poses), 1)))
