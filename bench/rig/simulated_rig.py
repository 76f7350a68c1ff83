"""Simulated recordings whose errors are correlated in time, as those of real detectors are."""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.signal import lfilter
from scipy.spatial.transform import Rotation
from scipy.special import ndtr

from bench.rig.motion import draw_captured_motion, draw_procedural_motion
from pose_kernels.geometry import Cameras
from pose_kernels.geometry.skeleton import COCO17
from pose_kernels.io import Calibration, Keypoints
from pose_kernels.models.data.scenes import sample_rigs
from pose_kernels.models.rig import RigReport, check_rig

_LEGS = np.arange(len(COCO17)) >= COCO17.joint_names.index("left_knee")
_TIME_MARGIN = 4  # seconds of motion before and after the recording, for cameras with a lag
_STUDENT_DEGREES = 3
_MIN_DEPTH = 0.5


class SceneSettings(NamedTuple):
    """The defaults give a clean recording. Lengths are standard deviations in metres."""

    view_count: int = 3
    person_count: int = 2
    frame_count: int = 80
    fps: float = 30
    speed: float = 1  # of the motion's playback
    jitter: float = 0.007  # independent in each frame, with heavy tails
    drift: float = 0  # of each keypoint, correlated over about a second
    bias: float = 0  # of each keypoint in each view, constant
    failure_rate: float = 0  # the fraction of frames with each of: occlusion, swap, missed person
    bystander_count: int = 0  # each is detected by only some cameras
    calibration_error: float = 0  # in degrees; also 4 cm of position and 2% of focal length each
    max_offset: float = 0  # between two cameras' exposures, in frames

    @classmethod
    def draw(cls, rng: Generator) -> Self:
        return cls(
            view_count=int(rng.choice([2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 8])),
            person_count=int(rng.choice([1, 1, 2, 2, 3, 4])),
            frame_count=int(np.exp(rng.uniform(np.log(10), np.log(1500)))),
            fps=int(rng.choice([10, 25, 30, 30, 60])),
            speed=rng.choice([0, 0.05, 0.3, 1, 1, 1, 1.5]),
            jitter=rng.uniform(0.002, 0.014),
            drift=rng.uniform(0, 0.012),
            bias=rng.uniform(0, 0.012),
            failure_rate=rng.uniform(0, 0.1),
            bystander_count=int(rng.choice([0, 0, 0, 1, 2])),
            calibration_error=rng.uniform(0, 0.3),
            max_offset=rng.choice([0, 0.25, 0.5]),
        )


