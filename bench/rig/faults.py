"""Faults to inject into a `SimulatedRig`.

Each function takes the scene and the index of a camera. It returns the keypoints, and the
diagnosis that is expected of the check.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.rig.simulated_rig import SimulatedRig, rotate_cameras
from pose_kernels.geometry.skeleton import COCO17

_FRAME_TOLERANCE = 5
_WIDE_FOCAL_RATIO = 0.45  # of the image width
_WIDE_DISTORTION = (-0.3, 0.09, 0, 0, 0)


class Diagnosis(NamedTuple):
    pattern: str  # a regular expression for the cause
    view: int | None  # the faulty camera, or None if all are
    frame: int | None = None  # where the fault starts

    def matches(self, fault: str) -> bool:
        """Return whether `fault` gives this cause, camera and frame."""
        frames = [int(frame) for frame in re.findall(r"frame (\d+)", fault)]
        return bool(
            re.search(self.pattern, fault)
            and (self.view is None or f"'cam{self.view}'" in fault)
            and (self.frame is None or any(abs(f - self.frame) <= _FRAME_TOLERANCE for f in frames))
        )


type Injection = tuple[NDArray, Diagnosis]


def mirror_video(scene: SimulatedRig, view: int) -> Injection:
    """A detector labels a mirror image's sides the other way round; a flipped array keeps them."""
    points = scene.record()
    points[:, view, ..., 0] = scene.cameras.image_size[view, 0].item() - points[:, view, ..., 0]
    if scene.rng.random() < 0.5:
        points[:, view] = points[:, view][:, :, COCO17.mirror_indices]
    return points, Diagnosis("mirrored", view)


def crop_video(scene: SimulatedRig, view: int) -> Injection:
    points = scene.record()
    points[:, view, ..., :2] -= scene.rng.uniform(50, 120, 2)
    points[(points[..., :2] < 0).any(-1)] = 0
    return points, Diagnosis("cropped", view)


def rotate_before_recording(scene: SimulatedRig, view: int) -> Injection:
    points, angle = scene.record(), scene.rng.uniform(0, 2 * np.pi)
    degrees = 4 * np.array([[np.cos(angle), np.sin(angle), 0]])
    points[:, view] = scene.record_view(view, rotate_cameras(scene.cameras.select([view]), degrees))
    return points, Diagnosis("moved", view)


def rotate_during_recording(scene: SimulatedRig, view: int) -> Injection:
    points = scene.record()
    start = int(scene.rng.uniform(0.3, 0.8) * len(points))
    camera = rotate_cameras(scene.cameras.select([view]), np.array([[0, 3, 0]]))
    points[start:, view] = scene.record_view(view, camera)[start:]
    return points, Diagnosis("moved", view, start)


def delay_camera(scene: SimulatedRig, view: int) -> Injection:
    lag = int(scene.rng.integers(3, 30))
    scene.times[view] += scene.rng.choice([-1, 1]) * lag
    return scene.record(), Diagnosis(f"out of sync by ({lag - 1}|{lag}|{lag + 1}) frames", view)


def delay_by_one_slow_frame(scene: SimulatedRig, view: int) -> Injection:
    """The motion in one frame is that of 10 frames a second."""
    scene.times = np.floor(scene.times) * scene.settings.fps / 10
    scene.times[view] -= scene.settings.fps / 10
    return scene.record(), Diagnosis("out of sync by 1 frame", view)


def change_frame_rate(scene: SimulatedRig, view: int) -> Injection:
    scene.times[view] *= scene.rng.choice([2, 0.5, 1.2, 25 / 30])
    return scene.record(), Diagnosis("frame rate", view)


def drop_frames(scene: SimulatedRig, view: int) -> Injection:
    start = int(scene.rng.uniform(0.3, 0.8) * scene.settings.frame_count)
    scene.times[view, start:] += scene.rng.integers(4, 13)
    return scene.record(), Diagnosis("missing", view, start)


def omit_one_distortion(scene: SimulatedRig, view: int) -> Injection:
    _widen_lenses(scene, [view])
    return scene.record(), Diagnosis("lens", view)


def omit_all_distortion(scene: SimulatedRig, _: int) -> Injection:
    _widen_lenses(scene, list(range(len(scene.times))))
    return scene.record(), Diagnosis("lens", None)


def separate_origins(scene: SimulatedRig, _: int) -> Injection:
    """Each camera was calibrated to a board at another position on the floor."""
    cameras = scene.calibrated
    origins = scene.rng.normal(0, 0.7, (cameras.num_views, 3, 1)) * [[1], [1], [0]]
    scene.calibrated = cameras.replace(t=cameras.t.numpy() + (cameras.R.numpy() @ origins)[..., 0])
    return scene.record(), Diagnosis("share no world frame", None)


def _widen_lenses(scene: SimulatedRig, views: list[int]) -> None:
    """A wide-angle camera stands nearer, so that the people fill as much of its image."""
    K, t = scene.cameras.K.numpy().copy(), scene.cameras.t.numpy().copy()
    zoom = _WIDE_FOCAL_RATIO * scene.cameras.image_size[views, 0].numpy() / K[views, 0, 0]
    K[views, :2, :2] *= zoom[:, None, None]
    t[views, 2] = np.minimum(t[views, 2], 2.8)
    distortion = np.zeros((len(K), len(_WIDE_DISTORTION)))
    distortion[views] = _WIDE_DISTORTION
    shift = t - scene.cameras.t.numpy()
    scene.calibrated = scene.calibrated.replace(K=K, t=scene.calibrated.t.numpy() + shift)
    scene.cameras = scene.cameras.replace(K=K, t=t, distortion=distortion)


FAULTS: dict[str, Callable[[SimulatedRig, int], Injection]] = {
    "mirrored": mirror_video,
    "cropped by 50 to 120 px": crop_video,
    "rotated by 4° before the recording": rotate_before_recording,
    "panned by 3° during the recording": rotate_during_recording,
    "early or late by 3 to 29 frames": delay_camera,
    "late by 1 frame at 10 fps": delay_by_one_slow_frame,
    "another frame rate": change_frame_rate,
    "4 to 12 frames dropped": drop_frames,
    "one wide-angle lens without coefficients": omit_one_distortion,
    "all lenses without coefficients": omit_all_distortion,
    "an origin per camera": separate_origins,
}
