"""Estimation of a calibration's `World` from sampled keypoints."""

from collections.abc import Sequence

import numpy as np

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.rays import MIN_SHARED_JOINTS
from pose_kernels.geometry.world import Direction, World, format_direction, intersect_optical_axes
from pose_kernels.io import InputError

from . import units
from .sample import View
from .triangulated_sample import TriangulatedSample
from .vertical import EMPTY_POSES, Vertical, choose_floor, estimate_vertical

_MAX_SCALE_ERROR = 1.25
_MIN_LANDMARK_SIZE_PIXELS = 100  # a few landmarks may be much closer together than they move
_MIN_UP_COSINE = np.cos(np.radians(30))


def estimate_world(
    cameras: Cameras,
    views: Sequence[View],
    body_size: float,
    is_human: bool,
    format_unit: str | None,
    unit: float | None,
    up: Direction | None,
) -> tuple[TriangulatedSample, World, list[str], list[str]]:
    """Return the sample, the world, its ambiguities and warnings, given a rough `body_size`.

    The rough size is wrong for children and for partial bodies. If the refined one differs by
    `_MAX_SCALE_ERROR`, the sample is triangulated again at the scale that the estimator will use.
    """
    if views[0].points.shape[2] < MIN_SHARED_JOINTS:
        body_size = max(body_size, _MIN_LANDMARK_SIZE_PIXELS * _compute_pixel_size(cameras))
    ambiguities, limb_ratio, scale = [], None, 1 / body_size
    sample = TriangulatedSample.from_views(cameras, views, scale)
    if is_human:
        well_observed = sample.select_well_observed()
        limb_ratio = units.estimate_limb_ratio(well_observed.poses)
        is_human = not limb_ratio < units.MIN_HUMAN_LIMB_RATIO
        if is_human and (size := units.estimate_body_size(well_observed, cameras)) > 0:
            body_size = size
    try:
        unit = units.infer_unit_from_bodies(body_size, limb_ratio, unit, format_unit)
    except InputError as error:
        ambiguities, unit = [str(error)], unit or 1 / body_size
    body_scale = unit * body_size
    refined_scale = unit * World(body=body_scale).estimator_scale
    if not 1 / _MAX_SCALE_ERROR < refined_scale / scale < _MAX_SCALE_ERROR:
        sample = TriangulatedSample.from_views(cameras, views, refined_scale)

    poses = sample.select_well_observed().poses if is_human else EMPTY_POSES
    vertical = estimate_vertical(cameras, poses)
    warnings: list[str] = []
    if up is None and vertical.rival:
        # No network is run on an animal, so its poses do not depend on the vertical.
        (ambiguities if is_human else warnings).append(_describe_ambiguity(vertical))
    elif (
        up and len(poses) and not vertical.rival and np.dot(up, vertical.direction) < _MIN_UP_COSINE
    ):
        given, estimated = map(format_direction, (up, vertical.snap_to_axis()))
        warnings.append(f"`up` is {given}, but the estimated vertical is {estimated}")
    up, centers = up or vertical.snap_to_axis(), unit * cameras.centers.numpy()
    floor = choose_floor(unit * poses, centers, up, body_scale)
    world = World(unit, up, floor, body_scale, vertical.get_measured_up(up), is_human)
    return sample, world, ambiguities, warnings


def _compute_pixel_size(cameras: Cameras) -> float:
    """Return the typical length of a pixel at the cameras' target, in the calibration's unit."""
    distances = np.linalg.norm(cameras.centers.numpy() - intersect_optical_axes(cameras), axis=1)
    return float(np.median(distances / abs(cameras.K[:, 1, 1].numpy())))


def _describe_ambiguity(vertical: Vertical) -> str:
    assert vertical.rival is not None
    first, second = map(format_direction, (vertical.snap_to_axis(), vertical.rival))
    return (
        f"the vertical is ambiguous: the cameras and the poses allow both {first} and {second} "
        "in the calibration's axes. Pass `up`"
    )