class SimulatedRig:
    """A rig and its people. A fault is injected by editing the attributes before `record`.

    Attributes:
        cameras: the true cameras.
        calibrated: the cameras that the calibration states.
        times: (V, F), the frame at which each image was exposed, in the recording's clock.
    """

    def __init__(self, rng: Generator, settings: SceneSettings, poses: Path | None = None) -> None:
        """`poses` is a pose bank's directory. Without it the motion is procedural."""
        self.rng, self.settings = rng, settings
        rig = sample_rigs(rng, 1, settings.view_count).to(torch.float64)
        self.cameras = Cameras(rig.K[0], rig.R[0], rig.t[0], rig.image_size[0])
        self.calibrated = self._perturb_cameras()
        offsets = rng.uniform(0, settings.max_offset, (settings.view_count, 1))
        self.times = np.arange(settings.frame_count) + offsets

        count = settings.person_count + settings.bystander_count
        duration = settings.speed * (2 * settings.frame_count / settings.fps + 2 * _TIME_MARGIN) + 1
        self._motions = [
            draw_captured_motion(rng, duration, poses)
            if poses
            else draw_procedural_motion(rng, duration)
            for _ in range(count)
        ]
        is_bystander = np.arange(count) >= settings.person_count
        radius = np.where(is_bystander, 2.5, 0.7 * np.sqrt(np.arange(count)))
        position = radius * np.exp(1j * (2.4 * np.arange(count) + rng.uniform(0, 2 * np.pi)))
        self._positions = np.stack([position.real, position.imag, np.zeros(count)], -1)
        self._sizes = rng.uniform(0.85, 1.12, count)
        self._is_detected = ~is_bystander | (rng.random((settings.view_count, count)) < 0.4)

    def record(self) -> NDArray:
        """Return (F, V, N, 17, 3) keypoints, in a random order of people."""
        return np.stack([self.record_view(view) for view in range(len(self.times))], 1)

    def record_view(self, view: int, camera: Cameras | None = None) -> NDArray:
        """Return (F, N, 17, 3) keypoints, from another `camera` if one is given."""
        rng, settings, camera = self.rng, self.settings, camera or self.cameras.select([view])
        times = settings.speed * (self.times[view] / settings.fps + _TIME_MARGIN)
        poses = np.stack([motion(times) for motion in self._motions], 1)
        poses = poses * self._sizes[:, None, None] + self._positions[:, None]
        points, shape = torch.from_numpy(poses).reshape(-1, 3), poses.shape[:-1]
        pixels, depth = (field.numpy().reshape(*shape, -1) for field in camera.project(points))
        visible = camera.sees(points).numpy().reshape(shape) & (depth[..., 0] > _MIN_DEPTH)

        occluded = self._draw_runs(shape) | (self._draw_runs((*shape[:2], 1)) & _LEGS)
        swapped = self._draw_runs((*shape[:2], 1)) & (_LEGS | (rng.random((shape[1], 1)) < 0.3))
        pixels = np.where(swapped[..., None], pixels[:, :, COCO17.mirror_indices], pixels)
        visible &= np.where(swapped, visible[:, :, COCO17.mirror_indices], True)
        error = settings.jitter * rng.standard_t(_STUDENT_DEGREES, pixels.shape)
        error += settings.bias * rng.normal(size=pixels.shape[1:])
        drift = np.where(occluded, 0.08, settings.drift)[..., None]
        error += drift * self._draw_correlated(pixels.shape)
        pixels = pixels + error * camera.K[0, 0, 0].item() / depth.clip(_MIN_DEPTH)

        confidence = rng.uniform(0.65, 0.95, shape) * np.where(occluded, rng.uniform(0, 1), 1)
        visible &= ~self._draw_runs((*shape[:2], 1)) & self._is_detected[view, :, None]
        keypoints = np.concatenate([pixels, confidence[..., None]], -1)
        keypoints = np.where(visible[..., None], keypoints, 0).astype(np.float32)
        return np.take_along_axis(keypoints, rng.random(shape[:2]).argsort()[..., None, None], 1)

    def check(self, points: NDArray) -> RigReport:
        """Check the calibration against `points`. The cameras are named cam0, cam1 and so on."""
        names = [f"cam{view}" for view in range(len(self.times))]
        frames, sources = np.arange(len(points)), list(map(Path, names))
        keypoints = Keypoints(frames, points, COCO17, sources, names, "simulated")
        calibration = Calibration(names, self.calibrated, "simulated", None, True)
        return check_rig(calibration, keypoints, unit=1.0, up=(0.0, 0.0, 1.0))

    def _perturb_cameras(self) -> Cameras:
        shape, error = (self.settings.view_count, 3), self.settings.calibration_error
        cameras = rotate_cameras(self.cameras, self.rng.normal(0, error, shape))
        K = cameras.K.numpy().copy()
        K[:, :2, :2] *= self.rng.normal(1, 0.02 * error, (len(K), 1, 1))
        return cameras.replace(K=K, t=cameras.t.numpy() + self.rng.normal(0, 0.04 * error, shape))

    def _draw_correlated(self, shape: tuple[int, ...]) -> NDArray:
        """Return a stationary AR(1) process along the first axis, with a time constant of 1 s."""
        decay = np.exp(-1 / self.settings.fps)
        innovations = self.rng.normal(size=shape)
        innovations[1:] *= np.sqrt(1 - decay**2)
        return lfilter([1], [1, -decay], innovations, axis=0)

    def _draw_runs(self, shape: tuple[int, ...]) -> NDArray:
        """Return a mask that is set in runs along the first axis, at `failure_rate`."""
        return ndtr(self._draw_correlated(shape)) < self.settings.failure_rate


def rotate_cameras(cameras: Cameras, degrees: NDArray) -> Cameras:
    """Rotate each camera about its center, by a (V, 3) rotation vector in its own axes."""
    rotation = torch.from_numpy(Rotation.from_rotvec(degrees, degrees=True).as_matrix())
    return cameras.replace(R=rotation @ cameras.R, t=(rotation @ cameras.t[..., None])[..., 0])
