"""Calibration checks, and estimation of a calibration's unit, vertical and floor."""

from pose_kernels.geometry.world import World

from .camera_world import world_from_cameras
from .diagnosis import CameraFit, RigReport, check_rig

__all__ = ["CameraFit", "RigReport", "World", "check_rig", "world_from_cameras"]
