"""The calibration check: consistency with the keypoints, fault diagnosis and world estimation."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.world import UNITS, Direction, World
from pose_kernels.io import Calibration, InputError, Keypoints

from . import consistency, units
from .causes import CauseSearch
from .sample import FrameSampler, View, compute_pair_scores, format_cameras, nanmedian
from .vertical import EMPTY_POSES, estimate_vertical
from .world_estimation import estimate_world

_COMPARISON_BUDGET = 12_000  # detection pairs per pass, over all camera pairs
_MAX_RAY_DISTANCE = 0.05  # metres at adult scale; accurate rigs have 0.01 to 0.025
_MIN_MATCHED_RATIO = 0.1


class CameraFit(NamedTuple):
    """One camera's statistics on the sampled frames."""

    name: str
    detections: int
    matched: int  # the detections that match another camera's
    pixels: float  # the median reprojection error, NaN without a match
    distance: float  # the median from ray to joint, in metres


class RigReport(NamedTuple):
    """The result of `check_rig`."""

    fault: str | None  # why the poses would be wrong
    warnings: list[str]
    world: World  # unreliable if there is a fault
    cameras: Cameras  # those paired with keypoints, in the calibration's unit
    fits: list[CameraFit]
    poses: NDArray  # (P, J, 3) in the sampled frames, in metres, with NaN for missing joints


def check_rig(
    calibration: Calibration,
    keypoints: Keypoints,
    unit: float | None = None,
    up: Direction | None = None,
) -> RigReport:
    """Check a calibration against its keypoints, over the whole recording.

    Args:
        calibration: from `read_calibration`.
        keypoints: from `read_keypoints`, for two or more of its cameras.
        unit: metres per unit of the calibration; estimated by default.
        up: the unit vertical in the calibration's axes; estimated by default.

    Returns:
        The report. A fault is returned in it, not raised.
    """
    names = keypoints.views
    cameras = calibration.cameras.select([calibration.names.index(name) for name in names])
    sampler = FrameSampler(cameras.to(torch.float64), keypoints)
    pair_count = len(names) * (len(names) - 1) / 2
    rows = sampler.sample_rows(_COMPARISON_BUDGET / pair_count, 8, 32 if pair_count > 3 else 64)
    if not len(rows):
        return _make_empty_report(sampler, unit or _guess_unit(sampler.cameras, calibration), up)

    views = sampler.extract_views(rows)
    if not calibration.sized:
        views = [_expand_image_size(view) for view in views]
    sizes = torch.cat([view.camera.image_size for view in views])
    cameras = sampler.cameras.replace(image_size=sizes)
    pair_scores = compute_pair_scores(views)
    linked, body_size = consistency.find_overlaps(views, pair_scores)
    if not body_size > 0:  # chance intersections do not measure the bodies
        body_size = 1 / (unit or _guess_unit(cameras, calibration))
    sample, world, ambiguities, warnings = estimate_world(
        cameras, views, body_size, keypoints.skeleton.is_human, calibration.unit, unit, up
    )

    body_size = world.body / world.unit
    faults = (
        CauseSearch(sampler, views, pair_scores).find_faults()
        or consistency.check_image_bounds(views, names)
        or consistency.check_epipolar_consistency(pair_scores, linked, sample, body_size)
        or consistency.find_inconsistent_cameras(views, names, linked, sample)
        or ambiguities[:1]
    )
    fits = [
        CameraFit(
            name,
            detections=int(views[index].rays.present.sum()),
            matched=int(sample.view_mask[:, index].sum()),
            pixels=nanmedian(sample.reprojection_error[:, index]),
            distance=world.unit * nanmedian(sample.ray_distance[:, index]),
        )
        for index, name in enumerate(names)
    ]
    warnings += _collect_warnings(fits, sampler, world)
    poses = world.unit * sample.poses
    return RigReport("; ".join(faults) or None, warnings, world, cameras, fits, poses)


def _expand_image_size(view: View) -> View:
    """Enlarge a guessed image size to contain the confident keypoints."""
    extent = np.ceil(view.confident_pixels.max(0, initial=0)) + 1
    size = np.maximum(view.camera.image_size.numpy(), extent)
    return View(view.camera.replace(image_size=size), view.points)


def _collect_warnings(fits: list[CameraFit], sampler: FrameSampler, world: World) -> Iterator[str]:
    max_distance = _MAX_RAY_DISTANCE if len(fits) > 2 else consistency.CHANCE_RAY_DISTANCE
    for fit, occupied in zip(fits, sampler.occupied.T, strict=True):
        camera = f"camera {fit.name!r}"
        if not occupied.any():
            yield f"{camera} has no detections"
        elif fit.matched <= _MIN_MATCHED_RATIO * fit.detections:
            yield f"{camera} has only {fit.matched} of {fit.detections} detections matched"
        elif fit.distance > max_distance / world.estimator_scale:
            yield f"{camera} is imprecise: its rays pass {1000 * fit.distance:.0f} mm from joints"


def _guess_unit(cameras: Cameras, calibration: Calibration) -> float:
    """Return a unit without raising, for when no pose depends on it."""
    try:
        return units.infer_unit_from_cameras(cameras, calibration.unit)
    except InputError:
        return UNITS[calibration.unit or "m"]


def _make_empty_report(sampler: FrameSampler, unit: float, up: Direction | None) -> RigReport:
    """An empty recording is valid, but detections that no second camera confirms are a fault."""
    world = World(unit, up or estimate_vertical(sampler.cameras).snap_to_axis())
    fits = [CameraFit(name, 0, 0, np.nan, np.nan) for name in sampler.names]
    message = "no frame has detections in two cameras"
    if len(active := np.flatnonzero(sampler.occupied.any(0))):
        fault = f"{message}, though {format_cameras(sampler.names, active)} detected people"
        return RigReport(fault, [], world, sampler.cameras, fits, EMPTY_POSES)
    return RigReport(None, [message], world, sampler.cameras, fits, EMPTY_POSES)
