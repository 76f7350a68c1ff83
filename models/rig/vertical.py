"""Estimation of the vertical and the floor.

The calibration's axes and origin are presumed to be level and on the floor. Each axis competes
with every other direction in a posterior over the sphere, from `vertical_evidence`.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.skeleton import COCO17
from pose_kernels.geometry.world import AXES, Direction, intersect_optical_axes

from . import vertical_evidence as evidence
from .sample import nanmean

EMPTY_POSES = np.empty((0, len(COCO17), 3))
_SHOULDERS, _ELBOWS, _WRISTS, _HIPS, _KNEES, _ANKLES = (
    COCO17.get_indices([f"left_{name}", f"right_{name}"])
    for name in ("shoulder", "elbow", "wrist", "hip", "knee", "ankle")
)
_CENTER_OF_MASS_JOINTS = [*_SHOULDERS, *_ELBOWS, *_WRISTS, *_HIPS, *_KNEES, *_ANKLES]
_MASS_FRACTIONS = np.repeat([0.15, 0.025, 0.015, 0.19, 0.08, 0.04], 2)  # shoulders include the head
_MIN_LEG_EXTENSION = 0.9

_DIRECTION_COUNT = 4096  # about 3° apart
_MAX_SAMPLED_POSES, _MAX_INDEPENDENT_POSES = 32, 3
_INDEPENDENT_TRUNKS = 2  # the spread of positions, in trunk lengths, that counts fully
_MAX_RIVAL_PROBABILITY = 0.05
# Directions further than this from a chosen axis, or from a chosen oblique direction, rival it.
_AXIS_TOLERANCE_COSINE, _OBLIQUE_TOLERANCE_COSINE = np.cos(np.radians([15, 35]))
_SNAP_COSINE, _Z_SNAP_COSINE = np.cos(np.radians([8, 12]))  # an axis this close is always kept
_CLUSTER_COSINE, _ERECT_COSINE, _SEATED_COSINE = np.cos(np.radians([30, 45, 60]))
_MAX_CLEARANCE = 0.4  # of hips or the cameras' target above the floor, per camera distance
_CAMERA_FRAME_TOLERANCE = 0.1  # of R, and of the position relative to the rig's size

_ROLL_STD, _STANCE_STD, _TRUNK_STD, _PITCH_STD = np.radians([3, 3, 15, 30])  # each cue's error
_MAX_STANCE_COSINE = np.cos(np.radians(10))  # a stance further from the vertical is a lean
_STANCE_ITERATIONS = 3  # which legs count as standing depends on the estimate
_MAX_MEASURED_ERROR = np.radians(7.5)
_MIN_ERECT_RATIO, _MIN_STANCE_RATIO = 0.2, 0.1

# In metres for an adult.
_ANKLE_HEIGHT, _FLOOR_TOLERANCE = 0.08, 0.15
_MAX_PLATFORM_HEIGHT, _MAX_FLOOR_DEPTH = 1.2, 0.35  # of soles above and below a level origin
_FLOOR_QUANTILE = 0.1


class Vertical(NamedTuple):
    direction: Direction  # as measured
    error: float  # in radians
    axis: Direction | None  # the calibration's axis, unless the evidence is against it
    rival: Direction | None = None  # another vertical that the evidence does not exclude

    def snap_to_axis(self) -> Direction:
        return self.axis or self.direction

    def get_measured_up(self, up: Direction) -> Direction | None:
        """Return `direction` if it is a precise measurement of `up`."""
        is_close = np.dot(up, self.direction) > _Z_SNAP_COSINE
        return self.direction if self.error < _MAX_MEASURED_ERROR and is_close else None


def estimate_vertical(cameras: Cameras | None, poses: NDArray = EMPTY_POSES) -> Vertical:
    """Estimate the vertical.

    Args:
        cameras: one rig. Without it the result is the modal trunk direction, or else z.
        poses: (P, 17, 3) people in the cameras' unit, with NaN for missing joints.
    """
    people = poses[np.isfinite(_compute_trunks(poses)).all(1)]
    if cameras is None:
        return _estimate_from_trunks(_compute_trunks(people))
    ups, posterior = _compute_posterior(cameras, _sample_poses(people))
    is_axis = np.arange(len(ups)) < len(AXES)
    best = posterior[is_axis].argmax()
    if posterior[best] < posterior[~is_axis].sum():
        best = np.where(is_axis, 0, posterior).argmax()
    direction, error = _refine_vertical(cameras, people, ups[best].astype(float))

    axis = tuple(ups[best].tolist()) if is_axis[best] else None
    if axis is None and not _is_camera_frame(cameras):
        nearest = max(AXES.values(), key=direction.dot)
        min_cosine = _Z_SNAP_COSINE if nearest == AXES["z"] else _SNAP_COSINE
        axis = nearest if direction @ nearest > min_cosine else None
    tolerance = _AXIS_TOLERANCE_COSINE if is_axis[best] else _OBLIQUE_TOLERANCE_COSINE
    is_rival = ups @ ups[best] < np.where(is_axis, _AXIS_TOLERANCE_COSINE, tolerance)
    rival = None
    if posterior[is_rival].sum() > _MAX_RIVAL_PROBABILITY:
        rival = tuple(ups[(posterior * is_rival).argmax()].tolist())
    elif axis is None and cameras.num_views < 3:
        # Any two cameras have zero roll about some direction, so the people must confirm it.
        stance = _normalize(np.nansum(_compute_stances(people, direction), 0))
        if stance.any() and stance @ direction < _AXIS_TOLERANCE_COSINE:
            rival = tuple(stance.tolist())
    return Vertical(tuple(direction.tolist()), error, axis, rival)


def estimate_floor(poses: NDArray, up: NDArray, body_scale: float = 1.0) -> float | None:
    """Estimate the floor's height from the lowest level on which people stand.

    Args:
        poses: (P, J, 3) in metres, with NaN for missing joints.
        up: the (3,) unit vertical.
        body_scale: the bodies' size relative to an adult's.

    Returns:
        The height along `up` in metres: exactly 0 if enough soles are near 0, and None if P is 0.
    """
    if not len(poses):
        return None
    soles = np.nanmin(poses @ up, 1) - _ANKLE_HEIGHT * body_scale
    if np.mean(abs(soles) < _FLOOR_TOLERANCE) >= _FLOOR_QUANTILE:
        return 0.0
    lowest = np.quantile(soles, _FLOOR_QUANTILE, method="lower")
    return float(np.median(soles[abs(soles - lowest) < _FLOOR_TOLERANCE]))


def choose_floor(
    poses: NDArray, camera_centers: NDArray, up: Direction, body_scale: float
) -> float | None:
    """Return 0 if the calibration's origin can be on the floor, or else `estimate_floor`.

    Args:
        poses: (P, 17, 3) in metres. Only those with an ankle indicate the floor.
        camera_centers: (V, 3) in metres.
        up: the unit vertical.
        body_scale: the bodies' size relative to an adult's.
    """
    poses = poses[np.isfinite(poses[:, _ANKLES]).any((1, 2))]
    floor = estimate_floor(poses, np.array(up), body_scale)
    if floor is None or up not in AXES.values():
        return floor
    # People may be on a box, a bed or a treadmill, or higher still if a camera is below them.
    lowest_camera = (camera_centers @ up).min()
    is_raised = 0 < lowest_camera < floor
    return 0.0 if is_raised or -_MAX_FLOOR_DEPTH < floor < _MAX_PLATFORM_HEIGHT else floor


def _estimate_from_trunks(trunks: NDArray) -> Vertical:
    if not trunks.any():
        return Vertical(AXES["z"], _TRUNK_STD, AXES["z"])
    neighbors = trunks @ trunks.T > _CLUSTER_COSINE
    mode = _normalize(neighbors[neighbors.sum(1).argmax()] @ trunks)
    axis = next((axis for axis in AXES.values() if mode @ axis > _CLUSTER_COSINE), None)
    return Vertical(tuple(mode.tolist()), _TRUNK_STD, axis)


def _compute_posterior(cameras: Cameras, people: NDArray) -> tuple[NDArray, NDArray]:
    """Return (G, 3) candidate verticals, of which `AXES` are the first, and their probabilities."""
    ups, centers = _make_candidates(), cameras.centers.numpy()
    posterior = evidence.compute_roll_likelihood(cameras, ups)
    center = np.nanmedian(people, (0, 1)) if len(people) else intersect_optical_axes(cameras)
    distances = np.linalg.norm(centers - center, axis=1, keepdims=True).clip(1e-30)
    lowest, elevations = center @ ups.T, -cameras.R[:, 2].numpy() @ ups.T
    if len(people):
        heights = np.fmin.reduce((people - center).astype(ups.dtype) @ ups.T, 1)
        lowest += np.sort(heights, 0)[int(_FLOOR_QUANTILE * len(people))]
        elevations = (centers @ ups.T - lowest) / distances
    # Without feet, the floor is somewhere below the lowest known point.
    clearance = 0 if np.isfinite(people[:, _ANKLES]).any() else _MAX_CLEARANCE
    posterior *= evidence.compute_elevation_likelihood(elevations + clearance / 2)
    if _is_camera_frame(cameras):
        posterior[: len(AXES)] = 0
    else:
        lowest /= np.median(distances)
        floors = np.clip(0, lowest - clearance, lowest)
        posterior *= evidence.compute_prior(ups) * evidence.compute_origin_odds(floors, ups)

    if len(people):
        trunks = _compute_trunks(people)
        stances = _compute_stance_candidates(people, trunks)
        sample_count = _count_independent_poses(people)
        posterior *= evidence.compute_posture_likelihood(stances, trunks, sample_count, ups)
    return ups, posterior / posterior.sum()


def _count_independent_poses(people: NDArray) -> float:
    """A person who leans stays in one position, with one heading. Other poses are independent."""
    hips, shoulders = nanmean(people[:, _HIPS], 1), people[:, _SHOULDERS]
    across = _normalize(shoulders[:, 0] - shoulders[:, 1])
    heading_variance = np.nan_to_num(1 - np.square(nanmean(across, 0)).sum())
    trunk_length = np.median(np.linalg.norm(nanmean(shoulders, 1) - hips, axis=1))
    position_variance = hips.var(0).sum() / max(_INDEPENDENT_TRUNKS * trunk_length, 1e-30) ** 2
    variance = min(heading_variance + position_variance, 1)
    return min(1 + (_MAX_INDEPENDENT_POSES - 1) * variance, len(people))


@cache
def _make_candidates() -> NDArray:
    """Return `AXES`, followed by a Fibonacci lattice on the sphere."""
    index = np.arange(_DIRECTION_COUNT)
    z = 1 - (2 * index + 1) / _DIRECTION_COUNT
    xy = np.sqrt(1 - z * z) * np.exp(1j * np.pi * (3 - np.sqrt(5)) * index)
    return np.concatenate([[*AXES.values()], np.stack([xy.real, xy.imag, z], 1)], dtype=np.float32)


def _sample_poses(poses: NDArray) -> NDArray:
    return poses[np.linspace(0, len(poses) - 1, min(len(poses), _MAX_SAMPLED_POSES)).astype(int)]


def _is_camera_frame(cameras: Cameras) -> bool:
    """Whether the world's axes are a camera's, and so level only by chance.

    Bundle adjustment moves the reference camera slightly, but leaves it near the origin.
    """
    rotation_error = abs(cameras.R.numpy() - np.eye(3)).max((1, 2))
    distances = np.linalg.norm(cameras.centers.numpy(), axis=1)
    is_at_origin = distances < _CAMERA_FRAME_TOLERANCE * distances.max()
    return bool((rotation_error < np.where(is_at_origin, _CAMERA_FRAME_TOLERANCE, 1e-6)).any())


def _refine_vertical(cameras: Cameras, people: NDArray, up: NDArray) -> tuple[NDArray, float]:
    """Return the direction near `up` that fits the cameras' roll and the people, and its error."""
    right, down, _ = cameras.R.numpy().swapaxes(0, 1)
    is_portrait = abs(right @ up) > abs(down @ up)
    horizontal = np.where(is_portrait[:, None], down, right)
    stances = _compute_stances(people, up)
    for _ in range(_STANCE_ITERATIONS):
        stances = _compute_stances(people, _normalize(np.nansum(stances, 0) + 1e-6 * up))
    stances = stances[np.isfinite(stances[:, 0])]
    trunks = _compute_trunks(people)
    erect = trunks[trunks @ up > _ERECT_COSINE]
    if len(stances) > _MIN_STANCE_RATIO * len(people):
        if _normalize(stances.sum(0)) @ up > _MAX_STANCE_COSINE:
            prior_std = _STANCE_STD * np.sqrt(1 + 3 / len(stances))
            return _fit_to_roll(horizontal, stances.sum(0), prior_std, 2 * _ROLL_STD)
    elif len(erect) > _MIN_ERECT_RATIO * len(people):
        return _fit_to_roll(horizontal, erect.sum(0), _TRUNK_STD, 2 * _ROLL_STD)
    return _fit_to_roll(horizontal, up, _PITCH_STD, _ROLL_STD)


