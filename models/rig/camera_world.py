"""World estimation for a calibration without keypoints."""

import torch

from pose_kernels.geometry.world import Direction, World, intersect_optical_axes
from pose_kernels.io import Calibration

from .units import infer_unit_from_cameras
from .vertical import estimate_vertical

# The height in metres at which the optical axes intersect.
_MIN_TARGET_HEIGHT, _TYPICAL_TARGET_HEIGHT, _MAX_TARGET_HEIGHT = -0.5, 0.9, 2.0


def world_from_cameras(
    calibration: Calibration, unit: float | None = None, up: Direction | None = None
) -> World:
    """Estimate the world from the rig's size, roll and optical axes. `check_rig` is more accurate.

    Args:
        calibration: from `read_calibration`.
        unit: metres per unit of the calibration; estimated by default.
        up: the unit vertical in the calibration's axes; estimated by default.

    Raises:
        InputError: if `unit` is not given and is ambiguous.
    """
    cameras = calibration.cameras.to(torch.float64)
    unit = unit or infer_unit_from_cameras(cameras, calibration.unit)
    up = up or estimate_vertical(cameras).snap_to_axis()
    height = float(unit * intersect_optical_axes(cameras) @ up)
    is_plausible = _MIN_TARGET_HEIGHT < height < _MAX_TARGET_HEIGHT
    return World(unit, up, 0.0 if is_plausible else height - _TYPICAL_TARGET_HEIGHT)
