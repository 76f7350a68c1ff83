"""Synthetic recordings of moving people, and injection of common calibration faults."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation

import pose_kernels as pk
from pose_kernels.geometry.skeleton import COCO17
from pose_kernels.geometry.world import transform_cameras
from pose_kernels.io import Calibration, Keypoints, read_calibration, read_keypoints
from pose_kernels.models.data import PoseBank
from pose_kernels.models.data.detector import simulate_detector
from pose_kernels.models.data.scenes import sample_rigs
from pose_kernels.models.rig import check_rig

FACE_OFFSETS = (
    np.array([[1.1, 0, -1], [0.9, 0.3, -0.7], [0.9, -0.3, -0.7], [0, 0.8, -1], [0, -0.8, -1]]) / 10
)


class RigRecording(NamedTuple):
    calibration: Calibration
    keypoints: Keypoints

    @classmethod
    def from_files(cls, calibration_path, keypoints_path):
        calibration = read_calibration(calibration_path)
        return cls(calibration, read_keypoints(keypoints_path, calibration.names))

    @classmethod
    def from_arrays(cls, cameras, points, skeleton=COCO17):
        names = [f"cam{view}" for view in range(cameras.num_views)]
        points = np.asarray(points, np.float32)
        sources = list(map(Path, names))
        return cls(
            Calibration(names, cameras.to(torch.float64), "test", None, True),
            Keypoints(np.arange(len(points)), points, skeleton, sources, names, "test", ()),
        )

    @property
    def cameras(self):
        return self.calibration.cameras

    def run_check(self, **overrides):
        return check_rig(self.calibration, self.keypoints, **overrides)

    def replace_cameras(self, cameras):
        return self._replace(calibration=self.calibration._replace(cameras=cameras))

    def replace_points(self, points):
        return self._replace(keypoints=self.keypoints._replace(points=points))

    def select_subset(self, views=None, frames=slice(None)):
        views = list(views or range(len(self.keypoints.views)))
        keypoints = self.keypoints._replace(
            frames=self.keypoints.frames[frames],
            points=self.keypoints.points[frames][:, views],
            views=[self.keypoints.views[view] for view in views],
        )
        return self._replace(keypoints=keypoints)

    def transform_world(self, scale=1.0, angles=(0, 0, 0), shift=(0, 0, 0)):
        """Move each point X to `scale * euler_to_matrix(angles) @ (X - shift)`."""
        axes, origin = euler_to_matrix(angles), scale * np.array(shift, float)
        return self.replace_cameras(transform_cameras(self.cameras, scale, axes, origin))

    def inject_fault(self, fault, views, amount=None):
        cameras, views = self.cameras, list(views)
        R, t, points = cameras.R.clone(), cameras.t.clone(), self.keypoints.points.copy()
        match fault:
            case "inverted":
                R[views], t[views] = cameras.R[views].mT, cameras.centers[views]
            case "center":
                t[views] = cameras.centers[views]
            case "rotated":
                rotation = torch.from_numpy(euler_to_matrix(amount))
                R[views], t[views] = rotation @ R[views], t[views] @ rotation.T
            case "swapped":
                points[:, views] = points[:, np.roll(views, 1)]
            case "resolution":
                points[:, views, ..., :2] *= np.float32(amount)
            case "lag":
                points[:, views] = np.roll(points[:, views], amount, 0)
                points[slice(amount) if amount > 0 else slice(amount, None), views] = 0
            case _:
                raise ValueError(f"unknown fault {fault!r}")
        return self.replace_cameras(cameras.replace(R=R, t=t)).replace_points(points)


def euler_to_matrix(degrees):
    return Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()


def make_walking_poses(rng, frame_count, person_count, pose_step=2, speed=0.02):
    """Return (F, P, 17, 3) poses that walk in separate circles, at `speed` metres per frame."""
    bank, time = PoseBank.make_walk_cycle(), np.arange(frame_count)[:, None]
    index = (rng.integers(len(bank.limbs), size=person_count) + pose_step * time) % len(bank.limbs)
    limbs = bank.limbs[index].reshape(*index.shape, 12, 3)
    poses = np.concatenate([bank.head[index][:, :, None] + FACE_OFFSETS, limbs], 2)
    poses[..., :2] -= poses[:, :, 11:13, :2].mean(2, keepdims=True)
    poses[..., 2] += 0.08 - poses[..., 2].min(2, keepdims=True)
    angle = rng.uniform(0, 7, person_count) + speed / 0.3 * time
    headings = (
        Rotation.from_euler("z", angle.reshape(-1, 1)).as_matrix().reshape(*index.shape, 3, 3)
    )
    # The circles' centers are on a golden-angle spiral, about a metre apart.
    spiral = 0.75 * np.sqrt(np.arange(person_count)) * np.exp(2.4j * np.arange(person_count))
    centers = np.stack([spiral.real, spiral.imag, 0 * spiral.real], -1)
    return (poses - [0, 0.3, 0]) @ headings.swapaxes(-1, -2) + centers[:, None]


def draw_random_cameras(rng, view_count):
    cameras = sample_rigs(rng, 1, view_count)
    return pk.Cameras(cameras.K[0], cameras.R[0], cameras.t[0], cameras.image_size[0])


def simulate_recording(cameras, poses, rng):
    """Return noisy and incomplete detections of `poses`, shuffled within each view."""
    per_frame = cameras.replace(K=cameras.K.expand(len(poses), -1, -1, -1), distortion=None)
    points = simulate_detector(poses, per_frame.to(torch.float32), rng)
    order = rng.random(points.shape[:3]).argsort(-1)
    return RigRecording.from_arrays(cameras, np.take_along_axis(points, order[..., None, None], 2))
