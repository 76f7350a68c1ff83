"""A robust bundle adjustment, which yields the likelihood of any correction to the cameras.

All parameters of all cameras are fitted at once. What remains is the detector's own noise, and it
identifies the outliers whatever the fault. The likelihood is then linearized, with the joints
eliminated by their Schur complement, so that comparing hypotheses needs no further fit.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pose_kernels.geometry import Skeleton

from .bones import Bones, remove_proportions
from .correspondences import Correspondences, Triangulation
from .epipolar import MAX_MATCH_RESIDUAL, MIN_NOISE, average_residuals
from .sample import View

# A camera's K parameters. Rotation and translation are in its axes; the shift is the principal
# point's, in focal lengths; the radial terms are those of θ³ and θ⁵, for a ray's angle θ.
PAN_TILT, ROLL, TRANSLATION, SHIFT, ZOOM, RADIAL = [0, 1], [2], [3, 4, 5], [6, 7], [8], [9, 10]
PARAMETER_COUNT = 11

# The parameters' standard deviations in a usable calibration, and with a fault. The translation is
# in distances to the people. The `_POINTING` ones are per image diagonal in focal lengths.
_GROUP_SIZES = [len(group) for group in (PAN_TILT, ROLL, TRANSLATION, SHIFT, ZOOM, RADIAL)]
_USABLE_STDS = np.repeat([0.004, 0.006, 0.002, 0.001, 0.01, 0.015], _GROUP_SIZES)
_FAULT_STDS = np.repeat([0.05, 0.05, 0.07, 0.05, 0.15, 0.3], _GROUP_SIZES)
_POINTING, _MAX_DIAGONAL = PAN_TILT + TRANSLATION + SHIFT, 1.6
_MAX_RELATIVE_DISTANCE = 1.5  # to the people, in spreads of the cameras
_MAX_MATCH_COST = 2 * MAX_MATCH_RESIDUAL
_MAX_POSES_PER_CAMERA = 48
_ITERATION_COUNT = 4
_DAMPING = 1e-5  # for a joint between two opposite cameras, whose depth is undetermined
_OUTLIER_MEDIANS = 3  # the residual at which a ray's weight is a quarter, in its camera's medians
# A detector repeats its errors on a person who has not moved. So poses whose joints are within
# this distance, in body radii, count as one observation, and a camera has at most so many.
_MIN_POSE_DISTANCE, _MAX_OBSERVATIONS = 0.25, 32
_MIN_OBSERVATIONS, _MAX_CONFIRMED_RATIO = 2.5, 0.15  # for a gross fault
_MAX_VIEWS_FOR_BONES = 4  # more cameras constrain each other in all directions
_BONE_STD = 0.06  # of a log length: the people's proportions, and the detector's view dependence
_MAX_BONE_NOISE = 0.18  # noisier lengths are biased, and would favor any compression of depth


class Adjustment(NamedTuple):
    """The log likelihood `gradient · θ - θ · information · θ / 2` of the (V K,) parameters θ."""

    information: NDArray  # (V K, V K)
    gradient: NDArray  # (V K,)
    stds: NDArray  # (V, K): the parameters' standard deviations in a usable calibration
    fault_stds: NDArray  # (V, K)
    effects: NDArray  # (V, K, K): θ · effects · θ is the rays' mean squared shift in body radii
    allows_gross_fault: NDArray  # (V,): false matches could not explain a large correction
    noise: float  # the median residual after the fit, in body radii

    @classmethod
    def from_views(
        cls, views: Sequence[View], partners: Sequence[Sequence[int]], skeleton: Skeleton
    ) -> Self | None:
        """Fit the cameras to their keypoints. Return None if no detections match."""
        matched = Correspondences.from_views(views, partners, range(len(views)))
        matched = matched.select_matches(_MAX_MATCH_COST)
        if not len(matched.rows):
            return None
        max_count = _MAX_POSES_PER_CAMERA * len(views) // matched.views.shape[1]
        # A fixed permutation: an even stride would select the same frames for every anchor.
        kept = np.random.default_rng(0).permutation(len(matched.rows))[:max_count]
        problem = _Problem(views, matched.select_rows(kept), skeleton)
        scales = np.ones((len(views), PARAMETER_COUNT))
        for scale, camera in zip(scales, (view.camera for view in views), strict=True):
            diagonal = camera.image_size[0].norm() / camera.K[0, 1, 1].abs()
            scale[_POINTING] = min(float(diagonal), _MAX_DIAGONAL)
        # With a short baseline, a translation that is small next to the distance rescales the rig.
        scales[:, TRANSLATION] *= min(1, _MAX_RELATIVE_DISTANCE / problem.distance)
        precision = np.diag((scales * _FAULT_STDS).ravel() ** -2)
        parameters = np.zeros(scales.size)
        for _ in range(_ITERATION_COUNT):
            information, gradient = problem.linearize(parameters)
            parameters = np.linalg.solve(information + precision, gradient)
        stds = scales * _USABLE_STDS, scales * _FAULT_STDS
        return cls(
            information,
            gradient,
            *stds,
            problem.compute_effects(),
            problem.allows_gross_fault,
            problem.noise,
        )


class _Problem:
    """The state of the iteration: the rays' robust `weights`, the `poses` and the `noise`."""

    def __init__(self, views: Sequence[View], matched: Correspondences, skeleton: Skeleton) -> None:
        # The Schur complement cancels nearly all of the information, so it needs float64.
        directions = matched.directions.astype(float)
        directions /= np.linalg.norm(directions, axis=-1, keepdims=True).clip(1e-9)
        matched = matched._replace(
            origins=matched.origins.astype(float),
            directions=directions,
            weights=matched.weights.astype(float),
        )
        self.matched, self.skeleton, self.view_count = matched, skeleton, len(views)
        self.axes = np.stack([view.camera.R[0].numpy() for view in views])
        self.fields = _compute_ray_derivatives(matched.directions, self.axes[matched.views])
        self.pose_weights = _compute_pose_weights(matched)
        self.weights, self.noise = matched.weights, np.inf
        self.poses = matched.triangulate_robustly()
        self.distance = np.median(abs(self.poses.depths[matched.weights > 0]))
        observed = matched.weights.any(-1)
        fits = average_residuals(self.poses.residuals, matched.weights) < MAX_MATCH_RESIDUAL
        is_confirmed = fits & (fits.sum(1, keepdims=True) >= 3)
        totals = [np.bincount(matched.views[x], None, len(views)) for x in (is_confirmed, observed)]
        # A gross fault spoils every pose, and a single pose resembles some other person's.
        weights = self.pose_weights[observed.nonzero()[0]]
        is_varied = np.bincount(matched.views[observed], weights, len(views)) >= _MIN_OBSERVATIONS
        self.allows_gross_fault = is_varied & (totals[0] <= _MAX_CONFIRMED_RATIO * totals[1])

    def linearize(self, parameters: NDArray) -> tuple[NDArray, NDArray]:
        """Reweight the rays at `parameters`. Return the information, and the gradient at θ = 0."""
        matched = self._correct_rays(parameters)
        self._update_weights(matched.triangulate_robustly())
        self.poses = matched.triangulate(self.weights)
        # Derivatives at the observed rays would correlate with the noise, and favor shrinking it.
        fitted = self.poses.points[:, None] - matched.origins
        fitted /= np.linalg.norm(fitted, axis=-1, keepdims=True).clip(1e-9)
        self.jacobian = self._compute_jacobian(fitted, fitted - matched.directions)

        by_joint = fitted.swapaxes(1, 2)
        outer = (self.weights.mT[..., None] * by_joint).mT @ by_joint
        normal = ((1 + _DAMPING) * self.weights.sum(1) + 1e-9)[..., None, None] * np.eye(3) - outer
        covariance = np.linalg.inv(normal)  # (P, J, 3, 3) of the joints, for unit noise
        weighted = self.weights[..., None, None] * self.jacobian
        coupling = weighted.transpose(0, 2, 3, 1, 4).reshape(*normal.shape[:3], -1)
        joint_jacobian = covariance @ coupling  # (P, J, 3, S K)

        # Each pose's normal equations for its S cameras, with its joints eliminated.
        pose_count, width, _ = self.weights.shape
        blocks = -_flatten_joints(coupling).mT @ _flatten_joints(joint_jacobian)
        blocks = blocks.reshape(pose_count, width, PARAMETER_COUNT, width, -1).swapaxes(2, 3)
        diagonal = _flatten_joints(weighted).mT @ _flatten_joints(self.jacobian)
        blocks[:, range(width), range(width)] += diagonal
        offsets = self.poses.offsets - np.vecdot(self.poses.offsets, fitted)[..., None] * fitted
        slopes = (offsets.reshape(pose_count, width, 1, -1) @ _flatten_joints(weighted))[:, :, 0]
        joint_slopes = (self.weights[..., None] * offsets).sum(1).reshape(pose_count, 1, -1)
        slopes -= (joint_slopes @ _flatten_joints(joint_jacobian)).reshape(slopes.shape)

        information, gradient = self._sum_poses(blocks, slopes)
        if self.view_count <= _MAX_VIEWS_FOR_BONES and self.skeleton.bones:
            bone_information, bone_gradient = self._linearize_bones(joint_jacobian, covariance)
            information, gradient = information + bone_information, gradient + bone_gradient
        return information, gradient + information @ parameters

    def compute_effects(self) -> NDArray:
        weights = self.weights * self.pose_weights[:, None, None]
        flat = (np.sqrt(weights)[..., None, None] * self.jacobian).reshape(
            weights[..., 0].size, -1, PARAMETER_COUNT
        )
        effects = np.zeros((self.view_count, PARAMETER_COUNT, PARAMETER_COUNT))
        np.add.at(effects, self.matched.views.ravel(), flat.mT @ flat)
        totals = np.bincount(self.matched.views.ravel(), weights.sum(-1).ravel(), self.view_count)
        return effects / totals.clip(1e-9)[:, None, None]

    def _sum_poses(self, blocks: NDArray, slopes: NDArray) -> tuple[NDArray, NDArray]:
        """Scatter (P, S, S, K, K) `blocks` and (P, S, K) `slopes` to the cameras' parameters."""
        scales, anchors = self.pose_weights / self.noise**2, self.matched.views[:, 0]
        information = np.zeros((self.view_count, self.view_count, *blocks.shape[-2:]))
        gradient = np.zeros((self.view_count, PARAMETER_COUNT))
        for anchor in np.unique(anchors):  # all its poses have the same partners
            rows = anchors == anchor
            views, weights = self.matched.views[rows.argmax()], scales[rows]
            np.add.at(information, np.ix_(views, views), np.tensordot(weights, blocks[rows], 1))
            np.add.at(gradient, views, -np.tensordot(weights, slopes[rows], 1))
        return information.swapaxes(1, 2).reshape(gradient.size, -1), gradient.ravel()

    def _correct_rays(self, parameters: NDArray) -> Correspondences:
        matched = self.matched
        values = parameters.reshape(self.view_count, -1)
        directions = matched.directions + np.einsum(
            "psjck,psk->psjc", self.fields, values[matched.views]
        )
        directions /= np.linalg.norm(directions, axis=-1, keepdims=True).clip(1e-9)
        shifts = self.distance * np.einsum("vkc,vk->vc", self.axes, values[:, TRANSLATION])
        return matched._replace(
            directions=directions, origins=matched.origins + shifts[matched.views, None]
        )

    def _update_weights(self, poses: Triangulation) -> None:
        """The scale is per camera, so that a faulty camera's rays are not all outliers."""
        views, observed = self.matched.views, self.matched.weights > 0
        medians = np.ones(self.view_count)
        for view in np.unique(views[observed.any(-1)]):
            medians[view] = np.median(poses.residuals[views == view][observed[views == view]])
        self.noise = float(np.hypot(np.median(poses.residuals[observed]), MIN_NOISE))
        scales = _OUTLIER_MEDIANS * np.hypot(medians, MIN_NOISE)[views, None]
        self.weights = self.matched.weights / (1 + np.square(poses.residuals / scales)) ** 2
        self.weights *= poses.depths > 0
        self.weights *= np.count_nonzero(self.weights, axis=1, keepdims=True) >= 2

    def _compute_jacobian(self, directions: NDArray, errors: NDArray) -> NDArray:
        """Return the (P, S, J, 3, K) derivatives of the offsets, with the joints held fixed."""
        jacobian = _compute_ray_derivatives(
            self.matched.directions + errors, self.axes[self.matched.views]
        )
        jacobian *= self.poses.depths[..., None, None]
        jacobian[..., TRANSLATION] = self.distance * self.axes[self.matched.views, None].mT
        jacobian -= directions[..., None] * (directions[..., None, :] @ jacobian)
        return jacobian / self.poses.body_radii[:, None, None, None, None]

    def _linearize_bones(
        self, joint_jacobian: NDArray, covariance: NDArray
    ) -> tuple[NDArray, NDArray]:
        """Return the information and the gradient from the constancy of the bones' lengths."""
        bones = Bones.from_poses(self.skeleton, self.matched, self.poses)
        inner, outer = bones.ends
        radii = self.poses.body_radii[:, None, None]
        slopes = radii * bones.vectors / bones.lengths[..., None] ** 2  # of the log length
        covariance = self.noise**2 * (covariance[:, inner] + covariance[:, outer])
        variance = np.einsum("pba,pbac,pbc->pb", slopes, covariance, slopes).clip(0)
        worst = np.einsum("pbaa->pb", covariance) * np.square(slopes).sum(-1)
        weights = (bones.observed & (worst < _MAX_BONE_NOISE**2)) / (variance + _BONE_STD**2)
        residuals = remove_proportions(np.log(bones.lengths), weights)
        weights /= (1 + weights * np.square(residuals / _OUTLIER_MEDIANS)) ** 2
        weights *= self.pose_weights[:, None]

        local = np.einsum(
            "pbc,pbck->pbk", slopes, joint_jacobian[:, outer] - joint_jacobian[:, inner]
        )
        local = local.reshape(*weights.shape, -1, PARAMETER_COUNT)
        jacobian = np.eye(self.view_count)[self.matched.views].mT[:, None] @ local
        jacobian = remove_proportions(jacobian, weights).reshape(
            weights.size, self.view_count * PARAMETER_COUNT
        )
        weighted = weights.reshape(-1, 1) * jacobian
        residuals = remove_proportions(np.log(bones.lengths), weights)
        return weighted.T @ jacobian, -residuals.ravel() @ weighted


