"""Simulated recordings of articulated subjects, as the files that a user would have.

The motion and the detector share no code with the training data's simulation.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from pose_kernels.geometry.world import UNITS
from pose_kernels.io import PoseTracks, write_poses
from pose_kernels.models.data.capture_area import make_cameras

_CAMERA_NAMES = ("a", "b", "c")
_Y_DOWN = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])


class Joint(NamedTuple):
    name: str
    parent: int
    offset: tuple[float, float, float]  # from the parent, in metres
    amplitude: tuple[float, float, float]  # of the bone's rotation vector, in radians


class Subject(NamedTuple):
    joints: list[Joint]  # the first is the root, whose amplitude is the whole body's
    length: float  # in metres; it scales the rig and the path
    pixel_std: float
    outlier_rate: float = 0.0
    missing_rate: float = 0.0
    missing_labels: float = 0.0
    instance_count: int = 1
    unit: str = "m"
    is_y_down: bool = False


class RecordingOptions(NamedTuple):
    labels: str
    inputs: tuple[str, str]


def _make_hand() -> list[Joint]:
    joints = [Joint("wrist", -1, (0, 0, 0), (1.0, 0.8, 2.0))]
    for index, finger in enumerate(("thumb", "index", "middle", "ring", "little")):
        base = (0.085, 0.022 * (2.5 - index), 0) if index else (0.03, 0.04, -0.01)
        joints.append(Joint(f"{finger}_0", 0, base, (0, 0, 0) if index else (0.3, 0.3, 0.3)))
        for bone, length in enumerate((0.04, 0.026, 0.02), 1):
            amplitude = (0, 0.7, 0.25 * (bone == 1))
            joints.append(
                Joint(f"{finger}_{bone}", len(joints) - 1, (length, 0, -0.3 * length), amplitude)
            )
    return joints


def _make_mouse() -> list[Joint]:
    bend = (0.1, 0.25, 0.4)
    joints = [Joint("sacrum", -1, (0, 0, 0), (0.1, 0.3, 3.0))]
    joints += [
        Joint("back", 0, (0.025, 0, 0.005), bend),
        Joint("nape", 1, (0.025, 0, -0.003), bend),
    ]
    joints += [
        Joint("snout", 2, (0.025, 0, -0.008), bend),
        Joint("tail_mid", 0, (-0.04, 0, -0.01), bend),
    ]
    joints.append(Joint("tail_tip", 4, (-0.04, 0, 0), bend))
    for side, sign in (("left", 1), ("right", -1)):
        joints.append(Joint(f"{side}_ear", 2, (0.005, sign * 0.009, 0.008), (0.1, 0.1, 0.1)))
        for leg, parent in (("fore", 2), ("hind", 0)):
            joints.append(
                Joint(f"{side}_{leg}leg", parent, (0, sign * 0.011, -0.012), (0.15, 0.6, 0))
            )
            joints.append(
                Joint(f"{side}_{leg}paw", len(joints) - 1, (0.004, 0, -0.014), (0, 0.7, 0))
            )
    return joints


def _make_marker_tree() -> list[Joint]:
    """Twelve markers in random order on a random tree, with three degrees of freedom per bone."""
    rng = np.random.default_rng(0)
    return [
        Joint(
            f"m{7 * index % 12}",
            max(index - int(rng.integers(1, 4)), min(index - 1, 0)),
            (rng.normal(0, 0.3), rng.normal(0, 0.3), rng.normal(0, 0.3)),
            (0.5, 0.5, 0.5),
        )
        for index in range(12)
    ]


SUBJECTS = {
    "hand": Subject(_make_hand(), 0.18, pixel_std=4, unit="cm"),
    "mouse": Subject(
        _make_mouse(),
        0.15,
        4,
        0.05,
        0.1,
        missing_labels=0.1,
        instance_count=2,
        unit="mm",
        is_y_down=True,
    ),
    "markers": Subject(_make_marker_tree(), 2.0, pixel_std=2, outlier_rate=0.02),
}


def animate_subject(subject: Subject, frames: NDArray, seed: int) -> NDArray:
    """Return (F, J, 3) poses. Each angle is an independent sum of sines, which never repeats."""
    rng = np.random.default_rng(seed)

    def sample_curves(max_frequency: float) -> NDArray:
        frequency, phase = rng.uniform(0.2, 1, (3, 3)) * max_frequency, rng.uniform(0, 7, (3, 3))
        return np.sin(frames[:, None, None] * frequency + phase).sum(-1) / 2

    positions = [0.4 * subject.length * sample_curves(0.03) * [1, 1, 0.2]]
    rotations = [Rotation.from_rotvec(subject.joints[0].amplitude * sample_curves(0.03))]
    for joint in subject.joints[1:]:
        rotations.append(
            rotations[joint.parent] * Rotation.from_rotvec(joint.amplitude * sample_curves(0.15))
        )
        positions.append(positions[joint.parent] + rotations[-1].apply(joint.offset))
    return np.stack(positions, 1)


def write_recording(
    directory: Path, subject: Subject, frames: range, **changes: float
) -> RecordingOptions:
    """Write a calibration of three cameras, keypoints and labels. `changes` replace fields."""
    subject, numbers = subject._replace(**changes), np.array(frames)  # type: ignore[arg-type]
    rng, names = np.random.default_rng(frames.start), [joint.name for joint in subject.joints]
    poses = np.stack(
        [animate_subject(subject, numbers, seed) for seed in range(subject.instance_count)], 1
    )
    poses[..., 1] += (
        1.5
        * subject.length
        * (np.arange(subject.instance_count) - (subject.instance_count - 1) / 2)[:, None]
    )
    azimuth, up = np.array([0.2, 2.0, 4.3]), np.array([0.0, 0, 1])
    centers = 4 * subject.length * np.c_[np.cos(azimuth), np.sin(azimuth), [0.5, 0.8, 0.6]]
    if subject.is_y_down:
        poses, centers, up = (points @ _Y_DOWN.T for points in (poses, centers, up))
    cameras = make_cameras(centers, -centers, up, 1100, (1280, 1024)).to(torch.float64)

    pixels = (
        cameras.project(torch.from_numpy(poses).flatten(1, 2))[0]
        .unflatten(2, poses.shape[1:3])
        .numpy()
    )
    shape = (*pixels.shape[:-1], 1)
    # The confidence is uninformative, so outliers must be recognized by their geometry.
    pixels += rng.normal(
        0, np.where(rng.random(shape) < subject.outlier_rate, 40, subject.pixel_std), pixels.shape
    )
    keypoints = np.concatenate([pixels, rng.uniform(0.7, 1, shape)], -1) * (
        rng.random(shape) >= subject.missing_rate
    )
    order = rng.random(shape[:3]).argsort(-1)
    keypoints = np.take_along_axis(keypoints, order[..., None, None], 2)
    poses[rng.random(poses.shape[:-1]) < subject.missing_labels] = np.nan

    directory.mkdir(parents=True)
    np.savez(
        directory / "keypoints.npz",
        keypoints=keypoints,
        frames=numbers,
        joint_names=names,
        camera_names=_CAMERA_NAMES,
    )
    track_id = np.broadcast_to(np.arange(subject.instance_count), poses.shape[:2])
    write_poses(
        directory / "labels.npz",
        PoseTracks(poses, np.isfinite(poses[..., 0]) * 1.0, track_id, numbers, np.array(names)),
    )
    calibration = {
        name: {
            "K": K.tolist(),
            "R": R.tolist(),
            "t": (t / UNITS[subject.unit]).tolist(),
            "image_size": [1280, 1024],
        }
        for name, K, R, t in zip(_CAMERA_NAMES, cameras.K, cameras.R, cameras.t, strict=True)
    }
    (directory / "calibration.json").write_text(json.dumps(calibration))
    inputs = f"--keypoints={directory}/keypoints.npz", f"--calibration={directory}/calibration.json"
    return RecordingOptions(f"--labels={directory}/labels.npz", inputs)