def _fit_to_roll(
    right: NDArray, prior: NDArray, prior_std: float, roll_std: float
) -> tuple[NDArray, float]:
    """Return the direction near `prior` that minimizes the cameras' roll, and its error.

    A camera with a large roll is down-weighted, since it was not meant to be level.
    """
    up = prior = _normalize(prior)
    precision = (np.eye(3) - np.outer(prior, prior)) / prior_std**2
    for up_std in (prior_std, prior_std / 2, 0, 0):
        weights = 1 / (1 + (right @ up) ** 2 / (roll_std**2 + up_std**2) / 4) ** 2
        values, vectors = np.linalg.eigh(precision + (right.T * weights) @ right / roll_std**2)
        up = vectors[:, 0] * np.copysign(1, vectors[:, 0] @ prior)
    return up, max(values[1] - values[0], 1e-9) ** -0.5


def _compute_trunks(poses: NDArray) -> NDArray:
    return _normalize(nanmean(poses[:, _SHOULDERS], 1) - nanmean(poses[:, _HIPS], 1))


def _compute_stance_candidates(poses: NDArray, trunks: NDArray) -> NDArray:
    """Return (3, P, 3) stances without a known vertical: on either of two spread legs, or on both.

    They are NaN for a pose with no straight leg, or that sits with its legs stretched out.
    """
    legs = _normalize(poses[:, _HIPS] - poses[:, _ANKLES]).swapaxes(0, 1)
    between = _normalize(np.nansum(legs, 0))
    is_spread = (legs[0] * legs[1]).sum(-1, keepdims=True) < _ERECT_COSINE
    supports = np.stack([between, *np.where(is_spread, legs, between)])
    stances = np.stack([_compute_stances(poses, support) for support in supports])
    stances[(supports * trunks).sum(-1) < _SEATED_COSINE] = np.nan
    return np.where(np.isnan(stances), _normalize(nanmean(stances, 0)), stances)


