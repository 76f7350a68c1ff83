"""A statistical model of one skeleton's poses, and triangulation under it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pose_kernels.geometry import Skeleton
from pose_kernels.geometry.cameras import apply_matrix
from pose_kernels.geometry.procrustes import align_to_mean, fit_rigid_transform
from pose_kernels.geometry.rays import Rays
from pose_kernels.nn.constants import ModuleWithConstants

# In ray standard deviations. It bounds the weight of a rigid bone or a constant direction.
_MIN_STD = 0.3
# In metres at adult scale. Joints without rays start at one point, where a bone has no direction.
_MIN_BONE_LENGTH = 0.003
_FREE_VARIANCE = 100.0  # of translation, rotation and scale, which the model must not constrain
_SCALE_WEIGHT = 1e-3  # keeps the common scale of the bones defined where all their weights are 0


class ShapeResiduals(NamedTuple):
    """How B poses differ from the model, along the axes of each body's frame."""

    to_body: Tensor  # (B, 3, 3)
    deviation: Tensor  # (B, J, 3) from the mean pose
    bone_jacobian: Tensor  # (B, bones, J, 3): the derivative of each bone's length
    bone_excess: Tensor  # (B, bones): each length minus its mean


class ShapePrior(ModuleWithConstants):
    """A Gaussian over the aligned joint positions, and one over each bone's length.

    Both are invariant to rigid motion, and to first order to scale. Weights are relative to a
    ray's. Until `fit` is called they are 0.
    """

    constant_names = ("incidence",)
    mean_pose: Tensor
    precision: Tensor
    bone_lengths: Tensor
    bone_weights: Tensor
    ray_std: Tensor

    def __init__(self, skeleton: Skeleton, ray_std: float) -> None:
        super().__init__()
        joint_count, bone_count = len(skeleton), len(skeleton.bones)
        inner, outer = torch.tensor(skeleton.bones, dtype=torch.long).view(-1, 2).unbind(1)
        self.incidence = torch.eye(joint_count)[outer] - torch.eye(joint_count)[inner]
        # Any pose that is not degenerate defines a body frame.
        self.register_buffer("mean_pose", 0.3 * torch.randn(joint_count, 3))
        self.register_buffer("precision", torch.zeros(3 * joint_count, 3 * joint_count))
        self.register_buffer("bone_lengths", torch.zeros(bone_count))
        self.register_buffer("bone_weights", torch.zeros(bone_count))
        self.register_buffer("ray_std", torch.tensor(ray_std))
        # The logarithms of factors for the two Gaussians' weights.
        self.log_gains = nn.Parameter(torch.zeros(2))

    @torch.no_grad()
    def fit(self, poses: Tensor, ray_std: float) -> None:
        """Fit to finite (N, J, 3) `poses`, for rays with the deviation `ray_std`, in their unit."""
        aligned, _ = align_to_mean(poses.to(self.incidence.device, torch.float64))
        mean, identity = aligned.mean(0), torch.eye(3).to(aligned)[:, None]
        rotations = torch.linalg.cross(identity, mean[None])
        free = torch.cat([identity.expand_as(rotations), rotations, mean[None]]).flatten(1)
        floor = (_MIN_STD * ray_std) ** 2
        covariance = aligned.flatten(1).T.cov(correction=0) + _FREE_VARIANCE * free.T @ free
        covariance.diagonal().add_(floor)

        lengths = (self.incidence.to(aligned) @ aligned).norm(dim=-1)
        means = lengths.mean(0)
        scales = (lengths @ means / means.square().sum())[:, None]
        self.mean_pose.copy_(mean)
        self.precision.copy_(ray_std**2 * covariance.inverse())
        self.bone_lengths.copy_(means)
        self.bone_weights.copy_(ray_std**2 / ((lengths - scales * means).square().mean(0) + floor))
        self.ray_std.fill_(ray_std)

    def compute_residuals(self, poses: Tensor, joint_weights: Tensor) -> ShapeResiduals:
        """Align (B, J, 3) `poses` to the mean, with positive (B, J) `joint_weights`."""
        to_body, origin = fit_rigid_transform(poses, self.mean_pose, joint_weights)
        aligned, incidence = apply_matrix(to_body, poses - origin), self.incidence.to(poses.dtype)
        bones = incidence @ aligned
        directions = nn.functional.normalize(bones, dim=-1, eps=_MIN_BONE_LENGTH)
        jacobian = incidence[..., None] * directions[:, :, None]
        excess = bones.norm(dim=-1) - self.bone_lengths
        return ShapeResiduals(to_body, aligned - self.mean_pose, jacobian, excess)

    def compute_corrections(self, residuals: ShapeResiduals) -> Tensor:
        """Return (B, J, 2, 3): the step that each Gaussian suggests for a joint, given the rest."""
        deviation, incidence = residuals.deviation, self.incidence.abs().to(self.precision.dtype)
        pose_gradient = (deviation.flatten(1) @ self.precision).view_as(deviation)
        pose_weight = self.precision.diagonal().view(-1, 3).mean(1, keepdim=True)
        forces = residuals.bone_excess @ self._marginalize_scale(self.bone_weights)
        bone_gradient = (forces[..., None, None] * residuals.bone_jacobian).sum(1)
        bone_weight = (self.bone_weights @ incidence)[:, None]
        steps = pose_gradient / (pose_weight + 1e-6), bone_gradient / (bone_weight + 1e-6)
        return -torch.stack(steps, 2)

    def solve_step(
        self,
        residuals: ShapeResiduals,
        rays: Rays,
        poses: Tensor,
        prior_step: Tensor,
        prior_weight: Tensor,
        logits: Tensor,
    ) -> Tensor:
        """Take one Gauss-Newton step on `intersect_rays`' cost plus the model's, for all joints.

        Args:
            residuals: those of `poses`.
            rays: (B, V, J), with their weights as `confidence`.
            poses: (B, J, 3).
            prior_step: (B, J, 3) from each joint to its prior, along the body's axes.
            prior_weight: (B, J), positive.
            logits: (B, J, 2). The first scales the pose Gaussian by its mean over the joints, and
                the second the weights of the joint's bones.

        Returns:
            The new (B, J, 3) poses.
        """
        to_body, weights = residuals.to_body, rays.confidence[..., None]
        directions = apply_matrix(to_body[:, None], rays.directions)
        outer = ((weights * directions)[..., None] * directions[..., None, :]).sum(1)
        total = (rays.confidence.sum(1) + prior_weight)[..., None, None]
        blocks = total * torch.eye(3).to(outer) - outer
        normal = (
            blocks.permute(0, 2, 3, 1).diag_embed().permute(0, 3, 1, 4, 2).flatten(3).flatten(1, 2)
        )
        rhs = apply_matrix(to_body, (weights * rays.compute_offsets(poses)).sum(1))
        rhs = (rhs + prior_weight[..., None] * prior_step).flatten(1)[..., None]

        pose_gain, bone_gain = self.log_gains.exp()
        pose_normal = pose_gain * logits[..., 0].mean(1).sigmoid()[:, None, None] * self.precision
        gates = (logits[..., 1] @ self.incidence.abs().T.to(logits.dtype) / 2).sigmoid()
        jacobian = residuals.bone_jacobian.flatten(2)
        weighted = jacobian.mT @ self._marginalize_scale(bone_gain * gates * self.bone_weights)
        normal = normal + pose_normal + weighted @ jacobian
        rhs = rhs - pose_normal @ residuals.deviation.flatten(1)[..., None]
        rhs = rhs - weighted @ residuals.bone_excess[..., None]
        step = torch.linalg.solve_ex(normal, rhs).result.view_as(poses)
        return poses + apply_matrix(to_body.mT, step)

    def _marginalize_scale(self, weights: Tensor) -> Tensor:
        """Return the (..., bones, bones) precision of the lengths, up to their common scale."""
        weighted = weights * self.bone_lengths
        total = (weighted * self.bone_lengths).sum(-1)[..., None, None] + _SCALE_WEIGHT
        return weights.diag_embed() - weighted[..., None] * weighted[..., None, :] / total
