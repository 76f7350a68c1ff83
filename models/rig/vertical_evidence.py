"""The likelihood of each candidate vertical, given the cameras and the subjects.

Every cue has an ordinary exception: cameras hang upside down or stand in portrait orientation,
and people lean, lie or do handstands. An exception tends to hold for a whole recording, so each
likelihood is a mixture of such scenarios, and many cameras or poses count as only a few.

`ups` always denotes (G, 3) unit vectors, and a likelihood has the shape (G,).
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.world import AXES

# OpenCV's axes on a floor or wall give -z or -y. The rest is oblique, often a tilted axis.
_AXIS_PRIORS = {"x": 0.01, "-x": 0.01, "y": 0.06, "-y": 0.09, "z": 0.5, "-z": 0.08}
_TILT_STD = np.radians(30)
_MAX_ROLL_SAMPLES, _MAX_ELEVATION_SAMPLES = 5, 3  # the cameras that count as independent
_LEVEL_ROLL_STD, _CARELESS_ROLL_STD, _UNLEVELED_ROLL_STD = np.radians([2.5, 8, 18])
# The roll of a camera that looks straight down along an axis is arbitrary, but the others
# are then horizontal in its image, which is no evidence that one of them is the vertical.
_OVERHEAD_COSINE, _OVERHEAD_ROLL_DENSITY = np.cos(np.radians(35)), 5.0
_ELEVATION_MEAN, _ELEVATION_STD, _MIN_ELEVATION = 0.35, 0.22, -0.03  # sines, from the floor
_STANCE_STD, _TRUNK_STD, _BENT_STD, _LEAN_STD, _LYING_STD = np.radians([5, 20, 50, 25, 15])
_ALIGNED_BED_ODDS = 3.0
_UNIFORM_DENSITY = 1 / (4 * np.pi)
# The floor's height above the calibration's origin, relative to the cameras' distance.
_FLOOR_TOLERANCE, _MAX_PLATFORM_HEIGHT = 0.05, 0.35
_FLOOR_ODDS, _PLATFORM_ODDS, _OTHER_ODDS = 5.0, 1.5, 0.4


def compute_prior(ups: NDArray) -> NDArray:
    """Return the prior in a frame that was meant to be level. `ups` are `AXES`, then a lattice."""
    axis_priors = np.array([_AXIS_PRIORS[name] for name in AXES])
    tilted = _compute_fisher_density(ups[len(AXES) :] @ ups[: len(AXES)].T, _TILT_STD) @ axis_priors
    oblique = tilted + _UNIFORM_DENSITY
    return np.concatenate([axis_priors, (1 - axis_priors.sum()) * oblique / oblique.sum()])


def compute_roll_likelihood(cameras: Cameras, ups: NDArray) -> NDArray:
    """Most cameras are mounted level. Some are turned by a multiple of 90°."""
    right, down, forward = cameras.R.numpy().astype(ups.dtype).swapaxes(0, 1) @ ups.T
    roll = np.arctan2(right, -down)
    # An error in a camera's orientation changes its roll more, the more steeply it looks.
    level_part = np.hypot(right, down).clip(0.3)

    def compute_density(angle: NDArray, std: float) -> NDArray:
        return _compute_normal_density(angle, std / level_part)

    offset = (roll + np.pi / 4) % (np.pi / 2) - np.pi / 4  # from the nearest quarter turn
    mounted = 0.8 * compute_density(offset, _LEVEL_ROLL_STD)
    mounted += 0.2 * compute_density(offset, _CARELESS_ROLL_STD)
    is_upright, is_hung = abs(roll) < np.pi / 4, abs(roll) > 3 * np.pi / 4
    uniform = 1 / (2 * np.pi)
    scenarios = [
        (0.72, np.where(is_upright, 0.91, 0.03) * mounted),
        (0.04, np.where(is_hung, 0.91, 0.03) * mounted),
        (0.05, np.where(is_upright | is_hung, 0.05, 0.45) * mounted),
        (0.15, compute_density(roll, _UNLEVELED_ROLL_STD)),
        (0.04, np.full_like(roll, uniform)),
    ]
    is_overhead = (forward < -_OVERHEAD_COSINE) & _is_axis(ups)
    densities = (
        (prior, np.where(is_overhead, _OVERHEAD_ROLL_DENSITY, density + 0.02 * uniform))
        for prior, density in scenarios
    )
    return _mix_scenarios(densities, min(cameras.num_views, _MAX_ROLL_SAMPLES))


def compute_elevation_likelihood(elevations: NDArray) -> NDArray:
    """Cameras are above the floor. `elevations` are the (V, G) sines of their angles above it."""
    above = 0.7 * _compute_normal_density(elevations - _ELEVATION_MEAN, _ELEVATION_STD) + 0.3
    scenarios = [
        (0.97, np.where(elevations > _MIN_ELEVATION, above, 0.03)),
        (0.03, np.full_like(elevations, 0.5)),  # a stage, a climbing wall or a glass floor
    ]
    return _mix_scenarios(scenarios, min(len(elevations), _MAX_ELEVATION_SAMPLES))


def compute_origin_odds(heights: NDArray, ups: NDArray) -> NDArray:
    """A level world's origin is usually on the floor, and an oblique world's less often.

    `heights` are the floor's along `ups`, per camera distance.
    """
    conditions = [abs(heights) < _FLOOR_TOLERANCE, (heights > 0) & (heights < _MAX_PLATFORM_HEIGHT)]
    odds = np.select(conditions, [_FLOOR_ODDS, _PLATFORM_ODDS], _OTHER_ODDS)
    return np.where(_is_axis(ups), odds, np.sqrt(odds))


def compute_posture_likelihood(
    stances: NDArray, trunks: NDArray, sample_count: float, ups: NDArray
) -> NDArray:
    """Most people are upright.

    Args:
        stances: (K, P, 3) alternative directions from the feet to the center of mass, or NaN.
        trunks: (P, 3) directions from the hips to the shoulders.
        sample_count: the number of poses that count as independent.
        ups: see the module's docstring.
    """
    is_straight = np.isfinite(stances[0, :, :1])
    cosines = np.where(is_straight, stances, trunks).astype(ups.dtype) @ ups.T
    narrow_std = np.where(is_straight, _STANCE_STD, _TRUNK_STD).astype(ups.dtype)
    wide_std = np.where(is_straight, _TRUNK_STD, _BENT_STD).astype(ups.dtype)

    def compute_upright_density(cosines: NDArray) -> NDArray:
        narrow, wide = (_compute_fisher_density(cosines, std) for std in (narrow_std, wide_std))
        return 0.75 * narrow + 0.25 * wide

    # A bed or mat is often parallel to a horizontal axis, which is thus no coincidence.
    lying_odds = np.where(_is_axis(ups), _ALIGNED_BED_ODDS, 1) ** (1 / sample_count)
    scenarios = [
        (0.74, compute_upright_density(cosines)),
        (0.10, _compute_fisher_density(cosines, _LEAN_STD)),
        (0.15, _compute_normal_density(cosines, _LYING_STD) / (2 * np.pi) * lying_odds),
        (0.01 / sample_count**2, compute_upright_density(-cosines)),  # few walk on their hands
    ]
    robust = ((prior, 0.9 * x.mean(0) + 0.1 * _UNIFORM_DENSITY) for prior, x in scenarios)
    return _mix_scenarios(robust, sample_count)


def _is_axis(ups: NDArray) -> NDArray:
    return abs(ups).max(1) == 1


def _mix_scenarios(scenarios: Iterable[tuple[float, NDArray]], sample_count: float) -> NDArray:
    """Sum over each scenario's prior and (N, G) densities, which count as `sample_count` draws."""
    terms = [prior * np.exp(sample_count * np.log(density).mean(0)) for prior, density in scenarios]
    return np.sum(terms, 0, float)


def _compute_normal_density(values: NDArray, std: float | NDArray) -> NDArray:
    return np.exp(-0.5 * np.square(values / std)) / (np.sqrt(2 * np.pi) * std)


def _compute_fisher_density(cosines: NDArray, std: float | NDArray) -> NDArray:
    """Return the von Mises-Fisher density on the sphere, for an angular `std` in radians."""
    return np.exp((cosines - 1) / std**2) / (2 * np.pi * std**2)