def _compute_stances(poses: NDArray, up: NDArray) -> NDArray:
    """Return (P, 3) directions from the feet to the center of mass.

    They are NaN unless a leg is straight and near `up`, which is (3,) or one per pose.
    """
    up = np.broadcast_to(up, (len(poses), 3))[:, None]
    hips, knees, ankles = poses[:, _HIPS], poses[:, _KNEES], poses[:, _ANKLES]
    legs = np.linalg.norm(hips - knees, axis=-1) + np.linalg.norm(knees - ankles, axis=-1)
    straight = np.linalg.norm(hips - ankles, axis=-1) > _MIN_LEG_EXTENSION * legs
    standing = (straight & ((_normalize(hips - ankles) * up).sum(-1) > _ERECT_COSINE)).any(1)
    ankles, joints = ankles[standing], poses[standing][:, _CENTER_OF_MASS_JOINTS]
    heights = (ankles * up[standing]).sum(-1) / nanmean(legs[standing])[:, None]
    heights = np.nan_to_num(heights, nan=np.inf)
    load = np.exp(10 * (heights.min(1, keepdims=True) - heights))[..., None]  # less on a high foot
    masses = _MASS_FRACTIONS[:, None] * np.isfinite(joints)
    centers = np.nansum(masses * joints, 1) / masses.sum(1)
    stances = np.full((len(poses), 3), np.nan)
    stances[standing] = _normalize(centers - np.nansum(load * ankles, 1) / load.sum(1))
    return stances


def _normalize(vectors: NDArray) -> NDArray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-30)
