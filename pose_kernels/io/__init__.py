"""Readers and writers of calibrations, keypoints and poses."""

from .calibration import Calibration, read_calibration
from .files import InputError
from .keypoints import Keypoints, read_keypoints
from .pose_tracks import PoseTracks
from .poses import check_poses_output, read_poses, write_poses

__all__ = [
    "Calibration",
    "InputError",
    "Keypoints",
    "PoseTracks",
    "check_poses_output",
    "read_calibration",
    "read_keypoints",
    "read_poses",
    "write_poses",
]