def _flatten_joints(array: NDArray) -> NDArray:
    """Reshape (..., J, 3, K) to (..., 3 J, K)."""
    return array.reshape(*array.shape[:-3], -1, array.shape[-1])


def _compute_ray_derivatives(directions: NDArray, axes: NDArray) -> NDArray:
    """Return the (P, S, J, 3, K) derivatives of rays, given their cameras' (P, S, 3, 3) `axes`.

    They are functions of the rays alone, and so hold for any lens model.
    """
    rays = directions @ axes.mT
    cosine, sine = rays[..., 2:], np.linalg.norm(rays[..., :2], axis=-1, keepdims=True)
    angle, basis = np.arctan2(sine, cosine), np.eye(3)
    outward = cosine * rays - basis[2]  # its norm is `sine`
    fields = [np.cross(axis, rays) for axis in basis] + [0 * rays] * len(TRANSLATION)
    fields += [cosine * (basis[axis] - rays[..., [axis]] * rays) for axis in range(len(SHIFT))]
    fields += [cosine * outward, *(angle**power / sine.clip(1e-6) * outward for power in (3, 5))]
    return axes.mT[:, :, None] @ np.stack(fields, -1)


def _compute_pose_weights(matched: Correspondences) -> NDArray:
    """Return each pose's (P,) share of an independent observation."""
    observed = matched.weights.any(-1)
    shares = np.zeros(observed.shape)
    for view in np.unique(matched.views[observed]):
        mask = observed & (matched.views == view)
        directions, weights = matched.directions[mask].swapaxes(0, 1), matched.weights[mask]
        squared_angles = 2 * (1 - directions @ directions.mT)  # (J, poses, poses)
        totals = np.einsum("jab,aj,bj->ab", squared_angles, weights, weights)
        mean_squares = totals / (weights @ weights.T).clip(1e-9)
        density = np.exp(-mean_squares / np.square(_MIN_POSE_DISTANCE * matched.radii[mask])).sum(1)
        shares[mask] = min(1, _MAX_OBSERVATIONS / (1 / density).sum()) / density
    return shares.sum(1) / observed.sum(1)
