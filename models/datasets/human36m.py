"""Human3.6M (Ionescu et al., 2014), as VideoPose3D's npz files and karfly's camera JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pose_kernels.geometry import Cameras, Skeleton
from pose_kernels.geometry.skeleton import COCO17, HUMAN36M, MPII16, skeleton_of
from pose_kernels.io.files import InputError, read_json_object, wrap_read_errors
from pose_kernels.io.pickles import read_pickled_npz

from .take import Take, append_confidence, select_takes

LABELS = "data_3d_h36m.npz"
TRUE_KEYPOINTS = "data_2d_h36m_gt.npz"
CALIBRATION = "camera-parameters.json"
TRAIN_SUBJECTS = ("S1", "S5", "S6", "S7", "S8")
TEST_SUBJECTS = ("S9", "S11")

# In the order of each action's list of 2D arrays. The calibration file has no image sizes.
_IMAGE_SIZES = {
    "54138969": (1000, 1002),
    "55011271": (1000, 1000),
    "58860488": (1000, 1000),
    "60457274": (1000, 1002),
}
_MOVING_JOINTS = [0, 1, 2, 3, 6, 7, 8, 12, 13, 14, 15, 17, 18, 19, 25, 26, 27]
# The Stacked Hourglass that is fine-tuned on Human3.6M has MPII's order, but for joints 7 and 8.
FINE_TUNED_MPII = skeleton_of([*MPII16.joint_names[:7], "spine", "thorax", *MPII16.joint_names[9:]])
# Along the trunk, from the pelvis to the shoulders: the spine is near 0.5, and the thorax near 1.
_MAX_SPINE_POSITION = 0.75


def read_human36m(
    path: str | Path,
    subjects: Sequence[str] | None = TEST_SUBJECTS,
    keypoints: str | Path | None = None,
    calibration: str | Path | None = None,
) -> list[Take]:
    """Read Human3.6M.

    Args:
        path: data_3d_h36m.npz or its directory.
        subjects: such as "S9", or single takes such as "S9/Walking 1". None means all.
        keypoints: a data_2d_h36m_*.npz; by default the ground truth, if it is next to the labels.
        calibration: by default camera-parameters.json, if it is next to the labels.

    Returns:
        One take per subject and action, in metres with z up.
    """
    path = Path(path) / LABELS if Path(path).is_dir() else Path(path)
    with wrap_read_errors(path, f"VideoPose3D's {LABELS}", AttributeError):
        labels = _index_by_take(read_pickled_npz(path)["positions_3d"])
        takes = [_make_take(name, labels[name]) for name in select_takes(path, labels, subjects)]
    if calibration := calibration or _find_sibling(path, CALIBRATION):
        takes = _add_cameras(takes, Path(calibration))
    if keypoints := keypoints or _find_sibling(path, TRUE_KEYPOINTS):
        takes = _add_keypoints(takes, Path(keypoints))
    return takes


def _find_sibling(path: Path, name: str) -> Path | None:
    return path.with_name(name) if path.with_name(name).exists() else None


def _index_by_take(subjects: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Key the entries by "subject/action", and unify the two actions that have two names."""
    return {
        f"{subject}/{action}".replace("TakingPhoto", "Photo").replace("WalkingDog", "WalkDog"): data
        for subject, actions in subjects.items()
        for action, data in actions.items()
    }


def _make_take(name: str, positions: Any) -> Take:
    poses = np.asarray(positions, np.float32)
    if poses.shape[1:] == (32, 3):
        poses = poses[:, _MOVING_JOINTS]
    if poses.shape[1:] != (len(HUMAN36M), 3):
        raise ValueError(f"{name} has shape {poses.shape}, expected (frames, 32, 3)")
    return Take(name, np.arange(len(poses)), poses[:, None], HUMAN36M, views=tuple(_IMAGE_SIZES))


def _add_cameras(takes: list[Take], path: Path) -> list[Take]:
    with wrap_read_errors(path, f"Human3.6M's {CALIBRATION}"):
        document = read_json_object(path)

        def stack_field(cameras: dict[str, Any], key: str, *shape: int) -> NDArray:
            return np.array([cameras[view][key] for view in _IMAGE_SIZES], "f4").reshape(4, *shape)

        def make_cameras(subject: str) -> Cameras:
            intrinsics, extrinsics = document["intrinsics"], document["extrinsics"][subject]
            return Cameras(
                stack_field(intrinsics, "calibration_matrix", 3, 3),
                stack_field(extrinsics, "R", 3, 3),
                stack_field(extrinsics, "t", 3) / 1000,
                list(_IMAGE_SIZES.values()),
                stack_field(intrinsics, "distortion", 5),
            )

        return [take._replace(cameras=make_cameras(take.subject)) for take in takes]


def _add_keypoints(takes: list[Take], path: Path) -> list[Take]:
    with wrap_read_errors(path, "one of VideoPose3D's data_2d_h36m files", AttributeError):
        entries = read_pickled_npz(path)
        detections = _index_by_take(entries["positions_2d"])
        skeleton = _identify_skeleton(entries["metadata"]["keypoints_symmetry"][0])

        def stack_views(take: Take) -> NDArray:
            # Some videos are a few frames longer than the motion capture.
            views = [np.asarray(view)[: len(take.frames), :, :2] for view in detections[take.name]]
            shape = (len(take.frames), len(skeleton), 2)
            if [view.shape for view in views] != [shape] * len(_IMAGE_SIZES):
                raise InputError(
                    f"{path}: {take.name} needs {shape[0]} frames of {shape[1]} joints "
                    "from each of four cameras"
                )
            return append_confidence(np.stack(views, 1))

        stacked = [stack_views(take) for take in takes]
    if skeleton == MPII16 and _has_spine(np.concatenate(stacked)):
        skeleton = FINE_TUNED_MPII
    pairs = zip(takes, stacked, strict=True)
    return [take._replace(keypoints=x, keypoint_skeleton=skeleton) for take, x in pairs]


def _has_spine(keypoints: NDArray) -> bool:
    """Whether (..., 16, 3) `keypoints` are `FINE_TUNED_MPII`'s. Both files have equal metadata."""
    names = ["pelvis", "spine", "left_shoulder", "right_shoulder"]
    joints = keypoints[..., FINE_TUNED_MPII.get_indices(names), :]
    pelvis, spine, left, right = joints[(joints[..., 2] > 0).all(-1)][..., :2].swapaxes(0, 1)
    trunk = (left + right) / 2 - pelvis
    return bool(
        ((spine - pelvis) * trunk).sum(dtype=float)
        < _MAX_SPINE_POSITION * np.square(trunk).sum(dtype=float)
    )


def _identify_skeleton(left_joints: Sequence[int]) -> Skeleton:
    """Identify the skeleton by its left joints' indices, since not every file names it."""
    for skeleton in (HUMAN36M, COCO17, MPII16):
        left = [joint for joint, name in enumerate(skeleton.joint_names) if name[:5] == "left_"]
        if left == sorted(left_joints):
            return skeleton
    raise ValueError("the joint order is not that of Human3.6M, COCO or MPII")
